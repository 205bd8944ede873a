"""What `moro launch -- COMMAND` tells a script through its environment, and how the script says where its run is."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from moro_core.run.directory import RunDirectory

_VARIABLE = "MORO_LAUNCH"


class Supervision(msgspec.Struct):
    links: str  # a folder of the supervisor's
    launch: str = ""
    settings: dict[str, Any] = {}  # from its flags
    drills: list[str] = []
    run_dir: str = ""  # in place of the script's
    held: str = ""  # the run whose lock the supervisor holds

    @classmethod
    def of_this_process(cls) -> "Supervision | None":
        return msgspec.json.decode(text, type=cls) if (text := os.environ.get(_VARIABLE)) else None

    def environment(self) -> dict[str, str]:
        return {**os.environ, _VARIABLE: msgspec.json.encode(self).decode()}

    @property
    def run(self) -> RunDirectory | None:
        """The last that the script has opened."""
        link = Path(self.links, "run")
        return RunDirectory(link.readlink()) if link.is_symlink() else None

    @property
    def heartbeat(self) -> Path:
        """The link to the script's heartbeat.

        It exists only while the script trains: before and after, no silence is a hang.
        """
        return Path(self.links, "heartbeat")

    def announce(self, run: RunDirectory) -> None:
        for link, target in ((Path(self.links, "run"), run.path), (self.heartbeat, run.heartbeat)):
            with suppress(OSError):
                link.unlink(missing_ok=True)
                link.symlink_to(target)

    def withdraw(self) -> None:
        self.heartbeat.unlink(missing_ok=True)
