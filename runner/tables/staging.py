"""Checking the whole input once, and copying it to where a resumed run will find it."""

import tempfile
import warnings
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from ..errors import UsageError
from .checks import BadRow, check_cells
from .columns import Columns
from .copying import InputCopy
from .earlier_results import ResultsReader
from .limits import BadInput
from .readers.chunks import Reader, ReadOptions
from .readers.documents import DocumentReader
from .sources import Source, readers_of
from .staged import Row, StagedInput


def read_rows(
    path: Source,
    needs: Sequence[str | tuple[str, ...]] = (),
    optional: Sequence[str] = (),
    *,
    sheet: str | None = None,
    encoding: str | None = None,
    allow_paths: Sequence[str | Path] = (),
) -> Iterator[Row]:
    """The rows of a file, or of any other input, as a job that needs these columns would see them.

    The whole input is checked before the first row is given; an error raises UsageError. A document
    that cannot be read gives a warning, and None as its text.
    """
    with tempfile.TemporaryDirectory(prefix="nightmill-") as folder:
        columns = Columns(needs, optional)
        staged = stage_input(
            path, Path(folder), columns, sheet=sheet, encoding=encoding, allow_paths=allow_paths
        )
        for index, fault in staged.faults.items():
            warnings.warn(f"Row {index + 1} has no text. {fault}", stacklevel=2)
        yield from staged.rows()


def stage_input(
    source: Source,
    folder: Path,
    columns: Columns,
    *,
    check_row: Callable[[Row], None] | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    allow_paths: Sequence[str | Path] = (),
    begun: StagedInput | None = None,
    runs: Sequence[ResultsReader] = (),
    group_by: str | None = None,
) -> StagedInput:
    """Copy `source` into `folder`. Any error in it is a UsageError that names the file and the line.

    `begun` is the copy of a run that this input may continue. Its files are read as they were for that.
    `runs` read the source if it is made of run folders.
    """
    grouped_columns = columns
    if group_by:
        from .grouping import group_rows, ungrouped_columns

        columns = ungrouped_columns(columns, group_by)
    allowed = [Path(one).expanduser() for one in allow_paths]
    options = ReadOptions(columns, sheet, encoding, folder, allowed, begun.folder if begun else None)
    verbatim_files = begun.verbatim_files() if begun and begun.verbatim else None
    if verbatim_files is not None:
        options = replace(options, verbatim=True, verbatim_files=verbatim_files)
    folder.mkdir(parents=True, exist_ok=True)
    if source is None:
        if wanted := [*(group[0] for group in columns.required), *filter(None, [group_by])]:
            raise UsageError(f"The job reads the column {wanted[0]!r}, so it needs --input.")
        return InputCopy(folder, columns).finish_as_empty_row()
    readers: Sequence[Reader] = runs or readers_of(source, options)
    copy, starts = InputCopy(folder, columns, verbatim_files), []
    for reader in readers:
        starts.append(copy.row_count)
        try:
            copy.add_table(reader.chunks())
        except BadInput as error:
            raise UsageError(f"{reader.location(error.line)}: {error}") from None
        if isinstance(reader, DocumentReader | ResultsReader):
            copy.faults.update({starts[-1] + index: fault for index, fault in reader.faults.items()})
    try:
        staged = copy.finish()
        if not staged.faults:  # which say better why a column is empty
            check_cells(staged, columns)
        if group_by:
            staged, starts = group_rows(staged, group_by, grouped_columns), []
        if check_row:
            _check_rows(staged, check_row)
    except BadRow as error:
        if not starts:
            raise UsageError(f"Group {error.index + 1:,}: {error}") from None
        number = bisect_right(starts, error.index) - 1
        line = staged.line_of(error.index) or error.index - starts[number] + 1
        raise UsageError(f"{readers[number].location(line)}: {error}") from None
    except BadInput as error:
        others = f" and {len(readers) - 1} more" if len(readers) > 1 else ""
        raise UsageError(f"{readers[0].location(None)}{others}: {error}") from None
    return staged


def _check_rows(staged: StagedInput, check_row: Callable[[Row], None]) -> None:
    for index, row in enumerate(staged.rows()):
        try:
            if index not in staged.faults:
                check_row(row)
        except UsageError as error:
            raise BadRow(str(error), index) from None
