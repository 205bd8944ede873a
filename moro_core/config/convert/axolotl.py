"""What the keys of an Axolotl config mean in moro."""

import re

from moro_core.config.convert.conversion import Conversion, Entry, Keys, is_a_path
from moro_core.config.convert.datasets import Dataset, carry_datasets, carry_validation_size, check_message_names
from moro_core.config.convert.training import carry_objective, carry_the_rest, leave_lora_keys, leave_objective
from moro_core.config.names import AXOLOTL, instead_of
from moro_core.config.sources import shortened

NAME = "Axolotl"
MARKS = frozenset({"base_model", "datasets", "sequence_len", "micro_batch_size", "val_set_size", "test_datasets"})
_DEFAULTS = {
    "dataset.max_seq_length": 512,
    "training.batch_size": 1,
    "training.gradient_accumulation_steps": 1,
    "training.epochs": 1,
}
_COLUMNS = {
    "field": "text",
    "field_messages": "messages",
    "field_tools": "tools",
    "field_system": "system",
    "field_instruction": "prompt",
    "field_input": "input",
    "field_output": "completion",
    "field_prompt": "prompt",
    "field_completion": "completion",
    "field_chosen": "completion",
    "field_rejected": "rejected",
    "field_label": "label",
}
_FILE_TYPES = ("json", "csv", "parquet", "arrow", "text")
_DATA_FILE = re.compile(r"\*|\.(jsonl?|ndjson|csv|tsv|parquet|arrow|txt|md)(\.\w+)?$", re.IGNORECASE)
_OWN_TEMPLATE = "moro writes each row in the model's chat template"


def convert(conversion: Conversion, keys: Keys) -> None:
    """Carry over what moro has. The keys that remain in `keys` have no counterpart."""
    if objective := keys.pop("rl", None):
        carry_objective(conversion, objective, keys.pop("rl_beta", None) or keys.pop("dpo_beta", None))
    for name in ("reward_model", "process_reward_model"):
        if conversion.is_on(switch := keys.pop(name, None)) and switch:
            leave_objective(conversion, switch.meaning("reward model"))
    _carry_data(conversion, keys)
    if model := keys.pop("base_model", None):
        conversion.carry(conversion.folder_or_hub_name(model), "model.name")
    _carry_adapter(conversion, keys)
    _carry_template(conversion, keys)
    _carry_tokens(conversion, keys)
    _carry_total_batch_size(conversion, keys)
    if (checkpointing := keys.get("gradient_checkpointing")) and checkpointing.text.startswith(("offload", "unsloth")):
        keys["gradient_checkpointing"] = checkpointing.meaning("true")
        conversion.differs(
            checkpointing, "it is plain activation checkpointing, and offloads only where memory runs out"
        )
    _carry_trackers(conversion, keys)
    carry_the_rest(conversion, keys, AXOLOTL, _DEFAULTS)


def _carry_trackers(conversion: Conversion, keys: Keys) -> None:
    """Switch on each tracker that Axolotl would. Without a switch, a project's name is enough."""
    implied_by = {"wandb": keys.get("wandb_project"), "mlflow": keys.get("mlflow_experiment_name")}
    names: list[str] = []
    for name in ("tensorboard", "wandb", "mlflow"):
        switch = keys.pop(f"use_{name}", None)
        entry = switch or implied_by.get(name)
        if entry and (not switch or conversion.is_on(switch)):
            names.append(name)
            conversion.carry(entry.meaning([*names]), "training.report_to")


def _carry_adapter(conversion: Conversion, keys: Keys) -> None:
    adapter = keys.pop("adapter", None)
    if adapter is None or adapter.word == "none":
        conversion.default("adapter.type", "none")
        conversion.comments["adapter.type"] = "without an adapter, Axolotl trains all weights"
        leave_lora_keys(conversion, keys, AXOLOTL, "it has no effect without an adapter")
    elif adapter.word in ("lora", "qlora"):
        conversion.carry(adapter.meaning("lora"), "adapter.type")
    else:
        conversion.leave(adapter, f"moro has no {shortened(adapter.text, 30)} adapter. This file trains LoRA")
    _carry_quantization(conversion, keys, adapter if adapter and adapter.word == "qlora" else None)
    if start := keys.pop("lora_model_dir", None):
        conversion.carry(conversion.folder_or_hub_name(start), "adapter.start_from")
        leave_lora_keys(conversion, keys, AXOLOTL, "the adapter in lora_model_dir has its own")
    _carry_targets(conversion, keys)


