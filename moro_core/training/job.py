"""What a trainer has been asked to do."""

import json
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
    notes: tuple[str, ...] = ()  # for the log
    supervised: bool = False  # a supervisor holds the run's lock, and restarts the trainer
    restarted: bool = False

    @property
    def checkpoint_folder(self) -> Path:
        return Path(self.settings.training.checkpoint_dir or self.run.checkpoints)

    def encode(self) -> bytes:
        """For another process, through a pipe: this holds the secrets of `notify.urls`."""
        settings = self.settings.model_dump() | {"notify": {"urls": self.settings.notify.urls}}
        drills = [f"{drill.kind}@{drill.step}" for drill in self.drills]
        return json.dumps(vars(self) | {"settings": settings, "run": str(self.run.path), "drills": drills}).encode()

    @classmethod
    def decode(cls, content: bytes) -> "Job":
        fields = json.loads(content)
        fields["settings"], fields["run"] = (
            Settings.model_validate(fields["settings"]),
            RunDirectory(Path(fields["run"])),
        )
        fields["drills"] = tuple(map(Drill.parse, fields["drills"]))
        fields["flagged"], fields["notes"] = tuple(fields["flagged"]), tuple(fields["notes"])
        return cls(**fields)
