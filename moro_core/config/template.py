"""A short, commented `moro.yaml`."""

import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import yaml

from moro_core.config.settings import Settings

_ALWAYS_WRITTEN = {
    "model.name": "a model on the Hub, or a folder",
    "model.quantization": "nf4 holds the frozen weights in 4 bits",
    "dataset.source": "a file, a folder, a glob or a list",
    "adapter.type": "none trains all weights",
    "adapter.r": "",
    "training.epochs": "",
    "training.learning_rate": "auto is 2e-4 for LoRA and 2e-5 for all weights",
    "training.batch_size": "auto counts as 4, and fills micro-batches by tokens; a number limits their rows",
    "training.gradient_accumulation_steps": "times batch_size: the samples of a step",
    "memory.vram_gb": "auto takes what other processes leave free",
}
_PATHS = (
    "model.name",
    "model.chat_template",
    "adapter.start_from",
    "dataset.source",
    "dataset.validation_source",
    "training.output_dir",
    "training.checkpoint_dir",
)
_COMMENT_COLUMN = 36


def config_text(settings: Settings, given: Collection[str], comments: Mapping[str, str], home: Path) -> str:
    """Return a config with the usual settings and the `given` ones. Paths in or below `home` are relative to it."""
    lines, comments = list[str](), _ALWAYS_WRITTEN | dict(comments)
    if (objective := settings.training.objective) != "sft":
        comments["training.learning_rate"] = f"auto is {settings.automatic_learning_rate:g} for this {objective} run"
    if settings.adapter.start_from:  # that adapter has its own rank
        del comments["adapter.r"]
    values = settings.flat() | {"dataset.columns": settings.dataset.columns.model_dump(exclude_none=True)}
    for key, value in values.items():
        if key in comments or any(f"{each}.".startswith(f"{key}.") for each in given):
            section, name = key.split(".")
            if f"{section}:" not in lines:
                lines.append(f"{section}:")
            line = f"  {name}: {as_yaml(_relative(value, home) if key in _PATHS else value)}"
            lines.append(f"{line:<{_COMMENT_COLUMN}}  {comment(comments[key])}" if comments.get(key) else line)
    return "".join(f"{line}\n" for line in lines)


def comment(text: str) -> str:
    """Return `text` as a comment of one line, with the characters that YAML refuses spelled out."""
    words = " ".join(text.split())
    return "# " + "".join(each if each.isprintable() else ascii(each)[1:-1] for each in words)


def _relative(value: Any, home: Path) -> Any:
    if isinstance(value, list):
        return _relative(value[0], home) if len(value) == 1 else [_relative(each, home) for each in value]
    if value and Path(value).is_absolute() and Path(value).is_relative_to(home):
        return f"./{os.path.relpath(value, home)}"
    return value


class _OnOneLine(yaml.SafeDumper):
    """Writes line breaks and other invisible characters as escapes, so that a value stays on its line."""


def _represent_text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if text.isprintable() else '"')


_OnOneLine.add_representer(str, _represent_text)


def as_yaml(value: Any) -> str:
    """Return one line of YAML that reads back as `value`."""
    value = int(value) if isinstance(value, float) and value.is_integer() else value
    text = yaml.dump(
        [value], Dumper=_OnOneLine, default_flow_style=True, allow_unicode=True, sort_keys=False, width=math.inf
    )
    return text.strip()[1:-1]
