"""What `moro plan` prints for a person."""

import json
from collections.abc import Iterator

import msgspec

from moro_core.config.settings import Settings
from moro_core.planning.memory_plan import Advice, Batch, MemoryPlan
from moro_core.run.rungs import IN_WORDS, mode_of
from moro_core.run.state import LEVEL_NAMES
from moro_core.text import counted, printable, size

_LABEL, _COLUMN = 13, 25


def print_plan(plan: MemoryPlan, settings: Settings) -> None:
    lines = list(_budget(plan))
    if plan.typical and plan.worst:
        lines += [*_subject(plan, settings), "", *_table(plan.typical, plan.worst, plan.usable_mb), ""]
        lines += [
            verdict(plan, settings),
            *_limits(plan),
            *(line for each in plan.recommendations for line in advice_lines(each)),
        ]
    else:
        lines += ["", "Name a --model and its --data to see what fits."]
    print(printable("\n".join([*lines, *(f"Note: {note}" for note in plan.notes)])))


def verdict(plan: MemoryPlan, settings: Settings) -> str:
    worst = plan.worst
    if worst is None or worst.level is None:
        return f"It does not fit: even the shortest row needs {size(worst.healed_peak_mb if worst else 0)}."
    if not plan.fits:
        return f"It does not fit without healing, which is off. With it, the worst step would need level {worst.level}."
    how = f"micro-batch {worst.micro_batch}"
    if worst.level == 3:
        how += f" and {IN_WORDS[mode_of(worst.rung)]}"
    fits = {0: "It fits, and needs no healing.", 4: "It fits with level 4."}.get(
        worst.level, f"It fits with level {worst.level}: the worst step takes {how}."
    )
    if not plan.clamped_over:
        return f"{fits} No token is lost."
    which = counted(plan.samples_clamped, "sample") if plan.samples else "Rows"
    fate = "cut off" if settings.healing.clamp == "truncate" else "trained in windows"
    over = "over about" if worst.level == 4 else "over"
    return f"{fits} {which} {over} {plan.clamped_over:,} tokens will be {fate}."


def _limits(plan: MemoryPlan) -> Iterator[str]:
    if plan.streamed_layers and plan.fits:
        yield f"The weights do not all stay in memory: {plan.streamed_layers} frozen layers are streamed in every step."
    if plan.longest_whole_row and plan.level != 4:
        yield f"Rows of up to about {plan.longest_whole_row:,} tokens fit whole."


def _budget(plan: MemoryPlan) -> Iterator[str]:
    others = f", less {plan.others_mb:,.0f} held by other processes" if plan.others_mb else ""
    total = f"{plan.total_mb:,.0f}{others}, less the margin of {plan.margin_mb:,.0f}"
    yield f"{'Device':<{_LABEL}}{plan.device}"
    yield f"{'Budget':<{_LABEL}}{plan.usable_mb:,.0f} MB of {plan.label} usable ({total})"
    if plan.least_shards:
        is_known = plan.fits or plan.least_shards > plan.workers  # or no number of such cards would do
        least = f" It needs at least {plan.least_shards:,}." if is_known else ""
        yield f"{'Workers':<{_LABEL}}{plan.workers:,}, which share out the model.{least} Figures are for each."
    elif plan.workers > 1:
        yield f"{'Workers':<{_LABEL}}{plan.workers:,}, each with the whole model. Figures are for each."
    else:
        yield f"{'':<{_LABEL}}That is for one device. --workers plans for several."


def _subject(plan: MemoryPlan, settings: Settings) -> Iterator[str]:
    training = settings.training
    method = f"LoRA r{settings.adapter.r}" if settings.adapter.type == "lora" else "All weights"
    stored = f", base in {plan.quantization}" if plan.quantization != "none" else ""
    yield f"{'Model':<{_LABEL}}{plan.model} ({plan.parameters:,} parameters)"
    yield f"{'Trained':<{_LABEL}}{method} ({plan.trainable_parameters:,} parameters), {plan.precision}{stored}"
    if plan.samples and plan.steps:
        batch = f"{training.counted_batch_size} x {training.gradient_accumulation_steps}"
        yield f"{'Data':<{_LABEL}}{counted(plan.samples, 'sample')}; {counted(plan.steps, 'step')} of {batch}"


def _table(typical: Batch, worst: Batch, usable_mb: float) -> Iterator[str]:
    columns = [_column(batch, usable_mb) for batch in (typical, worst)]
    yield f"{'MB':<{_LABEL}}{'Typical batch':>{_COLUMN}}{'Worst batch':>{_COLUMN}}"
    for label in columns[0]:
        yield f"{label:<{_LABEL}}" + "".join(f"{column[label]:>{_COLUMN}}" for column in columns)


def _column(batch: Batch, usable_mb: float) -> dict[str, str]:
    level = "none helps" if batch.level is None else "not needed"
    return {
        "": f"{counted(batch.rows, 'row')}, {batch.tokens:,} tokens",
        **{name.capitalize(): f"{mb:,.0f}" for name, mb in msgspec.structs.asdict(batch.parts_mb).items()},
        "Peak": f"{batch.peak_mb:,.0f}",
        "Of the budget": f"{batch.peak_mb / usable_mb:.0%}" if usable_mb else "-",
        "Ladder": f"{batch.level} {LEVEL_NAMES[batch.level]}" if batch.level else level,
        "Rung": batch.rung or "-",
        "Peak, healed": f"{batch.healed_peak_mb:,.0f}" if batch.level else "-",
        "Time, healed": f"about {batch.time_factor:g}x" if batch.level else "-",
    }


def advice_lines(advice: Advice) -> Iterator[str]:
    yield f"Recommended: {advice.reason}"
    for key, value in advice.settings.items():
        yield f"  --set {key}={value if isinstance(value, str) else json.dumps(value)}"
