"""The budget, and what errors mean. Without a GPU, NVML and torch.cuda are faked at their boundary."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import create_autospec

import pynvml
import pytest
import torch

from moro_core.config.settings import MemorySettings
from moro_core.device.budget import MB, Budget, Reading
from moro_core.device.cuda import CudaMemory, tune_for_changing_shapes
from moro_core.device.errors import OverBudget, classify
from moro_core.device.host import HostMemory, resident_mb
from moro_core.device.ram import Ram, kills_for_memory
from moro_core.errors import BadInput
from tests.support.nvml import Card, fake_nvml

ERRORS = Path(__file__).parents[3] / "shared" / "errors.jsonl"


@pytest.mark.parametrize(
    ("total", "others", "declared", "usable"),
    [(24576, 0, 16, 15360), (16376, 1743, 16, 13609), (16376, 0, "auto", 15352), (2000, 1900, "auto", 0)],
)
def test_the_budget(total, others, declared, usable):
    assert Budget.of(Reading(total, others), MemorySettings(vram_gb=declared)).usable_mb == usable


def test_a_real_allocation_past_the_budget_is_seen_even_after_it_is_freed():
    memory = HostMemory(MemorySettings(vram_gb=(resident_mb() + 200) / 1024, safety_margin_mb=0))
    memory.reset_peak()
    memory.check()
    torch.ones(400 * MB, dtype=torch.uint8)
    with pytest.raises(OverBudget):
        memory.check()


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/job", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_control_group_limits_the_ram(tmp_path, membership, folder, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    (group / files[0]).write_text(str(500 * MB))
    (group / files[1]).write_text(str(400 * MB))
    (group / "memory.stat").write_text(f"{files[2]} {100 * MB}\n")
    assert Ram(tmp_path).read(own_mb=250) == Reading(500, 50)


@pytest.mark.parametrize(
    ("membership", "folder", "files"),
    [
        ("0::/job", "job", ("memory.max", "memory.events")),
        ("4:memory:/job", "memory/job", ("memory.limit_in_bytes", "memory.oom_control")),
    ],
)
def test_a_kill_for_memory_in_another_control_group_is_not_ours(tmp_path, membership, folder, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(membership)
    (tmp_path / "proc/vmstat").write_text("oom_kill 9\n")
    assert kills_for_memory(tmp_path) == 9
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    (group / files[0]).touch()
    (group / files[1]).write_text("oom_kill_disable 0\noom_kill 2\n")
    assert kills_for_memory(tmp_path) == 2


@pytest.mark.skipif(not ERRORS.exists(), reason="needs the shared collection of error texts")
def test_real_error_texts_are_told_apart():
    cases = [case for case in map(json.loads, ERRORS.read_text().splitlines()) if "Xid (" not in case["text"]]
    assert {case["name"]: classify(RuntimeError(case["text"])) for case in cases} == {
        case["name"]: case["class"] for case in cases
    }


@pytest.fixture
def card(monkeypatch):
    """16,376 MB, of which the driver reserves 432 and a neighbour holds 1,743."""
    card = SimpleNamespace(neighbour=1743, context=0, ours=0, nvml_works=True)

    def free():
        return (15944 - card.neighbour - card.context - card.ours) * MB

    def memory_info(_handle, version=None):
        if not card.nvml_works:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNKNOWN)
        return pynvml.c_nvmlMemory_v2_t(total=16376 * MB, reserved=432 * MB, free=free())

    def fake(module, name, **behaviour):
        monkeypatch.setattr(module, name, mock := create_autospec(getattr(module, name), **behaviour))
        return mock

    properties = SimpleNamespace(
        name="RTX 4080", total_memory=15944 * MB, uuid="12ab", is_integrated=False, major=8, minor=9
    )
    fake(pynvml, "nvmlInit")
    fake(pynvml, "nvmlDeviceGetMemoryInfo", side_effect=memory_info)
    fake(torch.cuda, "get_device_properties", return_value=properties)
    fake(torch.cuda, "set_device", side_effect=lambda _: setattr(card, "context", 300))
    fake(torch.cuda, "memory_reserved", side_effect=lambda _: card.ours * MB)
    fake(torch.cuda, "mem_get_info", side_effect=lambda _: (free(), 15944 * MB))
    fake(CudaMemory, "_start")
    card.properties = properties
    card.find = fake(pynvml, "nvmlDeviceGetHandleByUUID")
    card.cap = fake(torch.cuda, "set_per_process_memory_fraction")
    return card


@pytest.mark.parametrize("nvml_lasts", [True, False])
def test_the_cap_on_a_card_follows_its_neighbours_and_not_our_own_use(card, nvml_lasts):
    memory = CudaMemory(0, MemorySettings(vram_gb=16))
    card.find.assert_called_once_with("GPU-12ab")
    assert memory.budget.usable_mb == 15944 - 1743 - 1024
    card.ours, card.neighbour, card.nvml_works = 5000, 4000, nvml_lasts
    memory.enforce()
    assert card.cap.call_args.args[0] == pytest.approx((15944 - 4000 - 1024) / 15944)


def test_unified_memory_is_read_as_ram_and_is_no_place_to_offload_to(card):
    card.properties.is_integrated, card.neighbour = True, 15900  # as CUDA counts the page cache
    memory, ram = CudaMemory(0, MemorySettings()), Ram().read(own_mb=0)
    assert memory.budget.usable_mb == pytest.approx(ram.total_mb - ram.others_mb - 1024, abs=1500)
    assert not memory.is_apart_from_ram


@pytest.mark.parametrize(
    ("capability", "built", "advice"),
    [
        ((7, 0), "sm_75 sm_80 sm_120 compute_120", "build for CUDA 12.6"),
        ((12, 0), "sm_50 sm_80 sm_90", "build for CUDA 13.0"),
        ((8, 9), "sm_75 sm_80 sm_86 sm_90a", None),
        ((12, 0), "sm_80 compute_90", None),
    ],
)
def test_a_build_without_the_cards_kernels_is_refused_with_the_build_to_install(
    card, monkeypatch, capability, built, advice
):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
    card.properties.major, card.properties.minor = capability
    if advice:
        with pytest.raises(BadInput, match=f"no kernels for the RTX 4080.*{advice}"):
            CudaMemory(0, MemorySettings())
    else:
        assert CudaMemory(0, MemorySettings()).name == "RTX 4080"


@pytest.mark.parametrize(
    ("device", "built_for", "drivers_cuda", "status", "said"),
    [
        ("auto", "13.0", 12040, "failed", "runs only CUDA 12.4. Install PyTorch's build for CUDA 12.6"),
        ("cuda:0", "12.6", 11080, "failed", "runs only CUDA 11.8. Update the NVIDIA driver"),
        ("auto", None, 13000, "done", "built without CUDA. Install PyTorch's build for CUDA 13.0"),
    ],
)
def test_a_card_that_pytorch_cannot_see_is_not_passed_over_in_silence(
    shop, monkeypatch, device, built_for, drivers_cuda, status, said
):
    fake_nvml(monkeypatch, Card(), drivers_cuda=drivers_cuda)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(torch.version, "cuda", built_for)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    run = shop.train({"training.device": device, "training.max_steps": 1})
    assert said in run.log and (run.finished["status"] == "done") == (status == "done")


@pytest.mark.parametrize("users", [{}, {"PYTORCH_ALLOC_CONF": "backend:cudaMallocAsync"}])
def test_the_allocators_segments_expand_unless_the_user_has_configured_it(monkeypatch, users):
    monkeypatch.setattr(os, "environ", dict(users))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    tune_for_changing_shapes()
    assert os.environ == (users or {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    assert not torch.backends.cuda.cudnn_sdp_enabled()


MANY_SHAPES = """
import torch
from moro_core.device.host import limit_the_caches_of_onednn, resident_mb
from moro_core.model.fast.products import by_onednn

