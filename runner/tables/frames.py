"""Parquet files and Polars frames, whose columns keep their own types."""

import io
from collections.abc import Iterator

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
)


def parquet_chunks(file: io.BufferedReader) -> Iterator[pl.DataFrame]:
    return frame_chunks(pl.scan_parquet(file))


def frame_chunks(source: pl.DataFrame | pl.LazyFrame) -> Iterator[pl.DataFrame]:
    try:
        schema = source.collect_schema()
        if len(schema) > MAX_COLUMNS:
            raise BadInput(TOO_WIDE)
        if objects := [name for name, dtype in schema.items() if dtype == pl.Object]:
            raise BadInput(f"The column {objects[0]!r} holds Python objects, which a table cannot store.")
        batches = (
            source.iter_slices(CHUNK_ROWS)
            if isinstance(source, pl.DataFrame)
            else source.collect_batches(chunk_size=CHUNK_ROWS)
        )
        first = 1
        for batch in batches:
            yield from _bounded(batch, first)
            first += batch.height
    except pl.exceptions.PolarsError as error:
        raise BadInput(f"The table cannot be read: {str(error).splitlines()[0]}") from None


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
