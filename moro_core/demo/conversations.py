"""The demo's data: questions about an orchard, a few logbooks that are far too long, and three garbled answers."""

import json
import random
from pathlib import Path

_ROWS = 3600
# Row: entries in its logbook. With the default seed, these rows come up one after another through the run.
_LONG_ROWS = {2622: 240, 625: 330, 2492: 1400}
_GARBLED_ROWS = (483, 1783, 2900)  # trained at steps 170, 82 and 20, for the list of the hardest rows to find

_FRUIT = {
    "apples": ("September", "in a cool, dark cellar"),
    "pears": ("October", "on a shelf, without touching"),
    "plums": ("August", "in the cold room for a week"),
    "cherries": ("June", "on ice, with their stalks"),
    "quinces": ("November", "away from all other fruit"),
    "figs": ("July", "in one layer on a tray"),
}
_PESTS = {"aphids": "soapy water", "moths": "a scent trap", "starlings": "a fine net", "voles": "a wire collar"}
_FIELDS = ("north", "south", "east", "west", "river", "hill")
_DAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")


def write_conversations(path: Path) -> list[str]:
    """Write the rows as JSONL, and return their text."""
    pairs = [_exchange(random.Random(row), row) for row in range(_ROWS)]
    for row in _GARBLED_ROWS:
        pairs[row] = pairs[row][0], " ".join(reversed(pairs[row][1].split()))
    path.write_text("".join(json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in pairs))
    return [text for pair in pairs for text in pair]


def _exchange(chance: random.Random, row: int) -> tuple[str, str]:
    fruit, pest = chance.choice(list(_FRUIT)), chance.choice(list(_PESTS))
    field, day, crates = chance.choice(_FIELDS), chance.choice(_DAYS), chance.randint(1, 99)
    month, storage = _FRUIT[fruit]
    if row in _LONG_ROWS or row % 12 == 0:
        entries = [_entry(chance) for _ in range(_LONG_ROWS.get(row, 5))]
        logbook = " ".join([*entries, f"{day}: picked {crates} crates of {fruit}."])
        return f"Logbook. {logbook} What came in last?", f"The last entry is for {fruit}. Keep them {storage}."
    place = f"Tree {row} in the {field} field"
    return chance.choice(
        [
            (f"{place} has {fruit}. When do we pick?", f"We pick the {fruit} of the {field} field in {month}."),
            (f"{place} gave {fruit} on {day}. Where do they go?", f"Keep {day}'s {fruit} {storage}."),
            (f"{place} has {pest} on its {fruit}. What now?", f"Use {_PESTS[pest]} against the {pest} on the {fruit}."),
        ]
    )


def _entry(chance: random.Random) -> str:
    return f"{chance.choice(_DAYS)}: picked {chance.randint(1, 99)} crates of {chance.choice(list(_FRUIT))}."
