"""moro: a self-healing fine-tuning trainer.

The names in `__all__` are the public Python interface. Every submodule is internal and may change.
They are imported on first use, so that a viewer never pays for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moro_core.version import __version__

if TYPE_CHECKING:
    from moro_core.errors import BadInput
    from moro_core.training.api import train

__all__ = ["BadInput", "__version__", "train"]

_HOMES = {"BadInput": "moro_core.errors", "train": "moro_core.training.api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
