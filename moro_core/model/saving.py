"""Writing a model or an adapter in the form that plain transformers and peft load."""

import copy
from pathlib import Path
from typing import Any

import transformers

from moro_core.files import atomic_folder, follow_the_umask
from moro_core.model.layers import has_towers
from moro_core.model.meters import bars_reporting_to
from moro_core.model.source import ModelSource
from moro_core.run.directory import RunDirectory
from moro_core.run.journal import Journal
from moro_core.run.model_card import write_card


def write_model(module: Any, source: ModelSource, journal: Journal, folder: Path, step: int) -> None:
    """Write a model with its card into its run, so that a crash leaves the whole folder or none."""
    with atomic_folder(folder) as draft:
        save_model(module, source, draft)
        write_card(draft, RunDirectory(folder.parent), journal.state, step, is_over=True)


def save_model(module: Any, source: ModelSource, folder: Path) -> None:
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
            # Left on "auto", peft would save the whole embedding where tokens were added. The adapter has their rows.
            module.save_pretrained(folder, **({"save_embedding_layers": False} if is_adapter else {}))
    finally:
        base.generation_config = own
    _stopping_at(source.vocabulary.stop_ids_with(own), own).to_json_file(folder / "generation_config.json")
    source.tokenizer.save_pretrained(folder)
    for name, content in source.processor_files.items():
        (folder / name).write_bytes(content)
    for weights in folder.glob("*.safetensors"):
        follow_the_umask(weights)


def _stopping_at(stop_ids: list[int], own: Any) -> Any:
    config = copy.deepcopy(own)
    config.eos_token_id = stop_ids
    config._from_model_config = False  # or transformers may make these settings anew from config.json
    return config
