"""Trying a backend with a few tiny requests, which are sent as a run's are, but not stored."""

import asyncio
import logging
import math
import secrets
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, closing, suppress
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ..backends.backend import Runtime
from ..backends.batch import BatchBackend, BatchDraft, BatchStatus, QueueFull
from ..backends.faults import Fault, Forbidden, NotFound
from ..backends.registry import backend_class
from ..backends.reply import Reply
from ..backends.request import OUTPUT_CAPS, OutputSchema, Request
from ..calls.budget import Budget
from ..calls.counts import CallCounts
from ..calls.health import Health
from ..calls.live import LiveSender, Wire
from ..calls.retries import History, Retries
from ..calls.sockets import Sockets
from ..errors import RowError, RunStopped, UsageError
from ..pool.pool import Pool, Worker
from ..pool.processes import process_workers
from ..spec.job_file import read_job
from ..spec.resolve import new_job
from ..spec.schema import structure_of
from ..spec.target import Target
from .context.replies import check_ending, scores_of

# It does not mention JSON, so a reply that fits the schema shows that the server enforces it.
_QUESTION = "Is ice cold? Answer Yes or No."
_SCHEMA = {
    "title": "answer",
    "type": "object",
    "properties": {"cold": {"type": "boolean"}},
    "required": ["cold"],
}
_LONG_TASK = "Count from 1 to 40, in words."
_LEAST_CAP, _ANSWER_CAP, _REASONING_CAP = 16, 64, 2000  # the least is what every model accepts
# Parameters that would get in the way of the checks.
_LEFT_OUT = (*OUTPUT_CAPS, "response_format", "stop", "dimensions")
_TRIES, _LONGEST_WAIT = 3, 10.0
_BATCH_SECONDS, _LONGEST_POLL = 3.0, 30.0  # a real batch takes minutes, so it is waited for only on request
_ERRORS = (Fault, RowError, RunStopped, UsageError, QueueFull, TimeoutError)


class Finding(msgspec.Struct, frozen=True):
    """`works` is None for a plain fact. With no topic, the text names the backend of the next findings."""

    topic: str
    text: str
    works: bool | None = None
    is_vital: bool = False


async def examine(job_name: str | None, flags: Mapping[str, Any]) -> AsyncIterator[Finding]:
    """Examine the backend that the flags name or, with a job, each backend that the job names."""
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="nightmill-")))
        file = read_job(job_name or "prompts", trusted=bool(flags.get("trust")))
        job = await new_job(file, {**flags, "cache": folder})

        async def find_workers() -> Sequence[Worker]:
            return process_workers(1, folder / "pool.log")

        log = logging.Logger("doctor", logging.CRITICAL)
        pool = Pool(find_workers, log, timeout=job.spec.options.timeout)
        stack.push_async_callback(pool.close)
        budget = stack.enter_context(closing(Budget(None, folder / "ledger")))
        wire = Wire(budget, _FewRetries(_TRIES, _LONGEST_WAIT, CallCounts(), log), Sockets(), (), log)
        variant = job.variants[0]
        is_unused = job.spec.backends and "backend" not in file.options and not flags.get("backend")
        for name in job.spec.backends if is_unused else ("", *job.spec.backends):
            options = await job.backend_options(name)
            where = f" at {', '.join(options.base_url)}" if options.base_url else ""
            yield Finding("", f"{name and f'{name}: '}{options.model} on {options.backend}{where}")
            backend = backend_class(options.backend)(options, Runtime(folder, log, pool, folder))
            target = variant.target(name, options)
            sender = LiveSender(backend, Request(target.model), wire)
            try:
                async for finding in _Examination(sender, target).run():
                    yield finding
            finally:
                sender.halt()
                await backend.close()


