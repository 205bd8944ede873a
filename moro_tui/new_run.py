"""Leading a newcomer to a run: pick a file, see how it is read, pick a model, see whether it fits, start."""

import os
import shlex
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, ClassVar

from textual.app import App
from textual.content import Content
from textual.worker import get_current_worker

from moro_core.cli.train_options import MODELS, ModelSize, TrainOptions
from moro_core.config.enough import settings_for
from moro_core.data.byte_tokens import ByteTokens
from moro_core.data.folders import is_named_like_data
from moro_core.data.passages import passages_of
from moro_core.data.reading import UnknownColumns
from moro_core.data.rows import Remarks, Skip
from moro_core.data.samples import Sample
from moro_core.data.survey import Survey, checked_survey, first_few
from moro_core.data.tokens import Encoder
from moro_core.errors import BadInput
from moro_core.run.faults import StopRequested
from moro_core.run.progress import Progress
from moro_core.text import counted, listed, printable, size
from moro_tui.dialogs.form import Form, FormField
from moro_tui.dialogs.frame import text_width
from moro_tui.dialogs.launch import LaunchForm
from moro_tui.dialogs.picker import Choice, Picker
from moro_tui.draft import Draft, assignments_in
from moro_tui.panes.sample_text import marked
from moro_tui.process import command_line
from moro_tui.steering import complain

_MOST_CHOICES, _MOST_ENTRIES_SEARCHED, _CHARACTERS_OF_A_PASSAGE = 200, 5000, 300
_OF_NO_DATA = ("events.jsonl", "tokenizer.json")  # a folder with these is a run or a model
_SIZES = ("135M, and quick even on a CPU", "360M", "1.7B, for a GPU")


class NewRun:
    """Each step opens the next, and Esc goes back to the one before."""

    def __init__(self, app: App[Any], models_used: Collection[str]) -> None:
        self._app, self._models_used = app, models_used

    def pick_a_file(self) -> None:
        def picked(source: str | None) -> None:
            if source:
                self._show_the_reading(Draft(TrainOptions(data=[source], model=MODELS[ModelSize.small])))

        question = "Which data is to be learned? Pick a file, or type a path, a glob or hf:OWNER/NAME."
        self._app.push_screen(Picker("New run, 1 of 4: the data", question, _files, picked))

    def _show_the_reading(self, draft: Draft) -> None:
        self._app.push_screen(_Reading(draft, self._pick_a_model, self.pick_a_file))

    def _pick_a_model(self, draft: Draft, rows: int) -> None:
        def picked(model: str | None) -> None:
            if model:
                self._start(replace(draft, options=replace(draft.options, model=model)), rows)
            else:
                self._show_the_reading(draft)

        question = "Which model is to be tuned? Pick one, or type a name on the Hub or a folder."
        self._app.push_screen(Picker("New run, 3 of 4: the model", question, self._models, picked))

    def _start(self, draft: Draft, rows: int) -> None:
        go_back = partial(self._pick_a_model, rows=rows)
        try:
            settings = draft.settings()
            given = {*draft.values, *draft.options.given_keys()}
            values = {key: value for key, (value, _) in settings_for(rows, settings, given).items()}
            name = Path(settings.dataset.source[0]).name.partition(".")[0].strip("*?[] ") or "run"
            fitted = draft.with_values(
                values | ({} if "project.name" in given else {"project.name": draft.free_name(name)})
            )
            self._app.push_screen(LaunchForm("New run, 4 of 4: fit and start", fitted, go_back))
        except BadInput as problem:
            complain(self._app, str(problem))
            go_back(draft)

    def _models(self, typed: str) -> list[Choice]:
        known = dict.fromkeys(self._models_used, "used here before") | dict(zip(MODELS.values(), _SIZES, strict=True))
        choices = [Choice(name, note) for name, note in known.items() if typed.casefold() in name.casefold()]
        return [*choices, Choice(typed, "as typed")] if typed and typed not in known else choices


