"""Config files that were written for MoroAI."""

from dataclasses import replace

from moro_core.config.sources import Given

_UNUSED = {
    "project.privacy_mode",
    "dataset.pii_scan",
    "dataset.min_quality_score",
    "dataset.eval_ratio",
    "dataset.replay_ratio",
    "dataset.domain_glossary",
    "eval",
    "release",
    "flywheel",
}
_RENAMED = {
    "adapter.lora_alpha": "adapter.alpha",
    "adapter.lora_dropout": "adapter.dropout",
    "training.max_seq_length": "dataset.max_seq_length",
}


def adopt(given: list[Given]) -> tuple[list[Given], str]:
    """Return the values of a MoroAI config under moro's names, and a notice about the rest."""
    keys = {item.key for item in given}
    renamed = {old: new for old, new in _RENAMED.items() if new not in keys}
    unused = [item.key for item in given if item.key in _UNUSED | (_RENAMED.keys() - renamed)]
    used = [replace(item, key=renamed.get(item.key, item.key)) for item in given if item.key not in unused]
    return used, f"These MoroAI settings have no effect in moro: {', '.join(unused)}" if unused else ""
