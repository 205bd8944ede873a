"""What moro has to know of TRL's trainers. This is the only module that uses their private names."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from moro_core.integrations.generation import HealedGeneration, cannot_sample
from moro_core.integrations.script import Undo
from moro_core.model.layers import replaced

_GENERATES = "_generate_and_score_completions"
_OF_ONE_ON_REWARDS = ("reward_funcs", "_buffered_inputs", "_step", "generation_config")
# Their losses gather from all ranks, but only to log. KTO's also gathers its KL term.
_GATHER_ONLY_METRICS = {f"trl.trainer.{name}_trainer" for name in ("sft", "dpo", "reward", "grpo", "rloo")}
_GATHERS_FOR_THE_LOSS = "get_high_entropy_mask"  # GRPO's


def couples_samples(trainer: Any) -> bool:
    """Return whether a trainer's loss sets a batch's rows against each other. That of any in TRL may, but for SFT."""
    of_trl = {kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")}
    return bool(of_trl) and "SFTTrainer" not in of_trl


def reference_models(trainer: Any) -> list[nn.Module]:
    reference = getattr(trainer, "ref_model", None)
    return [reference] if isinstance(reference, nn.Module) else []


def generates(trainer: Any) -> bool:
    """Return whether a trainer writes its own samples and trains on their rewards, as GRPO's and RLOO's do."""
    return all(hasattr(trainer, name) for name in (_GENERATES, *_OF_ONE_ON_REWARDS))


def obstacle_in_its_generation(trainer: Any) -> str:
    """Return why a trainer that generates cannot be healed, or nothing."""
    obstacles = {
        "a Trainer that generates with vLLM": getattr(trainer, "use_vllm", False),
        "a Trainer that generates with continuous batching": getattr(
            trainer, "use_transformers_continuous_batching", False
        ),
        "an adaptive entropy bonus, which each pass changes": getattr(trainer, "use_adaptive_entropy", False),
        "a reference model that is updated (sync_ref_model)": getattr(trainer.args, "sync_ref_model", False),
        "a Trainer that generates its own inputs": not generates(trainer),
        "a Trainer that generates under FSDP": trainer.is_fsdp_enabled,
        "a Trainer that calls tools on several ranks": trainer.args.world_size > 1 and getattr(trainer, "tools", None),
    }
    return next((name for name, applies in obstacles.items() if applies), "") if hasattr(trainer, _GENERATES) else ""


def generating_with(generation: HealedGeneration, trainer: Any, step: int) -> AbstractContextManager[None]:
    others = [*reference_models(trainer), *(each for each in trainer.reward_funcs if isinstance(each, nn.Module))]
    return generation.of(trainer.model, others, trainer.generation_config.pad_token_id, step)


def next_generated_batch(trainer: Any, generation: HealedGeneration, prompts: Any) -> Any:
    """Return what the trainer's `training_step` would make of some prompts before its loss, and count that step."""
    trainer.model.train()
    with (
        generating_with(generation, trainer, trainer.state.global_step + 1),
        replaced(trainer.model, generate=partial(_failing_on_all_ranks, trainer, trainer.model.generate)),
    ):
        batch = trainer._prepare_inputs(prompts)
    trainer._step += 1
    return batch


