"""What has happened in a run since this user last looked at it."""

import hashlib
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import msgspec
import platformdirs

from moro_core.files import write_atomically
from moro_core.run.directory import RunDirectory
from moro_core.run.state import RunState
from moro_core.run.story import Incident
from moro_core.text import counted, when
from moro_tui.headline import loss

_FAULTS = {"oom": "OOM", "nan": "NaN", "spike": "spike", "heat": "cooling pause", "corruption": "wrong result"}
_RESTARTS = {"crash", "hang", "memory", "device", "died"}


class LastLook(msgspec.Struct):
    time: float
    step: int


def last_look(run: RunDirectory, state: RunState) -> LastLook | None:
    """Return when this user last had the run on screen, unless it has been started over since."""
    with suppress(OSError, msgspec.DecodeError):
        look = msgspec.json.decode(_file(run).read_bytes(), type=LastLook)
        return look if state.began <= look.time <= time.time() else None
    return None


def note_a_look(run: RunDirectory, state: RunState) -> None:
    """Remember it among the user's own files, since several people may watch a run, and not all may write to it."""
    with suppress(OSError):
        (file := _file(run)).parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, msgspec.json.encode(LastLook(time.time(), state.step)))


def digest(state: RunState, look: LastLook | None) -> str:
    """Sum up the time since a look. Without one it is the whole run's trouble, or nothing if it has had none."""
    since = look.time if look else 0
    faults = [each for each in state.story.incidents if each.time > since and not each.was_asked_for]
    touched = {
        (each.place, each.action) for each in state.data_loss.entries if each.time > since and not each.is_excluded
    }
    rows = Counter("skipped" if action == "skip" else "clamped" for _, action in touched)
    rows += Counter("excluded" for each in state.exclusions.values() if each.time > since)
    none = "no more data lost" if state.data_loss.entries or state.exclusions else "no data lost"
    data = ", ".join(f"{counted(count, 'row')} {fate}" for fate, count in sorted(rows.items())) or none
    trouble = f"{_healed(faults, state)}, {data}."
    if look is None:
        return f"{'In all' if state.ended else 'So far'}: {trouble}" if faults or rows else ""
    progress = _progress(state, look)
    if not (progress or faults or rows):
        return ""
    return f"Since {when(look.time)}: {'; '.join(filter(None, [progress, trouble]))}"


def _progress(state: RunState, look: LastLook) -> str:
    parts = [counted(state.step - look.step, "step")] if state.step > look.step else []
    seen = next((each for each in reversed(state.validations) if each.time <= look.time), None)
    if seen and seen is not state.validations[-1]:
        parts.append(f"validation {loss(seen.loss)} → {loss(state.validations[-1].loss)}")
    if state.finished and state.finished.time > look.time:
        parts.append(f"ended {when(state.finished.time)}")
    return ", ".join(parts)


def _healed(faults: list[Incident], state: RunState) -> str:
    if not faults:
        return "no fault"
    *others, last = (counted(count, name) for name, count in Counter(map(_name, faults)).most_common())
    names = f"{', '.join(others)} and {last}" if others else last
    all_are_over = not state.story.open and state.state not in {"gave_up", "crashed", "dead"} and not state.damage
    return f"{names} healed" if all_are_over else names


def _name(fault: Incident) -> str:
    if fault.injected:
        return "drill"
    return "restart" if fault.kind in _RESTARTS else _FAULTS.get(fault.kind, "fault")


def _file(run: RunDirectory) -> Path:
    name = hashlib.sha256(bytes(run.path.resolve())).hexdigest()[:32]
    return platformdirs.user_state_path("moro") / "last-looks" / f"{name}.json"
