"""What the model has answered at each validation. It is the user's text, and so is kept apart from the journal."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path

import msgspec

from moro_core.files import write_atomically
from moro_core.run.directory import RunDirectory
from moro_core.run.ledger import Origin
from moro_core.run.state import RunState
from moro_core.text import ending, labelled

WHY_ANSWERS_ARE_CUT = "[cut]: at evaluation.max_new_tokens, or earlier to save time while that has its default value."


class Answer(msgspec.Struct, kw_only=True):
    """A model's answer to the prompt of a held-out row."""

    file: str
    line: int
    row: int | None
    prompt: str  # as the model has read it, in its chat template
    reference: str
    answer: str
    stopped: bool  # if not, it was cut short


class AnswersAtAStep(msgspec.Struct):
    step: int
    answers: list[Answer]


def write_answers(run: RunDirectory, answers: AnswersAtAStep) -> None:
    run.answers.mkdir(exist_ok=True)
    write_atomically(_file(run, answers.step), msgspec.json.format(msgspec.json.encode(answers)) + b"\n")


def remove_answers_from(run: RunDirectory, step: int) -> None:
    """Remove the answers of a step and of all later ones, which a rollback or a resume has abandoned."""
    for path in run.answers.glob("step-*.json"):
        if (number := path.stem.removeprefix("step-")).isdecimal() and int(number) >= step:
            path.unlink(missing_ok=True)


def read_answers(run: RunDirectory, state: RunState) -> Iterator[AnswersAtAStep]:
    """Yield the answers of the validations that the run has kept, oldest first."""
    for validation in state.validations:
        with suppress(OSError, msgspec.DecodeError):
            yield msgspec.json.decode(_file(run, validation.step).read_bytes(), type=AnswersAtAStep)


def answer_lines(history: Sequence[AnswersAtAStep]) -> Iterator[str]:
    """Yield each prompt with its reference, and with each answer that differs from the one before."""
    by_prompt = defaultdict[Origin, list[tuple[int, Answer]]](list)
    for each in history:
        for answer in each.answers:
            by_prompt[Origin(answer.file, answer.line, answer.row)].append((each.step, answer))
    if not by_prompt:
        yield "The run has no answers. They come with each validation, if it has held-out rows and evaluation.prompts."
    for origin, answers in by_prompt.items():
        first = answers[0][1]
        yield from (origin.brief, labelled("Prompt", ending(first.prompt)), labelled("Reference", first.reference))
        for text, alike in groupby(answers, key=lambda pair: pair[1].answer + ("" if pair[1].stopped else " [cut]")):
            steps = [step for step, _ in alike]
            yield labelled(f"Step {steps[0]}" if len(steps) == 1 else f"Steps {steps[0]}-{steps[-1]}", text)
        yield ""
    if any(not answer.stopped for each in history for answer in each.answers):
        yield WHY_ANSWERS_ARE_CUT


def _file(run: RunDirectory, step: int) -> Path:
    return run.answers / f"step-{step:06}.json"
