"""The keyword arguments of `with_healing` and `healed_steps`, and the job that they make of a script."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypedDict

from moro_core.checkpoints.identity import CannotResume, Identity
from moro_core.config.resolve import validate, validate_alone
from moro_core.config.settings import Settings, known_keys
from moro_core.config.sources import Given, from_mapping
from moro_core.config.thresholds import saved_thresholds
from moro_core.engine.drills import Drill
from moro_core.errors import BadInput
from moro_core.integrations.script import Script
from moro_core.launch.job import Job
from moro_core.launch.resume import plan_start
from moro_core.run.directory import RunDirectory
from moro_core.run.notifier import open_services
from moro_core.run.state import RunState
from moro_core.run.supervision import Supervision
from moro_core.text import did_you_mean

runs_ended = Counter[Path]()  # by this process. The next in the same folder is another run, as in cross-validation.


class HealingOptions(TypedDict, total=False):
    """The settings that a script can give as keywords. Each has the name and the default of its setting."""

    vram_gb: float | Literal["auto"]
    safety_margin_mb: int
    spike_factor: float
    spike_floor: float
    lr_backoff: float
    clamp: Literal["window", "truncate"]
    clamp_percentile: float
    certify_after: int
    max_rollbacks: int
    exact_rungs: bool
    max_wait_minutes: float
    save_steps: int
    save_minutes: float
    keep_checkpoints: int
    heartbeat_timeout: float
    inject: Sequence[str]  # fire drills, such as "oom@20"


KEYS = {name: key for key in known_keys() if (name := key.partition(".")[2]) in HealingOptions.__annotations__}


class Options:
    """A script's keywords, checked."""

    def __init__(self, options: HealingOptions, function: str) -> None:
        """Raise `TypeError` or `ValueError`, as for any wrong argument."""
        values: dict[str, Any] = dict(options)
        drills = values.pop("inject", ())
        if unknown := next((name for name in values if name not in KEYS), None):
            hint = did_you_mean(unknown, KEYS) or f" It takes: {', '.join(HealingOptions.__annotations__)}."
            raise TypeError(f"{function}() has no argument {unknown}.{hint}")
        self.given: list[Given] = from_mapping({KEYS[name]: value for name, value in values.items()}, f"{function}()")
        try:
            self.drills = tuple(
                Drill.parse(each, "inject") for each in ([drills] if isinstance(drills, str) else drills)
            )
            validate_alone(self.given)
        except BadInput as problem:
            raise ValueError(str(problem)) from None


def settings_of(*given: Given) -> Settings:
    """Return a script's settings. Audits are off: its loss may count its calls, or draw from any generator."""
    usual = {"model.name": "model", "dataset.source": "the script", "health.audit_share": 0}
    return validate({item.key: item for item in (*from_mapping(usual, "moro"), *given)})


def job_of(script: Script, options: Options, supervision: Supervision | None) -> Job:
    """Return the job of a script. Flags of its supervisor overrule its keywords."""
    folder = Path((supervision and supervision.run_dir) or script.folder).expanduser().resolve()
    lora = next(iter(getattr(script.model, "peft_config", {}).values()), None)
    facts = {
        "project.name": folder.name or None,
        "model.name": script.model_name,
        "adapter.type": "lora" if hasattr(lora, "r") else "none",
        "adapter.r": getattr(lora, "r", None),
        "training.output_dir": str(folder),
        "training.device": str(script.device) if script.device.type == "cuda" else "auto",
        "training.batch_size": script.batch_size,
        "training.gradient_accumulation_steps": script.accumulation,
        "training.learning_rate": script.learning_rate,
        "training.max_steps": script.total_steps,
        "notify.urls": os.environ.get("MORO_NOTIFY_URLS", "").split(),
        **script.settings,
    }
    flags = from_mapping(supervision.settings if supervision else {}, "moro launch")
    settings = settings_of(*from_mapping(facts, "the script"), *options.given, *saved_thresholds(str(folder)), *flags)
    if settings.notify.urls:
        open_services(settings.notify.urls)
    job = Job(settings, RunDirectory(folder), drills=options.drills, script=(sys.argv[0] or "python",))
    if not supervision:
        return job
    launch = f"{supervision.launch}-{runs_ended[folder] + 1}"
    drills = (*job.drills, *map(Drill.parse, supervision.drills))
    return replace(job, drills=drills, flagged=tuple(supervision.settings), supervised=True, launch=launch)


def with_its_start(job: Job, identity: Identity, past: RunState, resumes: bool | None) -> Job:
    """Return the job set to resume or to start anew. With `resumes` None, an unfinished run of the same resumes."""
    must_resume, anew = resumes or past.is_of(job.launch), replace(job, resume="never")
    if not must_resume and (resumes is False or past.completed):
        return anew
    try:
        saved = plan_start(job, identity, past).saved
    except BadInput as refusal:
        why = "; ".join(refusal.changes) if isinstance(refusal, CannotResume) else str(refusal)
        if must_resume:
            raise BadInput(f"Cannot resume {job.run.path}, because {why}. Undo the change, or start anew.") from None
        return replace(anew, notes=(f"The run starts anew, because {why}",))
    if must_resume:
        return job
    is_unfinished = saved and 0 < saved.step <= (job.settings.training.max_steps or 0)
    if saved and is_unfinished and saved.state.identity.reading == identity.reading:
        return replace(job, notes=("This folder holds an unfinished run of the same model, which is resumed",))
    return anew
