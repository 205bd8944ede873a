"""An entry of the heal log, or a whole run, in plain words."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.ledger import Origin
from moro_core.run.rollbacks import cost_of_going_back
from moro_core.run.state import RunState
from moro_core.run.story import Incident
from moro_core.run.verdict import final_verdict, model_to_use
from moro_core.text import counted, duration
from moro_tui.headline import course, loss
from moro_tui.link import Entry

Sections = list[tuple[str, str]]
_ROWS_NAMED, _LINES_OF_OUTPUT = 3, 6
_MEANINGS = {
    "oom": "The step needed more memory than the budget allows. The attempt was thrown away, so no weight was touched.",
    "nan": "A value was no number. Nothing that was trained from it is kept.",
    "spike": "Rows that the model has been measured on before got clearly worse, so the weights were damaged.",
    "corruption": "The device gave two results for one computation, so it may be failing.",
    "memory": "The machine ran out of RAM, and the kernel ended the trainer.",
    "hang": "The trainer stopped making progress.",
    "heat": "The GPU came close to the temperature at which it protects itself.",
    "silent": "The other workers went on without it.",
    "drained": "It left between two steps, so no step was lost.",
    "mismatch": "Every worker applies the same update, so one of them has faulty memory or arithmetic.",
}
_A_NEIGHBOUR = "The step would fit without them. The run is saved, and goes on by itself when the memory is free."
_STREAMING = (
    "These layers lie off the device, and each comes in while the one before computes. The gradient is the same."
)
_ROUTINE = {
    events.Checkpoint: "A resume goes on from the newest checkpoint. A rollback goes only to a certified one, whose "
    "weights were found sound, and whose next steps were healthy.",
    events.Validation: "The mean loss on rows that are never trained. If it rises while the training loss falls, the "
    "model is learning its rows by heart.",
    events.Heal: "A micro-batch of this size did not fit earlier, so the remedy came before a failure. "
    "The gradient is the same.",
    events.Answer: "The trainer's answer to a key or to `moro ctl`.",
    events.Queued: "A supervisor waits in the background, and holds no GPU meanwhile.",
    events.Finding: "A report from the sensors. `moro doctor` checks the whole machine.",
}


def explain(entry: Entry, state: RunState, run: RunDirectory) -> Sections:
    event, incident = entry.event, entry.incident
    if isinstance(event, events.SampleTouched):
        return explain_sample(event, state)
    if isinstance(event, events.Finished):
        return summary(state, run) if event is state.finished else [("What happened", entry.line)]
    if isinstance(event, events.Notice) and event.hard_step:
        return _hard_step(event.hard_step, entry.line, state, run)
    if isinstance(event, events.Finding) and event.kind == "neighbour":
        return [("What happened", entry.line), ("What it means", _A_NEIGHBOUR)]
    if isinstance(event, events.Heal) and not event.step and event.rung == "streaming":
        return [("What happened", entry.line), ("What it means", _STREAMING)]
    if incident and type(event) not in (events.Checkpoint, events.Answer, events.Finding):
        return _incident(incident, state)
    meaning = _ROUTINE.get(type(event), "This is routine." if entry.line.startswith("[INFO]") else "")
    return [("What happened", entry.line), *([("What it means", meaning)] if meaning else [])]


def explain_the_end(state: RunState, run: RunDirectory) -> Sections:
    """Explain why an unfinished run has no working trainer, and what a resume would cost."""
    when = f"after step {state.step:,}" if state.step else "before its first step"
    if state.finished:
        sections = [("Why it ended", state.finished.message)]
    elif state.state == "hung":
        why = f"The trainer's process is there, but has given no sign of life {when}. A supervisor would restart it."
        sections = [("What happened", why)]
    else:
        causes = "A kill, a lack of RAM, a reboot or a power cut does that."
        sections = [("What happened", f"The trainer died {when}, and could not say why. {causes}")]
    if not state.finished and (output := _last_lines(run.output)):
        sections.append(("Its last output", output))
    step = max(state.checkpoints, default=0)
    redone = f", and redoes {cost_of_going_back(state, step)}" if step < state.step else ", and loses no step"
    return [*sections, ("A resume", f"It goes on from {f'checkpoint {step:,}' if step else 'the start'}{redone}.")]


def _incident(incident: Incident, state: RunState) -> Sections:
    drill = " This was a fire drill." if incident.injected else ""
    meaning = _MEANINGS.get(incident.kind, "")
    sections = [("What happened", f"Step {incident.step}: {incident.fault.rstrip('.')}. {meaning}{drill}")]
    rejection = next((each for each in state.divergences if each.time == incident.time), None)
    if incident.samples:
        sections += [_sample(Origin(*each.place), state) for each in incident.samples[:_ROWS_NAMED]]
    elif incident.file:
        sections.append(_sample(Origin(incident.file, incident.line or 0, incident.row), state))
    elif rejection:
        sections += _hardest_rows(rejection.samples, state)
    sections.append(("What was done", "\n".join(incident.remedies) or "Nothing yet."))
    lost = "; ".join(map(_loss_of, incident.samples[:_ROWS_NAMED])) or "no data lost"
    cost = f"{duration(incident.seconds)}; {counted(incident.steps_redone, 'step')} redone; {lost}."
    return [*sections, ("What it cost", cost)]


def _hard_step(step: int, line: str, state: RunState, run: RunDirectory) -> Sections:
    from moro_core.run.hardness import samples_of_step

    meaning = "The loss spiked, but the weights were sound, so the cause is hard data. If a row is wrong, exclude it."
    return [("What happened", line), *_hardest_rows(samples_of_step(run, step), state), ("What it means", meaning)]


def _hardest_rows(samples: Sequence[events.SampleLoss], state: RunState) -> Sections:
    """Name the first of some samples with its text, and the next few by their places."""
    if not samples:
        return []
    first, *others = samples[:_ROWS_NAMED]
    sections = [(f"Its hardest row (loss {loss(first.loss)})", _sample(Origin(*first.place), state)[1])]
    if others:
        sections.append(("The next", ", ".join(f"{state.name_of(each.place)} ({loss(each.loss)})" for each in others)))
    return sections


def _last_lines(path: Path) -> str:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 100 * _LINES_OF_OUTPUT))
        return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-_LINES_OF_OUTPUT:])
    return ""


def explain_sample(entry: events.SampleTouched, state: RunState) -> Sections:
    done = {
        "window": "It was trained in overlapping windows.",
        "truncate": "Its tail was cut off.",
        "skip": "It was skipped.",
    }
    if entry.is_excluded:
        cost = f"{counted(entry.tokens_dropped, 'token')} not trained." if entry.tokens_dropped else "Nothing yet."
        what = "This row was excluded. The steps that would have trained it go without it."
        return [("What happened", what), _sample(Origin(*entry.place), state), ("What it cost", cost)]
    sample = f"A sample of {entry.tokens:,} tokens" if entry.tokens else "A row"
    is_hidden = entry.action == "truncate" and not entry.clamp_length
    return [
        ("What happened", f"{sample} was not trained as it is: {entry.reason.rstrip('.')}."),
        _sample(Origin(*entry.place), state),
        ("What was done", "The rest of it is trained." if is_hidden else done[entry.action]),
        ("What it cost", f"{_loss_of(entry).capitalize()}."),
    ]


def summary(state: RunState, run: RunDirectory) -> Sections:
    trained = f"{state.step:,} of {counted(state.total_steps, 'step')} in {duration(state.wall_seconds)}"
    losses = filter(None, ["" if state.loss is None else f"loss {state.loss:.3f}", course(state)])
    sections = [
        ("Training", "; ".join([trained, *losses])),
        ("Healing", f"{state.story.tally()}; goodput {state.goodput:.0%}; {state.data_loss.summary()}"),
    ]
    if verdict := final_verdict(state):
        sections.insert(0, (f"Verdict: {verdict.name}", verdict.explanation))
    if state.state == "done" and verdict and verdict.name == "worse":
        return sections
    if state.state == "done" and state.script:
        return [*sections, ("The model", f"It is wherever {state.script} saves it.")]
    if state.state != "done":
        return [*explain_the_end(state, run), *sections] if state.is_down else sections
    package, loader = ("peft", "AutoPeftModelForCausalLM")
    if state.settings.get("adapter.type") == "none":
        package, loader = "transformers", "AutoModelForCausalLM"
    folder = str(model_to_use(state, run))
    usage = f"from {package} import {loader}\nmodel = {loader}.from_pretrained(\n    {folder!r})"
    return [*sections, ("The model", folder), ("To use it", usage)]


def _loss_of(entry: events.SampleTouched) -> str:
    if entry.action == "window":
        lost = (
            f"{counted(entry.tokens_dropped, 'token')} never seen, and"
            if entry.tokens_dropped
            else "no token lost, but"
        )
        return f"{lost} at most {entry.clamp_length:,} tokens of context"
    return f"{counted(entry.tokens_dropped, 'token') if entry.tokens else 'one row'} not trained"


def _sample(origin: Origin, state: RunState) -> tuple[str, str]:
    from moro_core.data.preview import preview  # the first frame does not wait for the readers

    encoding = str(state.settings.get("dataset.encoding", "auto"))
    return "Which sample", f"{origin}\n{preview(origin, encoding)}"
