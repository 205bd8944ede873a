"""The installed commands, as real processes."""

import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from moro_core.run.hardness import hardest_samples
from tests.support.warm import MORO
from tests.support.workshop import ENDLESS, QUICK_STEPS, wait_until

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.timeout(900)  # two minutes of arithmetic, on cores that the tests of clusters may be crowding
def test_the_demo_learns_and_meets_every_level(shop):
    result = subprocess.run([MORO, "train", "--demo"], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    run = shop.record("demo")
    assert run.losses[-1] < run.losses[0] / 10
    assert {heal["level"] for heal in run.events("heal", injected=False)} == {1, 2, 3, 4}
    assert run.events("heal", level=5, injected=True)
    assert not any(run.column("oom", "injected"))
    assert {each.line for each in hardest_samples(run.run, run.state.step, 3)} == {484, 1784, 2901}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_saves_and_exits_75_but_a_hang_up_does_not(shop, start, number):
    run, pipe = shop.config(ENDLESS), os.pipe()
    trainer = start("train", stdout=pipe[1])
    wait_until(lambda: run.losses)
    for end in pipe:
        os.close(end)
    trainer.send_signal(signal.SIGHUP)
    steps = len(run.losses)
    wait_until(lambda: len(run.losses) > steps + 5)
    trainer.send_signal(number)
    assert trainer.wait(60) == 75
    assert run.checkpoints[-1] == len(run.losses)


def test_bad_data_is_reported_without_importing_torch(shop):
    shop.config()
    (shop.folder / "data.jsonl").write_text('{"text": "a"}\n' + "plum\n" * 6)
    result = subprocess.run([sys.executable, "-X", "importtime", MORO, "train"], capture_output=True, text=True)
    assert result.returncode == 2
    assert "data.jsonl, line 2" in result.stderr
    assert " torch" not in result.stderr and "Traceback" not in result.stderr


def test_a_reader_that_stalls_does_not_stall_the_trainer(shop, start):
    run, (reading, writing) = shop.config(QUICK_STEPS | {"training.max_steps": 200}), os.pipe()
    fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, 4096)
    start("train", stdout=writing)
    os.close(writing)
    wait_until(lambda: run.events("finished"))
    with os.fdopen(reading, "rb") as output:
        assert len(printed := output.read()) > 4096 and printed.endswith(b"0 data loss\n")


def test_a_standby_leaves_cuda_alone_and_only_a_run_that_needs_bitsandbytes_imports_it(shop):
    script = f"""
import sys, torch
from unittest.mock import Mock, patch
with patch.multiple(torch.cuda, _lazy_init=(touch := Mock()), is_available=touch, device_count=touch):
    from moro_core.launch.startup import import_ahead
    import_ahead()
assert not touch.called
from pathlib import Path
from tests.support.workshop import Workshop
shop = Workshop(Path.cwd(), {shop.settings["model.name"]!r})
shop.train(name="plain")
assert "bitsandbytes" not in sys.modules
assert shop.train({{"model.quantization": "nf4"}}).finished["status"] == "done"
assert "peft.tuners.lora.bnb" in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"PYTHONPATH": str(ROOT)})
