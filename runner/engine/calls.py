"""Every model call goes through here: from the store if it is there, else made once and stored."""

import asyncio
from collections.abc import Callable, Coroutine, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from ..backends.local import LocalModels
from ..backends.reply import Reply
from ..errors import RunStopped, UsageError
from ..pool.model import Model
from ..pool.pool import Pool
from ..store.draws import Orphans, Owners
from ..store.keys import request_key
from ..store.store import Store
from .prices import Prices
from .progress import Progress
from .request import Deferred, Request, Sender


class _StoredReply(msgspec.Struct, gc=False):
    model: str
    value: Reply


class _StoredResult(msgspec.Struct, gc=False):
    model: str
    value: msgspec.Raw


_encode = msgspec.json.Encoder().encode
_decode_reply = msgspec.json.Decoder(_StoredReply).decode
_decode_result = msgspec.json.Decoder(_StoredResult).decode


class Calls:
    """With no pool, calls to it are deferred. `sender` may be swapped between passes over the rows."""

    sender: Sender

    def __init__(
        self,
        store: Store,
        owners: Owners,
        server: str | LocalModels,
        pool: Pool | None,
        prices: Prices,
        progress: Progress,
    ) -> None:
        self.owners = owners
        self.prices = prices
        self.progress = progress
        self.open = 0
        self.out_in_batches: dict[str, Path] = {}
        self.deferred_computes = self.stored_replies = self.stored_output_tokens = 0
        self.stopped: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()
        self._store = store
        self._server = server
        self._pool = pool
        self._orphans = Orphans(store, owners)
        self._underway: dict[str, asyncio.Task[Any]] = {}

    def stop(self, error: Exception) -> None:
        """Said here as well as raised, so that a job's `except` cannot keep a doomed run going."""
        if not self.stopped.done():
            self.stopped.set_result(error)

    async def key_of(self, body: Mapping[str, Any]) -> str:
        server = self._server
        return request_key(server if isinstance(server, str) else await server.source(body["model"]), body)

    async def reply(self, request: Request) -> tuple[Reply, float | None, bool]:
        """The reply, its price, and whether it was paid for just now."""
        stored = await self._store.get(request.key)
        if stored is None:
            first = request.key not in self._underway
            reply, bought = await self._once(request.key, lambda: self._buy(request))
            bought &= first
        else:
            reply, bought = self._read(_decode_reply, stored, request.key), False
        cost = self.prices.cost(request.body["model"], reply)
        if not bought:
            self.progress.cache_hits += 1
            self.stored_replies += 1
            self.stored_output_tokens += reply.output_tokens
            if cost is not None:
                self.progress.saved = (self.progress.saved or 0.0) + cost
        return reply, cost, bought

    async def keep(self, key: str, model: str, reply: Reply) -> None:
        await self._store.put(key, _encode(_StoredReply(model, reply)))
        self.progress.requests += 1
        self.progress.input_tokens += reply.input_tokens
        self.progress.output_tokens += reply.output_tokens

    async def compute(
        self, model: Model, arguments: Sequence[Any], settings: Mapping[str, Any], row: int
    ) -> Any:
        key = request_key(model.source, {"arguments": arguments, "settings": sorted(settings.items())})
        stored = await self._store.get(key)
        self.progress.cache_hits += stored is not None or key in self._underway
        if stored is None:
            result = await self._once(key, lambda: self._compute(key, model, arguments, settings, row))
        else:
            result = self._read(_decode_result, stored, key)
        return msgspec.json.decode(result)

    async def close(self) -> None:
        underway = list(self._underway.values())
        for task in underway:
            task.cancel()
        await asyncio.gather(*underway, return_exceptions=True)
        self._orphans.close()

    def _once(self, key: str, make: Callable[[], Coroutine[Any, Any, Any]]) -> asyncio.Future[Any]:
        # A task of its own: a row that is cancelled must not throw away an answer that is being paid for.
        task = self._underway.get(key)
        if task is None:
            task = self._underway[key] = asyncio.create_task(make(), name=key)
            task.add_done_callback(self._ended)
        return asyncio.shield(task)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._underway[task.get_name()]
        if not task.cancelled() and isinstance(error := task.exception(), RunStopped | UsageError):
            self.stop(error)

    async def _buy(self, request: Request) -> tuple[Reply, bool]:
        if "." in request.key and (orphan := await self._orphans.adopt(request.key)):
            return self._read(_decode_reply, await self._store.get(orphan) or b"", orphan), False
        if self.out_in_batches and (other := self.out_in_batches.get(request.key.partition(".")[0])):
            raise RunStopped(
                f"The run in {other} has these requests out in a batch, so they would be paid for twice. "
                "Resume that run first, to collect its answers."
            )
        return await self.sender.send(request, self.keep), True

    async def _compute(
        self, key: str, model: Model, arguments: Sequence[Any], settings: Mapping[str, Any], row: int
    ) -> bytes:
        if self._pool is None:
            self.deferred_computes += 1
            raise Deferred
        result = await self._pool.compute(model, arguments, settings, row)
        await self._store.put(key, _encode(_StoredResult(model.name, msgspec.Raw(result))))
        self.progress.computed += 1
        return result

    def _read(self, decode: Callable[[bytes], Any], stored: bytes, key: str) -> Any:
        try:
            return decode(stored).value
        except msgspec.DecodeError as error:
            raise RunStopped(
                f"The stored answer {key} is damaged ({error}). Run `nightmill store verify`."
            ) from None