class _Examination:
    def __init__(self, sender: LiveSender, target: Target) -> None:
        self._sender = sender
        self._backend = backend = sender.backend
        self._target = target.changed(dict.fromkeys(_LEFT_OUT))
        self._model, self._parameters = target.model, self._target.parameters
        self._abilities = backend.abilities(self._model, self._parameters)
        self._costs: list[float | None] = []

    async def run(self) -> AsyncIterator[Finding]:
        yield (first := replace(await _finding("key and model", self._answer), is_vital=True))
        if first.works:
            yield await _finding("output limit", self._output_limit)
            yield await _finding("schema", self._schema)
            yield await _finding("scores", self._scores)
            yield await _finding("batches", self._batch)
            yield Finding("limits", self._stated_limits())
            yield Finding("price", self._price())

    async def _answer(self) -> str:
        reply = await self._send(self._request(_QUESTION))
        if reply.ending != "cut off":
            check_ending(reply, self._request(_QUESTION), may_truncate=False)
        counted = f"{reply.input_tokens} tokens in and {reply.output_tokens} out"
        return f"it answered {reply.text[:40]!r}, and counted {counted if reply.has_usage else 'no tokens'}"

    async def _output_limit(self) -> str:
        if "budget_tokens" in self._parameters.get("thinking", ()):
            raise _Skipped("a small limit cannot be tried with a budget for thinking")
        reply = await self._send(self._request(_LONG_TASK, _LEAST_CAP))
        if reply.output_tokens > _LEAST_CAP:
            raise RowError(f"it counted {reply.output_tokens} tokens under a limit of {_LEAST_CAP}")
        return f"it kept to {_LEAST_CAP} tokens"

    async def _schema(self) -> str:
        structure = structure_of(_SCHEMA)
        reply = await self._send(self._request(_QUESTION, schema=structure.output_schema))
        try:
            structure.parse(reply.text)
        except RowError:
            raise RowError(f"it ignored the schema, and wrote {reply.text[:40]!r}") from None
        return "its reply fits the schema"

    async def _scores(self) -> str:
        if not self._abilities.gives_logprobs:
            raise RowError("it gives no log-probabilities")
        request = self._target.for_scores().request(
            [{"role": "user", "content": _QUESTION}], choices=("Yes", "No")
        )
        yes, no = map(math.exp, scores_of(await self._send(request), request.choices))
        return f"Yes has {yes:.1%} and No {no:.1%}"

    async def _batch(self) -> str:
        api, options = self._backend.batches, self._backend.options
        if api is None:
            raise RowError("this kind of backend has no Batch API")
        if options.batch is False:
            raise _Skipped("not tried, because of --no-batch")
        token = secrets.token_hex(12)
        draft = BatchDraft(token, self._backend.runtime.store / f"{token}.jsonl", 1, embeds=False)
        draft.path.write_bytes(api.line(token, self._request(_QUESTION)))
        status = None
        try:
            async with asyncio.timeout(options.request_seconds):
                draft = replace(draft, handle=await api.prepare(draft))
                status = BatchStatus(await api.create(draft), "new")
            status = await _polled(api, status, math.inf if options.batch else _BATCH_SECONDS)
            if not status.ended:
                await api.cancel(status.id)
                return "a batch was accepted, and then cancelled. With --batch, its answer is waited for"
            async for _, result in api.results(status, draft):
                if isinstance(result, Exception):
                    raise result
                if result:
                    result.tier = "batch"
                    self._costs.append(self._backend.prices.cost(self._model, result))
                    return "a batch of one request was answered"
            raise RowError(f"the batch is {status.state}, with no answer. {status.rejection}")
        except NotFound as error:
            raise RowError(f"the server has no Batch API (HTTP {str(error).partition('HTTP ')[2]})") from None
        finally:
            with suppress(*_ERRORS):
                await asyncio.wait_for(api.discard(draft, status), _LONGEST_POLL)

    def _stated_limits(self) -> str:
        stated = [
            f"{one.limit:,.0f} {unit.replace('_', ' ')}"
            + ("" if not one.period else " a minute" if one.period == 60 else f" in {one.period:g} s")
            for unit, one in self._sender.stated_limits.items()
        ]
        return ", ".join(stated) or "none are stated; a run finds its pace as it goes"

    def _price(self) -> str:
        rates = self._backend.prices.rates(self._model, "default", 0)
        if rates is None:
            return "unknown, so --budget needs --price"
        if not any(rates):
            return "free"
        fresh, output, cached, _ = (f"${rate * 1e6:.4g}" for rate in rates)
        spent = sum(cost or 0.0 for cost in self._costs)
        return (
            f"{fresh} in, {cached} cached and {output} out, a million tokens. These checks cost ${spent:.6f}"
        )

    def _request(self, prompt: str, cap: int = 0, schema: OutputSchema | None = None) -> Request:
        usual = _REASONING_CAP if self._abilities.reasons else _ANSWER_CAP
        budget = self._parameters.get("thinking", {}).get("budget_tokens", 0)
        request = self._target.request([{"role": "user", "content": prompt}], schema)
        return request.with_output_cap(cap or usual + budget)

    async def _send(self, request: Request) -> Reply:
        await self._backend.sources(self._model)
        return await self._sender.send(request, self._note_cost)

    async def _note_cost(self, request: Request, reply: Reply) -> None:
        self._costs.append(self._backend.prices.cost(request.model, reply))


class _FewRetries(Retries):
    """Someone is waiting for the findings, so only a short throttle is waited out."""

    async def after(self, fault: Fault | Forbidden, row: int, history: History, health: Health) -> None:
        history.failures += 1
        if isinstance(fault, Forbidden) or not fault.kind.is_throttled:
            raise fault
        if fault.wait > _LONGEST_WAIT or history.failures >= _TRIES:
            raise fault
        await asyncio.sleep(fault.wait or 1)


class _Skipped(Exception):
    pass


async def _finding(topic: str, check: Callable[[], Awaitable[str]]) -> Finding:
    try:
        return Finding(topic, await check(), works=True)
    except _Skipped as why:
        return Finding(topic, str(why))
    except _ERRORS as error:
        return Finding(topic, str(error) or "no reply within --timeout", works=False)


async def _polled(api: BatchBackend, status: BatchStatus, seconds: float) -> BatchStatus:
    waited, pause = 0.0, 0.2
    while (
        not (status := await asyncio.wait_for(api.poll(status.id), _LONGEST_POLL)).ended and waited < seconds
    ):
        await asyncio.sleep(pause)
        waited, pause = waited + pause, min(2 * pause, _LONGEST_POLL)
    return status
