"""A real trainer on the CPU, watched as if it ran on a card that the test controls."""

import json
import os
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pynvml
import pytest
import torch

from moro_core.device import choice
from moro_core.device.host import HostMemory
from moro_core.device.sensors import all_gpus, nvml
from moro_core.device.xid import KernelLog, KernelLogParser
from moro_core.engine import hardware
from moro_core.launch.session import run_job
from moro_core.model.language_model import LanguageModel
from moro_core.run import events
from moro_core.run.faults import GaveUp
from moro_core.run.journal import open_journal
from moro_core.run.state import RunState
from tests.support.nvml import Card, fake_nvml
from tests.support.workshop import wait_until

ERRORS = Path(__file__).parents[3] / "shared" / "errors.jsonl"
CASES = [json.loads(line) for line in ERRORS.read_text().splitlines()] if ERRORS.exists() else []
LOGGED = [case for case in CASES if "NVRM" in case["text"] or "SXid" in case["text"]]


@pytest.fixture
def card(monkeypatch, tmp_path):
    card = Card()
    card.kernel_log = tmp_path / "kmsg"
    card.kernel_log.touch()
    fake_nvml(monkeypatch, card)
    monkeypatch.setattr(HostMemory, "uuid", card.uuid)
    monkeypatch.setattr(hardware, "SECONDS_BETWEEN_SAMPLES", 0.02)
    monkeypatch.setattr(hardware, "KernelLog", partial(KernelLog, path=str(card.kernel_log)))
    return card


def trains_on(run):
    steps = len(run.losses)
    return wait_until(lambda: len(run.losses) > steps + 10)


def test_readings_are_journalled_and_an_unsupported_one_is_unknown(shop, card):
    card.corrected = card.uncorrected = None
    card.reasons = pynvml.nvmlClocksEventReasonSwPowerCap
    health = shop.train().events("health")[0]
    [gpu] = health["gpus"]
    assert (gpu["temperature_c"], gpu["power_w"], gpu["use_percent"], gpu["throttled"]) == (60, 250, 96, ["power_cap"])
    assert (gpu["processes"], gpu["ecc_corrected"]) == ({"7": 200, "8": None}, None)
    assert health["ram_available_mb"] > 0 and health["disk_free_mb"] > 0


def test_rising_corrected_errors_warn_and_save_early(shop, card):
    card.corrected = 40
    with shop.running({"training.save_steps": 10**6}) as run:
        trains_on(run)
        assert not run.events("finding"), "old errors are not this run's news"
        card.corrected = 43
        wait_until(lambda: len(run.checkpoints) == 2)
        assert "corrected 3 memory errors" in run.log and trains_on(run)


@pytest.mark.parametrize(
    "strike",
    [
        lambda card: setattr(card, "uncorrected", 1),
        lambda card: setattr(card, "error", pynvml.NVML_ERROR_GPU_IS_LOST),
        lambda card: card.xids.append(48),
        lambda card: card.kernel_log.write_text(
            "4,9,1,-;NVRM: Xid (PCI:0000:b0:00): 79, GPU has fallen off the bus.\n"
        ),
    ],
    ids=["ecc", "lost", "xid-from-nvml", "xid-from-the-kernel"],
)
def test_a_hardware_fault_takes_the_card_out_and_saves_nothing_from_it(shop, card, strike):
    with shop.running({"training.save_steps": 10**6}) as run:
        trains_on(run)
        strike(card)
        wait_until(lambda: run.events("finished"))
    assert (run.finished["status"], run.checkpoints, list(run.state.retired_gpus)) == ("gave_up", [0], [card.uuid])
    assert "reset or service" in run.finished["message"]


def test_a_resume_and_an_export_pass_over_what_a_failing_card_saved_last(shop, card, moro):
    with shop.running({"training.save_steps": 10**6}) as run:
        run.command("pause")
        run.command("checkpoint")
        card.uncorrected = 1
        wait_until(lambda: run.events("finished"))
    assert "no trained checkpoint" in moro("export run out").err
    with shop.running() as run:
        assert run.column("ready", "step") == [0, 0]


def test_faults_of_other_cards_and_other_processes_are_only_recorded(shop, card):
    with shop.running() as run, card.kernel_log.open("a", buffering=1) as log:
        trains_on(run)
        log.write("NVRM: Xid (PCI:0000:b1:00): 79, gone\nNVRM: Xid (PCI:0000:b0:00): 31, pid=1, MMU Fault\n")
        wait_until(lambda: run.column("finding", "xid") == [79, 31])
        trains_on(run)
        log.write(f"NVRM: Xid (PCI:0000:b0:00): 13, pid={os.getpid()}, name=python\n")
        wait_until(lambda: run.events("finished"))
    assert run.finished["restartable"] and not run.state.retired_gpus


def test_an_overheated_card_pauses_training_until_it_has_cooled(shop, card):
    with shop.running() as run:
        card.temperature = 94
        wait_until(lambda: run.state.state == "paused")
        step, card.temperature = run.state.step, 88
        assert run.command("checkpoint")["step"] == step == run.state.step
        card.temperature = 80
        trains_on(run)
    assert run.column("cooling", "began") == [True, False]


@pytest.mark.parametrize(("reading", "complaint"), [("corrected", "keeps rising"), ("temperature", "too hot")])
def test_a_worn_card_asks_to_be_drained(shop, card, monkeypatch, reading, complaint):
    watches, watching = [], hardware.HealthMonitor.watching
    monkeypatch.setattr(hardware.HealthMonitor, "watching", lambda watch: watches.append(watch) or watching(watch))
    monkeypatch.setattr(hardware, "LASTING_HEAT_SECONDS", 0.2)

    def wears():
        setattr(card, reading, getattr(card, reading) + 40)
        return complaint in watches[0].complaint

    with shop.running() as run:
        trains_on(run)
        assert not watches[0].complaint
        wait_until(wears)


