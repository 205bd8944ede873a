"""Telling damage from hard data, and rescuing a run whose learning rate is too high."""

import json
import random
import string

import pytest
import torch

from moro_core.engine.checks import Checks
from moro_core.healing.damage import Reference, measure_cut, robust_loss
from moro_core.launch.session import run_job
from moro_core.run import events
from moro_core.run.commands import Command, StopFlag, send
from tests.support.workshop import assert_same_weights, orders

RATE = "training.learning_rate"
RUINOUS = {RATE: 2.0}
STEADY = {"training.lr_scheduler": "constant", "training.warmup_ratio": 0}


def gain(run):
    losses = run.column("validation", "loss")
    return losses[0] - losses[-1]


def after_each_update(monkeypatch, spoil):
    real, updates = torch.optim.AdamW.step, []

    @torch.no_grad()
    def update(self):
        real(self)
        updates.append(self)
        spoil(len(updates), [weight for group in self.param_groups for weight in group["params"]])

    monkeypatch.setattr(torch.optim.AdamW, "step", update)


def add_noise(weights, size):
    for weight in weights:
        weight += size * torch.randn_like(weight)


@pytest.mark.parametrize("warm_up", [0, 0.5], ids=["sudden", "ramped"])
@pytest.mark.parametrize(("adapter", "rate"), [("lora", 0.2), ("lora", 2.0), ("none", 0.2), ("none", 50.0)])
def test_a_ruinous_rate_is_measured_and_cut_in_one_go(tuning, adapter, rate, warm_up):
    tuning.settings |= {"adapter.type": adapter, "training.warmup_ratio": warm_up}
    run, usual = tuning.train({RATE: rate}), tuning.train({RATE: "auto"}, "usual")
    assert (run.finished["verdict"], len(run.events("rollback"))) == ("improved", 1), run.log
    assert gain(run) > 0.8 * gain(usual) and len(run.losses) < 45
    new_rate = run.events("heal", level=5)[-1]["learning_rate"]
    assert max(run.column("step", "lr")[-30:]) == pytest.approx(new_rate)
    assert f"A learning rate of {rate:g} is too high: the loss on the reference rows rose from " in run.log
    assert f"The run goes on at {new_rate:g}. Next time, set training.learning_rate to {new_rate:g}" in run.log


def test_damage_that_builds_up_with_no_spike_is_caught(tuning):
    run = tuning.train({RATE: 0.2, "training.warmup_ratio": 1, "training.max_steps": 200, "training.save_steps": 20})
    first = run.events("divergence")[0]
    assert first["kind"] == "spike" and first["step"] > 30 and "spiked" not in first["message"]
    assert run.column("rollback", "to_step")[0] > 0
    assert run.column("validation", "loss")[-1] < 1 and len(run.losses) < 300


@pytest.mark.parametrize("noise", [0.12, 0.5], ids=["no-spike", "spike"])
def test_a_lone_accident_gets_the_usual_backoff(tuning, monkeypatch, noise):
    after_each_update(monkeypatch, lambda update, weights: update == 6 and add_noise(weights, noise))
    run = tuning.train({"adapter.type": "none", RATE: 1e-3})
    assert (run.column("rollback", "lr_scale"), run.finished["verdict"]) == ([0.8], "improved")


def test_a_steep_gradient_brings_the_next_check_forward(tuning, monkeypatch):
    def spoil(update, weights):
        if update == 40:
            weights[-1] *= -20

    tuning.settings |= {"adapter.type": "none", "training.max_steps": 500, "healing.spike_factor": 1e9}
    after_each_update(monkeypatch, spoil)
    assert tuning.train(stop_after=45).column("rollback", "step") == [41], "the routine check comes after step 50"


