"""Submitting batches and waiting for them."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Collection, Mapping
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple, TypeVar

import msgspec

from ... import clock
from ...backends.batch import BatchBackend, BatchDraft, BatchStatus, QueueFull, Undecided
from ...backends.faults import Fault, FaultKind, Forbidden, NotFound
from ...errors import RowError, RunStopped
from ..clients import Client
from ..counts import CallCounts
from ..retries import backoff
from .policy import NO_LIVE_ANSWERS, BatchPolicy, answers_live, batches_failed
from .records import BatchRecord, BatchRecords
from .results import BatchResults

T = TypeVar("T")

_FIRST_POLL, _LONGEST_POLL = 0.2, 60.0
_LISTING_DELAY = 2.0  # a new batch may take a moment to be listed
_OVERDUE_SECONDS = 26 * 3600  # most providers end a batch themselves after 24 hours
_CANCELLING_SECONDS = 1800  # OpenAI says ten minutes
_TIMEOUTS_A_CALL = 6  # its time limit doubles with each


class Ended(NamedTuple):
    record: BatchRecord
    client: Client
    status: BatchStatus


class _Throttle(NamedTuple):
    """The provider has said for certain that it made no batch, and that it may later."""

    reason: str
    until: float


class _Pending(msgspec.Struct):
    """What the poller has learnt of a batch that is not over. What must outlast the run is in its record."""

    client: Client
    may_submit: bool
    lines: int = 0
    status: BatchStatus | None = None
    throttle: _Throttle | None = None
    is_undecided: bool = False  # the reply to its submission was lost, and the log has said so
    is_too_far_on: bool = False  # to be cancelled, and the log has said so


class _CallFailed(RunStopped):
    """The server is there, but refuses a call of its Batch API or keeps failing at it."""


class BatchPoller:
    def __init__(
        self,
        records: BatchRecords,
        results: BatchResults,
        policy: BatchPolicy,
        counts: CallCounts,
        log: logging.Logger,
    ) -> None:
        self._records = records
        self._results = results
        self._policy = policy
        self._counts = counts
        self._log = log
        self.activity = ""  # what the poller is waiting for, in words
        self._last_moved = 0.0  # when the run last had a batch at the provider, or began to submit

    async def settle(self, clients: Mapping[str, Client], sealed: Collection[str]) -> list[Ended]:
        """Return once none of the batches with these tokens is out. Only `sealed` ones may be submitted."""
        pending = {token: _Pending(client, token in sealed) for token, client in clients.items()}
        ended: list[Ended] = []
        began, pause, self._last_moved = datetime.now(), _FIRST_POLL, clock.now()
        while pending:
            # A later attempt submits anew what a full queue has turned away here.
            await self._records.check_not_taken_over()
            for token, batch in list(pending.items()):
                async with self._records.locked(token) as record:
                    is_over = record is None or await self._advance(record, batch)
                if is_over:
                    del pending[token]
                    if record and batch.status:
                        ended.append(Ended(record, batch.client, batch.status))
            if pending:
                self.activity = f"waiting since {began:%H:%M} for {self._describe(pending)}"
                await asyncio.sleep(self._policy.pause(pause))
                pause = min(1.3 * pause, _LONGEST_POLL)
        self.activity = ""
        return ended

    def _describe(self, pending: Mapping[str, _Pending]) -> str:
        text = f"{len(pending)} batches"
        if others := len(pending.keys() - self._records.own.keys()):
            text += f", {others} of another run on this store (--no-batch cancels)"
        if unsent := sum(batch.throttle is not None for batch in pending.values()):
            text += f", {unsent} not yet taken by the provider's full queue"
        answered = sum(batch.status.answered for batch in pending.values() if batch.status)
        return f"{text}: {answered:,} of {sum(batch.lines for batch in pending.values()):,} answered"

    async def _advance(self, record: BatchRecord, batch: _Pending) -> bool:
        """Take a batch one step on. True once it is over."""
        client, api, policy = batch.client, batch.client.backend.batches, self._policy
        if record.cost is not None or api is None:  # another run has collected it
            self._records.update(record, cost=record.cost or 0.0)
            return True
        batch.lines = record.lines
        try:
            if record.batch_id is None:
                await self._retrying(client, lambda: self._submit(record, batch, api))
                if record.batch_id:
                    await self._records.announce(record)
            if (batch_id := record.batch_id) is None:
                return record.cost is not None
            status = batch.status = await self._retrying(client, lambda: api.poll(batch_id))
            self._last_moved = clock.now()
            if status.ended:
                await self._retrying(client, lambda: self._results.collect(record, client, status))
                self._log.info("Batch %s is over (%s).", batch_id, status.state)
                await self._discard(record, api, status)
                self._results.raise_any_stop()
                return True
        except QueueFull as error:
            batch.status = BatchStatus("", "failed", ended=True, queue_full=True, rejection=str(error))
            return True
        except Undecided as why:
            if not batch.is_undecided:
                self._log.warning("The reply to a new batch was lost, so the run waits: %s.", why)
            batch.is_undecided = True
            return False
        except NotFound as error:
            if self._records.is_remote(record):
                await self._records.leave_to_payer(record)
                return True
            return self._lose(record, f"its provider no longer has it, or its results ({error})")
        except _CallFailed as error:
            if record.cost is not None or not record.file_id:  # so nothing is out
                raise batches_failed(client, str(error)) from None
            return self._lose(record, str(error), is_gone=False, must_send_live=policy.must_send_live(client))
        if policy.must_send_live(client) or (record.token in self._records.own and not client.options.batch):
            if not answers_live(client):
                raise RunStopped(f"{NO_LIVE_ANSWERS} So batch {batch_id} is left running.", "--batch")
            if status.may_cancel or record.cancelled_at:
                return await self._cancel(record, api, status)
            if not batch.is_too_far_on:
                self._log.warning("Batch %s is waited for, as cancelling might lose paid answers.", batch_id)
            batch.is_too_far_on = True
        if status.expires and 0 < record.submitted_at < time.time() - _OVERDUE_SECONDS:
            return await self._cancel(record, api, status)
        return False

    async def _submit(self, record: BatchRecord, batch: _Pending, api: BatchBackend) -> None:
        """Try to submit a batch. Its record then has an id, is closed at no cost, or waits for its turn."""
        records, client, throttle = self._records, batch.client, batch.throttle
        # With a handle, a batch may have been made, and the reply lost.
        if record.file_id and not throttle and (found := await _find(api, records.draft(record))):
            records.update(record, batch_id=found, submitted_at=time.time())
        elif not (batch.may_submit and self._policy.uses_batches(client) and records.has_lines(record)):
            await self._close_unsent(record, api)
        elif throttle and self._has_waited_too_long():
            await self._close_unsent(record, api)
            raise _CallFailed(f"The provider has taken no batch within --patience: {throttle.reason}")
        elif not throttle or clock.now() >= throttle.until:
            try:
                await self._create(record, batch, api)
            except (RowError, RunStopped, QueueFull) as error:
                await self._close_unsent(record, api)
                if isinstance(error, NotFound | RowError):
                    raise batches_failed(client, f"The server does not take the batch: {error}") from None
                raise

    async def _create(self, record: BatchRecord, batch: _Pending, api: BatchBackend) -> None:
        records = self._records
        records.update(record, file_id=record.file_id or await api.prepare(records.draft(record)))
        if is_first_try := not batch.throttle:
            await records.before_submitting(record)
        batch.throttle = None
        try:
            batch_id = await api.create(records.draft(record))
        except Fault as fault:
            if not fault.kind.is_throttled:
                raise
            if is_first_try:
                self._log.warning("The provider takes no batch just now, so the run waits: %s", fault)
            batch.throttle = _Throttle(str(fault), clock.now() + fault.wait)
            return
        records.update(record, batch_id=batch_id, submitted_at=time.time())
        self._log.info("Submitted batch %s with %d requests.", batch_id, record.lines)

    async def _close_unsent(self, record: BatchRecord, api: BatchBackend) -> None:
        self._records.update(record, cost=0.0)
        await self._discard(record, api, None)

    async def _discard(self, record: BatchRecord, api: BatchBackend, status: BatchStatus | None) -> None:
        if not self._records.is_remote(record):
            await self._records.withdraw(record)
            await _try_once(api.discard(self._records.draft(record), status))

    def _has_waited_too_long(self) -> bool:
        """Whether --patience has run out. It does not before the time of --live-after."""
        is_due_live = (self._policy.live_at or 0.0) > time.time()
        return not is_due_live and clock.now() > self._last_moved + self._policy.patience

    async def _cancel(self, record: BatchRecord, api: BatchBackend, status: BatchStatus) -> bool:
        if not record.cancelled_at:
            self._log.info("Cancelling batch %s. The answers that it has so far are kept.", status.id)
            self._records.update(record, cancelled_at=time.time())
        elif time.time() > record.cancelled_at + _CANCELLING_SECONDS:
            return self._lose(record, f"it is still {status.state}, long after it was cancelled")
        if not status.cancelling:
            await _try_once(api.cancel(status.id))
        return False

    def _lose(
        self, record: BatchRecord, cause: str, *, is_gone: bool = True, must_send_live: bool = False
    ) -> bool:
        """Stop the run for a lost batch, as another key or address may find it. The next time, give it up.

        A batch that may well come back is only given up by a run that wants no more batches.
        """
        name = record.batch_id or record.token
        if record.reported_lost and (is_gone or must_send_live):
            self._log.warning("Batch %s is given up: %s.", name, cause)
            self._records.give_up(record)
            return True
        self._records.update(record, reported_lost=True)
        raise RunStopped(
            f"Batch {name} cannot be collected: {cause}. Check the key and the server. If that is still so "
            f"when you resume{'' if is_gone else ' with --no-batch'}, its {record.lines:,} requests are paid "
            "for again."
        )

    async def _retrying(self, client: Client, call: Callable[[], Awaitable[T]]) -> T:
        deadline, failures, timeouts = clock.now() + self._policy.patience, 0, 0
        while True:
            seconds = client.options.request_seconds * 2**timeouts  # a large file on a slow line needs more
            try:
                async with clock.timeout(seconds):
                    return await call()
            except (RowError, Forbidden) as error:
                raise _CallFailed(f"The Batch API refused a call: {error}") from None
            except TimeoutError:
                fault = Fault(FaultKind.TIMEOUT, f"a call took more than {seconds:g} s")
                timeouts += 1
            except Fault as raised:
                fault = raised
            if timeouts >= _TIMEOUTS_A_CALL or clock.now() + fault.wait > deadline:
                kind = RunStopped if fault.kind is FaultKind.UNREACHABLE else _CallFailed
                raise kind(f"No answer from the Batch API within --timeout and --patience: {fault}")
            failures += 1
            self._counts.retried("batch call")
            self.activity = f"waiting for the Batch API: {fault}"
            self._log.debug("A Batch API call is tried again: %s", fault)
            await asyncio.sleep(self._policy.pause(backoff(failures, fault.wait)))


async def _find(api: BatchBackend, draft: BatchDraft) -> str | None:
    """The id of any batch that was made from this draft."""
    with suppress(NotFound):  # the server has no batches at all
        if found := await api.find(draft):
            return found
        await asyncio.sleep(_LISTING_DELAY)
        return await api.find(draft)
    return None


async def _try_once(call: Awaitable[None]) -> None:
    """Ignore a failure. The next poll repeats a cancellation, and the provider's expiry deletes files."""
    with suppress(Fault, RowError, RunStopped, TimeoutError):
        await asyncio.wait_for(call, _LONGEST_POLL)
