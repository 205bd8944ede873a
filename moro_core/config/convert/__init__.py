"""From an Axolotl or LLaMA-Factory config to moro's settings, with a list of what could not be carried over."""

from collections.abc import Collection
from pathlib import Path

from moro_core.config.convert import axolotl, llama_factory
from moro_core.config.convert.conversion import Conversion, Entry
from moro_core.config.sources import SECTIONS
from moro_core.errors import BadInput


def tool_of(keys: Collection[str]) -> str | None:
    """Return the tool that a config with these keys was written for, or None if it is neither of the two."""
    if _is_for_moro(keys):
        return None
    marks = {axolotl.NAME: len(axolotl.MARKS & set(keys)), llama_factory.NAME: len(llama_factory.MARKS & set(keys))}
    likeliest = max(marks, key=lambda name: marks[name])
    if marks[likeliest]:
        return likeliest
    return llama_factory.NAME if {"model_name_or_path", "dataset"} <= set(keys) else None


def convert(path: Path) -> Conversion:
    """Read another tool's config. `Conversion.use_row_counts` must follow, for what depends on the data."""
    config = Entry.of_file(path)
    names = [str(name) for name in config.value] if isinstance(config.value, dict) else []
    if _is_for_moro(names):
        raise BadInput(f"{config.origin}: this looks like a config for moro. Pass it with --config, and not --from.")
    if not (tool := tool_of(names)):
        raise BadInput(
            f"{config.origin}: this is neither an Axolotl config, which has base_model and datasets, "
            "nor one for LLaMA-Factory, which has model_name_or_path, stage and template."
        )
    conversion, keys = Conversion(tool, path), config.keys()
    if tool == axolotl.NAME:
        axolotl.convert(conversion, keys)
    else:
        llama_factory.convert(conversion, keys)
    conversion.leave_all(keys)
    for replaced in config.replaced_keys():
        conversion.leave(replaced, "it is given again further down, and that value counts")
    return conversion


def _is_for_moro(keys: Collection[str]) -> bool:
    return any(key in ("model", "training") or key.rpartition(".")[0] in SECTIONS for key in keys)