limit_the_caches_of_onednn()
for rows in range(500, 100, -1):
    by_onednn(torch.ones(rows, 192), torch.ones(576, 192), None)
    if rows in (450, 101):
        print(resident_mb())
"""


def test_a_process_does_not_grow_with_each_new_shape_of_a_micro_batch(shop, monkeypatch):
    monkeypatch.setattr(os, "environ", {name: text for name, text in os.environ.items() if "CAPACITY" not in name})
    early, late = map(float, subprocess.check_output([sys.executable, "-c", MANY_SHAPES], env=os.environ).split())
    assert late - early < 30
    shop.train({"training.max_steps": 1})
    assert "ONEDNN_PRIMITIVE_CACHE_CAPACITY" in os.environ


@pytest.mark.gpu
def test_the_gauge_reads_a_real_card(shop):
    run = shop.train({"training.device": "cuda:0"})
    budget, total_mb = run.events("budget")[-1], torch.cuda.get_device_properties(0).total_memory / MB
    assert (budget["label"], budget["device"]) == ("VRAM", torch.cuda.get_device_name(0))
    assert budget["total_mb"] == pytest.approx(total_mb, abs=64)
    assert budget["usable_mb"] == pytest.approx(budget["total_mb"] - budget["others_mb"] - 1024, abs=1)
    assert all(0 < used <= budget["usable_mb"] for used in run.column("step", "memory_mb"))


@pytest.mark.gpu
def test_a_real_card_is_held_to_the_budget_and_our_own_use_is_not_a_neighbours():
    torch.cuda.empty_cache()
    memory = CudaMemory(0, MemorySettings(vram_gb=2))
    try:
        before, used_before = memory.budget.reading, memory.used_mb()
        block = torch.ones(512 * MB, dtype=torch.uint8, device=memory.device)
        memory.enforce()
        assert memory.used_mb() - used_before == pytest.approx(block.nbytes / MB, abs=24)
        assert memory.budget.reading.others_mb == pytest.approx(before.others_mb, abs=200)
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(768 * MB, dtype=torch.uint8, device=memory.device)
    finally:
        memory.close()
