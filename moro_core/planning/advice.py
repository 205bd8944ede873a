"""Which settings would serve a run better."""

from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import Any

from moro_core.config.changes import apply_changes
from moro_core.config.settings import Settings
from moro_core.planning.footprint import Footprint
from moro_core.planning.forecast import forecast
from moro_core.planning.memory_plan import NEED_BITSANDBYTES, Advice, Batch
from moro_core.planning.steps import Candidates, Steps
from moro_core.text import size

FootprintOf = Callable[[Settings], Footprint]


def advise(steps: Steps, settings: Settings, footprint: Footprint, footprint_of: FootprintOf) -> Iterator[Advice]:
    worst = forecast(steps.worst, footprint, settings)
    if _hardship(worst) and (lighter := _lighter(steps, settings, worst, footprint_of)):
        advice, settings, footprint = lighter
        worst = forecast(steps.worst, footprint, settings)
        yield advice
    if worst.level is None:
        yield Advice("Choose a smaller model, a larger card, or more cards (--workers).")
    elif settings.healing.enabled or worst.level == 4:
        yield from _start_at(steps.typical, footprint, "A typical step", settings)
    else:
        yield from _start_at(steps.worst, footprint, "Healing is off, and the worst step", settings)
    if worst.level == 4 and not settings.healing.enabled:
        yield Advice("Without healing, the run ends at the first sample that is too long.", {"healing.enabled": True})


def _changed(settings: Settings, changes: dict[str, Any]) -> Settings:
    apply_changes(copy := settings.model_copy(deep=True), changes)
    return copy


def _hardship(batch: Batch) -> int:
    """Rank how hard a step is to fit. Levels 2 and 3 cost only time."""
    return {None: 2, 4: 1}.get(batch.level, 0)


def _lighter(
    steps: Steps, settings: Settings, worst: Batch, footprint_of: FootprintOf
) -> tuple[Advice, Settings, Footprint] | None:
    """Return the smallest change that does the most good."""
    best = None
    for changes in _ways_to_lighten(settings):
        footprint = footprint_of(lighter := _changed(settings, changes))
        if _hardship(tried := forecast(steps.worst, footprint, lighter)) < _hardship(worst):
            gain = "the model fits, though long samples are clamped" if _hardship(tried) else "every sample fits whole"
            reason = f"With this, {gain}: weights, gradients and optimizer take {size(footprint.sizes.total_mb)}."
            if changes.keys() & NEED_BITSANDBYTES and not find_spec("bitsandbytes"):
                reason += " It needs `pip install bitsandbytes`."
            best, worst = (Advice(reason, changes), lighter, footprint), tried
        if not _hardship(worst):
            break
    return best


def _ways_to_lighten(settings: Settings) -> Iterator[dict[str, Any]]:
    lora = {"adapter.type": "lora"} if settings.adapter.type != "lora" else {}
    if lora and settings.training.optimizer == "adamw_torch":
        yield {"training.optimizer": "adamw_8bit"}
    if lora:
        yield lora
    if settings.model.quantization != "nf4":
        yield lora | {"model.quantization": "nf4"}


def _start_at(step: Candidates, footprint: Footprint, subject: str, settings: Settings) -> Iterator[Advice]:
    batch = forecast(step, footprint, settings)
    if not batch.level or batch.healed_peak_mb == batch.peak_mb:  # as when streaming alone makes it fit
        return
    if settings.training.batch_size == "auto" and batch.micro_batch > 1:
        tokens = step.largest_micro_batch(footprint.planner, batch.micro_batch).own_tokens
        wanted = {"training.micro_batch_tokens": tokens}
    else:
        effective = settings.training.effective_batch
        most = max(1, batch.micro_batch // 2) if settings.training.objective == "dpo" else batch.micro_batch
        rows = next(rows for rows in range(most, 0, -1) if effective % rows == 0)
        wanted = {"training.batch_size": rows, "training.gradient_accumulation_steps": effective // rows}
    if not (footprint.streaming and footprint.streaming.checkpoints):
        wanted["training.gradient_checkpointing"] = batch.recompute != "off"
    if changes := {key: value for key, value in wanted.items() if settings.flat()[key] != value}:
        yield Advice(f"{subject} does not fit. Start where healing would end, with the same gradient.", changes)
