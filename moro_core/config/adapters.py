"""The settings that a saved adapter brings to a run which starts from it."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from moro_core.config.settings import AdapterSettings, Settings
from moro_core.errors import BadInput
from moro_core.files import sha256
from moro_core.text import first_line

_CONFIG, _WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
# They decide which weights the adapter has, and what they mean. peft's names are on the right.
_SHAPE = {
    "r": "r",
    "alpha": "lora_alpha",
    "bias": "bias",
    "use_dora": "use_dora",
    "use_rslora": "use_rslora",
    "target_modules": "target_modules",
    "modules_to_save": "modules_to_save",
}
INHERITED_SETTINGS = (
    "model.name",
    "adapter.r",
    "adapter.alpha",
    "adapter.bias",
    "adapter.use_dora",
    "adapter.use_rslora",
)


def config_of(adapter: str) -> dict[str, Any]:
    """Return the adapter_config.json of a LoRA adapter in a folder or on the Hub."""
    if not (path := _file_of(adapter, _CONFIG)):
        raise BadInput(f"adapter.start_from: {adapter} {_why_it_is_no_adapter(Path(adapter))}")
    try:
        config = dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise BadInput(f"adapter.start_from: cannot read {path}: {first_line(error)}.") from None
    if config.get("peft_type") != "LORA":
        raise BadInput(f"adapter.start_from: {adapter} is of the type {config.get('peft_type')}. moro trains LoRA.")
    return config


def settings_of(adapter: str) -> dict[str, Any]:
    """Return the values that a saved adapter has for `INHERITED_SETTINGS`, and its dropout."""
    config = config_of(adapter)
    values = {f"adapter.{ours}": config.get(theirs) for ours, theirs in _SHAPE.items()}
    values |= {"model.name": config.get("base_model_name_or_path")}
    return {key: values[key] for key in INHERITED_SETTINGS} | {"adapter.dropout": config.get("lora_dropout")}


def refuse_another_shape(adapter: AdapterSettings) -> None:
    """Refuse settings that contradict the adapter that the run starts from."""
    config = config_of(str(adapter.start_from))
    for ours, theirs in _SHAPE.items():
        given, saved = getattr(adapter, ours), config.get(theirs)
        if ours in ("target_modules", "modules_to_save"):
            agrees = given in ("auto", ["all-linear"], []) or _names_the_same(given, saved)
        else:
            agrees = saved is None or given == saved
        if not agrees:
            raise BadInput(
                f"adapter.{ours} is {given}, but the adapter of adapter.start_from has {saved}. Remove adapter.{ours}."
            )


def warnings_on_its_base(settings: Settings) -> Iterator[str]:
    """Yield a warning if the adapter that a run starts from was trained on a model of another name."""
    base = settings.adapter.start_from and config_of(settings.adapter.start_from).get("base_model_name_or_path")
    if base and Path(base).name != Path(settings.model.name).name:
        yield (
            f"The adapter of adapter.start_from was trained on {base}, and model.name is {settings.model.name}. "
            "Unless those have the same weights, what it has learned is lost"
        )


def checksum_of(adapter: str) -> str:
    """Return what tells one adapter from another, wherever it has been moved."""
    config_of(adapter)
    if not (weights := next(filter(None, (_file_of(adapter, name) for name in _WEIGHTS)), None)):
        raise BadInput(f"adapter.start_from: {adapter} has no {_WEIGHTS[0]}. Copy the whole folder.")
    return sha256(weights)


def _names_the_same(given: list[str], saved: list[str] | str | None) -> bool:
    if isinstance(saved, str):  # a pattern
        saved = re.findall(r"\w+(?=[|)]|$)", saved)
    return {name.rpartition(".")[2] for name in given} == {name.rpartition(".")[2] for name in saved or ()}


def _file_of(adapter: str, name: str) -> Path | None:
    if Path(adapter).is_absolute() or Path(adapter).is_dir():
        return path if (path := Path(adapter, name)).is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(adapter, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise BadInput(
            f"adapter.start_from: {adapter} is no folder here, and the Hub does not give it: {first_line(error)}"
        ) from None


def _why_it_is_no_adapter(folder: Path) -> str:
    if folder.is_absolute() and not folder.is_dir():
        return f"is no folder. Name the one that holds {_CONFIG}."
    if (folder / "config.json").is_file():
        return "is a whole model. Name it in model.name."
    if (folder / "manifest.json").is_file() or (folder / "events.jsonl").is_file():
        return "holds no finished adapter. `moro export RUN DIR` writes one from a checkpoint."
    return f"holds no {_CONFIG}. Name an adapter's folder."
