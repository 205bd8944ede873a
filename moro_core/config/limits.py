"""The limits of a config, checked before it is parsed, and the line on which each key stands."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import yaml

from moro_core.errors import BadInput

MAX_CONFIG_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 32, 50_000
_CHARACTERS_PER_VALUE = 100  # a long text counts as several values, or its aliases could stand for gigabytes
_LONGEST_NUMBER = 1000  # Python refuses to print one of a few thousand digits
# A closing quote is optional, so that no match fails and is tried again further on.
_TOML_TOKEN = re.compile(
    r"""
      "{3} (?: [^"\\]+ | \\. | "(?!"") )* "{0,5}
    | '{3} (?: [^']+ | '(?!'') )* '{0,5}
    | " (?: [^"\\\n]+ | \\. )* "?
    | ' [^'\n]* '?
    | \# [^\n]*
    | \n \s*
    | [\[\]{}=,.]
    | [^\s\[\]{}=,.\#"']+
    """,
    re.VERBOSE | re.DOTALL,
)

KeyPath = tuple[str, ...]  # ("training", "epochs"), or ("datasets", "0", "path")


@dataclass
class Outline:
    """Where the keys of a file are."""

    lines: dict[KeyPath, int] = field(default_factory=dict)
    repeated: list[tuple[KeyPath, int]] = field(default_factory=list)  # with the line of the value that is replaced

    def line_of(self, path: KeyPath) -> int | None:
        """Return the line of a key, or else of the nearest key that holds it."""
        path = tuple(part for name in path for part in name.split("."))
        return next((self.lines[path[:end]] for end in range(len(path), 0, -1) if path[:end] in self.lines), None)


def over_the_limit(origin: str) -> BadInput:
    return BadInput(
        f"{origin}: settings may be nested {MAX_DEPTH} deep and hold {MAX_VALUES:,} values, "
        "with each dot in a key as a level and each alias written out. Is this the config file?"
    )


def check_yaml(text: str, origin: str) -> None:
    """Refuse YAML that is too large before building it: a few lines of aliases can stand for billions of values."""
    values, anchored, opened = 0, dict[str | None, float](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            anchored[event.anchor] = math.inf  # until it ends, an alias of it would contain itself
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = values - before
        elif isinstance(event, yaml.ScalarEvent):
            anchored[event.anchor] = size = 1 + len(event.value) // _CHARACTERS_PER_VALUE
            values += size
        elif isinstance(event, yaml.AliasEvent):
            values += int(min(anchored.get(event.anchor, 1), MAX_VALUES))
        if len(opened) > MAX_DEPTH or values > MAX_VALUES:
            raise over_the_limit(f"{origin}, line {event.start_mark.line + 1 if event.start_mark else 1}")


def yaml_outline(root: yaml.Node | None, origin: str) -> Outline:
    """Return the outline of YAML that has passed `check_yaml`, and refuse keys whose dots nest too deeply."""
    outline = Outline()

    def visit(node: yaml.Node | None, parent: KeyPath) -> None:
        for name, start, value in _children(node):
            path, line = (*parent, *name.split(".", MAX_DEPTH)), start.start_mark.line + 1
            if len(path) > MAX_DEPTH:
                raise over_the_limit(f"{origin}, line {line}")
            if path in outline.lines:
                outline.repeated.append((path, outline.lines[path]))
            outline.lines[path] = line
            visit(value, path)

    visit(root, ())
    return outline


def _children(node: yaml.Node | None) -> Iterator[tuple[str, yaml.Node, yaml.Node]]:
    """Yield the name, the first node and the value of each entry of a mapping or a list."""
    if isinstance(node, yaml.MappingNode):
        yield from ((key.value, key, value) for key, value in node.value if isinstance(key, yaml.ScalarNode))
    elif isinstance(node, yaml.SequenceNode):
        yield from ((str(index), item, item) for index, item in enumerate(node.value))


def toml_outline(text: str, origin: str) -> Outline:
    """Return the outline of TOML, and refuse it if it is over the limits.

    tomllib cannot be asked: it keeps no lines, and takes minutes over a key with thousands of dots.
    """
    scanner, line = _TomlScanner(), 1
    for match in _TOML_TOKEN.finditer(text):
        token = match[0]
        scanner.take(token, line)
        if max(len(scanner.path), len(scanner.opened)) > MAX_DEPTH or scanner.values > MAX_VALUES:
            raise over_the_limit(f"{origin}, line {line}")
        if len(token) > _LONGEST_NUMBER and token.lstrip("+-")[:1].isdigit():
            raise BadInput(f"{origin}, line {line}: no setting takes a number of {len(token):,} digits.")
        line += token.count("\n")
    return scanner.outline


class _TomlScanner:
    """Follows which key the tokens of a TOML file belong to. What is not TOML is left for tomllib to refuse."""

    def __init__(self) -> None:
        self.outline, self.values = Outline(), 0
        self.path: KeyPath = ()
        self.opened: list[tuple[str, KeyPath]] = []  # the bracket and the path of each open array and inline table
        self._table: KeyPath = ()
        self._in_key = True

    def take(self, token: str, line: int) -> None:
        if token.startswith("\n"):
            if not self.opened:
                self.path, self._in_key = self._table, True
        elif self.opened and token in ("]", "}"):
            self.opened.pop()
            self._in_key = False
        elif self._in_key:
            self._take_in_key(token, line)
        elif token in ("[", "{"):
            self.opened.append((token, self.path))
            self._begin_entry()
        elif token == "," and self.opened:
            self._begin_entry()

    def _take_in_key(self, token: str, line: int) -> None:
        if token == "[":  # a table's header begins
            self.path = ()
        elif token == "]":
            self._table = self.path
        elif token == "=":
            self._in_key = False
            self.values += 1
        elif token != "." and not token.startswith("#"):
            self.path += tuple(token.strip("\"'").split(".", MAX_DEPTH))
            self.outline.lines.setdefault(self.path, line)
            self.values += 1

    def _begin_entry(self) -> None:
        bracket, self.path = self.opened[-1]
        self._in_key = bracket == "{"
        if bracket == "[":
            self.path += ("",)
            self.values += 1
