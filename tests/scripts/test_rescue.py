"""A script's weights are checked and rescued too, and the checks leave no trace."""

import random
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

from moro_core import healed_steps
from moro_core.integrations import trainer
from moro_core.integrations.monitoring import damage_in
from moro_core.integrations.script import bytes_of
from tests.support.scripts import WithTrainer, assert_same, weights_of
from tests.support.workshop import Record, orders

TEXTS = [row["text"] for row in orders(120)]
ADAM = {"optim": "adamw_torch", "max_steps": 24, "eval_on_start": True, "eval_strategy": "steps", "eval_steps": 8}


def points(count=256, noise=0.0, seed=0):
    chance = torch.Generator().manual_seed(seed)
    inputs = torch.randn(count, 8, generator=chance)
    labels = inputs[:, :3].argmax(1)
    wrong = torch.rand(count, generator=chance) < noise
    return TensorDataset(inputs, torch.where(wrong, (labels + 1) % 3, labels))


def classify(folder, data, *, rate=1e-2, batch=16, epochs=2, loss=None, leave_at=None, **options):
    """Without a folder, the loop is a plain one."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.Dropout(0.1), nn.ReLU(), nn.Linear(32, 3))
    optimizer, loader = torch.optim.Adam(model.parameters(), rate), DataLoader(data, batch, shuffle=True)

    def loss_of(rows):
        return loss(model, *rows) if loss else cross_entropy(model(rows[0]), rows[1])

    if folder:
        for done in healed_steps(model, optimizer, loader, loss_of, run_dir=folder, epochs=epochs, **options):
            if done.step == leave_at:
                break
        return model
    for rows in (rows for _ in range(epochs) for rows in loader):
        optimizer.zero_grad()
        loss_of(rows).backward()
        optimizer.step()
    return model


def with_a_gradient_penalty(model, inputs, labels):
    loss = cross_entropy(model(inputs := inputs.clone().requires_grad_()), labels)
    return loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()


class Jittered(Dataset):
    def __init__(self):
        self.points, self.transform = points(), SimpleNamespace(chance=random.Random(0))

    def __len__(self):
        return len(self.points)

    def __getitem__(self, place):
        return self.points[place][0] + self.transform.chance.random() / 10, self.points[place][1]


class ReadOnce(IterableDataset):
    def __init__(self, rows):
        self.rows = iter(rows)

    def __iter__(self):
        yield from self.rows


@pytest.mark.parametrize(
    ("data", "choices"),
    [
        (lambda: points(noise=0.2), {"batch": 1}),
        (lambda: points(noise=0.2), {"epochs": 12}),
        (Jittered, {}),
        (points, {"loss": with_a_gradient_penalty}),
    ],
    ids=["wrong-labels-one-by-one", "wrong-labels", "own-generator", "needs-gradients"],
)
def test_a_healthy_loop_keeps_its_weights_bit_for_bit(tmp_path, data, choices):
    healed, plain = classify(tmp_path, data(), **choices), classify(None, data(), **choices)
    assert not Record(tmp_path).events("divergence")
    torch.testing.assert_close(weights_of(healed), weights_of(plain), rtol=0, atol=0)


def test_the_checks_spare_the_generator_of_a_loss_and_what_is_in_also(tmp_path):
    class Calls(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    def train(folder):
        chance, calls = torch.Generator().manual_seed(0), Calls(count=0)

        def loss(model, inputs, labels):
            calls["count"] += 1
            return cross_entropy(model(inputs + torch.randn(inputs.shape, generator=chance) / calls["count"]), labels)

        return weights_of(classify(folder, points(), loss=loss, also=[calls]))

    torch.testing.assert_close(train(tmp_path), train(None), rtol=0, atol=0)


def test_a_classifier_that_falls_back_to_chance_is_rolled_back(tmp_path):
    killed = []

    def loss(model, inputs, labels):
        if torch.is_grad_enabled() and not killed and Record(tmp_path).state.step == 60:
            killed.append(model[0].bias.data.fill_(-100))
        return cross_entropy(model(inputs), labels)

    model, (inputs, labels) = classify(tmp_path, points(), loss=loss, epochs=6), points(seed=1).tensors
    assert Record(tmp_path).column("rollback", "lr_scale") == [0.8]
    assert cross_entropy(model.eval()(inputs), labels) < 0.3


@pytest.mark.parametrize(
    ("losses", "is_damaged"),
    [
        ([0.3] + [2.5] * 20 + [1.2] * 20, False),
        ([1.0] * 40 + [9.0, 1.0, 9.0], False),
        ([2.0] * 15 + [0.5] * 30 + [2.9] * 15, True),
        ([2.0] + [9.0] * 40, True),
        ([1.0] * 40 + [9.0] * 4, True),
    ],
)
def test_training_losses_alone_show_only_gross_damage(losses, is_damaged):
    assert (damage_in(losses) is not None) == is_damaged


def test_a_column_of_one_row_has_a_checksum():
    assert list(bytes_of(torch.arange(4)[None][:, -1])) == list(bytes_of(torch.tensor([3])))


def test_forgetting_one_task_while_learning_the_next_is_no_damage(tmp_path, fluent_model):
    rows = TEXTS[:80] + [f"{number} + {number} = {2 * number}" for number in range(1000, 1240)]
    args = {"optim": "adamw_torch", "learning_rate": 3e-3, "max_steps": 40, "train_sampling_strategy": "sequential"}
    models = (transformers.AutoModelForCausalLM.from_pretrained(fluent_model) for _ in range(2))
    healed = WithTrainer(tmp_path / "run", save_steps=5).train(model=next(models), rows=rows, args=args)
    assert_same(healed, WithTrainer(tmp_path, heals=False).train(model=next(models), rows=rows, args=args))
    assert healed.run.state.certified[-1] >= 30


@pytest.mark.parametrize("batch", [2, 16])
def test_a_loop_at_a_ruinous_rate_is_rescued(tmp_path, batch):
    model, (inputs, labels) = classify(tmp_path, points(), rate=30.0, batch=batch), points(seed=1).tensors
    assert cross_entropy(model.eval()(inputs), labels) < 0.6
    assert "Next time, set the script's learning rate to" in Record(tmp_path).log


def test_a_loop_that_is_left_with_damaged_weights_is_no_success(tmp_path):
    classify(tmp_path, points(), rate=30.0, leave_at=1)
    assert Record(tmp_path).state.damage.applied


def test_a_trainer_at_a_ruinous_rate_is_rescued_and_judged(tmp_path, fluent_model):
    model, modes = transformers.AutoModelForCausalLM.from_pretrained(fluent_model), set()
    script = WithTrainer(tmp_path, fault=lambda script, *_: modes.add((torch.is_grad_enabled(), script.model.training)))
    script.train(model=model, rows=TEXTS, args=ADAM | {"learning_rate": 1.0})
    assert (script.run.finished["verdict"], len(script.run.events("rollback"))) == ("improved", 1)
    assert modes == {(True, True), (False, False)}
    assert [step for _, step in script.heard] == [0, *script.run.column("step", "step")]


@pytest.mark.parametrize(("rate", "verdict"), [(1e-3, "improved"), (10.0, "worse"), (1e12, "worse")])
def test_a_trainer_that_is_only_monitored_gets_a_true_closing_line(tmp_path, fluent_model, monkeypatch, rate, verdict):
    monkeypatch.setattr(trainer, "obstacle_in", lambda *_, **__: "this Trainer")
    model = transformers.AutoModelForCausalLM.from_pretrained(fluent_model)
    run = WithTrainer(tmp_path).train(model=model, rows=TEXTS, args=ADAM | {"learning_rate": rate}).run
    assert (run.finished["verdict"], run.finished["exit_code"]) == (verdict, 0)
    assert ("[SUCCESS]" in run.log) == (verdict != "worse")


@pytest.mark.parametrize(("later", "resumes"), [(points(), True), (points(seed=1), False), (Jittered(), True)])
def test_a_loop_resumes_only_on_the_same_data(tmp_path, later, resumes):
    def interrupted(model, inputs, labels):
        if Record(tmp_path).state.step == 5:
            raise KeyboardInterrupt
        return cross_entropy(model(inputs), labels)

    with pytest.raises(KeyboardInterrupt):
        classify(tmp_path, points(), loss=interrupted, save_steps=2)
    classify(tmp_path, later)
    run = Record(tmp_path)
    assert (run.events("ready")[-1]["step"] > 0, "the training data has changed" in run.log) == (resumes, not resumes)


def test_a_rollback_brings_back_the_best_checkpoint_that_the_trainer_had_rotated_away(tmp_path):
    args = {"save_strategy": "steps", "save_steps": 2, "eval_strategy": "steps", "eval_steps": 2, "save_total_limit": 1}
    script = WithTrainer(tmp_path, inject=["nan@9"], save_steps=4, certify_after=3)
    found = []

    def look(script):
        if script.run.events("rollback"):
            found.append(script.trainer.state.best_model_checkpoint)
            assert (tmp_path / "checkpoint-4/model.safetensors").exists() or script.step > 5

    script.train(args=args | {"load_best_model_at_end": True}, body=look)
    assert script.run.column("rollback", "to_step") == [4] and found[0] == str(tmp_path / "checkpoint-4")
    assert not (tmp_path / ".moro-saves").exists()


def test_after_a_restart_a_rollback_removes_the_checkpoints_of_the_earlier_process(tmp_path):
    args, seen = {"save_strategy": "steps", "save_steps": 2}, []
    (tmp_path / "checkpoint-99").mkdir()
    with pytest.raises(SystemExit, match="75"):
        WithTrainer(tmp_path, certify_after=99).train(args=args, body=lambda it: it.step == 7 and it.send("stop"))

    def look(_script):
        seen.append(sorted(path.name for path in tmp_path.glob("checkpoint-*")))

    WithTrainer(tmp_path, certify_after=99, inject=["nan@8"]).train(args=args, body=look)
    assert seen[0] == ["checkpoint-99"]


def test_a_dataset_that_can_be_read_only_once_is_named_at_a_rollback(tmp_path):
    def train(name, rows):
        script = WithTrainer(tmp_path / name, inject=["nan@5"], save_steps=2, certify_after=1)
        return script.train(train_dataset=ReadOnce(script.data(rows)["train_dataset"]), args={"max_steps": 6}).run

    with pytest.raises(SystemExit):
        train("short", TEXTS[:60])
    assert "can be read only once" in Record(tmp_path / "short").finished["message"]
    run = train("long", TEXTS * 2)
    assert "those of steps 3 to 5 are lost" in run.log and "0 data loss" not in run.log
