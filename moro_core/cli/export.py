"""`moro export`"""

from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from moro_core.cli.printer import Printer
from moro_core.cli.shell import Run
from moro_core.config.sources import from_mapping
from moro_core.export import export_run
from moro_core.run.directory import RunDirectory
from moro_core.text import printable


def export(
    run: Run,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.", metavar="DIR")],
    step: Annotated[
        str, typer.Option(help="Which weights: the best validation's, the last, or a step's.", metavar="best|last|N")
    ] = "last",
    merge: Annotated[bool, typer.Option("--merge", help="Merge the adapter into its base model.")] = False,
    model: Annotated[
        str | None, typer.Option(help="The base model, if it has moved.", metavar="NAME", show_default=False)
    ] = None,
) -> None:
    """Write the adapter or a merged model. It gets its tokenizer and a model card. The run need not have finished."""
    overrides = from_mapping({"model.name": model}, "--model") if model else []
    with closing(Printer()) as printer:
        folder = folder.expanduser().resolve()
        said = export_run(RunDirectory.find(run), folder, step, merge, overrides, printer.progress())
    print(printable(said))
