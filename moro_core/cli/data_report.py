"""What `moro data` prints for a person."""

from collections.abc import Iterator
from pathlib import PurePath

from rich.text import Text

from moro_core.cli.shell import report_console
from moro_core.config.settings import Settings
from moro_core.data.passages import Passage
from moro_core.data.profile import Profile, Shown
from moro_core.data.rows import Skip
from moro_core.data.survey import first_few
from moro_core.run.ledger import Origin
from moro_core.text import counted, listed, printable

_BAR_WIDTH, _CHARACTERS_OF_A_PASSAGE = 40, 700


def print_report(found: Profile, settings: Settings) -> None:
    console = report_console()
    is_plain = console.options.ascii_only
    for line in (*_facts(found, settings), "", *_lengths(found, settings, "#" if is_plain else "█"), ""):
        console.print(printable(line))
    console.print(_sample(found.sample, ("[[", "]]") if is_plain else ("⟦", "⟧")))


def _facts(found: Profile, settings: Settings) -> Iterator[str]:
    shapes = [f"{name} ({rows:,})" if len(found.shapes) > 1 else name for name, rows in found.shapes.items()]
    held_out = f" ({found.validation_samples:,} held out for validation)" if found.validation_samples else ""
    repeats = "skipped" if settings.dataset.deduplicate else "kept; dataset.deduplicate skips them"
    unit = f"by the tokenizer of {found.model}" if found.model else "one for each byte; name a --model for its tokens"
    yield f"Files       {listed([PurePath(file).name for file in found.files])} ({'; '.join(found.containers)})"
    yield f"Shape       {listed(shapes)}"
    yield f"Samples     {found.samples:,} from {counted(found.rows, 'row')}{held_out}"
    yield f"Duplicates  {found.duplicates:,} ({repeats})" if found.duplicates else "Duplicates  0"
    yield f"Tokens      {found.tokens:,} ({unit})"
    yield f"Trained     {found.target_tokens:,} of them ({found.target_tokens / found.tokens:.0%})"
    yield f"Skipped     {found.skipped:,}"
    skips = (Skip(Origin(PurePath(each.file).name, each.line, each.row), each.reason) for each in found.skips)
    yield from (f"  {line}" for line in first_few(skips))
    yield from (f"Note        {remark}" for remark in found.remarks)


def _lengths(found: Profile, settings: Settings, block: str) -> Iterator[str]:
    yield "Lengths     " + ", ".join(f"{name} {length:,}" for name, length in found.lengths.items())
    tallest, start = max(bar.samples for bar in found.histogram), found.lengths["shortest"]
    for bar in found.histogram:
        blocks = block * max(bool(bar.samples), round(_BAR_WIDTH * bar.samples / tallest))
        mark = "  <- p95" if start <= found.lengths["p95"] <= bar.up_to else ""
        yield f"{start:>9,} - {bar.up_to:<9,}{blocks} {bar.samples:,}{mark}"
        start = bar.up_to + 1
    if found.over_length:
        fate = "trained in windows" if settings.healing.clamp == "window" else "cut off"
        over = counted(found.over_length, "sample")
        yield f"Over {found.max_seq_length:,} tokens, and {fate} (healing.clamp): {over}"


def _sample(sample: Shown, brackets: tuple[str, str]) -> Text:
    place = Origin(sample.file, sample.line, sample.row).brief
    counts = f"{sample.target_tokens:,} of its {counted(sample.tokens, 'token')}"
    text = Text(printable(f"{place}: {counts} are {'trained'.join(brackets)}\n\n"))
    if sample.label is not None:
        text.append("A good answer:\n" if sample.label else "A bad answer:\n", "bold")
    if sample.rejected:
        text.append("Chosen:\n", "bold").append(_marked(sample.passages, brackets))
        return text.append("\n\nRejected:\n", "bold").append(_marked(sample.rejected, brackets))
    return text.append(_marked(sample.passages, brackets))


def _marked(passages: list[Passage], brackets: tuple[str, str]) -> Text:
    text = Text()
    for passage in passages:
        words, half = printable(passage.text), _CHARACTERS_OF_A_PASSAGE // 2
        if (hidden := len(words) - 2 * half) > half:
            words = f"{words[:half]} [... {hidden:,} characters ...] {words[-half:]}"
        text.append(words.join(brackets) if passage.trained else words, "bold green" if passage.trained else "dim")
    return text
