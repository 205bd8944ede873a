"""Given values in, checked `Settings` out, or a message that names each value that is wrong."""

import os
import re
import reprlib
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import tomli_w
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from moro_core.config.adapters import INHERITED_SETTINGS, settings_of
from moro_core.config.settings import HUB_PREFIXES, Settings, known_keys
from moro_core.config.sources import SECTIONS, Given
from moro_core.config.suggestions import not_a_setting
from moro_core.errors import BadInput
from moro_core.text import counted, did_you_mean

_KEYS = known_keys()
_MOST_PROBLEMS_TOLD = 20
# Stand-ins, for whatever can do without.
UNNAMED_MODEL, UNNAMED_DATA = (Given(key, "unnamed", "", Path("/")) for key in ("model.name", "dataset.source"))
_REQUIRED = {
    "model.name": "No model is named. Set model.name in the config file, or pass --model or --model-size.",
    "dataset.source": "No data is named. Set dataset.source in the config file, or pass --data or --data-dir.",
}
_HINTS = {  # for the values that other trainers take
    "model.special_tokens": ' Write a list, such as ["<|user|>", "<|end|>"]. moro needs no pad token.',
    "dataset.split": " To take a part of a split, set dataset.max_samples.",
    "dataset.weights": " Write a list, such as [1, 3].",
    "adapter.type": " For QLoRA, set model.quantization to nf4. For DoRA, set adapter.use_dora.",
    "training.warmup_steps": " For a share of the steps, set training.warmup_ratio.",
}


def resolve(given: Iterable[Given]) -> Settings:
    """Turn given values into checked settings.

    Later values replace earlier ones. Paths come out absolute, and the project named.
    """
    latest = {item.key: item for item in given}
    # The default runs/ lies beside the config file, like the paths that are written in it.
    home = next((item.base for item in latest.values()), Path.cwd())

    def absolute(key: str, path: str) -> str:
        return os.path.normpath((latest[key].base if key in latest else home) / os.path.expanduser(path))  # noqa: PTH111

    def located(key: str, sources: list[str]) -> list[str]:
        return [source if source.startswith(HUB_PREFIXES) else absolute(key, source) for source in sources]

    def path_or_name(key: str, name: str, exists: Callable[[str], bool] = os.path.isdir) -> str:
        is_a_path = name.startswith((".", "/", "~")) or name.lower().endswith((".jinja", ".j2", ".json"))
        return absolute(key, name) if is_a_path or exists(absolute(key, name)) else name

    if (start := latest.get("adapter.start_from")) and isinstance(start.value, str) and start.value:
        latest = _starting_from(replace(start, value=path_or_name(start.key, start.value, _is_in_a_folder)), latest)
    settings = validate(latest)
    model, dataset, training = settings.model, settings.dataset, settings.training
    model.name = path_or_name("model.name", model.name)
    if model.chat_template:
        model.chat_template = path_or_name("model.chat_template", model.chat_template, os.path.exists)
    dataset.source = located("dataset.source", dataset.source)
    if dataset.validation_source:
        dataset.validation_source = located("dataset.validation_source", dataset.validation_source)
    training.output_dir = absolute("training.output_dir", training.output_dir)
    if training.checkpoint_dir:
        training.checkpoint_dir = absolute("training.checkpoint_dir", training.checkpoint_dir)
    if not settings.project.name:
        name = f"{Path(model.name).name}-{Path(settings.dataset.source[0]).stem}"
        settings.project.name = re.sub(r"[^\w.-]+", "-", name).strip("-.") or "run"
    return settings


def _is_in_a_folder(path: str) -> bool:
    return os.path.isdir(os.path.dirname(path))  # noqa: PTH112, PTH120 (never raises)


def _starting_from(start: Given, given: dict[str, Given]) -> dict[str, Given]:
    """Add the settings that an adapter brings along, where the user has given none. A run stands for its adapter."""
    if os.path.isdir(final := os.path.join(start.value, "final")) and os.path.isabs(final):  # noqa: PTH112, PTH117, PTH118
        start = replace(start, value=final)
    own = {key: item for key, item in given.items() if item.value is not None and item != UNNAMED_MODEL}
    brought = {} if own.keys() >= set(INHERITED_SETTINGS) else settings_of(start.value)
    added = {key: replace(start, key=key, value=value) for key, value in brought.items() if key not in own}
    return given | {key: item for key, item in added.items() if item.value is not None} | {start.key: start}


