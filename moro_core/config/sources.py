"""Where settings come from: a YAML or TOML file, or the command line."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from moro_core.charsets import read_text
from moro_core.config.limits import (
    MAX_CONFIG_BYTES,
    MAX_DEPTH,
    Outline,
    check_yaml,
    over_the_limit,
    toml_outline,
    yaml_outline,
)
from moro_core.config.settings import known_keys
from moro_core.errors import BadInput
from moro_core.text import without_urls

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


def _as_text(loader: yaml.SafeLoader, node: yaml.ScalarNode) -> str:
    """Return a scalar's text, with the two escapes that JSON writes for an emoji joined into one character."""
    return loader.construct_scalar(node).encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")


for _tag in ("str", "int", "float", "bool", "timestamp", "binary"):
    _AsTyped.add_constructor(f"tag:yaml.org,2002:{_tag}", _as_text)


def shortened(text: str, at_most: int = 80) -> str:
    """Return what a user typed in a form for a message: without its URLs, and cut if it is long."""
    return without_urls(text) if len(text) <= at_most else f"{without_urls(text[: at_most - 3])}..."


def from_mapping(values: Mapping[str, Any], origin: str) -> list[Given]:
    return [Given(key, value, origin, Path.cwd()) for key, value in _flatten(values)]


def from_assignment(assignment: str, origin: str = "--set") -> list[Given]:
    """Read `section.key=value`. The value is left as text for its declared type to convert, unless it is a YAML
    list, mapping, null or quoted string."""
    key, equals, text = (part.strip() for part in assignment.partition("="))
    if not equals or not key or not text:
        raise BadInput(
            f"{origin} {shortened(assignment)}: write section.key=value, such as training.learning_rate=1e-4."
        )
    if key.count(".") >= MAX_DEPTH:
        raise over_the_limit(f"{origin} {shortened(key)}")
    value: Any = text
    if text.startswith(("[", "{", '"', "'")) or text == "null":
        try:
            value, _ = _load_yaml(text, origin)
        except (yaml.YAMLError, ValueError, OverflowError):
            raise BadInput(
                f"{origin} {shortened(assignment)}: a bracket or a quote in the value is not closed. "
                "Text that begins with one goes in quotes of its own: KEY=\"'TEXT'\"."
            ) from None
    return from_mapping({key: value}, origin)


def from_file(path: Path) -> list[Given]:
    values, outline = read_config(path)
    if not isinstance(values, dict):
        raise BadInput(f"{path}: expected sections such as model: and dataset:. Is this the config file?")
    for key, first_line in outline.repeated:  # PyYAML lets the second value replace the first, silently
        if len(key) == 1 or ".".join(key[:-1]) in SECTIONS:
            raise BadInput(
                f"{path}, line {outline.lines[key]}: {shortened('.'.join(key))} is already given on line "
                f"{first_line}. Keep one of them."
            )

    def origin(key: str) -> str:
        return f"{path}, line {line}" if (line := outline.line_of((key,))) else str(path)

    home = path.absolute().parent
    return [Given(key, value, origin(key), home) for key, value in _flatten(values)]


def read_config(path: Path) -> tuple[Any, Outline]:
    """Return what a TOML, YAML or JSON file holds, and where its keys are. Only TOML's scalars are not text."""
    text = _read(path)
    return _parse_toml(path, text) if path.suffix.lower() == ".toml" else _parse_yaml(path, text)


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


def _parse_yaml(path: Path, text: str) -> tuple[Any, Outline]:
    kind, hint = "YAML", "Check its indentation and quotes."
    if path.suffix.lower() == ".json":  # it is YAML too, but for its tabs
        kind, hint, text = "JSON", "Check its commas, brackets and quotes.", text.replace("\t", " ")
    try:
        values, outline = _load_yaml(text, str(path))
    except yaml.MarkedYAMLError as error:
        mark, problem = error.problem_mark or error.context_mark, shortened(str(error.problem), 200)
        hint = "Indent with spaces, not tabs." if "\\t" in problem else hint
        raise BadInput(f"{path}, line {mark.line + 1 if mark else 1}: not {kind}: {problem}. {hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise BadInput(f"{path}, line {line}: not {kind}: it has a control character. Remove it.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise BadInput(f"{path}: not {kind}: {error}") from None
    return values or {}, outline


def _load_yaml(text: str, origin: str) -> tuple[Any, Outline]:
    check_yaml(text, origin)
    root = yaml.compose(text, _AsTyped)
    outline = yaml_outline(root, origin)
    return root and _AsTyped("").construct_document(root), outline


def _parse_toml(path: Path, text: str) -> tuple[Any, Outline]:
    outline = toml_outline(text, str(path))
    try:
        return tomllib.loads(text), outline
    except ValueError as error:
        problem, at, place = str(error).rpartition(" (at ")
        raise BadInput(f"{path}: not TOML: {shortened(problem, 200)}{at}{place}.") from None
