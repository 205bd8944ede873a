"""Silent corruption."""

import itertools

import pytest
import torch

from moro_core.engine.audit import Auditor
from tests.support.workshop import assert_same_weights, change_the_loss


def distort(monkeypatch, change):
    """`change` takes the number of the micro-batch and its loss."""
    calls = itertools.count(1)
    change_the_loss(monkeypatch, lambda _model, _rows, loss: change(next(calls), loss))


@pytest.fixture
def audit_every_step(monkeypatch):
    monkeypatch.setattr(Auditor, "earn", lambda self, _: setattr(self, "_credit_seconds", 1e9))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_corrupted_gradient_is_discarded_and_leaves_no_trace(any_shop, precision):
    any_shop.settings |= {"adapter.dropout": 0.1, "training.precision": precision}
    run = any_shop.train(inject=["corrupt@4"])
    assert [(each["step"], each["injected"]) for each in run.events("corruption")] == [(4, True)]
    assert_same_weights(run, any_shop.train(name="clean"))


def test_a_repeat_is_a_hardware_fault_but_a_drill_is_none(shop, monkeypatch):
    assert shop.train(name="drilled", inject=["corrupt@3", "corrupt@6"]).finished["status"] == "done"
    distort(monkeypatch, lambda call, loss: loss * torch.nan if call in (6, 18) else loss)
    run = shop.train()
    assert (run.finished["status"], len(run.events("corruption")), run.checkpoints) == ("gave_up", 2, [0])


def test_a_recomputation_that_had_to_be_split_accuses_nobody(shop, monkeypatch):
    def spike_and_run_out(call, loss):
        if call == 17:
            raise MemoryError
        return loss * 50 if call == 16 else loss

    distort(monkeypatch, spike_and_run_out)
    run = shop.train()
    assert run.events("oom") and not run.events("corruption")


@pytest.mark.parametrize("factor", [torch.nan, 50.0])
def test_a_suspect_step_that_does_not_repeat_is_not_blamed_on_the_rate(shop, monkeypatch, factor):
    clean = shop.train(name="clean")
    distort(monkeypatch, lambda call, loss: loss * factor if call == 16 else loss)
    run = shop.train()
    assert (len(run.events("corruption")), run.events("rollback")) == (1, [])
    assert_same_weights(run, clean)


def test_audits_change_nothing(any_shop, request):
    any_shop.settings["adapter.dropout"] = 0.1
    unaudited = any_shop.train({"health.audit_share": 0}, "unaudited")
    request.getfixturevalue("audit_every_step")
    assert_same_weights(any_shop.train(), unaudited)


def test_a_small_error_is_caught_by_a_routine_audit(shop, monkeypatch, audit_every_step):
    distort(monkeypatch, lambda call, loss: loss * 1.001 if call == 5 else loss)
    assert shop.train().column("corruption", "injected") == [False]


def test_a_device_that_is_merely_noisy_is_never_blamed(shop, monkeypatch, audit_every_step):
    noise = torch.Generator().manual_seed(0)
    distort(monkeypatch, lambda _, loss: loss * (1 + 1e-3 * torch.randn((), generator=noise)))
    run = shop.train({"training.max_steps": 60})
    assert (run.finished["status"], run.events("corruption")) == ("done", [])


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_healthy_card_is_never_blamed_without_determinism(shop, audit_every_step, precision):
    run = shop.train({"training.device": "cuda:0", "training.precision": precision, "training.max_steps": 100})
    assert (run.finished["status"], run.events("corruption")) == ("done", [])