class _Reading(Form):
    """How a file is read. That goes on in a thread, and the trainer finds its result in the cache."""

    HINTS: ClassVar[dict[str, str]] = {"enter": "go on", "escape": "back"}

    def __init__(self, draft: Draft, go_on: Callable[[Draft, int], None], go_back: Callable[[], None]) -> None:
        self._draft, self._go_on, self._go_back = draft, go_on, go_back
        self._read_with: str | None = None  # the settings that the report is for
        self._report: tuple[Content, int] | BadInput | None = None  # with the usable rows
        meaning = "Only if it is misread, such as dataset.columns.prompt=Question. Enter reads it again."
        super().__init__(
            "New run, 2 of 4: how it is read", [FormField("settings", "Settings", _joined(draft), meaning)]
        )

    def on_mount(self) -> None:
        self._begin_reading()

    def action_cancel(self) -> None:
        self.dismiss()
        self._go_back()

    def outcome(self) -> Content:
        if isinstance(self._report, BadInput):
            return Content.styled(f"✗ {printable(str(self._report))}", "$error")
        return self._report[0] if self._report else Content.styled("Reading...", "$faint")

    def submit(self) -> None:
        if self._read_with != self.values["settings"] or isinstance(self._report, BadInput):
            self._begin_reading()
        elif isinstance(self._report, tuple):
            self.dismiss()
            self._go_on(self._draft, self._report[1])

    def _begin_reading(self) -> None:
        self._read_with, self._report = self.values["settings"], None
        try:
            self._draft = replace(self._draft, values=assignments_in(self._read_with))
        except BadInput as problem:
            self._report = problem
        else:
            self.run_worker(partial(self._read, self._draft), thread=True, exclusive=True)
        self.check()

    def _read(self, draft: Draft) -> None:
        worker, note = get_current_worker(), ""

        def stop_if_left() -> None:
            if worker.is_cancelled:
                raise StopRequested

        report: tuple[Content, int] | BadInput
        progress = Progress(lambda _: None, pulse=stop_if_left)
        try:
            try:
                survey = checked_survey(draft.settings().dataset, draft.settings().training.objective, progress)
            except UnknownColumns as unknown:
                if not unknown.guess:
                    raise
                draft = draft.with_values({f"dataset.columns.{part}": name for part, name in unknown.guess.items()})
                survey, note = (
                    checked_survey(draft.settings().dataset, draft.settings().training.objective, progress),
                    "The columns are a guess. Check them.",
                )
            report = _described(survey, draft, note, text_width(self.app)), survey.usable
        except BadInput as problem:
            report = problem
        except StopRequested:
            return
        if not worker.is_cancelled:
            self.app.call_from_thread(self._show, draft, report)

    def _show(self, draft: Draft, report: tuple[Content, int] | BadInput) -> None:
        if draft != self._draft:
            self._read_with = self.fields["settings"].rewrite(_joined(draft))
        self._draft, self._report = draft, report
        self.check()


def _described(survey: Survey, draft: Draft, note: str, width: int) -> Content:
    dataset, tokens = draft.settings().dataset, ByteTokens()
    found = f"✓ {counted(survey.usable, 'row')} of {listed(list(survey.shapes))} ({', '.join(survey.containers)})"
    warnings = [
        *filter(None, [note]),
        *(f"Skipped {line}" for line in first_few(survey.skips)[:2]),
        *survey.remarks[:2],
    ]
    lines = [
        Content.styled(printable(found), "bold $success"),
        *(Content.styled(printable(each), "$warning") for each in warnings),
    ]
    rows = Encoder(tokens, train_on_prompt=dataset.train_on_prompt).encode(
        islice(survey.examples(dataset), 5), Remarks()
    )
    if first := next((each for each in rows if not isinstance(each, Skip)), None):
        passages = passages_of(Sample(0, first.ids, first.targets), tokens.backend_tokenizer)
        lines += [Content.styled(printable(f"{first.origin.brief}, with what is ⟦trained⟧:"), "bold")]
        lines += [marked(passages[:4], _CHARACTERS_OF_A_PASSAGE)]
    flags = replace(draft, options=replace(draft.options, model=None)).flags()
    return Content("\n").join([*lines, command_line(["data", *flags], width)])


def _joined(draft: Draft) -> str:
    return shlex.join(f"{key}={text}" for key, text in draft.values.items())


def _files(typed: str) -> list[Choice]:
    """Offer the data files here and just below, or once a folder is typed, what that holds."""
    folder, part = os.path.split(typed)
    choices = []
    for path, is_a_folder in _entries(folder, depth=1 if folder else 2):
        if part.casefold() in (Path(path).name if folder else path).casefold():
            with suppress(OSError):
                bytes_ = Path(path).expanduser().stat().st_size
                note = size(bytes_ / 2**20) if bytes_ >= 2**20 else f"{max(1, bytes_ // 1024)} KB"
                choices.append(Choice(f"{path}/", leads_on=True) if is_a_folder else Choice(path, note))
    choices.sort(
        key=lambda each: (each.leads_on, each.value != typed, each.value.lower().endswith((".md", ".txt")), each.value)
    )
    if typed and all(each.value != typed for each in choices):
        as_typed = Choice(typed, "all the data in this folder" if not part else "as typed")
        choices.insert(0 if not part else len(choices), as_typed)
    return choices[:_MOST_CHOICES]


def _entries(folder: str, depth: int) -> Iterator[tuple[str, bool]]:
    with suppress(OSError, RuntimeError, ValueError), os.scandir(Path(folder).expanduser()) as entries:
        for entry in islice(entries, _MOST_ENTRIES_SEARCHED):
            path = str(Path(folder, entry.name)) if not folder.startswith("./") else f"./{Path(folder, entry.name)}"
            if entry.name.startswith(".") or any(os.access(Path(entry.path, each), os.F_OK) for each in _OF_NO_DATA):
                continue
            if entry.is_dir():
                yield path, True
                yield from (each for each in _entries(path, depth - 1) if not each[1]) if depth > 1 else ()
            elif is_named_like_data(Path(path)):
                yield path, False
