"""Parquet files in which a long input row stands beside many outputs, as a document does beside its chunks.

Each row group holds such a cell once, in its dictionary, and in memory all the rows point at one copy. Polars
cuts groups at a fixed length, and gives up the dictionary where most cells differ, so PyArrow writes these.
"""

import base64
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import polars as pl

_MARK = "nightmill:repeats"
_DICTIONARY_SIZE = 2**30  # beyond it, a group's further cells would be written in full
_MAX_ITEMS = 4_000_000  # of lists, in one group. Unlike text, a list is copied for each row.


def can_write(schema: pl.Schema) -> bool:
    """Whether PyArrow can write the schema. It has no 128-bit integers, and no empty structs."""
    leaves = (leaf for dtype in schema.values() for leaf in _leaves(dtype))
    return not any(leaf in (pl.Int128, pl.UInt128, pl.Struct) for leaf in leaves)


def max_group_rows(inputs: pl.DataFrame) -> int:
    """How many copies of the input's rows fit in a group."""
    return max(1, _MAX_ITEMS // sum(map(_max_items, inputs)))


def write_groups(groups: Iterable[pl.DataFrame], schema: pl.Schema, target: Path) -> None:
    """Write a Parquet file with one row group for each frame."""
    import pyarrow.parquet as pq  # type: ignore[import-untyped]

    empty = schema.to_frame()
    options = {"compression": "zstd", "dictionary_pagesize_limit": _DICTIONARY_SIZE, "store_schema": False}
    with pq.ParquetWriter(target, _without_copies(empty).schema, **options) as writer:
        for group in groups:
            if group.height:
                writer.write_table(_without_copies(group))
        # Readers are told of ordinary strings, and not of dictionaries or string views.
        types = base64.b64encode(empty.to_arrow().schema.serialize())
        writer.add_key_value_metadata({"ARROW:schema": types, _MARK: ""})


def has_repeats(path: Path) -> bool:
    """Whether `write_groups` wrote the file, so that a copy of it should keep its groups."""
    with path.open("rb") as file:
        return _MARK in pl.read_parquet_metadata(file)


def read_groups(path: Path, table: pl.LazyFrame) -> Iterator[pl.DataFrame]:
    """The row groups of `table`, which is a scan of the file with any columns but with all its rows."""
    import pyarrow.parquet as pq

    metadata, start = pq.read_metadata(path), 0
    for number in range(metadata.num_row_groups):
        length = metadata.row_group(number).num_rows
        yield table.slice(start, length).collect()
        start += length


def _without_copies(frame: pl.DataFrame) -> Any:
    """The frame as an Arrow table in which no text is copied."""
    import pyarrow as pa

    return pa.table(list(map(_as_array, frame)), names=frame.columns)


def _as_array(column: pl.Series) -> Any:
    """PyArrow cannot write string views in structs or as categories, so nested columns are taken apart."""
    import pyarrow as pa

    if column.dtype in (pl.String, pl.Binary):
        return _dictionary_encoded(column)
    column = column.alias("")  # Polars would take a name such as ^a$ for a pattern
    is_null = column.is_null().to_arrow()
    if isinstance(column.dtype, pl.Struct):
        fields = list(map(_as_array, column.struct.unnest()))
        return pa.StructArray.from_arrays(fields, column.struct.fields, mask=is_null)
    if isinstance(column.dtype, pl.List):
        lengths = column.list.len().fill_null(0).cast(pl.Int64)
        offsets = pl.concat([pl.Series([0]), lengths]).cum_sum().to_arrow()
        items = _as_array(column.filter(lengths > 0).explode())
        return pa.LargeListArray.from_arrays(offsets, items, mask=is_null)
    return column.to_arrow()


def _dictionary_encoded(column: pl.Series) -> Any:
    """The column as an Arrow dictionary. PyArrow's writer would hash a long cell again in each row.

    Copies of one cell have equal string views, which are 16 bytes each, so those are compared instead.
    """
    import pyarrow as pa

    cells = column.rechunk().to_arrow(compat_level=pl.CompatLevel.newest())
    views = pa.Array.from_buffers(pa.binary(16), len(cells), cells.buffers()[:2], offset=cells.offset)
    numbers = views.dictionary_encode(null_encoding="encode").indices
    first_of_each = column.filter(pl.Series(numbers).is_first_distinct())
    return first_of_each.to_arrow().dictionary_encode().take(numbers)


def _leaves(dtype: Any) -> Iterator[Any]:
    if isinstance(dtype, pl.List | pl.Array):
        yield from _leaves(dtype.inner)
    elif isinstance(dtype, pl.Struct) and dtype.fields:
        for field in dtype.fields:
            yield from _leaves(field.dtype)
    else:
        yield dtype


def _max_items(column: pl.Series) -> int:
    """An upper bound on the values in one cell."""
    column = column.alias("")
    if isinstance(column.dtype, pl.Struct):
        return max(1, sum(map(_max_items, column.struct.unnest())))
    if isinstance(column.dtype, pl.Array):
        column = column.arr.to_list()
    if isinstance(column.dtype, pl.List):
        longest: Any = column.list.len().max()
        return int(longest or 1) * _max_items(column.explode())
    return 1
