"""The id of each row of an input, `HASH.COPY`, which is part of the keys of its samples.

HASH is that of the row's cells, and COPY counts the identical rows before it. With `--id`, HASH is that of
one cell, and COPY is `i`.
"""

import os
import tempfile
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from hashlib import blake2b
from itertools import chain, islice, repeat
from typing import Any, Protocol

import msgspec

from ..errors import UsageError, unknown_name

encode = msgspec.json.Encoder(enc_hook=repr, order="deterministic").encode
Row = dict[str, Any]
BY_ID_COLUMN = "i"

_NOTHING_HASHED = blake2b(digest_size=8)  # a copy is quicker than a new one
_ROW_ID = "%016x.%x"
_BLOCK_HASHES = 4096
# Past this, rows tend to have keys of their own, and their empty cells would take quadratic time.
_MOST_DENSE_COLUMNS = 1000


class Rows(Protocol):
    headers: list[str]

    def rows(self, *, nulls: bool = True) -> Iterator[Row]: ...

    def first_rows(self) -> Iterator[Row]: ...

    def cells(self, header: str) -> Iterator[Any]: ...


def hash_of(encoded: bytes) -> int:
    hasher = _NOTHING_HASHED.copy()
    hasher.update(encoded)
    return int.from_bytes(hasher.digest())


def columns_of(rows: Rows) -> list[str]:
    """The names of the columns as the job sees them, sorted."""
    return sorted(next(rows.rows(), ()))


def check_ids(rows: Rows, column: str | None) -> None:
    if column is None:
        return
    if column not in rows.headers:
        raise UsageError(f"--id: {unknown_name('column', column, rows.headers)}")
    ids = _Hashes(_id_hashes(rows, column))
    try:
        for number, (cell, (_, copy)) in enumerate(zip(rows.cells(column), ids, strict=True), 1):
            if copy or cell is None or cell == "":
                fault = f"repeats {cell!r}" if copy else "has none"
                raise UsageError(f"--id {column} must tell all rows apart, and row {number:,} {fault}.")
    finally:
        ids.close()


class _Hashes:
    """A hash for each row. Memory holds 8 bytes of each, and a temporary file their order."""

    def __init__(self, in_order: Iterator[int]) -> None:
        self._in_order = tempfile.TemporaryFile()  # noqa: SIM115 - until `close`
        # Sorted in 256 ranges, since a list of all the numbers would take five times the memory.
        self._ranges = [array("Q") for _ in range(256)]
        while hashes := array("Q", islice(in_order, _BLOCK_HASHES)):
            hashes.tofile(self._in_order)
            for one in hashes:
                self._ranges[one >> 56].append(one)
        self._in_order.flush()
        for number, hashes in enumerate(self._ranges):
            self._ranges[number] = array("Q", sorted(hashes))
        self._with_copies = [n for n, some in enumerate(self._ranges) if len(set(some)) < len(some)]

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """Each row's hash, and how many earlier rows have the same."""
        hashes = chain.from_iterable(self._blocks())
        return self._with_counts(hashes) if self._with_copies else zip(hashes, repeat(0))

    def _blocks(self) -> Iterator["array[int]"]:
        offset = 0
        while block := os.pread(self._in_order.fileno(), 8 * _BLOCK_HASHES, offset):
            offset += len(block)
            yield array("Q", block)

    def _with_counts(self, hashes: Iterator[int]) -> Iterator[tuple[int, int]]:
        copies_seen = {n: array("I", bytes(4 * len(self._ranges[n]))) for n in self._with_copies}
        for one in hashes:
            if seen := copies_seen.get(one >> 56):
                position = bisect_left(self._ranges[one >> 56], one)
                seen[position] += 1
                yield one, seen[position] - 1
            else:
                yield one, 0

    def count(self, one: int) -> int:
        near = self._ranges[one >> 56]
        return bisect_right(near, one) - bisect_left(near, one)

    def close(self) -> None:
        self._in_order.close()


class RowIndex:
    def __init__(self, rows: Rows, id_column: str | None = None) -> None:
        self.id_column = id_column
        self._rows = rows
        self._hashes = _Hashes(_id_hashes(rows, id_column) if id_column else _row_hashes(rows))

    @cached_property
    def columns(self) -> list[str]:
        return columns_of(self._rows)

    def ids(self) -> Iterator[str]:
        """Each row's id, in order."""
        if self.id_column:
            return (f"{one:016x}.{BY_ID_COLUMN}" for one, _ in self._hashes)
        return (_ROW_ID % pair for pair in self._hashes)

    def has(self, row_id: str) -> bool:
        one, copy = row_id.split(".")
        if (copy == BY_ID_COLUMN) != bool(self.id_column):
            return False
        return self._hashes.count(int(one, 16)) > (0 if self.id_column else int(copy, 16))

    def ids_with_only(self, columns: Sequence[str]) -> Callable[[int], str]:
        """Gives the id that a row, by its position, has in this input without its other columns."""
        return _ids_by_position(_row_hashes(self._rows, columns))

    def ids_as_text(self) -> Callable[[int], str] | None:
        """Gives the id that a row has in the same table as a CSV file. None if it begins with text alone."""
        if all(row == _as_text(row) for row in self._rows.first_rows()):
            return None
        return _ids_by_position(hash_of(encode(_as_text(row))) for row in _hashed_rows(self._rows))

    def close(self) -> None:
        self._hashes.close()


def _ids_by_position(in_order: Iterator[int]) -> Callable[[int], str]:
    found = _Hashes(in_order)
    hashes, copies = array("Q"), array("I")
    for one, copy in found:
        hashes.append(one)
        copies.append(copy)
    found.close()
    return lambda row: _ROW_ID % (hashes[row], copies[row])


def _as_text(row: Row) -> Row:
    return {name: cell if isinstance(cell, str) else _text_of(cell) for name, cell in row.items()}


def _text_of(cell: Any) -> str:
    return "" if cell is None else encode(cell).decode().strip('"')


def _hashed_rows(rows: Rows) -> Iterator[Row]:
    return rows.rows(nulls=len(rows.headers) <= _MOST_DENSE_COLUMNS)


def _row_hashes(rows: Rows, columns: Sequence[str] | None = None) -> Iterator[int]:
    each = _hashed_rows(rows)
    if wanted := dict.fromkeys(columns or ()):
        blank = wanted if len(wanted) <= _MOST_DENSE_COLUMNS else {}
        each = (blank | {name: row[name] for name in row if name in wanted} for row in each)
    return map(hash_of, map(encode, each))


def _id_hashes(rows: Rows, column: str) -> Iterator[int]:
    # Without its quotes, a CSV file's "7" is the 7 of the same table as JSON.
    return (hash_of(encode(cell).strip(b'"')) for cell in rows.cells(column))
