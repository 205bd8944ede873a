"""Where a run starts from. Deciding writes nothing, so a refusal leaves the run as it was."""

import fcntl
import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from pathlib import Path

from moro_core.checkpoints.folder import Checkpoint, Damaged, Saved
from moro_core.checkpoints.identity import WAYS_OUT, Identity, refuse_changes
from moro_core.config.resolve import to_toml
from moro_core.data.rows import Skip
from moro_core.data.survey import FirstRelease
from moro_core.errors import AlreadyFinished, BadInput
from moro_core.files import remove_folder, set_aside, try_lock, write_atomically
from moro_core.launch.job import Job
from moro_core.run import events
from moro_core.run.directory import START, RunDirectory
from moro_core.run.ledger import Origin
from moro_core.run.reader import RunReader
from moro_core.run.state import RunState
from moro_core.run.verdict import final_verdict, is_out_of_patience

_OWNER = "owner"  # in a checkpoint folder outside the run: the run's path
_LEARNING_RATE = "training.learning_rate"


@dataclass(frozen=True)
class Start:
    """The checkpoint that a run starts from, if any, and what has to be cleared away for that."""

    saved: Saved | None = None
    damaged: dict[Checkpoint, str] = field(default_factory=dict)
    superseded: list[Checkpoint] = field(default_factory=list)  # intact, but not of the history that goes on
    new_record: bool = False
    config: bytes = b""  # the settings as they were given, before any live change

    @property
    def may_be_refused(self) -> bool:
        """Whether `commit` has to wait for the loaded model, which alone can tell whether it is the run's own."""
        return self.saved is not None and not self.new_record

    def begin(self, job: Job) -> list[Path]:
        """Clear the way as far as is safe now, and return where earlier work was moved to. Nothing is deleted."""
        archive = job.run.start_over(with_results=not job.script) if self.new_record else None
        for checkpoint in self.damaged:
            checkpoint.put_away()
        return [*filter(None, [archive]), *([] if self.may_be_refused else self.commit(job))]

    def commit(self, job: Job) -> list[Path]:
        """Set aside what this start supersedes, record the settings, and return where earlier work was moved to."""
        archives = [set_aside((each.path for each in self.superseded), job.checkpoint_folder)]
        if job.resume != "auto" or self.saved is None:
            job.run.healing_state.unlink(missing_ok=True)
            archives.append(set_aside([] if job.script else [job.run.final, job.run.best], job.run.path))
        if self.new_record or self.saved is None:
            remove_folder(job.checkpoint_folder / START)
        with suppress(OSError):  # a full disk must not keep a run from resuming
            write_atomically(job.run.config, self.config)
            if job.settings.training.checkpoint_dir:
                (job.checkpoint_folder / _OWNER).write_bytes(bytes(job.run.path))
        return [archive for archive in archives if archive]


@contextmanager
def claimed_checkpoint_folder(job: Job) -> Iterator[None]:
    """Lock a checkpoint folder outside the run, since two runs in one would prune each other's checkpoints."""
    folder = job.checkpoint_folder
    if not job.settings.training.checkpoint_dir:
        yield
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        owner = (folder / _OWNER).open("a")
    except OSError as error:
        raise BadInput(f"Cannot write to {folder}: {error.strerror}. Choose another --checkpoint-dir.") from None
    with owner:
        if not try_lock(owner.fileno(), fcntl.LOCK_EX):
            raise BadInput(f"Another run is saving to {folder}. Choose another --checkpoint-dir.")
        yield


def plan_start(job: Job, identity: Identity, past: RunState) -> Start:
    """Return where a job starts from, or raise why it cannot start."""
    own, config = Checkpoint.all_in(job.checkpoint_folder), to_toml(job.settings, job.applies)
    if job.resume == "never":
        return Start(superseded=own, new_record=True, config=config)
    start = newest_trusted(own, past) if job.resume == "auto" else _from_path(job, own)
    if start.saved:
        refuse_changes(start.saved.state.identity, identity, start.saved.checkpoint.path)
    if job.resume == "auto" and not job.script:
        _check_past(job, start, past)
    return replace(start, config=config)


def earlier_identity(job: Job) -> Identity | None:
    """Return the identity in the checkpoints that a job would go on from, before any of them is verified."""
    if job.resume == "never":
        return None
    checkpoints = Checkpoint.all_in(job.checkpoint_folder) if job.resume == "auto" else _named_by(job.resume)
    return next(filter(None, map(Checkpoint.identity, reversed(checkpoints))), None)


def as_the_first_release_read_it(run: RunDirectory) -> FirstRelease:
    """Return the rows that a run's record says were skipped before its first step."""
    checksums, skips = dict[str, str](), defaultdict[str, list[Skip]](list)
    for event in takewhile(lambda each: not isinstance(each, events.Step), RunReader(run).new_events()):
        if isinstance(event, events.Ready):
            checksums |= event.fingerprints
        elif isinstance(event, events.SampleTouched) and event.action == "skip" and not event.tokens:  # no duplicate
            skips[event.file].append(Skip(Origin(event.file, event.line, event.row), event.reason))
    return FirstRelease({checksum: skips[file] for file, checksum in checksums.items()})


