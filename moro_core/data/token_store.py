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
    (
        "targets",
        "first_target",
        "last_answer",
        "rejected_targets",
        "hidden",
        "file",
        "line",
        "row",
        "rejected",
        "is_undesirable",
    ),
    "I",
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
    row_fields: list[str] = []  # a viewer may open what another version of moro has written
    checksums: dict[str, str] = {}
    same_answers: list[Origin] = []  # the pairs whose chosen and rejected tokens do not differ


class TokenStore:
    """The tokens of all rows. A pair is stored as two whole texts, and `lengths` has that of the chosen one."""

    def __init__(self, tokens: mmap.mmap | bytes, rows: bytes, summary: Summary, folder: Path | None = None) -> None:
        self.folder = folder  # in the cache
        self._buffer, self._tokens = tokens, np.frombuffer(tokens, "<u4")
        self.rows, self.summary = np.frombuffer(rows, _ROW), summary
        self.lengths = np.diff(self.rows["end"], prepend=np.uint64(0)).astype(np.int64) - self.rows["rejected"]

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
        if summary.row_fields != list(_ROW_FIELDS):
            raise ValueError("its rows have another layout")
        with (folder / "tokens").open("rb") as file:
            tokens = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if os.fstat(file.fileno()).st_size else b""
            return cls(tokens, (folder / "rows").read_bytes(), summary, folder)

    def sample(self, index: int) -> Sample:
        """Return a row's tokens. Those of a pair have its chosen answer."""
        return self._read(index, int(self.rows["end"][index]) - int(self.rows["rejected"][index]), self.lengths[index])

    def rejected(self, index: int) -> Sample | None:
        """Return a pair's prompt with its rejected answer, or None if the row is no pair."""
        length = int(self.rows["rejected"][index])
        return self._read(index, int(self.rows["end"][index]), length) if length else None

    def is_desirable(self, index: int) -> bool:
        return not self.rows["is_undesirable"][index]

    def _read(self, index: int, end: int, length: int) -> Sample:
        stored = self._tokens[end - length : end]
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
    summary, remarks, files, end = Summary(row_fields=list(_ROW_FIELDS)), Remarks(), dict[str, int](), 0
    for row in encoding(remarks):
        if isinstance(row, Skip):
            summary.skips.append(Skip(row.origin, printable(row.reason), row.broken))
            continue
        parts = [row, row.rejected] if row.rejected else [row]
        stored = [(each.ids.astype("<u4") | each.targets * _IS_TARGET).tobytes() for each in parts]
        content = b"".join(stored) + (b"" if row.is_desirable else b"undesirable")
        digest = int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())
        end += sum(len(each.ids) for each in parts)
        place = files.setdefault(row.origin.file, len(files)), row.origin.line, row.origin.row or 0
        tokens.writelines(stored)
        of_targets = np.count_nonzero(row.targets), row.targets.argmax(), row.last_answer
        rejected_targets = np.count_nonzero(row.rejected.targets) if row.rejected else 0
        judgement = len(row.rejected.ids) if row.rejected else 0, not row.is_desirable
        hidden = max(each.hidden_tokens for each in parts)
        rows.write(_pack_row(end, digest, *of_targets, rejected_targets, hidden, *place, *judgement))
        if row.rejected and stored[0] == stored[1]:
            summary.same_answers.append(row.origin)
        for each in parts:
            summary.added_tokens.inputs |= each.added_tokens.inputs
            summary.added_tokens.targets |= each.added_tokens.targets
            summary.largest_id = max(summary.largest_id, int(each.ids.max()))
    summary.files, summary.remarks = list(files), list(map(printable, remarks))
    return summary
