"""What moro suggests for a key that is not a setting."""

import dataclasses

import pytest

from moro_core.config.names import SETTING_OF
from moro_core.config.settings import known_keys
from moro_core.config.sources import SECTIONS
from moro_core.config.suggestions import not_a_setting, suggestion


@pytest.mark.parametrize(
    ("key", "meant"),
    [
        ("dataset.eval_source", "dataset.validation_source"),
        ("training.learing_rate", "training.learning_rate"),
        ("training.learningRate", "training.learning_rate"),
        ("training.learning-rate", "training.learning_rate"),
        ("training.learningrate", "training.learning_rate"),
        ("training.epoch", "training.epochs"),
        ("training.num_train_epoch", "training.epochs"),
        ("training.batch_sise", "training.batch_size"),
        ("training.micro_batch_size", "training.batch_size"),
        ("training.save_total_limit", "training.keep_checkpoints"),
        ("training.cutoff_len", "dataset.max_seq_length"),
        ("trainig.epochs", "training.epochs"),
        ("lora.r", "adapter.r"),
        ("adapter.use_lora", "adapter.type"),
        ("model.path", "model.name"),
        ("model.nmae", "model.name"),
        ("dataset.path", "dataset.source"),
        ("dataset.messages", "dataset.columns.messages"),
        ("dataset.columns.promt", "dataset.columns.prompt"),
    ],
)
def test_a_slip_or_another_tools_name_leads_to_the_setting(key, meant):
    assert suggestion(key) == meant


@pytest.mark.parametrize(
    "key",
    [
        "training.eval_batch_size",
        "training.per_device_eval_batch_size",
        "training.lr_scheduler_kwargs",
        "training.min_learning_rate",
        "training.min_steps",
        "training.save_epochs",
        "training.warmup_epochs",
        "dataset.test_source",
        "dataset.min_seq_length",
        "dataset.revision",
        "dataset.name",
        "model.type",
        "model.weights",
        "adapter.use_vera",
        "adapter.exclude_modules",
        "notify.enabled",
        "validation.batch_size",
    ],
)
def test_a_key_with_another_meaning_gets_no_suggestion(key):
    assert "Did you mean" not in not_a_setting(key)


def test_a_known_name_without_a_counterpart_is_told_the_moro_way():
    assert "training.eval_steps" in not_a_setting("training.evals_per_epoch")


def test_every_other_name_stands_for_a_setting():
    assert set(SETTING_OF.values()) <= set(known_keys()) - SECTIONS


@pytest.mark.parametrize(
    ("library", "arguments"), [("transformers", "TrainingArguments"), ("trl", "SFTConfig"), ("peft", "LoraConfig")]
)
def test_no_argument_of_a_library_is_taken_for_a_slip(library, arguments):
    for field in dataclasses.fields(getattr(pytest.importorskip(library), arguments)):
        for section in SECTIONS:
            meant = suggestion(f"{section}.{field.name}")
            assert meant in (None, SETTING_OF.get(field.name)) or meant.endswith(f".{field.name}")
