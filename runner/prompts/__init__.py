"""The jobs that need no code: `prompts`, `embed`, and a job file's prompt or steps."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from ..engine.context.context import Context
from ..errors import UsageError, unknown_name
from ..spec.declaration import AcrossRows, Call, Row, job
from ..spec.job import Variant
from ..spec.parameters import PARAMETERS
from ..tables.shapes import Shape
from . import conversations
from .asking import Asking
from .conversations import PromptSettings
from .duplicates import DUPLICATE_OF, Similarity, duplicate_of

if TYPE_CHECKING:  # imported on first use, since the job `prompts` has no steps
    from .pipeline import Pipeline


@dataclass(frozen=True, kw_only=True)
class TemplateSettings(Asking):
    prompt: str = ""
    allow_blank: bool = False
    steps: list[dict[str, Any]] = field(default_factory=list)
    constants: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def pipeline(self) -> "Pipeline":
        from .pipeline import Pipeline

        names, unset = [one.name for one in dataclasses.fields(self)], TemplateSettings()
        given = {name: getattr(self, name) for name in names if getattr(self, name) != getattr(unset, name)}
        constants, steps = given.pop("constants", {}), given.pop("steps", [])
        if steps and (misplaced := given.keys() - {"system"}):
            raise UsageError(f"With [[steps]], {min(misplaced)} belongs in one of the steps.")
        for number, step in enumerate(steps, 1):
            if not str(step.get("name", "")).strip():
                raise UsageError(f"Step {number} needs a name.")
        tables = [given | step if "prompt" in step else step for step in steps]
        return Pipeline(tables or [{"name": "", "prompt": "", **given}], constants)


@dataclass(frozen=True, kw_only=True)
class EmbedSettings:
    duplicates: Similarity | None = None

    @cached_property
    def pipeline(self) -> "Pipeline":
        from .pipeline import Pipeline

        return Pipeline([{"name": "", "embed": "text", "duplicates": self.duplicates}])


def _check_input(rows: Callable[[], Iterator[Row]], variants: Sequence[Variant]) -> None:
    pipelines: list[Pipeline] = [variant.settings.pipeline for variant in variants]
    fields = [one for pipeline in pipelines for one in pipeline.scope.fields]
    # A constant that nothing names is a misspelt setting, or a key that was typed below [settings].
    if unused := pipelines[0].scope.constants.keys() - {one.column for one in fields if one.constants}:
        name = min(unused)
        known = [*TemplateSettings.__dataclass_fields__, *PARAMETERS, *(one.name for one in fields)]
        raise UsageError(f"{unknown_name('setting', name, known)} No prompt has the field {{{name}}}.")
    for pipeline in pipelines:
        pipeline.check_input(rows())


def _across_rows(settings: TemplateSettings | EmbedSettings) -> AcrossRows:
    step = settings.pipeline.deduplicating
    if step and step.duplicates:
        return {DUPLICATE_OF: partial(duplicate_of, column=step.column, similarity=step.duplicates)}
    return {}


_pipeline_job = partial(
    job,
    needs=lambda settings: settings.pipeline.needs,
    adds=lambda settings: settings.pipeline.columns,
    calls=lambda settings: settings.pipeline.calls,
    choice=lambda settings: settings.pipeline.choice(),
    check_input=_check_input,
    across_rows=_across_rows,
    one_prompt=lambda settings: settings.pipeline.one_prompt(),
)


@_pipeline_job(settings=TemplateSettings)
async def template(row: Row, ctx: Context[TemplateSettings]) -> Row | list[Row]:
    return await ctx.settings.pipeline.run(row, ctx)


@_pipeline_job(settings=EmbedSettings)
async def embed(row: Row, ctx: Context[EmbedSettings]) -> Row | list[Row]:
    return await ctx.settings.pipeline.run(row, ctx)


def _prompts_columns(settings: PromptSettings) -> dict[str, Shape]:
    return settings.question.columns | ({"raw_reply": "str"} if settings.schema else {})


@job(
    needs=lambda settings: [("prompt", "messages"), *settings.attached],
    adds=_prompts_columns,
    settings=PromptSettings,
    calls=lambda settings: [Call("", schema=settings.schema)],
    choice=lambda settings: settings.question.choice(),
    check_row=conversations.check_row,
    check_input=conversations.check_models,
    one_prompt=conversations.one_prompt,
)
async def prompts(row: Row, ctx: Context[PromptSettings]) -> Row | list[Row]:
    return await conversations.answer(row, ctx)
