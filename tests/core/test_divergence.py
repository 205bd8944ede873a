"""Level 5 on real models: lone faults, and samples that are not finite."""

import pytest
import torch

from moro_core.data.corpus import SampleOrder
from moro_core.healing.state import Cut, HealingState
from tests.support.models import build_model, byte_tokenizer, write_model
from tests.support.workshop import assert_same_weights, change_the_loss, texts

STEADY = {"training.lr_scheduler": "constant", "training.warmup_ratio": 0, "training.save_steps": 4}
MEMORISING = STEADY | {"adapter.type": "none", "training.learning_rate": 1e-2}


def row_at(step, rows):
    return SampleOrder({1: torch.arange(rows).numpy()}, 42, 4).at(step)[0]


def poisoned_model(shop, character="~"):
    """Any sample with this character in it has a loss of NaN, whatever the adapter learns."""
    model = build_model()
    model.get_input_embeddings().weight.data[byte_tokenizer().encode(character)] = torch.inf
    shop.settings["model.name"] = str(write_model(shop.folder / "poisoned", model))


@pytest.mark.parametrize("kind", ["nan", "spike"])
def test_a_divergence_rolls_back_to_a_certified_checkpoint_at_a_lower_rate(any_shop, kind):
    run = any_shop.train(STEADY | {"training.max_steps": 18}, inject=[f"{kind}@15"])
    [rollback] = run.events("rollback")
    assert (rollback["step"], rollback["to_step"], rollback["lr_scale"]) == (15, 8, 0.8), "12 was not yet certified"
    assert rollback["injected"] and run.events("heal", level=5, injected=True)
    assert run.column("step", "step") == [*range(1, 15), *range(9, 19)]
    assert run.column("step", "lr") == pytest.approx([1e-3] * 14 + [8e-4] * 10)
    assert run.losses[14] == run.losses[8], "step 9 starts from the same weights both times"
    assert "[RESUME] Checkpoint 8 reloaded" in run.log


@pytest.mark.parametrize(("kind", "damage"), [("nan", torch.nan), ("spike", 300.0)])
@pytest.mark.parametrize("step", [7, 10])
def test_weights_that_an_update_ruined_are_rolled_back_even_at_the_last_step(any_shop, monkeypatch, kind, damage, step):
    real, updates = torch.optim.AdamW.step, []

    def update(self):
        real(self)
        updates.append(self)
        if len(updates) == step:
            self.param_groups[0]["params"][-1].data *= damage

    monkeypatch.setattr(torch.optim.AdamW, "step", update)
    run = any_shop.train(STEADY | {"adapter.type": "none"})
    assert [(each["cause"], each["lr_scale"], each["injected"]) for each in run.events("rollback")] == [
        (kind, 0.8, False)
    ]
    assert run.finished["status"] == "done"
    assert max(weight.abs().max() for weight in run.weights.values()) < 2


@pytest.mark.parametrize("step", [1, 7])
def test_a_sample_that_is_never_finite_is_named_and_skipped(any_shop, step):
    poisoned_model(any_shop)
    rows, bad = texts(40), row_at(step, 40)
    rows[bad] = {"text": "a ~ b"}
    any_shop.write(rows)
    run = any_shop.train(STEADY | {"training.epochs": 2})
    assert (run.finished["status"], run.finished["samples_skipped"]) == ("done", 1)
    assert [(entry["line"], entry["action"]) for entry in run.ledger] == [(bad + 1, "skip")] * 2
    assert f"data.jsonl line {bad + 1} (6 tokens) skipped: its loss is not finite" in run.log
    assert len(run.events("divergence")) == 2 and run.state.story.tally().startswith("1 fault cost")
    assert len(run.events("rollback")) == 1, "the second epoch already knows"
    assert run.column("step", "lr")[-1] == 1e-3, "the rate was not at fault"


def test_a_sample_with_a_finite_loss_and_no_finite_gradient_is_skipped(any_shop, monkeypatch):
    bad = row_at(3, 40)

    def with_a_kink(model, rows, loss):
        kink = (next(iter(model.trainable().values())).sum() * 0).sqrt()
        return loss + (kink if any(row.index == bad for row in rows) else 0)

    change_the_loss(monkeypatch, with_a_kink)
    assert [(each["line"], each["reason"]) for each in any_shop.train().ledger] == [
        (bad + 1, "its gradient is not finite")
    ]


def test_a_model_that_is_never_finite_is_not_blamed_on_the_data(shop):
    poisoned_model(shop, " ")
    run = shop.train()
    assert (run.finished["status"], run.ledger) == ("gave_up", [])


def test_a_healthy_run_whose_loss_falls_to_near_zero_never_rolls_back(any_shop):
    any_shop.write([{"text": "plum pear fig"}] * 37 + [{"text": "plum pear fig."}] * 3)
    run = any_shop.train(MEMORISING | {"training.max_steps": 150, "training.save_steps": 100})
    assert min(run.losses) < 0.02
    assert not run.events("divergence")


def test_rollbacks_with_progress_between_them_are_not_limited(shop):
    run = shop.train(
        STEADY | {"training.max_steps": 30, "healing.max_rollbacks": 1}, inject=["nan@3", "nan@12", "nan@25"]
    )
    assert (run.finished["status"], len(run.events("rollback"))) == ("done", 3)


def test_a_damaged_certified_checkpoint_is_passed_over(shop):
    def damage(event):
        if getattr(event, "kind", None) == "nan":
            for path in shop.record().run.checkpoints.glob("step-000008/*.safetensors"):
                path.write_bytes(path.read_bytes()[:-8] + b"\x01" * 8)

    run = shop.train(STEADY | {"training.max_steps": 16}, inject=["nan@15"], on_event=damage)
    assert run.column("rollback", "to_step") == [4]
    assert "Checkpoint 8 is damaged" in run.log


@pytest.mark.parametrize("stops", [[5, 2], [8]], ids=["before-and-in-the-replay", "after"])
def test_stops_around_a_rollback_change_nothing(shop, stops):
    unbroken = shop.train(STEADY, "unbroken", inject=["nan@7"])
    for stop_after in (*stops, None):
        run = shop.train(STEADY, inject=["nan@7"], stop_after=stop_after)
    assert_same_weights(run, unbroken)
    assert len(run.events("drill")) == 1


def test_giving_up_takes_back_only_the_cuts_since_the_last_progress():
    lessons = HealingState()
    lessons.note_rollback(10, Cut(10, 0.8))
    assert lessons.made_progress(15, healthy_steps=5)
    lessons.note_rollback(20, None)
    lessons.note_rollback(20, Cut(20, 0.5))
    lessons.give_up()
    assert lessons.lr_scale == 0.8
