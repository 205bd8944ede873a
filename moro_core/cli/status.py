"""`moro status`"""

import json
from typing import Annotated, Any

import typer

from moro_core.run.directory import RunDirectory
from moro_core.run.reader import RunReader
from moro_core.run.state import LEVEL_NAMES, RunState
from moro_core.text import duration, printable, size


def status(
    run: Annotated[str, typer.Argument(help="The run's directory, or its name under ./runs.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Say where a run stands: live, ended or dead."""
    directory = RunDirectory.find(run)
    state = RunReader(directory).catch_up()
    if as_json:
        print(json.dumps(_facts(state, directory)))
    else:
        print(printable("\n".join(f"{label:<12} {text}" for label, text in _lines(state, directory) if text)))


def _facts(state: RunState, run: RunDirectory) -> dict[str, Any]:
    started, loss = state.started, state.data_loss
    return {
        "name": state.settings.get("project.name"),
        "state": state.state,
        "step": state.step,
        "total_steps": state.total_steps,
        "loss": state.loss,
        "lr_scale": state.lr_scale,
        "eta_seconds": state.eta_seconds,
        "goodput": state.goodput,
        "workers": [{"rank": 0, "pid": started.pid, "host": started.host}] if started and not state.ended else [],
        "heals": {str(level): state.remedies[level] for level in LEVEL_NAMES},
        "certified": state.certified,
        "samples_clamped": loss.samples_clamped,
        "samples_skipped": loss.samples_skipped,
        "tokens_dropped": loss.tokens_dropped,
        "message": state.finished.message if state.finished else "",
        "final": str(run.final) if state.state == "done" else None,
    }


def _lines(state: RunState, run: RunDirectory) -> list[tuple[str, Any]]:
    step, budget, eta = state.last_step, state.budget, state.eta_seconds
    heals = [f"{name} x{state.remedies[level]}" for level, name in LEVEL_NAMES.items() if state.remedies[level]]
    closing = {
        "done": f"The model is in {run.final}",
        "dead": f"The trainer died. Resume with `moro train --run-dir {run.path}`.",
    }.get(state.state, state.finished and state.finished.message)
    return [
        ("Run", state.settings.get("project.name")),
        ("State", state.state + (f": {state.loading.message}" if state.loading and not state.ended else "")),
        ("Step", f"{state.step}/{state.total_steps}" + (f", about {duration(eta)} left" if eta else "")),
        ("Loss", state.loss is not None and f"{state.loss:.4f}"),
        (state.memory_label, step and budget and f"{size(step.memory_mb)} of {size(budget.usable_mb)} usable"),
        ("Heals", ", ".join(heals) or "none"),
        ("Certified", ", ".join(map(str, state.certified)) or "none"),
        ("Data", state.data_loss.summary()),
        ("Goodput", f"{state.goodput:.0%}"),
        ("Note", closing),
    ]