def _failing_on_all_ranks(trainer: Any, generate: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Generate. If one rank cannot sample, all raise its error, or the others would wait for its rewards."""
    if trainer.args.world_size == 1:
        return generate(*arguments, **keywords)
    texts, failure = None, ""
    try:
        texts = generate(*arguments, **keywords)
    except RuntimeError as error:
        if not cannot_sample(error):
            raise
        failure = str(error)
    dist.all_gather_object(failures := [failure] * trainer.args.world_size, failure)
    if any(failures):
        raise RuntimeError(max(failures))
    return texts


def on_generated_batches(trainer: Any) -> AbstractContextManager[object]:
    """Have `training_step` take batches from `next_generated_batch`, and neither generate nor count."""
    if not generates(trainer):
        return nullcontext()
    return replaced(trainer, _prepare_inputs=lambda batch: batch, _step=trainer._step - 1)


def counted_tokens(trainer: Any) -> int | None:
    return getattr(trainer, "_total_train_tokens", None)


def go_back(trainer: Any, step: int, tokens: int | None) -> None:
    """Put a trainer's counts back to a step. It forgets what it has measured and generated since."""
    if tokens is not None:
        trainer._total_train_tokens = tokens
    for metrics in _metrics_of(trainer):
        metrics.clear()
    if generates(trainer):
        trainer._buffered_inputs, trainer._step = None, step * trainer.args.gradient_accumulation_steps


def remember_metrics(trainer: Any) -> Undo:
    """Return a function that undoes what TRL counts in `compute_loss`, which a retry would inflate."""
    tokens = counted_tokens(trainer)
    before = [(metrics, {name: list(values) for name, values in metrics.items()}) for metrics in _metrics_of(trainer)]

    def undo() -> None:
        if tokens is not None:
            trainer._total_train_tokens = tokens
        for metrics, kept in before:
            metrics.clear()
            metrics.update({name: list(values) for name, values in kept.items()})

    return undo


def with_this_ranks_metrics(trainer: Any) -> AbstractContextManager[object]:
    """Keep TRL's loss from gathering its metrics, so that one rank can repeat it. A subclass's own gathers stay."""
    if not _gathers_only_metrics(trainer):
        return nullcontext()

    def gather(from_all_ranks: Callable[..., Any], value: Any, *arguments: Any, **keywords: Any) -> Any:
        caller = (frame := inspect.currentframe()) and frame.f_back
        is_trls = caller and caller.f_globals["__name__"] in _GATHER_ONLY_METRICS
        if caller and is_trls and caller.f_code.co_name != _GATHERS_FOR_THE_LOSS:
            return torch.atleast_1d(value)
        return from_all_ranks(value, *arguments, **keywords)

    accelerator, names = trainer.accelerator, ("gather", "gather_for_metrics", "reduce")
    return replaced(accelerator, **{name: partial(gather, getattr(accelerator, name)) for name in names})


@contextmanager
def metrics_of_all_ranks(trainer: Any) -> Iterator[None]:
    """Afterwards, give every rank the metrics that all have measured meanwhile, so that they log and stop alike."""
    if not _gathers_only_metrics(trainer):
        yield
        return
    tokens, by_mode = counted_tokens(trainer) or 0, _metrics_of(trainer)
    known = [{name: len(values) for name, values in metrics.items()} for metrics in by_mode]
    yield
    new = [
        (mode, name, values[known[mode].get(name, 0) :])
        for mode, metrics in enumerate(by_mode)
        for name, values in metrics.items()
    ]
    of_all = [own := (new, (counted_tokens(trainer) or 0) - tokens)] * dist.get_world_size()
    dist.all_gather_object(of_all, own)
    for mode, name, _ in new:
        del by_mode[mode][name][known[mode].get(name, 0) :]
    for mode, name, values in (entry for entries, _ in of_all for entry in entries):
        by_mode[mode].setdefault(name, []).extend(values)
    if counted_tokens(trainer) is None:
        return
    trainer._total_train_tokens = tokens + sum(more for _, more in of_all)
    for metrics in by_mode:
        if "num_tokens" in metrics:  # a total, and not a list to average
            metrics["num_tokens"] = [trainer._total_train_tokens]


def _gathers_only_metrics(trainer: Any) -> bool:
    modules = {kind.__module__ for kind in type(trainer).__mro__}
    return trainer.args.world_size > 1 and not modules.isdisjoint(_GATHER_ONLY_METRICS)


def _metrics_of(trainer: Any) -> list[dict[str, list[Any]]]:
    by_mode = getattr(trainer, "_metrics", None)
    return list(by_mode.values()) if isinstance(by_mode, dict) and set(by_mode) == {"train", "eval"} else []
