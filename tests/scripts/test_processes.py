"""Scripts as processes: the examples, the supervisor, a real budget, and several ranks."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest

from tests.support import warm
from tests.support.namespaces import one_machine
from tests.support.warm import MORO
from tests.support.workshop import Record, wait_until

ROOT = Path(__file__).parents[2]
PLAIN = str(ROOT / "examples/plain_loop.py")
ENDLESS = """
import torch, moro_core
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
loss_of = lambda x: model(x).square().mean()
for _ in moro_core.healed_steps(model, optimizer, torch.ones(9, 3, 2), loss_of, run_dir="out", epochs=10**6):
    pass
"""
WITHIN_A_BUDGET = """
from pathlib import Path
from moro_core.device.host import resident_mb
from tests.support.scripts import *
def train(name, **options):
    model = build_model(hidden_size=64, intermediate_size=2048, num_hidden_layers=6)
    rows = [text_of(700, row) for row in range(8)]
    return WithTrainer(Path(name), **options).train(model=model, rows=rows, args={"max_steps": 2})
WithTrainer(Path("warm-up")).train()
healed = train("out", vram_gb=(resident_mb() + 400) / 1024, safety_margin_mb=0)
assert_same(healed, train("unwrapped", heals=False), 1e-5)
"""


def run(*command):
    return warm.run(*command, env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"})


@pytest.mark.parametrize(("example", "name"), [("trainer.py", "sums"), ("sft_trainer.py", "tables")])
def test_the_examples_run(shop, tiny_model, example, name):
    result = run(sys.executable, ROOT / "examples" / example, tiny_model)
    assert result.returncode == 0, result.stderr
    status = json.loads(run(MORO, "status", name, "--json").stdout)
    assert (status["state"], status["step"], status["final"]) == ("done", 18, None)
    assert "nothing to export" in run(MORO, "export", name, "exported").stderr


def test_a_supervised_script_survives_a_crash_and_a_hang_and_prints_the_same(shop):
    plain = run(sys.executable, PLAIN)
    flags = (
        "--inject",
        "crash@110",
        "--inject",
        "hang@120",
        "--set",
        "cluster.heartbeat_timeout=2",
        "--run-dir",
        "out",
    )
    supervised = run(MORO, "launch", *flags, "--", "sh", "-c", f"{sys.executable} {PLAIN}; exit $?")
    record = Record(shop.folder / "out")
    assert (supervised.returncode, record.column("restart", "cause")) == (0, ["crash", "hang"]), supervised.stderr
    assert supervised.stdout.splitlines()[-2:] == plain.stdout.splitlines()[-2:]
    assert list(record.state.curve.losses) == shop.record("bars").losses
    assert "strike_the_process" in record.run.stacks.read_text()


def test_what_moro_itself_ends_is_not_restarted(shop):
    result = run(MORO, "launch", "--no-auto-heal", "--inject", "nan@5", "--", sys.executable, PLAIN)
    assert (result.returncode, shop.record("bars").events("restart")) == (1, [])


def test_in_the_background_it_is_restarted_steered_and_stopped(shop):
    started, record = run(MORO, "launch", "--background", "--", sys.executable, "-c", ENDLESS), Record(Path("out"))
    assert f"attach {shop.folder}/out" in started.stdout, started.stderr
    try:
        wait_until(lambda: len(record.losses) > 120)
        os.kill(record.events("started")[0]["pid"], signal.SIGKILL)
        wait_until(lambda: len(record.events("ready")) == 2)
        assert run(MORO, "ctl", "out", "rollback").returncode == 0
    finally:
        record.command("stop")
    wait_until(lambda: not record.run.has_trainer())
    assert (record.column("finished", "status"), record.column("rollback", "cause")) == (["stopped"], ["command"])
    assert "[STOPPED]" in record.run.output.read_text()


@pytest.mark.parametrize(
    ("words", "code", "said"),
    [
        (["--", sys.executable, "-c", "exit(9)"], 9, "opened no run"),
        (["--", "train.py"], 2, "python train.py"),
        (["--model", "gpt2", "--", "true"], 2, "decides on model.name itself"),
        (["--nproc-per-node", "2", "--", "true"], 2, "torchrun"),
    ],
)
def test_what_cannot_be_supervised_says_so(shop, words, code, said):
    result = run(MORO, "launch", *words)
    assert (result.returncode, said in result.stdout + result.stderr) == (code, True)


def test_a_real_budget_is_kept(shop):
    result, record = run(sys.executable, "-c", WITHIN_A_BUDGET), Record(shop.folder / "out")
    assert result.returncode == 0, result.stderr
    assert 2 in record.levels and max(record.column("step", "memory_mb")) <= record.state.budget.usable_mb


def test_several_ranks(shop):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    with one_machine() as machine:  # torchrun's store listens on every interface
        killed = run(
            *machine, MORO, "launch", "--", *torchrun, "-m", "tests.support.ranks", "killed_at_step_7_and_stopped_at_8"
        )
        assert (killed.returncode, len(Record(Path("killed")).events("restart"))) == (75, 1), killed.stderr
        result = run(*machine, *torchrun, "-m", "tests.support.ranks")
    assert result.returncode == 0, result.stderr
