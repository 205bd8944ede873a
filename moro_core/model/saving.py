"""Writing a model or an adapter in the form that plain transformers and peft load."""

import copy
import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from moro_core.files import atomic_folder, follow_the_umask
from moro_core.model.layers import has_towers
from moro_core.model.meters import bars_reporting_to
from moro_core.model.source import ModelSource
from moro_core.run.directory import RunDirectory
from moro_core.run.journal import Journal
from moro_core.run.model_card import write_card

Parts = Callable[[], Iterable[dict[str, Tensor]]]
"""Yields the `state_dict` of a model that is too large for memory, a part at a time."""


def write_model(
    module: Any, parts: Parts | None, source: ModelSource, journal: Journal, folder: Path, step: int
) -> None:
    """Write a model with its card into its run, so that a crash leaves the whole folder or none."""
    with atomic_folder(folder) as draft:
        save_model(module, source, draft, parts)
        write_card(draft, RunDirectory(folder.parent), journal.state, step, is_over=True)


def save_model(module: Any, source: ModelSource, folder: Path, parts: Parts | None = None) -> None:
    """Save a model or an adapter with all that serving it needs: tokenizer, template, stop tokens and processor."""
    is_adapter = hasattr(module, "peft_config")
    base = module.get_base_model() if is_adapter else module
    own = getattr(base, "generation_config", None) or transformers.GenerationConfig()
    if is_adapter and has_towers(base):
        loader = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        module.active_peft_config.auto_mapping = loader
    # transformers loads settings that it refuses to save, such as a temperature without sampling.
    base.generation_config = transformers.GenerationConfig()
    try:
        with bars_reporting_to(lambda *_: None):
            if is_adapter:
                # Left on "auto", peft would save the whole embedding if tokens were added. The adapter has their rows.
                module.save_pretrained(folder, save_embedding_layers=False)
            elif parts:
                _save_in_parts(module, parts(), folder)
            else:
                module.save_pretrained(folder)
    finally:
        base.generation_config = own
    _stopping_at(source.vocabulary.stop_ids_with(own), own).to_json_file(folder / "generation_config.json")
    source.tokenizer.save_pretrained(folder)
    for name, content in source.processor_files.items():
        (folder / name).write_bytes(content)
    for weights in folder.glob("*.safetensors"):
        follow_the_umask(weights)


def _save_in_parts(module: Any, parts: Iterable[dict[str, Tensor]], folder: Path) -> None:
    """Have transformers save each part, since it gives the weights their published names, and index the files."""
    drafts = list[Path]()
    for part in parts:
        module.save_pretrained(folder, state_dict=part, max_shard_size=sys.maxsize)
        drafts.append((folder / SAFE_WEIGHTS_NAME).rename(folder / f"part-{len(drafts)}"))
    files, size = dict[str, str](), 0
    for number, draft in enumerate(drafts, start=1):
        path = draft.rename(folder / f"model-{number:05}-of-{len(drafts):05}.safetensors")
        with safe_open(path, framework="pt") as file:
            files |= dict.fromkeys(file.keys(), path.name)
        size += path.stat().st_size
    index = {"metadata": {"total_size": size}, "weight_map": files}
    (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True))


def _stopping_at(stop_ids: list[int], own: Any) -> Any:
    config = copy.deepcopy(own)
    config.eos_token_id = stop_ids
    config._from_model_config = False  # or transformers may make these settings anew from config.json
    return config
