"""`moro status`"""

import time
from typing import Annotated, Any

import typer

from moro_core.cli.shell import AsJson, Run, print_json
from moro_core.run.answers import answer_lines, read_answers
from moro_core.run.directory import RunDirectory
from moro_core.run.events import Finding
from moro_core.run.reader import RunReader
from moro_core.run.state import LEVEL_NAMES, RunState
from moro_core.run.verdict import final_verdict, model_to_use, rewards_in_words, validation_figures
from moro_core.run.worker_table import COLUMNS, cells, headcount
from moro_core.text import counted, date_and_time, duration, printable, size

_INCIDENTS_TOLD = 30


def status(
    run: Run,
    answers: Annotated[
        bool, typer.Option("--answers", help="Show how the answers to held-out prompts changed.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Say where a run stands, and tell its story. That is each fault, its remedy and its cost."""
    directory = RunDirectory.find(run)
    state = RunReader(directory).catch_up()
    if as_json:
        print_json(_facts(state, directory) | ({"answers": list(read_answers(directory, state))} if answers else {}))
    elif answers:
        print(printable("\n".join(answer_lines(list(read_answers(directory, state))))))
    else:
        lines = [f"{label:<12} {text}" for label, text in _lines(state, directory) if text]
        print(printable("\n".join(lines + _worker_lines(state) + _story(state))))


def _facts(state: RunState, run: RunDirectory) -> dict[str, Any]:
    loss = state.data_loss
    return {
        "name": state.settings.get("project.name"),
        "state": state.state,
        "step": state.step,
        "total_steps": state.total_steps,
        "loss": state.loss,
        "verdict": state.finished.verdict if state.finished else None,
        "validation": validation_figures(state),
        "lr_scale": state.lr_scale,
        "eta_seconds": state.eta_seconds,
        "goodput": state.goodput,
        "workers": _workers(state),
        "spares": [each for each in state.workers if each.rank is None],
        "supervisor_pid": None if state.ended else _supervisor(state),
        "heals": {str(level): state.remedies[level] for level in LEVEL_NAMES},
        "certified": state.certified,
        "samples_clamped": loss.samples_clamped,
        "samples_skipped": loss.samples_skipped,
        "tokens_dropped": loss.tokens_dropped,
        "incidents": state.story.incidents,
        "findings": state.findings,
        "message": state.finished.message if state.finished else "",
        "final": str(run.final) if state.state == "done" and not state.script else None,
    }


def _supervisor(state: RunState) -> int | None:
    if state.queued:
        return state.queued.pid
    return state.started.supervisor_pid if state.started else None


def _workers(state: RunState) -> list[Any]:
    if not (started := state.started) or started.layout:
        return [each for each in state.workers if each.rank is not None]
    has_worker = not state.ended and state.state not in {"queued", "restarting"}
    return [{"rank": 0, "pid": started.pid, "host": started.host}] if has_worker else []


def _worker_lines(state: RunState) -> list[str]:
    rows = [
        dict(zip(COLUMNS, COLUMNS, strict=True)),
        *(cells(each, time.time(), is_paused=state.paused_by_command) for each in state.workers),
    ]
    widths = {name: max(len(row[name]) for row in rows) for name in COLUMNS}
    lines = ["  ".join(text.ljust(widths[name]) for name, text in row.items()).rstrip() for row in rows]
    return ["", *lines] if state.workers else []


def _lines(state: RunState, run: RunDirectory) -> list[tuple[str, Any]]:
    step, budget, eta = state.last_step, state.budget, state.eta_seconds
    heals = [f"{name} x{state.remedies[level]}" for level, name in LEVEL_NAMES.items() if state.remedies[level]]
    is_launched = state.script or (state.started and state.started.layout)
    command = "the command that launched it" if is_launched else f"`moro train --run-dir {run.path}`"
    closing = {
        "done": "" if state.script or state.damage else f"The model is in {model_to_use(state, run)}",
        "queued": state.queued and f"It starts after {state.queued.after}. `moro ctl {run.path} stop` cancels that.",
        "hung": "The trainer has fallen silent. Unless a supervisor does so, kill it and resume the run.",
        "dead": f"The trainer died. Resume with {command}.",
    }.get(state.state, state.finished and state.finished.message)
    return [
        ("Run", state.settings.get("project.name")),
        ("Directory", run.path),
        ("State", state.state + (f": {state.loading.message}" if state.loading and not state.ended else "")),
        ("Step", f"{state.step}/{state.total_steps}" + (f", about {duration(eta)} left" if eta else "")),
        ("Loss", state.loss is not None and f"{state.loss:.4f}"),
        ("Gradient", step and step.no_grad_norm and f"its norm is {step.no_grad_norm}"),
        ("Validation", _validation(state)),
        ("Rewards", state.validations and rewards_in_words(state.validations[-1])),
        ("Verdict", final_verdict(state)),
        (state.memory_label, step and budget and f"{size(step.memory_mb)} of {size(budget.usable_mb)} usable"),
        ("Workers", state.workers and headcount(state)),
        ("Heals", ", ".join(heals) or "none"),
        ("Certified", ", ".join(map(str, state.certified)) or "none"),
        ("Data", state.data_loss.summary()),
        ("Goodput", f"{state.goodput:.0%} of {duration(state.wall_seconds)} went into steps that were kept"),
        ("Note", closing),
    ]


def _validation(state: RunState) -> str:
    figures = validation_figures(state)
    labels = {"start": "at the start", "best": f"at best (step {figures['best_step']})", "last": "last"}
    return ", ".join(f"{figures[name]:.4f} {label}" for name, label in labels.items() if figures[name] is not None)


def _story(state: RunState) -> list[str]:
    incidents, lines = state.story.incidents, []
    if incidents:
        steps = sum(each.steps_redone for each in incidents)
        lines += ["", f"{state.story.tally()} and {counted(steps, 'step')}:"]
    if (untold := len(incidents) - _INCIDENTS_TOLD) > 0:
        lines.append(f"(the first {untold:,} are left out here; --json has them all)")
    for incident in incidents[-_INCIDENTS_TOLD:]:
        drill, redone = " (injected)" if incident.injected else "", counted(incident.steps_redone, "step")
        lines += ["", f"{date_and_time(incident.time)}  Step {incident.step}: {incident.fault}{drill}"]
        lines += [f"    Remedy: {remedy}" for remedy in incident.remedies]
        lines += [f"    Data:   {each.file} {each.position} ({each.action})" for each in incident.samples]
        lines.append(f"    Cost:   {duration(incident.seconds)}, {redone} redone")
    if findings := state.findings[-_INCIDENTS_TOLD:]:
        lines += ["", "Health:", *(f"{date_and_time(finding.time)}  {_told(finding)}" for finding in findings)]
    return lines


def _told(finding: Finding) -> str:
    return finding.message if finding.rank is None else f"Worker {finding.rank}: {finding.message}"
