"""moro: a self-healing fine-tuning trainer.

The names in `__all__` are the public Python interface. Every submodule is internal and may change.
Nothing here may import torch: viewers import this package too.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moro_core.version import __version__

if TYPE_CHECKING:
    from moro_core.integrations.plain import TrainedStep, healed_steps
    from moro_core.integrations.trainer import with_healing

__all__ = ["TrainedStep", "__version__", "healed_steps", "with_healing"]
_HOMES = {"TrainedStep": "plain", "healed_steps": "plain", "with_healing": "trainer"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"moro_core.integrations.{_HOMES[name]}"), name)
