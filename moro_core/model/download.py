"""Fetching weights from the Hub, with progress, in a way that a stop can interrupt."""

import json
import threading
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from moro_core.config.settings import ModelSettings
from moro_core.model.meters import meter
from moro_core.run.progress import Progress

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def fetch_weights(model: ModelSettings, progress: Progress) -> None:
    """Fill the cache. Weights in any other layout are left for transformers to find."""
    if Path(model.name).is_dir():
        return
    fetch = partial(_fetch, model, progress)
    if not fetch(_WEIGHTS) and (index := fetch(_INDEX)):
        for shard in sorted(set(json.loads(index.read_bytes())["weight_map"].values())):
            fetch(shard)


def _fetch(model: ModelSettings, progress: Progress, name: str) -> Path | None:
    result: Future[str] = Future()
    counts: list[tuple[float, float]] = []

    def note(done: float, total: float) -> None:
        counts[:] = [(done, total)]

    def download() -> None:
        try:
            result.set_result(hf_hub_download(model.name, name, revision=model.revision, tqdm_class=meter(note)))
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=download, name="moro-download", daemon=True).start()
    announced = False
    while wait([result], timeout=0.1).not_done:
        progress.pulse()
        if counts and not announced:  # a cached file shows no bar
            progress.begin(f"Downloading {name} of {model.name}", in_bytes=True)
            announced = True
        if counts:
            progress.report(*counts[0])
    try:
        return Path(result.result())
    except EntryNotFoundError:
        return None
