"""The copy of its input that a run reads, and that a resumed run finds again.

The folder holds `input.json` and one file a chunk: Parquet for a typed source, and otherwise two lines of
JSON, which are the rows' line numbers and their cells by column. A chunk leaves out the columns that none of
its rows has. Where typed chunks differ from the rest, the empty table `schema.parquet` has the common types.
"""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import accumulate, chain, islice, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ..errors import UsageError
from .columns import job_view
from .inference import dtype_of, to_series
from .limits import CELL_SIZE, rows_per_chunk
from .readers.chunks import Chunk

if TYPE_CHECKING:
    import polars as pl

FORMAT = 1
MANIFEST = "input.json"
SCHEMA = "schema.parquet"

Row = dict[str, Any]


class Manifest(msgspec.Struct):
    format: int
    digest: str = ""
    typed: bool = False  # whether all chunks are Parquet
    shapes: dict[str, Any] = {}  # by header, in the file's order
    matching: dict[str, str] = {}
    chunk_rows: list[int] = []
    row_size: int = 0  # bytes a row, in the chunk where they are largest
    stored_row_size: int = 0  # the same without the columns that a chunk leaves out
    typed_chunks: set[int] = set()  # the Parquet chunks, if only some are
    has_schema: bool = False
    faults: dict[int, str] = {}  # why a row fails without being run, by its index
    # Release 0.2 began the run, and so its files are read as `ReadOptions.verbatim` says.
    verbatim: bool = True
    verbatim_files: set[str] | None = None  # None: all


def chunk_path(folder: Path, number: int, *, typed: bool) -> Path:
    return folder / f"{number:06}.{'parquet' if typed else 'jsonl'}"


class StagedInput:
    """A staged copy of the input."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            manifest = msgspec.json.decode((folder / MANIFEST).read_bytes(), type=Manifest)
        except (OSError, msgspec.DecodeError) as error:
            raise UsageError(f"The run's copy of its input, in {folder}, cannot be read: {error}") from None
        if manifest.format != FORMAT:
            raise UsageError(f"{folder} has format {manifest.format}, and this nightmill reads {FORMAT}.")
        self._manifest = manifest
        self.digest = manifest.digest
        self.row_size = max(manifest.row_size, 2 * CELL_SIZE * len(manifest.shapes))  # a key and a value each
        self.stored_row_size = manifest.stored_row_size or manifest.row_size
        self.headers = list(manifest.shapes)
        self.matching = manifest.matching
        self.faults = manifest.faults
        self.verbatim = manifest.verbatim
        *self.chunk_starts, self.row_count = accumulate(manifest.chunk_rows, initial=0)

    def rows(self, *, nulls: bool = True) -> Iterator[Row]:
        """The rows as the job sees them.

        Without `nulls` a row has only its cells that are not None, so that the time follows the size of the
        file even if each row has keys of its own.
        """
        view = job_view(self.headers, self.matching)
        return self._rows(view) if nulls else map(_filled_cells, self._rows(view, complete=False))

    def sound_rows(self) -> Iterator[Row]:
        """The rows without a fault, which are those that the job is given."""
        if not self.faults:
            return self.rows()
        return (row for index, row in enumerate(self.rows()) if index not in self.faults)

    def verbatim_files(self) -> set[str]:
        if self._manifest.verbatim_files is not None:
            return self._manifest.verbatim_files
        return set(map(str, self.cells("path"))) if self.headers == ["path", "text"] else set()

    def first_rows(self) -> Iterator[Row]:
        """As many rows as make a chunk."""
        return islice(self.rows(), rows_per_chunk(self.row_size))

    def _rows(self, view: Mapping[str, str], *, complete: bool = True) -> Iterator[Row]:
        """The rows as dicts. `view` gives the header behind each key."""
        blank = dict.fromkeys(view)

        def of_chunk(chunk: Chunk) -> Iterator[Row]:
            names = [name for name, header in view.items() if header in chunk.columns]
            cells = [chunk.columns[view[name]] for name in names]
            by_row = zip(*cells, strict=True) if cells else repeat((), len(chunk.lines))
            rows: Iterator[Row] = map(dict, map(zip, repeat(names), by_row))
            return (blank | row for row in rows) if complete and len(names) < len(blank) else rows

        return chain.from_iterable(map(of_chunk, map(self.chunk, range(len(self.chunk_starts)))))

    def _is_typed(self, number: int) -> bool:
        return self._manifest.typed or number in self._manifest.typed_chunks

    def chunk(self, number: int) -> Chunk:
        """One chunk's cells as Python values, under the headers that it has."""
        if self._is_typed(number):
            frame, first = self.frame(number), self.chunk_starts[number] + 1
            return Chunk(list(range(first, first + frame.height)), dict(frame.to_dict(as_series=False)))
        content = chunk_path(self.folder, number, typed=False).read_bytes()
        return Chunk(*msgspec.json.Decoder().decode_lines(content))

    def cells(self, header: str) -> Iterator[Any]:
        """One column, from the first row to the last."""
        for chunk in map(self.chunk, range(len(self.chunk_starts))):
            yield from chunk.cells(header)

    def line_of(self, index: int) -> int | None:
        """Where a row stood in its file. None if that file has rows rather than lines."""
        number = bisect_right(self.chunk_starts, index) - 1
        return None if self._is_typed(number) else self.chunk(number).lines[index - self.chunk_starts[number]]

    def starts_with(self, other: "StagedInput") -> bool:
        """Whether a job sees the other's rows first, unchanged. Later rows may have further columns."""
        if self.digest == other.digest:
            return True
        view, other_view = (job_view(one.headers, one.matching) for one in (self, other))
        if self.row_count < other.row_count or not other_view.items() <= view.items():
            return False
        # Compared as JSON, where 1, 1.0 and true differ and NaN equals itself.
        encode = msgspec.json.Encoder(enc_hook=repr, order="deterministic").encode
        pairs = zip(other._rows(view), self._rows(view), strict=False)
        return all(encode(list(old.values())) == encode(list(new.values())) for old, new in pairs)

    @cached_property
    def schema(self) -> "pl.Schema":
        """The input's columns as they appear in the results."""
        import polars as pl

        if self._manifest.has_schema:
            return pl.read_parquet((self.folder / SCHEMA).read_bytes()).schema
        if self._manifest.typed:
            return self.frame(0).schema
        return pl.Schema({name: dtype_of(shape) for name, shape in self._manifest.shapes.items()})

    def frame(self, number: int) -> "pl.DataFrame":
        """One chunk, with its own columns and types. `conformed` gives it those of `schema`."""
        import polars as pl

        if self._is_typed(number):
            return pl.read_parquet(chunk_path(self.folder, number, typed=True).read_bytes())
        chunk, shapes = self.chunk(number), self._manifest.shapes
        headers: Sequence[str] = list(chunk.columns) or self.headers[:1]
        cells = {name: to_series(name, chunk.cells(name), shapes[name]) for name in headers}
        return pl.DataFrame(cells or None, height=len(chunk.lines))


def _filled_cells(row: Row) -> Row:
    return {name: cell for name, cell in row.items() if cell is not None} if None in row.values() else row
