"""The keys that answers are stored under. Changing any of this changes the store's format."""

from collections.abc import Callable, Mapping
from hashlib import blake2b
from typing import Any, Self

import msgspec


class Key(msgspec.Struct, frozen=True, gc=False):
    """Where an answer is stored. Only a sample has a row id and a place, and others are shared by all rows.

    Its text is its parts, joined by dots.
    """

    request: str  # a digest of all that can change the answer
    row_id: str = ""
    place: str = ""  # which of the row's equal calls it answers

    def __str__(self) -> str:
        return f"{self.request}.{self.row_id}.{self.place}" if self.row_id else self.request

    @classmethod
    def parse(cls, text: str) -> Self:
        request, _, rest = text.partition(".")
        row_id, _, place = rest.rpartition(".")
        return cls(request, row_id, place)


def _by_its_key(value: Any) -> str:
    """An image or a document stands in a key as the hash of its content."""
    if key := getattr(value, "store_key", None):
        return str(key)
    raise TypeError(f"Encoding objects of type {type(value).__name__} is unsupported")


_encode = msgspec.json.Encoder(enc_hook=_by_its_key).encode
_NOTHING_HASHED = blake2b(digest_size=16)  # a copy is quicker than a new one
_GAP = b"\0"  # which JSON never holds

# These choose how an answer is delivered and billed, never what it says.
DELIVERY_FIELDS = frozenset(
    {"service_tier", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
)


def digest(value: Any) -> str:
    """128 bits of a JSON value, as hexadecimal text."""
    return _hashed(_encode(value))


def _hashed(encoded: bytes) -> str:
    hasher = _NOTHING_HASHED.copy()
    hasher.update(encoded)
    return hasher.hexdigest()


def request_key(source: str, body: Mapping[str, Any]) -> str:
    """The digest of a request to a server or to a model in the pool."""
    return digest((source, _sorted_fields(body)))


def request_keys(source: str, body: Mapping[str, Any], field: str) -> Callable[[Any], str]:
    """Gives `request_key` of this body with another value in one field. The rest is encoded once."""
    before, after = _encode((source, _sorted_fields({**body, field: msgspec.Raw(_GAP)}))).split(_GAP)
    return lambda value: _hashed(before + _encode(value) + after)


def _sorted_fields(body: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Only the top level is sorted: the order of a schema's fields changes the answer."""
    fields = []
    for name in sorted(body):
        if name not in DELIVERY_FIELDS:
            value = body[name]
            fields.append((name, int(value) if type(value) is float and value.is_integer() else value))
    return fields
