"""What the keys of a LLaMA-Factory config, and of its dataset_info.json, mean in moro."""

from dataclasses import dataclass
from pathlib import Path

from moro_core.config.convert.conversion import Conversion, Entry, FromRowCounts, Keys
from moro_core.config.convert.datasets import Dataset, carry_datasets, carry_validation_size, check_message_names
from moro_core.config.convert.training import carry_objective, carry_the_rest, leave_lora_keys
from moro_core.config.names import LLAMA_FACTORY, instead_of
from moro_core.config.sources import shortened
from moro_core.errors import BadInput

NAME = "LLaMA-Factory"
MARKS = frozenset(
    {"stage", "finetuning_type", "template", "dataset_dir", "cutoff_len", "lora_rank", "lora_target", "val_size"}
)
_DEFAULTS = {
    "dataset.max_seq_length": 2048,
    "training.batch_size": 8,
    "training.gradient_accumulation_steps": 1,
    "training.learning_rate": 5e-5,
    "training.lr_scheduler": "linear",
    "training.warmup_ratio": 0,
    "training.epochs": 3,
}
_DEFAULT_RANK = 8
_QUANTIZATIONS = {"4": "nf4", "8": "int8", "none": "none"}
_AS_IN_MORO = {
    "quantization_method": ("bnb", "bitsandbytes"),
    "quantization_type": ("nf4",),
    "mix_strategy": ("concat",),
}
_COLUMNS = {
    "prompt": "prompt",
    "query": "input",
    "response": "completion",
    "history": "history",
    "messages": "messages",
    "system": "system",
    "tools": "tools",
    "kto_tag": "label",
    "chosen": "completion",
    "rejected": "rejected",
}
_TAGS = {"observation_tag": "tool", "function_tag": "call"}  # the others are moro's word with _tag
_CATALOGUE = "dataset_info.json"


def convert(conversion: Conversion, keys: Keys) -> None:
    """Carry over what moro has. The keys that remain in `keys` have no counterpart."""
    stage = keys.pop("stage", None)
    if stage and stage.word not in ("sft", "pt"):
        _carry_stage(conversion, stage, keys)
    if (trains := keys.pop("do_train", None)) and not conversion.is_on(trains):
        conversion.leave(trains, "this file is for `moro train`, which always trains")
    for name, values in _AS_IN_MORO.items():
        if name in keys and keys[name].word in values:
            del keys[name]
    _carry_data(conversion, keys, is_plain_text=stage is not None and stage.word == "pt")
    if model := keys.pop("model_name_or_path", None):
        conversion.carry(conversion.folder_or_hub_name(model), "model.name")
    _carry_adapter(conversion, keys)
    if bits := keys.pop("quantization_bit", None):
        conversion.carry(bits.meaning(_QUANTIZATIONS.get(bits.word, bits.value)), "model.quantization")
    if template := keys.pop("template", None):
        what = f"{shortened(template.text, 50)} is one of LLaMA-Factory's templates"
        conversion.leave(template, f"{what}. {instead_of('template')}")
    if lists := [keys.pop(name) for name in list(keys) if LLAMA_FACTORY.get(name) == "model.special_tokens"]:
        conversion.carry(lists[0].meaning([token for each in lists for token in _split(each)]), "model.special_tokens")
    if disabled := keys.pop("disable_gradient_checkpointing", None):
        keys["gradient_checkpointing"] = disabled.meaning(not conversion.is_on(disabled))
    _carry_trackers(conversion, keys.pop("report_to", None))
    carry_the_rest(conversion, keys, LLAMA_FACTORY, _DEFAULTS)


def _carry_stage(conversion: Conversion, stage: Entry, keys: Keys) -> None:
    carry_objective(conversion, stage, keys.pop("pref_beta", None))
    if stage.word == "dpo" and (loss := keys.pop("pref_loss", None)) and loss.word != "sigmoid":
        conversion.leave(loss, "moro has only DPO's own loss, which is sigmoid, and this file trains with that")


