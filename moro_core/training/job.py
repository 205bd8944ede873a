"""What a trainer has been asked to do."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from moro_core.config.changes import OF_SCRIPTS
from moro_core.config.layout import Layout, Place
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
    layout: Layout | None = None  # for several workers
    launch: str = ""  # the id of theirs, or of a script's supervisor
    name: str = ""  # of this one
    slot: int = 0  # its number on its node
    stands_by: bool = False  # it takes only a rank that has been left, or that the run cannot begin without
    script: tuple[str, ...] = ()  # the user's own: for a supervisor its command, and within it its file
    links: str = ""  # the folder in which a script tells its supervisor of its run

    @property
    def place(self) -> Place | None:
        return Place(self.slot, self.layout.processes) if self.layout else None

    @property
    def checkpoint_folder(self) -> Path:
        return Path(self.settings.training.checkpoint_dir or self.run.checkpoints)

    def applies(self, key: str) -> bool:
        """Whether a setting says anything about this run."""
        is_a_rank = key == "adapter.r" and self.settings.adapter.type == "lora"
        return not self.script or is_a_rank or key.startswith(OF_SCRIPTS)

    def encode(self) -> bytes:
        """For another process, through a pipe: this holds the secrets of `notify.urls`."""
        settings = self.settings.model_dump() | {"notify": {"urls": self.settings.notify.urls}}
        drills = [f"{drill.kind}@{drill.step}" for drill in self.drills]
        plain = {"settings": settings, "run": str(self.run.path), "drills": drills}
        return json.dumps(vars(self) | plain | {"layout": self.layout and asdict(self.layout)}).encode()

    @classmethod
    def decode(cls, content: bytes) -> "Job":
        fields = json.loads(content)
        fields["settings"] = Settings.model_validate(fields["settings"])
        fields["run"] = RunDirectory(Path(fields["run"]))
        fields["drills"] = tuple(map(Drill.parse, fields["drills"]))
        fields |= {name: tuple(fields[name]) for name in ("flagged", "notes", "script")}
        fields["layout"] = fields["layout"] and Layout(**fields["layout"])
        return cls(**fields)
