"""What a job function can do: the `ctx` of `async def f(row, ctx)`."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgspec

from ..backends.faults import BadPrompt
from ..backends.reply import Reply
from ..errors import Refused, RowError, Truncated, UsageError, unknown_name
from ..pool.model import Model
from ..store.draws import draw_key, shared_owner
from .calls import Calls
from .options import Options
from .request import Deferred, Request
from .resolve import Variant
from .settings import PARAMETERS
from .structured import Schema, structure_of

S = TypeVar("S")
T = TypeVar("T")
Prompt = str | Sequence[Mapping[str, Any]]

CUT_OFF = "the reply was cut off at the output limit"
_ONE_TOKEN = {"temperature": 0, "max_completion_tokens": 1, "logprobs": True, "top_logprobs": 20}
_NOT_FOR_ONE_TOKEN = dict.fromkeys(("max_tokens", "stop", "response_format", "top_p"))
_TICKS_BETWEEN_STEPS = 8

# Inside `once`: the owner of its draws, and how often each request has been drawn there.
_shared_draws: ContextVar[tuple[str, dict[str, int]] | None] = ContextVar("shared_draws", default=None)


@dataclass
class Shared:
    """What all rows of one pass have in common."""

    calls: Calls
    options: Options
    once: dict[Hashable, asyncio.Future[Any]] = field(default_factory=dict)


class Tally:
    """What a row's calls have come to."""

    __slots__ = ("cost", "deferred", "idle", "input_tokens", "open", "output_tokens", "truncated")

    def __init__(self) -> None:
        self.input_tokens = self.output_tokens = self.open = 0
        self.cost: float | None = 0.0
        self.truncated = self.deferred = False
        self.idle: asyncio.Future[None] | None = None

    async def drain(self) -> None:
        """Wait for the branches of a job that go on after it has ended, as those of a `gather` do."""
        while True:
            if self.open:
                self.idle = asyncio.get_running_loop().create_future()
                await self.idle
            for _ in range(_TICKS_BETWEEN_STEPS):
                await asyncio.sleep(0)
            if not self.open:
                return


