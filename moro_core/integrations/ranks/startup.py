"""Opening and ending a script's run on each of several ranks."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import cast

import torch.distributed as dist

from moro_core.checkpoints.identity import Identity
from moro_core.device.choice import open_memory
from moro_core.engine.trainer import Trainer
from moro_core.errors import BadInput, ExitCode
from moro_core.integrations.opening import opened
from moro_core.integrations.options import Options, job_of, settings_of
from moro_core.integrations.randomness import Randomness
from moro_core.integrations.ranks.channel import Channel, End, RankLost
from moro_core.integrations.ranks.ddp_state import DdpState
from moro_core.integrations.ranks.follower import PendingEvents, RankFollower
from moro_core.integrations.ranks.fsdp_internals import Units
from moro_core.integrations.ranks.fsdp_vote import Vote
from moro_core.integrations.ranks.leader import RankLeader
from moro_core.integrations.ranks.shares import Shares
from moro_core.integrations.ranks.state import RankState
from moro_core.integrations.ranks.task import LeadersFirstBatches, RankTask, ShardedTask
from moro_core.integrations.run import Decide, ScriptRun
from moro_core.integrations.script import Script
from moro_core.integrations.startup import ScriptParts, checking_an_early_end, hold_off_signals, task_of
from moro_core.launch.session import Session
from moro_core.launch.startup import Device, Worker, poller, watching
from moro_core.run import events
from moro_core.run.faults import GaveUp, Halt
from moro_core.run.heartbeat import WorkerStatus
from moro_core.run.supervision import Supervision
from moro_core.text import printable


@contextmanager
def rank_run(script: Script, options: Options, resumes: bool | None) -> Iterator[ScriptRun]:
    """Open a script's run on one of its ranks. Every rank has to call this."""
    with closing(Channel(settings_of(*options.given).healing.max_wait_minutes)) as channel:
        if dist.get_rank():
            with _as_a_follower(script, options, channel) as run:
                yield run
        else:
            with _ending_the_followers(channel), _as_the_leader(script, options, resumes, channel) as run:
                yield run


@contextmanager
def _as_the_leader(script: Script, options: Options, resumes: bool | None, channel: Channel) -> Iterator[ScriptRun]:
    status = WorkerStatus(events.Worker(rank=0, host=socket.gethostname(), pid=os.getpid()))  # so its heals name it
    with opened(script, script.identity(), options, resumes, status) as (session, start, device), ExitStack() as held:
        hold_off_signals(session, device, held)
        parts, task, state = _parts_of(script, session, device, channel, held)
        worker, journal = Worker(session, device, parts.recipe(session.identity)), session.journal
        shares = Shares(channel=channel, task=task, state=state, retry=worker.retry)
        leading = partial(RankLeader, channel=channel, shares=shares, stop=session.inbox.stop, journal=journal)
        trainer = worker.lead(start, lambda checkpointer: leading(checkpointer=checkpointer))
        leader = cast("RankLeader", trainer.collective)
        leader.release()
        decide = partial(leader.decide, trainer)
        with (
            trainer.saving_on_error(),
            closing(parts.run(worker.retry, decide)) as run,
            checking_an_early_end(partial(_check_the_last_weights, shares, decide, trainer)),
        ):
            yield run


def _check_the_last_weights(shares: Shares, decide: Decide, trainer: Trainer | None = None) -> None:
    """Check the weights after a `break`. Only the leader has a `trainer`, but its passes may need the others."""
    if not (shares.state.needs_all_ranks or shares.task.communicates):
        if trainer:
            trainer.recovery.note_any_damage()
    elif shares.channel.all_leave_now():
        decide(lambda trainer: trainer.recovery.note_any_damage())
    elif trainer:
        trainer.journal.warn("The last weights are not checked, since the ranks have not left the loop together")


@contextmanager
def _ending_the_followers(channel: Channel) -> Iterator[None]:
    """Let the followers go only once the run is saved: a launcher kills all ranks as soon as one has ended."""
    try:
        yield
    except BaseException as error:
        if channel.followers_listen:
            code = error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else ExitCode.CRASH
            with suppress(RankLost):
                channel.tell(End(int(code), is_ctrl_c=isinstance(error, KeyboardInterrupt)))
        raise


@contextmanager
def _as_a_follower(script: Script, options: Options, channel: Channel) -> Iterator[ScriptRun]:
    """Set up a rank whose session never begins, so that it writes nothing."""
    try:
        job = replace(job_of(script, options, Supervision.of_this_process()), drills=())
        session = Session(job, Identity({}, [], script.model_name), None)
        pending = PendingEvents(session.journal, channel.rank)
        with watching(open_memory(script.device, job.settings.memory), session) as device, ExitStack() as held:
            device.guard.memory.lift()
            hold_off_signals(session, device, held)
            parts, task, state = _parts_of(script, session, device, channel, held)
            retry = Worker(session, device, parts.recipe(session.identity)).retry
            shares = Shares(channel=channel, task=task, state=state, retry=retry, take_events=pending.take)
            poll = poller(session, device.health)
            follower = RankFollower(shares, parts.first_batches, device.health, session.inbox.stop, poll)
            follower.obey()  # while the leader opens the run, and perhaps resumes it
            with checking_an_early_end(partial(_check_the_last_weights, shares, follower.decide)):
                yield held.enter_context(closing(parts.run(retry, follower.decide)))
    except (Halt, BadInput) as error:  # that the leader has not heard of
        print(f"[ERROR] Rank {channel.rank}: {printable(str(error))}", file=sys.stderr)
        codes = {BadInput: ExitCode.BAD_INPUT, GaveUp: ExitCode.GAVE_UP}
        code = next((code for kind, code in codes.items() if isinstance(error, kind)), ExitCode.CRASH)
        raise SystemExit(code.value) from None


def _parts_of(
    script: Script, session: Session, device: Device, channel: Channel, held: ExitStack
) -> tuple[ScriptParts, RankTask, RankState]:
    randomness = Randomness(script.device, script.generators)
    parts = {**script.parts, "random": randomness}
    task: RankTask
    state: RankState
    if script.ddp:
        task = task_of(script, RankTask, session, device)
        state = DdpState(script, parts, held, channel, task)
    else:
        from moro_core.integrations.ranks.fsdp_state import FsdpState  # some builds of torch lack DTensor

        vote = Vote(channel, Units([script.model, *script.other_models]))
        task = task_of(script, partial(ShardedTask, vote=vote), session, device)
        state = FsdpState(script, parts, held, channel, task)
    return ScriptParts(script, task, state, LeadersFirstBatches(task, script), randomness), task, state
