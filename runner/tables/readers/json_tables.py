"""A whole table in one JSON object, as pandas and web APIs write it, which must not pass for one row."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from ..columns import Columns
from ..limits import BadInput
from .chunks import Record
from .json_rows import PANDAS_ADVICE

Row = dict[str, Any]

_INDEX = "index"
_UNCLEAR = f"This object could be one row or a whole table. Put a single row in [ ] brackets. {PANDAS_ADVICE}"


def unpack_table(records: Iterator[Record], columns: Columns, *, by_line: bool) -> Iterator[Record]:
    """The records as they are, unless there is only one and it holds a table: then that table's rows."""
    first = list(islice(records, 2))
    rows = _rows(first[0][2], columns, by_line=by_line) if len(first) == 1 else None
    if rows is None:
        return chain(first, records)
    line, size, _ = first[0]
    return ((line, size // len(rows), row) for row in rows)


def _rows(whole: Row, columns: Columns, *, by_line: bool) -> list[Row] | None:
    data, names, values = whole.get("data"), whole.get("columns"), list(whole.values())
    if whole.keys() <= {"columns", "index", "data"} and _list_of(str, names) and _list_of(list, data):
        return _split(whole["columns"], whole["data"], whole.get("index"))
    if whole.keys() == {"schema", "data"} and _list_of(dict, data) and type(whole["schema"]) is dict:
        rows: list[Row] = whole["data"]  # pandas' orient "table"
        numbered = all(row.get(_INDEX) == number for number, row in enumerate(rows))
        return [{key: row[key] for key in row if key != _INDEX} for row in rows] if numbered else rows
    if (
        values
        and _list_of(dict, values)
        and (found := _labelled(whole, columns, by_line=by_line)) is not None
    ):
        return found
    if columns.missing(list(whole)):  # as in {"count": 2, "results": [...]}
        inner = [rows for rows in values if _list_of(dict, rows) and not columns.missing(_keys(rows))]
        return inner[0] if len(inner) == 1 else None
    if not by_line and (_columns_as_lists(values) or (not columns.required and _wraps_rows(whole))):
        raise BadInput(_UNCLEAR)
    return None


def _split(names: list[str], data: list[list[Any]], labels: Any) -> list[Row]:
    """The rows of pandas' orient "split"."""
    labels = labels if isinstance(labels, list) else range(len(data))
    if len(labels) != len(data) or any(len(cells) != len(set(names)) for cells in data):
        raise BadInput("Each row under `data` needs one cell for each of `columns`, whose names must differ.")
    return _with_index([dict(zip(names, cells, strict=False)) for cells in data], labels)


def _labelled(whole: dict[str, Row], columns: Columns, *, by_line: bool) -> list[Row] | None:
    """The rows of pandas' orients "columns" and "index", which are both objects in an object."""
    outer, inner = list(whole), _keys(whole.values())
    rectangular = all(len(cells) == len(inner) for cells in whole.values())
    outer_named, inner_named = not columns.missing(outer), not columns.missing(inner)
    if outer_named and rectangular and _numbers(inner) and not _numbers(outer):
        return _with_index([{name: whole[name][label] for name in outer} for label in inner], inner)
    if inner_named and (not outer_named or _numbers(outer)):
        return _with_index(list(whole.values()), outer)
    # With labels that are words, nothing tells a table from a row of records.
    if outer_named and rectangular and not (by_line and len(outer) == 1):
        raise BadInput(_UNCLEAR)
    return None


def _with_index(rows: list[Row], labels: Sequence[Any]) -> list[Row]:
    """The rows, with a column for their labels if those say more than a row's position."""
    if all(str(label) == str(number) for number, label in enumerate(labels)):
        return rows
    name, taken = _INDEX, _keys(rows)
    while name in taken:
        name += "_"
    return [{name: label, **row} for label, row in zip(labels, rows, strict=True)]


def _columns_as_lists(values: list[Any]) -> bool:
    """Whether the values are columns, as in {"id": [1, 2], "text": ["a", "b"]}."""
    if not _list_of(list, values) or len(lengths := set(map(len, values))) != 1 or lengths.pop() < 2:
        return False
    return not all(_list_of(dict, cells) for cells in values)  # a conversation is one row


def _wraps_rows(whole: Row) -> bool:
    """Whether the object only wraps a list of rows, as in {"data": [{...}, {...}]}."""
    return len(whole) == 1 and "messages" not in whole and _list_of(dict, *whole.values())


def _list_of(kind: type, value: Any) -> bool:
    return type(value) is list and all(type(item) is kind for item in value)


def _keys(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))


def _numbers(labels: list[str]) -> bool:
    return all(label.removeprefix("-").isdecimal() for label in labels)
