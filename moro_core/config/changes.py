"""Which settings may change in a running trainer, and which between one start and the next."""

from collections.abc import Iterable, Mapping
from typing import Any

from moro_core.config.adapters import checksum_of
from moro_core.config.resolve import validate
from moro_core.config.settings import Settings, known_keys
from moro_core.config.sources import Given, from_mapping
from moro_core.errors import BadInput

LIVE_KEYS = (
    "training.learning_rate",
    "training.logging_steps",
    "training.save_steps",
    "training.save_minutes",
    "training.eval_steps",
    "training.keep_checkpoints",
    *(key for key in known_keys() if key.startswith(("memory.", "healing.", "health."))),
)

# Together with the data's and the model's content, these decide every gradient.
_MATHEMATICS = (
    "project.seed",
    "model.quantization",
    "model.chat_template",
    "model.special_tokens",
    "dataset.columns",
    "dataset.max_seq_length",
    "dataset.validation_ratio",
    "dataset.validation_source",
    "dataset.deduplicate",
    "dataset.max_samples",
    "dataset.weights",
    "dataset.system_prompt",
    "dataset.train_on_prompt",
    "training.objective",
    "training.lr_scheduler",
    "training.warmup_ratio",
    "training.warmup_steps",
    "training.weight_decay",
    "training.max_grad_norm",
    "training.optimizer",
    "training.precision",
    *(key for key in known_keys() if key.startswith("adapter.")),
)
# A script's flags may set the first. The others describe it, and all the rest says nothing about its run.
FOR_SCRIPTS = (
    *("memory.", "healing.", "health.", "notify.", "training.save_", "training.keep_"),
    *("cluster.heartbeat_timeout", "cluster.max_restarts"),
)
OF_SCRIPTS = (
    *FOR_SCRIPTS,
    *("project.name", "model.name", "adapter.type", "training.output_dir", "training.learning_rate"),
    *("training.batch_size", "training.gradient_", "training.max_steps", "training.logging_steps"),
)
IMPLIED_BY_OLDER_CHECKPOINTS: dict[str, Any] = {
    "adapter.bias": "none",
    "training.objective": "sft",
    **dict.fromkeys(("model.chat_template", "dataset.validation_source", "adapter.start_from"), "not set"),
    **dict.fromkeys(("dataset.max_samples", "dataset.weights", "dataset.system_prompt", "training.warmup_steps")),
    **dict.fromkeys(("dataset.train_on_prompt", "adapter.use_dora", "adapter.use_rslora"), False),
    **{key: [] for key in ("model.special_tokens", "adapter.modules_to_save")},
}
_EFFECTIVE_BATCH = "training.batch_size x training.gradient_accumulation_steps"


def check_live(settings: Settings, given: Iterable[Given]) -> dict[str, Any]:
    """Return the typed values of a change to a running trainer, or raise `BadInput` if any part cannot be applied."""
    wanted = {item.key: item for item in given}
    for key in wanted:
        if key not in LIVE_KEYS and key in known_keys():
            raise BadInput(f"{key} cannot change during a run. These can: {', '.join(LIVE_KEYS)}.")
    current = {item.key: item for item in from_mapping(settings.flat(), "the run")}
    changed = validate(current | wanted).flat()
    return {key: changed[key] for key in wanted}


def apply_changes(settings: Settings, changes: Mapping[str, Any]) -> None:
    """Change `settings` in place: the parts of a trainer hold its sections, and see the new values at once."""
    for key, value in changes.items():
        section, name = key.split(".")
        setattr(getattr(settings, section), name, value)


def mathematics(settings: Settings) -> dict[str, Any]:
    """Return the settings that a resumed run must share with its checkpoint."""
    flat = settings.flat() | {"dataset.columns": settings.dataset.columns.model_dump(exclude_none=True)}
    # Files may move. What they hold is compared apart, or here by a checksum.
    flat |= {key: "set" if flat[key] else "not set" for key in ("dataset.validation_source", "model.chat_template")}
    start = settings.adapter.start_from
    flat["adapter.start_from"] = f"an adapter with the checksum {checksum_of(start)[:12]}" if start else "not set"
    keys = _MATHEMATICS if settings.training.objective == "sft" else (*_MATHEMATICS, "training.beta")
    return {key: flat[key] for key in keys} | {_EFFECTIVE_BATCH: settings.training.effective_batch}
