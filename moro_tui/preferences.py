"""Themes and keys, from the user's own folder of configuration."""

import re
import tomllib
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs
from textual.binding import Binding
from textual.color import Color, ColorParseError
from textual.theme import Theme

from moro_core.charsets import read_text
from moro_core.errors import BadInput
from moro_core.files import write_atomically
from moro_core.text import did_you_mean

NO_KEY = "no_key_for_"  # the action is still in the command palette
_HERE = Path(__file__).parent
_BUNDLED = (_HERE / "bundled_themes", _HERE.parent / "themes")  # in a wheel, and in a checkout
_VARIABLES = ("faint", "frame")
_MODIFIERS = {"ctrl", "shift", "alt"}


class Preferences:
    """A file that is wrong is named in `problems` and passed over: it must not keep anyone from their run."""

    def __init__(self, actions: Mapping[str, str], give_way: Collection[str] = ()) -> None:
        """`actions` has the usual keys. Those in `give_way` lose theirs if the user has another use for it."""
        self.folder = platformdirs.user_config_path("moro")
        self.problems: list[str] = []
        bundled = next(folder for folder in _BUNDLED if folder.is_dir())
        self._own = {path: tomllib.loads(path.read_text("utf-8")) for path in sorted(bundled.glob("*.toml"))}
        self._bases = {True: self._own[bundled / "dark.toml"], False: self._own[bundled / "light.toml"]}
        self.themes: dict[str, Theme] = {}
        self.keys: dict[str, str] = {}
        for path in (*self._own, *sorted(self.folder.glob("themes/*.toml"))):
            try:
                self.themes[path.stem] = self._theme(path)
            except BadInput as problem:
                self.problems.append(str(problem))
        try:
            self.keys = _keys(self.folder / "keys.toml", actions, give_way)
        except BadInput as problem:
            self.problems.append(str(problem))

    def theme(self, *, has_few_colours: bool) -> str:
        """Return the theme to use. Among 16 colours, the nearest to most of the dark theme's is grey."""
        with suppress(OSError, ValueError):
            if (name := (self.folder / "theme").read_text().strip()) in self.themes:
                return name
        return "high-contrast" if has_few_colours else "dark"

    def remember_theme(self, name: str) -> None:
        with suppress(OSError):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self.folder / "theme", name.encode())

    def _theme(self, path: Path) -> Theme:
        given = dict(self._own.get(path) or _read(path))  # guessing an encoding would delay the first frame
        is_dark, variables = given.pop("dark", True), given.pop("variables", {})
        if not isinstance(is_dark, bool) or not isinstance(variables, dict):
            raise BadInput(f"{path}: dark takes true or false, and variables is a table of colours.")
        colours = {key: value for key, value in self._bases[is_dark].items() if key != "dark"}
        for key, value in (given | variables).items():
            if key not in (colours if key in given else _VARIABLES):
                raise BadInput(f"{path}: {key} is no part of a theme.{did_you_mean(key, colours)}")
            try:
                Color.parse(str(value))
            except ColorParseError:
                raise BadInput(f'{path}: {key} is no colour. Write it like "#7aa2f7".') from None
        colours |= given
        back, front = Color.parse(colours["background"]), Color.parse(colours["foreground"])
        derived = {"faint": back.blend(front, 0.62).hex, "frame": back.blend(front, 0.36).hex}
        return Theme(name=path.stem, dark=is_dark, variables=derived | variables, **colours)


def _keys(path: Path, actions: Mapping[str, str], give_way: Collection[str]) -> dict[str, str]:
    keys = _read(path) if path.exists() else {}
    for action, key in keys.items():
        if action not in actions:
            raise BadInput(f"{path}: {action} is no action.{did_you_mean(action, actions)} See docs/monitor.md.")
        if not isinstance(key, str) or not all(part.strip() for part in key.split(",")):
            raise BadInput(f'{path}: write the key for {action} in quotes, like {action} = "ctrl+k".')
    keys = {action: ",".join(_key_name(path, part.strip()) for part in key.split(",")) for action, key in keys.items()}
    users = {key for bound in keys.values() for key in bound.split(",")}
    keys |= {action: f"{NO_KEY}{action}" for action in give_way if action not in keys and actions[action] in users}
    taken: dict[str, str] = {}
    for action, bound in (dict(actions) | keys).items():
        for key in bound.split(","):
            if taken.setdefault(key, action) != action:
                raise BadInput(f"{path}: {key} would be the key of both {taken[key]} and {action}. Move one of them.")
    return keys


def _key_name(path: Path, key: str) -> str:
    """Return a key's name in Textual, such as "slash" for "/"."""
    if len(key) == 1:
        return next(iter(Binding.make_bindings([(key, "")]))).key
    *modifiers, name = key.lower().split("+")
    if not _MODIFIERS.issuperset(modifiers) or not re.fullmatch(r"\w+", name):
        raise BadInput(f'{path}: {key} is no key. Write it like "k", "f1" or "ctrl+k".')
    return key.lower()


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (OSError, ValueError) as error:
        raise BadInput(f"{path}: {error}.") from None
