"""Values in cells: turning Python values into JSON ones, mending their text, and telling blanks."""

from collections.abc import Callable, Mapping
from pathlib import PurePath
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


def plain(value: Any, keep: tuple[type, ...] | None = None) -> Any:
    """`value` made of dicts, lists, text, numbers, Booleans, None and `keep` only; else TypeError."""
    try:
        return msgspec.to_builtins(value, str_keys=True, builtin_types=keep, enc_hook=_unwrap)
    except RecursionError:
        raise TypeError("A value that contains itself, or is nested this deep, cannot be a cell") from None


def _unwrap(value: Any) -> Any:
    if hasattr(value, "tolist"):  # numpy and torch, without importing them
        return value.tolist()
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, str | PurePath):
        return str(value)
    raise TypeError(f"A value of type {type(value).__name__} cannot be a cell")


def encode_plain(encode: Callable[[Any], T], value: Any) -> T:
    """Encode any value that a cell can hold with a msgspec encoder, mending its text only if that fails."""
    value = plain(value)
    try:
        return encode(value)
    except UnicodeEncodeError:
        return encode(replace_surrogates(value))


def replace_surrogates(value: Any) -> Any:
    """A plain value with U+FFFD in place of each half of a UTF-16 pair, which UTF-8 cannot hold."""
    if isinstance(value, str):
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, dict):
        return {replace_surrogates(key): replace_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_surrogates(item) for item in value]
    return value


def is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def without_nulls(value: Any) -> Any:
    """The value without its records' null fields. A typed table gives every record every key."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
