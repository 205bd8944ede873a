"""Fetching from a stand-in for the Hub on loopback."""

import hashlib
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from moro_core.errors import BadInput
from tests.support.models import build_model, byte_tokenizer
from tests.support.reading import Reading, jsonl

REFUSALS = {"gated": (401, "GatedRepo"), "missing": (401, "RepoNotFound"), "v9": (404, "RevisionNotFound")}


@pytest.fixture
def hub(tmp_path):
    files = tmp_path / "published"
    build_model(hidden_size=256, intermediate_size=4096).save_pretrained(files, max_shard_size="24MB")
    byte_tokenizer().save_pretrained(files)

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            if refusal := next((each for name, each in REFUSALS.items() if f"/{name}" in self.path), None):
                self.content = b""
                self.send_response(refusal[0])
                self.send_header("X-Error-Code", refusal[1])
                self.send_header("Content-Length", "0")
                self.end_headers()
                return
            path = files / self.path.rpartition("/")[2]
            found = "/resolve/" in self.path and path.is_file()
            self.content = path.read_bytes() if found else b""
            self.send_response(200 if found else 404)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("Content-Length", str(len(self.content)))
            self.send_header(
                *("ETag", hashlib.sha256(self.content).hexdigest()) if found else ("X-Error-Code", "EntryNotFound")
            )
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            for start in range(0, len(self.content), 2**20):
                self.wfile.write(self.content[start : start + 2**20])
                time.sleep(0.15)

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_download_reports_its_progress(shop, hub):
    run = shop.config({"model.name": "orchard/tiny", "training.max_steps": 1})
    environment = os.environ | {"HF_ENDPOINT": hub, "HF_HOME": str(shop.folder / "cache"), "HF_HUB_OFFLINE": "0"}
    result = subprocess.run(
        [sys.executable, "-m", "moro_core", "train"], env=environment, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
    reports = [event for event in run.events("loading") if event["message"].startswith("Downloading")]
    assert any(0 < event["done"] < event["total"] for event in reports)


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"model.name": "orchard/gated"}, "is gated. Accept its terms"),
        ({"model.name": "orchard/missing"}, "no model on the Hub"),
        ({"model.name": "orchard/tiny", "model.revision": "v9"}, "Check model.revision"),
    ],
)
def test_a_model_that_the_hub_withholds_is_explained(shop, hub, monkeypatch, settings, says):
    address = hub + "/{repo_id}/resolve/{revision}/{filename}"
    changes = {"ENDPOINT": hub, "HUGGINGFACE_CO_URL_TEMPLATE": address, "HF_HUB_CACHE": str(shop.folder / "cache")}
    for name, value in (changes | {"HF_HUB_OFFLINE": False}).items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
    finished = shop.train(settings).finished
    assert finished["exit_code"] == 2
    assert says in finished["message"]


def test_a_dataset_is_read_from_the_cache_that_the_datasets_library_fills(shop, monkeypatch):
    """The library takes a folder of the dataset's name in place of the Hub."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", shop.folder / "cache")
    (published := shop.folder / "orchard" / "rows").mkdir(parents=True)
    for split in ("train", "test"):
        (published / f"{split}.jsonl").write_text(jsonl({"question": "Which?", "answer": split}))
    assert Reading("hf:orchard/rows").learned() == ["train<|im_end|>"]
    assert Reading("hf:orchard/rows", split="test").learned() == ["test<|im_end|>"]
    with pytest.raises(BadInput, match=r"dataset\.split"):
        Reading("hf:orchard/rows", split="dev")
