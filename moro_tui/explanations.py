"""An entry of the heal log, or a whole run, in plain words."""

from moro_core.run import events
from moro_core.run.directory import RunDirectory
from moro_core.run.ledger import Origin
from moro_core.run.state import RunState
from moro_core.run.verdict import final_verdict, model_to_use
from moro_core.text import counted, duration
from moro_tui.link import Entry

Sections = list[tuple[str, str]]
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
_ROUTINE = {
    events.Checkpoint: "A resume goes on from the newest checkpoint. A rollback goes only to a certified one, whose "
    "weights were found sound, and whose next steps were healthy.",
    events.Validation: "The mean loss on rows that are never trained. If it rises while the training loss falls, the "
    "model is learning its rows by heart.",
    events.Heal: "A micro-batch of this size did not fit earlier, so the remedy came before a failure. "
    "The gradient is the same.",
    events.Answer: "The trainer's answer to a key or to `moro ctl`.",
    events.Finding: "A report from the sensors. `moro doctor` checks the whole machine.",
}


def explain(entry: Entry, state: RunState) -> Sections:
    event, incident = entry.event, entry.incident
    if isinstance(event, events.SampleTouched):
        return explain_sample(event, state)
    if incident is None or type(event) in (events.Checkpoint, events.Answer, events.Finding):
        return [("What happened", entry.line), ("What it means", _ROUTINE.get(type(event), "This is routine."))]
    drill = " This was a fire drill." if incident.injected else ""
    sections = [
        (
            "What happened",
            f"Step {incident.step}: {incident.fault.rstrip('.')}. {_MEANINGS.get(incident.kind, '')}{drill}",
        )
    ]
    places = [each.place for each in incident.samples] or [(incident.file or "", incident.line or 0, incident.row)]
    sections += [_sample(Origin(*place), state) for place in places[:3] if place[0]]
    sections.append(("What was done", "\n".join(incident.remedies) or "Nothing yet."))
    lost = "; ".join(map(_loss_of, incident.samples[:3])) or "no data lost"
    return [
        *sections,
        ("What it cost", f"{duration(incident.seconds)}; {counted(incident.steps_redone, 'step')} redone; {lost}."),
    ]


def explain_sample(entry: events.SampleTouched, state: RunState) -> Sections:
    done = {
        "window": "It was trained in overlapping windows.",
        "truncate": "Its tail was cut off.",
        "skip": "It was skipped.",
    }
    sample = f"A sample of {entry.tokens:,} tokens" if entry.tokens else "A row"
    is_hidden = entry.action == "truncate" and not entry.clamp_length
    return [
        ("What happened", f"{sample} was not trained as it is: {entry.reason.rstrip('.')}."),
        _sample(Origin(*entry.place), state),
        ("What was done", "The rest of it is trained." if is_hidden else done[entry.action]),
        ("What it cost", f"{_loss_of(entry).capitalize()}."),
    ]


def summary(state: RunState, run: RunDirectory) -> Sections:
    validation = state.validations[-1].loss if state.validations else None
    trained = f"{state.step:,} of {counted(state.total_steps, 'step')} in {duration(state.wall_seconds)}"
    losses = [
        f"{name} {value:.3f}" for name, value in (("loss", state.loss), ("validation", validation)) if value is not None
    ]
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
        return [*sections, ("Why it ended", state.finished.message)] if state.finished else sections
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
