"""The kinds of step: ask a model, embed a text, fan out over a list or a text, and extract part of a text."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

from msgspec import Meta

from ..backends.faults import BadPrompt
from ..engine.context.context import Context, Prompt
from ..errors import UsageError
from ..spec.declaration import Call, OnePrompt, Row
from ..spec.settings import SettingsForm
from ..tables.cells import is_blank
from ..tables.shapes import INT64, Shape, vector
from .asking import Asking, Question, attachments, conversation, nothing_in
from .conditions import Condition
from .duplicates import DUPLICATE_OF, Similarity
from .fields import Field, Scope, as_nested, with_lists
from .patterns import Pattern
from .templates import Template


@dataclass(frozen=True, kw_only=True)
class StepKeys:
    name: str
    when: list[str] | str = field(default_factory=list)


class Step(ABC):
    """One step of a job file. `columns` go into the table, and `values` are what later steps can name."""

    call: Call | None = None
    allows_blank = False

    def __init__(self, keys: StepKeys, scope: Scope) -> None:
        self.name = keys.name
        texts = [keys.when] if isinstance(keys.when, str) else keys.when
        self.conditions = [Condition(text, scope) for text in texts]
        self.fields: list[Field] = []
        self.columns: dict[str, Shape] = {}
        self.values: dict[str, Shape] = {}

    @abstractmethod
    async def run(self, row: Row, ctx: Context[Any]) -> list[Row]:
        """The new cells of each row that this one becomes."""


@dataclass(frozen=True, kw_only=True)
class ModelKeys(StepKeys):
    backend: str | None = None
    model: str | None = None
    parameters: dict[str, Any] = field(default_factory=dict)

    def converted_parameters(self) -> dict[str, Any]:
        form = SettingsForm(None, {})
        return {name: form.convert(name, value) for name, value in self.parameters.items()}

    def keywords(self) -> dict[str, Any]:
        """The backend, model and parameters as keywords for `ctx.ask` or `ctx.embed`."""
        target = {"backend": self.backend, "model": self.model}
        return self.converted_parameters() | {name: value for name, value in target.items() if value}


@dataclass(frozen=True, kw_only=True)
class AskKeys(ModelKeys, Asking):
    prompt: str
    allow_blank: bool = False


class Ask(Step):
    def __init__(self, keys: AskKeys, scope: Scope) -> None:
        super().__init__(keys, scope)
        keys = replace(keys, schema=with_lists(keys.schema, scope))
        self._prompt = Template(keys.prompt, scope)
        self._opening = [(role, Template(text, scope)) for role, text in keys.opening]
        self.templates = [self._prompt, *(template for _, template in self._opening)]
        self.attached = [scope.field(name) for name in keys.attached]
        self.fields = [*self.attached, *(field for one in self.templates for field in one.fields)]
        self.question, self._n, self._keywords = Question(keys.name, keys), keys.n, keys.keywords()
        self.columns = self.values = self.question.columns
        self.allows_blank = keys.allow_blank
        self.call = Call(keys.name, keys.backend, keys.model, keys.converted_parameters(), keys.schema)

    async def run(self, row: Row, ctx: Context[Any]) -> list[Row]:
        prompt, keywords = self._conversation(row), self._keywords
        if self.attached:
            keywords = {**keywords, "attach": await attachments(ctx, row, self.attached)}
            if not (keywords["attach"] or self.allows_blank):
                raise nothing_in(self.attached)
        return await self.question.answers(ctx, prompt, self._n, keywords)

    def one_prompt(self) -> OnePrompt | None:
        return None if self.conditions or self._keywords else self.question.as_one_prompt(self._conversation)

    def _conversation(self, row: Row) -> Prompt:
        text = self._prompt.fill(row)
        opening = [(role, template.fill(row)) for role, template in self._opening]
        if not (self.attached or self.allows_blank):
            self._refuse_blank(row)
        return conversation(opening, text)

    def _refuse_blank(self, row: Row) -> None:
        """Fail a row whose cells in the prompt are all empty. One empty cell among others may be right."""
        blank = []
        for one in self._prompt.fields or self.fields:
            if one.constants is None:
                if not is_blank(one.value(row)):
                    return
                blank.append(one)
        if blank:
            raise nothing_in(blank)


@dataclass(frozen=True, kw_only=True)
class EmbedKeys(ModelKeys):
    embed: str
    duplicates: Similarity | None = None


class Embed(Step):
    def __init__(self, keys: EmbedKeys, scope: Scope) -> None:
        super().__init__(keys, scope)
        self.fields, self._keywords = [scope.field(keys.embed)], keys.keywords()
        if others := keys.parameters.keys() - {"dimensions", "extra_body"}:
            raise UsageError(
                f"An embedding takes the parameters dimensions and extra_body, not {min(others)}."
            )
        self.column, self.duplicates = keys.name or "embedding", keys.duplicates
        self.values = {self.column: vector()}
        self.columns = self.values | ({DUPLICATE_OF: INT64} if keys.duplicates else {})
        self.call = Call(keys.name, keys.backend, keys.model, keys.converted_parameters(), embeds=True)

    async def run(self, row: Row, ctx: Context[Any]) -> list[Row]:
        return [{self.column: await ctx.embed(self.fields[0].text(row), **self._keywords)}]


@dataclass(frozen=True, kw_only=True)
class EachKeys(StepKeys):
    each: str


class Each(Step):
    """A row for each item of a list. An item that a schema describes has a column for each field."""

    def __init__(self, keys: EachKeys, scope: Scope) -> None:
        super().__init__(keys, scope)
        self.fields = [scope.field(keys.each)]
        shape = self.fields[0].shape
        if isinstance(shape, dict) or shape in ("bool", INT64):
            raise UsageError(f"{keys.each} is not a list.")
        item = shape[0] if isinstance(shape, list) else None
        self._keys = list(item) if isinstance(item, dict) else []
        self.values = {keys.name: item}
        self.columns = (
            {f"{keys.name}.{key}": one for key, one in item.items()}
            if isinstance(item, dict)
            else self.values
        )

    async def run(self, row: Row, ctx: Context[Any]) -> list[Row]:
        items = as_nested(self.fields[0].value(row))
        if not (isinstance(items, list) or is_blank(items)):
            raise BadPrompt(f"{self.fields[0].name} is not a list")
        return [self._cells(item) for item in items] if isinstance(items, list) else []

    def _cells(self, item: Any) -> Row:
        record = item if isinstance(item, Mapping) else {}
        return {self.name: item, **{f"{self.name}.{key}": record.get(key) for key in self._keys}}


@dataclass(frozen=True, kw_only=True)
class SplitKeys(StepKeys):
    split: str
    size: Annotated[int, Meta(ge=1, le=10**9)] = 4000  # about a thousand tokens, which every model takes
    overlap: Annotated[int, Meta(ge=0)] = 0


class Split(Step):
    """A row for each chunk of a text, cut between paragraphs, sentences or words."""

    def __init__(self, keys: SplitKeys, scope: Scope) -> None:
        from semantic_text_splitter import TextSplitter

        super().__init__(keys, scope)
        if keys.overlap >= keys.size:
            raise UsageError("overlap must be less than size.")
        self.fields = [scope.field(keys.split)]
        self.columns = self.values = {keys.name: "str"}
        self._splitter = TextSplitter(keys.size, overlap=keys.overlap)

    async def run(self, row: Row, ctx: Context[Any]) -> list[Row]:
        if not (chunks := self._splitter.chunks(self.fields[0].text(row))):
            raise nothing_in(self.fields)
        return [{self.name: chunk} for chunk in chunks]


class NoMatch(BadPrompt):
    """An `extract` step's pattern matches nothing in the text."""


@dataclass(frozen=True, kw_only=True)
class ExtractKeys(StepKeys):
    extract: str
    pattern: Annotated[str, Meta(min_length=1)]


class Extract(Step):
    def __init__(self, keys: ExtractKeys, scope: Scope) -> None:
        super().__init__(keys, scope)
        self.fields, self._pattern = [scope.field(keys.extract)], Pattern(keys.pattern)
        self.columns = self.values = {keys.name: "str"}

    async def run(self, row: Row, ctx: Context[Any]) -> list[Row]:
        if (found := await self._pattern.last_match(self.fields[0].text(row))) is None:
            raise NoMatch(f"the pattern matches nothing in {self.fields[0].name}")
        return [{self.name: found}]