def newest_trusted(checkpoints: list[Checkpoint], past: RunState) -> Start:
    """Return the start from the newest checkpoint that is intact, and was not saved by a failing GPU."""
    suspect = _saved_by_a_failing_gpu(checkpoints, past)
    return replace(_newest_intact([each for each in checkpoints if each not in suspect]), superseded=suspect)


def _saved_by_a_failing_gpu(checkpoints: list[Checkpoint], past: RunState) -> list[Checkpoint]:
    """Return the checkpoints after the last certified one if the GPU has failed: its fault may be that old."""
    gpu, certified = past.budget.gpu if past.budget else None, [each.step for each in checkpoints if each.certified]
    faults = (each for each in past.findings if each.gpu == gpu and each.severity == "hardware" and each.kind != "heat")
    has_failed = gpu in past.retired_gpus and any(faults)
    if (ready := past.ready) and ready.shards > 1:  # every GPU has had a part in each weight
        has_failed |= any(each.cause == "evicted" and each.time > ready.time for each in past.lost)
    if has_failed and certified:
        return [each for each in checkpoints if each.step > certified[-1]]
    return []


def _newest_intact(checkpoints: list[Checkpoint]) -> Start:
    damaged: dict[Checkpoint, str] = {}
    for checkpoint in reversed(checkpoints):
        try:
            return Start(Saved(checkpoint, checkpoint.verified()), damaged)
        except Damaged as damage:
            damaged[checkpoint] = str(damage)
    return Start(None, damaged)


def _named_by(resume: str) -> list[Checkpoint]:
    path = Path(resume).expanduser().resolve()
    choices = [Checkpoint(path)] if Checkpoint(path).has_manifest else Checkpoint.all_in(path)
    return choices or Checkpoint.all_in(path / "checkpoints")


def _from_path(job: Job, own: list[Checkpoint]) -> Start:
    found = _newest_intact(_named_by(job.resume))
    if found.saved is None:
        problem = next((f"it is damaged: {why}" for why in found.damaged.values()), "there is no checkpoint there")
        raise BadInput(
            f"--resume-from-checkpoint {job.resume}: {problem}. "
            "Give auto, never, or a folder such as runs/NAME/checkpoints/step-000100."
        )
    checkpoint, state = found.saved
    folder = job.checkpoint_folder.resolve()
    if checkpoint.path.parent == folder:
        return Start(found.saved, superseded=[each for each in own if each.step > state.step])
    is_inside = any(checkpoint.path.is_relative_to(home) for home in (folder, job.run.checkpoints.resolve()))
    return Start(found.saved, superseded=own, new_record=not is_inside)


def _check_past(job: Job, start: Start, past: RunState) -> None:
    if past.ready and past.completed and job.run.final.is_dir():
        same_model = past.settings.get("model.name") == job.settings.model.name
        is_at_its_end = job.settings.training.total_steps(past.ready.steps_per_epoch) <= past.step
        stops_early = is_out_of_patience(past, job.settings.training.early_stopping_patience or 0)
        if same_model and (is_at_its_end or stops_early):
            was, now = past.started and past.started.settings.get(_LEARNING_RATE), job.settings.training.learning_rate
            if now not in (was, past.settings.get(_LEARNING_RATE)):
                raise BadInput(f"This run has finished, with {_LEARNING_RATE} {was} and not {now}. {WAYS_OUT}")
            limit = "training.early_stopping_patience" if stops_early else "training.max_steps"
            raise AlreadyFinished(
                f"This run has already finished its {past.step:,} steps; the model is in {job.run.final}. To train "
                f"more, raise {limit}. To start again, pass --resume-from-checkpoint never."
                + (f" Its verdict is {verdict}" if (verdict := final_verdict(past)) else "")
            )
    owner = job.checkpoint_folder / _OWNER
    if start.saved and not past.ready and owner.is_file() and owner.read_bytes() not in (b"", bytes(job.run.path)):
        raise BadInput(
            f"The checkpoints in {job.checkpoint_folder} belong to {os.fsdecode(owner.read_bytes())}. Choose another "
            f"--checkpoint-dir, or go on from them with --resume-from-checkpoint {job.checkpoint_folder}."
        )
    earlier = Path(past.settings.get("training.checkpoint_dir") or job.run.checkpoints)
    if start.saved is None and earlier.resolve() != job.checkpoint_folder.resolve() and Checkpoint.all_in(earlier):
        raise BadInput(
            f"This run's checkpoints are in {earlier}, not in {job.checkpoint_folder}. "
            f"Pass --checkpoint-dir {earlier}, or start again with --resume-from-checkpoint never."
        )
