"""What a trainer has been asked to do."""

from dataclasses import dataclass
from pathlib import Path

from moro_core.config.settings import Settings
from moro_core.run.directory import RunDirectory
from moro_core.training.drills import Drill


@dataclass(frozen=True)
class Job:
    settings: Settings
    run: RunDirectory
    resume: str = "auto"  # or "never", or a path
    drills: tuple[Drill, ...] = ()
    flagged: tuple[str, ...] = ()  # the settings that were given on the command line

    @property
    def checkpoint_folder(self) -> Path:
        return Path(self.settings.training.checkpoint_dir or self.run.checkpoints)
