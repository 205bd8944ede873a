"""A script's settings, and where its run starts from."""

import os
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

from moro_core.checkpoints.folder import Identity
from moro_core.config.resolve import validate
from moro_core.config.settings import Settings
from moro_core.config.sources import Given, from_mapping
from moro_core.config.thresholds import saved_thresholds
from moro_core.errors import BadInput
from moro_core.integrations.options import Options
from moro_core.integrations.script import Script
from moro_core.run.directory import RunDirectory
from moro_core.run.notifier import open_services
from moro_core.run.state import RunState
from moro_core.run.supervision import Supervision
from moro_core.training.drills import Drill
from moro_core.training.job import Job
from moro_core.training.resume import plan_start

runs_ended = Counter[Path]()  # by this process. The next in the same folder is another run, as in cross-validation.


def settings_of(*given: Given) -> Settings:
    """No audits: a script's loss may count its calls, or draw from a generator that moro does not know."""
    usual = {"model.name": "model", "dataset.source": "the script", "health.audit_share": 0}
    return validate({item.key: item for item in (*from_mapping(usual, "moro"), *given)})


def job_of(script: Script, options: Options, supervision: Supervision | None) -> Job:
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
    """`resumes` is None for: if the run is unfinished, and the same."""
    must_resume, anew = resumes or past.is_of(job.launch), replace(job, resume="never")
    if not must_resume and (resumes is False or past.completed):
        return anew
    try:
        saved = plan_start(job, identity, past).saved
    except BadInput as refusal:
        why = "; ".join(line.strip() for line in str(refusal).splitlines()[1:-1]) or str(refusal)
        if must_resume:
            raise BadInput(f"Cannot resume {job.run.path}, because {why}. Undo the change, or start anew.") from None
        return replace(anew, notes=(f"The run starts anew, because {why}",))
    if must_resume:
        return job
    if (
        saved
        and 0 < saved[1].step <= (job.settings.training.max_steps or 0)
        and saved[1].identity.reading == identity.reading
    ):
        return replace(job, notes=("This folder holds an unfinished run of the same model, which is resumed",))
    return anew
