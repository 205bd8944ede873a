"""The fixed prompts, with the reference and the answer at each validation side by side."""

import re
from collections import defaultdict
from functools import reduce
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.widgets import Static

from moro_core.run.answers import WHY_ANSWERS_ARE_CUT, Answer, read_answers
from moro_core.run.ledger import Origin
from moro_core.run.verdict import best_step
from moro_core.text import printable, shared_start
from moro_tui import actions
from moro_tui.dialogs.frame import Body
from moro_tui.headline import loss
from moro_tui.link import Link
from moro_tui.panes.pane import FAINT, FRAME, fitted, one_line
from moro_tui.screens.base import FilteredScreen
from moro_tui.screens.run_screen import RunScreen

_NARROWEST_COLUMN, _LINES_OF_A_PROMPT, _CHARACTERS_OF_A_PROMPT, _LINES_OF_AN_ANSWER = 28, 2, 600, 5
_GAP = " │ "


class Answers(RunScreen, FilteredScreen):
    TAB = "answers"
    AUTO_FOCUS = "#answers"
    KEY_BAR = ("cursor_left", "chat", "evaluate", "export", "chart_reset", "maximise", "back", "filter")
    BINDINGS: ClassVar[list[BindingType]] = [
        actions.reused("cursor_left", "move(-1)", "Choose the validation before", "validation"),
        actions.reused("cursor_right", "move(1)", "Choose the validation after"),
        actions.reused("chart_reset", "best", "Choose the best validation", "best"),
        actions.reused("maximise", "toggle_whole", "Show long prompts and answers whole, or only in part", "whole"),
        actions.reused("filter", "find", "Show only prompts and answers with some text"),
    ]

    def __init__(self, link: Link) -> None:
        super().__init__(link)
        self._by_prompt: dict[Origin, dict[int, Answer]] = {}
        self._steps: list[int] = []  # after the first
        self._picked: int | None = None  # None: the newest, or once the run has ended the best
        self._read_for: object = None
        self._shows_them_whole = False
        self._columns, self._text = Static(id="columns"), Static()

    @property
    def chosen_step(self) -> int | None:
        return self._picked

    def compose(self) -> ComposeResult:
        yield from self.header()
        yield self._columns
        yield Body(self._text, id="answers")
        yield from self.footer()

    def on_mount(self) -> None:
        self._follow()
        self.set_interval(1, self._follow)

    def action_move(self, direction: int) -> None:
        if self._steps:
            self._picked = self._steps[max(0, min(len(self._steps) - 1, self._position + direction))]
            self.fill()

    def action_best(self) -> None:
        self._picked = best_step(self.state)
        self.fill()

    def action_toggle_whole(self) -> None:
        self._shows_them_whole = not self._shows_them_whole
        self.fill()

    @property
    def _position(self) -> int:
        step = self._picked or (best_step(self.state) if self.state.ended else None)
        return self._steps.index(step) if step in self._steps else len(self._steps) - 1

    def _follow(self) -> None:
        now = self.state.rewinds, len(self.state.validations), self.state.ready
        if not self.link.run or now == self._read_for:
            return
        self._read_for, by_prompt = now, defaultdict[Origin, dict[int, Answer]](dict)
        for each in read_answers(self.link.run, self.state):
            for answer in each.answers:
                by_prompt[Origin(answer.file, answer.line, answer.row)][each.step] = answer
        self._by_prompt, self._steps = by_prompt, sorted({step for each in by_prompt.values() for step in each} - {0})
        self.fill()

    def fill(self) -> None:
        if not self._by_prompt:
            self._columns.update("")
            self._text.update(Content.styled(self._why_there_are_none(), FAINT))
            return
        room = self.app.size.width - 3
        steps = self._steps_in_view(max(1, room // _NARROWEST_COLUMN - 2))
        width = max(4, (room - len(_GAP) * (len(steps) + 1)) // (len(steps) + 2))
        titles = [Content.styled("Reference", "bold"), *map(self._title, [0, *steps])]
        self._columns.update(_side_by_side([title.wrap(width) for title in titles], width))
        start, end = _without_what_they_share(
            [next(iter(answers.values())).prompt for answers in self._by_prompt.values()]
        )
        blocks, sought = [], self.finder.value.casefold()
        for origin, answers in self._by_prompt.items():
            first = next(iter(answers.values()))
            if any(sought in f"{each.prompt} {each.reference} {each.answer}".casefold() for each in answers.values()):
                cells = [Content(_plain(first.reference)), *(_shown(answers.get(step)) for step in (0, *steps))]
                columns, prompt = (
                    [cell.wrap(width) for cell in cells],
                    [Content.styled(_plain(first.prompt), "$primary")],
                )
                if not self._shows_them_whole:
                    most = max(_LINES_OF_AN_ANSWER, self.app.size.height // 5)
                    columns, prompt = (
                        [_at_most(most, lines) for lines in columns],
                        _end_of(first.prompt[start : end or None], room),
                    )
                rule = Content.assemble(("── ", FRAME), (one_line(origin.brief), FAINT), (f" {'─' * room}", FRAME))
                blocks.append(Content("\n").join([rule.truncate(room), *prompt, _side_by_side(columns, width)]))
        if blocks and any(not each.stopped for answers in self._by_prompt.values() for each in answers.values()):
            blocks.append(Content.styled(f"\n{WHY_ANSWERS_ARE_CUT} A chat gives them whole.", FAINT))
        self._text.update(Content("\n").join(blocks) if blocks else Content.styled("None has that text.", FAINT))

    def _steps_in_view(self, count: int) -> list[int]:
        first = max(0, min(self._position - count // 2, len(self._steps) - count))
        return self._steps[first : first + count]

    def _title(self, step: int) -> Content:
        validated = next((each.loss for each in self.state.validations if each.step == step), None)
        figures = (f" {loss(validated)}{' ★' if step and step == best_step(self.state) else ''}", FAINT)
        if not step:
            return Content.assemble(
                ("Start" if self.state.settings.get("adapter.start_from") else "Base", "bold"), figures
            )
        style = "bold reverse $primary" if step == self._steps[self._position] else "bold"
        before, after = ("‹ " if step != self._steps[0] else ""), (" ›" if step != self._steps[-1] else "")
        is_chosen = step == self._steps[self._position]
        return Content.assemble((f"{before}Step {step:,}{after}" if is_chosen else f"Step {step:,}", style), figures)

    def _why_there_are_none(self) -> str:
        state = self.state
        if state.script:
            return "moro writes no answers for a script."
        if state.ready and not state.ready.validation_samples:
            return "There are no answers, since no row is held out. dataset.validation_ratio sets their share."
        if state.settings and not state.settings.get("evaluation.prompts"):
            return "There are no answers, since the run has no evaluation.prompts."
        return "The run has no answers." if state.ended else "The first answers come with the next validation."


def _without_what_they_share(prompts: list[str]) -> tuple[int, int]:
    """Return the start and the negative end of what differs between prompts: not the system prompt or template."""
    if len(set(prompts)) < 2:
        return 0, 0
    start, end = reduce(shared_start, prompts), reduce(shared_start, [each[::-1] for each in prompts])[::-1]
    template = re.search(r"[<\[\n].*", end, re.DOTALL)
    return start.rfind("\n") + 1, -len(template[0]) if template else 0


def _end_of(prompt: str, width: int) -> list[Content]:
    words = " ".join(prompt[-_CHARACTERS_OF_A_PROMPT:].split())
    if len(words) > (room := _LINES_OF_A_PROMPT * (width - 10)):
        words = f"…{words[-room:]}"
    return [Content.styled(printable(words), "$primary")]


def _at_most(count: int, lines: list[Content]) -> list[Content]:
    return lines if len(lines) <= count else [*lines[: count - 1], Content.styled("…", FAINT)]


def _shown(answer: Answer | None) -> Content:
    if answer is None:
        return Content.styled("not asked", FAINT)
    if answer.stopped and answer.answer.strip() == answer.reference.strip():
        return Content.styled(f"✓ {_plain(answer.answer)}", "$success")
    return Content.assemble(_plain(answer.answer), ("" if answer.stopped else " [cut]", FAINT))


def _plain(text: str) -> str:
    return printable(text.strip().expandtabs(4))


def _side_by_side(columns: list[list[Content]], width: int) -> Content:
    height, gap = max(map(len, columns)), Content.styled(_GAP, FRAME)
    padded = [[*column, *[Content()] * (height - len(column))] for column in columns]
    return Content("\n").join(
        gap.join(fitted(cell.rstrip(), width) for cell in row) for row in zip(*padded, strict=True)
    )
