"""Collective operations on gloo and NCCL. None of them blocks: `wait` decides how long to wait, and may raise.

Whatever travels goes through a buffer, so a transfer that was given up can never write into a weight.
"""

import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moro_core.text import first_line

Wait = Callable[[Callable[[], bool]], None]
BUCKET_FLOATS = 2**24
_ORDER_BYTES, _NOTE_BYTES, _LENGTH_BYTES = 2048, 128, 4
_TO_CONNECT, _NEVER = timedelta(seconds=60), timedelta(days=20)


class GroupBroken(Exception):
    """The process group has lost a worker or a link, and a new one has to be formed."""


class Transport:
    """Carries messages and tensors between the workers of a group: by gloo, or by NCCL for tensors on a GPU."""

    def __init__(self, position: int, size: int, device: torch.device, floats: int, wait: Wait) -> None:
        self._position, self._size, self._device, self._wait = position, size, device, wait
        self._room = min(BUCKET_FLOATS, floats)
        self._bucket = torch.empty(self._room + size * _NOTE_BYTES, device=device)
        self._for_messages: Any = None
        self._for_tensors: Any = None

    def connect(self, store: dist.Store, address: str, interface: str) -> None:
        options = dist.ProcessGroupGloo._Options()
        options._devices, options._timeout = [dist.ProcessGroupGloo.create_device(hostname=address)], _TO_CONNECT
        own_store = dist.PrefixStore("gloo", store.clone())
        connecting = _in_a_thread(lambda: dist.ProcessGroupGloo(own_store, self._position, self._size, options))
        self._wait(connecting.done)
        self._for_messages = self._for_tensors = _or_broken(connecting.result)
        gloo = self._for_messages
        (getattr(gloo, "set_timeout", None) or gloo._set_default_timeout)(_NEVER)  # the second is torch 2.8's
        if self._device.type == "cuda":
            self._for_tensors = _nccl(dist.PrefixStore("nccl", store.clone()), self._position, self._size, interface)

    @property
    def is_closed(self) -> bool:
        return self._for_messages is None

    def close(self) -> None:
        """Abort the connections, in the background, since a transfer may be stuck in them."""
        backends = [self._for_messages, self._for_tensors]
        self._for_messages = self._for_tensors = None
        _in_a_thread(lambda: _abort(backends))

    def broadcast(self, content: bytes = b"") -> bytes:
        """Return the `content` of the first worker."""
        framed, received = _framed(content), b""
        for _ in range(2):  # the second round is for the rest of a long message
            if wanted := max(0, _length(received) - len(received)) if received else _ORDER_BYTES:
                buffer = _as_tensor(framed[len(received) :][:wanted].ljust(wanted, b"\0"))
                self._run(self._for_messages.broadcast, buffer, 0)
                received += buffer.numpy().tobytes()
        return received[_LENGTH_BYTES : _length(received)]

    def all_reduce(self, tensors: Sequence[Tensor], note: bytes) -> list[bytes]:
        """Sum fp32 tensors over all workers in place, and return every worker's note.

        That takes one operation if the tensors fit in the bucket and the notes are short.
        """
        framed, batches = _framed(note), list(_batches(tensors, self._room))
        for batch in batches[:-1]:
            self._sum(batch, torch.empty(0))
        notes = self._as_notes(self._sum(batches[-1], self._in_its_place(framed, _NOTE_BYTES)))
        if (longest := max(map(_length, notes))) > _NOTE_BYTES:
            notes = self._as_notes(self._sum([], self._in_its_place(framed, longest)))
        return [each[_LENGTH_BYTES : _length(each)] for each in notes]

    def copy(self, tensors: Iterable[Tensor], source: int, *, receives: bool) -> None:
        """Send the tensors of the worker at `source`, and overwrite this worker's if it `receives`."""
        bucket = self._bucket.view(torch.uint8)
        for batch in _batches((each.view(-1).view(torch.uint8) for each in tensors), len(bucket)):
            buffer = bucket[: sum(map(len, batch))]
            parts = buffer.split([len(each) for each in batch])
            if self._position == source:
                torch._foreach_copy_(parts, batch)
            self._run(self._for_tensors.broadcast, buffer, source)
            if receives:
                torch._foreach_copy_(batch, parts)

    def share_numbers(self, own: Sequence[int]) -> list[list[int]]:
        """Return a few numbers from each worker."""
        table = torch.zeros(self._size, len(own), dtype=torch.int64)
        table[self._position] = torch.tensor(own)
        self._run(self._for_messages.allreduce, [table])
        return table.tolist()

    def all_gather(self, own: Sequence[Tensor], into: Tensor | None) -> None:
        """Send flat tensors of bytes, as many on each worker. `into` gets a row of them from each, if it is given."""
        bucket, done = self._bucket.view(torch.uint8), 0
        for batch in _batches(own, len(bucket) // self._size):
            lengths = [len(each) for each in batch]
            table = bucket[: self._size * sum(lengths)].view(self._size, -1)
            torch._foreach_copy_(table[self._position].split(lengths), batch)
            self._run(self._for_tensors._allgather_base, table.view(-1), table[self._position])
            if into is not None:
                into[:, done : done + sum(lengths)] = table
            done += sum(lengths)
        self.wait_for_the_gpu()

    def reduce_scatter(self, own: Tensor | None, total: Tensor) -> None:
        """Add this worker's row of every worker's table to `total`. A worker may have no table to add."""
        done = 0
        for part in total.split(len(self._bucket) // self._size):
            table = self._bucket[: self._size * len(part)].view(self._size, -1)
            if own is None:
                table.zero_()
            else:
                table.copy_(own[:, done : done + len(part)])
            if self._device.type == "cuda":
                self._run(self._for_tensors._reduce_scatter_base, table[self._position], table.view(-1))
            else:  # gloo's reduce-scatter is this, but never reports that it is done
                self._run(self._for_tensors.allreduce, [table])
            part.add_(table[self._position])
            done += len(part)
        self.wait_for_the_gpu()

    def wait_for_the_gpu(self) -> None:
        """Wait for the current stream, since FSDP makes its next call on another."""
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def _sum(self, batch: list[Tensor], tail: Tensor) -> Tensor:
        if not batch:
            self._run(self._for_messages.allreduce, [tail])
            return tail
        sizes = [*map(len, batch), len(tail)]
        buffer = torch.cat([*batch, tail.to(self._device)], out=self._bucket[: sum(sizes)])
        self._run(self._for_tensors.allreduce, [buffer])
        *parts, tail = buffer.split(sizes)
        torch._foreach_copy_(batch, parts)
        return tail.cpu()

    def _in_its_place(self, framed: bytes, width: int) -> Tensor:
        """Return a table with the bytes in this worker's row and zeros in all others, so that the sum holds all."""
        table = torch.zeros(self._size, width)
        table[self._position] = _as_tensor(framed[:width].ljust(width, b"\0"))
        return table.flatten()

    def _as_notes(self, table: Tensor) -> list[bytes]:
        return [row.tobytes() for row in table.view(self._size, -1).to(torch.uint8).numpy()]

    def _run(self, collective: Callable[..., Any], *arguments: Any) -> None:
        def from_another_thread(stream: torch.cuda.Stream) -> Any:
            torch.cuda.set_device(self._device)
            torch.cuda.set_stream(stream)
            return collective(*arguments)

        if self._device.type == "cuda":  # NCCL blocks while it connects, which it does on demand
            issuing = _in_a_thread(partial(from_another_thread, torch.cuda.current_stream(self._device)))
            self._wait(issuing.done)
            work = _or_broken(issuing.result)
        else:
            work = _or_broken(lambda: collective(*arguments))
        self._wait(lambda: _or_broken(work.is_completed))
        _or_broken(work.wait)


def _nccl(store: dist.Store, position: int, size: int, interface: str) -> Any:
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # or its watchdog would end the survivors too
    # Or after an error the watchdog sleeps, and leaves a key in the store at which every later process aborts.
    for name in ("DUMP_ON_TIMEOUT", "ENABLE_MONITORING", "WAIT_TIMEOUT_DUMP_MILSEC"):
        os.environ[f"TORCH_NCCL_{name}"] = "0"
    if interface:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _NEVER
    return dist.ProcessGroupNCCL(store, position, size, options)


def _abort(backends: list[Any]) -> None:
    while backends:
        if backend := backends.pop():
            backend.abort()


def _or_broken(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except RuntimeError as error:
        raise GroupBroken(first_line(error)) from None


def _in_a_thread(call: Callable[[], object]) -> Future[Any]:
    """Call a function in a thread that the process does not wait for at its end."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="moro-group", daemon=True).start()
    return future


def _batches(tensors: Iterable[Tensor], room: int) -> Iterator[list[Tensor]]:
    """Yield flat views of the tensors, in batches of at most `room` elements."""
    batch: list[Tensor] = []
    used = 0
    for part in (part for tensor in tensors for part in tensor.view(-1).split(room)):
        if used + len(part) > room:
            yield batch
            batch, used = [], 0
        batch.append(part)
        used += len(part)
    yield batch


def _framed(content: bytes) -> bytes:
    return (_LENGTH_BYTES + len(content)).to_bytes(_LENGTH_BYTES) + content


def _length(framed: bytes) -> int:
    return int.from_bytes(framed[:_LENGTH_BYTES])


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)
