"""Fetching weights from the Hub, with progress, in a way that a stop can interrupt."""

import json
import threading
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path

from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError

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


def use_the_cache_if_offline(model: ModelSettings) -> None:
    """Stop asking a Hub that cannot be reached. Its client would try again for half a minute for each file."""
    if Path(model.name).is_dir() or constants.HF_HUB_OFFLINE:
        return
    try:
        get_hf_file_metadata(hf_hub_url(model.name, "config.json", revision=model.revision))
    except HfHubHTTPError:  # it has answered
        return
    except Exception:  # each version of the client has another library's errors
        constants.HF_HUB_OFFLINE = True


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
