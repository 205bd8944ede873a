"""A worker that torchrun has started. Its agent stands in for moro's supervisor."""

import os
from dataclasses import replace

from moro_core.cluster.member import run_member
from moro_core.config.layout import LOOPBACK, Layout
from moro_core.errors import BadInput
from moro_core.run.journal import Listener
from moro_core.run.members import Members
from moro_core.run.reader import recorded_state
from moro_core.training.inbox import StopFlag
from moro_core.training.job import Job
from moro_core.training.session import check_job


def torchruns_layout() -> Layout | None:
    """None unless this is one of several workers of torchrun's."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or (size := _number("WORLD_SIZE")) == 1:
        return None
    per_node = _number("LOCAL_WORLD_SIZE")
    nodes, uneven = divmod(size, per_node)
    if uneven:
        raise BadInput("Give torchrun the same --nproc-per-node on every machine.")
    host = LOOPBACK if nodes == 1 else os.environ["MASTER_ADDR"]
    return Layout(per_node, nodes, nodes, host=host, port=_number("MASTER_PORT"), rank=_number("RANK"))


def run_under_torchrun(job: Job, layout: Layout, listener: Listener | None, stop: StopFlag) -> int:
    job = replace(job, layout=layout, name=Members.new_name(), slot=_number("LOCAL_RANK"))
    if job.resume != "auto" and layout.most_nodes > 1:
        raise BadInput(
            f"torchrun would pass --resume-from-checkpoint {job.resume} again whenever a machine comes or goes. "
            "Leave it out and choose another --run-dir, or use `moro launch`."
        )
    if _number("TORCHELASTIC_RESTART_COUNT"):  # its agent takes every exit code but 0 for a failure
        past = recorded_state(job.run)
        if (end := past.finished) and (past.stopping or (end.status == "gave_up" and not end.restartable)):
            return end.exit_code
        job = replace(job, resume="auto")
    check_job(job)
    with Members(job.run).node(layout.flags) as launch:
        return run_member(replace(job, launch=launch.id), layout, listener, stop)


def _number(name: str) -> int:
    return int(os.environ.get(name, 0))
