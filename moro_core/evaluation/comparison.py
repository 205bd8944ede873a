"""`moro eval`, from a run and some rows to the result."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from moro_core.data.corpus import Corpus
from moro_core.data.survey import Survey, first_few
from moro_core.data.token_store import TokenStore
from moro_core.data.tokens import Encoder
from moro_core.errors import BadInput
from moro_core.evaluation.cases import Cases, held_out
from moro_core.evaluation.measuring import Measuring, Rows
from moro_core.evaluation.models import loaded
from moro_core.evaluation.results import Results
from moro_core.evaluation.statistics import compare
from moro_core.model.language_data import longest_row, tokenize
from moro_core.model.source import ModelSource
from moro_core.run.commands import StopFlag
from moro_core.run.evaluations import MEASURES, Evaluation, Place, loss_at
from moro_core.run.faults import StopRequested
from moro_core.run.journal import Journal
from moro_core.run.ledger import Origin
from moro_core.run.progress import Progress
from moro_core.text import counted, listed
from moro_core.trained.loading import source_of
from moro_core.trained.steps import ChosenStep

_MOST_NEW_TOKENS, _ROOM_BEYOND_A_REFERENCE = 4096, 1.5


@dataclass(frozen=True, kw_only=True)
class Request:
    """What to evaluate on, as far as that can be read without a tokenizer."""

    training_data: Survey | None  # None: it is gone or has changed, and `cases` are given
    data: str | None
    cases: Cases | None  # of `data`; None: the held-out rows
    general: str | None
    general_cases: Cases
    limit: int | None
    max_new_tokens: int | None
    device: str | None


def evaluate(chosen: ChosenStep, request: Request, journal: Journal, progress: Progress) -> Evaluation:
    """Measure the base and the tuned model. After a signal, the result is that of the rows which both have done."""
    settings, source = chosen.settings, source_of(chosen)
    progress.begin("Tokenizing")
    corpus = tokenize(request.training_data, source, settings, progress) if request.training_data else None
    cases = request.cases or _held_out(chosen, corpus, request.limit)
    rows = _in_tokens(cases, source, train_on_prompt=settings.dataset.train_on_prompt)
    if not rows.cases:
        raise BadInput("\n".join([*cases.notes, "There are no rows to evaluate on."]))
    calls = _in_tokens(Cases([cut for case in rows.cases if (cut := case.up_to_an_earlier_call())]), source)
    general = _in_tokens(request.general_cases, source)
    new_tokens = request.max_new_tokens or max(
        _room_for_the_references(each, settings.evaluation.max_new_tokens) for each in (rows, calls)
    )

    stop = StopFlag()

    def poll(done: float, total: float) -> None:
        progress.report(done, total)
        if stop.reason:
            raise StopRequested(stop.reason)

    fast_paths = settings.training.fast_paths
    with loaded(chosen, source, journal, progress, device=request.device, with_fast_paths=fast_paths) as models:
        progress.begin(f"Evaluating {counted(len(rows.cases), 'row')} with both models")
        rows = rows._replace(have_rewards=cases.objective != "sft" and models.base_is_the_start)
        measuring = Measuring(models, chosen.step, settings, journal, poll)
        with stop.take_signals(), suppress(StopRequested):
            measuring.measure(rows, calls, general, longest_row(settings, source), new_tokens)

    results = measuring.results
    results.count_the_rewards()
    figures = {name: compare(name, **results.counts[name]) for name in MEASURES if name in results.counts}
    notes = [*cases.notes, *request.general_cases.notes, *_notes(chosen, corpus, rows, results, new_tokens)]
    seen: list[Origin] = []
    if corpus:
        trained = _trained_samples(corpus, chosen)
        seen, with_another_answer = _overlap(rows, results.done, corpus.store, trained)
        if with_another_answer:
            notes.append(f"The prompt of {_named(with_another_answer)} was trained on, with another answer")
        if general_seen := _overlap(general, range(len(general.cases)), corpus.store, trained)[0]:
            notes.append(f"Forgetting is measured on {_named(general_seen)} that the run has trained on")
    return Evaluation(
        step=chosen.step,
        step_loss=loss_at(chosen.state, chosen.step),
        data=request.data,
        general=request.general,
        rows=len(results.done),
        interrupted=stop.reason is not None,
        max_new_tokens=new_tokens,
        base=dict.fromkeys(MEASURES) | {name: each.base for name, each in figures.items()},
        tuned=dict.fromkeys(MEASURES) | {name: each.tuned for name, each in figures.items()},
        differences={name: each.difference for name, each in figures.items()},
        trained_on=[Place(file=origin.file, line=origin.line, row=origin.row) for origin in seen],
        notes=notes,
        answers=results.answers,
    )


def _held_out(chosen: ChosenStep, corpus: Corpus | None, limit: int | None) -> Cases:
    assert corpus
    samples = [sample for sample in corpus.validation if corpus.target_tokens[sample]][:limit]
    return held_out(
        [corpus.origin(sample) for sample in samples], chosen.settings.dataset, chosen.settings.training.objective
    )


def _in_tokens(cases: Cases, source: ModelSource, *, train_on_prompt: bool = False) -> Rows:
    """Tokenize rows as in training. What the chat template cannot take is added to their notes."""
    encoder = Encoder(source.tokenizer, train_on_prompt=train_on_prompt)
    by_origin = {case.example.origin: case for case in cases.rows}
    store = TokenStore.in_ram(lambda remarks: encoder.encode((case.example for case in cases.rows), remarks))
    cases.notes += (f"Skipped {line}" for line in first_few(store.summary.skips))
    return Rows([by_origin[store.origin(index)] for index in range(len(store.rows))], store)


def _reference_lengths(rows: Rows, count: int | None = None) -> list[int]:
    with_an_answer = (index for index, case in enumerate(rows.cases[:count]) if case.last_answer and case.has_reference)
    return [len(rows.store.prompt(index).reference) for index in with_an_answer]


def _room_for_the_references(rows: Rows, at_least: int) -> int:
    """Return how many tokens an answer may have. One that is cut before its reference ends cannot match it."""
    usual = np.percentile(_reference_lengths(rows) or [0], 95)
    return max(at_least, min(_MOST_NEW_TOKENS, math.ceil(_ROOM_BEYOND_A_REFERENCE * usual)))


def _trained_samples(corpus: Corpus, chosen: ChosenStep) -> list[int]:
    """Return the samples of the steps up to the chosen one."""
    order, trained = corpus.order(chosen.settings.training.effective_batch), set[int]()
    for step in range(1, chosen.step + 1):
        trained.update(order.at(step))
        if len(trained) == len(corpus.training):
            break
    return sorted(trained)


def _overlap(
    rows: Rows, samples: Sequence[int], training: TokenStore, trained: list[int]
) -> tuple[list[Origin], list[Origin]]:
    """Return the rows that were trained on, and those of which only the prompt was."""
    digests, lengths = set(training.rows["digest"][trained].tolist()), set(map(rows.store.prompt_length, samples))
    prompts = {hash(tuple(training.prompt(each).ids)) for each in trained if training.prompt_length(each) in lengths}
    whole, in_part = [], []
    for sample in samples:
        case = rows.cases[sample]
        has_the_prompt = case.last_answer and hash(tuple(rows.store.prompt(sample).ids)) in prompts
        if int(rows.store.rows["digest"][sample]) in digests or (has_the_prompt and not case.has_reference):
            whole.append(case.example.origin)
        elif has_the_prompt:
            in_part.append(case.example.origin)
    return whole, in_part


def _named(origins: list[Origin]) -> str:
    return f"{counted(len(origins), 'row')} ({listed([origin.brief for origin in origins], at_most=3)})"


def _notes(chosen: ChosenStep, corpus: Corpus | None, rows: Rows, results: Results, new_tokens: int) -> Iterator[str]:
    if corpus and chosen.identity and chosen.identity.tokens not in ("", corpus.fingerprint):
        yield "This version of moro reads the run's data differently, so it may mistake which rows were trained on"
    if chosen.settings.training.objective != "sft" and rows.have_rewards:
        yield "The base is the model as the run began. The loss and the answers are set against the chosen answers"
    elif chosen.settings.adapter.start_from and chosen.settings.training.objective == "sft":
        yield "The base lacks the adapter that the run started from, which may itself have been trained on these rows"
    if without := [case.example.origin for case in rows.cases if not case.has_reference and case.example.is_desirable]:
        fix = "If a column holds it, pass --set dataset.columns.completion=NAME"
        yield f"There is no reference answer in {_named(without)}. {fix}"
    if results.clamped:
        yield f"The loss of {_named(results.clamped)} is taken in parts, for dataset.max_seq_length, context or memory"
    if results.unscored:
        yield f"The loss leaves out {_named(results.unscored)}, for lack of memory or of a target token"
    if results.unanswered:
        yield f"No answer fits the model's context or the memory for {_named(results.unanswered)}"
    if too_long := sum(length > new_tokens for length in _reference_lengths(rows, len(results.done))):
        yield f"--max-new-tokens is {new_tokens:,}, which is too few to match {counted(too_long, 'reference')}"
