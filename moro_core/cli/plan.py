"""`moro plan`"""

from contextlib import closing
from typing import Annotated

import typer

from moro_core.cli.plan_report import print_plan
from moro_core.cli.printer import Printer
from moro_core.cli.shell import AsJson, print_json
from moro_core.cli.train_options import TrainOptions, with_train_options
from moro_core.config.resolve import UNNAMED_DATA, UNNAMED_MODEL
from moro_core.config.settings import Settings
from moro_core.data.survey import checked_survey
from moro_core.heap import here_to_stay
from moro_core.model.folder import check_model
from moro_core.planning.card import declared_card
from moro_core.planning.memory_plan import MemoryPlan


@with_train_options
def plan(
    options: TrainOptions,
    workers: Annotated[
        int, typer.Option(min=1, max=4096, help="Plan for so many workers, each with such a device.")
    ] = 1,
    as_json: AsJson = False,
) -> None:
    """Predict the memory that a run needs. For this machine, or a card of --vram GB; no weights are loaded."""
    has_data = options.gives("dataset.source")
    settings, notes = options.settings(*([] if has_data else [UNNAMED_MODEL, UNNAMED_DATA]))
    memory_plan = _predict(settings, has_data, workers) if options.gives("model.name") else _budget(settings)
    memory_plan.notes += notes
    if as_json:
        print_json(memory_plan)
    else:
        print_plan(memory_plan, settings)


def _budget(settings: Settings) -> MemoryPlan:
    if card := declared_card(settings.training.device, settings.memory):
        return card.memory_plan()
    from moro_core.planning.this_machine import card_for

    return card_for(settings.training.device, settings.memory).memory_plan()


def _predict(settings: Settings, has_data: bool, workers: int) -> MemoryPlan:
    check_model(settings)
    with closing(Printer()) as printer:
        data = checked_survey(settings.dataset, settings.training.objective, printer.progress()) if has_data else None
        with here_to_stay():
            from moro_core.planning.planner import Planner

        return Planner(settings, data, printer.progress(), workers).memory_plan(settings)
