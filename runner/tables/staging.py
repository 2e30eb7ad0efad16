"""Checking the whole input once, and copying it to where a resumed run will find it.

The folder holds `input.json` and one file a chunk: Parquet for a typed source, and otherwise two
lines of JSON, which are the rows' line numbers and their cells by column.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ..errors import UsageError
from .chunks import Chunk
from .columns import Columns, job_view
from .limits import BadInput
from .shapes import to_series, widen
from .sources import Reader, Source
from .writing import replacing

if TYPE_CHECKING:
    import polars as pl

FORMAT = 1
_MANIFEST = "input.json"

Row = dict[str, Any]


class _Manifest(msgspec.Struct):
    format: int
    digest: str = ""
    typed: bool = False
    shapes: dict[str, Any] = {}  # by header, in the file's order
    matching: dict[str, str] = {}
    chunk_rows: list[int] = []
    row_size: int = 0  # bytes a row, in the chunk where they are largest


class StagedInput:
    """A staged copy of the input."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            manifest = msgspec.json.decode((folder / _MANIFEST).read_bytes(), type=_Manifest)
        except (OSError, msgspec.DecodeError) as error:
            raise UsageError(f"The run's copy of its input, in {folder}, cannot be read: {error}") from None
        if manifest.format != FORMAT:
            raise UsageError(f"{folder} has format {manifest.format}, and this nightmill reads {FORMAT}.")
        self._typed, self._shapes = manifest.typed, manifest.shapes
        self.digest = manifest.digest
        self.row_size = manifest.row_size
        self.headers = list(manifest.shapes)
        self.matching = manifest.matching
        *self.chunk_starts, self.row_count = accumulate(manifest.chunk_rows, initial=0)

    def chunks(self) -> Iterator[list[Row]]:
        """The rows as the job sees them."""
        return (self._rows(self.chunk(number)) for number in range(len(self.chunk_starts)))

    def rows(self) -> Iterator[Row]:
        return chain.from_iterable(self.chunks())

    def chunk(self, number: int) -> Chunk:
        """One chunk's cells as Python values, under the file's headers."""
        if self._typed:
            frame, first = self.frame(number), self.chunk_starts[number] + 1
            return Chunk(list(range(first, first + frame.height)), dict(frame.to_dict(as_series=False)))
        content = _chunk_path(self._folder, number, typed=False).read_bytes()
        lines, columns = msgspec.json.Decoder().decode_lines(content)
        absent = [None] * len(lines)
        return Chunk(lines, {header: columns.get(header, absent) for header in self.headers})

    def frame(self, number: int) -> "pl.DataFrame":
        """One chunk as it appears in the results."""
        import polars as pl

        if self._typed:
            return pl.read_parquet(_chunk_path(self._folder, number, typed=True).read_bytes())
        columns = self.chunk(number).columns
        return pl.DataFrame(
            {name: to_series(name, columns[name], shape) for name, shape in self._shapes.items()}
        )

    def _rows(self, chunk: Chunk) -> list[Row]:
        view = job_view(self.headers, self.matching)
        cells: list[Sequence[Any]] = [chunk.columns[header] for header in view.values()]
        return list(map(dict, map(zip, repeat(list(view)), zip(*cells, strict=True))))

    def check(self, check_row: Callable[[Row], None]) -> None:
        for number in range(len(self.chunk_starts)):
            chunk = self.chunk(number)
            for line, row in zip(chunk.lines, self._rows(chunk), strict=True):
                try:
                    check_row(row)
                except UsageError as error:
                    raise BadInput(str(error), line) from None


def stage_input(
    source: Source,
    folder: Path,
    columns: Columns,
    *,
    check_row: Callable[[Row], None] | None = None,
    sheet: str | None = None,
) -> StagedInput:
    """Copy `source` into `folder`. Any fault in it is a UsageError that names the file and the line."""
    reader = Reader(source, columns, sheet)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        manifest = _copy(reader, folder, columns)
        (folder / _MANIFEST).write_bytes(msgspec.json.encode(manifest))
        staged = StagedInput(folder)
        if check_row:
            staged.check(check_row)
    except BadInput as fault:
        raise UsageError(f"{reader.place(fault.line)}: {fault}") from None
    return staged


def _copy(reader: Reader, folder: Path, columns: Columns) -> _Manifest:
    manifest = _Manifest(FORMAT)
    digest = hashlib.sha256()
    encoder = msgspec.json.Encoder()
    first_line = None
    for number, chunk in enumerate(reader.chunks()):
        manifest.typed = not isinstance(chunk, Chunk)
        path = _chunk_path(folder, number, typed=manifest.typed)
        if isinstance(chunk, Chunk):
            cells = encoder.encode(chunk.columns)
            path.write_bytes(b"%b\n%b" % (encoder.encode(chunk.lines), cells))
            for header, values in chunk.columns.items():
                manifest.shapes[header] = widen(manifest.shapes.get(header), values)
            manifest.chunk_rows.append(len(chunk.lines))
            first_line = first_line or chunk.lines[0]
        else:
            # By row, since Polars may split the same table differently next time.
            cells = encoder.encode_lines(chunk.rows())
            with replacing(path) as draft:
                chunk.write_parquet(draft, compression="lz4", statistics=False)
            manifest.shapes = dict.fromkeys(chunk.columns)
            manifest.chunk_rows.append(chunk.height)
        digest.update(cells)
        manifest.row_size = max(manifest.row_size, len(cells) // manifest.chunk_rows[-1])
    if not manifest.shapes:
        raise BadInput("There are no rows.")
    manifest.matching = columns.match(list(manifest.shapes), first_line)
    digest.update(encoder.encode([list(manifest.shapes), sorted(manifest.matching.items())]))
    manifest.digest = digest.hexdigest()
    return manifest


def _chunk_path(folder: Path, number: int, *, typed: bool) -> Path:
    return folder / f"{number:06}.{'parquet' if typed else 'jsonl'}"
