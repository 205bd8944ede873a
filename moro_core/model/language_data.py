"""The data in the tokens of one model, checked against that model."""

from moro_core.config.settings import Settings
from moro_core.data.corpus import Corpus
from moro_core.data.survey import Survey, require_enough
from moro_core.errors import BadInput
from moro_core.model.source import ModelSource
from moro_core.run.progress import Progress


def tokenize(data: Survey, source: ModelSource, settings: Settings, progress: Progress) -> Corpus:
    corpus = Corpus.read(data, settings.dataset, source.tokenizer, settings.project.seed, progress)
    require_enough(data.rows, corpus.skips, settings.dataset)
    if corpus.largest_id >= source.vocabulary_size:
        raise BadInput(
            f"model.name: its tokenizer gives the token {corpus.largest_id}, but the model knows only "
            f"{source.vocabulary_size}. Use the tokenizer that belongs to the model."
        )
    if settings.healing.clamp == "truncate" and (limit := longest_row(settings, source)):
        emptied, samples = corpus.without_target_within(limit), len(corpus.training)
        problem = f"Cut to {limit:,} tokens, {emptied:,} of {samples:,} samples lose their whole answer"
        if emptied == samples:
            fix = f"Raise dataset.max_seq_length (p95 is {corpus.length_at(95):,}), or set healing.clamp to window."
            raise BadInput(f"{problem}. {fix}")
        if emptied:
            corpus.remarks.append(problem)
    return corpus


def longest_row(settings: Settings, source: ModelSource) -> int | None:
    wanted, context = settings.dataset.max_seq_length, source.context_length
    return min(wanted, context) if wanted and context else wanted or context