def _split(entry: Entry) -> list[str]:
    """Return the names in a list, which LLaMA-Factory writes with commas."""
    if isinstance(entry.value, list):
        return [each.text for each in entry.as_list()]
    return [name.strip() for name in str(entry.value).split(",") if name.strip()]


def _carry_adapter(conversion: Conversion, keys: Keys) -> None:
    kind = keys.pop("finetuning_type", None)
    if kind is None:
        conversion.default("adapter.type", "lora")
    elif kind.word in ("lora", "full"):
        conversion.carry(kind.meaning("lora" if kind.word == "lora" else "none"), "adapter.type")
    else:
        what = f"moro has no {shortened(kind.text, 30)} training"
        conversion.leave(kind, f"{what}. This file trains LoRA, and adapter.type: none trains all weights")
        return leave_lora_keys(conversion, keys, LLAMA_FACTORY, f"it has no effect unless {kind.name} is lora")
    if kind and kind.word == "full":
        return leave_lora_keys(conversion, keys, LLAMA_FACTORY, "it has no effect without an adapter")

    makes_another = conversion.is_on(keys.pop("create_new_adapter", None))
    if start := keys.pop("adapter_name_or_path", None):
        if not makes_another and len(_split(start)) == 1:
            conversion.carry(conversion.folder_or_hub_name(start.meaning(_split(start)[0])), "adapter.start_from")
            return leave_lora_keys(conversion, keys, LLAMA_FACTORY, f"the adapter in {start.name} has its own")
        conversion.leave(start, "moro merges no adapter before it trains; name the merged model in model.name")
    return _carry_new_adapter(conversion, keys)


def _carry_new_adapter(conversion: Conversion, keys: Keys) -> None:
    if "lora_rank" not in keys:
        conversion.default("adapter.r", _DEFAULT_RANK)
    conversion.carry(keys.pop("lora_rank", None), "adapter.r")
    if "lora_alpha" not in keys and (rank := conversion.given.get("adapter.r")):
        conversion.default("adapter.alpha", 2 * float(rank.value))
    for name in ("lora_target", "additional_target"):
        if entry := keys.get(name):
            is_all = name == "lora_target" and _split(entry) == ["all"]
            keys[name] = entry.meaning("auto" if is_all else _split(entry))


def _carry_trackers(conversion: Conversion, entry: Entry | None) -> None:
    if entry is None:
        return
    known: list[str] = []
    for name in dict.fromkeys(_split(entry)):
        if name != "none" and conversion.carry(entry.meaning([*known, name]), "training.report_to"):
            known.append(name)


def _carry_data(conversion: Conversion, keys: Keys, is_plain_text: bool) -> None:
    catalogue = _Catalogue.of(conversion, keys.pop("dataset_dir", None), is_plain_text)
    names = keys.pop("dataset", None)
    training = catalogue.datasets(names)
    carry_datasets(conversion, training, catalogue.datasets(keys.pop("eval_dataset", None)))
    count = len(_split(names)) if names else 1
    if limit := keys.pop("max_samples", None):
        total = limit.meaning(limit.number * count) if limit.number else limit
        if conversion.carry(total, "dataset.max_samples") and count > 1:
            conversion.differs(limit, f"moro limits all {count} datasets together, and not each, so it is multiplied")
    carry_validation_size(conversion, keys.pop("val_size", None))
    if "mix_strategy" in keys and keys["mix_strategy"].text in ("interleave_under", "interleave_over"):
        _carry_mix(conversion, keys.pop("mix_strategy"), keys.pop("interleave_probs", None), count)
    elif shares := keys.pop("interleave_probs", None):
        conversion.leave(shares, f"it has no effect unless mix_strategy interleaves; {instead_of(shares.name)}")
    conversion.comments["dataset.max_seq_length"] = "a longer row is cut into windows, and not truncated"


