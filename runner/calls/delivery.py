"""Where a run's misses go: to the pool, to a server now, or into a batch."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ..backends.reply import Reply
from ..backends.request import Request
from ..errors import RowError, RunStopped
from ..pacing.outage import time_after
from ..pool.model import Model
from ..pool.pool import Pool
from ..store.keys import Key
from ..store.lock_files import lock_files
from .answers import Answers
from .batches.batches import Batches
from .batches.policy import BatchPolicy
from .budget import Budget
from .calls import Deferred
from .clients import Client, Clients
from .counts import CallCounts
from .embedding_groups import EmbeddingGroups
from .live import LiveSender, Wire
from .locks import Locks
from .reply_checks import check_reply
from .retries import Retries
from .sockets import Sockets

_SLOW_REPLY_SECONDS = 10.0  # a request that has been out for longer is named in the display


class DeliveryOptions(msgspec.Struct, frozen=True):
    """The run's options that concern delivery."""

    retries: int
    patience: float
    live_at: float | None  # when batches give way to live requests
    job_parameters: Collection[str]


class Snapshot(NamedTuple):
    """What a run shows of its delivery."""

    in_flight: int
    limited_by: str
    batch_activity: str
    least_seconds_left: float
    slowest_reply: float
    spent: float
    unconfirmed: float
    latencies: list[float]  # of the live replies since the timeline last emptied the list


