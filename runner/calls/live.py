"""Sending requests to one model now: through its gate, within the budget, and again after a fault."""

import asyncio
import itertools
import logging
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace

import msgspec

from .. import clock
from ..backends.backend import Backend, Limits
from ..backends.faults import BadParameter, Fault, FaultKind, Forbidden, ReplyTooLarge
from ..backends.reply import Reply
from ..backends.request import Request
from ..errors import RowError, RunStopped, UsageError
from ..pacing.gate import Gate
from .budget import Budget
from .health import Health
from .reply_checks import check_prompt_was_read
from .retries import History, Retries
from .single_flight import SingleFlight
from .sockets import Sockets

_PREFIX_GROUP_ROWS = 512  # rows are reordered only this far, so that none waits for long
_PROBE_TOKENS = 16  # the least that every model accepts
_LEARNING_RATE = 0.1  # the guesses at token counts follow about the last ten replies
# Seconds between looks at the server's queue: short while the first requests go out, and then ever longer.
_FIRST_QUEUE_GAP, _QUEUE_GAP, _QUEUE_LOOKS_MISSED = 0.1, 1.0, 5
_JOB_LEVEL_FIELDS = ("model", "service_tier", "response_format")  # besides the job's request parameters

# Stores a reply. Until it has, the request counts as in flight.
StoreReply = Callable[[Request, Reply], Awaitable[None]]


class _Adapted(Exception):
    """The server has rejected a parameter, and the backend will now spell the request in another way."""


class Wire(msgspec.Struct):
    """What all the live senders of a run share."""

    budget: Budget
    retries: Retries
    sockets: Sockets
    job_parameters: Collection[str]
    log: logging.Logger
    halted: bool = False
    # When each request that is being paid for was sent, with its row, oldest first.
    in_flight: dict[int, tuple[float, int]] = {}
    slowest_reply: float = 0.0
    latencies: list[float] = []


