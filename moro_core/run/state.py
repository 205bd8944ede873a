"""The fold: events in, the state of the run out. Every view of a run is drawn from this."""

import math
from bisect import insort
from collections import Counter, deque
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

from moro_core.run import events
from moro_core.run.curve import Curve
from moro_core.run.ledger import DataLoss, Origin
from moro_core.run.story import Story

Activity = Literal["queued", "starting", "training", "healing", "paused", "restarting", "hung", "dead"] | events.Status
ENDED = frozenset({"done", "stopped", "gave_up", "crashed", "dead"})
_WITHOUT_A_TRAINER = ENDED | {"queued", "restarting"}
LEVEL_NAMES = {1: "Flush", 2: "Split", 3: "Recompute", 4: "Clamp", 5: "Roll back"}
_PACE_WINDOW = 50
_BRANCHES_KEPT = 20
_STEP = attrgetter("step")


@dataclass
class RunState:
    state: Activity = "starting"
    step: int = 0
    lr_scale: float = 1.0
    clamp_length: int = 0
    peak_mb: float = 0.0
    settings: dict[str, Any] = field(default_factory=dict)  # in force now, by `section.key`
    steered: dict[str, Any] = field(default_factory=dict)  # those of them that were changed live

    started: events.Started | None = None
    queued: events.Queued | None = None  # until a trainer starts
    loading: events.Loading | None = None
    ready: events.Ready | None = None
    budget: events.Budget | None = None
    last_step: events.Step | None = None
    finished: events.Finished | None = None
    completed: bool = False  # ended well, and not trained since
    just_healed: bool = False  # the last step is the first after a fault
    damage: events.Divergence | None = None  # that has not been healed
    measured_lr: float | None = None  # the peak learning rate after the last measured cut that still holds

    curve: Curve = field(default_factory=Curve)
    abandoned: deque[Curve] = field(default_factory=lambda: deque(maxlen=_BRANCHES_KEPT))
    divergences: list[events.Divergence] = field(default_factory=list)
    validations: list[events.Validation] = field(default_factory=list)
    heals: list[events.Heal] = field(default_factory=list)
    remedies: Counter[int] = field(default_factory=Counter)  # how often each level was used
    checkpoints: dict[int, bool] = field(default_factory=dict)  # step: certified?
    data_loss: DataLoss = field(default_factory=DataLoss)
    exclusions: dict[int, events.SampleTouched] = field(default_factory=dict)  # by sample; no rollback undoes them
    drills_fired: set[tuple[str, int]] = field(default_factory=set)
    story: Story = field(default_factory=Story)

    health: events.Health | None = None
    findings: list[events.Finding] = field(default_factory=list)
    retired_gpus: dict[str, str] = field(default_factory=dict)  # UUID: why
    memory_kills: list[events.Restart | events.WorkerLost] = field(default_factory=list)  # since the user's last start
    last_drill: str | None = None  # fired since the last step
    paused_by_command: bool = False
    stopping: bool = False

    writer: tuple[str, int] = ("", 0)  # its host and process id
    workers: list[events.Worker] = field(default_factory=list)  # where there are several
    lost: list[events.WorkerLost] = field(default_factory=list)
    failures: list[float] = field(default_factory=list)  # when it went back to a checkpoint for a lost process
    rewinds: int = 0  # how often the weights have come from a checkpoint

    began: float = 0.0  # the time of the first start
    wall_seconds: float = 0.0
    clock_jump: float = 0.0
    _kept_seconds: float = 0.0
    _clock: float | None = None  # None while the run is cleanly ended: that time is nobody's loss
    _recent: deque[events.Step] = field(default_factory=lambda: deque(maxlen=_PACE_WINDOW))

    def apply(self, event: events.Event) -> None:  # noqa: C901 (one flat case for each event)
        if self._clock is not None and self.state != "queued":
            passed = max(0.0, event.steady_time - self._clock)
            self.wall_seconds += passed
            if self.paused_by_command:
                self.story.leave_out(passed)
        self._clock, self.clock_jump = event.steady_time, event.clock_jump
        had_trainer = self.started is not None and self.state not in _WITHOUT_A_TRAINER
        is_explained = type(event) is events.Started and self.is_of(event.launch)  # by a loss or a restart
        self.story.apply(event, self.step, had_trainer and not is_explained)
        match event:
            case events.Step():
                self._on_step(event)
            case events.Checkpoint():  # the commonest come first, since a long journal is folded on every attach
                self._on_checkpoint(event)
            case events.Validation():
                insort(self.validations, event, key=_STEP)
                self.state = "training"
            case events.Started():
                self._on_start(event)
            case events.Queued():
                self.state, self.queued, self.finished = "queued", event, None
                self.settings = self.settings or event.settings
            case events.Loading():
                self.loading = event
            case events.Ready():
                self._on_ready(event)
            case events.Budget():
                self.budget = event
            case events.Oom() | events.Corruption():
                self.state = "healing"
            case events.Divergence():
                self._on_divergence(event)
            case events.Retry():
                self.damage = None
            case events.Heal():
                self._on_heal(event)
            case events.Rollback():
                self._go_back_to(event.to_step, event.lr_scale)
                self.remedies[5] += event.cause != "command"
            case events.SampleTouched():
                self._on_sample(event)
            case events.Drill():
                self.drills_fired.add((event.kind, event.step))
                self.last_drill = event.kind
            case events.Restart():
                self.state, self.loading = "restarting", None
                if event.cause == "memory":
                    self.memory_kills.append(event)
            case events.Health():
                self.health = event
            case events.Workers():
                self.workers = event.workers
            case events.WorkerLost():
                self.lost.append(event)
                if event.cause == "memory":
                    self.memory_kills.append(event)
            case events.Regrouped():
                self.writer = event.host, event.pid
                self.lost = [each for each in self.lost if (each.host, each.pid) not in event.back]
            case events.Finding():
                self._on_finding(event)
            case events.Cooling():
                self.state = "paused" if event.began else "training"
            case events.Answer(status="applied"):
                self._on_command(event)
            case events.Finished():
                self.state, self.finished, self.loading, self._clock = event.status, event, None, None
                self.completed, self.workers = self.completed or event.status == "done", []

    def _on_start(self, event: events.Started) -> None:
        if self.state != "restarting" and not self.is_of(event.launch):
            self.memory_kills, self.workers, self.lost = [], [], []
        self.writer, self.queued, self.began = (event.host, event.pid), None, self.began or event.time
        self.state, self.started, self.finished, self.loading = "starting", event, None, None
        self.settings, self.steered = event.settings | event.steered, dict(event.steered)
        self.last_drill, self.paused_by_command, self.stopping = None, False, False

    def _on_ready(self, event: events.Ready) -> None:
        if self.ready and list(self.ready.fingerprints.values()) != list(event.fingerprints.values()):
            self.exclusions = {}  # it starts again on other data
        if self.ready and self.story.open and not self.story.open.was_asked_for:
            self.failures.append(event.time)
        self._go_back_to(event.step, event.lr_scale)
        self.state, self.ready, self.loading, self.clamp_length = "training", event, None, event.clamp_length
        self.checkpoints |= dict.fromkeys(event.certified, True)
        self.retired_gpus.pop((self.budget and self.budget.gpu) or "", None)

    def _on_sample(self, event: events.SampleTouched) -> None:
        self.data_loss.add(event)
        if event.excluded_sample is not None:
            self.exclusions.setdefault(event.excluded_sample, event)

    def _on_checkpoint(self, event: events.Checkpoint) -> None:
        if event.status in {"saved", "certified"}:
            self.checkpoints[event.step] = event.status == "certified"
        elif event.status != "failed":
            self.checkpoints.pop(event.step, None)

    def _on_divergence(self, event: events.Divergence) -> None:
        self.state, self.damage = "healing", None if event.injected else event
        self.divergences.append(event)

    def _on_finding(self, event: events.Finding) -> None:
        self.findings.append(event)
        if event.severity == "hardware" and event.gpu:
            self.retired_gpus.setdefault(event.gpu, event.message)

    def _on_step(self, event: events.Step) -> None:
        self.last_drill = None
        self.just_healed = self.state == "healing"
        self._take([event])

    def apply_routine(self, steps: list[events.Step]) -> None:
        """Apply routine steps far faster than `apply` would.

        The run must be training, with no incident open.
        """
        if self._clock is not None:
            self.wall_seconds += max(0.0, steps[-1].steady_time - self._clock)
        self._clock, self.clock_jump, self.just_healed = steps[-1].steady_time, steps[-1].clock_jump, False
        self.last_drill = None
        self.story.apply(steps[-1], self.step, had_trainer=True)
        self._take(steps)

    def _take(self, steps: list[events.Step]) -> None:
        self.state, self.step, self.last_step = "training", steps[-1].step, steps[-1]
        seconds, peak_mb = self.curve.extend(steps)
        self._kept_seconds, self.peak_mb = self._kept_seconds + seconds, max(self.peak_mb, peak_mb)
        self._recent.extend(steps[-_PACE_WINDOW:])

    def _on_heal(self, event: events.Heal) -> None:
        self.heals.append(event)
        if event.level != 5:  # counted by its rollback
            self.remedies[event.level] += 1
        if event.lr_scale is not None:
            self.lr_scale = event.lr_scale
        if event.learning_rate is not None:
            self.measured_lr = event.learning_rate or None

    def _on_command(self, event: events.Answer) -> None:
        self.settings |= event.changes
        self.steered |= event.changes
        self.clamp_length = event.clamp_length or self.clamp_length
        self.stopping |= event.action == "stop"
        if event.action in {"pause", "resume"}:
            self.paused_by_command = event.action == "pause"
            self.state = "paused" if self.paused_by_command else "training"
            self._recent.clear()

    def _go_back_to(self, step: int, lr_scale: float) -> None:
        self.step, self.lr_scale, self.completed, self.rewinds = step, lr_scale, False, self.rewinds + 1
        self.damage = None
        if (branch := self.curve.cut_after(step)).steps:
            self.abandoned.append(branch)
            self._kept_seconds -= sum(branch.seconds)
        self.data_loss = self.data_loss.up_to(step)
        self.validations = [validation for validation in self.validations if validation.step <= step]
        self.checkpoints = {saved: certified for saved, certified in self.checkpoints.items() if saved <= step}
        self._recent.clear()

    def number(self, key: str) -> float:
        """Return a numeric setting, or 0 where a damaged journal has none."""
        value = self.settings.get(key)
        return value if isinstance(value, int | float) and 0 <= value <= 1e12 else 0

    def name_of(self, place: tuple[str, int, int | None]) -> str:
        """Return a row's place as FILE:LINE."""
        files = self.ready.fingerprints if self.ready else {}
        return Origin(*place).file_and_line(files if place[0] in files else ())  # they may have moved since

    @property
    def excluded_rows(self) -> list[str]:
        """The rows that the user has taken out, each as FILE:LINE."""
        if not self.ready:
            return list(self.settings.get("dataset.exclude", ()))
        return [self.name_of(self.exclusions[sample].place) for sample in sorted(self.exclusions)]

    def is_of(self, launch: str) -> bool:
        """Return whether the last start was one of this launch, of several workers or of a script."""
        return bool(launch) and self.started is not None and self.started.launch == launch

    @property
    def script(self) -> str:
        """The name of the user's own, if that trains the run. It saves its model itself."""
        return self.started.script if self.started else ""

    @property
    def objective(self) -> str:
        return str(self.settings.get("training.objective", "sft"))

    @property
    def layout(self) -> dict[str, Any]:
        """How many workers the run was last started or queued with, if it has several."""
        return launched.layout if (launched := self.queued or self.started) else {}

    @property
    def ended(self) -> bool:
        return self.state in ENDED

    @property
    def is_down(self) -> bool:
        """Whether the run is unfinished, and without a working trainer."""
        return self.state == "hung" or (self.ended and self.state != "done")

    @property
    def wait_for_memory(self) -> events.Finding | None:
        """The news that the run waits for another process to give memory back, while it still does."""
        last, fault = self.findings[-1] if self.findings else None, self.story.open
        return last if last and fault and last.kind == "neighbour" and last.time >= fault.time else None

    @property
    def total_steps(self) -> int:
        return self.ready.total_steps if self.ready else 0

    @property
    def loss(self) -> float | None:
        """The loss of the last step that was kept."""
        return next((loss for loss in reversed(self.curve.losses) if not math.isnan(loss)), None)

    @property
    def memory_label(self) -> str:
        return self.budget.label if self.budget else "Memory"

    @property
    def certified(self) -> list[int]:
        return sorted(step for step, certified in self.checkpoints.items() if certified)

    @property
    def goodput(self) -> float:
        """The time in steps that were kept, over the wall time."""
        return min(1.0, self._kept_seconds / self.wall_seconds) if self.wall_seconds else 0.0

    @property
    def tokens_per_second(self) -> float | None:
        seconds = sum(step.seconds for step in self._recent)
        return sum(step.tokens for step in self._recent) / seconds if seconds > 0 else None

    @property
    def eta_seconds(self) -> float | None:
        """The time left at the recent pace, healing and saving included."""
        if self.ended or not self._recent:
            return None
        first, last = self._recent[0], self._recent[-1]
        pace = (last.steady_time - first.steady_time + first.seconds) / len(self._recent)
        return max(0.0, pace * (self.total_steps - self.step))