def test_losing_nvml_neither_stops_the_run_nor_keeps_it_paused(shop, card):
    with shop.running() as run:
        card.temperature = 99
        wait_until(lambda: run.state.state == "paused")
        card.error = pynvml.NVML_ERROR_UNKNOWN
        assert trains_on(run)


@pytest.fixture
def three_cards(shop, monkeypatch):
    """Opens a device after card 0 has been taken out, and returns its index."""
    cards = [Card(0), Card(1, used_mb=9000), Card(2)]
    fake_nvml(monkeypatch, *cards)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: SimpleNamespace(uuid=str(index)))
    monkeypatch.setattr(choice, "CudaMemory", lambda index, _: index)
    job = shop.job({"training.device": "auto"})
    with job.run.locked(), open_journal(job.run, RunState(), job.settings, None) as journal:
        journal.emit(events.Finding(severity="hardware", kind="xid", message="Xid 48.", gpu="GPU-0"))
        yield cards, partial(choice.open_device, job.settings, journal)


def test_a_restarted_run_moves_to_a_free_card_or_says_why_not(three_cards):
    cards, open_device = three_cards
    assert open_device(restarted=True) == 2
    cards[2].used_mb = 5000
    with pytest.raises(GaveUp, match=r"Xid 48\. No other GPU is free"):
        open_device(restarted=True)
    assert open_device(restarted=False) == 0, "a person may have reset it"


@pytest.mark.parametrize("answers", [True, False])
@pytest.mark.parametrize(
    "case",
    [case for case in CASES if case not in LOGGED and case["class"] not in {"disk", "corrupt_checkpoint"}],
    ids=lambda case: case["name"],
)
def test_each_real_error_gets_the_response_of_its_class(shop, card, monkeypatch, case, answers):
    real, raised = LanguageModel.losses, []

    def loss(self, rows):
        if shop.record().losses and not raised:
            raised.append(case)
            raise RuntimeError(case["text"])
        return real(self, rows)

    monkeypatch.setattr(LanguageModel, "losses", loss)
    monkeypatch.setattr(HostMemory, "answers", lambda _: answers)
    if case["class"] != "host_oom":
        monkeypatch.setattr(HostMemory, "ran_out", choice.CudaMemory.ran_out)
    job, run = replace(shop.job({"training.max_steps": 2}), supervised=True), shop.record()
    with job.run.locked():
        code = run_job(job)
    heals = case["class"] in {"oom", "host_oom", "maybe_oom"} and answers
    assert code == (0 if heals else 1 if case["class"] == "bug" else 70)
    assert (run.checkpoints == [0]) == (code == 70), "nothing is saved from a broken process"
    assert bool(run.state.retired_gpus) == (case["class"] == "hardware")


@pytest.mark.parametrize("case", LOGGED, ids=lambda case: case["name"])
def test_doctor_gives_each_real_kernel_line_its_class(shop, moro, case):
    Path("kernel.log").write_text(f"usb 1-1: new device\n{case['text']}\n" * 2)
    [finding] = [
        each for each in json.loads(moro("doctor --kernel-log kernel.log --json").out)["findings"] if each["count"] == 2
    ]
    assert finding["severity"] == case["class"].replace("parse_only", "info")
    digits = "".join(filter(str.isdigit, case["name"]))
    assert finding.get("xid") == (int(digits) if digits else 9 if "legacy" in case["name"] else None)


@pytest.mark.parametrize(
    ("text", "severity"),
    [
        ("43, pid=1", "info"),
        ("95, Uncontained", "hardware"),
        ("69, Class Error", "restart"),
        ("999, new", "info"),
        ("149, NETIR_LINK_EVT Fatal XC0", "hardware"),
        ("145, RLW_SRC_TRACK Nonfatal XC1", "info"),
        ("154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)", "hardware"),
        ("154, GPU recovery action changed from 0x1 (GPU Reset Required) to 0x0 (None)", "info"),
    ],
)
def test_other_xids_follow_the_catalogue(text, severity):
    [finding] = KernelLogParser().findings([f"NVRM: Xid (PCI:0000:3B:00): {text}"])
    assert (finding.severity, finding.pci) == (severity, "0000:3b:00")


def test_doctor_reports_each_card(shop, moro, monkeypatch):
    fake_nvml(monkeypatch, Card(0, corrected=None, uncorrected=None), Card(1, uncorrected=2))
    Path("k.log").write_text("\x1b[33mNVRM\x1b[0m: Xid\u00a0(PCI:0000:01:00): 48, DBE")
    report = moro("doctor --kernel-log k.log").out
    assert "Xid 48" in report and moro("doctor --kernel-log /dev/null").code == 2
    assert "corrected unknown, uncorrected unknown" in report and "pid 7: 200 MB" in report
    assert "[HARDWARE] GPU 1 (RTX 4080) has had 2 uncorrected memory errors" in report
    assert moro("doctor --kernel-log nothing.log").code == 2


def test_the_kernel_log_is_followed_from_now(tmp_path):
    (path := tmp_path / "kmsg").write_text("NVRM: Xid (PCI:0000:01:00): 79, old\n")
    with closing(KernelLog(from_now=True, path=str(path))) as log:
        assert log.new_findings() == []


@pytest.mark.gpu
def test_a_real_card_reports_its_health(shop):
    with nvml():
        uuids = {gpu.uuid for gpu in all_gpus()}
    gpu, *_ = shop.train({"training.device": "cuda:0"}).events("health")[0]["gpus"]
    assert gpu["uuid"] in uuids and 0 < gpu["temperature_c"] < 110 and gpu["used_mb"] > 0
