"""The keys of another tool's config, and the record of what became of each."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from moro_core.config.limits import KeyPath, Outline
from moro_core.config.names import instead_of
from moro_core.config.resolve import validate_alone
from moro_core.config.sources import Given, read_config, shortened
from moro_core.errors import BadInput

_ON, _OFF = ("true", "yes", "on", "1"), ("false", "no", "off", "0")
_FOLDERS_ABOVE = 3  # a config often lies in examples/MODEL/, and its paths start two folders up


@dataclass(frozen=True)
class Entry:
    """One value of a config, with the place where it stands."""

    value: Any
    file: Path
    outline: Outline
    path: KeyPath = ()

    @classmethod
    def of_file(cls, file: Path) -> "Entry":
        values, outline = read_config(file)
        return cls(values, file, outline)

    @property
    def name(self) -> str:
        """The whole name, such as `datasets[0].path`."""
        parts = (f"[{part}]" if part.isdecimal() else f".{shortened(part, 60)}" for part in self.path)
        return "".join(parts).removeprefix(".")

    @property
    def line(self) -> int:
        return self.outline.line_of(self.path) or next(iter(self.outline.lines.values()), 1)

    @property
    def origin(self) -> str:
        return f"{self.file}, line {self.line}"

    @property
    def text(self) -> str:
        """The value as text. A list or a mapping has none."""
        return "" if isinstance(self.value, list | dict) else str(self.value).strip()

    @property
    def word(self) -> str:
        """The value as one of a few choices, such as `qlora`, in which case does not matter."""
        return self.text.lower()

    @property
    def number(self) -> float | None:
        try:
            return float(self.text)
        except ValueError:
            return None

    def keys(self) -> "Keys":
        """Return the entries of a mapping that are not empty. Whoever handles one pops it, and the rest is listed."""
        pairs = self.value.items() if isinstance(self.value, dict) else ()
        return {str(name): self._part(name, value) for name, value in pairs if value not in (None, "", [], {})}

    def as_list(self) -> list["Entry"]:
        """Return the entries of a list that are not empty, or else this entry alone."""
        if not isinstance(self.value, list):
            return [self]
        return [self._part(index, value) for index, value in enumerate(self.value) if value is not None]

    def leaves(self) -> Iterator["Entry"]:
        """Yield the innermost keys of this entry. A list of plain values counts as one."""
        if isinstance(self.value, dict):
            parts = list(self.keys().values())
        elif isinstance(self.value, list) and any(isinstance(each, dict) for each in self.value):
            parts = self.as_list()
        else:
            yield self
            return
        for part in parts:
            yield from part.leaves()

    def replaced_keys(self) -> list["Entry"]:
        """Return the first of each key that the file gives twice."""
        return [Entry(None, self.file, Outline({path: line}), path) for path, line in self.outline.repeated]

    def meaning(self, value: Any) -> "Entry":
        """Return this entry with the value that it stands for."""
        return replace(self, value=value)

    def _part(self, name: object, value: Any) -> "Entry":
        return replace(self, value=value, path=(*self.path, str(name)))


Keys = dict[str, Entry]


@dataclass(frozen=True)
class FromRowCounts:
    """A setting that can be worked out once the rows of each source are counted."""

    entry: Entry
    key: str
    value_for: Callable[[list[int]], Any]
    by_hand: str  # what to tell the user if they cannot be counted


@dataclass
class Conversion:
    """What has become of the keys of one config."""

    tool: str
    file: Path
    given: dict[str, Given] = field(default_factory=dict)
    comments: dict[str, str] = field(default_factory=dict)  # by setting
    not_carried: list[str] = field(default_factory=list)
    differences: list[str] = field(default_factory=list)
    waiting: list[FromRowCounts] = field(default_factory=list)
    _run_from: Path | None = None  # the folder in which a relative path was found

    def carry(self, entry: Entry | None, key: str) -> bool:
        """Make an entry's value that of a setting, or list it if moro refuses it. Return whether it was carried."""
        if entry is None:
            return False
        item = Given(key, entry.value, entry.origin, Path.cwd())
        try:
            # The nearest spelling of an optimizer's name is another optimizer.
            validate_alone([*self.given.values(), item], suggests_values=False)
        except BadInput as problem:
            self.leave(entry, str(problem).removeprefix(f"{item.origin}: "))
            return False
        self.given[key] = item
        return True

    def default(self, key: str, value: Any) -> None:
        """Write the other tool's default for a setting that the file does not give."""
        self.given[key] = Given(key, value, f"{self.tool}'s default", Path.cwd())
        self.comments[key] = f"{self.tool}'s default"

    def leave(self, entry: Entry, reason: str) -> None:
        self.not_carried.append(self._remark(entry, reason))

    def leave_all(self, keys: Keys, reason: str | None = None) -> None:
        """List these keys and those within them. Their values are not shown, since one may be a password."""
        for name, entry in keys.items():
            for leaf in entry.leaves():
                self.leave(leaf, reason or instead_of(name) or "moro has no such setting")

    def differs(self, entry: Entry, how: str) -> None:
        """Note that an entry is carried over, but does not do quite the same in moro."""
        self.differences.append(self._remark(entry, how))

    def is_on(self, entry: Entry | None) -> bool:
        """Return whether a switch is on. One that is neither on nor off is listed."""
        if entry and entry.word not in (*_ON, *_OFF):
            self.leave(entry, "it should be true or false")
        return entry is not None and entry.word in _ON

    def find(self, path: str) -> Path | None:
        """Return the file or folder that a path of the config names, if it is on this machine.

        Both tools take a path from the folder that they are run in: the working directory, or one near the config.
        """
        folders = [Path.cwd(), *self.file.absolute().parents[: 1 + _FOLDERS_ABOVE]]
        fixed_part = os.path.dirname(path.partition("*")[0]) if "*" in path else path  # noqa: PTH120
        for folder in folders:
            if os.path.exists(_joined(folder, fixed_part)):  # noqa: PTH110 (never raises)
                if not path.startswith(("/", "~")):
                    self._run_from = self._run_from or folder
                return _joined(folder, path)
        return None

    def absolute(self, path: str) -> str:
        """Return where a path leads that need not exist: from the folder in which the config's others were found."""
        return str(_joined(self._run_from or Path.cwd(), path))

    def folder_or_hub_name(self, entry: Entry) -> Entry:
        """Return a model's or an adapter's entry, with an absolute path unless it names one on the Hub."""
        if not entry.text:
            return entry
        if found := self.find(entry.text):
            return entry.meaning(str(found))
        return entry.meaning(self.absolute(entry.text)) if is_a_path(entry.text) else entry

    def use_row_counts(self, rows: list[int] | None) -> None:
        """Carry over what depends on the number of rows in each source, or list it if they are not known."""
        for each in self.waiting:
            if rows and (value := each.value_for(rows)) is not None:
                if self.carry(each.entry.meaning(value), each.key):
                    self.comments[each.key] = f"from {each.entry.name} and the number of rows"
            else:
                self.leave(each.entry, f"the rows could not be counted; {each.by_hand}")
        self.waiting = []

    def report(self) -> list[str]:
        """Return the lines that tell the user what to check."""
        lines = [f"Converted from {self.file.name}, a config for {self.tool}."]
        if self.not_carried:
            lines += ["Not carried over, so that moro's defaults hold:", *dict.fromkeys(self.not_carried)]
        if self.differences:
            lines += ["Carried over, with a difference:", *dict.fromkeys(self.differences)]
        return lines

    def _remark(self, entry: Entry, text: str) -> str:
        place = f"line {entry.line}" if entry.file == self.file else f"{entry.file.name}, line {entry.line}"
        return f"- {entry.name} ({place}): {text.rstrip('.')}."


def is_a_path(name: str) -> bool:
    """Return whether a name cannot be that of a model or a dataset on the Hub."""
    return name.startswith((".", "/", "~")) or name.count("/") > 1 or name.endswith("/") or "\\" in name


def _joined(folder: Path, path: str) -> Path:
    # A config that was written on Windows has backslashes.
    path = path.replace("\\", "/")
    with suppress(ValueError):  # a NUL, which the setting refuses later
        path = os.path.expanduser(path)  # noqa: PTH111 (pathlib's raises for an unknown user)
    return Path(os.path.normpath(folder / path))
