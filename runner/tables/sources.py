"""Telling what kind of input this is, and handing it to its reader."""

import gzip
import io
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from .chunks import Chunk, record_chunks
from .columns import Columns
from .delimited import delimited_chunks
from .json_rows import document_records, line_records, python_records
from .limits import BadInput
from .text import lines_of, open_text

if TYPE_CHECKING:
    import polars as pl

Source: TypeAlias = "str | PathLike[str] | pl.DataFrame | pl.LazyFrame | Iterable[Mapping[str, Any]]"

_GZIP = b"\x1f\x8b"
_PARQUET = b"PAR1"
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


class Reader:
    """An input's chunks, and the words for a place in it."""

    def __init__(self, source: Source, columns: Columns, sheet: str | None) -> None:
        self._source, self._columns, self._sheet = source, columns, sheet
        self._name = str(source) if isinstance(source, str | PathLike) else "The input"
        self._unit = "row"

    def place(self, line: int | None) -> str:
        return self._name if line is None else f"{self._name}, {self._unit} {line}"

    def chunks(self) -> Iterator["Chunk | pl.DataFrame"]:
        source = self._source
        if isinstance(source, str | PathLike):
            return self._file_chunks(Path(source).expanduser())
        if hasattr(source, "collect_schema"):  # a Polars frame, told without importing Polars
            from .frames import frame_chunks

            return frame_chunks(cast("pl.DataFrame", source))
        if isinstance(source, Mapping) or hasattr(source, "columns") or not isinstance(source, Iterable):
            raise BadInput(f"Give a path, a Polars frame or a list of dicts, not a {type(source).__name__}.")
        return record_chunks(python_records(source))

    def _file_chunks(self, path: Path) -> Iterator["Chunk | pl.DataFrame"]:
        try:
            with ExitStack() as stack:
                file = stack.enter_context(path.open("rb"))
                if file.peek(2).startswith(_GZIP):
                    file = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=file)))
                yield from self._read(file, path)
        except (OSError, EOFError, zlib.error) as error:
            raise BadInput(f"The file cannot be read: {getattr(error, 'strerror', None) or error}.") from None

    def _read(self, file: io.BufferedReader, path: Path) -> Iterator["Chunk | pl.DataFrame"]:
        suffix = Path(path.name.lower().removesuffix(".gz")).suffix
        start = file.peek(1024)[:1024]
        if start.startswith(_WORKBOOKS) or suffix in (".xlsx", ".xlsm", ".xlsb", ".ods"):
            from .workbook import workbook_chunks

            return workbook_chunks(file, self._columns, self._sheet)
        if self._sheet is not None:
            raise BadInput("--sheet is for workbooks, and this is not one.")
        if start.startswith(_PARQUET + b"\x15") or suffix == ".parquet":
            from .frames import frame_chunks

            return frame_chunks(path)
        self._unit = "line"
        text = open_text(file)
        opening = start.decode(text.encoding, "ignore").lstrip()[:1]
        if suffix in (".jsonl", ".ndjson") and opening != "[":
            return record_chunks(line_records(lines_of(text)))
        if suffix in (".json", ".jsonl", ".ndjson") or (
            suffix not in (".csv", ".tsv") and opening in ("{", "[")
        ):
            return record_chunks(document_records(text))
        return delimited_chunks(lines_of(text), self._columns)