def _carry_quantization(conversion: Conversion, keys: Keys, qlora: Entry | None) -> None:
    four, eight = keys.pop("load_in_4bit", None), keys.pop("load_in_8bit", None)
    has_four, has_eight = conversion.is_on(four), conversion.is_on(eight)
    if cause := four if has_four else qlora:
        conversion.carry(cause.meaning("nf4"), "model.quantization")
        for contrary in (None if has_four else four, eight if has_eight else None):
            if contrary:
                conversion.leave(contrary, f"{cause.name} asks for 4 bits, and counts")
    elif cause := eight or four:
        conversion.carry(cause.meaning("int8" if has_eight else "none"), "model.quantization")


def _carry_targets(conversion: Conversion, keys: Keys) -> None:
    linear, modules = keys.pop("lora_target_linear", None), keys.pop("lora_target_modules", None)
    names = [each.text for each in modules.as_list()] if modules else []
    if conversion.is_on(linear) and linear:
        conversion.carry(linear.meaning("auto"), "adapter.target_modules")
        if modules and any(re.search("embed|head|wte", name) for name in names):
            conversion.leave(modules, "auto leaves out the embeddings and the head; name all layers to adapt those")
    elif modules and names == ["all-linear"]:
        conversion.carry(modules.meaning("auto"), "adapter.target_modules")
    elif modules and re.search(r"[*+|\\(\[]", modules.text):
        conversion.leave(modules, "adapter.target_modules takes a list of names, and no regular expression")
    else:
        conversion.carry(modules, "adapter.target_modules")


def _carry_template(conversion: Conversion, keys: Keys) -> None:
    """Carry over the template of the whole config, or of one dataset."""
    name, jinja = keys.pop("chat_template", None), keys.pop("chat_template_jinja", None)
    if name and name.text not in ("tokenizer_default", "jinja"):
        conversion.leave(name, f"{shortened(name.text, 50)} is one of Axolotl's templates. {instead_of('template')}")
    if not jinja:
        return
    if name and name.text != "jinja":
        conversion.leave(jinja, "it has no effect unless chat_template is jinja")
    elif "{" in jinja.text or not jinja.text:
        conversion.leave(jinja, "save the template to a file, and name that in model.chat_template")
    else:
        path = str(conversion.find(jinja.text) or conversion.absolute(jinja.text))
        if (earlier := conversion.given.get("model.chat_template")) and earlier.value != path:
            conversion.leave(jinja, "model.chat_template holds for all sources, and another is named before")
        else:
            conversion.carry(jinja.meaning(path), "model.chat_template")


def _carry_tokens(conversion: Conversion, keys: Keys) -> None:
    special = keys["special_tokens"].keys() if "special_tokens" in keys else {}
    if special:
        del keys["special_tokens"]
    lists = [entry for entry in (keys.pop("tokens", None), special.pop("additional_special_tokens", None)) if entry]
    if tokens := [token.value for entry in lists for token in entry.as_list()]:
        conversion.carry(lists[0].meaning(tokens), "model.special_tokens")
    if pad := special.pop("pad_token", None):
        conversion.leave(pad, "moro needs no padding token")
    conversion.leave_all(special, "moro keeps the tokenizer's own; model.special_tokens adds new tokens")