def test_hard_rows_are_trained_at_once_and_only_a_few_are_named(shop):
    chance = random.Random(0)
    noise = [{"text": "".join(chance.choices(string.ascii_uppercase, k=40))} for _ in range(30)]
    shop.write([{"text": "plum pear fig"}] * 270 + noise)
    shop.settings |= STEADY | {"adapter.type": "none", RATE: 3e-3, "training.batch_size": 1}
    shop.settings["training.gradient_accumulation_steps"] = 1
    run = shop.train()
    assert run.column("step", "step") == list(range(1, 301)) and not run.events("divergence")
    named = [line for line in run.log.splitlines() if "is hard, and is trained all the same" in line]
    assert 5 <= len(named) <= 7 and all(int(line.split("line ")[1].split()[0]) > 270 for line in named)
    assert_same_weights(run, shop.train({"healing.enabled": False}, "unhealed"))


def test_learning_rows_by_heart_is_no_damage(tuning):
    tuning.write(orders(40))
    run = tuning.train({"adapter.type": "none", RATE: 1e-2, "dataset.validation_ratio": 0.4, "training.max_steps": 150})
    assert (run.finished["verdict"], run.events("divergence")) == ("overfit", [])


def test_damaged_weights_are_never_certified_and_the_last_sound_ones_stay(tuning, monkeypatch):
    after_each_update(monkeypatch, lambda update, weights: update == 9 and add_noise(weights, 0.5))
    saves = {"training.save_steps": 2, "training.keep_checkpoints": 1, "healing.certify_after": 1}
    run = tuning.train(saves | {"adapter.type": "none", "healing.enabled": False, "dataset.validation_ratio": 0})
    assert (run.state.certified, run.checkpoints) == ([8], [8, 30])
    assert (run.finished["status"], run.finished["exit_code"], run.finished["verdict"]) == ("done", 0, "worse")
    assert "[SUCCESS]" not in run.log and "[FAILED]" in run.log.splitlines()[-1]
    assert "verdict: worse" in (run.run.final / "README.md").read_text()


def test_when_no_rate_helps_the_run_gives_up_and_leaves_sound_weights(tuning, monkeypatch, moro):
    tuning.settings |= {"adapter.type": "none", "training.save_steps": 4, "healing.certify_after": 1}
    with monkeypatch.context() as broken:
        after_each_update(broken, lambda update, weights: update > 10 and add_noise(weights, 0.5))
        run = tuning.train()
    assert (run.finished["status"], run.finished["exit_code"], run.finished["verdict"]) == ("gave_up", 3, "worse")
    assert not run.run.final.exists() and "[SUCCESS]" not in run.log
    assert f"of step {run.state.certified[-1]} of 30" in moro("export run sound").out
    assert "from before the damage" in (tuning.folder / "sound/README.md").read_text()
    assert 8 <= run.checkpoints[-1] <= 10
    assert_same_weights(tuning.train(), tuning.train(name="clean"))


@pytest.mark.parametrize("stop_after", [1, 3, 12])
def test_a_stop_before_or_within_a_rescue_changes_nothing(tuning, stop_after):
    tuning.settings |= {RATE: 0.3, "training.warmup_ratio": 1, "dataset.validation_ratio": 0}
    unbroken = tuning.train(name="unbroken")
    assert unbroken.events("rollback")
    tuning.train(stop_after=stop_after)
    assert_same_weights(tuning.train(), unbroken)


def test_a_stop_while_the_cut_is_measured_changes_nothing(tuning):
    stop = StopFlag()

    def stop_at_the_damage(event, _line):
        stop.request("by the test") if isinstance(event, events.Divergence) else stop.reason

    run_job(tuning.job(RUINOUS), stop_at_the_damage, stop)
    assert (tuning.record().finished["status"], tuning.record().events("rollback")) == ("stopped", [])
    assert_same_weights(tuning.train(RUINOUS), tuning.train(RUINOUS, "unbroken"))


def test_saves_by_the_clock_decide_nothing(tuning):
    tuning.settings |= {RATE: 0.3, "training.warmup_ratio": 1, "healing.certify_after": 99}
    often, seldom = tuning.train({"training.save_minutes": 1e-9}), tuning.train(name="seldom")
    assert often.events("rollback") and often.losses == seldom.losses


