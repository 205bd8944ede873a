"""`moro data`"""

from contextlib import closing
from typing import TYPE_CHECKING, Annotated

import typer

from moro_core.cli.printer import Printer
from moro_core.cli.shell import AsJson, print_json
from moro_core.cli.train_options import DataPaths, TrainOptions, with_train_options
from moro_core.config.resolve import UNNAMED_MODEL
from moro_core.config.settings import Settings
from moro_core.data.survey import checked_survey
from moro_core.heap import here_to_stay
from moro_core.model.folder import check_model
from moro_core.run.progress import Progress

if TYPE_CHECKING:
    from moro_core.data.profile import Profile


@with_train_options
def data(
    options: TrainOptions,
    paths: DataPaths = None,
    sample: Annotated[int, typer.Option(min=1, metavar="N", help="Which sample to show.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Show how the data is read, and which of its tokens are trained."""
    from moro_core.cli.data_report import print_report

    options = options.with_data(paths)
    settings, notes = options.settings(UNNAMED_MODEL)
    with closing(Printer()) as printer:
        found = _profile(settings, options.gives("model.name"), sample, printer.progress())
    found.remarks[:0] = notes
    if as_json:
        print_json(found)
    else:
        print_report(found, settings)


def _profile(settings: Settings, has_model: bool, sample: int, progress: Progress) -> "Profile":
    from moro_core.data.profile import profile

    check_model(settings)
    rows = checked_survey(settings.dataset, settings.training.objective, progress)
    progress.begin("Tokenizing")
    if has_model:
        with here_to_stay():
            from moro_core.model.language_data import longest_row, tokenize
        from moro_core.model.source import ModelSource

        corpus = tokenize(rows, source := ModelSource(settings), settings, progress)
        return profile(rows, corpus, source.tokenizer, settings.model.name, longest_row(settings, source), sample)

    from moro_core.data.byte_tokens import ByteTokens
    from moro_core.data.corpus import Corpus

    corpus = Corpus.read(rows, settings.dataset, in_bytes := ByteTokens(), settings.project.seed, progress)
    return profile(rows, corpus, in_bytes, None, None, sample)
