"""Steps in order: what they need and add, and the way of one row through them."""

import asyncio
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, groupby
from typing import Any

import msgspec

from ..engine.context.branches import set_place
from ..engine.context.context import Context
from ..engine.rows.outcomes import is_retryable
from ..errors import RowError, UsageError, unknown_name
from ..spec.declaration import Call, Needs, OnePrompt, Row
from ..spec.parameters import PARAMETERS
from ..tables.cells import is_blank
from ..tables.columns import fold
from ..tables.shapes import Shape
from .asking import returned
from .fields import Field, Scope, bytes_advice, holds_bytes
from .gathering import Closing, Gather, GatherKeys, Vote, VoteKeys
from .steps import (
    Ask,
    AskKeys,
    Each,
    EachKeys,
    Embed,
    EmbedKeys,
    Extract,
    ExtractKeys,
    Split,
    SplitKeys,
    Step,
    StepKeys,
)

# The kinds of step, by the key that marks each in a job file.
_KINDS: dict[str, tuple[type[StepKeys], Any]] = {
    "prompt": (AskKeys, Ask),
    "embed": (EmbedKeys, Embed),
    "each": (EachKeys, Each),
    "split": (SplitKeys, Split),
    "extract": (ExtractKeys, Extract),
    "gather": (GatherKeys, Gather),
    "vote": (VoteKeys, Vote),
}


@dataclasses.dataclass(slots=True, eq=False)
class _Branch:
    """One of the rows that an input row has become so far."""

    cells: Row
    skipped: frozenset[str] = frozenset()
    path: str = ""  # which one it was at each step that fanned out
    origin: "_Branch | None" = None  # what it was before the fan-out that the next gather or vote undoes

    @property
    def error(self) -> RowError | None:
        error = self.cells.get("error")
        return error if isinstance(error, RowError) else None


