"""Copying a results table into the formats that other programs open."""

import csv
import math
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from ..errors import UsageError
from .frames import batches
from .limits import CELL_SIZE, rows_per_chunk
from .writing import saving

# Text that a spreadsheet would run as a formula. A signed number is harmless.
_FORMULA = re.compile(
    r"(?![+-](\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?\Z)(\s*[-=+@\uff0d\uff1d\uff0b\uff20]|[\t\r])"
)

_EXCEL_ROWS, _EXCEL_COLUMNS, _EXCEL_CHARACTERS, _EXCEL_DIGITS = 1_048_576, 16_384, 32_767, 15


def writer_for(target: Path) -> Callable[[Path, Path], object]:
    writers: dict[str, Callable[[Path, Path], object]] = {
        ".csv": _write_csv,
        ".jsonl": _write_jsonl,
        ".xlsx": _write_excel,
        ".parquet": shutil.copyfile,
    }
    if target.suffix.lower() not in writers:
        raise UsageError(f"The name {target.name!r} must end in one of {', '.join(writers)}.")
    return writers[target.suffix.lower()]


def export_table(results: Path, target: Path) -> int:
    """Write the Parquet file `results` in the format that `target` names. Returns the number of rows."""
    with saving(target) as draft:
        writer_for(target)(results, draft)
    return _row_count(results)


def _row_count(results: Path) -> int:
    return int(pl.scan_parquet(results, glob=False).select(pl.len()).collect().item())


def _headers(results: Path) -> list[str]:
    return pl.scan_parquet(results, glob=False).collect_schema().names()


def _slices(results: Path) -> Iterator[pl.DataFrame]:
    for batch in batches(results):
        yield from batch.iter_slices(
            rows_per_chunk(batch.estimated_size() / batch.height + CELL_SIZE * batch.width)
        )


def flattened(column: pl.Series) -> pl.Series:
    """Numbers and Booleans as they are, nested values as JSON, and everything else as text."""
    if column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.String):
        return column
    if column.dtype.is_nested():
        texts = [None if value is None else msgspec.json.encode(value).decode() for value in column.to_list()]
        return pl.Series(column.name, texts, pl.String)
    return pl.Series(column.name, msgspec.to_builtins(column.to_list()), pl.String)


def _write_jsonl(results: Path, target: Path) -> None:
    encoder = msgspec.json.Encoder()
    with target.open("wb") as file:
        for rows in _slices(results):
            file.write(encoder.encode_lines(rows.to_dicts()))


def _flat_rows(results: Path) -> Iterator[tuple[Any, ...]]:
    for rows in _slices(results):
        yield from zip(*(flattened(column).to_list() for column in rows), strict=True)


def _write_csv(results: Path, target: Path) -> None:
    runs = _FORMULA.match
    # Without the byte-order mark Excel reads UTF-8 as its local encoding.
    with target.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC).writerows(
            [f"'{cell}" if type(cell) is str and runs(cell) else cell for cell in row]
            for row in chain([_headers(results)], _flat_rows(results))
        )


def _write_excel(results: Path, target: Path) -> None:
    import xlsxwriter

    headers = _headers(results)
    if _row_count(results) >= _EXCEL_ROWS or len(headers) > _EXCEL_COLUMNS:
        raise UsageError(
            f"An Excel sheet holds {_EXCEL_ROWS - 1:,} rows of {_EXCEL_COLUMNS:,} columns, and this table is "
            "larger. Export it as CSV, JSONL or Parquet."
        )
    try:
        with (
            tempfile.TemporaryDirectory(dir=target.parent, prefix=".nightmill-") as scratch,
            xlsxwriter.Workbook(target, {"constant_memory": True, "tmpdir": scratch}) as book,
        ):
            _fill_sheet(book.add_worksheet("results"), headers, results, book.add_format({"bold": True}))
    except xlsxwriter.exceptions.FileCreateError as error:
        raise error.args[0] from None  # the OSError behind it


def _fill_sheet(sheet: Any, headers: list[str], results: Path, bold: Any) -> None:
    sheet.freeze_panes(1, 0)
    sheet.set_column(0, len(headers) - 1, 22)
    sheet.set_row(0, None, bold)
    for place, header in enumerate(headers):
        _write_cell(sheet, 0, place, header)
    for number, row in enumerate(_flat_rows(results), 1):
        for place, value in enumerate(row):
            if type(value) is str and len(value) > _EXCEL_CHARACTERS:
                raise UsageError(
                    f"Row {number}, column {headers[place]!r} has {len(value):,} characters, and an Excel "
                    f"cell holds {_EXCEL_CHARACTERS:,}. Export the table as CSV, JSONL or Parquet."
                )
            if value is not None:
                _write_cell(sheet, number, place, value)


def _write_cell(sheet: Any, row: int, place: int, value: Any) -> None:
    if isinstance(value, bool):
        sheet.write_boolean(row, place, value)
    elif isinstance(value, str):
        sheet.write_string(row, place, value)
    elif math.isfinite(value) if isinstance(value, float) else abs(value) < 10**_EXCEL_DIGITS:
        sheet.write_number(row, place, value)
    else:  # Excel would round a long identifier, and has no infinity
        sheet.write_string(row, place, str(value))
