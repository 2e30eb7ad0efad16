"""Which sampled answer belongs to which row.

A draw is stored under its request and its owner: the row's content, which copy of that row it is, and how
often the row has asked the same. So a row keeps its draws wherever it moves. A row that owns none, because
an unrelated cell changed, takes over a draw whose owner has left the input, rather than paying again.
"""

import sqlite3
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from typing import Any

import msgspec

from .store import Store

_encode = msgspec.json.Encoder(enc_hook=repr, order="deterministic").encode
_REMEMBERED_REQUESTS = 4096
_SHARED = "s"


def _fingerprint(encoded_row: bytes) -> int:
    return int.from_bytes(blake2b(encoded_row, digest_size=8).digest())


def shared_draw_key(request: str, owner: str, repeat: int) -> str:
    """The key of a draw that is made once for all rows."""
    return f"{request}.{_fingerprint(owner.encode()):016x}.{_SHARED}.{repeat:x}"


class Owners:
    """The rows of one input, at 20 bytes each."""

    def __init__(self, rows: Iterable[Mapping[str, Any]]) -> None:
        self._in_order = array("Q", (_fingerprint(_encode(row)) for row in rows))
        # Sorted in 256 ranges, since a list of all the numbers would take five times the memory.
        ranges = [array("Q") for _ in range(256)]
        for fingerprint in self._in_order:
            ranges[fingerprint >> 56].append(fingerprint)
        self._sorted = array("Q")
        while ranges:
            self._sorted.extend(sorted(ranges.pop(0)))
        self._copy = array("I")
        copies_seen = array("I", bytes(4 * len(self._sorted)))
        for fingerprint in self._in_order:
            place = bisect_left(self._sorted, fingerprint)
            self._copy.append(copies_seen[place])
            copies_seen[place] += 1

    def draw_key(self, request: str, row_index: int, repeat: int) -> str:
        return f"{request}.{self._in_order[row_index]:016x}.{self._copy[row_index]:x}.{repeat:x}"

    def owns(self, draw_key: str) -> bool:
        _, row, copy, _ = draw_key.split(".")
        if copy == _SHARED:
            return True
        fingerprint = int(row, 16)
        return int(copy, 16) < bisect_right(self._sorted, fingerprint) - bisect_left(
            self._sorted, fingerprint
        )


class Orphans:
    """Hands out stored draws that no row of the input owns, each to one new owner."""

    def __init__(self, store: Store, owners: Owners) -> None:
        self._store = store
        self._owners = owners
        self._unclaimed: dict[str, list[str]] = {}
        # A temporary database spills to disk, where a dict would grow with the input.
        self._claims = sqlite3.connect("")
        self._claims.execute("CREATE TABLE claims (heir TEXT PRIMARY KEY, draw TEXT UNIQUE) WITHOUT ROWID")
        self._any_claims = False

    async def adopt(self, heir: str) -> str | None:
        """The key of a draw to use in place of the missing `heir`, if there is one."""
        request = heir.partition(".")[0]
        if request not in self._unclaimed:
            stored = await self._store.draws_of(request)
            if not stored:
                return None
            if len(self._unclaimed) >= _REMEMBERED_REQUESTS:
                del self._unclaimed[next(iter(self._unclaimed))]
            self._unclaimed.setdefault(request, [key for key in stored[::-1] if not self._owners.owns(key)])
        if self._any_claims:
            for (draw,) in self._claims.execute("SELECT draw FROM claims WHERE heir = ?", (heir,)):
                return str(draw)
        unclaimed = self._unclaimed[request]
        while unclaimed:
            draw = unclaimed.pop()
            if self._claims.execute("INSERT OR IGNORE INTO claims VALUES (?, ?)", (heir, draw)).rowcount:
                self._any_claims = True
                return draw
        return None

    def close(self) -> None:
        self._claims.close()