class Pipeline:
    """A job file's steps, in order. A job with one prompt is a single step without a name."""

    def __init__(self, tables: Sequence[Mapping[str, Any]], constants: Mapping[str, Any] = {}) -> None:
        self.scope = Scope(constants)
        self.steps: list[Step] = []
        self.columns: dict[str, Shape] = {}
        # The fan-outs that are not undone yet, each with the table's columns before it.
        self._fan_outs: list[tuple[Step, dict[str, Shape]]] = []
        self._undoes: dict[Step, Step] = {}  # each gather or vote -> its fan-out
        for number, table in enumerate(tables, 1):
            try:
                # With n = 1 too, so that a trial with one sample is the same pipeline.
                self._add(_read_step(table, self.scope), fans_out=bool(table.keys() & {"n", "each", "split"}))
            except UsageError as error:
                name = table.get("name", number)
                raise UsageError(f"Step {name!r}: {error}" if name else str(error)) from None
        self._hidden = {name for step in self.steps for name in step.values} - self.columns.keys()
        if any(call.schema for call in self.calls):
            self.columns.setdefault("raw_reply", "str")
        first = self.steps[0]
        self._only_step = None if first.name or first.conditions else first

    def _add(self, step: Step, *, fans_out: bool) -> None:
        if fans_out:
            self._fan_outs.append((step, dict(self.columns)))
        elif isinstance(step, Closing):
            self._undo_fan_out(step)
        for earlier in self.steps:
            if earlier.name == step.name:
                raise UsageError("Another step has the same name.")
            if earlier.name in self.scope.gathered:
                continue
            taken = set(map(fold, earlier.columns | earlier.values))
            for name in step.columns | step.values:
                if fold(name) in taken:
                    raise UsageError(f"The step {earlier.name!r} adds a column {name!r} already.")
        source = step.fields[0] if isinstance(step, Each) and not step.conditions else None
        if source and source.step and isinstance(source.shape, list) and not source.lookups[0][1]:
            self.columns.pop(source.column, None)  # each row would repeat the list that it came from
        self.scope.add(step.name, step.values)
        self.steps.append(step)
        self.columns |= step.columns

    def _undo_fan_out(self, step: Closing) -> None:
        """End the last fan-out. What the steps since then gave leaves the table and the scope."""
        if not self._fan_outs:
            raise UsageError("It needs an earlier n, each or split to undo. For input rows, use --group-by.")
        opener, self.columns = self._fan_outs.pop()
        inside = {one.name: one for one in self.steps[self.steps.index(opener) :]}
        if not any(one.step in inside for one in step.fields):
            raise UsageError(f"It undoes the step {opener.name!r}, so name what that or a later one gives.")
        if self.deduplicating in inside.values():
            raise UsageError("duplicates marks rows of the table, so those cannot be gathered.")
        self._undoes[step] = opener
        self.scope.gathered = dict.fromkeys(inside, step.name) | self.scope.gathered

    @property
    def calls(self) -> list[Call]:
        calls, is_conditional = [], False
        for step in self.steps:
            is_conditional |= bool(step.conditions)  # a step that builds on a skipped one is skipped too
            if step.call:
                calls.append(msgspec.structs.replace(step.call, is_conditional=is_conditional))
        return calls

    def choice(self) -> list[str]:
        """The columns that a cascade compares."""
        questions = [step.question for step in self.steps if isinstance(step, Ask)]
        if len(questions) < len(self.steps):
            raise UsageError("--cheap needs a job whose answer is a choice, so each step must be a prompt.")
        return [name for one in questions for name in one.choice(is_the_answer=one is questions[-1])]

    def one_prompt(self) -> OnePrompt | None:
        first, *rest = self.steps
        return first.one_prompt() if isinstance(first, Ask) and not rest else None

    @property
    def needs(self) -> Needs:
        groups = (tuple(column for column, _ in one.lookups) for one in self.scope.fields if one.is_input)
        return [group if len(group) > 1 else group[0] for group in groups]

    @property
    def deduplicating(self) -> Embed | None:
        return next((step for step in self.steps if isinstance(step, Embed) and step.duplicates), None)

    def check_input(self, rows: Iterator[Row]) -> None:
        """Refuse an input that the steps cannot use. It is read only until each field has had a value."""
        if (first := next(rows, None)) is None:
            return
        asks = [step for step in self.steps if isinstance(step, Ask)]
        templates = [template for step in asks for template in step.templates]
        for template in templates:
            template.check(first)
        if clashes := [name for name in self.scope.constants if fold(name) in map(fold, first)]:
            raise UsageError(f"{clashes[0]} is both a setting and a column of the input. Rename the setting.")
        named = dict.fromkeys([*self.scope.fields, *(one for each in templates for one in each.fields)])
        if not first:  # the one row of a run without an input
            return
        if not (unseen := [one for one in named if one.is_input]):
            raise UsageError(
                "The prompt names no column, so every row would be the same. Write one as {name}."
            )
        attached = {one for step in asks for one in step.attached}
        lists = {step.fields[0] for step in self.steps if isinstance(step, Each)}
        for row in chain([first], rows):
            for one in unseen:
                if holds_bytes(one.value(row)) and one not in attached | lists:
                    raise UsageError(bytes_advice(one.name))
            if not (unseen := [one for one in unseen if is_blank(one.value(row))]):
                return
        raise UsageError(f"No row has a value for {unseen[0].name}.")

    async def run(self, row: Row, ctx: Context[Any]) -> Row | list[Row]:
        if self._only_step:
            return returned(await self._only_step.run(row, ctx))
        branches = [_Branch({})]
        for step in self.steps:
            advancing = [_advance(step, branch, row, ctx) for branch in branches]
            grown = await asyncio.gather(*advancing) if len(advancing) > 1 else [await advancing[0]]
            if step in self._undoes.values():
                for origin, children in zip(branches, grown, strict=True):
                    for child in children:
                        child.origin = origin
            branches = list(chain.from_iterable(grown))
            if isinstance(step, Closing):
                groups = groupby(branches, lambda branch: branch.origin)
                branches = [_closed(step, self._undoes[step], one, list(some)) for one, some in groups if one]
        hidden = self._hidden
        return returned([{k: v for k, v in one.cells.items() if k not in hidden} for one in branches])


