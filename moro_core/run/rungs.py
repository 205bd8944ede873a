"""The rungs of level 3, and their names in events and in words."""

from typing import Literal

Mode = Literal["off", "on", "offload", "tiles", "chunks", "streaming"]
"""How a micro-batch runs: with activation checkpointing off or on, or on one of the exact rungs above that."""

EXACT_RUNGS: tuple[Mode, ...] = ("offload", "tiles", "chunks", "streaming")  # from the cheapest
MODES: tuple[Mode, ...] = ("off", "on", *EXACT_RUNGS)
IN_WORDS: dict[Mode, str] = {
    "on": "activation checkpointing",
    "offload": "saved activations off the device",
    "tiles": "feed-forward layers in tiles",
    "chunks": "layers in chunks of the sequence",
    "streaming": "frozen layers streamed in",
}


def rung_of(mode: Mode) -> str | None:
    """Return a mode as an event's `rung`."""
    return {"off": None, "on": "checkpointing"}.get(mode, mode)


def mode_of(rung: str | None) -> Mode:
    """Return the mode that an event's `rung` stands for."""
    return next((mode for mode in MODES if rung_of(mode) == rung), "on")


def recompute_of(mode: Mode) -> Literal["off", "on", "offload"]:
    """Return a mode as an event's `recompute`, which was released with only these values."""
    return mode if mode == "off" or mode == "on" else "offload"