def _carry_mix(conversion: Conversion, strategy: Entry, probabilities: Entry | None, count: int) -> None:
    """Turn each dataset's share of an epoch into a weight for its rows, once they are counted."""
    shares = [strategy.meaning(each).number or 0 for each in _split(probabilities)] if probabilities else [1.0] * count

    def weights(rows: list[int]) -> list[float] | None:
        if len(rows) != count:
            return None
        per_row = [share / size for share, size in zip(shares, rows, strict=True)]
        # An epoch ends when the first dataset has run out, or the last.
        once = max(per_row) if strategy.text == "interleave_under" else min(per_row)
        return [float(f"{each / once:.4g}") for each in per_row]

    by_hand = "set dataset.weights in proportion to each source's share divided by its rows"
    if probabilities and (len(shares) != count or min(shares, default=0) <= 0):
        conversion.leave(probabilities, "it should be one number above 0 for each dataset")
        conversion.leave(strategy, by_hand)
    else:
        conversion.waiting.append(FromRowCounts(probabilities or strategy, "dataset.weights", weights, by_hand))


@dataclass
class _Catalogue:
    """The datasets that dataset_info.json describes."""

    conversion: Conversion
    is_plain_text: bool
    descriptions: Keys | None  # None: each name is that of a dataset on the Hub
    folder: Path = Path()
    why_missing: str = ""

    @classmethod
    def of(cls, conversion: Conversion, named: Entry | None, is_plain_text: bool) -> "_Catalogue":
        folder = named.text if named else "data"
        if folder == "ONLINE":
            return cls(conversion, is_plain_text, None)
        if not (path := conversion.find(f"{folder}/{_CATALOGUE}")):
            if named:
                conversion.leave(named, f"there is no {_CATALOGUE} in it on this machine")
            return cls(conversion, is_plain_text, {}, why_missing=f"{shortened(folder)}/{_CATALOGUE} is not here")
        try:
            descriptions = Entry.of_file(path).keys()
        except BadInput as problem:
            return cls(conversion, is_plain_text, {}, why_missing=str(problem).rstrip("."))
        return cls(conversion, is_plain_text, descriptions, path.parent, f"{path} does not describe it")

    def datasets(self, names: Entry | None) -> list[Dataset]:
        if names is None:
            return []
        if self.descriptions is None:
            return [Dataset(names, [f"hf:{name}"]) for name in _split(names)]
        for name in _split(names):
            if name not in self.descriptions:
                fix = f"Name its file in {LLAMA_FACTORY[names.name]}"
                self.conversion.leave(names, f"{shortened(name)} is not known, since {self.why_missing}. {fix}")
        described = [self.descriptions[name] for name in _split(names) if name in self.descriptions]
        return [dataset for entry in described if (dataset := self._dataset(entry))]

    def _dataset(self, entry: Entry) -> Dataset | None:
        conversion, keys = self.conversion, entry.keys()
        if hub := keys.pop("hf_hub_url", None):
            source = f"hf:{hub.text}"
            for name in ("ms_hub_url", "om_hub_url"):  # the same data on other hubs
                keys.pop(name, None)
        elif file := keys.pop("file_name", None):
            source = str(self.folder / file.text)
        else:
            conversion.leave_all({"": entry}, "moro reads files and the Hugging Face Hub; download the data")
            return None
        dataset = Dataset(entry, [source], keys.pop("subset", None), keys.pop("split", None))
        if "formatting" in keys and keys["formatting"].text in ("alpaca", "sharegpt", "openai"):
            del keys["formatting"]  # moro tells by the columns
        if "training.objective" in conversion.given:
            keys.pop("ranking", None)  # which says that its rows are pairs
        if "columns" in keys and (columns := keys["columns"].keys()):
            del keys["columns"]
            parts = {"prompt": "text"} if self.is_plain_text else _COLUMNS
            dataset.columns = {part: columns.pop(name) for name, part in parts.items() if name in columns}
            conversion.leave_all(columns, "moro trains on no such column")
        if "tags" in keys and (tags := keys["tags"].keys()):
            del keys["tags"]
            check_message_names(conversion, {_TAGS.get(tag, tag.removesuffix("_tag")): tags[tag] for tag in tags})
        if count := keys.pop("num_samples", None):
            conversion.leave(count, "dataset.weights sets how much of a source an epoch trains")
        conversion.leave_all(keys)
        return dataset
