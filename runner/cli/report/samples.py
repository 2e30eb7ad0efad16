"""Choosing the rows that the report shows: all of a small table, and a spread of a large one."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from ...tables.exporting import flattened
from ...tables.frames import batches
from ...tables.results import ResultNames, scan_results

_ROWS_A_STATUS = {"ok": 1000, "truncated": 200, "refused": 200, "failed": 200}
_COLUMNS_A_GROUP = 20
_CELL_LENGTH = 1000


@dataclass(frozen=True)
class SampleRow:
    number: int
    status: str
    cells: list[str]


@dataclass(frozen=True)
class Samples:
    headers: list[str]
    rows: list[SampleRow]
    total: int


def sample_rows(results: Path, names: ResultNames) -> Samples:
    """Each status is spread over on its own, so that three failures in a million rows are all shown."""
    counts = dict(scan_results(results, names).group_by("status").len().collect().iter_rows())
    steps = {status: -(-count // _ROWS_A_STATUS[status]) for status, count in counts.items()}
    headers = _headers(names, with_error=bool(counts.keys() - {"ok"}))
    seen = dict.fromkeys(counts, 0)
    rows: list[SampleRow] = []
    start = 0
    for batch in batches(results):
        statuses = batch[names["statuses"]["status"]]
        for status, step in steps.items():
            places = (statuses == status).arg_true()
            chosen = places[-seen[status] % step :].gather_every(step)
            seen[status] += len(places)
            picked = batch[chosen]
            columns = [_texts(picked[header]) for header in headers]
            rows += [
                SampleRow(start + at + 1, status, cells) for at, *cells in zip(chosen, *columns, strict=True)
            ]
        start += batch.height
    return Samples(headers, sorted(rows, key=lambda row: row.number), start)


def _headers(names: ResultNames, *, with_error: bool) -> list[str]:
    groups = (names["inputs"], names["variants"], names["outputs"])
    headers = [
        header for group in groups for header in list(dict.fromkeys(group.values()))[:_COLUMNS_A_GROUP]
    ]
    return [*headers, names["statuses"]["error"]] if with_error else headers


def _texts(column: pl.Series) -> list[str]:
    texts = (
        "" if value is None else str(round(value, 4) or value) if isinstance(value, float) else str(value)
        for value in flattened(column)
    )
    return [text if len(text) <= _CELL_LENGTH else text[:_CELL_LENGTH] + "…" for text in texts]
