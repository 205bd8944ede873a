"""Room for tensors off the device: pinned RAM beside a GPU, and the disk where RAM is what is short.

A tensor on disk is a mapping of a file without a name. It takes RAM only while it is read, and the system removes the
file when the tensor or the process is gone.
"""

import ctypes
import mmap
import shutil
import tempfile
import weakref
from collections import Counter
from collections.abc import Callable

import torch
from platformdirs import user_cache_path
from torch import Tensor

from moro_core.device.budget import MB
from moro_core.device.ram import Ram
from moro_core.text import size

_LEAST_FREE_DISK_MB = 1024
_LEAST_FREE_SHARE_OF_RAM = 0.25
_madvise = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("madvise", ctypes.CDLL(None))
)


class Offloader:
    """Copies tensors off the device. Its files take at most half of the disk's free space, and never the last GB."""

    def __init__(self, warn: Callable[[str], None], *, may_use_ram: bool) -> None:
        self.folder, self._warn = user_cache_path("moro"), warn
        self._ram = Ram() if may_use_ram else None
        self._bytes, self._most_pinned = Counter[str](), 0
        self._storages = weakref.WeakSet[torch.UntypedStorage]()

    def offload(self, tensor: Tensor) -> Tensor | None:
        """Return the same values off the device, or None, with a warning, if there is no room for them."""
        if self.holds(tensor):
            return tensor
        if self.has_ram_for(tensor.nbytes):
            pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
            return self._counted("ram", pinned.copy_(tensor.detach(), non_blocking=True))
        try:
            return self._counted("disk", self._written(tensor.detach()))
        except OSError as error:
            why = f"{self.folder} ({error.strerror or error})"
            self._warn(
                f"Nothing more can be offloaded to {why}. Make room there, or set XDG_CACHE_HOME to another disk"
            )
            return None

    def adopt(self, tensor: Tensor) -> None:
        """Take a tensor for offloaded as it is. It must be a mapping of a file, with the same values as that."""
        self._storages.add(tensor.untyped_storage())

    def holds(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._storages

    def read_ahead(self, tensor: Tensor) -> None:
        """Have the system start to read an offloaded tensor from its file."""
        self._advise(tensor, mmap.MADV_WILLNEED)

    def release(self, tensor: Tensor) -> None:
        """Give back the RAM that reading an offloaded tensor has taken. It can be read again."""
        self._advise(tensor, mmap.MADV_DONTNEED)

    def release_all(self) -> None:
        for storage in list(self._storages):
            self.release(torch.empty(0, dtype=torch.uint8).set_(storage))

    def _advise(self, tensor: Tensor, advice: int) -> None:
        if self.holds(tensor) and tensor.is_contiguous() and not tensor.is_pinned():
            advise_on_pages(range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes), advice)

    def has_ram_for(self, needed: int) -> bool:
        """Return whether so many more bytes may be pinned."""
        if not self._ram:
            return False
        if self._bytes["ram"] + needed > self._most_pinned:  # up to there, PyTorch has kept the pinned blocks
            ram = self._ram.read(own_mb=0)
            if ram.total_mb - ram.others_mb - 2 * needed / MB < _LEAST_FREE_SHARE_OF_RAM * ram.total_mb:
                return False
            self._most_pinned = self._bytes["ram"] + needed
        return True

    def _written(self, tensor: Tensor) -> Tensor:
        self.folder.mkdir(parents=True, exist_ok=True)
        left = shutil.disk_usage(self.folder).free - tensor.nbytes
        if left < max(_LEAST_FREE_DISK_MB * MB, self._bytes["disk"] + tensor.nbytes):
            raise OSError(f"moro takes at most half of the free space, and leaves {size(_LEAST_FREE_DISK_MB)}")
        with tempfile.TemporaryFile(dir=self.folder) as file:
            file.write(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)  # a full disk raises here
            file.flush()
            mapped = torch.from_file(f"/dev/fd/{file.fileno()}", shared=True, size=tensor.numel(), dtype=tensor.dtype)
        return mapped.view(tensor.shape)

    def _counted(self, place: str, tensor: Tensor) -> Tensor:
        self.adopt(tensor)
        self._bytes[place] += tensor.nbytes
        weakref.finalize(tensor.untyped_storage(), self._bytes.subtract, {place: tensor.nbytes})
        return tensor


def advise_on_pages(addresses: range, advice: int) -> None:
    """Call madvise on the pages that lie wholly within some addresses."""
    start, stop = addresses.start + -addresses.start % mmap.PAGESIZE, addresses.stop - addresses.stop % mmap.PAGESIZE
    if start < stop:
        _madvise(start, stop - start, advice)
