"""`moro doctor --gpu`. Without a GPU, its trials run on the CPU."""

import json

import pytest
import torch

from moro_core.demo import trials
from moro_core.model.fast import fused
from tests.support.nvml import Card, fake_nvml


@pytest.fixture
def in_fp32_only(monkeypatch):
    monkeypatch.setattr(trials, "DTYPES", {"fp32": torch.float32})
    monkeypatch.setattr(trials, "find_spec", lambda _: None)


def test_a_build_that_the_driver_cannot_run_fails_with_what_to_install(shop, moro, monkeypatch):
    fake_nvml(monkeypatch, Card(), drivers_cuda=12040)
    monkeypatch.setenv("PYTORCH_ALLOC_CONF", "")
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    shown, as_json = moro("doctor --gpu"), moro("doctor --gpu --json")
    assert (shown.code, as_json.code, moro("doctor").code) == (1, 1, 0)
    assert "[FAIL] Build: " in shown.out and "Install PyTorch's build for CUDA 12.6" in shown.out
    assert [trial["status"] for trial in json.loads(as_json.out)["trials"]] == ["fail"]


def test_a_wrong_fast_path_is_a_warning_and_a_budget_that_does_not_hold_a_failure(in_fp32_only, monkeypatch):
    real = fused.Kernels.gate
    monkeypatch.setattr(fused.Kernels, "gate", lambda *given: real(*given) * 2)
    monkeypatch.setattr(trials, "_ROOM_MB", 20_000)
    monkeypatch.setattr(trials, "_LONG_ROW", 8)
    assert [trial[:2] for trial in trials.try_training(torch.device("cpu"), workers=1)] == [
        ("Fast paths, fp32", "ok"),
        ("Fast paths, fp32", "warn"),
        ("Training, fp32", "ok"),
        ("Out of memory", "fail"),
    ]


@pytest.mark.slow
def test_a_real_shortage_and_two_workers_pass(in_fp32_only):
    found = list(trials.try_training(torch.device("cpu"), workers=2))
    assert [trial.name for trial in found][-2:] == ["Out of memory", "Several workers"]
    assert {trial.status for trial in found} == {"ok"}, found


@pytest.mark.gpu
def test_a_real_card_passes(shop, moro):
    result = moro("doctor --gpu")
    print(result.out)  # for the report of make gpu-check
    assert result.code == 0
