"""What a job function can do: the `ctx` of `async def f(row, ctx)`."""

from array import array
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from ...backends.faults import BadPrompt
from ...backends.media import Media
from ...backends.reply import Reply
from ...backends.request import Message
from ...calls.clients import Client
from ...errors import RowError, UnusableReply, UsageError, unknown_name
from ...pool.model import Model
from ...spec.job import Variant
from ...spec.parameters import PARAMETERS
from ...spec.schema import Schema, structure_of
from ...spec.target import Target
from .attachments import attachment, unwrapped
from .links import is_link
from .replies import AskOptions, Turn, check_ending, scores_of
from .row_calls import RowCalls
from .tools import ToolFunction, tool_turns, toolbox

S = TypeVar("S")
T = TypeVar("T")
Prompt = str | Sequence[Message]

_REPAIRS = 2  # a model that has not put its reply right by then seldom does
_TURNS = 10  # of a model with tools; one that needs more is mostly going round in circles


@dataclass(frozen=True)
class About:
    """A model on a backend. `identity` is its name or, for a folder of weights, a hash of them."""

    model: str
    identity: str
    parameters: Mapping[str, Any]  # those that a call starts from
    in_pool: bool
    takes_temperature: bool
    gives_logprobs: bool
    reasons: bool


class Context(Generic[S]):
    """`settings` are the job's. `backend` (its kind), `model` and `parameters` are a call's defaults.

    Every call takes `backend=` for another backend by name, and `model=` for another of its models.
    """

    __slots__ = ("_calls", "_variant", "settings")

    def __init__(self, calls: RowCalls, variant: Variant) -> None:
        self.settings: S = variant.settings
        self._calls = calls
        self._variant = variant

    @property
    def backend(self) -> str:
        return self._variant.kind

    @property
    def model(self) -> str:
        return self._variant.model

    @property
    def parameters(self) -> Mapping[str, Any]:
        return self._variant.parameters

    @property
    def model_is_default(self) -> bool:
        """Whether `model` is only the backend's default, as the user named none."""
        return self._variant.model_is_default

    async def ask(
        self,
        prompt: Prompt,
        *,
        backend: str | None = None,
        model: str | None = None,
        schema: Schema | None = None,
        attach: Sequence[Any] = (),
        tools: Sequence[ToolFunction] = (),
        max_turns: int = _TURNS,
        may_truncate: bool = False,
        whole: bool = False,
        shared: Hashable | None = None,
        repairs: int | None = None,
        defaults: Mapping[str, Any] | None = None,
        **parameters: Any,
    ) -> Reply:
        """Ask a model. `parameters` override the run's, and None removes one. The run's override `defaults`.

        With a JSON schema or a pydantic model as `schema`, the reply's `parsed` is the validated value. A
        reply that does not fit is sent back up to `repairs` times. A cut-off reply marks the row
        `truncated`, unless `may_truncate`; with `whole` it raises Truncated. A refusal raises Refused. With
        `shared`, all rows that ask the same get one answer, even from a model that samples. Another value
        names a separate answer. `attach` lists what `media` takes, for the last message. The model may call
        `tools`, which are functions, and must answer within `max_turns` replies.
        """
        steering = self._variant.steering
        shared = steering.get("shared", False) if shared is None else shared
        repairs = steering.get("repairs", _REPAIRS) if repairs is None else repairs
        options = AskOptions(schema, may_truncate, whole, shared, repairs, max_turns)
        return await self._calls.tracked(
            self._ask(prompt, attach, tools, backend, model, parameters, defaults, options)
        )

    async def media(self, cell: Any) -> Media:
        """An image or a PDF, as a part of a message's content.

        It takes a path in the input's folder, a URL, bytes, a Pillow image or a Hugging Face image cell.
        """
        return await self._calls.tracked(self._media(cell))

    async def score(
        self, prompt: Prompt, choices: Sequence[str], *, backend: str | None = None, model: str | None = None
    ) -> list[float]:
        """The log-probability that the reply's first token is each choice, ignoring case and spaces.

        A choice that is not listed gets the most that it can have. With none listed, the row fails.
        """
        return await self._calls.tracked(self._score(prompt, tuple(choices), backend, model))

    async def embed(
        self,
        text: str,
        *,
        backend: str | None = None,
        model: str | None = None,
        dimensions: int | None = None,
        extra_body: Mapping[str, Any] | None = None,
    ) -> list[float]:
        """The text's embedding. Many rows' texts go in one request, and each is stored on its own."""
        changes = {"extra_body": extra_body} if extra_body else {}
        size = {"dimensions": dimensions} if dimensions else {}
        return await self._calls.tracked(self._embed(text, backend, model, {**changes, **size}))

    async def compute(self, model: Model, *arguments: Any, **settings: Any) -> Any:
        """Run a model in the torch pool, batched with other rows' calls that have the same `settings`."""
        calls = self._calls
        return await calls.tracked(calls.state.calls.compute(model, arguments, settings, calls.row))

    async def once(self, key: Hashable, make: Callable[[], Awaitable[T]]) -> T:
        """The result of `make()`, worked out once for all rows of a variant that give this key."""
        return await self._calls.tracked(self._calls.once(key, self._variant, make))

    async def about(self, *, backend: str | None = None, model: str | None = None) -> About:
        """What a model takes and gives, so that a job can suit its questions to any backend."""

        async def find() -> About:
            client, target = await self._target(backend, model)
            name, parameters = target.model, target.parameters
            can = client.backend.abilities(name, parameters)
            identity, in_pool = await client.backend.identity(name), client.backend.in_pool
            return About(
                name, identity, parameters, in_pool, can.takes_temperature, can.gives_logprobs, can.reasons
            )

        return await self.once((About, backend, model), find)

    async def _target(self, backend: str | None, model: str | None) -> tuple[Client, Target]:
        clients, name = self._calls.state.calls.clients, backend or self._variant.backend
        client = clients.by_name.get(name) or await clients.open(name)
        return client, self._variant.target(backend, client.options, model)

    async def _media(self, cell: Any) -> Media:
        if isinstance(cell := unwrapped(cell), Media):
            return cell
        if is_link(cell):
            return await self._calls.state.links.attachment(cell.strip(), self._calls.row)
        return await attachment(cell, self._calls.state.spec)

    async def _with_media(self, messages: Sequence[Message], cells: Sequence[Any]) -> list[Message]:
        """Add media to the last message, before its text, where models do best with them."""
        cells = cells if isinstance(cells, list | tuple) else [cells]
        media = [await self._media(cell) for cell in cells]
        *earlier, last = messages
        content = last.get("content")
        return [
            *earlier,
            {**last, "content": [*media, *([content] if isinstance(content, str) else content or ())]},
        ]

    async def _ask(
        self,
        prompt: Prompt,
        attach: Sequence[Any],
        functions: Sequence[ToolFunction],
        backend: str | None,
        model: str | None,
        changes: Mapping[str, Any],
        defaults: Mapping[str, Any] | None,
        options: AskOptions,
    ) -> Reply:
        """Make the request, and ask until a reply is final. No other loop acts on what a reply says."""
        if changes:
            _check_names(changes)
        calls, (client, target) = self._calls, await self._target(backend, model)
        tools = toolbox(functions) if functions else {}
        structure = structure_of(options.schema) if options.schema else None
        request = target.changed(changes, defaults).request(
            await self._with_media(as_messages(prompt), attach) if attach else as_messages(prompt),
            structure.output_schema if structure else None,
            [one.tool for one in tools.values()] if tools else (),
        )
        turn, turns = Turn(calls, client, request, structure, options), 1
        while True:
            reply = turn.read(*await calls.reply(client, turn.next_request, options.shared))
            if reply is None:
                continue
            if not tools or reply.ending != "tool calls":
                return reply
            if turns >= options.max_turns:
                raise UnusableReply(f"the model was still calling tools after {turns} turns", reply)
            spellings = client.backend.keys(turn.request, client.sources[turn.request.model])
            results = await tool_turns(tools, spellings, reply, calls, self.settings)
            request = replace(turn.request, messages=[*turn.request.messages, *results])
            turn, turns = Turn(calls, client, request, structure, options), turns + 1

    async def _score(
        self, prompt: Prompt, choices: Sequence[str], backend: str | None, model: str | None
    ) -> list[float]:
        client, target = await self._target(backend, model)
        model, parameters = target.model, target.parameters
        if not client.backend.abilities(model, parameters).gives_logprobs:
            without_reasoning = client.backend.abilities(model, {**parameters, "reasoning_effort": "none"})
            advice = "Ask for text instead, or use another backend."
            if without_reasoning.gives_logprobs:
                advice = "Add --set reasoning_effort=none if it can do without reasoning, or ask for text."
            raise UsageError(
                f"{model} gives no log-probabilities on {client.options.backend} as it is. {advice}"
            )
        request = target.for_scores().request(as_messages(prompt), choices=choices)
        reply, _ = await self._calls.reply(client, request)
        if reply.ending == "blocked":
            check_ending(reply, request, may_truncate=True)
        return scores_of(reply, choices)

    async def _embed(
        self, text: str, backend: str | None, model: str | None, changes: Mapping[str, Any]
    ) -> list[float]:
        if not isinstance(text, str) or not text.strip():
            raise BadPrompt("there is no text to embed")
        client = await self._calls.state.calls.clients.open(backend or self._variant.backend)
        target = self._variant.embedding_target(backend, client.backend, model)
        request = target.changed(changes).embedding_request(text)
        reply, _ = await self._calls.reply(client, request)
        return array("f", reply.embeddings[0]).tolist()


def as_messages(prompt: Prompt) -> Sequence[Message]:
    if not prompt or (isinstance(prompt, str) and prompt.isspace()):
        raise BadPrompt("the prompt is empty")
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple) or not all(
        isinstance(one, dict) and "role" in one for one in prompt
    ):
        raise RowError("a prompt is text, or a list of messages that each have a role and content")
    return [{"role": message["role"], **message} for message in prompt]


def _check_names(changes: Mapping[str, Any]) -> None:
    if "n" in changes:
        raise UsageError("For several samples, call ctx.ask several times: each call gets its own.")
    if unknown := changes.keys() - PARAMETERS.keys():
        advice = unknown_name("parameter", min(unknown), PARAMETERS)
        raise UsageError(f"ctx.ask: {advice} Others go in extra_body.")
