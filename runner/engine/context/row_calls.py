"""The calls of one row: each request's key and reply, and the count of the calls that are open."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from ...backends.reply import Reply
from ...backends.request import Request
from ...calls.calls import Calls, Deferred
from ...calls.clients import Client
from ...calls.single_flight import SingleFlight
from ...errors import RunStopped, UsageError
from ...spec.spec import Spec
from ...store.keys import Key
from ...store.sample_keys import shared_row_id
from ..folder.run_folder import RunFolder
from .branches import Branches
from .links import Links
from .row_samples import SampledCall
from .tally import Tally

T = TypeVar("T")

_TOOLS = 32  # at once: they reach other people's systems, which no pacing protects
# The calls inside `once` or a tool are not made in every replay of the row, so they are counted apart.
_inner_tally: ContextVar[Tally | None] = ContextVar("inner_tally", default=None)


class PassState(msgspec.Struct, dict=True):
    """What all rows of one pass have in common."""

    calls: Calls
    spec: Spec
    links: Links
    open: int = 0
    begun: int = 0
    waiting: int = 0  # the open calls that only wait for the job's own code, in `once`
    once: SingleFlight = msgspec.field(default_factory=lambda: SingleFlight(remember=True))
    tools: asyncio.Semaphore = msgspec.field(default_factory=lambda: asyncio.Semaphore(_TOOLS))

    @cached_property
    def run_id(self) -> str | None:
        """The same in every attempt at a run, wherever its folder is moved. A plan has none."""
        return RunFolder(Path(self.spec.folder)).read_store_mark() if self.spec.folder else None


class RowCalls(msgspec.Struct, eq=False):
    state: PassState
    row: int
    _tally: Tally

    @property
    def tally(self) -> Tally:
        return _inner_tally.get() or self._tally

    async def tracked(self, call: Coroutine[Any, Any, T]) -> T:
        """Await a call, and count it as open meanwhile. All that a job awaits from its `ctx` passes here."""
        tally, state = self.tally, self.state
        if tally.abandoned:
            call.close()
            raise asyncio.CancelledError
        tally.open += 1
        tally.calls += 1
        state.open += 1
        state.begun += 1
        branch = tally.branches.current()
        branch.in_call = True
        try:
            return await call
        except Deferred:
            pass
        except (RunStopped, UsageError) as error:
            state.calls.stop(error)
            raise
        finally:
            branch.in_call = False
            state.open -= 1
            tally.call_ended()
        return await tally.park()

    async def reply(self, client: Client, request: Request, shared: Hashable = False) -> tuple[Reply, bool]:
        """One request's reply, from the store or else new, and whether it was paid for just now."""
        calls, tally = self.state.calls, self.tally
        sources = client.sources.get(request.model) or await client.find_sources(request.model)
        spellings = client.backend.keys(request, sources)
        sampled = tally.next_sample(spellings, shared) if client.is_sampled(request) else None
        request.key, request.row = sampled.key if sampled else Key(spellings[0]), self.row
        reply, bought = calls.stored_reply(client, request, request.key), False
        if reply is None and sampled and (moved := await self.find_sample(sampled)):
            reply = calls.stored_reply(client, request, moved)
        if reply is None:
            reply, bought = await calls.new_reply(client, request, () if sampled else spellings[1:])
        tally.add(reply, calls.accept(client, request, reply, bought=bought))
        tally.has_bought |= bought
        return reply, bought

    def find_sample(self, call: SampledCall) -> Awaitable[Key | None]:
        """The key of a call's sample, if that is stored under an earlier id of the row or another place."""
        return call.equal_calls.find(call, self.state.calls.samples, self.tally.wait_for_other_branches)

    async def once(self, key: Hashable, variant: object, make: Callable[[], Awaitable[T]]) -> T:
        self.state.waiting += 1
        try:
            result, truncated = await self.state.once.run((key, id(variant)), lambda: self._make(key, make))
        finally:
            self.state.waiting -= 1
        self.tally.truncated |= truncated
        return result

    async def _make(self, key: Hashable, make: Callable[[], Awaitable[T]]) -> tuple[T, bool]:
        payer = self.tally
        with counted_apart(repr(key)) as tally:
            try:
                return await make(), tally.truncated
            finally:
                payer.add(tally, tally.cost)


@contextmanager
def counted_apart(name: str) -> Iterator[Tally]:
    """For the rest of this task, calls have their own tally, and samples that belong to this name."""
    tally = Tally(shared_row_id(name), Branches(asyncio.current_task()))
    _inner_tally.set(tally)
    try:
        yield tally
    except asyncio.CancelledError:
        if tally.abandoned:
            raise Deferred from None
        raise
    finally:
        tally.branches.job_ended()
        tally.branches.close()
