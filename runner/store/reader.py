"""Reading the store from the event loop. A read takes microseconds and never waits for a writer."""

import asyncio
import sqlite3
from pathlib import Path
from typing import Any

import msgspec
from diskcache.core import DBNAME, MODE_RAW

from ..errors import RunStopped

_CACHE_KILOBYTES = 16_000
_LONGEST_AHEAD = 16_000  # bytes. Hundreds of values are held at once, and one with logprobs may be megabytes.
_IS_PLAIN = f"raw = 1 AND mode = {MODE_RAW}"
_GET = f"SELECT CAST(value AS BLOB) FROM Cache WHERE key = ? AND {_IS_PLAIN}"
_GET_EACH = (
    "SELECT Cache.key, CAST(Cache.value AS BLOB) FROM json_each(?) AS wanted CROSS JOIN Cache "
    f"WHERE Cache.key = wanted.value AND {_IS_PLAIN} AND length(Cache.value) <= {_LONGEST_AHEAD}"
)
_FROM_PREFIX = "SELECT key FROM Cache WHERE key > ?1 AND key < ?1 || char(1114111)"


def store_failed(folder: Path, cause: BaseException) -> RunStopped:
    return RunStopped(f"The store in {folder} failed: {cause}.")


class Reader:
    """The reads of one turn of the loop share a snapshot, as taking one costs more than a read.

    So after `await asyncio.sleep(0)`, a read sees all that was committed before.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._connection = sqlite3.connect(folder / DBNAME, timeout=60, isolation_level=None)
        self._execute = self._connection.cursor().execute
        self._execute(f"PRAGMA cache_size = -{_CACHE_KILOBYTES}")
        self._snapshot_end: asyncio.Handle | None = None
        self._read_ahead: dict[str, bytes] = {}

    def read_ahead(self, keys: list[str]) -> list[bool]:
        """Read the short values in one statement, which takes half the time, for `get` to give in this turn.

        Returns whether each key has one.
        """
        self._read_ahead = found = dict(self._select(_GET_EACH, msgspec.json.encode(keys).decode()))
        return [key in found for key in keys]

    def get(self, key: str) -> bytes | None:
        if value := self._read_ahead.get(key):
            return value
        found = self._select(_GET, key)
        return found[0][0] if found else None

    def has_key_from(self, prefix: str) -> bool:
        return bool(self._select(f"{_FROM_PREFIX} LIMIT 1", prefix))

    def keys_from(self, prefix: str) -> list[str]:
        """What follows the prefix in each key that starts with it."""
        return [key[len(prefix) :] for (key,) in self._select(_FROM_PREFIX, prefix)]

    def first_and_last_from(self, prefix: str) -> list[str]:
        """What follows the prefix in the first and the last key that start with it."""
        queries = (f"{_FROM_PREFIX} ORDER BY key {order} LIMIT 1" for order in ("ASC", "DESC"))
        return [key[len(prefix) :] for query in queries for (key,) in self._select(query, prefix)]

    def close(self) -> None:
        if self._snapshot_end:
            self._snapshot_end.cancel()
        self._connection.close()

    def _select(self, query: str, key: str) -> list[Any]:
        try:
            if self._snapshot_end is None:
                self._execute("BEGIN")
                self._snapshot_end = asyncio.get_running_loop().call_soon(self._end_snapshot)
            return self._execute(query, (key,)).fetchall()
        except sqlite3.Error as error:
            raise store_failed(self._folder, error) from None

    def _end_snapshot(self) -> None:
        self._snapshot_end, self._read_ahead = None, {}
        self._connection.rollback()