class Delivery:
    """The Executor of a run."""

    def __init__(
        self,
        clients: Clients,
        answers: Answers,
        pool: Pool,
        budget: Budget,
        batch_folder: Path,
        options: DeliveryOptions,
        counts: CallCounts,
        log: logging.Logger,
    ) -> None:
        self._answers = answers
        self._closing = ExitStack()
        self._locks = Locks(
            self._closing.enter_context(lock_files(answers.store.folder)), options.patience, counts
        )
        self._pool = pool
        self._counts = counts
        retries = Retries(options.retries, options.patience, counts, log)
        self._wire = Wire(budget, retries, Sockets(), options.job_parameters, log)
        self._senders: dict[tuple[Client, str], LiveSender] = {}
        self._embedders: dict[LiveSender, EmbeddingGroups] = {}
        self._failures: dict[Key, str] = {}  # of `run_once`
        policy = BatchPolicy(options.live_at, options.patience)
        self.batches = Batches(batch_folder, clients, answers, self._locks, budget, policy, counts, log)
        self._closing.callback(self.batches.close)

    async def reply(self, client: Client, request: Request) -> tuple[Reply, bool]:
        backend = client.backend
        if backend.in_pool:  # nothing is paid, so nothing needs to be locked, paced or reserved
            reply, _ = await backend.send(request, backend.encode(request))
            await self._store(client, request, reply)
            check_reply(client, request, reply)
            return reply, True
        if not self._locks.take(key := str(request.key)):
            await self._locks.wait_and_take(key, client.options.request_seconds)
        try:
            other_batches = self.batches.others_with(request.key)
            await asyncio.sleep(0)  # for a fresh look: another run may have bought it before the lock
            if stored := self._answers.reply(request.key):
                try:
                    check_reply(client, request, stored)
                    return stored, False
                except RowError:
                    # A batch's replies are stored unchecked. Like a live failure, a bad one fails its row
                    # in this attempt, and is asked again by the next.
                    if self.batches.has_answered(request.key):
                        raise
                await self._answers.store.delete(key)
            if self.batches.defers(client, request, other_batches):
                raise Deferred
            return await self._send_live(client, request), True
        finally:
            self._locks.release(key)

    async def compute(
        self, model: Model, arguments: Sequence[Any], settings: Mapping[str, Any], row: int
    ) -> bytes:
        return await self._pool.compute(model, arguments, settings, row)

    async def run_once(self, key: Key, name: str, fn: Callable[[], Awaitable[bytes]], row: int) -> bytes:
        """The call counts as in flight, so that a run which stops waits until its result is stored."""
        if key in self._failures:  # each round of batches runs the rows again
            raise RowError(self._failures[key])
        if not self._locks.take(str(key)):
            await self._locks.wait_and_take(str(key))
        try:
            if self._answers.store.waiting_for:
                await self._answers.store.flush()
            await asyncio.sleep(0)  # for a fresh look at the store
            if self._wire.halted:
                raise asyncio.CancelledError
            if (result := self._answers.result(key)) is None:
                self._wire.in_flight[id(fn)] = time.monotonic(), row
                await self._answers.store_result(key, name, result := await fn())
            return result
        except RowError as error:
            self._failures[key] = str(error)
            raise
        finally:
            self._wire.in_flight.pop(id(fn), None)
            self._locks.release(str(key))

    def snapshot(self) -> Snapshot:
        wire = self._wire
        return Snapshot(
            in_flight=len(wire.in_flight),
            limited_by=self._limited_by(),
            batch_activity=self.batches.activity,
            least_seconds_left=self._least_seconds_left(),
            slowest_reply=wire.slowest_reply,
            spent=wire.budget.spent,
            unconfirmed=wire.budget.unconfirmed,
            latencies=wire.latencies,
        )

    def _limited_by(self) -> str:
        """What the live requests are waiting for."""
        wire, named = self._wire, len({client for client, _ in self._senders}) > 1
        if store := self._answers.store.waiting_for:
            return store
        for (client, _), sender in self._senders.items():
            if reason := sender.health.waiting_for or (not wire.budget.waiting and sender.gate.limited_by):
                return f"{reason} ({client.name or client.options.backend})" if named else reason
        if wire.budget.waiting:
            return "--budget, which reserves each request's worst case; max_completion_tokens lowers that"
        if waits := wire.retries.long_waits:
            row = max(waits, key=waits.__getitem__)
            return f"row {row + 1:,}, which is tried again at {time_after(waits[row] - time.time())}"
        if other_run := self._locks.waiting_for:
            return other_run
        for sent_at, row in wire.in_flight.values():
            seconds = time.monotonic() - sent_at
            return f"row {row + 1:,}, sent {seconds:,.0f} s ago" if seconds > _SLOW_REPLY_SECONDS else ""
        return ""

    @property
    def wanted_calls(self) -> int:
        """How many open calls keep every gate full, with the next ones waiting."""
        return sum(2 * sender.gate.concurrency.limit for sender in self._senders.values())

    def _least_seconds_left(self) -> float:
        """The time until the last wait that a server has asked for is over."""
        outages = (sender.health.resumes_at for sender in self._senders.values() if sender.health.holding)
        return max(0.0, max([0.0, *outages, *self._wire.retries.long_waits.values()]) - time.time())

    def send_first(self, rows: Collection[int]) -> None:
        """Put the live requests of these rows before all others."""
        for sender in self._senders.values():
            sender.gate.put_first(rows)

    def halt(self) -> None:
        """Send no more. The requests in flight go on, as they are being paid for."""
        self._wire.halted = True
        for sender in self._senders.values():
            sender.halt()

    def close(self) -> None:
        self.halt()
        self._closing.close()

    def _send_live(self, client: Client, request: Request) -> Awaitable[Reply]:
        if (sender := self._senders.get((client, request.model))) is None:
            sender = self._senders[client, request.model] = LiveSender(client.backend, request, self._wire)
            self._wire.budget.share_rates(sender.gate)
        if request.texts:
            if sender not in self._embedders:
                self._embedders[sender] = EmbeddingGroups(sender, partial(self._store, client))
            return self._embedders[sender].send(request)
        return sender.send(request, partial(self._store, client))

    async def _store(self, client: Client, request: Request, reply: Reply) -> None:
        served = client.served.get(request.model)
        try:
            key = await served.key_for(request, reply) if served else request.key
            if key != request.key:  # another model wrote it, and would answer whatever else is sent
                self.halt()
            await self._answers.store_reply(key, request.model, reply)
        except RunStopped:
            self.halt()  # at once: whatever else is sent would be paid for and lost as well
            raise
        self._counts.requests += 1
        self._counts.input_tokens += reply.input_tokens
        self._counts.output_tokens += reply.output_tokens
        if served and key != request.key:
            served.check_reply(request, reply)  # stops the run, also if the row no longer waits for this
