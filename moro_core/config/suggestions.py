"""What to say about a key that is not a setting. No suggestion is better than one with another meaning."""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import lru_cache

from moro_core.config.names import SETTING_OF, instead_of
from moro_core.config.settings import known_keys
from moro_core.config.sources import SECTIONS, shortened

_KEYS = known_keys()
_LONGEST_KEY = 80  # a longer one is no slip of the hand
_OTHER_SECTIONS = {
    "data": "dataset",
    "lora": "adapter",
    "peft": "adapter",
    "train": "training",
    "trainer": "training",
    "notifications": "notify",
}
# These words mean one thing in one section, and another thing or nothing in the next.
_AMBIGUOUS = {"name", "type", "source", "format", "weights", "enabled", "urls", "tokens"}
_ONLY_ALIKE = {
    "dataset.revision",
    "dataset.trust_remote_code",
    "model.dropout",
    "model.bias",
    "model.alpha",
    "evaluation.batch_size",
}
_IN_A_SECTION = {
    "path": "dataset.source",
    "source": "dataset.source",
    "tokens": "model.special_tokens",
    "model.path": "model.name",
    "model.source": "model.name",
    "model.tokens": "model.special_tokens",
    "dataset.path": "dataset.source",
    "dataset.file": "dataset.source",
    "dataset.files": "dataset.source",
    "dataset.type": "dataset.format",
    "dataset.columns.instruction": "dataset.columns.prompt",
    "dataset.columns.output": "dataset.columns.completion",
    "dataset.columns.response": "dataset.columns.completion",
    "adapter.path": "adapter.start_from",
}


def not_a_setting(key: str) -> str:
    """Say that `key` is not a setting, and which setting is meant or what to do instead."""
    section, _, name = key.rpartition(".")
    said = f"{shortened(key)} is not a setting"
    if meant := suggestion(key):
        return f"{said}. Did you mean {meant}?"
    if advice := instead_of(_plain(name)):
        return f"{said}: {advice}."
    if section in SECTIONS:
        return f"{said}. {section} takes: {', '.join(_names_in(section))}."
    return f"{said}. The sections are: {', '.join(_names_in(''))}."


def suggestion(key: str) -> str | None:
    """Return the setting or the section that `key` is another name for, or a misspelling of."""
    if len(key) > _LONGEST_KEY:
        return None
    section, _, name = _plain(key).rpartition(".")
    if section and section not in SECTIONS:
        meant = suggestion(section)
        if meant not in SECTIONS:  # eval.batch_size is not training.batch_size
            return None
        section = str(meant)
    near, far = _names_in(section), _names_from_elsewhere(section)
    if not section:
        near |= _OTHER_SECTIONS
    if name in near or name in far:
        return near.get(name) or far[name]
    if instead_of(name):
        return None
    for names in (near, far):
        if misspelt := _misspelling_of(name, names):
            return names[misspelt]
    return None


def _plain(key: str) -> str:
    """Spell `learningRate` and `Learning-Rate` as `learning_rate`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\s-]+", "_", key.strip()).lower()


def _names_in(section: str, keys: Iterable[str] = _KEYS) -> dict[str, str]:
    return {key.rpartition(".")[2]: key for key in keys if key.rpartition(".")[0] == section}


@lru_cache
def _names_from_elsewhere(section: str) -> dict[str, str]:
    """Return the names, of other sections and of other tools, that keep their meaning when written in `section`."""
    settings = [key for key in _KEYS if key.count(".") == 1]
    names = SETTING_OF | {key.partition(".")[2]: key for key in settings}
    clear = {
        name: key for name, key in names.items() if name not in _AMBIGUOUS and f"{section}.{name}" not in _ONLY_ALIKE
    }
    if section == "dataset":
        clear |= _names_in("dataset.columns")
    return clear | {name: _IN_A_SECTION[key] for name, key in _names_in(section, _IN_A_SECTION).items()}


def _misspelling_of(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that has the same words as `name`, but for slips within them."""
    words, matches = name.split("_"), []
    for candidate in known:
        others = candidate.split("_")
        if "".join(words) == "".join(others):
            return candidate
        if len(words) == len(others) and all(map(_is_same_word, words, others)):
            matches.append(candidate)
    return max(matches, key=lambda match: _likeness(name, match), default=None)


def _is_same_word(typed: str, word: str) -> bool:
    if len(set(typed) ^ set(word)) > 4:  # most words, and much quicker to tell
        return False
    # A slip seldom changes the first letter, while lora and dora differ in nothing else.
    return _likeness(typed, word) >= (0.75 if typed[:1] == word[:1] else 0.85) or sorted(typed) == sorted(word)


def _likeness(one: str, other: str) -> float:
    return SequenceMatcher(None, one, other).ratio()
