import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from moro_core import healed_steps
from moro_core.healing.ladder import Ladder
from moro_core.integrations.batches import Span
from moro_core.integrations.splitting import Reduction, _find_reduction, _Trial
from tests.support.scripts import Classifier, assert_same, once_at, out_of_memory, too_large
from tests.support.workshop import Record


@pytest.fixture
def pair(tmp_path):
    def train(options=None, /, fault=None, **choices):
        healed = Classifier(tmp_path / "run", fault=fault, **options or {}).train(**choices)
        return healed, Classifier(tmp_path, heals=False).train(**choices)

    return train


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(Ladder, "waits", lambda *_: (0.1,))


def contrastive(outputs, _labels):
    return cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))


def fails_once_at(step):
    failed = []

    def fault(script, *_):
        if script.step + 1 == step and torch.is_grad_enabled() and not failed:
            out_of_memory(failed.append(step))

    return fault


@pytest.mark.parametrize(
    "choices",
    [{"form": dict}, {"form": torch.Tensor}, {"loss": lambda *each: cross_entropy(*each, reduction="sum") / 8}],
)
def test_any_batch_and_a_summed_loss_split_exactly(pair, choices):
    healed, unwrapped = pair(fault=too_large(3), **choices)
    assert_same(healed, unwrapped, 1e-5)
    assert healed.run.levels == {1, 2}


@pytest.mark.parametrize("rows_that_fit", [3, 1])
@pytest.mark.parametrize("loss", [contrastive, partial(cross_entropy, weight=torch.tensor([1.0, 1.0, 1.3]))])
def test_a_loss_that_couples_its_samples_is_split_exactly(pair, loss, rows_that_fit):
    healed, unwrapped = pair(fault=too_large(rows_that_fit), loss=loss)
    assert_same(healed, unwrapped, 1e-6)
    assert healed.run.levels == {1, 2} and "is skipped" not in healed.run.log


class LessTheMeanOfTheBatch(nn.Module):
    def forward(self, values):
        return values - values.mean(0)


class Watched(nn.Module):
    """A layer whose output a loss reads, though the model does not return it."""

    def forward(self, values):
        Watched.last = values.clone()
        return values


def test_a_loss_that_reads_from_inside_the_model_is_never_given_parts(pair):
    def loss(logits, labels):
        return contrastive(logits, labels) + Watched.last.square().mean()

    healed, unwrapped = pair(fault=fails_once_at(3), middle=Watched, loss=loss)
    assert_same(healed, unwrapped)
    assert "gives the loss more than it returns" in healed.run.log


@pytest.mark.parametrize("middle", [partial(nn.BatchNorm2d, 4), LessTheMeanOfTheBatch])
def test_a_model_that_mixes_its_samples_is_never_split(pair, middle):
    healed, unwrapped = pair(fault=fails_once_at(3), middle=middle)
    assert_same(healed, unwrapped)
    assert (healed.run.levels, healed.run.log.count("Level 2 (split) is skipped")) == ({1, 3}, 1)


def test_what_cannot_fit_gives_up_and_says_which_levels_were_left(tmp_path):
    script = Classifier(tmp_path, fault=too_large(7))
    with pytest.raises(SystemExit, match="3"):
        script.train(middle=partial(nn.BatchNorm2d, 4))
    assert [script.run.log.count(f"Level {level} (") for level in (2, 4)] == [1, 1]
    assert ("raise vram_gb" in script.run.finished["message"], script.run.checkpoints[-1]) == (True, 2)


@pytest.mark.parametrize("middle", [nn.Identity, partial(nn.BatchNorm2d, 4)])
def test_a_sample_that_is_not_finite_is_skipped_and_in_the_ledger(tmp_path, middle):
    script = Classifier(tmp_path).train(poisoned=7, middle=middle)
    assert [entry["action"] for entry in script.run.state.data_loss.entries and script.run.ledger][-2:] == ["skip"] * 2
    assert (script.run.finished["samples_skipped"], script.run.state.lr_scale) == (2, 1)
    assert all(value.isfinite().all() for value in script.weights.values())


def test_dropout_and_a_loaders_workers_replay_after_a_rollback(pair):
    body = once_at(10, lambda script: script.send("rollback", "8"))
    assert_same(*pair({"save_steps": 4, "certify_after": 1}, middle=nn.Dropout, workers=1, body=body))


def test_the_body_may_copy_the_model_and_leave_the_loop(tmp_path):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters())
    for done in healed_steps(model, optimizer, torch.ones(5, 3, 2), lambda x: -model(x).mean() - 9, run_dir=tmp_path):
        assert torch.equal(pickle.loads(pickle.dumps(copy.deepcopy(model))).weight, model.weight)
        if done.step == 3:
            break
    run = Record(tmp_path)
    assert ("left its loop after step 3" in run.finished["message"], run.events("rollback")) == (True, [])


