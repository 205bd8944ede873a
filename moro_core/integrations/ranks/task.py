"""One rank's batches as a `Task`, and the numbers by which the leader knows the samples of the others."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from moro_core.engine.task import Backward, SampleInfo
from moro_core.integrations.first_batches import FirstBatches
from moro_core.integrations.ranks.ddp import collectives_so_far
from moro_core.integrations.ranks.fsdp_vote import Vote
from moro_core.integrations.script import Loss, RunLoss, Script
from moro_core.integrations.task import SAMPLES_OF_A_STEP, ScriptTask
from moro_core.run import events
from moro_core.run.faults import GaveUp
from moro_core.run.ledger import Origin

_SAMPLES_OF_A_RANK = 2**52  # the leader adds a sample's rank times this to the number that it has on that rank
_COMMUNICATES = "the model or the loss calls a collective, so no rank can repeat a pass by itself"


def rank_of(sample: int) -> int:
    return max(0, sample) // _SAMPLES_OF_A_RANK


def samples_of(rank: int, samples: Sequence[int]) -> list[int]:
    """Return those of the leader's samples that a rank holds, by their numbers on that rank."""
    return [sample - rank * _SAMPLES_OF_A_RANK for sample in samples if rank_of(sample) == rank]


def known_to_the_leader(rank: int, sample: int) -> int:
    return sample + rank * _SAMPLES_OF_A_RANK


class RankTask(ScriptTask):
    """The `Task` of one of several ranks. It notices if the loss talks to the others, as SyncBatchNorm does."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.communicates: bool | None = None  # None: no step has shown it yet
        self._rank, self._step = dist.get_rank(), 0
        self._lengths_on_followers: list[list[int]] = []
        self._has_run_out = False

    @contextmanager
    def given(self, step: int, batches: Sequence[Any], loss: Loss, *, keeps_shapes: bool = False) -> Iterator[None]:
        self._step, self._has_run_out = step, False
        twice = loss.run_with_twice_the_count and partial(self._watched_run, loss.run_with_twice_the_count)
        watched = replace(loss, run=partial(self._watched_run, loss.run), run_with_twice_the_count=twice)
        self._journal.subscribe(self._note_an_oom)
        try:
            with super().given(step, batches, watched, keeps_shapes=keeps_shapes):
                yield
        finally:
            self._journal.unsubscribe(self._note_an_oom)

    @property
    def lengths(self) -> list[int]:
        """The lengths of this rank's samples in the current step."""
        return [len(row) for row in self._current]

    def note_the_followers_samples(self, lengths: list[list[int]]) -> None:
        self._lengths_on_followers = lengths

    def note_a_whole_step(self) -> None:
        """Conclude from a step that has run on all ranks whether the loss communicates."""
        if self.communicates and not self._rank:
            self._journal.warn_once(f"Levels 1 to 4 are skipped, and no single sample is blamed: {_COMMUNICATES}")
        self.communicates = bool(self.communicates)

    def refuse_an_attempt_out_of_step(self) -> None:
        """Give up after an OOM if the other ranks are waiting in a collective of the pass that has failed."""
        if self.communicates and self._has_run_out:
            raise GaveUp(f"Step {self._step} ran out of memory, and {_COMMUNICATES}. Lower the batch size.")

    def run_without_a_target(self, backward: Backward) -> None:
        """Run a step that has nothing to learn on this rank, if the others may wait for it inside the loss."""
        if self.communicates is not False:
            self.begin_attempt(self._step)
            for source, loss in {row.source: row.loss for row in self._current}.items():
                loss.run(source.micro_batch(source.samples), backward)

    def undo_an_open_step(self) -> None:
        if self._is_in_a_step:
            self.begin_attempt(self._step)

    def whole_batches_with(self, samples: Sequence[int]) -> list[list[int]]:
        """Return the samples of each batch that holds any of these, and has a target."""
        rows = {row.source: row for row in map(self._row, samples) if row.target_tokens}
        return [
            [each.index for each in self._whole_step_of(row) if each.source is batch] for batch, row in rows.items()
        ]

    def samples_at(self, step: int) -> list[int]:
        """Return this rank's samples. On the leader, those of the current step include all the other ranks'."""
        of_others = (
            known_to_the_leader(rank, step * SAMPLES_OF_A_STEP + position)
            for rank, lengths in enumerate(self._lengths_on_followers, 1)
            for position in range(len(lengths))
        )
        return [*super().samples_at(step), *(of_others if step == self._step else ())]

    def describe(self, sample: int) -> SampleInfo:
        if rank := rank_of(sample):
            step, position = divmod(sample % _SAMPLES_OF_A_RANK, SAMPLES_OF_A_STEP)
            origin = Origin(f"step {step} of rank {rank}", position + 1, position + 1)
            return SampleInfo(origin, self._lengths_on_followers[rank - 1][position])
        origin, tokens, _ = super().describe(sample)
        return SampleInfo(Origin(f"{origin.file} of rank {self._rank}", origin.line, origin.row), tokens)

    def with_quote(self, reason: str, sample: int) -> str:
        return reason if rank_of(sample) else super().with_quote(reason, sample)

    def _can_apply(self, level: int) -> bool:
        return not self.communicates and super()._can_apply(level)

    def _watched_run(self, run: RunLoss, batch: Any, backward: Backward) -> Tensor:
        self.refuse_an_attempt_out_of_step()
        before = self._collectives_of_the_script()
        try:
            return run(batch, backward)
        finally:
            if self._collectives_of_the_script() != before:
                self.communicates = True

    def _collectives_of_the_script(self) -> int:
        return collectives_so_far()

    def _note_an_oom(self, event: events.Event, _line: str | None) -> None:
        self._has_run_out |= isinstance(event, events.Oom) and not event.injected


class ShardedTask(RankTask):
    """The `Task` of a rank under FSDP2, each of whose passes goes by the vote."""

    def __init__(self, *arguments: Any, vote: Vote, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.vote = vote

    def _watched_run(self, run: RunLoss, batch: Any, backward: Backward) -> Tensor:
        with self.vote.a_pass(alone=not (self.vote.is_accumulating or self.communicates)):
            if not self.vote.is_accumulating:
                self._model.zero_grad()  # of the passes that this rank has served while it waited
            return super()._watched_run(run, batch, backward)

    def _collectives_of_the_script(self) -> int:
        return collectives_so_far() - self.vote.collectives


class LeadersFirstBatches(FirstBatches):
    """The reference rows of several ranks. They are the leader's, which measures them for all."""

    def __init__(self, task: RankTask, script: Script) -> None:
        super().__init__(task, script)
        self._rank_task = task

    def stand_ins_for(self, samples: Sequence[int]) -> list[int]:
        return samples_of(0, samples)

    def batches(self) -> list[list[int]]:
        """Return no batch until a step has shown whether one rank can run the loss alone."""
        return [] if self._rank_task.communicates is None else super().batches()
