"""Events in words: the lines of train.log, of the terminal and of the monitor's heal log."""

from itertools import takewhile
from pathlib import PurePath

from moro_core.run import events
from moro_core.run.state import RunState
from moro_core.run.verdict import final_verdict, rewards_in_words
from moro_core.text import counted, duration, printable, size


def log_line(event: events.Event, state: RunState) -> str | None:
    """Return the line for an event that `state` has already taken in, or None if it is not worth one."""
    line = _describe(event, state)
    if line and isinstance(event, events.OfAWorker) and event.rank is not None:
        line = line.replace("] ", f"] Worker {event.rank}: ", 1)
    if line and getattr(event, "injected", False) and not isinstance(event, events.Drill):
        line += " (injected)"
    return line and printable(line)


def _describe(event: events.Event, state: RunState) -> str | None:  # noqa: C901 (one flat case for each event)
    match event:
        case events.Step():
            return _step(event, state)
        case events.Checkpoint():
            return _checkpoint(event)
        case events.Loading(done=0):
            return f"[INFO] {event.message}"
        case events.Queued():
            return f"[INFO] Queued: the run starts when {event.after} has ended"
        case events.Ready():
            return _ready(event, state)
        case events.Validation():
            loss = "not finite" if event.loss is None else f"{event.loss:.2f}"
            rewards = rewards_in_words(event)
            return f"[INFO] Validation loss at step {event.step}: {loss}" + (f" ({rewards})" if rewards else "")
        case events.Oom():
            return f"[WARN] {_kind_of_memory(state.budget)} OOM at step {event.step} ({_what_ran(event)})"
        case events.Divergence(applied=True):
            return f"[WARN] The weights are damaged after step {event.step}: {event.message}"
        case events.Divergence():
            return f"[WARN] Step {event.step} rejected: {event.message}"
        case events.Heal(foreseen=True) if _repeats_the_last_step(event, state):
            return None
        case events.Heal():
            return f"[HEAL] Level {event.level}: {event.message}"
        case events.Retry():
            return f"[RESUME] Step {event.step} retried in place"
        case events.Rollback():
            return f"[RESUME] Checkpoint {event.to_step} reloaded"
        case events.SampleTouched() if event.step:
            return _sample(event)
        case events.Drill():
            return f"[DRILL] Fire drill: {event.kind} at step {event.step}"
        case events.Answer(status="applied"):
            return f"[CTL] {event.message}"
        case events.Answer():
            return f"[CTL] Refused {event.action}: {event.message}"
        case events.Notice():
            return f"[{'WARN' if event.level == 'warning' else 'INFO'}] {event.message}"
        case events.Restart():
            return f"[WARN] {event.message} Restart {event.attempt} follows in {duration(event.wait_seconds)}"
        case events.WorkerLost():
            spare = "A spare: " if event.rank is None else ""
            return f"[{'INFO' if event.cause == 'drained' else 'WARN'}] {spare}{event.message}"
        case events.Regrouped():
            return f"[{'RESUME' if state.story.open else 'INFO'}] {event.message}"
        case events.Corruption():
            return f"[WARN] Silent corruption at step {event.step}: {event.message}. The attempt is discarded"
        case events.Finding():
            return f"[WARN] {event.message}"
        case events.Cooling():
            return f"[WARN] {event.message}. Training is paused" if event.began else f"[RESUME] {event.message}"
        case events.Finished():
            verdict = final_verdict(state)
            return f"[VERDICT] {verdict}\n{_closing(event, state)}" if verdict else _closing(event, state)
    return None


def _what_ran(event: events.Oom) -> str:
    if event.phase == "optimizer":
        return "in the optimizer update"
    rows = f"token length {event.length:,}" if event.length != 1 else counted(event.rows, "sample")
    return f"{rows}, evaluating" if event.phase == "evaluation" else rows


def _kind_of_memory(budget: events.Budget | None) -> str:
    if not budget or budget.label == "RAM":
        return "RAM"
    return "MPS" if budget.device == events.APPLE_GPU else "CUDA"


