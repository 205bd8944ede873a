"""Themes, one TOML file each."""

import tomllib
from pathlib import Path

from textual.theme import Theme

_HERE = Path(__file__).parent
_FOLDERS = (_HERE / "bundled_themes", _HERE.parent / "themes")  # in a wheel, and in a checkout


def bundled_themes() -> list[Theme]:
    folder = next(folder for folder in _FOLDERS if folder.is_dir())
    return [Theme(name=path.stem, **tomllib.loads(path.read_text())) for path in sorted(folder.glob("*.toml"))]
