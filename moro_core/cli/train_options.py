"""The flags that say what to train, shared by every command that trains."""

import functools
import inspect
import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from moro_core.cli.shell import first_halves
from moro_core.config import moroai
from moro_core.config.changes import FOR_SCRIPTS
from moro_core.config.convert import tool_of
from moro_core.config.resolve import UNNAMED_DATA, UNNAMED_MODEL, resolve
from moro_core.config.settings import DEVICES, Settings, known_keys
from moro_core.config.sources import SECTIONS, Given, from_assignment, from_file, from_mapping
from moro_core.config.thresholds import saved_thresholds, thresholds_file
from moro_core.engine.drills import KINDS, Drill
from moro_core.errors import BadInput
from moro_core.launch.job import Job
from moro_core.run.directory import RunDirectory

_DEFAULT_CONFIGS = ("moro.yaml", "moro.yml", "moro.toml")


class ModelSize(StrEnum):
    small = "small"
    medium = "medium"
    large = "large"


MODELS = {
    size: f"HuggingFaceTB/SmolLM2-{parameters}-Instruct"
    for size, parameters in zip(ModelSize, ("135M", "360M", "1.7B"), strict=True)
}


DataPaths = Annotated[list[str] | None, Argument(help="The same as --data.", metavar="PATH...", show_default=False)]


def _flag(
    help_text: str, *names: str, metavar: str | None = None, offers: Callable[..., Sequence[str]] | None = None
) -> Any:
    """Declare a flag. `offers` are for the shell's completion."""
    return Option(*names, help=help_text, metavar=metavar, show_default=False, autocompletion=offers)


def _keys(incomplete: str) -> list[str]:
    return first_halves((key for key in known_keys() if key not in SECTIONS), incomplete, "=", "VALUE")


def _drills(incomplete: str) -> list[str]:
    return first_halves(KINDS, incomplete, "@", "STEP")


