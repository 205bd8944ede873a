"""Every setting, with its type, bounds and default."""

import math
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator
from pydantic_core import PydanticCustomError

Auto = Literal["auto"]
Container = Literal["jsonl", "json", "csv", "tsv", "txt", "markdown", "parquet"]
Shape = Literal["text", "prompt_completion", "messages", "alpaca", "sharegpt"]
Objective = Literal["sft", "dpo", "kto"]
AUTOMATIC_LEARNING_RATES = {
    "sft": {"lora": 2e-4, "none": 2e-5},
    "dpo": {"lora": 5e-6, "none": 5e-7},
    "kto": {"lora": 5e-6, "none": 1e-6},
}
AUTOMATIC_BATCH_SIZE = 4
DEFAULT_NEW_TOKENS = 128
DEVICES = ("auto", "cpu", "mps", "cuda")
HUB_PREFIXES = ("hf://datasets/", "hf:")
_FEWEST_VALIDATIONS, _MOST_VALIDATIONS, _LONGEST_VALIDATION_INTERVAL = 4, 10, 100


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise PydanticCustomError("number_type", "Input should be a number")
    return value


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _one_token_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) and "," not in value else value  # with commas, several are meant


def _one_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str | int | float) else value


def _none_as_empty(value: Any) -> Any:
    return [] if value in ("none", ["none"]) else _as_list(value)


_Number = BeforeValidator(_not_a_boolean)
Count = Annotated[int, Field(ge=1, le=2**31), _Number]
Whole = Annotated[int, Field(ge=0, le=2**32 - 1), _Number]
Positive = Annotated[float, Field(gt=0, le=1e12), _Number]
NonNegative = Annotated[float, Field(ge=0), _Number]
Fraction = Annotated[float, Field(ge=0, lt=1), _Number]
Name = Annotated[str, Field(min_length=1, pattern=r"^[^\x00]*$")]
Names = Annotated[list[Name], Field(min_length=1), BeforeValidator(_as_list)]
AnyNames = Annotated[list[Name], BeforeValidator(_as_list)]
Weight = Annotated[float, Field(gt=0, le=1000), _Number]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)


class ProjectSettings(Section):
    name: Name | None = None
    seed: Whole = 42

    @field_validator("name")
    @classmethod
    def _usable_as_folder(cls, name: str | None) -> str | None:
        if name and ("/" in name or name in {".", ".."}):
            raise PydanticCustomError("folder_name", "Input should be usable as a folder's name, without /")
        return name


class ModelSettings(Section):
    name: Name
    revision: Name | None = None
    quantization: Literal["none", "nf4", "int8"] = "none"
    trust_remote_code: bool = False
    chat_template: Name | None = None
    special_tokens: Annotated[list[Name], BeforeValidator(_one_token_as_list)] = []
    offload: bool | Auto = "auto"


class Columns(Section):
    """Which of the file's columns plays which part."""

    text: Name | None = None
    prompt: Name | None = None
    completion: Name | None = None
    system: Name | None = None
    messages: Name | None = None
    input: Name | None = None
    history: Name | None = None
    tools: Name | None = None
    label: Name | None = None
    rejected: Name | None = None


class DatasetSettings(Section):
    source: Names
    subset: Name | None = None
    split: Annotated[str, Field(pattern=r"^[\w.-]+$")] = "train"
    format: Literal["auto", Container, Shape] = "auto"
    encoding: Name = "auto"
    columns: Columns = Field(default_factory=Columns)
    ignore_columns: AnyNames = []
    max_broken_ratio: Annotated[NonNegative, Field(le=1)] = 0.01
    max_seq_length: Annotated[Count, Field(ge=2)] | None = None
    validation_ratio: Fraction = 0.02
    validation_source: Names | None = None
    deduplicate: bool = False
    max_samples: Count | None = None
    weights: Annotated[list[Weight], BeforeValidator(_one_as_list)] | None = None
    system_prompt: Name | None = None
    train_on_prompt: bool = False
    exclude: AnyNames = []

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "".encode("ascii" if encoding == "auto" else encoding)
        except (LookupError, UnicodeError):
            raise PydanticCustomError("encoding", "Input should be auto, or a name such as utf-8 or cp1252") from None
        return encoding


class AdapterSettings(Section):
    type: Literal["lora", "none"] = "lora"
    r: Count = 16
    alpha: Positive = 32.0
    dropout: Fraction = 0.0
    target_modules: Auto | Names = Field(default="auto", union_mode="left_to_right")
    bias: Literal["none", "all", "lora_only"] = "none"
    modules_to_save: AnyNames = []
    use_dora: bool = False
    use_rslora: bool = False
    start_from: Name | None = None