def _carry_total_batch_size(conversion: Conversion, keys: Keys) -> None:
    """Carry over `batch_size`, which in Axolotl counts the rows of a whole step."""
    if not (total := keys.pop("batch_size", None)):
        return
    rows = keys["micro_batch_size"].number if "micro_batch_size" in keys else 1
    if "gradient_accumulation_steps" in keys or not rows or not total.number:
        conversion.leave(total, "a step has training.batch_size times training.gradient_accumulation_steps rows")
    else:
        keys["gradient_accumulation_steps"] = total.meaning(total.number // rows)


def _carry_data(conversion: Conversion, keys: Keys) -> None:
    def datasets(name: str) -> list[Dataset]:
        entries = keys.pop(name).as_list() if name in keys else []
        return [dataset for entry in entries if (dataset := _dataset(conversion, entry))]

    carry_datasets(conversion, datasets("datasets"), datasets("test_datasets"))
    carry_validation_size(conversion, keys.pop("val_set_size", None))
    if streamed := keys.pop("pretraining_dataset", None):
        conversion.leave_all({"": streamed}, "moro does not stream; name the texts in dataset.source")
    conversion.comments["dataset.max_seq_length"] = "a longer row is cut into windows, and not dropped"


def _dataset(conversion: Conversion, entry: Entry) -> Dataset | None:
    keys = entry.keys()
    path = keys.pop("path", None)
    if not path or not path.text:
        conversion.leave_all({"": entry}, "a dataset needs a path")
        return None
    if "://" in path.text and not path.text.startswith("hf://datasets/"):
        conversion.leave_all({"": entry}, "moro reads files and the Hub; download the data, and name it")
        return None
    dataset = Dataset(path, _sources(conversion, path, keys), keys.pop("name", None), keys.pop("split", None))
    if "ds_type" in keys and keys["ds_type"].text in _FILE_TYPES:
        del keys["ds_type"]  # moro tells by itself
    _carry_type(conversion, dataset, keys)
    _carry_template(conversion, keys)
    dataset.columns |= {part: keys.pop(name) for name, part in _COLUMNS.items() if name in keys}
    for name in ("message_property_mappings", "roles"):
        if name in keys and isinstance(keys[name].value, dict):
            check_message_names(conversion, keys.pop(name).keys())
    older = {part: f"message_field_{part}" for part in ("role", "content")}
    check_message_names(conversion, {part: keys.pop(name) for part, name in older.items() if name in keys})
    if "roles_to_train" in keys and keys["roles_to_train"].value in (["assistant"], ["gpt"]):
        del keys["roles_to_train"]
    conversion.leave_all(keys)
    return dataset


def _sources(conversion: Conversion, path: Entry, keys: Keys) -> list[str]:
    files = [each.text for each in keys["data_files"].as_list()] if "data_files" in keys else []
    found = None if path.text in _FILE_TYPES and files else conversion.find(path.text)
    is_local = bool(found) or is_a_path(path.text) or bool(_DATA_FILE.search(path.text))
    if path.text.startswith("hf://") or not (is_local or path.text in _FILE_TYPES):
        if "data_files" in keys:
            reason = "moro reads a whole split from the Hub; to train on these files only, download them and name them"
            conversion.leave(keys.pop("data_files"), reason)
        revision = f"@{keys.pop('revision').text}" if "revision" in keys else ""
        return [f"hf:{path.text.removeprefix('hf://datasets/')}{revision}"]
    if not files or not all(files):
        return [str(found or conversion.absolute(path.text))]
    entry = keys.pop("data_files")
    if _DATA_FILE.search(path.text) and files != [path.text]:
        conversion.leave(entry, "it has no effect where path names a file")
        return [str(found or conversion.absolute(path.text))]
    return [
        str(conversion.find(file) or conversion.find(f"{path.text}/{file}") or conversion.absolute(file))
        for file in files
    ]


def _carry_type(conversion: Conversion, dataset: Dataset, keys: Keys) -> None:
    """Carry over a dataset's `type`, which says both what its columns are and how a prompt is worded."""
    if not (kind := keys.pop("type", None)):
        return
    if isinstance(kind.value, dict):
        own = kind.keys()
        dataset.columns |= {part: own.pop(name) for name, part in _COLUMNS.items() if name in own}
        if "prompt" in dataset.columns and "format" in own and "{input}" in own["format"].text:
            dataset.columns.setdefault("input", own["format"].meaning("input"))
        if system := own.pop("system_prompt", None):
            conversion.leave(system, "dataset.system_prompt gives all sources one")
        conversion.leave_all(own, _OWN_TEMPLATE)
    elif kind.word == "completion":
        dataset.columns["text"] = kind.meaning("text")
    elif kind.word == "alpaca":
        conversion.differs(kind, f"{_OWN_TEMPLATE}, and not in Alpaca's prompt")
    elif kind.word not in ("chat_template", "sharegpt", "chat_template.default"):
        what = f"moro has no {shortened(kind.text, 50)}"
        conversion.leave(kind, f"{what}: it goes by the columns (dataset.columns), and `moro data` shows how")
