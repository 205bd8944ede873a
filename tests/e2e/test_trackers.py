"""W&B and MLflow, through their real clients: offline, and against a server on loopback that fails or hangs."""

import json
import socket
import subprocess

import pytest

from tests.support.workshop import wait_until

KEY = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture(autouse=True)
def _offline(shop, monkeypatch):
    pytest.importorskip("mlflow")
    for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(shop.folder / "client"))
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    for name, value in (environment | {"WANDB_API_KEY": KEY, "MLFLOW_TRACKING_TOKEN": KEY}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{shop.folder}/mlflow.db")
    monkeypatch.setattr("moro_core.run.trackers.CLOSING_TIMEOUT_SECONDS", 120)


def wandb_history(path):
    """Read a transaction log, in which each record has a header of 7 bytes, and blocks have 32 KB."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, record = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        at += left if (left := -at % 32768) < 7 else 0
        if kind in (1, 4):
            items, record = Record.FromString(record).history.item, b""
            yield {item.key or item.nested_key[0]: json.loads(item.value_json) for item in items}


def assert_no_key_in(run):
    assert not any(KEY.encode() in path.read_bytes() for path in run.path.rglob("*") if path.is_file())


def test_a_resumed_run_is_one_run_with_every_step_that_was_redone(shop):
    import mlflow

    shop.settings |= {"training.report_to": ["wandb", "mlflow"], "dataset.validation_ratio": 0.1}
    shop.train(stop_after=6, inject=["nan@4"])
    run = shop.train()
    steps = list(zip(run.column("step", "step"), run.losses, strict=True))
    assert [step for step, _ in steps[:5]] == [1, 2, 3, 1, 2] and "Reporting to" not in run.log

    client = mlflow.MlflowClient()
    [tracked] = client.search_runs([client.get_experiment_by_name("moro").experiment_id])
    history = sorted(client.get_metric_history(tracked.info.run_id, "train/loss"), key=lambda each: each.timestamp)
    assert [(each.step, each.value) for each in history] == steps
    assert (tracked.info.status, tracked.data.params["adapter.r"]) == (
        "FINISHED",
        "16",
    ) and "eval/loss" in tracked.data.metrics

    logs = sorted((shop.folder / "wandb").glob("offline-run-*/*.wandb"))
    rows = [row for log in logs for row in wandb_history(log) if "train/loss" in row]
    assert len({log.name for log in logs}) == 1
    assert [(row["train/global_step"], row["train/loss"]) for row in rows] == steps
    assert_no_key_in(run)


def test_a_tracker_that_fails_is_reported_once_without_its_key(shop, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"nothing://me:{KEY}@127.0.0.1/")
    with shop.running({"training.report_to": ["mlflow"]}) as run:
        run.command("pause")
        wait_until(lambda: "Reporting to mlflow fails" in run.log)
    assert run.finished["status"] == "stopped" and run.log.count("Reporting to") == 1
    assert_no_key_in(run)


def test_a_tracker_that_hangs_holds_up_nothing(shop, monkeypatch, capsys):
    relays, start = [], subprocess.Popen
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: relays.append(start(*a, **k)) or relays[-1])
    monkeypatch.setattr("moro_core.run.trackers.CLOSING_TIMEOUT_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        try:
            with shop.running({"training.report_to": ["mlflow"]}) as run, silent.accept()[0]:
                step = run.state.step
                wait_until(lambda: run.state.step > step + 2)
                run.command("stop")
                wait_until(lambda: "has not taken the last steps" in capsys.readouterr().err)
        finally:
            for relay in relays:
                relay.kill()
    assert run.finished["status"] == "stopped"