def test_a_weight_that_is_unfrozen_later_goes_back_too(tmp_path):
    def train(name, rolls_back):
        torch.manual_seed(0)
        model, script = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), Classifier(tmp_path / name)
        optimizer, batches = torch.optim.Adam(model.parameters()), torch.randn(8, 3, 2)
        model[0].requires_grad_(False)
        options = {"run_dir": script.run.path, "save_steps": 2, "certify_after": 1, "keep_checkpoints": 9}
        for done in healed_steps(model, optimizer, batches, lambda x: model(x).square().mean(), **options):
            model[0].requires_grad_(done.step >= 2)
            if done.step == 6 and rolls_back and not script.run.events("rollback"):
                script.send("rollback", "2")
        return model.state_dict()

    torch.testing.assert_close(train("one", True), train("other", False), rtol=0, atol=0)


def test_an_overflow_in_fp16_repeats_the_step_and_a_shortage_in_the_update_rolls_back(tmp_path):
    model, scaler = nn.Linear(2, 1), torch.amp.GradScaler("cpu", init_scale=2.0**20)
    optimizer, failed = torch.optim.Adam(model.parameters()), []
    optimizer.register_step_post_hook(lambda *_: None if failed else out_of_memory(failed.append(1)))

    def loss_of(batch):
        with torch.autocast("cpu", torch.float16):
            return model(batch).float().square().mean()

    steps = list(healed_steps(model, optimizer, torch.ones(4, 3, 2), loss_of, run_dir=tmp_path, scaler=scaler))
    assert (len(steps), optimizer.state[model.weight]["step"], scaler.get_scale() < 2**20) == (4, 4, True)
    assert Record(tmp_path).column("rollback", "cause") == ["oom"]


@pytest.mark.parametrize(
    ("loader", "keywords", "error", "said"),
    [
        ([1], {"spike_facter": 3}, TypeError, "Did you mean spike_factor"),
        ([1], {"lr_backoff": 2}, ValueError, "lr_backoff is 2"),
        ([1], {"inject": ["fire@3"]}, ValueError, "the drills are"),
        ([1], {"also": [3]}, TypeError, "has no state_dict"),
        (iter([1]), {}, TypeError, "not an iterator"),
        ([], {}, ValueError, "needs max_steps"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(tmp_path, loader, keywords, error, said):
    optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters())
    with pytest.raises(error, match=said):
        healed_steps(model, optimizer, loader, model, run_dir=tmp_path / "run", **keywords)
    assert not (tmp_path / "run").exists()


def test_a_hard_batch_is_trained_without_a_rollback(tmp_path):
    model, batches = nn.Linear(1, 1, bias=False), torch.ones(12, 4, 1)
    batches[8, 2], model.weight.data = 30, torch.ones(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    steps = healed_steps(model, optimizer, batches, lambda x: model(x).square().mean(), run_dir=tmp_path)
    assert ([done.step for done in steps], "step 9 row 3" in Record(tmp_path).log) == (list(range(1, 13)), True)


def test_the_next_fold_does_not_resume_the_last(tmp_path):
    for _ in range(2):
        optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters())
        for done in healed_steps(model, optimizer, torch.ones(9, 1), model, run_dir=tmp_path, save_steps=1):
            if done.step == 3:
                break
    assert Record(tmp_path).column("step", "step") == [1, 2, 3]


@pytest.mark.parametrize("ignored", [-100, 0])
def test_labels_that_are_ignored_only_later_never_make_a_split_inexact(tmp_path, ignored):
    def train(name, fails):
        torch.manual_seed(0)
        model, labels = nn.Sequential(nn.Linear(4, 3)), torch.randint(1, 3, (6, 8))
        labels[3:, 5:] = ignored
        batches, calls = list(zip(torch.randn(6, 8, 4), labels, strict=True)), set()

        def loss_of(batch):
            first = float(batch[0][0, 0])
            batch[0].div_(2)  # in place
            if fails and len(batch[1]) == 8 and first not in calls:
                out_of_memory(calls.add(first))
            return cross_entropy(model(batch[0]), batch[1], ignore_index=ignored)

        list(
            healed_steps(model, torch.optim.SGD(model.parameters(), lr=0.1), batches, loss_of, run_dir=tmp_path / name)
        )
        return model.state_dict()

    torch.testing.assert_close(train("run", True), train("clean", False), rtol=0, atol=1e-6)
    assert Record(tmp_path / "run").levels == {1, 2}


def test_only_the_settings_that_apply_are_recorded(tmp_path):
    run = Classifier(tmp_path).train().run
    assert "cosine" not in run.run.config.read_text() + run.run.events.read_text()


def test_a_split_can_be_tried_out_on_samples_without_a_label():
    nothing, unlabelled = _Trial(torch.zeros(()), torch.zeros(3), 1e-4), [Span(row, 0, 1, 0, 0) for row in range(2)]
    assert _find_reduction(unlabelled, lambda _: nothing, pytest.fail).reduction is Reduction.TOKENS


def test_processes_that_the_script_has_not_connected_are_told_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    Classifier(tmp_path / "run").train()
    assert "has started 2 processes, but the script has not connected them" in capsys.readouterr().err
