"""One question to a model, and its reply as columns."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

import msgspec

from ..backends.faults import BadPrompt
from ..backends.media import Media
from ..backends.reply import Reply
from ..engine.context.branches import current_place, set_place
from ..engine.context.context import Context, Prompt
from ..errors import RowError, Truncated, UsageError
from ..spec.declaration import OnePrompt, Row
from ..spec.schema import structure_of
from ..tables.cells import is_blank
from ..tables.shapes import INT64, Shape
from .fields import Field, as_nested, as_text

MOST_SAMPLES = 10_000


@dataclass(frozen=True, kw_only=True)
class Asking:
    """What goes with a prompt. These are keys of a step, and settings of the jobs that are one step."""

    system: str | None = None
    schema: dict[str, Any] | str | None = None
    n: Annotated[int, msgspec.Meta(ge=1, le=MOST_SAMPLES)] = 1
    attach: list[str] | str = field(default_factory=list)
    examples: list[dict[str, Any]] = field(default_factory=list)
    reasoning: bool = False

    @property
    def attached(self) -> list[str]:
        return [self.attach] if isinstance(self.attach, str) else self.attach

    @cached_property
    def opening(self) -> list[tuple[str, str]]:
        """The role and text of each message before the prompt: the system prompt and the examples."""
        turns = [("system", self.system)] if self.system else []
        for example in self.examples:
            if example.keys() != {"user", "assistant"}:
                raise UsageError(
                    f"An example has the keys user and assistant, not {', '.join(example)}. "
                    "Other keys go above [[examples]]."
                )
            turns += [(role, as_text(example[role], role)) for role in ("user", "assistant")]
        return turns


class Question:
    """Asks a prompt and turns the reply into columns. `name` is the step's, or "" in a job of one prompt."""

    def __init__(self, name: str, asking: Asking) -> None:
        self.reply_column = name or "response"
        self._prefix = name and f"{name}_"
        self._asking = asking
        self._fields = structure_of(asking.schema).columns if asking.schema else {}
        self.columns: dict[str, Shape] = {}
        for some in (
            {f"{self._prefix}sample": INT64} if asking.n > 1 else {},
            self._fields or {self.reply_column: "str"},
            {f"{self._prefix}reasoning": "str"} if asking.reasoning else {},
        ):
            if taken := some.keys() & self.columns.keys():
                raise UsageError(f"The job adds a column {min(taken)!r} itself. Rename the schema's field.")
            self.columns |= some

    def choice(self, *, is_the_answer: bool = True) -> list[str]:
        """The columns that a cascade compares. Text counts only as the job's answer, which must be short."""
        if self._asking.n > 1:
            raise UsageError(f"--cheap needs one answer a row, and n is {self._asking.n}.")
        if not self._asking.schema:
            return [self.reply_column] if is_the_answer else []
        if not (fields := structure_of(self._asking.schema).choice_fields) and is_the_answer:
            raise UsageError(
                "--cheap needs a job whose answer is a choice. Give its schema an enum or a Boolean field."
            )
        return fields

    def as_one_prompt(self, prompt: Callable[[Row], Prompt | None]) -> OnePrompt | None:
        """None with a schema, whose check may fail or hang, and so needs a running row."""
        asking = self._asking
        return None if asking.schema or asking.attach or asking.n > 1 else OnePrompt(prompt, self._cells)

    async def answers(
        self, ctx: Context[Any], prompt: Prompt, n: int, keywords: Mapping[str, Any]
    ) -> list[Row]:
        """One row for each sample. A sample that fails has its `error`, and leaves the others standing."""
        if n == 1:
            return [await self._answer(ctx, prompt, keywords)]
        place = current_place()

        async def sample(number: int) -> Row:
            set_place(f"{place}/{number}")
            return {f"{self._prefix}sample": number, **await self._answer(ctx, prompt, keywords)}

        return await asyncio.gather(*map(sample, range(1, n + 1)))

    async def _answer(self, ctx: Context[Any], prompt: Prompt, keywords: Mapping[str, Any]) -> Row:
        try:
            return self._cells(await ctx.ask(prompt, schema=self._asking.schema, whole=True, **keywords))
        except RowError as error:
            columns: Row = {"error": error}
            if (reply := getattr(error, "reply", None)) is None:
                return columns
            if isinstance(error, Truncated) and not self._fields:
                columns[self.reply_column] = reply.text
            return self._with_details(columns, reply)

    def _cells(self, reply: Reply) -> Row:
        if (record := reply.parsed) is None:
            return self._with_details({self.reply_column: reply.text}, reply)
        record = record if isinstance(record, dict) else record.model_dump(mode="json", by_alias=True)
        return self._with_details({name: record.get(name) for name in self._fields}, reply)

    def _with_details(self, columns: Row, reply: Reply) -> Row:
        if self._asking.reasoning:
            columns[f"{self._prefix}reasoning"] = reply.reasoning or None
        if reply.logprobs:
            columns[f"{self._prefix}logprobs"] = reply.logprobs
        return columns


def conversation(opening: Sequence[tuple[str, str]], prompt: str) -> Prompt:
    """The prompt after `opening`, which is the system prompt and the examples."""
    if not opening or not prompt.strip():
        return prompt
    return [{"role": role, "content": text} for role, text in (*opening, ("user", prompt)) if text]


async def attachments(ctx: Context[Any], row: Row, fields: Sequence[Field]) -> list[Media]:
    """The images and PDFs that the fields name. A cell may hold one, or a list of them."""
    values = (as_nested(field.value(row)) for field in fields)
    cells = [cell for value in values for cell in (value if isinstance(value, list) else [value])]
    return [await ctx.media(cell) for cell in cells if not is_blank(cell)]


def nothing_in(fields: Sequence[Field]) -> BadPrompt:
    names = list(dict.fromkeys(field.name for field in fields))
    return BadPrompt(
        f"{' and '.join(names)} {'is' if len(names) == 1 else 'are'} empty, so nothing was asked"
    )


def returned(outputs: list[Row]) -> Row | list[Row]:
    """The outputs as a job function returns them. A single one with nothing but an error raises it."""
    if len(outputs) > 1:
        return outputs
    if len(outputs[0]) == 1 and isinstance(error := outputs[0].get("error"), RowError):
        raise error
    return outputs[0]