def _step(event: events.Step, state: RunState) -> str | None:
    due = event.step % (state.number("training.logging_steps") or 1) == 0 or event.step == state.total_steps
    if not due and not state.just_healed:
        return None
    loss = "no target tokens" if event.loss is None else f"{event.loss:.2f}"
    if event.loss is None and event.target_tokens:  # only a script that is not healed applies such a step
        loss = "not finite"
    if event.no_grad_norm:
        loss += f" | Gradient norm: {event.no_grad_norm}"
    if rewards := rewards_in_words(event):
        loss += f" | {rewards.capitalize()}"
    memory = f"{state.memory_label}: {event.memory_mb / 1024:.1f}GB"
    line = f"Step {event.step}/{state.total_steps} | Loss: {loss} | {memory}"
    return f"{line} (STABLE)" if state.just_healed else line


def _checkpoint(event: events.Checkpoint) -> str | None:
    if event.status == "damaged":
        return f"[WARN] Checkpoint {event.step} is damaged and was passed over: {event.message}"
    if event.status == "failed":
        return f"[WARN] Checkpoint {event.step} was not saved: {event.message}. The save will be tried again"
    return f"[INFO] Checkpoint {event.step} {event.status}" if event.step and event.status != "removed" else None


def _remedy_of(heal: events.Heal) -> object:
    return heal.rank, heal.level, heal.rung, heal.micro_batch and heal.micro_batch[1]


def _repeats_the_last_step(event: events.Heal, state: RunState) -> bool:
    if not (last := state.last_step):
        return False
    if last.world_size > 1:  # a step's event tells only of the leader's share
        recent = takewhile(lambda each: each.step >= last.step, reversed(state.heals))
        return any(each.step == last.step and _remedy_of(each) == _remedy_of(event) for each in recent)
    if event.level == 2 and event.micro_batch:
        return last.micro_batch == event.micro_batch[1]
    return event.step > 0 and last.recompute != "off" and last.rung == event.rung


def _ready(event: events.Ready, state: RunState) -> str:
    held_out = f" ({event.validation_samples:,} more held out for validation)" if event.validation_samples else ""
    samples = f", {counted(event.samples, 'sample')}" if event.samples else ""  # a script may not say
    device = f" on {state.budget.device} with {size(state.budget.usable_mb)} usable" if state.budget else ""
    line = (
        f"[INFO] Training {event.trainable_parameters:,} parameters in {event.precision}{device}: "
        f"{counted(event.total_steps, 'step')}{samples}{held_out}"
    )
    return f"{line}\n[RESUME] Checkpoint {event.step} reloaded" if event.step else line


def _sample(event: events.SampleTouched) -> str:
    if event.is_excluded and not event.tokens_dropped:
        return f"[DATA] {PurePath(event.file).name} {event.position} is excluded from step {event.step} on"
    what = {
        "window": f"trained in windows of {event.clamp_length or 0:,}",
        "truncate": f"cut to {event.clamp_length or 0:,}",
        "skip": "skipped",
    }[event.action]
    tokens = f" ({event.tokens:,} tokens)" if event.tokens != 1 else ""
    return f"[DATA] {PurePath(event.file).name} {event.position}{tokens} {what}: {event.reason}"


def _closing(event: events.Finished, state: RunState) -> str:
    loss = state.data_loss.summary()
    if event.status == "done" and event.verdict == "worse":
        return f"[FAILED] Training reached its end with damaged weights, and with {loss}"
    if event.status == "done":
        if state.data_loss.entries:
            return f"[SUCCESS] Training finished with {loss}; see lineage.jsonl"
        return f"[SUCCESS] Full training finished with {loss}"
    so_far = f" So far: {loss}." if state.data_loss.entries else ""
    tag = {"stopped": "STOPPED", "gave_up": "GAVE UP", "crashed": "ERROR"}[event.status]
    return f"[{tag}] {event.message}{so_far}"
