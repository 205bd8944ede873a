"""What can be told of a model's folder at once, without torch."""

import os
from pathlib import Path

from moro_core.config.settings import Settings
from moro_core.errors import BadInput


def check_model(settings: Settings) -> None:
    folder = Path(settings.model.name)
    if folder.is_absolute() and not os.path.isfile(folder / "config.json"):  # noqa: PTH113 (never raises)
        is_adapter = os.path.isfile(folder / "adapter_config.json")  # noqa: PTH113
        fix = " It is an adapter: `moro export RUN DIR --merge` makes a model of it." if is_adapter else ""
        raise BadInput(f"model.name: {folder} is not a model's folder: it holds no config.json.{fix}")
