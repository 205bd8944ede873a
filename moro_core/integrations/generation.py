"""Healing the generation of a trainer that writes its own samples, such as GRPO's, and the passes that score them.

A call that runs out of memory is halved on the step's own ladder. Its parts draw the random numbers that the whole call
would have, so they write the same text.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from torch.overrides import TorchFunctionMode

from moro_core.config.settings import Settings
from moro_core.engine.hardware import MemoryGuard
from moro_core.engine.inference import HealedInference
from moro_core.engine.task import Batch, SampleInfo
from moro_core.healing.ladder import Limits
from moro_core.healing.micro_batches import MicroBatchPlanner
from moro_core.integrations.gradient_caching import Forward, ModelCall, joined
from moro_core.integrations.randomness import Randomness
from moro_core.integrations.task import ScriptTask
from moro_core.model.layers import replaced
from moro_core.run.journal import Journal
from moro_core.run.ledger import Origin

_TOKENS_CHECKED = 256


def prompt_loss(model: Any, batch: Mapping[str, Tensor], place: int) -> Tensor:
    """Return a model's cross-entropy on a prompt. Rewards do not aim at that, and damaged weights raise it."""
    ids = batch["prompt_ids"][place][batch["prompt_mask"][place].bool()][-_TOKENS_CHECKED:]
    logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
    return nn.functional.cross_entropy(logits.float(), ids[1:], reduction="sum") / max(1, len(logits))


def cannot_sample(error: RuntimeError) -> bool:
    """Return whether an error is PyTorch's refusal to sample from probabilities that are not finite."""
    return "probability tensor contains" in str(error)


class HealedGeneration:
    """Retries each call of `generate`, and each pass without a gradient, with fewer rows at a time until it fits."""

    def __init__(self, task: ScriptTask, guard: MemoryGuard, settings: Settings, journal: Journal) -> None:
        self._task, self._journal, self._randomness = task, journal, Randomness(guard.memory.device)
        # A row takes other memory in each, so each learns its own limit.
        self._writing, self._scoring = _Parts(), _Parts()
        self._retries = {
            each: HealedInference(each, task.checkpointing, guard, settings, journal)
            for each in (self._writing, self._scoring)
        }
        self._is_in_a_call = False

    @contextmanager
    def of(self, model: Any, others: Sequence[nn.Module], padding: int, step: int) -> Iterator[None]:
        """Heal what `model` generates, and what it and the others compute. `padding` follows a text that has ended."""
        with ExitStack() as patches:
            patches.enter_context(replaced(model, generate=partial(self._generate, model.generate, padding, step)))
            for each in (model, *others):
                patches.enter_context(replaced(each, forward=partial(self._forward, each.forward, step)))
            yield

    def _generate(self, generate: Forward, padding: int, step: int, /, *arguments: Any, **keywords: Any) -> Any:
        call, before = ModelCall(arguments, keywords), self._randomness.now()

        def write(rows: slice) -> tuple[Tensor, list[Any]]:
            self._randomness.return_to(before)
            with _SamplingAsAPart(rows, call.rows) if rows != slice(0, call.rows) else ExitStack():
                return call.made_with(generate, call.part(rows)), self._randomness.now()

        parts = [output for output, _ in self._in_parts(self._writing, call, write, step)]
        if len(parts) == 1:
            return parts[0][0]
        longest, after = max(parts, key=lambda part: part[0].shape[1])
        self._randomness.return_to(after)
        return torch.cat([pad(ids, (0, longest.shape[1] - ids.shape[1]), value=padding) for ids, _ in parts])

    def _forward(self, forward: Forward, step: int, /, *arguments: Any, **keywords: Any) -> Any:
        if self._is_in_a_call or torch.is_grad_enabled() or not (call := ModelCall(arguments, keywords)).rows:
            return forward(*arguments, **keywords)
        parts = self._in_parts(self._scoring, call, lambda rows: call.made_with(forward, call.part(rows)), step)
        outputs, rows = zip(*parts, strict=True)
        return joined(outputs, rows) if len(outputs) > 1 else outputs[0]

    def _in_parts(
        self, parts: "_Parts", call: ModelCall, run: Callable[[slice], Any], step: int
    ) -> list[tuple[Any, int]]:
        """Return the output of each part of a call, in order, and its number of rows."""
        with self._task.watching(), replaced(self, _is_in_a_call=True), replaced(parts, call=call, run=run):
            outputs = self._retries[parts].run(step, range(call.rows), self._journal.pulse)
        return [output for _, output in sorted(outputs, key=lambda pair: pair[0].index) if output]


@dataclass(frozen=True)
class _Row:
    index: int
    length: int
    target_tokens: int = 1

    def __len__(self) -> int:
        return self.length


class _Parts:
    """The `Inference` that makes a call on some of its rows. The first row of each part gets the part's output."""

    call: ModelCall
    run: Callable[[slice], Any]

    def describe(self, sample: int) -> SampleInfo:
        return SampleInfo(Origin("generation", sample + 1, sample + 1), self.call.length)

    def batch(self, step: int, samples: Sequence[int], clamps: Mapping[int, int]) -> Batch[_Row]:
        limits = Limits(
            len(samples), MicroBatchPlanner(), 0, can_apply=lambda level: level == 2 and self.call.is_divisible
        )
        return Batch([_Row(sample, self.call.length) for sample in samples], limits, [])

    def infer(self, rows: Sequence[_Row]) -> list[tuple[Any, int] | None]:
        return [(self.run(slice(rows[0].index, rows[-1].index + 1)), len(rows)), *[None] * (len(rows) - 1)]


class _SamplingAsAPart(TorchFunctionMode):
    """Has some rows draw their tokens as they would in the whole batch, whose other rows are filled with dummies."""

    def __init__(self, own: slice, rows: int) -> None:
        super().__init__()
        self._own, self._rows = own, rows

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.multinomial or len(args[0]) != self._own.stop - self._own.start:
            return function(*args, **kwargs or {})
        whole = pad(args[0], (0, 0, self._own.start, self._rows - self._own.stop), value=1.0)
        return function(whole, *args[1:], **kwargs or {})[self._own]
