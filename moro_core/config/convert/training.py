"""The keys for the model, the adapter and the training that both tools treat alike."""

from collections.abc import Mapping
from typing import Any

from moro_core.config.convert.conversion import Conversion, Entry, Keys
from moro_core.config.sources import shortened

# Other names for the same mathematics.
_SAME_VALUES = {
    "training.optimizer": {
        "adamw_torch_fused": "adamw_torch",
        "adamw_hf": "adamw_torch",
        "adamw_apex_fused": "adamw_torch",
        "adamw_bnb_8bit": "adamw_8bit",
    },
    "training.lr_scheduler": {"constant_with_warmup": "constant"},
}


def carry_objective(conversion: Conversion, entry: Entry, beta: Entry | None) -> None:
    """Carry over a kind of training other than the supervised one, if moro has it."""
    if entry.word in ("dpo", "kto"):
        conversion.carry(entry.meaning(entry.word), "training.objective")
        conversion.carry(beta, "training.beta")
        return
    leave_objective(conversion, entry)
    if beta:
        conversion.leave(beta, "it has no effect on supervised fine-tuning")


def leave_objective(conversion: Conversion, entry: Entry) -> None:
    """List a kind of training that moro does not have."""
    what = shortened(entry.text, 30)
    conversion.leave(
        entry, f"moro has no {what} training. This file does supervised fine-tuning, which is not the same"
    )


def carry_the_rest(conversion: Conversion, keys: Keys, names: Mapping[str, str], defaults: Mapping[str, Any]) -> None:
    """Carry over each remaining key that has a setting in `names`, and then the tool's `defaults`."""
    _carry_precision(conversion, keys, names)
    _carry_warm_up(conversion, keys, names)
    if (steps := keys.get("max_steps")) and steps.number is not None and steps.number <= 0:
        del keys["max_steps"]  # it means no limit
    if (folder := keys.get("output_dir")) and folder.text:
        keys["output_dir"] = folder.meaning(conversion.absolute(folder.text))
        conversion.comments["training.output_dir"] = "each run gets a folder in it"

    named = {names[name] for name in keys if name in names}
    for name in [name for name in keys if name in names]:
        entry, key = keys.pop(name), names[name]
        if key in _SAME_VALUES and entry.word:
            entry = entry.meaning(entry.word)
        if same := _SAME_VALUES.get(key, {}).get(entry.text):
            conversion.comments[key] = f"the same mathematics as {entry.text}"
        conversion.carry(entry.meaning(same) if same else entry, key)
    if "training.warmup_steps" in conversion.given:
        named.add("training.warmup_ratio")
    for key, value in defaults.items():
        if key not in named and key not in conversion.given:
            conversion.default(key, value)


def leave_lora_keys(conversion: Conversion, keys: Keys, names: Mapping[str, str], reason: str) -> None:
    """List the keys that describe a new adapter, for a run that makes none."""
    for name in [name for name in keys if names.get(name, "").startswith("adapter.")]:
        conversion.leave(keys.pop(name), reason)


def _carry_precision(conversion: Conversion, keys: Keys, names: Mapping[str, str]) -> None:
    switches = {name: keys.pop(name) for name in list(keys) if names.get(name) == "training.precision"}
    bf16 = switches.get("bf16")
    if bf16 and bf16.word == "auto":
        del switches["bf16"]
    if bf16 and bf16.word == "full":  # Axolotl's word for bf16 in validations too
        switches["bf16"] = bf16.meaning("true")
    chosen = [
        entry.meaning("bf16" if "bf" in name else "fp16") for name, entry in switches.items() if conversion.is_on(entry)
    ]
    if chosen:
        first = min(chosen, key=lambda entry: entry.text != "bf16")
        conversion.carry(first, "training.precision")
        for entry in chosen:
            if entry.value != first.value:
                conversion.leave(entry, f"{first.name} is on too, and counts")
    elif bf16:
        conversion.carry(bf16.meaning("auto" if bf16.word == "auto" else "fp32"), "training.precision")


def _carry_warm_up(conversion: Conversion, keys: Keys, names: Mapping[str, str]) -> None:
    steps, ratio = keys.pop("warmup_steps", None), keys.pop("warmup_ratio", None)
    scheduler = next((entry for name, entry in keys.items() if names.get(name) == "training.lr_scheduler"), None)
    if scheduler and scheduler.word == "constant":  # transformers' has no warm-up, and moro's has
        conversion.carry(scheduler.meaning(0), "training.warmup_ratio")
        for entry in (steps, ratio):
            if entry and entry.number != 0:
                conversion.leave(entry, f"the constant schedule of {conversion.tool} has no warm-up")
    elif steps and (steps.number != 0 or not ratio):
        is_a_share = steps.number is not None and 0 < steps.number < 1
        conversion.carry(steps, "training.warmup_ratio" if is_a_share else "training.warmup_steps")
        if ratio:
            conversion.leave(ratio, "warmup_steps is given too, and counts")
    else:
        conversion.carry(ratio, "training.warmup_ratio")
