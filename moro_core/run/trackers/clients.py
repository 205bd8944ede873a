"""Weights & Biases and MLflow, through their own clients. Those find their servers and keys in the environment."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from moro_core.run import events

_PROJECT = "moro"
_STEP = "train/global_step"  # as transformers' Trainer calls it


class Point(NamedTuple):
    time: float
    step: int
    values: dict[str, float]


class Client(Protocol):
    """One run of a tracker. It is made from a run's settings, and from its `id` if it is to be continued."""

    id: str

    def log(self, points: Sequence[Point]) -> None:
        """Add points. Their steps go back after a rollback."""

    def finish(self, ending: events.Finished | None) -> None:
        """Say how the trainer has ended. Without an event, it was killed or is being restarted."""


class Wandb:
    """W&B drops a point whose own step is not above the last, so moro's step is a metric, and the curves' x-axis."""

    def __init__(self, settings: dict[str, Any], run_id: str | None) -> None:
        import wandb

        self._run = wandb.init(
            id=run_id,
            resume="allow",
            project=os.environ.get("WANDB_PROJECT", _PROJECT),
            name=os.environ.get("WANDB_NAME", settings["project.name"]),
            config=settings,
            allow_val_change=True,
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=True),  # those would be the relay's
        )
        self._run.define_metric("*", step_metric=_STEP)
        self.id = str(self._run.id)

    def log(self, points: Sequence[Point]) -> None:
        for point in points:
            self._run.log(point.values | {_STEP: point.step})

    def finish(self, ending: events.Finished | None) -> None:
        if ending and ending.verdict:
            self._run.summary["verdict"] = ending.verdict
        self._run.finish(exit_code=0 if ending and ending.status in {"done", "stopped"} else 1)


class Mlflow:
    """MLflow keeps several values for one step, each with its time."""

    def __init__(self, settings: dict[str, Any], run_id: str | None) -> None:
        import mlflow

        self._client, self._entities = mlflow.MlflowClient(), mlflow.entities
        if run_id:
            self._client.update_run(run_id, status="RUNNING")
        self.id = run_id or self._new_run(settings["project.name"])
        self._unsent = [] if run_id else [self._entities.Param(key, str(value)) for key, value in settings.items()]

    def log(self, points: Sequence[Point]) -> None:
        metrics = [
            self._entities.Metric(name, value, round(1000 * point.time), point.step)
            for point in points
            for name, value in point.values.items()
        ]
        self._client.log_batch(self.id, metrics=metrics, params=self._unsent, synchronous=True)
        self._unsent = []

    def finish(self, ending: events.Finished | None) -> None:
        if ending and ending.verdict:
            self._client.set_tag(self.id, "verdict", ending.verdict)
        status = {"done": "FINISHED", "stopped": "KILLED"}.get(ending.status, "FAILED") if ending else "KILLED"
        self._client.set_terminated(self.id, status)

    def _new_run(self, run_name: str) -> str:
        client, name = self._client, os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT)
        if not (experiment := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
        return str(client.create_run(experiment, run_name=run_name).info.run_id)
