"""Replies and the pool's results, as values in the store."""

import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

import msgspec

from ..backends.reply import DISCARD, Reply
from ..errors import RunStopped
from ..store.keys import Key, digest
from ..store.store import Store

# Releases to 0.2.0 noted no time, so their answers are priced as of noon, UTC, on 1 January 2027.
UNDATED_ANSWERS_TIME = 1_798_804_800


class _StoredReply(msgspec.Struct, gc=False, omit_defaults=True):
    model: str
    value: Reply
    has_tags: bool = False  # its text is whole, and its `think` tags are read anew each time


class _StoredResult(msgspec.Struct, gc=False):
    model: str
    value: msgspec.Raw


_encode = msgspec.json.Encoder().encode
_decode_reply = msgspec.json.Decoder(_StoredReply).decode
_decode_result = msgspec.json.Decoder(_StoredResult).decode


class Answers:
    """The store's answers. A read gives None for a miss, and a write ends once it would survive a kill."""

    def __init__(self, store: Store) -> None:
        self.store = store
        # A stored value never changes, so the answer that replaces a void one has a key of its own.
        self._replacement_keys: dict[Key, Key] = {}

    def read_ahead(self, keys: Iterable[Key]) -> list[bool]:
        """Whether each key has a short answer. Those are quicker to read in this turn of the loop."""
        return self.store.reader.read_ahead(list(map(str, keys)))

    def reply(self, key: Key) -> Reply | None:
        stored: _StoredReply | None = self._read(_decode_reply, key)
        if stored is None:
            return None
        reply = stored.value
        if reply.finish_reason != "stop" and _is_void(reply):
            self._replacement_keys[key] = Key(digest(("replacement", str(key))))
            return self.reply(self._replacement_keys[key])
        reply.answered_at = reply.answered_at or UNDATED_ANSWERS_TIME
        return reply.with_tags_read() if stored.has_tags else reply

    def result(self, key: Key) -> bytes | None:
        stored: _StoredResult | None = self._read(_decode_result, key)
        return None if stored is None else bytes(stored.value)

    def store_reply(self, key: Key, model: str, reply: Reply) -> Awaitable[None]:
        """Store a reply with its date, so that it has the same cost now and at each resume."""
        reply.answered_at = reply.answered_at or int(time.time())
        if reply.tier == "batch":  # it may be collected before any row has looked for it
            self.reply(key)
        has_tags = bool(reply.whole_text)
        stored = _StoredReply(model, reply.with_tags_unread() if has_tags else reply, has_tags)
        return self.store.put(str(self._replacement_keys.get(key, key)), _encode(stored))

    def store_result(self, key: Key, model: str, result: bytes) -> Awaitable[None]:
        return self.store.put(str(key), _encode(_StoredResult(model, msgspec.Raw(result))))

    def _read(self, decode: Callable[[bytes], Any], key: Key) -> Any:
        stored = self.store.reader.get(str(key))
        try:
            return None if stored is None else decode(stored)
        except msgspec.DecodeError as error:
            raise RunStopped(
                f"The stored answer {key} is damaged ({error}). Run `nightmill store verify`."
            ) from None


def _is_void(reply: Reply) -> bool:
    """Release 0.2.0 stored replies that are to be discarded, and paused ones that cannot be continued."""
    reason = reply.finish_reason
    return reason == DISCARD or (reason == "pause_turn" and not reply.provider_items)