class TrainingSettings(Section):
    objective: Objective = "sft"
    beta: Positive = 0.1
    output_dir: Name = "runs"
    checkpoint_dir: Name | None = None
    device: str = "auto"
    batch_size: Count | Auto = "auto"
    gradient_accumulation_steps: Count = 4
    micro_batch_tokens: Count | Auto = "auto"
    fast_paths: bool = True
    learning_rate: Positive | Auto = "auto"
    lr_scheduler: Literal["cosine", "linear", "constant"] = "cosine"
    warmup_ratio: Annotated[NonNegative, Field(le=1)] = 0.03
    warmup_steps: Whole | None = None
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative = 1.0
    optimizer: Literal["adamw_torch", "adamw_8bit", "paged_adamw_8bit"] = "adamw_torch"
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    gradient_checkpointing: bool = False
    deterministic: bool = False
    epochs: Positive = 1.0
    max_steps: Count | None = None
    logging_steps: Count = 1
    save_steps: Count = 100
    save_minutes: Positive = 4.0
    eval_steps: Count | Auto = "auto"
    early_stopping_patience: Count | None = None
    keep_checkpoints: Count = 3
    report_to: Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], BeforeValidator(_none_as_empty)] = []

    @field_validator("device")
    @classmethod
    def _known_device(cls, device: str) -> str:
        if device not in DEVICES and not (device.startswith("cuda:") and device[5:].isdecimal()):
            raise PydanticCustomError("device", "Input should be auto, cpu, mps or cuda:N")
        return device

    @property
    def counted_batch_size(self) -> int:
        """What `batch_size` counts as in the effective batch."""
        return AUTOMATIC_BATCH_SIZE if self.batch_size == "auto" else self.batch_size

    @property
    def effective_batch(self) -> int:
        return self.counted_batch_size * self.gradient_accumulation_steps

    def most_rows(self, rows: int = 0) -> int:
        """Return how many rows a micro-batch may have. A pair is two, and clamping can give a step more `rows`."""
        per_sample = 2 if self.objective == "dpo" else 1
        return (
            max(per_sample * self.effective_batch, rows) if self.batch_size == "auto" else per_sample * self.batch_size
        )

    def total_steps(self, steps_per_epoch: int) -> int:
        return self.max_steps or max(1, math.ceil(round(self.epochs * steps_per_epoch, 6)))

    def validation_interval(self, total_steps: int, held_out_rows: int) -> int:
        """Return the steps between two validations. A short run gets a curve, of fewer points where they are costly."""
        if self.eval_steps != "auto":
            return self.eval_steps
        affordable = total_steps * self.effective_batch // (2 * max(1, held_out_rows))
        validations = min(_MOST_VALIDATIONS, max(_FEWEST_VALIDATIONS, affordable))
        return min(_LONGEST_VALIDATION_INTERVAL, math.ceil(total_steps / validations))


class EvaluationSettings(Section):
    prompts: Annotated[Whole, Field(le=64)] = 3
    max_new_tokens: Count = DEFAULT_NEW_TOKENS


class MemorySettings(Section):
    vram_gb: Positive | Auto = "auto"
    safety_margin_mb: Whole = 1024

    @property
    def declared_mb(self) -> float | None:
        return None if self.vram_gb == "auto" else self.vram_gb * 1024


class HealingSettings(Section):
    enabled: bool = True
    spike_factor: Annotated[float, Field(gt=1, le=1e12), _Number] = 3.0
    spike_floor: NonNegative = 0.5
    lr_backoff: Annotated[Positive, Field(le=1)] = 0.8
    clamp: Literal["window", "truncate"] = "window"
    clamp_percentile: Annotated[Positive, Field(le=100)] = 95.0
    certify_after: Whole = 5
    max_rollbacks: Whole = 5
    exact_rungs: bool = True
    max_wait_minutes: Annotated[NonNegative, Field(le=1e9)] = 720.0


class HealthSettings(Section):
    max_temperature: Annotated[Positive, Field(ge=40)] | Auto = "auto"
    audit_share: Annotated[NonNegative, Field(le=1)] = 0.005


class ClusterSettings(Section):
    heartbeat_timeout: Annotated[Positive, Field(ge=1)] = 30.0
    max_restarts: Whole = 10
    recovery: Literal["replace", "elastic", "restart"] = "replace"
    collective_timeout: Positive = 300.0
    sharding: Literal["auto", "none", "full"] = "auto"


class NotifySettings(Section):
    # They hold secrets, so no dump of the settings has them.
    urls: AnyNames = Field(default=[], exclude=True, repr=False)


class Settings(Section):
    project: ProjectSettings = Field(default_factory=ProjectSettings)
    model: ModelSettings
    dataset: DatasetSettings
    adapter: AdapterSettings = Field(default_factory=AdapterSettings)
    training: TrainingSettings = Field(default_factory=TrainingSettings)
    evaluation: EvaluationSettings = Field(default_factory=EvaluationSettings)
    memory: MemorySettings = Field(default_factory=MemorySettings)
    healing: HealingSettings = Field(default_factory=HealingSettings)
    health: HealthSettings = Field(default_factory=HealthSettings)
    cluster: ClusterSettings = Field(default_factory=ClusterSettings)
    notify: NotifySettings = Field(default_factory=NotifySettings)

    @property
    def automatic_learning_rate(self) -> float:
        return AUTOMATIC_LEARNING_RATES[self.training.objective][self.adapter.type]

    @property
    def learning_rate(self) -> float:
        return self.automatic_learning_rate if self.training.learning_rate == "auto" else self.training.learning_rate

    def learning_rate_at(self, step: int, total_steps: int) -> float:
        """Return the scheduled learning rate. It is never zero, so that the first and the last step train too."""
        warm_up = self.training.warmup_steps
        if warm_up is None:
            warm_up = math.ceil(round(self.training.warmup_ratio * total_steps, 6))
        if step <= warm_up:
            return self.learning_rate * step / warm_up
        done = (step - warm_up - 1) / (total_steps - warm_up)
        share = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.learning_rate * share[self.training.lr_scheduler]

    def flat(self) -> dict[str, Any]:
        """Return every value under its `section.key`."""
        return {f"{name}.{key}": value for name, section in self.model_dump().items() for key, value in section.items()}


def known_keys(section: type[BaseModel] = Settings, prefix: str = "") -> list[str]:
    """Return the dotted name of every section and setting."""
    keys = []
    for name, field in section.model_fields.items():
        keys.append(prefix + name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, Section):
            keys += known_keys(field.annotation, f"{prefix}{name}.")
    return keys
