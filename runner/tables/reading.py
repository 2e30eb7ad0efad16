"""Reading an input file outside a run."""

import tempfile
from collections.abc import Iterator, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from .columns import Columns
from .staging import stage_input


def read_rows(
    path: str | PathLike[str], needs: Sequence[str | tuple[str, ...]] = (), optional: Sequence[str] = ()
) -> Iterator[dict[str, Any]]:
    """The rows of a file in any input format, as a job that needs these columns would see them.

    The whole file is checked before the first row is given; a fault raises UsageError.
    """
    with tempfile.TemporaryDirectory(prefix="nightmill-") as folder:
        for rows in stage_input(path, Path(folder), Columns(needs, optional)).chunks():
            yield from rows
