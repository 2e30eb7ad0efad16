"""What all readers share: rows gathered into chunks of bounded size, held by column."""

from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

import msgspec

from ..columns import Columns
from ..limits import (
    CELL_SIZE,
    CHUNK_ROWS,
    CHUNK_SIZE,
    MAX_COLUMNS,
    MAX_ROW_SIZE,
    TOO_LARGE,
    TOO_WIDE,
    BadInput,
)

if TYPE_CHECKING:
    import polars as pl

Cells = tuple[int, list[str]]  # where a row of a grid starts, and its cells
Record = tuple[int, int, dict[str, Any]]  # where a JSON object starts, its size and itself


class Chunk(NamedTuple):
    lines: list[int]
    columns: dict[str, Sequence[Any]]

    def cells(self, header: str) -> Sequence[Any]:
        return self.columns.get(header) or [None] * len(self.lines)


# A source with types of its own gives frames.
Chunks: TypeAlias = "Iterator[Chunk | pl.DataFrame]"


class ReadOptions(msgspec.Struct, frozen=True):
    columns: Columns
    sheet: str | None
    encoding: str | None
    scratch: Path  # for copies of what cannot be read in place
    allow_paths: Sequence[Path] = ()  # further folders that a link may lead into
    begun_copy: Path | None = None  # of the run that this input may continue
    # Release 0.2 began that run, so it is read as it was then: no merged cells, splits or converters.
    verbatim: bool = False
    verbatim_files: Container[str] = ()  # the documents that were read so


class Reader(Protocol):
    """One of the tables that make up an input."""

    def chunks(self) -> Chunks:
        """The table's rows. An error raises BadInput."""

    def location(self, line: int | None) -> str:
        """How a message names the table, or one of its lines."""


def grid_chunks(headers: list[str], rows: Iterable[Cells]) -> Iterator[Chunk]:
    """Chunks of the rows below a header, without the empty ones."""
    width = len(headers)
    lines: list[int] = []
    pending: list[list[str]] = []
    size = 0
    for line, cells in rows:
        text = "".join(cells)
        if len(text) + len(cells) > MAX_ROW_SIZE:
            raise BadInput(TOO_LARGE, line)
        if not text or text.isspace():
            continue
        lines.append(line)
        pending.append(cells if len(cells) == width else _fitted(cells, width, line))
        size += len(text) + CELL_SIZE * width
        if size >= CHUNK_SIZE or len(lines) == CHUNK_ROWS:
            yield Chunk(lines, dict(zip(headers, zip(*pending, strict=True), strict=True)))
            lines, pending, size = [], [], 0
    if lines:
        yield Chunk(lines, dict(zip(headers, zip(*pending, strict=True), strict=True)))


def fits(cells: list[str], width: int) -> bool:
    """Whether a row has a cell for each header, and nothing beyond them."""
    return len(cells) >= width and not "".join(cells[width:]).strip()


def _fitted(cells: list[str], width: int, line: int) -> list[str]:
    if not fits(cells, width):
        raise BadInput(
            f"The header names {width} columns but this row has {len(cells)}. Give each column a name, "
            "and put double quotes around a cell that contains the separator or a line break.",
            line,
        )
    return cells[:width]


def record_chunks(records: Iterable[Record]) -> Iterator[Chunk]:
    """Chunks of JSON objects, whose keys may differ. A chunk has only the keys of its own rows.

    Where chunks end goes into an input's digest, so it must stay as it is.
    """
    keys: dict[str, Any] = {}
    lines: list[int] = []
    pending: list[dict[str, Any]] = []
    size = 0
    for line, length, record in records:
        keys.update(record)
        if len(keys) > MAX_COLUMNS:
            raise BadInput(TOO_WIDE, line)
        lines.append(line)
        pending.append(record)
        size += length + CELL_SIZE * len(keys)
        if size >= CHUNK_SIZE or len(lines) == CHUNK_ROWS:
            yield _by_column(lines, pending)
            lines, pending, size = [], [], 0
    if lines:
        yield _by_column(lines, pending)


def _by_column(lines: list[int], rows: list[dict[str, Any]]) -> Chunk:
    keys = dict.fromkeys(chain.from_iterable(rows))
    return Chunk(lines, {key: [row.get(key) for row in rows] for key in keys})
