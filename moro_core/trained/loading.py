"""Opening a run's base model again, with the tokenizer, the prompts and the adapter that the run gave it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import torch

from moro_core.checkpoints.folder import Checkpoint
from moro_core.checkpoints.tensors import read_tensors
from moro_core.data.examples import Example
from moro_core.data.prompts import Prompter
from moro_core.data.sources import data_files
from moro_core.data.survey import examples_in
from moro_core.errors import BadInput
from moro_core.model.adapter import options_of, with_adapter
from moro_core.model.download import use_the_cache_if_offline
from moro_core.model.offloading import Offloader
from moro_core.model.source import ModelSource
from moro_core.trained.steps import ChosenStep

_ROWS_LOOKED_AT = 200


def source_of(chosen: ChosenStep) -> ModelSource:
    """Open the base model, with the very tokenizer and chat template that the run has trained with."""
    settings, identity = chosen.settings, chosen.identity
    use_the_cache_if_offline(settings.model)
    as_first_released = bool(identity and identity.is_of_the_first_release)
    if not isinstance(chosen.weights, Checkpoint):
        # The saved tokenizer has the template, wherever that has gone since.
        settings = settings.model_copy(update={"model": settings.model.model_copy(update={"chat_template": None})})
        return ModelSource(settings, as_first_released=as_first_released, tokenizer_in=str(chosen.weights))
    source = ModelSource(settings, as_first_released=as_first_released)
    if settings.model.chat_template and identity and identity.tokenizer != source.vocabulary.fingerprint:
        raise BadInput(
            f"model.chat_template: {settings.model.chat_template} has changed since the run began. Undo that."
        )
    return source


def prompter_of(chosen: ChosenStep, source: ModelSource, warn: Callable[[str], None]) -> Prompter:
    """Return what prompts a model as the run has. The first rows of its data show how, if they are still there."""
    dataset, trained = chosen.settings.dataset, list[Example]()
    with suppress(BadInput, OSError):
        first_file = next(iter(data_files(dataset).weights))
        trained += islice(examples_in(first_file, dataset, chosen.settings.training.objective), _ROWS_LOOKED_AT)
    prompter = Prompter(source.tokenizer, trained, dataset.system_prompt)
    if not trained and prompter.depends_on_the_data:
        warn("The run's data is gone, so its rows are taken to have been conversations without reasoning")
    return prompter


def refuse_another_base(chosen: ChosenStep, source: ModelSource, base: Any, offloader: Offloader | None = None) -> None:
    if chosen.identity and chosen.identity.model != source.fingerprint(base, chosen.settings, offloader):
        name = chosen.settings.model.name
        raise BadInput(f"{name} does not have the weights that the run began with. Name them: --model.")


def with_an_untrained_adapter(chosen: ChosenStep, source: ModelSource, base: Any) -> Any:
    """Give the base model an adapter of the run's shape, if the run has one. It changes no output yet."""
    base, settings = source.prepare(base), chosen.settings
    if settings.adapter.type != "lora":
        return base
    if isinstance(chosen.weights, Checkpoint):
        lora = (chosen.identity and chosen.identity.lora) or source.lora_options(base, settings)
    else:
        lora = options_of(str(chosen.weights))
    return with_adapter(base, settings, lora)


def trained_tensors(checkpoint: Checkpoint) -> Iterator[tuple[str, torch.Tensor]]:
    return ((name.removeprefix("weight/"), tensor) for name, tensor in read_tensors(checkpoint, "weight/"))
