"""The flags of the commands that load a run's model: `moro eval`, `moro chat` and `moro export`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from moro_core.cli.printer import Printer
from moro_core.config.sources import from_assignment, from_mapping
from moro_core.errors import BadInput
from moro_core.heap import here_to_stay
from moro_core.run.directory import RunDirectory
from moro_core.run.journal import Journal
from moro_core.run.progress import Progress
from moro_core.trained.steps import ChosenStep, check_base, choose_step

_CHANGEABLE = ("dataset.source", "dataset.validation_source", "training.checkpoint_dir", "memory.")

Step = Annotated[
    str | None,
    typer.Option(metavar="best|last|N", help="Which weights. By default the best validation's, or else the last."),
]
BaseModel = Annotated[str | None, typer.Option("--model", metavar="NAME", help="The base model, if it has moved.")]
Device = Annotated[
    str | None,
    typer.Option(metavar="cpu|mps|cuda:N", help="By default the run's, or the CPU if a live run leaves no room there."),
]
NewTokens = Annotated[int | None, typer.Option(min=1, max=2**20, metavar="N", help="The most tokens of an answer.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting of the run for now, such as memory.vram_gb."),
]


def chosen_step(
    run: str, step: str | None, model: str | None, device: str | None, overrides: list[str] | None
) -> ChosenStep:
    """Find the weights to load, and check that their base is there. OOMs are healed whatever the run did."""
    given = from_mapping({"healing.enabled": True}, "moro")
    given += from_mapping({"model.name": model}, "--model") if model else []
    given += from_mapping({"training.device": device}, "--device") if device else []
    for item in (item for text in overrides or () for item in from_assignment(text)):
        if not item.key.startswith(_CHANGEABLE):
            raise BadInput(f"--set {item.key}: only these can differ from the run's: {', '.join(_CHANGEABLE)}*.")
        given.append(item)
    chosen = choose_step(RunDirectory.find(run), step, given)
    check_base(chosen)
    return chosen


@contextmanager
def starting_pytorch(progress: Progress) -> Iterator[None]:
    """Announce the import of PyTorch, and have its idle threads sleep: spinning, they would stall a trainer's."""
    progress.begin("Starting PyTorch")
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    with here_to_stay():
        yield


def reporting_to(printer: Printer, chosen: ChosenStep) -> tuple[Journal, Progress]:
    """Return a journal and a progress report that only print. The run's own journal belongs to its trainer."""
    journal = Journal(chosen.settings)
    journal.subscribe(printer)
    return journal, Progress(journal.emit)