def validate(given: dict[str, Given], *, suggests_values: bool = True) -> Settings:
    if problems := list(islice(filter(None, map(_misplaced, given.values())), _MOST_PROBLEMS_TOLD)):
        raise BadInput("\n".join(problems))
    tree: dict[str, Any] = {"model": {}, "dataset": {}}
    for key, item in given.items():
        *sections, name = key.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
        if item.value is not None:
            branch[name] = item.value
        elif key == "adapter.type":
            branch[name] = "none"  # "no adapter" must not fall back to the default, which is LoRA
    if isinstance(tree["dataset"].get("weights"), dict):
        tree["dataset"]["weights"] = _in_the_order_of(tree["dataset"].get("source"), given["dataset.weights"])
    try:
        settings = Settings.model_validate(tree)
    except ValidationError as error:
        raise BadInput("\n".join(_wrong_values(error.errors(), given, suggests_values))) from None
    _refuse_contradictions(settings, given)
    return settings


def _in_the_order_of(sources: Any, weights: Given) -> list[Any]:
    """Return the weights of a mapping from sources, as a list. A source that it leaves out has the weight 1."""
    names = [os.path.normpath(str(each)) for each in (sources if isinstance(sources, list) else [sources])]
    by_name = {os.path.normpath(str(name)): weight for name, weight in weights.value.items()}
    if unknown := next((name for name in by_name if name not in names), None):
        raise BadInput(f"{weights.origin}: dataset.weights names {unknown}, but dataset.source does not.")
    return [by_name.get(name, 1) for name in names]


def _refuse_contradictions(settings: Settings, given: dict[str, Given]) -> None:
    dataset, adapter, training = settings.dataset, settings.adapter, settings.training
    if training.objective == "kto" and training.effective_batch == 1:
        raise BadInput(
            f"{given['training.objective'].origin}: kto compares each row with the others of its step, so an effective "
            "batch of 1 will not do. Raise training.batch_size or training.gradient_accumulation_steps."
        )
    if training.objective != "sft" and dataset.train_on_prompt:
        raise BadInput(
            f"{given['dataset.train_on_prompt'].origin}: training.objective {training.objective} judges answers, and "
            "has no use for dataset.train_on_prompt. Remove that setting."
        )
    if settings.model.quantization != "none" and adapter.type == "none":
        raise BadInput(
            f"{given['model.quantization'].origin}: quantized weights cannot be trained. "
            "Set adapter.type to lora, or model.quantization to none."
        )
    if adapter.start_from and adapter.type == "none":
        raise BadInput(
            f"{given['adapter.start_from'].origin}: adapter.start_from needs adapter.type: lora. To train all "
            "weights, merge the adapter first (`moro export RUN DIR --merge`), and name the result in model.name."
        )
    if dataset.weights is not None and len(dataset.weights) != len(dataset.source):
        raise BadInput(
            f"{given['dataset.weights'].origin}: dataset.weights has {counted(len(dataset.weights), 'weight')} for "
            f"{counted(len(dataset.source), 'source')}. Give one for each entry of dataset.source, in its order."
        )


def validate_alone(given: Iterable[Given], *, suggests_values: bool = True) -> Settings:
    """Check values that come without a model or data."""
    return validate({item.key: item for item in (UNNAMED_MODEL, UNNAMED_DATA, *given)}, suggests_values=suggests_values)


def to_toml(settings: Settings, applies: Callable[[str], bool] = lambda _key: True) -> bytes:
    sections = {
        name: {key: value for key, value in section.items() if applies(f"{name}.{key}")}
        for name, section in settings.model_dump(exclude_none=True, exclude={"notify"}).items()
    }
    return tomli_w.dumps({name: each for name, each in sections.items() if each}).encode(errors="backslashreplace")


def _misplaced(item: Given) -> str | None:
    if item.key in SECTIONS:
        first = next(key for key in _KEYS if key.startswith(f"{item.key}."))
        return f"{item.origin}: {item.key} is a section, and takes keys such as {first}."
    if item.key in _KEYS:
        return None
    return f"{item.origin}: {not_a_setting(item.key)}"


def _wrong_values(errors: list[ErrorDetails], given: dict[str, Given], suggests: bool) -> list[str]:
    expected: dict[str, list[str]] = {}
    for error in errors:  # a union reports once for each of its members
        location = ".".join(map(str, error["loc"]))
        key = max((key for key in _KEYS if f"{location}.".startswith(f"{key}.")), key=len)
        wanted = re.sub(r"^\w+ should |, unable to .*| after validation.*", "", error["msg"])
        expected.setdefault(key, []).append(wanted)

    messages = []
    for key, wants in expected.items():
        if key not in given or given[key].value is None:
            messages.append(_REQUIRED[key])
            continue
        item, want = given[key], " or ".join(dict.fromkeys(wants)).replace(" or be ", " or ")
        hint = did_you_mean(item.value, re.findall(r"'(\w+)'", want)) if isinstance(item.value, str) else ""
        shown = "not shown here" if key == "notify.urls" else reprlib.repr(item.value)
        messages.append(
            f"{item.origin}: {key} is {shown}, but should {want}.{_HINTS.get(key, hint) if suggests else ''}"
        )
    return messages
