"""Rows that hold their own prompt or messages, as those of an OpenAI batch request file do."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import msgspec

from ..engine.context.context import Context, Prompt
from ..errors import UsageError
from ..spec.declaration import OnePrompt, Row
from ..spec.job import Variant
from ..spec.parameters import flattened
from ..tables.cells import without_nulls
from .asking import MOST_SAMPLES, Asking, Question, attachments, conversation, nothing_in, returned
from .fields import Field, Scope, as_nested, as_text, bytes_advice, holds_bytes, with_lists

_NOT_SENT = ("model", "n", "stream", "stream_options")  # as they stand in a request file


@dataclass(frozen=True, kw_only=True)
class PromptSettings(Asking):
    replace_model: bool = False

    @cached_property
    def question(self) -> Question:
        return Question("", replace(self, schema=with_lists(self.schema, Scope({}))))

    @cached_property
    def attached_fields(self) -> list[Field]:
        return list(map(Field, self.attached))


async def answer(row: Row, ctx: Context[PromptSettings]) -> Row | list[Row]:
    settings, keywords = ctx.settings, {}
    prompt, n = _prompt(row, settings), settings.n
    if row.get("messages"):
        own = _own_parameters(row)
        if "model" in own and ctx.model_is_default and not settings.replace_model:
            keywords["model"] = own["model"]
        n = n if n > 1 else own.get("n", 1)
        # The run's parameters win, so that --set works on a request file as on any input.
        keywords["defaults"] = {name: value for name, value in own.items() if name not in _NOT_SENT}
    if settings.attach:
        keywords["attach"] = await attachments(ctx, row, settings.attached_fields)
        if not keywords["attach"]:
            raise nothing_in(settings.attached_fields)
    return returned(await settings.question.answers(ctx, prompt, n, keywords))


def one_prompt(settings: PromptSettings) -> OnePrompt | None:
    def prompt(row: Row) -> Prompt | None:
        return None if "custom_id" in row and _own_parameters(row) else _prompt(row, settings)

    return settings.question.as_one_prompt(prompt)


def check_row(row: Row, _: PromptSettings) -> None:
    if type(prompt := row.get("prompt")) is not str and isinstance(prompt, dict | list | bytes):
        raise UsageError(
            bytes_advice("prompt")
            if holds_bytes(prompt)
            else "A prompt must be text. A conversation goes in the column `messages`."
        )
    if not row.get("messages"):
        return
    try:
        messages = msgspec.convert(_as_json(row["messages"]), list[dict[str, Any]])
    except msgspec.DecodeError as error:
        raise UsageError(f"messages must be a JSON list of objects with role and content: {error}") from None
    if not all(isinstance(message.get("role"), str) and "content" in message for message in messages):
        raise UsageError("Each of the messages needs a role and content.")
    if any(holds_bytes(message["content"]) for message in messages):
        raise UsageError("The messages hold bytes. Give an image a column of its own, and name it in attach.")
    if as_text(prompt, "prompt").strip():
        raise UsageError("The row has both a prompt and messages, so it is unclear which to send.")
    if own := _own_parameters(row):
        if type(n := own.get("n", 1)) is not int or not 1 <= n <= MOST_SAMPLES:
            raise UsageError(f"n must be a whole number from 1 to {MOST_SAMPLES:,}, not {n!r}.")
        if not isinstance(own.get("model", ""), str):
            raise UsageError(f"model must be a name, not {own['model']!r}.")
        flattened({"extra_body": {name: value for name, value in own.items() if name not in _NOT_SENT}})


def check_models(rows: Callable[[], Iterator[Row]], variants: Sequence[Variant]) -> None:
    """Refuse a request file that names another model than the run: only the user can say which is meant."""
    named = {one.model for one in variants if not (one.model_is_default or one.settings.replace_model)}
    if not named or "custom_id" not in next(rows(), {}):
        return
    for row in rows():
        if (own := _own_parameters(row).get("model")) and (others := named - {own}):
            raise UsageError(
                f"The request {row['custom_id']!r} is for {own}, and the run names {min(others)}. Name no "
                "model to use the file's own, or add --set replace_model=true to use the run's."
            )


def _prompt(row: Row, settings: PromptSettings) -> Prompt:
    if row.get("messages"):
        return _messages(row, settings)
    text = row.get("prompt")
    return conversation(settings.opening, text if type(text) is str else as_text(text, "prompt"))


def _messages(row: Row, settings: PromptSettings) -> list[Row]:
    # A typed table gives every message every key, with nulls that a server would refuse.
    messages = [without_nulls(message) for message in _as_json(row["messages"])]
    if settings.opening and messages:
        own_system = int(messages[0]["role"] in ("system", "developer"))
        turns = (turn for turn in settings.opening if not (own_system and turn[0] == "system"))
        messages[own_system:own_system] = [{"role": role, "content": text} for role, text in turns]
    return messages


def _own_parameters(row: Row) -> dict[str, Any]:
    own = as_nested(row.get("parameters")) if "custom_id" in row else None
    return without_nulls(own) if isinstance(own, dict) else {}


def _as_json(cell: Any) -> Any:
    """A cell's messages, which in a spreadsheet are JSON text."""
    return msgspec.json.decode(cell) if isinstance(cell, str) and cell.strip() else cell
