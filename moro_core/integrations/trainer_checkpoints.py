"""The Trainer's own checkpoints, which it would resume from whatever their state, and which a rollback undoes."""

import json
import math
import os
import re
import shutil
import sys
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from moro_core.checkpoints.folder import Checkpoint, Damaged
from moro_core.checkpoints.tensors import is_finite
from moro_core.files import atomic_folder
from moro_core.run.directory import RunDirectory
from moro_core.text import first_line, printable


def where_to_start(folder: Path, wanted: Any) -> tuple[bool | None, str | None]:
    """Return whether moro resumes its own run, and otherwise the checkpoint that the Trainer is to resume from."""
    if not wanted:
        return wanted, None
    if wanted is True:
        for own in reversed(Checkpoint.all_in(RunDirectory(folder).checkpoints)):
            with suppress(Damaged):
                if own.verified().step:
                    return True, None
        intact = _newest_intact(folder)
    elif (path := Path(wanted)).is_dir() and _step_of(path):
        if not (intact := _newest_intact(path.parent, _step_of(path))):
            raise ValueError(f"{path} is damaged, and no earlier checkpoint beside it is intact.")
    else:
        intact = path
    return False, str(intact) if intact else None


class TrainersSaves:
    """Keeps the Trainer's `checkpoint-N` folders true to the run's history when that goes back.

    Its notes are in a hidden folder, so that they outlast the process: an empty file for each save, and hard links to
    the best checkpoints that the Trainer may rotate away although a rollback would make them the best again.
    """

    def __init__(self, output_dir: Path, *, writes: bool) -> None:
        """Of several ranks, only one that `writes` the Trainer's checkpoints does anything here."""
        self._output_dir, self._notes, self._writes = output_dir, output_dir / ".moro-saves", writes

    def note_a_save(self, step: int, best: str | None, last_certified: int) -> None:
        if not self._writes:
            return
        with suppress(OSError):  # without its notes, a rollback only tidies up less
            self._notes.mkdir(exist_ok=True)
            (self._notes / f"saved-{step}").touch()
            if best and Path(best).is_dir() and not (spare := self._notes / Path(best).name).exists():
                with atomic_folder(spare) as draft:
                    shutil.copytree(best, draft, copy_function=os.link, dirs_exist_ok=True)
        spares = sorted(self._notes.glob("checkpoint-*"), key=_step_of)
        for spare in [each for each in spares if _step_of(each) <= last_certified][:-1]:
            shutil.rmtree(spare, ignore_errors=True)

    def go_back_to(self, step: int, state: dict[str, Any]) -> None:
        """Remove the saves after `step`, and bring back the best one that the Trainer's `state` of that step names."""
        if not self._writes:
            return
        for note in self._notes.glob("saved-*"):
            if (saved := int(note.name.removeprefix("saved-"))) > step:
                for home in (self._output_dir, self._notes):
                    shutil.rmtree(home / f"checkpoint-{saved}", ignore_errors=True)
                note.unlink()
        if (best := state.get("best_model_checkpoint")) and not Path(best).is_dir():
            try:
                (self._notes / Path(best).name).rename(best)
            except OSError:  # then the next evaluation has no record to beat
                state |= dict.fromkeys(state.keys() & {"best_model_checkpoint", "best_metric", "best_global_step"})

    def forget(self) -> None:
        if self._writes:
            shutil.rmtree(self._notes, ignore_errors=True)


def _newest_intact(folder: Path, up_to: float = math.inf) -> Path | None:
    """Return the newest intact checkpoint up to a step, and warn of each damaged one on the way."""
    for path in sorted(folder.glob("checkpoint-*"), key=_step_of, reverse=True):
        if 0 < _step_of(path) <= up_to:
            if not (damage := _damage(path)):
                return path
            print(printable(f"[WARN] {path} is damaged and was passed over: {damage}"), file=sys.stderr)
    return None


def _step_of(checkpoint: Path) -> int:
    """Return the step in a checkpoint's name, or 0 if it has none."""
    return int(number[1]) if (number := re.fullmatch(r"checkpoint-([0-9]+)", checkpoint.name)) else 0


def _damage(checkpoint: Path) -> str:
    file = checkpoint / "trainer_state.json"  # which is written last
    try:
        json.loads(file.read_bytes())
        if not [*checkpoint.rglob("*.safetensors"), *checkpoint.rglob("*model*.bin"), *checkpoint.rglob("*.distcp")]:
            return "it has no weights"
        for file in checkpoint.rglob("*.safetensors"):
            with safe_open(file, framework="pt") as tensors:
                if not all(is_finite(tensors.get_tensor(name)) for name in tensors.keys()):  # noqa: SIM118 (not a dict)
                    return f"{file.name} is not finite"
        for file in (*checkpoint.glob("*.pt"), *checkpoint.glob("*.pth")):
            with zipfile.ZipFile(file) as archive:
                if archive.testzip():
                    return f"{file.name} does not match its checksum"
    except (OSError, ValueError, SafetensorError, zipfile.BadZipFile) as error:
        return f"{file.name}: {getattr(error, 'strerror', None) or first_line(error)}"
    return ""
