"""What a trainer has been asked to do."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from moro_core.config.changes import OF_SCRIPTS
from moro_core.config.layout import Layout, Place
from moro_core.config.settings import Settings
from moro_core.engine.drills import Drill
from moro_core.run.directory import RunDirectory
from moro_core.run.state import RunState


@dataclass(frozen=True)
class Job:
    """The settings of a run, its directory, and how this process has been started."""

    settings: Settings
    run: RunDirectory
    resume: str = "auto"  # or "never", or a path
    drills: tuple[Drill, ...] = ()
    flagged: tuple[str, ...] = ()  # the settings that were given on the command line
    notes: tuple[str, ...] = ()  # for the log
    supervised: bool = False  # a supervisor restarts the trainer
    restarted: bool = False
    after: str = ""  # the directory of a run that has to end first
    launch: str = ""  # the id that several workers share, or that of a script's supervisor

    # For one of several workers:
    layout: Layout | None = None
    name: str = ""
    slot: int = 0  # its number on its node
    store_folder: str = ""  # on one machine: where their rendezvous and their store are
    is_spare: bool = False  # it takes only a rank that has been left, or that the run cannot begin without

    # For a user's script:
    script: tuple[str, ...] = ()  # for a supervisor its command, and within it its file
    links: str = ""  # the folder in which it tells its supervisor of its run

    @property
    def place(self) -> Place | None:
        return Place(self.slot, self.layout.processes) if self.layout else None

    @property
    def checkpoint_folder(self) -> Path:
        return Path(self.settings.training.checkpoint_dir or self.run.checkpoints)

    def applies(self, key: str) -> bool:
        """Return whether a setting says anything about this run."""
        is_a_rank = key == "adapter.r" and self.settings.adapter.type == "lora"
        return not self.script or is_a_rank or key.startswith(OF_SCRIPTS)

    def stop_message(self, reason: str, state: RunState) -> str:
        """Return what to tell the user about a stop, and how to resume."""
        saved = f"from checkpoint {max(state.checkpoints)}" if state.checkpoints else "from the start"
        command = "The same command"
        if self.resume != "auto" and not self.script:
            command += ", without --resume-from-checkpoint,"
        return f"Stopped {reason} after step {state.step}. {command} resumes {saved}."

    def encode(self) -> bytes:
        """Return the job as bytes for a pipe, and never for a file: they hold the secrets of `notify.urls`."""
        settings = self.settings.model_dump() | {"notify": {"urls": self.settings.notify.urls}}
        plain = {"settings": settings, "run": str(self.run.path), "drills": list(map(str, self.drills))}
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
