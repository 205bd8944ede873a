"""Any sequence of faults, even one that never ends, leads to success or to a bounded give-up."""

import math
from itertools import chain, cycle

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from moro_core.healing import ladder
from moro_core.recipes.adamw import AdamWState
from tests.support.workshop import Workshop, change_the_loss, texts

STEPS, MOST_MICRO_BATCHES = 6, 2000
SHORTAGES = {"forward", "backward", "update", "torn update"}
FAULTS = st.sampled_from([None] * 6 + [*sorted(SHORTAGES), "nan loss", "nan gradient", "spike", "nan update"])


def out_of_memory(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


class Saboteur:
    """Each micro-batch meets the next fault. One that is for the update waits for it."""

    def __init__(self, patch, faults):
        self._faults, self._due, self.micro_batches = faults, None, 0
        update = AdamWState.update
        change_the_loss(patch, lambda _model, _rows, loss: self._spoil_loss(loss))
        patch.setattr(AdamWState, "update", lambda *given: self._spoil_update(update, *given))

    def _spoil_loss(self, loss):
        self.micro_batches += 1
        assert self.micro_batches < MOST_MICRO_BATCHES
        match fault := next(self._faults, None):
            case "forward":
                out_of_memory()
            case "backward" | "nan gradient" if loss.requires_grad:
                loss.register_hook(out_of_memory if fault == "backward" else lambda gradient: gradient * math.nan)
            case "nan loss" | "spike":
                return loss * (math.nan if fault == "nan loss" else 100)
            case "update" | "torn update" | "nan update":
                self._due = fault
        return loss

    def _spoil_update(self, update, state, *arguments):
        fault, self._due = self._due, None
        if fault != "update":
            update(state, *arguments)
        if fault == "nan update":
            next(iter(state.weights.values())).data.fill_(math.nan)
        elif fault:
            state.is_dirty = fault == "torn update"
            out_of_memory()


def new_shop(tmp_path_factory, model):
    shop = Workshop(tmp_path_factory.mktemp("faults"), model)
    shop.write(texts(4 * STEPS))
    shop.settings |= {"training.save_steps": 2, "healing.certify_after": 1, "health.audit_share": 0}
    shop.settings["adapter.target_modules"] = ["v_proj"]
    return shop


@pytest.fixture(scope="module")
def calm(tmp_path_factory, tiny_model):
    return new_shop(tmp_path_factory, tiny_model).train()


@settings(max_examples=30)
@given(st.lists(FAULTS, max_size=30), st.just([]) | st.lists(FAULTS, max_size=5))
@example([None, "forward", "backward", None, None, "torn update", None, None, None, "update"], [])
def test_any_sequence_of_faults_ends(tmp_path_factory, tiny_model, calm, first, for_ever):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ladder, "_SHORT_WAIT", (0.0,))
        patch.setattr(ladder, "_LONG_WAITS", (0.0,) * 5)
        saboteur = Saboteur(patch, chain(first, cycle(for_ever)))
        run = new_shop(tmp_path_factory, tiny_model).train()
    assert saboteur.micro_batches
    finished, state = run.finished, run.state
    if finished["status"] != "done":
        assert (finished["status"], finished["exit_code"]) == ("gave_up", 3), finished["message"]
        assert any(advice in finished["message"] for advice in ("Free some memory", "Lower training.", "try training."))
        return
    assert list(state.curve.steps) == list(range(1, STEPS + 1))
    assert all(weight.isfinite().all() for weight in run.weights.values())
    skipped = sum(entry.tokens - 1 for entry in state.data_loss.entries if entry.action == "skip")
    trained = {each["step"]: each["target_tokens"] for each in run.events("step")}
    assert sum(trained.values()) + skipped == sum(calm.column("step", "target_tokens"))
    if {*first, *for_ever} <= SHORTAGES | {None} and not state.data_loss.entries:
        assert list(state.curve.losses) == pytest.approx(calm.losses, abs=1e-4)
