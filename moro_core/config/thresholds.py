"""Thresholds that were saved from the monitor, for later runs in the same folder of runs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tomli_w

from moro_core.config.sources import Given, from_file
from moro_core.errors import BadInput
from moro_core.files import write_atomically

_HEADER = "# Saved from moro-tui. These override the config file, and flags override these.\n"


def thresholds_file(output_dir: str) -> Path:
    return Path(output_dir, "saved-thresholds.toml")


def saved_thresholds(output_dir: str) -> list[Given]:
    path = thresholds_file(output_dir)
    return from_file(path) if path.is_file() else []


def save_thresholds(output_dir: str, changes: Mapping[str, Any]) -> Path:
    path, tree = thresholds_file(output_dir), dict[str, dict[str, Any]]()
    for key, value in ({item.key: item.value for item in saved_thresholds(output_dir)} | dict(changes)).items():
        section, _, name = key.partition(".")
        tree.setdefault(section, {})[name] = value
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, (_HEADER + tomli_w.dumps(tree)).encode())
    except OSError as error:
        raise BadInput(f"Cannot write {path}: {error.strerror}.") from None
    return path
