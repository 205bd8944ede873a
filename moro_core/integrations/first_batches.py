"""A script's first batches as the reference rows, by which its weights are checked for damage."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import nn

from moro_core.healing.damage import REFERENCE_ROWS, USUAL_RISE_UNDER_REWARDS
from moro_core.integrations.randomness import OwnGenerators
from moro_core.integrations.script import Script
from moro_core.integrations.task import ScriptTask

_TRIES_FOR_REFERENCE_ROWS = 5


class FirstBatches:
    """The `ReferenceRows` of a script, which are the first batches that this process is given."""

    may_be_forgotten = True  # a script need not shuffle

    def __init__(self, task: ScriptTask, script: Script) -> None:
        self._task, self.are_text = task, task.is_a_language_model
        self._batches, self._tries_left = list[list[int]](), _TRIES_FOR_REFERENCE_ROWS
        self._generators = OwnGenerators([script.loss_function, *script.model.modules()])
        self._at_the_start = self._generators.now()
        self.usual_rise = USUAL_RISE_UNDER_REWARDS if script.trains_on_rewards else 0.0
        self._parts = [each for each in script.also if not isinstance(each, nn.Module)]  # a model's copy may not fit

    def collect(self, step: int) -> None:
        """Take the current step's batches, until there are enough."""
        if not self._tries_left or self._are_enough:
            return
        rows = self._task.pin(step)
        for source in dict.fromkeys(row.source for row in rows if row.target_tokens):
            if not self._are_enough:
                self._batches.append([row.index for row in rows if row.source is source])

    def stand_ins_for(self, samples: Sequence[int]) -> list[int]:
        return list(samples)

    def batches(self) -> list[list[int]]:
        """Return the batches. Until they are enough that is only the first, so that the set changes only once."""
        return list(self._batches) if self._are_enough else self._batches[:1]

    def replace(self) -> None:
        self._batches, self._tries_left = [], self._tries_left - 1
        self._task.unpin_all()

    @contextmanager
    def isolated(self) -> Iterator[None]:
        """Isolate a pass also from the script's own generators and stateful parts."""
        drawn, states = self._generators.now(), [copy.deepcopy(part.state_dict()) for part in self._parts]
        self._generators.return_to(self._at_the_start)
        try:
            with self._task.isolated():
                yield
        finally:
            self._generators.return_to(drawn)
            for part, state in zip(self._parts, states, strict=True):
                part.load_state_dict(state)

    @property
    def _are_enough(self) -> bool:
        return sum(map(len, self._batches)) >= REFERENCE_ROWS
