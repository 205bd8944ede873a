"""The record of a run, and what is made of it."""

import re

from moro_core.run import events
from moro_core.run.loglines import log_line
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState

PROMISED = {
    "step": {"step", "loss", "lr", "grad_norm", "tokens", "target_tokens", "seconds", "memory_mb", "world_size"},
    "oom": {"step", "phase"},
    "heal": {"step", "level", "message"},
    "rollback": {"step", "to_step", "lr_scale"},
    "finished": {"status", "samples_clamped", "samples_skipped", "tokens_dropped"},
}


def test_events_have_their_promised_fields_and_log_lines_their_form(shop):
    run = shop.train(inject=["oom@2", "nan@4"])
    for kind, fields in PROMISED.items():
        assert fields | {"type", "time"} <= run.events(kind)[0].keys()
    for line in (
        r"Step 1/10 \| Loss: \d\.\d\d \| RAM: \d+\.\dGB",
        r"\[WARN\] RAM OOM at step 2 \(token length \d+\) \(injected\)",
        r"\[HEAL\] Level 1: Flushed the heap \(Freed [\d,]+MB\) \(injected\)",
        r"\[RESUME\] Step 2 retried in place",
        r"Step 2/10 .* \(STABLE\)",
        r"\[SUCCESS\] Full training finished with 0 data loss",
    ):
        assert re.search(f" {line}\n", run.log), line


def test_the_state_holds_only_the_steps_that_were_kept(shop):
    state = shop.train(inject=["nan@4"]).state
    assert list(state.curve.steps) == list(range(1, 11))
    assert (state.state, state.lr_scale, state.remedies[5]) == ("done", 0.8, 1)
    assert 0 < state.goodput < 1


def test_a_torn_last_line_is_harmless_and_a_run_without_its_trainer_is_dead(shop):
    run = shop.train(stop_after=4)
    run.run.events.write_bytes(run.run.events.read_bytes()[:-20])
    assert run.state.state == "dead"
    shop.train()
    state = RunReader(run.run).catch_up()
    assert (state.state, state.step) == ("done", 10)


def test_control_codes_never_reach_a_terminal():
    line = log_line(events.Notice(level="info", message="a\x1b[2Jb"), RunState())
    assert line == r"[INFO] a\x1b[2Jb"


def test_a_remedy_that_a_follower_starts_each_step_with_is_logged_once():
    state, lines = RunState(), []
    figures = {"loss": 1.0, "lr": 0.1, "grad_norm": 1.0, "tokens": 9, "target_tokens": 9, "seconds": 1, "memory_mb": 1}
    for step, ranks in enumerate([[1], [1], [1, 2], [], [1]], start=1):
        for rank in ranks:
            state.apply(
                heal := events.Heal(step=step, rank=rank, level=2, message="", foreseen=True, micro_batch=(4, 2))
            )
            lines += [(step, rank)] if log_line(heal, state) else []
        state.apply(events.Step(step=step, world_size=3, ema=1.0, micro_batch=4, recompute="off", **figures))
    assert lines == [(1, 1), (3, 2), (5, 1)]


def test_logging_steps_thins_the_log_but_not_the_record(shop):
    run = shop.train({"training.logging_steps": 4})
    assert re.findall(r"Step (\d+)/", run.log) == ["4", "8", "10"]
    assert len(run.losses) == 10