@pytest.mark.parametrize("how", ["live", "resumed"])
def test_another_rate_clears_the_measured_cuts_and_keeps_the_backoffs(tuning, how):
    def steer(event):
        if isinstance(event, events.Step) and event.step == 20:
            send(tuning.record().run, Command("set", [f"{RATE}=0.001"]))

    tuning.settings |= STEADY | RUINOUS
    if how == "live":
        run = tuning.train(inject=["nan@15"], on_event=steer)
    else:
        tuning.train(inject=["nan@15"], stop_after=20)
        assert tuning.train(stop_after=22).state.lr_scale < 0.1, "the same rate keeps its cut"
        run = tuning.train({RATE: 0.001})
    assert (run.state.lr_scale, run.column("step", "lr")[-1]) == (0.8, pytest.approx(8e-4))
    assert run.log.count("the measured cuts are cleared") == 1 and "was cut to" not in run.log


def test_a_rate_that_the_user_has_lowered_is_not_cut_for_the_damage_of_the_old_one(tuning):
    tuning.train(RUINOUS, stop_after=1)
    run = tuning.train()
    assert run.column("rollback", "lr_scale") == [1]
    assert_same_weights(run, tuning.train(name="clean"))


def test_the_damaged_checkpoint_of_another_run_is_no_sound_start(tuning):
    tuning.settings |= {"adapter.type": "none", "training.lr_scheduler": "constant"}
    ruined = tuning.train({RATE: 0.3, "healing.enabled": False, "training.max_steps": 6}, "ruined")
    run = tuning.train({RATE: 1e-6}, resume=str(ruined.run.checkpoints / "step-000006"))
    assert (ruined.finished["verdict"], run.finished["verdict"], run.state.certified) == ("worse", "worse", [])


def test_a_checkpoint_without_reference_losses_is_measured_on_resuming(tuning, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr(Checks, "record", lambda _: None)
        tuning.train(RUINOUS | {"healing.spike_factor": 1e9}, stop_after=6)
    state = json.loads((tuning.record().run.checkpoints / "step-000006/state.json").read_text())
    assert state["history"]["reference"] is None
    run = tuning.train(RUINOUS)
    assert run.events("rollback") and run.finished["verdict"] in {"improved", "worse"}
    assert run.finished["verdict"] == "worse" or gain(run) > 0


def test_a_model_that_ends_worse_than_it_began_on_all_rows_is_not_called_overfit(tuning, monkeypatch):
    monkeypatch.setattr(Reference, "tolerance", 100.0)
    run = tuning.train({"adapter.type": "none", RATE: 0.3, "training.max_steps": 3, "healing.enabled": False})
    assert run.finished["verdict"] == "worse"


def test_the_search_needs_no_fraction_as_good_as_the_best_weights_of_the_run():
    reference = Reference([[0]], 1000, start=2.0, baseline=0.2, losses=[9.0], step=9)
    assert measure_cut(reference, lambda fraction: 1 + (fraction / 0.1 - 1) ** 2) == 0.1


def test_a_few_wrong_labels_do_not_move_the_reference_loss():
    assert robust_loss([1, 1, 1, 1, 1, 9, float("nan"), float("inf")]) == 1
    assert robust_loss([0, 0, 0, 0, 0, 0, 1000, 1000]) > 50, "a ruined classifier"


@pytest.mark.parametrize(("best", "expected"), [(0.5, 0.5), (0.01, 0.01), (1e-6, 1e-6), (1e-20, None)])
def test_the_search_finds_the_largest_fraction_that_is_about_as_good_as_any(best, expected):
    reference = Reference([[0]], 1000, start=2.0, baseline=2.0, losses=[2.0], step=0)
    found = measure_cut(reference, lambda fraction: min(11.0, 1 + (fraction / best - 1) ** 2))
    assert found == pytest.approx(expected)
