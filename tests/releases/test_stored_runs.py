"""Runs that earlier releases have stored open whole, and resume. These files are never written again.

Each was stopped after step 6 of 10, and has met an OOM and a NaN, and most a clamp. `ending.json` holds what its own
release made of it: its status, and the losses with which it went on. Its config has its name, or else is moro.yaml.
"""

import json
import shutil
from collections import defaultdict
from pathlib import Path

import pytest
from safetensors.torch import load_file

from moro_core.run import events
from moro_tui.app import MoroApp
from moro_tui.link import Link
from tests.support.workshop import Record
from tests.tui.conftest import screen_text, until

STORED = Path(__file__).with_name("stored")


@pytest.fixture(params=sorted(path.name for path in (STORED / "runs").iterdir()))
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "moved"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return Record(Path("runs", request.param).absolute())


def ending_of(run):
    return json.loads((run.path / "ending.json").read_text())


def test_every_event_is_understood_and_the_status_is_what_it_was(run, moro):
    assert all(map(events.decode, run.run.events.read_bytes().splitlines()))
    status, then = json.loads(moro(f"status {run.path} --json").out), ending_of(run)["status"]
    incidents = then.pop("incidents")
    assert status.items() >= then.items()
    assert all(now.items() >= was.items() for now, was in zip(status["incidents"], incidents, strict=True))


def test_it_resumes_with_the_losses_that_its_release_gave(run, moro):
    config = own if Path(own := f"{run.path.name}.yaml").exists() else "moro.yaml"
    assert moro(f"train --config {config} --run-dir {run.path}").code == 0
    assert run.column("ready", "step")[-1] == 6 and "differently" not in run.log
    assert list(run.state.curve.losses) == pytest.approx(ending_of(run)["losses"], abs=1e-5)
    assert (run.state.lr_scale, run.finished["samples_clamped"]) == (0.8, ending_of(run)["samples_clamped"])


def test_its_weights_can_be_exported(run, moro):
    assert moro(f"export {run.path} exported --model model").code == 0
    saved = defaultdict(list)
    for file in sorted((run.run.checkpoints / "step-000006").glob("*.safetensors")):  # shards are runs of rows
        for name, tensor in load_file(file).items():
            saved[name] += tensor.flatten().tolist()
    weights = [values for name, values in saved.items() if name.startswith("weight/")]
    exported = [each for file in Path("exported").glob("*.safetensors") for each in load_file(file).values()]
    assert sorted(each.flatten().tolist() for each in exported) == sorted(weights)


def test_its_weights_can_be_evaluated(run, moro):
    Path("rows.jsonl").write_text('{"text": "A plum and a pear."}\n')
    data = "pairs.jsonl --limit 2" if "preference" in run.path.name else "rows.jsonl"
    flags = f"--model model --step last --data {data} --general rows.jsonl --max-new-tokens 2 --json"
    result = json.loads(moro(f"eval {run.path} {flags}").out)
    assert result["step"] == 6 and result["base"]["loss"] != result["tuned"]["loss"]


async def test_the_monitor_shows_it(run):
    async with (app := MoroApp(Link(run.run))).run_test(size=(120, 40)):
        assert await until(lambda: "6/10" in screen_text(app) and "STOPPED" in screen_text(app))
