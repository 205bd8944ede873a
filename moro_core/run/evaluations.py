"""The results of `moro eval`, as they are kept in a run."""

import hashlib
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from moro_core.files import write_atomically
from moro_core.run.directory import RunDirectory
from moro_core.run.state import RunState

Significance = Literal["better", "worse", "within noise", "too few rows"]
_MOST_IN_A_CARD = 3
COLUMNS = ("Measure", "Rows", "Base", "Tuned", "Change (95% interval)", "Finding")


class Measure(NamedTuple):
    title: str
    topic: str  # in a sentence
    higher_is_better: bool
    decimals: int | None = None  # None: a share, which is shown in percent

    def shown(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return "not finite"
        return f"{value:{sign}.1%}" if self.decimals is None else f"{value:{sign}.{self.decimals}f}"


MEASURES = {
    "reward_accuracy": Measure("Reward accuracy", "reward accuracy", True),
    "reward_margin": Measure("Reward margin", "reward margin", True, 3),
    "loss": Measure("Loss", "loss", False, 3),
    "token_accuracy": Measure("Token accuracy", "token accuracy", True),
    "exact_match": Measure("Exact match", "exact match", True),
    "chrf": Measure("chrF", "chrF", True, 1),
    "stop_rate": Measure("Stops", "stopping", True),
    "repeat_rate": Measure("Repeats itself", "repetition", False),
    "valid_json": Measure("Valid JSON", "valid JSON", True),
    "right_tool_call": Measure("Right tool call", "tool calls", True),
    "checks_passed": Measure("Passes checks", "your checks", True),
    "general_text_loss": Measure("General text loss", "loss on general text", False, 3),
    "general_instruction_loss": Measure("General chat loss", "loss on general instructions", False, 3),
}


class Difference(msgspec.Struct, kw_only=True):
    """The tuned model's figure less the base's. None is a value that is not finite."""

    rows: int  # that the measure applies to
    change: float | None
    low: float | None
    high: float | None
    finding: Significance


class Place(msgspec.Struct, kw_only=True):
    file: str
    line: int
    row: int | None


class JudgedAnswer(msgspec.Struct, kw_only=True):
    """One model's answer to one row."""

    text: str
    stopped: bool
    failed_checks: list[str]


class AnswerPair(Place, kw_only=True):
    prompt: str  # as the model has read it, in its chat template
    question: str  # the last message in it
    reference: str | None
    base: JudgedAnswer
    tuned: JudgedAnswer
    gain: float  # the change in chrF, and 100 for each of the tool call and the checks


class Evaluation(msgspec.Struct, kw_only=True):
    """The base and the tuned model, measured on the same rows."""

    step: int
    step_loss: float | None  # tells these weights from those of the same step after a rollback
    data: str | None  # None: the held-out rows
    general: str | None  # None: the rows that come with moro
    rows: int
    interrupted: bool
    max_new_tokens: int
    base: dict[str, float | None]
    tuned: dict[str, float | None]
    differences: dict[str, Difference]
    trained_on: list[Place]
    notes: list[str]
    answers: list[AnswerPair]

    def table(self) -> Iterator[list[str]]:
        """Yield the cells under `COLUMNS` for each measure that applies."""
        for name, measure in MEASURES.items():
            if each := self.differences.get(name):
                change, low, high = (measure.shown(value, "+") for value in (each.change, each.low, each.high))
                interval = "" if each.low is None or each.high is None else f" ({low} to {high})"
                figures = measure.shown(self.base[name]), measure.shown(self.tuned[name])
                yield [measure.title, f"{each.rows:,}", *figures, change + interval, each.finding]


def loss_at(state: RunState, step: int) -> float | None:
    """Return the training loss of a step that the run has kept."""
    place = state.curve.place_of(step)
    return None if place is None or math.isnan(state.curve.losses[place]) else state.curve.losses[place]


def save_evaluation(run: RunDirectory, evaluation: Evaluation) -> Path:
    """Write a result into its run. It replaces only an earlier one that was measured in the same way."""
    way = evaluation.data, evaluation.general, evaluation.max_new_tokens, evaluation.interrupted
    checksum = hashlib.sha256(ascii(way).encode()).hexdigest()[:8]
    path = run.evaluations / f"step-{evaluation.step:06}-{evaluation.rows}-rows-{checksum}.json"
    run.evaluations.mkdir(exist_ok=True)
    write_atomically(path, msgspec.json.format(msgspec.json.encode(evaluation)) + b"\n")
    return path


def evaluations_of(run: RunDirectory, state: RunState, step: int) -> list[Evaluation]:
    """Return a step's results for its model card: the most thorough on the held-out rows, and on the largest files."""
    found = []
    for path in sorted(run.evaluations.glob(f"step-{step:06}-*.json"), key=os.path.getmtime):
        with suppress(OSError, msgspec.DecodeError):
            found.append(msgspec.json.decode(path.read_bytes(), type=Evaluation))
    whole = (each for each in found if not each.interrupted and each.step_loss == loss_at(state, step))
    by_data = {each.data or "": each for each in sorted(whole, key=lambda each: (each.rows, each.max_new_tokens))}
    return sorted(by_data.values(), key=lambda each: (each.data is not None, -each.rows))[:_MOST_IN_A_CARD]
