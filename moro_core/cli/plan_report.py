"""What `moro plan` prints for a person."""

import json
from collections.abc import Iterator

import msgspec

from moro_core.config.settings import Settings
from moro_core.planning.outlook import Advice, Batch, Outlook
from moro_core.run.state import LEVEL_NAMES
from moro_core.text import counted, printable, size

_LABEL, _COLUMN = 13, 25


def print_outlook(outlook: Outlook, settings: Settings) -> None:
    lines = list(_budget(outlook))
    if outlook.typical and outlook.worst:
        lines += [*_subject(outlook, settings), "", *_table(outlook.typical, outlook.worst, outlook.usable_mb), ""]
        lines += [
            verdict(outlook, settings),
            *(line for each in outlook.recommendations for line in advice_lines(each)),
        ]
    else:
        lines += ["", "Name a --model and its --data to see what fits."]
    print(printable("\n".join([*lines, *(f"Note: {note}" for note in outlook.notes)])))


def verdict(outlook: Outlook, settings: Settings) -> str:
    worst = outlook.worst
    if worst is None or worst.level is None:
        return f"It does not fit: even the shortest row needs {size(worst.healed_peak_mb if worst else 0)}."
    if not outlook.fits:
        return f"It does not fit without healing, which is off. With it, the worst step would need level {worst.level}."
    how = f"micro-batch {worst.micro_batch}" + " and activation checkpointing" * (worst.level == 3)
    fits = {0: "It fits, and needs no healing.", 4: "It fits with level 4."}.get(
        worst.level, f"It fits with level {worst.level}: the worst step takes {how}."
    )
    if not outlook.clamped_over:
        return f"{fits} No token is lost."
    which = counted(outlook.samples_clamped, "sample") if outlook.samples else "Rows"
    fate = "cut off" if settings.healing.clamp == "truncate" else "trained in windows"
    return f"{fits} {which} over {'about ' * (worst.level == 4)}{outlook.clamped_over:,} tokens will be {fate}."


def _budget(outlook: Outlook) -> Iterator[str]:
    others = f", less {outlook.others_mb:,.0f} held by other processes" * bool(outlook.others_mb)
    total = f"{outlook.total_mb:,.0f}{others}, less the margin of {outlook.margin_mb:,.0f}"
    yield f"{'Device':<{_LABEL}}{outlook.device}"
    yield f"{'Budget':<{_LABEL}}{outlook.usable_mb:,.0f} MB of {outlook.label} usable ({total})"
    yield f"{'':<{_LABEL}}That is for each device: cards are never pooled."


def _subject(outlook: Outlook, settings: Settings) -> Iterator[str]:
    training = settings.training
    method = f"LoRA r{settings.adapter.r}" if settings.adapter.type == "lora" else "All weights"
    stored = f", base in {outlook.quantization}" * (outlook.quantization != "none")
    yield f"{'Model':<{_LABEL}}{outlook.model} ({outlook.parameters:,} parameters)"
    yield f"{'Trained':<{_LABEL}}{method} ({outlook.trainable_parameters:,} parameters), {outlook.precision}{stored}"
    if outlook.samples and outlook.steps:
        batch = f"{training.batch_size} x {training.gradient_accumulation_steps}"
        yield f"{'Data':<{_LABEL}}{counted(outlook.samples, 'sample')}; {counted(outlook.steps, 'step')} of {batch}"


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
        "Peak, healed": f"{batch.healed_peak_mb:,.0f}" if batch.level else "-",
    }


def advice_lines(advice: Advice) -> Iterator[str]:
    yield f"Recommended: {advice.reason}"
    for key, value in advice.settings.items():
        yield f"  --set {key}={value if isinstance(value, str) else json.dumps(value)}"
