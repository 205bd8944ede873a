"""Writing a model or an adapter in the form that plain transformers and peft load."""

from pathlib import Path
from typing import Any

from moro_core.files import atomic_folder, follow_the_umask
from moro_core.model.meters import bars_reporting_to
from moro_core.run.journal import Journal
from moro_core.run.model_card import write_card


def write_model(module: Any, tokenizer: Any, journal: Journal, folder: Path, step: int) -> None:
    """Write the model that a run has trained, with its card, so that a crash leaves the whole folder or none."""
    with atomic_folder(folder) as draft:
        save_model(module, tokenizer, draft)
        write_card(draft, journal.state, step, is_over=True)


def save_model(module: Any, tokenizer: Any, folder: Path) -> None:
    # Left on "auto", peft asks the Hub whether the vocabulary has changed, and moro never changes it.
    options = {"save_embedding_layers": False} if hasattr(module, "peft_config") else {}
    with bars_reporting_to(lambda *_: None):
        module.save_pretrained(folder, **options)
    tokenizer.save_pretrained(folder)
    for weights in folder.glob("*.safetensors"):
        follow_the_umask(weights)
