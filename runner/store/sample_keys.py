"""The keys of samples, and the marker keys that say which row a sample belongs to.

A sample's key is `REQUEST.ROW.PLACE`, so a row keeps its samples wherever it moves in the input. A new column
gives the row another id. The store lists the sets of columns that it has seen, and the row's earlier ids
follow from those. Marker keys record this:

    columns NAMES                   an input with these columns has had samples
    row OLD COLUMNS NEW             in inputs with these columns, the row OLD has become NEW
    REQUEST-ROW.PLACE=ROW.PLACE     the call on the left uses the sample that was stored on the right
    alias KEY=KEY                   within one run, a tool call has the result that is stored on the right
"""

from base64 import b32encode
from collections.abc import Iterator
from hashlib import blake2b

from .keys import Key
from .reader import Reader
from .row_index import hash_of

HASHED_PLACE_LENGTH = 8  # all that a batch's custom_id has room for
_SHARED = "s"


def hashed_place(branch: str, repeat: int) -> str:
    """The place of a request that a branch makes after it has made the same one `repeat` times."""
    return b32encode(blake2b(f"{branch}#{repeat}".encode(), digest_size=5).digest()).decode().lower()


def spare_place(place: str) -> str:
    """Where to keep a sample whose row may lack the samples that came before it.

    An earlier branch may be given it, so the branch at its own place must not find it there as well.
    """
    return hashed_place(place, -1) if len(place) == HASHED_PLACE_LENGTH else place


def shared_row_id(name: str) -> str:
    """What stands for the row in the keys of samples that all rows share."""
    return f"{hash_of(name.encode()):016x}.{_SHARED}"


def is_shared(row_id: str) -> bool:
    return row_id.endswith(_SHARED)


def move_marker(stored: Key, row_id: str, place: str) -> str:
    return f"{stored.request}-{row_id}.{place}={stored.row_id}.{stored.place}"


def moved_samples(reader: Reader, request: str, row_id: str = "") -> Iterator[tuple[Key, Key]]:
    """The key of each call, of one row or of any, whose sample is stored elsewhere, and that sample's key."""
    row = f"{row_id}." if row_id else ""
    for marker in reader.keys_from(f"{request}-{row}"):
        call, stored = (row + marker).split("=")
        yield Key.parse(f"{request}.{call}"), Key.parse(f"{request}.{stored}")


def samples_of_row(reader: Reader, request: str, row_id: str) -> dict[str, Key]:
    """Where each of a row's samples of a request is stored, by its place. Pruned ones are left out."""
    moves = moved_samples(reader, request, row_id)
    moved = {key.place: stored for key, stored in moves if reader.get(str(stored))}
    return moved | {place: Key(request, row_id, place) for place in reader.keys_from(f"{request}.{row_id}.")}
