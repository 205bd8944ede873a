"""A conversation with a run's tuned model or its base."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tokenizers.decoders import DecodeStream
from torch import Tensor

from moro_core.data.prompts import Prompter
from moro_core.data.rows import Unusable
from moro_core.data.turns import Turn
from moro_core.errors import BadInput
from moro_core.evaluation.models import BaseAndTuned, loaded
from moro_core.run.journal import Journal
from moro_core.run.progress import Progress
from moro_core.trained.loading import prompter_of, source_of
from moro_core.trained.steps import ChosenStep


class Chat:
    """Answers the last of some turns greedily, with the model that is in use."""

    def __init__(self, models: BaseAndTuned, prompter: Prompter) -> None:
        self.models, self._prompter = models, prompter

    def answer(self, turns: list[Turn], most_tokens: int, show: Callable[[str], None]) -> bool:
        """Hand the answer to `show` piece by piece, and return whether the model has ended it by itself."""
        generator, memory = self.models.generator, self.models.guard.memory
        prompt = self._prompt(turns)
        if context := self.models.source.context_length:
            if len(prompt) >= context:
                raise BadInput(
                    f"The conversation has {len(prompt):,} tokens, and the model reads {context:,}. Shorten it."
                )
            most_tokens = min(most_tokens, context - len(prompt))
        # A stream holds back a character until all its bytes have come.
        stream, tokenizer, shown = DecodeStream(), self.models.source.tokenizer.backend_tokenizer, list[str]()

        def should_continue(written: Tensor) -> bool:
            for token in generator.up_to_the_stop(written[0, -1:].tolist()).ids:
                if piece := stream.step(tokenizer, token):
                    shown.append(piece)
                    show(piece)
            return True

        memory.reset_peak()
        try:
            [completion] = generator.complete([prompt], most_tokens, should_continue)
        except (RuntimeError, MemoryError) as error:
            if not memory.ran_out(error):
                raise
        else:
            show(generator.text(completion.ids)[len("".join(shown)) :])
            return completion.has_stopped
        memory.flush()
        raise BadInput(f"The conversation does not fit in {memory.budget.explain()}. Shorten it.")

    def _prompt(self, turns: list[Turn]) -> list[int]:
        try:
            return self._prompter.ids(turns)
        except Unusable as reason:
            raise BadInput(f"This conversation cannot be given to the model: {reason}") from None


@contextmanager
def open_chat(chosen: ChosenStep, device: str | None, journal: Journal, progress: Progress) -> Iterator[Chat]:
    source = source_of(chosen)
    prompter = prompter_of(chosen, source, journal.warn)
    with loaded(chosen, source, journal, progress, device=device, with_fast_paths=False) as models:
        yield Chat(models, prompter)
