"""moro: a self-healing fine-tuning trainer.

The names in `__all__` are the public Python interface. Every submodule is internal and may change.
Nothing here may import torch: viewers import this package too.
"""

from moro_core.version import __version__

__all__ = ["__version__"]