@dataclass(frozen=True)
class TrainOptions:
    config: Annotated[Path | None, _flag("YAML or TOML settings. Default: ./moro.yaml.", metavar="FILE")] = None
    demo: Annotated[bool, _flag("Train a built-in tiny model through every level of healing.", "--demo")] = False
    model: Annotated[str | None, _flag("A model on the Hub, or a folder.", metavar="NAME")] = None
    model_size: Annotated[ModelSize | None, _flag("SmolLM2 Instruct: 135M, 360M or 1.7B.")] = None
    data: Annotated[list[str] | None, _flag("A file, a glob or hf:OWNER/NAME. May be repeated.", metavar="PATH")] = None
    data_dir: Annotated[str | None, _flag("A folder of data files.", metavar="PATH")] = None
    run_dir: Annotated[Path | None, _flag("Where the run is kept. Default: runs/NAME.", metavar="DIR")] = None
    assignments: Annotated[
        list[str] | None, _flag("Any setting. May be repeated.", "--set", metavar="KEY=VALUE", offers=_keys)
    ] = None
    auto_heal: Annotated[bool | None, _flag("Healing is on by default.", "--auto-heal/--no-auto-heal")] = None
    device: Annotated[str | None, _flag("auto, cpu, mps or cuda:N.", metavar="NAME", offers=lambda: DEVICES)] = None
    vram: Annotated[str | None, _flag("The memory to use at most, margin included.", metavar="GB")] = None
    vram_auto: Annotated[bool, _flag("Use all that other processes leave free.", "--vram-auto")] = False
    vram_safety_margin: Annotated[str | None, _flag("Memory kept free. Default: 1024.", metavar="MB")] = None
    checkpoint_dir: Annotated[str | None, _flag("Keep the checkpoints outside the run.", metavar="DIR")] = None
    resume_from_checkpoint: Annotated[str, _flag("auto (the default), never, or a path.", metavar="FROM")] = "auto"
    inject: Annotated[
        list[str] | None, _flag(f"A fire drill: {', '.join(KINDS)}.", metavar="KIND@STEP", offers=_drills)
    ] = None

    def prepare(self) -> Callable[[], Job]:
        """Check the flags and the config now. The rest may be slow, and is left to whoever runs the job."""
        drills, flags = tuple(map(Drill.parse, self.inject or ())), self.flags
        if self.demo:
            if self.config or any(item.key in {"model.name", "dataset.source"} for item in flags):
                raise BadInput("--demo brings its own model, data and settings. Leave out --demo to train yours.")
            from moro_core.demo import prepare_demo

            return prepare_demo(self._run_dir, flags, self.resume_from_checkpoint, drills)
        settings, notes = self.settings()
        run = RunDirectory(self._run_dir or Path(settings.training.output_dir, str(settings.project.name)))
        return lambda: Job(settings, run, self.resume_from_checkpoint, drills, tuple(item.key for item in flags), notes)

    def for_a_script(self, command: list[str]) -> Job:
        """Return the job for a user's script, which chooses its own run directory unless an absolute one is given."""
        flags = self.flags
        own = [item.key for item in flags if item.key in known_keys() and not item.key.startswith(FOR_SCRIPTS)]
        if self.config or self.demo or self.resume_from_checkpoint != "auto" or own:
            what = own[0] if own else "--config" if self.config else "--demo" if self.demo else "where it resumes"
            raise BadInput(f"A script decides on {what} itself. Leave that out, or leave out `{shlex.join(command)}`.")
        settings, drills = resolve([UNNAMED_MODEL, UNNAMED_DATA, *flags]), tuple(map(Drill.parse, self.inject or ()))
        run, flagged = RunDirectory(self._run_dir or Path()), tuple(item.key for item in flags)
        return Job(settings, run, drills=drills, flagged=flagged, script=tuple(command))

    def settings(self, *fallbacks: Given) -> tuple[Settings, tuple[str, ...]]:
        """Return the settings, and notes on them for the user. `fallbacks` stand in for what is not given."""
        flags, (written, unused) = self.flags, self._written
        fallbacks = tuple(item for item in fallbacks if not self.gives(item.key))
        if self._run_dir and not (self._file or fallbacks or self.gives("model.name") or self.gives("dataset.source")):
            raise BadInput(f"There is no run to resume in {self.run_dir}. For a new one, name a model and data.")
        settings, notes = resolve([*written, *flags, *fallbacks]), [unused]
        if self._file and not self.config and not self._own_config:
            notes.insert(0, f"Settings from ./{self._file}")
        if not self._own_config and (saved := saved_thresholds(settings.training.output_dir)):
            settings = resolve([*(written or flags), *saved, *flags, *fallbacks])
            values = ", ".join(f"{item.key} = {settings.flat().get(item.key)}" for item in saved)
            notes.append(f"With the thresholds saved in {thresholds_file(settings.training.output_dir)}: {values}")
        return settings, tuple(filter(None, notes))

    def with_data(self, paths: list[str] | None) -> "TrainOptions":
        return replace(self, data=[*(paths or ()), *(self.data or ())])

    def given_keys(self) -> set[str]:
        return {item.key for item in (*self._written[0], *self.flags) if item.value is not None}

    def gives(self, key: str) -> bool:
        return key in self.given_keys()

    @property
    def names_nothing(self) -> bool:
        return self == TrainOptions() and not any(Path(name).is_file() for name in _DEFAULT_CONFIGS)

    @property
    def _run_dir(self) -> Path | None:
        return self.run_dir and self.run_dir.expanduser().absolute()

    @functools.cached_property
    def _written(self) -> tuple[list[Given], str]:
        """Read once, since it may be a pipe."""
        given = from_file(self._file) if self._file else []
        if tool := tool_of([item.key for item in given]):
            command = shlex.join(["moro", "init", "--from", str(self._file)])
            raise BadInput(f"{self._file} is a config for {tool}. `{command}` turns it into a moro.yaml.")
        return moroai.adopt(given)

    @functools.cached_property
    def _file(self) -> Path | None:
        named = self.config.expanduser() if self.config else self._own_config
        return named or next(filter(Path.is_file, map(Path, _DEFAULT_CONFIGS)), None)

    @functools.cached_property
    def _own_config(self) -> Path | None:
        """Return the stored config of a run that is resumed by its directory alone."""
        if self.config or not self._run_dir or {"model.name", "dataset.source"} & {item.key for item in self.flags}:
            return None
        return path if (path := RunDirectory(self._run_dir).config).is_file() else None

    @functools.cached_property
    def flags(self) -> list[Given]:
        """The settings that the flags give."""
        for one, other in (("model", "model_size"), ("data", "data_dir"), ("vram", "vram_auto")):
            if getattr(self, one) and getattr(self, other):
                raise BadInput(f"--{one} and --{other.replace('_', '-')} cannot both hold. Keep one of them.")
        values = (
            ("--model", "model.name", self.model),
            ("--model-size", "model.name", self.model_size and MODELS[self.model_size]),
            ("--data", "dataset.source", self.data or None),
            ("--data-dir", "dataset.source", self.data_dir),
            ("--auto-heal", "healing.enabled", self.auto_heal),
            ("--device", "training.device", self.device),
            ("--vram", "memory.vram_gb", "auto" if self.vram_auto else self.vram),
            ("--vram-safety-margin", "memory.safety_margin_mb", self.vram_safety_margin),
            ("--checkpoint-dir", "training.checkpoint_dir", self.checkpoint_dir),
        )
        given = [item for flag, key, value in values if value is not None for item in from_mapping({key: value}, flag)]
        if urls := os.environ.get("MORO_NOTIFY_URLS", "").split():
            given += from_mapping({"notify.urls": urls}, "MORO_NOTIFY_URLS")
        return given + [item for text in self.assignments or () for item in from_assignment(text)]


def with_train_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each field of `TrainOptions` in place of the command's first parameter."""
    fields = inspect.signature(TrainOptions).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        command(TrainOptions(**{name: values.pop(name) for name in fields}), **values)

    parameters = [*own, *fields.values()]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper
