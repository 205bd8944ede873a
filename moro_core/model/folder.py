"""What can be told of a model's folder at once, without torch."""

import os
from pathlib import Path

from moro_core.config.settings import Settings
from moro_core.errors import BadInput

_FOR_AN_ADAPTER = " It is an adapter. To train it further, name it in adapter.start_from, and leave out model.name."
_FOR_A_MOVED_BASE = " If the base of adapter.start_from has moved, name it with --model."


def check_model(settings: Settings) -> None:
    folder = Path(settings.model.name)
    if folder.is_absolute() and not os.path.isfile(folder / "config.json"):  # noqa: PTH113 (never raises)
        is_adapter = os.path.isfile(folder / "adapter_config.json")  # noqa: PTH113
        fix = _FOR_AN_ADAPTER if is_adapter else _FOR_A_MOVED_BASE if settings.adapter.start_from else ""
        raise BadInput(f"model.name: {folder} is not a model's folder: it holds no config.json.{fix}")
