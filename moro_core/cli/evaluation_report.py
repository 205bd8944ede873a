"""What `moro eval` prints."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from moro_core.run.evaluations import COLUMNS, MEASURES, AnswerPair, Evaluation, JudgedAnswer, Place, Significance
from moro_core.run.ledger import Origin
from moro_core.run.verdict import FEWEST_ROWS
from moro_core.text import counted, ending, labelled, listed, printable
from moro_core.trained.steps import ChosenStep

_ANSWERS_SHOWN, _CHARACTERS_SHOWN, _ROWS_NAMED = 2, 300, 10
_OF_FORGETTING = ("general_text_loss", "general_instruction_loss")


def print_report(result: Evaluation, chosen: ChosenStep) -> None:
    if not result.rows:
        print("It was interrupted before both models had done a batch of rows.")
        return
    sections = (_heading(result, chosen), _table(result), _in_words(result), _notes(result), *_answers(result))
    print(printable("\n\n".join(filter(None, map("\n".join, sections)))))


def _heading(result: Evaluation, chosen: ChosenStep) -> Iterator[str]:
    rows = counted(result.rows, "held-out row")
    if result.data:
        rows = f"{counted(result.rows, 'row')} of {PurePath(result.data).name}"
    base = PurePath(chosen.settings.model.name).name
    yield f"Step {result.step:,} of {chosen.state.total_steps:,} against {base}, on {rows}"
    if result.interrupted:
        yield "It was interrupted, so these are the rows that both models had done."


def _table(result: Evaluation) -> Iterator[str]:
    """Yield the table, with no intervals if the terminal is too narrow for them."""
    if not (rows := list(result.table())):
        return
    lines = _aligned([COLUMNS, *rows])
    if max(map(len, lines)) > shutil.get_terminal_size((10_000, 24)).columns:
        lines = _aligned([[cell.partition(" (")[0] for cell in cells] for cells in (COLUMNS, *rows)])
    yield from lines


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    padded = (
        [f"{cell:{side}{width}}" for cell, side, width in zip(row, "<>>><<", widths, strict=True)] for row in rows
    )
    return ["  ".join(cells).rstrip() for cells in padded]


def _in_words(result: Evaluation) -> Iterator[str]:
    def measures(finding: Significance) -> str:
        own = (name for name, each in result.differences.items() if each.finding == finding)
        return ", ".join(MEASURES[name].topic for name in own if name not in _OF_FORGETTING)

    if better := measures("better"):
        yield f"The tuned model is better by more than noise in: {better}."
    if worse := measures("worse"):
        yield f"The tuned model is worse by more than noise in: {worse}."
    if not better and not worse and measures("within noise"):
        yield "On these rows, no difference between the two models is more than noise."
    if too_few := measures("too few rows"):
        yield f"It takes {FEWEST_ROWS} rows to tell a difference from noise, and there are fewer for: {too_few}."
    general = {name: each for name, each in result.differences.items() if name in _OF_FORGETTING}
    if risen := [name for name, each in general.items() if each.finding == "worse"]:
        rises = (f"{MEASURES[name].topic} {MEASURES[name].shown(general[name].change, '+')}" for name in risen)
        yield f"It has forgotten something: {', '.join(rises)}, which is more than noise."
    elif any(each.finding != "too few rows" for each in general.values()):
        yield "It shows no forgetting beyond noise."


def _notes(result: Evaluation) -> Iterator[str]:
    if seen := result.trained_on:
        places = listed([_brief(place) for place in seen], _ROWS_NAMED)
        were = "was" if len(seen) == 1 else "were"
        yield f"[WARN] {len(seen):,} of these rows {were} also trained on, which flatters the tuned model: {places}"
    yield from (f"[INFO] {note}" for note in result.notes)


def _answers(result: Evaluation) -> Iterator[Iterator[str]]:
    ranked = sorted(result.answers, key=lambda pair: -pair.gain)
    yield from (_pair("Gained most", pair) for pair in ranked[:_ANSWERS_SHOWN] if pair.gain > 0)
    yield from (_pair("Lost most", pair) for pair in ranked[: -_ANSWERS_SHOWN - 1 : -1] if pair.gain < 0)


def _pair(title: str, pair: AnswerPair) -> Iterator[str]:
    yield f"{title}: {_brief(pair)}"
    yield labelled("Question", ending(pair.question, _CHARACTERS_SHOWN))
    if pair.reference is not None:
        yield labelled("Reference", _beginning(pair.reference))
    yield from _answer("Base", pair.base)
    yield from _answer("Tuned", pair.tuned)


def _answer(label: str, answer: JudgedAnswer) -> Iterator[str]:
    yield labelled(label, _beginning(answer.text) + ("" if answer.stopped else " [does not stop]"))
    yield from (labelled("", f"[{_beginning(check)}]") for check in answer.failed_checks)


def _beginning(text: str) -> str:
    return text if len(text) <= _CHARACTERS_SHOWN else f"{text[:_CHARACTERS_SHOWN]}..."


def _brief(place: Place) -> str:
    return Origin(place.file, place.line, place.row).brief
