"""What a job function declares about itself."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from ..errors import UsageError

Row = dict[str, Any]
JobFunction = Callable[[Row, Any], Awaitable[Any]]
Needs = Sequence[str | tuple[str, ...]]
Adds = Mapping[str, Any]
# By column: a function from the results, as a LazyFrame, to its values, as a Series.
AcrossRows = Mapping[str, Callable[[Any], Any]]
# Takes what gives the input's rows, and the variants.
InputCheck = Callable[[Callable[[], Iterator[Row]], Sequence[Any]], None]
F = TypeVar("F", bound=JobFunction)

_ATTRIBUTE = "__nightmill_job__"


class Call(msgspec.Struct, frozen=True):
    """A request that a job is known to make. What it leaves open is the run's."""

    step: str
    backend: str | None = None
    model: str | None = None
    parameters: Mapping[str, Any] = {}
    schema: Any = None
    embeds: bool = False
    is_conditional: bool = False  # some rows may skip it


class OnePrompt(NamedTuple):
    """A job that only passes `prompt(row)` to `ctx.ask`, and returns `cells(reply)` for a whole reply."""

    prompt: Callable[[Row], Any]  # None for a row that takes more than that
    cells: Callable[[Any], Row]


class Declaration(msgspec.Struct, frozen=True):
    needs: Needs | Callable[[Any], Needs] = ()
    optional: Sequence[str] = ()
    adds: Adds | Callable[[Any], Adds] | None = None
    settings: type | None = None
    check_row: Callable[[Row, Any], None] | None = None
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None
    summary: Callable[[Any, Any], Sequence[str]] | None = None
    backends: Callable[[Any], Iterable[str]] | None = None
    choice: Sequence[str] | Callable[[Any], Sequence[str]] = ()
    confidence: Callable[[Row], float] | None = None
    calls: Callable[[Any], Sequence[Call]] | None = None
    check_input: InputCheck | None = None
    across_rows: Callable[[Any], AcrossRows] | None = None
    gold: Mapping[str, str] | None = None
    one_prompt: Callable[[Any], OnePrompt | None] | None = None


def job(
    *,
    needs: Needs | Callable[[Any], Needs] = (),
    optional: Sequence[str] = (),
    adds: Adds | Callable[[Any], Adds] | None = None,
    settings: type | None = None,
    check_row: Callable[[Row, Any], None] | None = None,
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None,
    summary: Callable[[Any, Any], Sequence[str]] | None = None,
    backends: Callable[[Any], Iterable[str]] | None = None,
    choice: Sequence[str] | Callable[[Any], Sequence[str]] = (),
    confidence: Callable[[Row], float] | None = None,
    calls: Callable[[Any], Sequence[Call]] | None = None,
    check_input: InputCheck | None = None,
    across_rows: Callable[[Any], AcrossRows] | None = None,
    gold: Mapping[str, str] | None = None,
    one_prompt: Callable[[Any], OnePrompt | None] | None = None,
) -> Callable[[F], F]:
    """Describe a job function, so that mistakes are caught before anything is sent. Using it is optional.

    `needs` and `optional` name input columns; a tuple means any one of. `adds` gives the order and types
    of output columns. `needs` and `adds` may be functions of the settings. `settings` is a dataclass whose
    fields `--set` takes. `check_row(row, settings)` raises UsageError for a bad row.
    `metrics(table, settings)` gets the results as a LazyFrame and returns what metrics.json is to hold.
    `summary(table, settings)` likewise returns lines for the terminal. `backends(settings)` names the other
    backends that the job asks, so that they are checked at the start.

    `choice` names the outputs that are one of a few answers, which lets the job run with `--cheap`.
    `confidence(outputs)` is the probability that they are right, where `ctx.ask`'s replies do not show it.

    The rest serve the built-in jobs. `calls(settings)` lists all kinds of request that the job makes.
    `check_input(rows, variants)` reads as far as it needs. `across_rows(settings)` gives the columns that
    are filled in from the whole table. `gold` maps outputs to the optional columns that hold their labels,
    for the report. `one_prompt(settings)` lets rows whose reply is stored do without the function.
    """
    declaration = Declaration(**locals())

    def declare(function: F) -> F:
        setattr(function, _ATTRIBUTE, declaration)
        return function

    return declare


def declaration_of(function: Any) -> Declaration:
    if not inspect.iscoroutinefunction(function):
        raise UsageError(f"{getattr(function, '__name__', function)!r} must be `async def f(row, ctx)`.")
    try:
        inspect.signature(function).bind("row", "ctx")
    except TypeError:
        raise UsageError("A job function must take two arguments: `async def f(row, ctx)`.") from None
    return getattr(function, _ATTRIBUTE, Declaration())
