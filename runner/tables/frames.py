"""Parquet files and Polars frames, whose columns keep their own types."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import polars as pl

from .limits import (
    CELL_SIZE,
    CHUNK_ROWS,
    CHUNK_SIZE,
    MAX_COLUMNS,
    MAX_ROW_SIZE,
    TOO_LARGE,
    TOO_WIDE,
    BadInput,
    rows_per_chunk,
)

_CHUNKS_A_READ = 8


def frame_chunks(source: Path | pl.DataFrame | pl.LazyFrame) -> Iterator[pl.DataFrame]:
    first = 1
    try:
        for batch in batches(source):
            if batch.width > MAX_COLUMNS:
                raise BadInput(TOO_WIDE)
            if objects := [name for name, dtype in batch.schema.items() if dtype == pl.Object]:
                raise BadInput(f"The column {objects[0]!r} holds Python objects, which a table cannot store.")
            for rows in batch.iter_slices(CHUNK_ROWS):
                yield from _bounded(rows, first)
                first += rows.height
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise BadInput(f"The table cannot be read: {str(error).splitlines()[0]}") from None


def batches(source: Path | pl.DataFrame | pl.LazyFrame) -> Iterable[pl.DataFrame]:
    if isinstance(source, Path):
        return _slices(pl.scan_parquet(source, glob=False))
    return [source] if isinstance(source, pl.DataFrame) else source.collect_batches(lazy=True)


def _slices(table: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    """Streaming would read many row groups ahead, which is a lot of memory when rows are long."""
    start, length = 0, 256
    while (batch := table.slice(start, length).collect()).height:
        yield batch
        start += batch.height
        length = _CHUNKS_A_READ * rows_per_chunk(batch.estimated_size() / batch.height)


def _bounded(frame: pl.DataFrame, first: int) -> Iterator[pl.DataFrame]:
    size = frame.estimated_size()
    if frame.height > 1 and size + CELL_SIZE * frame.height * frame.width > CHUNK_SIZE:
        half = frame.height // 2
        yield from _bounded(frame[:half], first)
        yield from _bounded(frame[half:], first + half)
    elif size > MAX_ROW_SIZE:
        raise BadInput(TOO_LARGE, first)
    elif frame.height:
        yield frame
