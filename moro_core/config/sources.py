"""Where settings come from: a YAML or TOML file, or the command line."""

import math
import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from moro_core.charsets import read_text
from moro_core.config.settings import known_keys
from moro_core.errors import BadInput
from moro_core.text import without_urls

MAX_CONFIG_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 32, 50_000
# What comes along when settings are copied from a web page.
_PASTED_FENCE = re.compile(r"^```\w* *$", re.MULTILINE)
_PASTED_SPACE = re.compile(r"^[ \xa0]*(-|[\w.]+[ \xa0]*[:=])?[ \xa0]*", re.MULTILINE)
_KEYS = known_keys()
SECTIONS = frozenset(key.rpartition(".")[0] for key in _KEYS) - {""}


@dataclass(frozen=True)
class Given:
    """One value as the user gave it."""

    key: str
    value: Any
    origin: str  # "moro.yaml, line 3" or "--set"
    base: Path  # what a relative path in the value is relative to


class _AsTyped(yaml.SafeLoader):
    """Leaves scalars as text for each setting's type to convert. YAML would read 1.10 as 1.1, and 010 as 8."""


_AsTyped.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}


def from_mapping(values: Mapping[str, Any], origin: str) -> list[Given]:
    return [Given(key, value, origin, Path.cwd()) for key, value in _flatten(values)]


def from_assignment(assignment: str, origin: str = "--set") -> list[Given]:
    """Read `section.key=value`. The value is left as text for its declared type to convert, unless it is a YAML
    list, mapping, null or quoted string."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals or not key or not text:
        raise BadInput(
            f"{origin} {without_urls(assignment)}: write section.key=value, such as training.learning_rate=1e-4."
        )
    value: Any = text
    if text.startswith(("[", "{", '"', "'")) or text == "null":
        try:
            _check_extent(text, origin)
            value = yaml.load(text, _AsTyped)
        except (yaml.YAMLError, ValueError, RecursionError):
            raise BadInput(
                f"{origin} {without_urls(assignment)}: a bracket or a quote in the value is not closed."
            ) from None
    return from_mapping({key: value}, origin)


def from_file(path: Path) -> list[Given]:
    text = _read(path)
    try:
        values, lines = _parse_toml(path, text) if path.suffix.lower() == ".toml" else _parse_yaml(path, text)
    except RecursionError:
        raise BadInput(f"{path}: the values are nested too deeply to be settings.") from None
    if not isinstance(values, dict):
        raise BadInput(f"{path}: expected sections such as model: and dataset:. Is this the config file?")

    def origin(key: str) -> str:
        while key and key not in lines:
            key = key.rpartition(".")[0]
        return f"{path}, line {lines[key]}" if key else str(path)

    return [Given(key, value, origin(key), path.absolute().parent) for key, value in _flatten(values)]


def _flatten(values: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = f"{prefix}{name}"
        if key in SECTIONS and isinstance(value, Mapping | None):
            yield from _flatten(value or {}, f"{key}.")
        else:
            yield key, value


def _read(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_CONFIG_BYTES:
            raise BadInput(f"{path}: too large for a config file (the limit is 1 MB). Data goes to --data.")
        return _PASTED_SPACE.sub(lambda gap: gap[0].replace("\xa0", " "), _PASTED_FENCE.sub("", read_text(path)))
    except UnicodeError as error:
        line = error.object[: error.start].count(b"\n") + 1 if isinstance(error, UnicodeDecodeError) else 1
        raise BadInput(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None
    except OSError as error:
        raise BadInput(f"{path}: cannot read the config file: {error.strerror}.") from None


def _parse_yaml(path: Path, text: str) -> tuple[Any, dict[str, int]]:
    try:
        _check_extent(text, str(path))
        lines = _yaml_lines(path, yaml.compose(text, yaml.SafeLoader))
        return yaml.load(text, _AsTyped) or {}, lines
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        hint = "Indent with spaces, not tabs." if "\\t" in str(error.problem) else "Check its indentation and quotes."
        raise BadInput(f"{path}, line {mark.line + 1 if mark else 1}: not YAML: {error.problem}. {hint}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise BadInput(f"{path}: not YAML: {error}") from None


def _check_extent(text: str, origin: str) -> None:
    """Refuse a file that is too large before building it: a few lines of aliases can stand for billions of values."""
    values, anchored, opened = 0, dict[str | None, float](), list[tuple[str | None, int]]()
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            anchored[event.anchor] = math.inf  # until it ends, an alias of it would contain itself
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = values - before
        values += int(min(anchored.get(event.anchor, 1), MAX_VALUES)) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH or values > MAX_VALUES:
            line = event.start_mark.line + 1 if event.start_mark else 1
            raise BadInput(
                f"{origin}, line {line}: settings may be nested {MAX_DEPTH} deep and hold "
                f"{MAX_VALUES:,} values, with each alias written out. Is this the config file?"
            )


def _yaml_lines(path: Path, node: yaml.Node | None, prefix: str = "") -> dict[str, int]:
    """Return the line of each key, and refuse a repeated key, which PyYAML would silently let replace the first."""
    lines: dict[str, int] = {}
    if not isinstance(node, yaml.MappingNode):
        return lines
    for name, value in node.value:
        if not isinstance(name, yaml.ScalarNode):
            continue
        key, line = prefix + name.value, name.start_mark.line + 1
        if key in lines:
            raise BadInput(f"{path}, line {line}: {key} is already given on line {lines[key]}. Keep one of them.")
        lines[key] = line
        if key in SECTIONS:
            lines |= _yaml_lines(path, value, f"{key}.")
    return lines


def _parse_toml(path: Path, text: str) -> tuple[Any, dict[str, int]]:
    try:
        values = tomllib.loads(text)
    except ValueError as error:
        raise BadInput(f"{path}: not TOML: {error}.") from None
    lines, prefix = {}, ""
    for number, line in enumerate(text.split("\n"), start=1):
        if table := re.match(r"\s*\[\s*([\w.-]+)\s*\]", line):
            lines[table[1]], prefix = number, f"{table[1]}."
        elif assignment := re.match(r"\s*([\w.-]+)\s*=", line):
            lines[prefix + assignment[1]] = number
    return values, lines