class LiveSender:
    """Sends the live requests to one model, since each model has its own limits and outages."""

    def __init__(self, backend: Backend, first: Request, wire: Wire) -> None:
        options = backend.options
        self.backend = backend
        self._wire = wire
        most_sockets = wire.sockets.make_room(options.concurrency)
        self.gate = Gate(options.concurrency, options.rpm, options.tpm, options.request_seconds, most_sockets)
        self.stated_limits: Limits = {}  # in the latest reply that had any
        plain = Request(first.model, texts=first.texts[:1])
        self.health = Health(lambda: self._probe(plain), wire.retries.patience, wire.log)
        self._probes = itertools.count(1)
        self._parameter_probes = SingleFlight(remember=True)
        self._watching: asyncio.Task[None] | None = None
        self._tokens_per_guess, self._usual_output = 1.0, 64.0
        self._newest_row = 0
        self._accepted_any = False

    def halt(self) -> None:
        """Send no more. The requests in flight go on, as they are being paid for."""
        self.gate.close()
        self.health.close()
        self._parameter_probes.cancel()
        if self._watching:
            self._watching.cancel()

    async def send(self, request: Request, store: StoreReply) -> Reply:
        """Send a request until it is answered or given up. No other loop repeats a live request."""
        backend, gate, wire = self.backend, self.gate, self._wire
        if backend.options.flex and not request.texts:
            request = replace(request, parameters={**request.parameters, "service_tier": "flex"})
        text, media = request.contents()
        guess, cap = backend.input_tokens(request.model, text, media), request.output_cap
        self._newest_row = max(self._newest_row, request.row)
        history: History | None = None
        while True:
            if backend.starting:
                await backend.ready()
            # A retry queues behind what is waiting, so that hopeless requests cannot block the rest.
            row = self._newest_row if history else request.row
            order = (row // _PREFIX_GROUP_ROWS, text) if backend.reuses_prefixes else row
            tokens = guess * max(1.0, self._tokens_per_guess), self._usual_output if cap is None else cap
            ticket = await gate.enter(order, *tokens, request.row)
            if self.health.holding:
                gate.leave()
                await self.health.check()
                continue
            if wire.budget.is_stalled:  # or all that pass the gate meanwhile would leave at once
                gate.leave()
                await wire.budget.recover()
                continue
            self._watching = self._watching or asyncio.create_task(self._watch_queue())
            try:
                if media:
                    await backend.upload(request)
                reply, limits, sent_at = await self._exchange(request, has_media=bool(media))
                now = time.monotonic()
                gate.answered(ticket, limits, reply.output_tokens, sent_at, now)
                check_prompt_was_read(request, reply)
                self._learn(reply, limits, guess, now - sent_at)
                await store(request, reply)
                return reply
            except _Adapted:
                continue
            except (Fault, Forbidden, BadParameter) as raised:
                error = raised
                if isinstance(error, Fault) and not wire.retries.is_too_long(error):  # or it is this row's
                    gate.failed(ticket, error, error.limits, ticket.requests.time, time.monotonic())
            finally:
                wire.in_flight.pop(id(request), None)
                gate.leave()
            if isinstance(error, BadParameter):
                if await self._is_job_level_error(error, request):
                    raise RunStopped(f"The server rejects the job's {error.parameter!r}. {error}")
                raise error
            history = history or History(clock.now())
            await wire.retries.after(error, request.row, history, self.health)

    async def _exchange(self, request: Request, *, has_media: bool = False) -> tuple[Reply, Limits, float]:
        """Send a request once, within the budget. Returns its reply, the limits, and when it was sent.

        The caller takes the request out of `wire.in_flight`.
        """
        backend, wire = self.backend, self._wire
        async with wire.sockets.slot(has_media=has_media):
            bound = await wire.budget.reserve(backend, request)
            cost: float | None = 0.0
            encoded = None
            try:
                # Only now, as the body holds the content of any media.
                encoded = (
                    await asyncio.to_thread(backend.encode, request) if has_media else backend.encode(request)
                )
                if wire.halted:
                    raise asyncio.CancelledError
                sent_at, sent_by_clock = time.monotonic(), clock.now()
                wire.in_flight[id(request)] = sent_at, request.row
                cost = None  # until a reply says otherwise, the reservation stands as spent
                reply, limits = await self.gate.within_timeout(backend.send(request, encoded))
                if len(reply.embeddings) != len(request.texts):
                    counts = f"{len(request.texts)} texts got {len(reply.embeddings)} embeddings"
                    raise Fault(FaultKind.BROKEN_REPLY, counts)
                cost = backend.prices.cost(request.model, reply)
                if bound.stated:
                    wire.budget.learn(backend, request.model, bound.stated, cost or 0.0)
            except BaseException as error:
                wire.budget.settle(bound, cost if _may_be_billed(error) else 0.0)
                is_rejected = isinstance(error, BadParameter) and encoded and backend.adapt(encoded, error)
                if is_rejected and backend.encode(request) != encoded:
                    raise _Adapted from None
                raise
        wire.budget.settle(bound, cost)
        self.health.outage.answered(sent_by_clock, clock.now())
        return reply, limits, sent_at

    async def _probe(self, like: Request) -> None:
        """Send a tiny request with the parameters of this one."""
        text = f"Say OK. ({next(self._probes)})"  # numbered, so that no cache can answer for the server
        if like.texts:
            probe = replace(like, texts=[text])
        else:
            capped = like if like.output_cap else like.with_output_cap(_PROBE_TOKENS)
            probe = replace(capped, messages=[{"role": "user", "content": text}])
        await self.backend.ready()
        try:
            await self._exchange(probe)
        except _Adapted:
            await self._probe(like)
        finally:
            self._wire.in_flight.pop(id(probe), None)

    async def _is_job_level_error(self, error: BadParameter, request: Request) -> bool:
        """Whether the parameter is rejected whatever the prompt, so that no row could pass."""

        async def rejects() -> bool:
            try:
                await self._probe(request)
            except (Fault, RowError) as again:
                return isinstance(again, BadParameter) and again.parameter == error.parameter
            return False

        if self._accepted_any or error.parameter not in (*self._wire.job_parameters, *_JOB_LEVEL_FIELDS):
            return False
        return await self._parameter_probes.run(error.parameter, rejects)

    async def _watch_queue(self) -> None:
        gap, chances = _FIRST_QUEUE_GAP, 1  # a server that has never told its queue is not asked again
        while chances:
            await asyncio.sleep(gap)
            gap = min(2 * gap, _QUEUE_GAP)
            if self.gate.in_flight and not self.backend.starting:
                if queue := await self.backend.queue(self.gate.in_flight):
                    self.gate.queue_seen(*queue)
                chances = _QUEUE_LOOKS_MISSED if queue else chances - 1

    def _learn(self, reply: Reply, limits: Limits, guess: float, latency: float) -> None:
        self.stated_limits = limits or self.stated_limits
        self._accepted_any = True
        self._tokens_per_guess += _LEARNING_RATE * (reply.input_tokens / guess - self._tokens_per_guess)
        self._usual_output += _LEARNING_RATE * (reply.output_tokens - self._usual_output)
        self._wire.slowest_reply = max(self._wire.slowest_reply, latency)
        self._wire.latencies.append(latency)


def _may_be_billed(error: BaseException) -> bool:
    if isinstance(error, Fault):
        return error.may_be_billed
    return isinstance(error, ReplyTooLarge) or not isinstance(error, RowError | RunStopped | UsageError)
