"""Where a run starts from. Deciding writes nothing, so a refusal leaves the run as it was."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from moro_core.checkpoints.folder import Checkpoint, Damaged, Identity, SavedState
from moro_core.config.changes import IMPLIED_BY_OLDER_CHECKPOINTS
from moro_core.config.resolve import to_toml
from moro_core.errors import AlreadyFinished, BadInput
from moro_core.files import set_aside, try_lock, write_atomically
from moro_core.run.state import RunState
from moro_core.run.verdict import final_verdict, is_out_of_patience
from moro_core.training.job import Job

_OWNER = "owner"  # in a checkpoint folder outside the run: the run's path
_RATE = "training.learning_rate"
_WAYS_OUT = "Undo the change, choose another --run-dir, or start again with --resume-from-checkpoint never."


@dataclass(frozen=True)
class Start:
    saved: tuple[Checkpoint, SavedState] | None = None
    damaged: dict[Checkpoint, str] = field(default_factory=dict)
    superseded: list[Checkpoint] = field(default_factory=list)  # intact, but not of the history that goes on
    new_record: bool = False
    config: bytes = b""  # the settings as they were given, before any live change

    @property
    def may_be_refused(self) -> bool:
        """Only the loaded model can tell whether it is the run's own, so `commit` is left to whoever loads it."""
        return self.saved is not None and not self.new_record

    def begin(self, job: Job) -> list[Path]:
        """Returns the folders that earlier work was moved to. Nothing is deleted."""
        shelf = job.run.start_over(with_results=not job.script) if self.new_record else None
        for checkpoint in self.damaged:
            checkpoint.put_away()
        return [*filter(None, [shelf]), *([] if self.may_be_refused else self.commit(job))]

    def commit(self, job: Job) -> list[Path]:
        shelves = [set_aside((each.path for each in self.superseded), job.checkpoint_folder)]
        if job.resume != "auto" or self.saved is None:
            job.run.healing_state.unlink(missing_ok=True)
            shelves.append(set_aside([] if job.script else [job.run.final, job.run.best], job.run.path))
        with suppress(OSError):  # a full disk must not keep a run from resuming
            write_atomically(job.run.config, self.config)
            if job.settings.training.checkpoint_dir:
                (job.checkpoint_folder / _OWNER).write_bytes(bytes(job.run.path))
        return [shelf for shelf in shelves if shelf]


@contextmanager
def claimed_checkpoint_folder(job: Job) -> Iterator[None]:
    """Two runs in one folder would prune each other's checkpoints."""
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
    own, config = Checkpoint.all_in(job.checkpoint_folder), to_toml(job.settings, job.applies)
    if job.resume == "never":
        return Start(superseded=own, new_record=True, config=config)
    start = newest_trusted(own, past) if job.resume == "auto" else _from_path(job, own)
    if start.saved:
        refuse_changes(start.saved[1].identity, identity, start.saved[0].path)
    if job.resume == "auto" and not job.script:
        _check_past(job, start, past)
    return replace(start, config=config)


def refuse_changes(saved: Identity, now: Identity, checkpoint: Path) -> None:
    changes = [
        f"{key} was {was}, and is now {now.settings.get(key)}"
        for key, was in (IMPLIED_BY_OLDER_CHECKPOINTS | saved.settings).items()
        if now.settings.get(key) != was
    ]
    if [checksum for _, checksum in saved.data] != [checksum for _, checksum in now.data]:
        differing = sorted({name for name, _ in set(saved.data) ^ set(now.data)})
        has_both = now.settings.get("dataset.validation_source") == "set"
        keys = "dataset.source or dataset.validation_source" if has_both else "dataset.source"
        changes.append(f"the data ({keys}) has changed: {', '.join(differing) or 'the order of its files'}")
    if now.model and now.model != saved.model:
        changes.append(f"the weights of model.name ({now.model_name}) are not those it began with ({saved.model_name})")
    if now.samples and saved.samples not in ("", now.samples):
        changes.append("the training data has changed")
    has_another_tokenizer = saved.tokenizer not in ("", now.tokenizer)
    is_the_users_doing = now.reader == saved.reader or now.reading != saved.reading or has_another_tokenizer
    if not changes and now.tokens and saved.tokens not in ("", now.tokens) and is_the_users_doing:
        changes.append(
            "the data gives other tokens: dataset.format, dataset.encoding, dataset.ignore_columns, "
            "or the model's tokenizer or chat template has changed"
        )
    if changes:
        raise BadInput("\n".join([f"Cannot resume from {checkpoint}:", *(f"  {each}" for each in changes), _WAYS_OUT]))


def newest_trusted(checkpoints: list[Checkpoint], past: RunState) -> Start:
    suspect = _saved_by_a_failing_gpu(checkpoints, past)
    return replace(_newest_intact([each for each in checkpoints if each not in suspect]), superseded=suspect)


def _saved_by_a_failing_gpu(checkpoints: list[Checkpoint], past: RunState) -> list[Checkpoint]:
    """A fault may be older than its news, so what has not been certified is not trusted."""
    gpu, certified = past.budget.gpu if past.budget else None, [each.step for each in checkpoints if each.certified]
    faults = (each for each in past.findings if each.gpu == gpu and each.severity == "hardware" and each.kind != "heat")
    if gpu in past.retired_gpus and any(faults) and certified:
        return [each for each in checkpoints if each.step > certified[-1]]
    return []


def _newest_intact(checkpoints: list[Checkpoint]) -> Start:
    damaged: dict[Checkpoint, str] = {}
    for checkpoint in reversed(checkpoints):
        try:
            return Start((checkpoint, checkpoint.verified()), damaged)
        except Damaged as damage:
            damaged[checkpoint] = str(damage)
    return Start(None, damaged)


def _from_path(job: Job, own: list[Checkpoint]) -> Start:
    path = Path(job.resume).expanduser().resolve()
    choices = [Checkpoint(path)] if Checkpoint(path).has_manifest else Checkpoint.all_in(path)
    found = _newest_intact(choices or Checkpoint.all_in(path / "checkpoints"))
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
            was, now = past.started and past.started.settings.get(_RATE), job.settings.training.learning_rate
            if now not in (was, past.settings.get(_RATE)):
                raise BadInput(f"This run has finished, with {_RATE} {was} and not {now}. {_WAYS_OUT}")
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
