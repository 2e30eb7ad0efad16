"""Copying a results table, or some of its rows and columns, into the formats that other programs open."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from ..errors import UsageError, unknown_name
from .columns import headers_named
from .frames import chunk_length, named, row_count
from .limits import rows_per_chunk
from .names import ResultNames
from .repeats import has_repeats, read_groups, write_groups
from .writers.chat import Chat, write_chat
from .writers.excel import write_excel
from .writers.text import write_csv, write_jsonl
from .writing import saving

_DATA_SET_FILE = "train.parquet"  # the name from which datasets.load_dataset takes the split
_FORMATS = (".csv", ".jsonl", ".xlsx", ".parquet")


def file_for(target: Path) -> Path:
    """The file that an export to `target` writes. A name without an ending is a data set's folder."""
    if not target.suffix or (target.is_dir() and target.suffix.lower() not in _FORMATS):
        return target / _DATA_SET_FILE
    if target.suffix.lower() not in _FORMATS:
        raise UsageError(
            f"The name {target.name!r} must end in one of {', '.join(_FORMATS)}, or have no ending for a "
            "data set's folder."
        )
    return target


def export_table(
    results: Path,
    target: Path,
    *,
    select: Sequence[str] = (),
    where: str | None = None,
    distinct: bool = False,
) -> int:
    """Write the Parquet file `results` in the format that `target` names. Returns the number of rows."""
    file = file_for(target)
    with _usage_errors(where):
        table = pl.scan_parquet(results, glob=False)
        columns = list(map(named, headers_for(select, table.collect_schema().names()))) or [pl.all()]
        is_chosen = _condition(where)
        if distinct:  # with the condition as a field, so that a row which is left out hides no other
            is_chosen &= pl.struct(
                pl.struct(columns).alias("cells"), is_chosen.alias("chosen")
            ).is_first_distinct()
        table = table.filter(is_chosen).select(columns)
        groups = _groups(results, columns, is_chosen) if has_repeats(results) else None
        pieces = [table] if groups is None else _slices(groups)
        with saving(file) as draft:
            match file.suffix.lower():
                case ".csv":
                    write_csv(pieces, table.collect_schema(), draft)
                case ".jsonl":
                    write_jsonl(pieces, table.collect_schema(), draft)
                case ".xlsx":
                    write_excel(table, draft)
                case _ if groups is not None:
                    write_groups(groups, table.collect_schema(), draft)
                case _:
                    table.sink_parquet(draft, row_group_size=chunk_length(table))
        return row_count(table)


def _groups(results: Path, columns: list[pl.Expr], is_chosen: pl.Expr) -> Iterator[pl.DataFrame]:
    """The chosen rows and columns of each row group. A condition may look at the whole table."""
    table, start = pl.scan_parquet(results, glob=False), 0
    chosen = table.with_columns(is_chosen.alias("")).select("").collect().to_series()
    for group in read_groups(results, table.select(columns)):
        yield group.filter(chosen.slice(start, group.height))
        start += group.height


def _slices(groups: Iterator[pl.DataFrame]) -> Iterator[pl.LazyFrame]:
    """The groups in small slices, since a text format writes a long cell out in each row."""
    for group in groups:
        length = rows_per_chunk(group.estimated_size() / max(1, group.height))
        yield from (rows.lazy() for rows in group.iter_slices(length))


def export_chat(
    results: Path, target: Path, names: ResultNames, chat: Chat, *, where: str | None = None
) -> tuple[int, int]:
    """Write the `ok` rows as conversations. Returns how many were written, and how many were left out."""
    if target.suffix.lower() != ".jsonl":
        raise UsageError("Conversations are written as JSON Lines, so the name must end in .jsonl.")
    with _usage_errors(where):
        table = pl.scan_parquet(results, glob=False).filter(_condition(where))
        answered = table.filter(pl.col(names["statuses"]["status"]) == "ok")
        with saving(target) as draft:
            count = write_chat(answered, chat, draft)
        return count, row_count(table) - count


def _condition(where: str | None) -> pl.Expr:
    return pl.lit(True) if where is None else pl.sql_expr(where)


@contextmanager
def _usage_errors(condition: str | None) -> Iterator[None]:
    """Turn Polars' errors into usage errors. Some errors of a condition show only when a row meets them."""
    try:
        yield
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
        cause = str(error).partition("\n")[0]
        if condition is None:
            raise UsageError(f"The table cannot be exported: {cause}") from None
        raise UsageError(
            f"--where cannot be applied: {cause}\nIt is SQL, with text in 'single' quotes, odd column names "
            'in "double" ones, and CAST(stars AS INT) for numbers that came from a CSV file.'
        ) from None


def headers_for(given: Sequence[str], headers: list[str]) -> list[str]:
    """The headers that the user named, in any case. One name may hold several, with commas between them."""
    found = []
    for name in (part for one in given for part in ([one] if one in headers else one.split(","))):
        matches = headers_named(name, headers)
        if len(matches) != 1:
            raise UsageError(unknown_name("column", name, headers))
        found += matches
    return list(dict.fromkeys(found))
