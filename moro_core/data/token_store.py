"""The tokens of all rows, end to end in a file that is mapped into memory."""

import hashlib
import mmap
import os
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import IO

import msgspec
import numpy as np

from moro_core.data import cache
from moro_core.data.rows import Remarks, Skip
from moro_core.data.samples import Prompt, Sample
from moro_core.data.tokens import AddedTokens, Encoded
from moro_core.files import sha256
from moro_core.run.ledger import Origin
from moro_core.text import printable

TOKENIZER = "tokenizer.json"  # beside the tokens, so that a viewer can show them as text
_IS_TARGET = np.uint32(1 << 31)
_PART_OF_A_TEXT = 128  # tokens, to prompt with and to compare with
_ROW_FIELDS = {"end": "Q", "digest": "Q"} | dict.fromkeys(
    ("targets", "first_target", "last_answer", "hidden", "file", "line", "row"), "I"
)
_ROW = np.dtype([(name, f"<{code}") for name, code in _ROW_FIELDS.items()])
_pack_row = struct.Struct("<" + "".join(_ROW_FIELDS.values())).pack

Encoding = Callable[[Remarks], Iterable[Encoded | Skip]]


class Summary(msgspec.Struct):
    files: list[str] = []
    largest_id: int = 0
    added_tokens: AddedTokens = msgspec.field(default_factory=AddedTokens)
    skips: list[Skip] = []
    remarks: list[str] = []
    checksums: dict[str, str] = {}


class TokenStore:
    def __init__(self, tokens: mmap.mmap | bytes, rows: bytes, summary: Summary, folder: Path | None = None) -> None:
        self.folder = folder  # in the cache
        self._buffer, self._tokens = tokens, np.frombuffer(tokens, "<u4")
        self.rows, self.summary = np.frombuffer(rows, _ROW), summary
        self.lengths = np.diff(self.rows["end"], prepend=np.uint64(0)).astype(np.int64)

    @classmethod
    def cached(cls, key: object, encoding: Encoding, tokenizer_json: Callable[[], str]) -> "TokenStore":
        entry = cache.entry("tokens", key)
        with suppress(OSError, ValueError, msgspec.DecodeError):
            if (store := cls.at(entry)).summary.checksums == _checksums(entry):
                return store
        try:
            with cache.filling(entry) as draft:
                with (draft / "tokens").open("wb") as tokens, (draft / "rows").open("wb") as rows:
                    summary = _write(encoding, tokens, rows)
                summary.checksums = _checksums(draft)
                (draft / "summary.json").write_bytes(msgspec.json.encode(summary))
                (draft / TOKENIZER).write_bytes(tokenizer_json().encode())
                store = cls.at(draft)
            store.folder = entry
            return store
        except OSError as error:
            warning = f"The tokens are held in RAM, since {entry.parent} cannot be written: {error.strerror}"
        store = cls.in_ram(encoding)
        store.summary.remarks.append(warning)
        return store

    @classmethod
    def in_ram(cls, encoding: Encoding) -> "TokenStore":
        summary = _write(encoding, tokens := BytesIO(), rows := BytesIO())
        return cls(tokens.getvalue(), rows.getvalue(), summary)

    @classmethod
    def at(cls, folder: Path) -> "TokenStore":
        """Open an entry of the cache, without verifying it."""
        summary = msgspec.json.decode((folder / "summary.json").read_bytes(), type=Summary)
        with (folder / "tokens").open("rb") as file:
            tokens = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""
            return cls(tokens, (folder / "rows").read_bytes(), summary, folder)

    def sample(self, index: int) -> Sample:
        end = int(self.rows["end"][index])
        stored = self._tokens[end - self.lengths[index] : end]
        ids, targets = (stored & ~_IS_TARGET).astype(np.int32), stored >= _IS_TARGET
        if isinstance(self._buffer, mmap.mmap):  # pages that stay mapped would count against a budget of RAM
            self._buffer.madvise(mmap.MADV_DONTNEED)
        return Sample(int(index), ids, targets)

    def prompt_length(self, index: int) -> int:
        """Return how many tokens come before a sample's last answer. Of plain text, the first part is the prompt."""
        return int(self.rows["last_answer"][index] or min(self.lengths[index] // 2, _PART_OF_A_TEXT))

    def prompt(self, index: int, new_tokens: int = 0) -> Prompt:
        ids, start = self.sample(index).ids, self.prompt_length(index)
        end = len(ids) if self.rows["last_answer"][index] else start + _PART_OF_A_TEXT
        return Prompt(int(index), ids[:start].tolist(), ids[start:end].tolist(), new_tokens)

    def origin(self, index: int) -> Origin:
        row = self.rows[index]
        return Origin(self.summary.files[row["file"]], int(row["line"]), int(row["row"]) or None)


def _checksums(folder: Path) -> dict[str, str]:
    return {name: sha256(folder / name) for name in ("tokens", "rows")}


def _write(encoding: Encoding, tokens: IO[bytes], rows: IO[bytes]) -> Summary:
    summary, remarks, files, end = Summary(), Remarks(), dict[str, int](), 0
    for row in encoding(remarks):
        if isinstance(row, Skip):
            summary.skips.append(Skip(row.origin, printable(row.reason), row.broken))
            continue
        stored = (row.ids.astype("<u4") | row.targets * _IS_TARGET).tobytes()
        digest = int.from_bytes(hashlib.blake2b(stored, digest_size=8).digest())
        end += len(row.ids)
        place = files.setdefault(row.origin.file, len(files)), row.origin.line, row.origin.row or 0
        tokens.write(stored)
        of_targets = np.count_nonzero(row.targets), row.targets.argmax(), row.last_answer
        rows.write(_pack_row(end, digest, *of_targets, row.hidden_tokens, *place))
        summary.added_tokens.inputs |= row.added_tokens.inputs
        summary.added_tokens.targets |= row.added_tokens.targets
        summary.largest_id = max(summary.largest_id, int(row.ids.max()))
    summary.files, summary.remarks = list(files), list(map(printable, remarks))
    return summary