async def _advance(step: Step, branch: _Branch, row: Row, ctx: Context[Any]) -> list[_Branch]:
    if branch.error:
        return [dataclasses.replace(branch)]
    cells, outputs = row | branch.cells, []
    set_place(branch.path and f"{step.name}{branch.path}")
    try:
        if _applies(step, cells, branch.skipped):
            outputs = await step.run(cells, ctx)
    except RowError as error:
        outputs = [{"error": error}]
    if not outputs:  # skipped, or an empty list. The row stays in the table.
        blank = branch.cells | dict.fromkeys(step.values)
        return [_Branch(blank, branch.skipped | {step.name}, branch.path, branch.origin)]
    for output in outputs:
        if isinstance(output.get("error"), RowError):
            output["error"] = _in_step(output["error"], step.name)
    paths = (
        [f"{branch.path}/{number}" for number in range(len(outputs))] if len(outputs) > 1 else [branch.path]
    )
    return [
        _Branch(branch.cells | one, branch.skipped, path, branch.origin)
        for one, path in zip(outputs, paths, strict=True)
    ]


def _closed(step: Closing, opener: Step, origin: _Branch, branches: list[_Branch]) -> _Branch:
    """The row that `origin` is again, once the branches that it became are gathered."""
    if origin.error:
        return origin
    errors = [one.error for one in branches if one.error]
    fatal = [error for error in errors if not step.tolerates(error)]
    values = [
        None if one.error else one.cells[step.name]
        for one in branches
        if one.skipped.isdisjoint((opener.name, step.name))
    ]
    cells: Row
    if fatal or (errors and len(errors) >= len(values)):
        # One that a resume could fix goes first, so that the run is known to have rows left.
        cells = {"error": _in_step(max(fatal or errors, key=is_retryable), f"{step.name} lacks a branch")}
    else:
        try:
            cells = step.combine(values)
        except RowError as error:
            cells = {"error": _in_step(error, step.name)}
    skipped = origin.skipped if values else origin.skipped | {step.name}
    return _Branch(origin.cells | cells, skipped, origin.path, origin.origin)


def _applies(step: Step, cells: Row, skipped: frozenset[str]) -> bool:
    """Whether the step runs on these cells. A step that builds on a skipped one is skipped too."""
    fields: list[Field] = [*step.fields, *(condition.field for condition in step.conditions)]
    if skipped and not step.allows_blank and any(one.step in skipped for one in fields):
        return False
    return all(condition.holds(cells) for condition in step.conditions)


def _in_step(error: RowError, step: str) -> RowError:
    """A copy of the error that names the step. Rows that ask the same share the original."""
    named = type(error).__new__(type(error))
    named.args = (f"step {step}: {error}",)
    vars(named).update(vars(error))
    return named


def _read_step(table: Mapping[str, Any], scope: Scope) -> Step:
    kinds = [key for key in _KINDS if key in table]
    if len(kinds) != 1:
        raise UsageError(f"A step has exactly one of the keys {', '.join(_KINDS)}.")
    keys, kind = _KINDS[kinds[0]]
    known = [one.name for one in dataclasses.fields(keys)]
    if unknown := table.keys() - known:
        key = min(unknown)
        if key in PARAMETERS:
            raise UsageError(f"{key} belongs in the step's parameters = {{ {key} = ... }}.")
        raise UsageError(f"{unknown_name('key', key, known)} A run's own keys go above the first table.")
    try:
        step: Step = kind(msgspec.convert(table, keys), scope)
    except msgspec.ValidationError as error:
        raise UsageError(f"{str(error).replace('`', '').replace('$.', '')}.") from None
    return step
