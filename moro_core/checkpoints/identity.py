"""Whether a run may go on from a checkpoint: the model, the data and the mathematics have to be the same."""

from pathlib import Path
from typing import Any

import msgspec

from moro_core.config.changes import IMPLIED_BY_OLDER_CHECKPOINTS
from moro_core.errors import BadInput

WAYS_OUT = "Undo the change, choose another --run-dir, or start again with --resume-from-checkpoint never."


class Identity(msgspec.Struct):
    """What a run must share with a checkpoint to go on from it."""

    settings: dict[str, Any]
    data: list[tuple[str, str]]  # each file's name and SHA-256
    model_name: str
    model: str = ""  # a fingerprint of its weights; empty until they are loaded
    tokens: str = ""  # a fingerprint of the samples; empty until they are tokenized
    reader: str = ""  # the version of the code that made them
    reading: dict[str, Any] = {}  # the settings that it was given
    tokenizer: str = ""  # a fingerprint that no upgrade of moro changes
    samples: str = ""  # of a script: a fingerprint of a few; empty if they cannot be read twice alike
    # A run keeps the files and the layers that it began with, whatever a later release would choose.
    is_of_the_first_release: bool = True  # whose checkpoints lack this field
    lora: dict[str, Any] | None = None  # the options that peft was given; None until the model is loaded


class CannotResume(BadInput):
    """The run differs from its checkpoint. `changes` says how."""

    def __init__(self, checkpoint: Path, changes: list[str]) -> None:
        super().__init__("\n".join([f"Cannot resume from {checkpoint}:", *(f"  {each}" for each in changes), WAYS_OUT]))
        self.changes = changes


def differences(saved: Identity, now: Identity) -> list[str]:
    """Return a sentence for each setting that differs."""
    return [
        f"{key} went from {_in_words(was)} to {_in_words(now.settings.get(key))}"
        for key, was in (IMPLIED_BY_OLDER_CHECKPOINTS | saved.settings).items()
        if now.settings.get(key) != was
    ]


def _in_words(value: Any) -> str:
    return "not set" if value is None else str(value)


def refuse_changes(saved: Identity, now: Identity, checkpoint: Path) -> None:
    """Raise `CannotResume` if a run differs from a checkpoint, as far as `now` is known yet."""
    changes = differences(saved, now)
    if [checksum for _, checksum in saved.data] != [checksum for _, checksum in now.data]:
        differing = sorted({name for name, _ in set(saved.data) ^ set(now.data)})
        has_both = now.settings.get("dataset.validation_source") == "set"
        keys = "dataset.source or dataset.validation_source" if has_both else "dataset.source"
        changes.append(f"the data ({keys}) has changed: {', '.join(differing) or 'the order of its files'}")
    if now.model and now.model != saved.model:
        changes.append(f"the weights of model.name ({now.model_name}) are not those it began with ({saved.model_name})")
    if now.samples and saved.samples not in ("", now.samples):
        changes.append("the training data has changed")
    has_another_tokenizer = saved.tokenizer not in ("", now.tokenizer)
    is_the_users_doing = now.reader == saved.reader or now.reading != saved.reading or has_another_tokenizer
    if not changes and now.tokens and saved.tokens not in ("", now.tokens) and is_the_users_doing:
        changes.append(
            "the data gives other tokens: dataset.format, dataset.encoding, dataset.ignore_columns, "
            "model.chat_template, or the model's tokenizer or chat template has changed"
        )
    if changes:
        raise CannotResume(checkpoint, changes)
