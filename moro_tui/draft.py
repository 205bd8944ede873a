"""A run that is yet to be started, and the `moro launch` command that starts it."""

import os
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from typing import Any

from moro_core.cli.train_options import TrainOptions
from moro_core.config.settings import Settings
from moro_core.config.template import as_yaml
from moro_core.errors import BadInput
from moro_core.run.directory import RunDirectory
from moro_core.run.state import RunState
from moro_tui.process import as_typed

_PLAIN_IN_A_LIST = re.compile(r"(?!null$)[\w/][\w./-]*(:\d+)*", re.IGNORECASE)


@dataclass(frozen=True)
class Draft:
    options: TrainOptions  # the model and the data, or another run's config
    values: Mapping[str, str] = field(default_factory=dict)  # by setting, as they are typed after --set
    folder: Path | None = None  # for the run's directory, if not training.output_dir
    layout: tuple[str, ...] = ()  # the flags for several workers
    notes: tuple[str, ...] = ()

    @classmethod
    def like(cls, run: RunDirectory, state: RunState, exclude: Collection[str] = ()) -> "Draft":
        """Return a run with another's settings as they are now: with its live changes and its exclusions."""
        draft = cls(TrainOptions(config=run.config), folder=run.path.absolute().parent)
        given = draft.settings().flat()
        wanted = {key: value for key, value in state.settings.items() if key in given and value != given[key]}
        rows, notes = list(dict.fromkeys([*state.excluded_rows, *sorted(exclude)])), []
        if rows or given["dataset.exclude"]:
            wanted["dataset.exclude"] = rows
        if rows and state.ready and any(_has_changed(file, state.ready.time) for file in state.ready.fingerprints):
            notes.append("The data has changed since that run. Check that the excluded lines are still the right ones.")
        wanted["project.name"] = draft.free_name(run.name)
        layout, flags = state.layout, list[str]()
        if layout:
            flags = [
                "--nproc-per-node",
                str(layout["per_node"]),
                *(["--spares", str(layout["spares"])] if layout["spares"] else []),
            ]
        return replace(draft.with_values(wanted), layout=tuple(flags), notes=tuple(notes))

    def with_values(self, values: Mapping[str, Any]) -> "Draft":
        return replace(self, values={**self.values, **{key: typed(value) for key, value in values.items()}})

    def settings(self) -> Settings:
        """Return the settings that the command would train with, or raise `BadInput`."""
        return replace(self.options, assignments=self._assignments()).settings()[0]

    def free_name(self, like: str) -> str:
        """Return `like`, or if a run has that name, the same with the next number."""
        stem, home = re.sub(r"-\d{1,3}$", "", like), self._home(self.settings())
        names = (like if number == 1 else f"{stem}-{number}" for number in count(1))
        return next(name for name in names if not os.path.lexists(home / name))

    def run(self) -> RunDirectory:
        settings = self.settings()
        return RunDirectory(self._home(settings) / str(settings.project.name))

    def flags(self) -> list[str]:
        """Return the flags that say what to train, which `moro plan` takes too."""
        options = self.options
        named = {"--config": options.config and as_typed(options.config), "--model": options.model}
        pairs = [
            *named.items(),
            *(("--data", each) for each in options.data or ()),
            *(("--set", each) for each in self._assignments()),
        ]
        return [word for flag, value in pairs if value for word in (flag, value)]

    def launch(self, after: RunDirectory | None) -> list[str]:
        """Return the arguments that start it. They never resume or replace another run."""
        settings, run, flags = self.settings(), self.run(), self.flags()
        if os.path.lexists(run.path):
            raise BadInput(f"{as_typed(run.path)} exists. Choose another name.")
        if run.path.parent != Path(settings.training.output_dir):
            flags += ["--run-dir", as_typed(run.path)]
        if (folder := settings.training.checkpoint_dir) and "training.checkpoint_dir" not in self.values:
            flags += ["--checkpoint-dir", f"{folder}-{run.name}"]  # two runs cannot share one
        return ["launch", *flags, *self.layout, *(["--after", as_typed(after.path)] if after else []), "--background"]

    def _assignments(self) -> list[str]:
        return [f"{key}={text}" for key, text in self.values.items()]

    def _home(self, settings: Settings) -> Path:
        return self.folder or Path(settings.training.output_dir)


def assignments_in(text: str) -> dict[str, str]:
    """Read settings that are typed as in a shell: section.key=value, with spaces between them."""
    if stray := next((each for each in words_in(text) if "=" not in each), None):
        raise BadInput(f"Write {stray} as section.key=value, with a space between two settings.")
    return dict(each.split("=", 1) for each in words_in(text))


def words_in(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise BadInput("A quote is not closed.") from None


def typed(value: Any) -> str:
    """Return a setting's value as it is written after --set."""
    if isinstance(value, float):
        return f"{value:.10g}"
    if isinstance(value, list) and all(isinstance(each, str) and _PLAIN_IN_A_LIST.fullmatch(each) for each in value):
        return f"[{', '.join(value)}]"
    is_plain = isinstance(value, str) and value.isprintable() and value not in {"", "null"} and value[0] not in "[{\"' "
    return value if is_plain else as_yaml(value)


def _has_changed(file: str, since: float) -> bool:
    return not os.access(file, os.R_OK) or Path(file).stat().st_mtime > since
