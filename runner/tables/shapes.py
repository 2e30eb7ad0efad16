"""A column's type, worked out from all of its values, one chunk at a time.

A shape is itself a JSON value: None (no value seen yet), a scalar's name, `[item shape]`,
`{field: shape}`, or "json" for values that share no Parquet type and are kept as JSON text.
"""

from collections.abc import Sequence
from itertools import chain
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, TypeAlias, Union, get_args, get_origin

import msgspec

if TYPE_CHECKING:
    import polars as pl

Shape: TypeAlias = "str | list[Shape] | dict[str, Shape] | None"

_JSON = "json"
_LONG = "long"  # an integer that a float would round
_MAX_FIELDS = 256  # beyond this the keys are data, such as word counts, and not a record's fields
_MAX_DEPTH = 12


def declared_shape(annotation: Any) -> Shape:
    """The shape of a type such as `list[str]`; None where only the values can tell."""
    arguments = [argument for argument in get_args(annotation) if argument is not NoneType]
    if annotation in (bool, int, float, str):
        return str(annotation.__name__)
    if annotation is list or get_origin(annotation) is list:
        return [declared_shape(arguments[0]) if arguments else None]
    if get_origin(annotation) in (Union, UnionType) and len(arguments) == 1:
        return declared_shape(arguments[0])
    return None


def widen(shape: Shape, values: Sequence[Any], depth: int = 0) -> Shape:
    """The narrowest shape that holds both what `shape` held and `values`."""
    for kind in set(map(type, values)) - {NoneType}:
        if shape == _JSON or depth > _MAX_DEPTH:
            return _JSON
        if kind is list:
            shape = _widen_list(shape, [value for value in values if type(value) is list], depth)
        elif kind is dict:
            shape = _widen_record(shape, [value for value in values if type(value) is dict], depth)
        else:
            shape = _widen_scalar(shape, _integer_shape(values) if kind is int else kind.__name__)
    return shape


def _integer_shape(values: Sequence[Any]) -> str:
    bits = max(map(int.bit_length, [value for value in values if type(value) is int]))
    return "int" if bits <= 53 else _LONG if bits <= 63 else _JSON


def _widen_scalar(shape: Shape, scalar: str) -> Shape:
    if shape is None or shape == scalar:
        return scalar
    for wider in ("float", _LONG):
        if (shape, scalar) in (("int", wider), (wider, "int")):
            return wider
    return _JSON


def _widen_list(shape: Shape, lists: list[list[Any]], depth: int) -> Shape:
    if not isinstance(shape, list | NoneType):
        return _JSON
    item = widen(shape[0] if shape else None, list(chain.from_iterable(lists)), depth + 1)
    return _JSON if item == _JSON else [item]


def _widen_record(shape: Shape, records: list[dict[str, Any]], depth: int) -> Shape:
    if not isinstance(shape, dict | NoneType):
        return _JSON
    fields = dict(shape or {})
    keys = dict.fromkeys(chain.from_iterable(records))
    if len(fields.keys() | keys) > _MAX_FIELDS:
        return _JSON
    for key in keys:
        fields[key] = widen(fields.get(key), [record.get(key) for record in records], depth + 1)
    return _JSON if _JSON in fields.values() else fields


def _needs_json(shape: Shape) -> bool:
    """Parquet has no type for a record without fields."""
    if isinstance(shape, dict):
        return not shape or any(map(_needs_json, shape.values()))
    return _needs_json(shape[0]) if isinstance(shape, list) else shape == _JSON


def _dtype(shape: Shape) -> "pl.DataType":
    import polars as pl

    if isinstance(shape, list):
        return pl.List(_dtype(shape[0]))
    if isinstance(shape, dict):
        return pl.Struct({key: _dtype(field) for key, field in shape.items()})
    scalars = {"bool": pl.Boolean(), "int": pl.Int64(), _LONG: pl.Int64(), "float": pl.Float64()}
    return scalars.get(shape or "str", pl.String())


def to_series(name: str, values: Sequence[Any], shape: Shape) -> "pl.Series":
    """A column of `values`, all of which `shape` has been widened to hold."""
    import polars as pl

    as_json = _needs_json(shape)
    if not as_json and not isinstance(shape, list | dict):
        return pl.Series(name, values, _dtype(shape))
    encode = msgspec.json.Encoder().encode
    texts = pl.Series(
        name, [None if value is None else encode(value).decode() for value in values], pl.String
    )
    # Polars parses nested values from JSON many times faster than it converts Python's.
    return texts if as_json else texts.str.json_decode(_dtype(shape))
