"""What to say about a key that is not a setting."""

from moro_core.config.settings import known_keys
from moro_core.text import did_you_mean, nearest, without_urls

_KEYS = known_keys()
# What transformers, TRL and peft call the same things.
_OTHER_NAMES = {
    "lr": "training.learning_rate",
    "num_train_epochs": "training.epochs",
    "per_device_train_batch_size": "training.batch_size",
    "max_length": "dataset.max_seq_length",
    "path": "dataset.source",
    "eval_dataset": "dataset.validation_source",
    "validation_file": "dataset.validation_source",
    "rank": "adapter.r",
    "lora_r": "adapter.r",
    "lora": "adapter",
    "bf16": "training.precision",
    "fp16": "training.precision",
    "optim": "training.optimizer",
    "load_in_4bit": "model.quantization",
    "load_in_8bit": "model.quantization",
}


def not_a_setting(key: str) -> str:
    """Say that `key` is not a setting, and which setting may be meant."""
    return f"{without_urls(key)} is not a setting.{_suggestion(key)}"


def _suggestion(key: str) -> str:
    section, _, name = key.rpartition(".")
    siblings = {known.rpartition(".")[2]: known for known in _KEYS if known.rpartition(".")[0] == section}
    anywhere = {known.rpartition(".")[2]: known for known in reversed(_KEYS)} | _OTHER_NAMES
    if name in anywhere:
        return f" Did you mean {anywhere[name]}?"
    for names in (siblings, anywhere):
        if near := nearest(name, names):
            return f" Did you mean {names[near]}?"
    return f" {section or 'The file'} takes: {', '.join(siblings)}." if siblings else did_you_mean(key, _KEYS)
