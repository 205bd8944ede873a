"""From datasets that each have their own columns and split to moro's settings, which hold for all sources."""

import math
import os
from dataclasses import dataclass, field

from moro_core.config.convert.conversion import Conversion, Entry, FromRowCounts, Keys
from moro_core.config.settings import HUB_PREFIXES

# What moro finds without being told.
USUAL_COLUMNS = {
    "text": ("text",),
    "prompt": ("prompt", "instruction", "question", "query"),
    "input": ("input", "context"),
    "completion": ("completion", "output", "response", "answer", "chosen"),
    "rejected": ("rejected",),
    "messages": ("messages", "conversations", "conversation"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools",),
    "label": ("label", "kto_tag"),
}
_USUAL_IN_A_MESSAGE = {
    "role": ("role", "from"),
    "content": ("content", "value", "text"),
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "model", "bot"),
    "tool": ("tool", "observation", "function"),
    "call": ("function_call", "tool_call"),
}
_MOST_DIGITS = 12


@dataclass
class Dataset:
    """One dataset of the other tool."""

    entry: Entry
    sources: list[str]  # as dataset.source takes them
    subset: Entry | None = None
    split: Entry | None = None
    columns: dict[str, Entry] = field(default_factory=dict)  # by the part that each plays

    @property
    def is_on_the_hub(self) -> bool:
        return self.sources[0].startswith(HUB_PREFIXES)

    @property
    def has_splits(self) -> bool:
        return self.is_on_the_hub or os.path.isdir(self.sources[0])  # noqa: PTH112 (never raises)


def carry_datasets(conversion: Conversion, training: list[Dataset], validation: list[Dataset]) -> None:
    """Carry over the sources, and the subset, the split and the columns where all datasets agree on them."""
    for dataset in (*training, *validation):
        _leave_what_files_lack(conversion, dataset)
    on_the_hub = [dataset for dataset in training if dataset.is_on_the_hub]
    _carry_if_shared(conversion, [dataset.subset for dataset in on_the_hub], "dataset.subset", default="")
    splits = [_without_slice(conversion, dataset.split) for dataset in training if dataset.has_splits]
    _carry_if_shared(conversion, splits, "dataset.split", default="train")
    validation = [dataset for dataset in validation if _can_validate_on(conversion, dataset)]
    for key, datasets in (("dataset.source", training), ("dataset.validation_source", validation)):
        if sources := [source for dataset in datasets for source in dataset.sources]:
            conversion.carry(datasets[0].entry.meaning(list(dict.fromkeys(sources))), key)
    seen = set[str]()
    for dataset in training:
        if seen.intersection(dataset.sources):
            conversion.leave(dataset.entry, "moro reads a source once; dataset.weights trains one more often")
        seen.update(dataset.sources)
    _carry_columns(conversion, [*training, *validation])


def carry_validation_size(conversion: Conversion, entry: Entry | None) -> None:
    """Carry over the size of the validation set, which both tools take as a share or as a number of rows."""
    key = "dataset.validation_ratio"
    if entry is None:
        return
    if "dataset.validation_source" in conversion.given:
        if entry.number != 0:
            conversion.leave(entry, "dataset.validation_source replaces it")
    elif (count := entry.number) and 1 < count < math.inf:
        limit = conversion.given.get("dataset.max_samples")
        most = float(limit.value) if limit else math.inf
        by_hand = f"set {key} to {count:g} divided by the number of rows"
        conversion.waiting.append(
            FromRowCounts(entry, key, lambda rows: _share(int(count), min(sum(rows), most)), by_hand)
        )
    else:
        conversion.carry(entry, key)


def check_message_names(conversion: Conversion, keys: Keys) -> None:
    """List the names of roles and of a message's fields that moro does not read. `keys` go by moro's word for each."""
    for part, entry in keys.items():
        usual = _USUAL_IN_A_MESSAGE.get(part, (part,))
        if any(name.word not in usual for name in entry.as_list()):
            conversion.leave(entry, f"moro cannot be told this name. Call it {' or '.join(usual)} in the data")


def _share(count: int, rows: float) -> float:
    """Return the shortest ratio that holds out exactly `count` rows."""
    ratios = (math.ceil(count / rows * 10**digits) / 10**digits for digits in range(1, _MOST_DIGITS))
    return next((ratio for ratio in ratios if math.floor(ratio * rows) == count), (count + 0.5) / rows)


def _leave_what_files_lack(conversion: Conversion, dataset: Dataset) -> None:
    if dataset.subset and not dataset.is_on_the_hub:
        conversion.leave(dataset.subset, "only a dataset on the Hub has subsets in moro; name the files to read")
    split = None if dataset.has_splits else _without_slice(conversion, dataset.split)
    if split and split.text != "train":  # which is what `datasets` calls a whole file
        conversion.leave(split, "moro reads a file whole")


def _without_slice(conversion: Conversion, split: Entry | None) -> Entry | None:
    if split is None or "[" not in split.text:
        return split
    conversion.leave(split, "moro takes no slice of a split; dataset.max_samples limits the rows")
    return split.meaning(split.text.partition("[")[0])


def _carry_if_shared(conversion: Conversion, entries: list[Entry | None], key: str, default: str) -> None:
    values = {entry.text if entry else default for entry in entries}
    if len(values) == 1:
        conversion.carry(next(filter(None, entries), None), key)
        return
    for entry in entries:
        if entry and entry.text != default:
            conversion.leave(entry, f"{key} holds for all sources, and they differ in it; save this one to a file")


def _can_validate_on(conversion: Conversion, dataset: Dataset) -> bool:
    if not dataset.is_on_the_hub:
        if dataset.has_splits and dataset.split and dataset.split.text != "validation":
            conversion.leave(dataset.split, "moro validates on a folder's split `validation`; name the files to read")
        return True
    subset = conversion.given.get("dataset.subset")
    has_the_subset = (dataset.subset and dataset.subset.value) == (subset and subset.value)
    if has_the_subset and dataset.split and dataset.split.text == "validation":
        return True
    reason = "on the Hub, moro validates only on the split `validation` of dataset.subset; save these rows to a file"
    for entry in filter(None, (dataset.entry, dataset.subset, dataset.split, *dataset.columns.values())):
        conversion.leave(entry, reason)
    return False


def _carry_columns(conversion: Conversion, datasets: list[Dataset]) -> None:
    layouts = [{part: entry.text for part, entry in dataset.columns.items()} for dataset in datasets]
    if datasets and all(layout == layouts[0] for layout in layouts):
        for part, entry in datasets[0].columns.items():
            conversion.carry(entry, f"dataset.columns.{part}")
        return
    for dataset in datasets:
        for part, entry in dataset.columns.items():
            if entry.text not in USUAL_COLUMNS[part]:
                reason = "dataset.columns holds for all sources, and they differ in it"
                conversion.leave(entry, f"{reason}; call this column {part} in the data")
