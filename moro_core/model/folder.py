"""What can be told of a model's folder at once, without torch."""

import os
from contextlib import suppress
from pathlib import Path

from moro_core.config.settings import Settings
from moro_core.errors import BadInput
from moro_core.text import first_line

_HUB_SECONDS = 5
_FOR_AN_ADAPTER = " It is an adapter. To train it further, name it in adapter.start_from, and leave out model.name."
_FOR_A_MOVED_BASE = " If the base of adapter.start_from has moved, name it with --model."


def check_model(settings: Settings) -> None:
    folder = Path(settings.model.name)
    if folder.is_absolute() and not os.path.isfile(folder / "config.json"):  # noqa: PTH113 (never raises)
        is_adapter = os.path.isfile(folder / "adapter_config.json")  # noqa: PTH113
        fix = _FOR_AN_ADAPTER if is_adapter else _FOR_A_MOVED_BASE if settings.adapter.start_from else ""
        raise BadInput(f"model.name: {folder} is not a model's folder: it holds no config.json.{fix}")


def require_in_reach(name: str, file: str, revision: str | None = None) -> None:
    """Refuse a model or an adapter that neither the cache nor the Hub gives at once. transformers tries for minutes."""
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    if Path(name).is_absolute():
        return
    with suppress(ValueError):  # a name that the Hub does not allow
        if isinstance(try_to_load_from_cache(name, file, revision=revision), str):
            return
    if constants.HF_HUB_OFFLINE:
        raise BadInput(f"{name} is not in the cache, and HF_HUB_OFFLINE is set.")
    try:
        get_hf_file_metadata(hf_hub_url(name, file, revision=revision), timeout=_HUB_SECONDS)
    except Exception as error:  # each release of the client has errors of its own
        raise BadInput(f"{name} cannot be fetched from the Hub: {first_line(error)}") from None
