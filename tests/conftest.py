import gc
import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

from moro_core.cli import main
from tests.support.by_hand import questions
from tests.support.cluster import Cluster
from tests.support.models import trained_model, write_model
from tests.support.threads import Threads
from tests.support.workshop import Workshop, orders, texts

collect_ignore = [] if find_spec("textual") else ["releases", "tui"]
if find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
    settings.load_profile("seeded")
else:  # a machine that runs only the GPU's tests may lack it
    collect_ignore += [each for each in Path(__file__).parent.rglob("test_*.py") if "hypothesis" in each.read_text()]


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ.setdefault("HF_HOME", os.path.expanduser("~/.cache/huggingface"))  # noqa: PTH111
    os.environ["XDG_CACHE_HOME"] = os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def _heap():
    return SimpleNamespace(blocks_after_a_collection=sys.getallocatedblocks())


@pytest.fixture(autouse=True)
def _frozen_heap(monkeypatch, _heap):
    """As `moro` starts. Or each flush would walk through the libraries and all earlier tests, for half a second."""
    if sys.getallocatedblocks() > 1.25 * _heap.blocks_after_a_collection:
        gc.unfreeze()
        gc.collect()
        _heap.blocks_after_a_collection = sys.getallocatedblocks()
    gc.freeze()
    monkeypatch.setattr(gc, "unfreeze", lambda: None)  # which the end of each run calls


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("models") / "tiny", num_hidden_layers=1)


@pytest.fixture(scope="session")
def fluent_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "fluent"
    return write_model(folder, trained_model([row["text"] for row in texts(200)]))


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    """A token takes about 200 KB in a plain pass, and 60 KB with activation checkpointing."""
    folder = tmp_path_factory.mktemp("models") / "wide"
    return write_model(folder, hidden_size=64, intermediate_size=2048, num_hidden_layers=6)


@pytest.fixture
def shop(tmp_path, tiny_model, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return Workshop(tmp_path, tiny_model)


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def any_shop(request, shop):
    """The same test on the CPU and on a GPU."""
    shop.settings |= {"training.device": request.param, "training.deterministic": True}
    return shop


@pytest.fixture
def tuning(shop, fluent_model):
    """A shop with a trained model, and data from which it can learn more."""
    shop.write(orders(200))
    shop.settings |= {"model.name": str(fluent_model), "dataset.validation_ratio": 0.1, "training.max_steps": 30}
    return shop


@pytest.fixture
def asking(tuning):
    """The same with questions, whose answers the model learns in 30 steps."""
    tuning.write(questions(80))
    tuning.settings |= {"training.learning_rate": 1e-2, "training.eval_steps": 15, "evaluation.max_new_tokens": 10}
    return tuning


@pytest.fixture
def cluster(shop):
    yield (cluster := Cluster(shop))
    cluster.end()


@pytest.fixture
def threads(shop, monkeypatch):
    yield (threads := Threads(shop, monkeypatch))
    threads.end()


@pytest.fixture
def moro(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["moro", *line.split()])
        with pytest.raises(SystemExit) as ending:
            main()
        printed = capsys.readouterr()
        return SimpleNamespace(code=ending.value.code, out=printed.out, err=printed.err)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP)
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield run
    for number, handler in handlers.items():
        signal.signal(number, handler)
