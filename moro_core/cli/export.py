"""`moro export`"""

import re
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from moro_core.cli.model_options import BaseModel
from moro_core.cli.printer import Printer
from moro_core.cli.shell import Run
from moro_core.config.sources import from_mapping
from moro_core.errors import BadInput
from moro_core.export import export_run, export_to_ollama
from moro_core.run.directory import RunDirectory
from moro_core.text import printable
from moro_core.trained.steps import choose_step

_QUANTIZATIONS = ("q8_0", "q4_K_M", "q4_K_S")
_OLLAMA_NAME = re.compile(r"(\w[\w.:-]*/){0,2}\w[\w.-]{0,79}(:\w[\w.-]{0,79})?", re.ASCII)


def export(
    run: Run,
    folder: Annotated[Path, typer.Argument(help="A new or empty folder.", metavar="DIR")],
    step: Annotated[
        str, typer.Option(help="Which weights: the best validation's, the last, or a step's.", metavar="best|last|N")
    ] = "last",
    merge: Annotated[bool, typer.Option("--merge", help="Merge the adapter into its base model.")] = False,
    ollama: Annotated[
        str | None, typer.Option(metavar="NAME", help="Merge, write a Modelfile, and import that into Ollama.")
    ] = None,
    quantize: Annotated[
        str | None, typer.Option(metavar="|".join(_QUANTIZATIONS), help="Have Ollama quantize its copy.")
    ] = None,
    model: BaseModel = None,
) -> None:
    """Write the adapter or a merged model. It gets its tokenizer and a model card. The run need not have finished."""
    _check_for_ollama(ollama, quantize)
    overrides = from_mapping({"model.name": model}, "--model") if model else []
    chosen, folder = choose_step(RunDirectory.find(run), step, overrides), folder.expanduser().resolve()
    with closing(Printer()) as printer:
        if ollama:
            lines = export_to_ollama(chosen, folder, ollama, quantize, printer.progress())
        else:
            lines = export_run(chosen, folder, printer.progress(), merge=merge, has_new_base=bool(model))
        for line in lines:
            printer.say(printable(line))


def _check_for_ollama(name: str | None, quantize: str | None) -> None:
    if name is not None and not _OLLAMA_NAME.fullmatch(name):
        raise BadInput(f"--ollama {name}: a name has letters, digits and _.-, as in support-bot or support-bot:v2.")
    if quantize and not name:
        raise BadInput("--quantize is for Ollama's copy of the model. Add --ollama NAME.")
    if quantize and quantize.lower() not in map(str.lower, _QUANTIZATIONS):
        raise BadInput(f"--quantize {quantize}: Ollama has {', '.join(_QUANTIZATIONS)}.")