class Context(Generic[S]):
    """`settings` are the job's, `parameters` the run's request parameters, `model` its model's name."""

    __slots__ = (
        "_draws",
        "_owner",
        "_row",
        "_shared",
        "_tally",
        "backend",
        "model",
        "parameters",
        "settings",
    )

    def __init__(self, shared: Shared, variant: Variant, row: int, owner: str, tally: Tally) -> None:
        self.settings: S = variant.settings
        self.parameters: Mapping[str, Any] = variant.parameters
        self.model = variant.model
        self.backend = shared.options.backend
        self._shared = shared
        self._row = row
        self._owner = owner
        self._tally = tally
        self._draws: dict[str, int] = {}

    async def ask(
        self,
        prompt: Prompt,
        *,
        model: str | None = None,
        schema: Schema | None = None,
        may_truncate: bool = False,
        **parameters: Any,
    ) -> Reply:
        """Ask the run's backend. `parameters` override the run's, and None removes one.

        With a JSON schema or a pydantic model as `schema`, the reply's `parsed` is the validated value.
        A cut-off reply marks the row `truncated`, unless `may_truncate`. A refusal raises Refused.
        """
        body = {"model": model or self.model, "messages": _messages(prompt), **self.parameters}
        if parameters:
            body = _with_parameters(body, parameters)
        structure = structure_of(schema) if schema else None
        if structure:
            body["response_format"] = structure.response_format
        while True:
            reply, bought = await self._tracked(self._reply(body, redo=not may_truncate))
            if reply.refusal or reply.finish_reason == "content_filter":
                raise Refused(reply.refusal or "the content filter blocked the reply")
            if reply.finish_reason in ("tool_calls", "function_call") and not reply.text:
                raise RowError("the reply is a tool call, with no text")
            if reply.finish_reason == "length":
                if structure:
                    raise Truncated(CUT_OFF)
                self._tally.truncated |= not may_truncate
            try:
                return (
                    msgspec.structs.replace(reply, parsed=structure.parse(reply.text)) if structure else reply
                )
            except RowError:
                # A stored draw that does not fit has failed its row before, so a resume draws anew.
                if bought or not self._is_draw(body) or self._shared.options.batch:
                    raise

    async def score(self, prompt: Prompt, choices: Sequence[str], *, model: str | None = None) -> list[float]:
        """The log-probability that the reply's first token is each choice, ignoring case and spaces.

        A choice outside the 20 likeliest tokens gets the log-probability of the last of them.
        """
        parameters: dict[str, Any] = {**_NOT_FOR_ONE_TOKEN, **_ONE_TOKEN}
        reply = await self.ask(prompt, model=model, may_truncate=True, **parameters)
        if not reply.logprobs or not reply.logprobs[0].top_logprobs:
            raise RowError("the server sent no log-probabilities")
        listed = reply.logprobs[0].top_logprobs
        chances: dict[str, float] = {}
        for alternative in listed:
            token = alternative.token.strip(" \n\t▁Ġ").lower()
            chances[token] = chances.get(token, 0.0) + math.exp(alternative.logprob)
        least = min(alternative.logprob for alternative in listed)
        return [
            math.log(chance) if (chance := chances.get(one.strip().lower())) else least for one in choices
        ]

    async def compute(self, model: Model, *arguments: Any, **settings: Any) -> Any:
        """Run a model in the torch pool, batched with other rows' calls that have the same `settings`."""
        return await self._tracked(self._shared.calls.compute(model, arguments, settings, self._row))

    async def once(self, key: Hashable, make: Callable[[], Awaitable[T]]) -> T:
        """The result of `make()`, worked out once for all rows and variants that give this key."""

        async def make_for_all() -> T:
            _shared_draws.set((shared_owner(repr(key)), {}))
            return await make()

        if key not in self._shared.once:
            self._shared.once[key] = asyncio.create_task(make_for_all())
        result: T = await self._tracked(asyncio.shield(self._shared.once[key]))
        return result

    async def _tracked(self, call: Awaitable[T]) -> T:
        tally, calls = self._tally, self._shared.calls
        tally.open += 1
        calls.open += 1
        calls.begun += 1
        try:
            return await call
        except Deferred:
            tally.deferred = True
            raise
        finally:
            tally.open -= 1
            calls.open -= 1
            if tally.idle and not tally.open and not tally.idle.done():
                tally.idle.set_result(None)

    def _is_draw(self, body: Mapping[str, Any]) -> bool:
        # A server samples unless told otherwise; `local` does not.
        return bool(body.get("temperature", self.backend != "local"))

    async def _reply(self, body: dict[str, Any], *, redo: bool) -> tuple[Reply, bool]:
        calls, tally = self._shared.calls, self._tally
        higher_caps = self._shared.options.redo_truncated if redo else []
        while True:
            key = await calls.key_of(body)
            request = Request(self._draw_key(key) if self._is_draw(body) else key, body, self._row)
            reply, cost, bought = await calls.reply(request)
            tally.input_tokens += reply.input_tokens
            tally.output_tokens += reply.output_tokens
            tally.cost = None if cost is None or tally.cost is None else tally.cost + cost
            if reply.finish_reason != "length":
                return reply, bought
            cap = next((cap for cap in higher_caps if cap > (request.output_cap or 0)), None)
            if cap is None:
                return reply, bought
            body = {**body, "max_tokens" if "max_tokens" in body else "max_completion_tokens": cap}

    def _draw_key(self, request: str) -> str:
        owner, draws = _shared_draws.get() or (self._owner, self._draws)
        repeat = draws[request] = draws.get(request, -1) + 1
        return draw_key(request, owner, repeat)


def _messages(prompt: Prompt) -> Sequence[Mapping[str, Any]]:
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise BadPrompt("the prompt is empty")
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not all(
        isinstance(one, dict) and "role" in one for one in prompt
    ):
        raise RowError("a prompt is text, or a list of messages that each have a role and content")
    return [{"role": message["role"], **message} for message in prompt]


def _with_parameters(body: dict[str, Any], parameters: Mapping[str, Any]) -> dict[str, Any]:
    for name in parameters.keys() - PARAMETERS.keys():
        if name == "n":
            raise UsageError(
                "For several samples, call ctx.ask several times: each call is a draw of its own."
            )
        raise UsageError(f"ctx.ask: {unknown_name('parameter', name, PARAMETERS)} Others go in extra_body.")
    merged = {**body, **parameters, **(parameters.get("extra_body") or {}), "extra_body": None}
    return {name: value for name, value in merged.items() if value is not None}
