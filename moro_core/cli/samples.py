"""`moro samples`"""

import shlex
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

import msgspec
import typer

from moro_core.cli.shell import AsJson, Run, print_json
from moro_core.errors import BadInput
from moro_core.run.directory import RunDirectory
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState
from moro_core.text import ending, labelled, printable

if TYPE_CHECKING:
    from moro_core.run.hardness import TrainedSample

_HARDEST_BY_DEFAULT, _CHARACTERS_SHOWN = 10, 200


def samples(
    run: Run,
    step: Annotated[int | None, typer.Option(min=1, metavar="N", help="The rows of this step, by loss.")] = None,
    hardest: Annotated[
        int | None, typer.Option(min=1, metavar="K", help=f"The run's K hardest rows. Default: {_HARDEST_BY_DEFAULT}.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List training rows by their loss. The hardest ones often have a wrong answer."""
    from moro_core.run.hardness import hardest_samples, samples_of_step, why_there_are_none

    if step and hardest:
        raise BadInput("--step and --hardest cannot both hold. Keep one of them.")
    directory = RunDirectory.find(run)
    state = RunReader(directory).catch_up()
    if step:
        found = samples_of_step(directory, step) if step <= state.step else []
    else:
        found = hardest_samples(directory, state.step, hardest or _HARDEST_BY_DEFAULT)
    if not found and (why := why_there_are_none(state, step)):
        raise BadInput(f"{directory.path}: {why}")
    if as_json:
        print_json(
            {"samples": [msgspec.to_builtins(each) | {"excluded": each.sample in state.exclusions} for each in found]}
        )
    elif not found:
        print(f"Step {step:,} trained no row.")
    else:
        print(f"Step {step:,}, the highest loss first" if step else "The hardest rows")
        print(printable("\n".join(_lines(found, directory, state))))


def _lines(found: Sequence["TrainedSample"], run: RunDirectory, state: RunState) -> Iterator[str]:
    from moro_core.data.passages import SampleTexts

    texts = SampleTexts(run, state)
    for each in found:
        excluded = ", excluded" if each.sample in state.exclusions else ""
        figures = f"loss {each.loss:.2f} at step {each.step:,}, when {each.usual_loss:.2f} was usual"
        yield f"\n{state.name_of(each.place)}  {figures}{excluded}"
        if passages := texts.passages(each):
            last = max((at for at, passage in enumerate(passages) if passage.trained), default=0)
            if before := " ".join("".join(passage.text for passage in passages[:last]).split()):
                yield labelled("Context", ending(before, _CHARACTERS_SHOWN))
            text = " ".join(passages[last].text.split())
            yield labelled("Trained", text[:_CHARACTERS_SHOWN] + ("..." if len(text) > _CHARACTERS_SHOWN else ""))
        else:
            yield labelled("In the file", texts.in_the_file(each))
    if not state.ended:
        yield f"\nTo train on without a row: moro ctl {shlex.quote(str(run.path))} exclude FILE:LINE"
