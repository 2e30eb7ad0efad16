"""Finished rows on their way to the results, in whatever order they finish.

There is one part file for each chunk of the input, so that sorting never needs more than one file.
A file is a series of blocks, each a length and a MessagePack array of outcomes. MessagePack keeps
the infinite log-probabilities that JSON would lose.
"""

import shutil
import struct
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

import msgspec

from .cells import encode_plain
from .limits import CHUNK_SIZE
from .staged import StagedInput

_LENGTH = struct.Struct(">Q")
_ARRAY = struct.Struct(">BI")  # MessagePack's "array 32": a marker and the number of items
_ARRAY_MARKER = 0xDD
_BLOCK_SIZE = 250_000  # bytes. A block is decoded whole, which is quicker if it is small.


class Outcome(msgspec.Struct, array_like=True, gc=False):
    """What became of one input row under one variant. A row without outputs still gets a result row.

    Where a row's outputs differ in status it has several outcomes, which keep their order.
    """

    index: int
    variant: int
    outputs: list[dict[str, Any]]
    status: str
    error: str | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None


class PartWriter:
    """Collects outcomes in `folder`, which it empties first."""

    def __init__(self, folder: Path, staged: StagedInput) -> None:
        if folder.exists():
            shutil.rmtree(folder)
        folder.mkdir(parents=True)
        self._folder = folder
        self._starts = staged.chunk_starts
        self._encode = msgspec.msgpack.Encoder().encode
        self._pending: defaultdict[int, list[bytes]] = defaultdict(list)
        self._pending_size = 0
        self._written: dict[int, int] = {}

    def add(self, *outcomes: Outcome) -> None:
        """Add the outcomes of whole rows. Raises TypeError, and adds none, if a value cannot be a cell."""
        try:
            records = encode_plain(self._encode_each, outcomes)
        except OverflowError:
            raise TypeError("An integer of more than 64 bits cannot be a cell; return it as text") from None
        for outcome, record in zip(outcomes, records, strict=True):
            self._pending[bisect_right(self._starts, outcome.index) - 1].append(record)
            self._pending_size += len(record)
        if self._pending_size > _BLOCK_SIZE:
            self.flush()

    def _encode_each(self, values: Sequence[Any]) -> list[bytes]:
        return list(map(self._encode, values))

    def flush(self) -> None:
        """Write the pending outcomes. After an OSError, such as a full disk, the rest stay pending."""
        for number, records in list(self._pending.items()):
            block = b"".join([_ARRAY.pack(_ARRAY_MARKER, len(records)), *records])
            path = _part_path(self._folder, number)
            with path.open("r+b" if number in self._written else "wb") as file:
                file.seek(self._written.get(number, 0))  # over whatever a failed write left
                file.write(_LENGTH.pack(len(block)) + block)
                end = file.tell()
            self._written[number] = end
            del self._pending[number]
        self._pending_size = 0

    def check(self) -> None:
        """Raises FileNotFoundError if a part is gone, whose rows would silently be missing from the table."""
        for number in self._written:
            _part_path(self._folder, number).stat()


def _part_path(folder: Path, number: int) -> Path:
    return folder / f"{number:06}.part"


class Part:
    """The outcomes that one chunk of the input has now. Later ones, and a torn last block, are left out."""

    _decode_block = msgspec.msgpack.Decoder(list[Outcome]).decode
    _decode_one = msgspec.msgpack.Decoder(Outcome).decode

    def __init__(self, folder: Path, number: int) -> None:
        self.number = number
        self._path = _part_path(folder, number)
        self.size = self._path.stat().st_size if self._path.exists() else 0

    def _blocks(self) -> Iterator[tuple[int, bytes]]:
        with self._path.open("rb") as file:
            while (start := file.tell() + _LENGTH.size) <= self.size:
                (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
                if start + length > self.size:
                    return
                yield start, file.read(length)

    def unordered(self) -> Iterator[list[Outcome]]:
        return (self._decode_block(block) for _, block in self._blocks())

    def ordered(self) -> Iterator[list[Outcome]]:
        """The outcomes by row and then variant, in pieces of bounded size."""
        if self.size > CHUNK_SIZE:
            yield from self._ordered_from_disk()
        elif outcomes := [outcome for block in self.unordered() for outcome in block]:
            yield sorted(outcomes, key=attrgetter("index", "variant"))

    def _ordered_from_disk(self) -> Iterator[list[Outcome]]:
        piece, size = [], 0
        with self._path.open("rb", buffering=0) as file:
            for _, _, start, length in sorted(self._spans()):
                file.seek(start)
                piece.append(self._decode_one(file.read(length)))
                size += length
                if size > CHUNK_SIZE:
                    yield piece
                    piece, size = [], 0
        if piece:
            yield piece

    def _spans(self) -> Iterator[tuple[int, int, int, int]]:
        for start, block in self._blocks():
            start += _ARRAY.size
            for record in msgspec.msgpack.decode(block, type=list[msgspec.Raw]):
                key = msgspec.msgpack.decode(record, type=_SortKey)
                yield key.index, key.variant, start, len(record)
                start += len(record)


class _SortKey(msgspec.Struct, array_like=True):
    """The start of an outcome, read without the rest."""

    index: int
    variant: int
