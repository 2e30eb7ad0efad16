"""Running jobs from Python. The keywords are the command line's flags."""

import sys
from collections.abc import Sized
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from .display import Display, lines_of
from .engine.blocking import run_blocking
from .engine.folder.run_folder import RunFolder
from .engine.results.finished import finished_rows
from .engine.start import JobName, start
from .engine.start import plan as plan_run
from .notifier import notifying
from .spec.job_file import read_job
from .spec.resolve import new_job
from .tables.sources import Source

if TYPE_CHECKING:
    import polars as pl

    from .engine.plan import Plan

# The settings of a prompt, which may also be keywords of their own.
_PROMPT_KEYWORDS = ("system", "schema", "n", "attach", "examples", "reasoning")


class _PandasFrame(Protocol):
    """What tells a pandas frame from other inputs, for a type checker that has no pandas."""

    @property
    def iloc(self) -> Any: ...


_Frame = TypeVar("_Frame", bound=_PandasFrame)


@overload
def run(
    job: JobName, source: _Frame, *, name: str | None = None, progress: bool = True, **flags: Any
) -> _Frame: ...
@overload
def run(
    job: JobName, source: Source = None, *, name: str | None = None, progress: bool = True, **flags: Any
) -> "pl.DataFrame": ...
def run(
    job: JobName, source: Any = None, *, name: str | None = None, progress: bool = True, **flags: Any
) -> Any:
    """Run a job to its end and return its table. It also works while an event loop is running.

    `job` is a built-in name, a TOML file or an async function; `source` is a path, a data frame or rows.
    Without one, the job runs on one empty row.
    The table is a Polars frame or, for a pandas frame, one of those with the same index. `name` is what to
    call its column `response`, and the prefix of the other added columns.

    Rows that failed are in the table, with their `status`. A run that stops early raises RunStopped,
    and the same call again resumes it.
    """
    return run_blocking(run_async(job, source, name=name, progress=progress, **flags))


@overload
async def run_async(
    job: JobName, source: _Frame, *, name: str | None = None, progress: bool = True, **flags: Any
) -> _Frame: ...
@overload
async def run_async(
    job: JobName, source: Source = None, *, name: str | None = None, progress: bool = True, **flags: Any
) -> "pl.DataFrame": ...
async def run_async(
    job: JobName, source: Any = None, *, name: str | None = None, progress: bool = True, **flags: Any
) -> Any:
    """`run` on the caller's event loop. Cancelling it interrupts the run."""
    flags = _with_prompt_settings(flags)
    if _is_empty(source):
        return await _empty_table(job, source, name, flags)
    with Display(shown=progress) as display:
        ending = await notifying(partial(start, job, source, flags), flags, display)
        display.notice("; ".join(lines_of(ending)))
    assert display.folder
    return _returned_table(RunFolder(display.folder), source, name)


def plan(job: JobName, source: Source = None, **flags: Any) -> "Plan":
    """What `run` would send and cost with the same arguments. No prompt is sent."""
    from .engine.plan import Plan

    flags = {key: value for key, value in flags.items() if key not in ("name", "progress")}
    if _is_empty(source):
        return Plan(cost=0.0, worst_cost=0.0)
    return run_blocking(plan_run(job, source, _with_prompt_settings(flags)))


def _with_prompt_settings(flags: dict[str, Any]) -> dict[str, Any]:
    settings = {key: flags[key] for key in _PROMPT_KEYWORDS if flags.get(key) is not None}
    others = {key: value for key, value in flags.items() if key not in _PROMPT_KEYWORDS}
    return others | {"settings": {**(flags.get("settings") or {}), **settings}}


def _is_empty(source: Source) -> bool:
    """Whether this is a frame with no rows, as a filter may leave it."""
    frames = (sys.modules[name].DataFrame for name in ("pandas", "polars") if name in sys.modules)
    return isinstance(source, Sized) and isinstance(source, tuple(frames)) and len(source) == 0


async def _empty_table(job_name: JobName, source: Any, name: str | None, flags: dict[str, Any]) -> Any:
    import polars as pl

    from .tables.returned import added_headers, as_pandas, empty_results, is_pandas, renamed

    job = await new_job(read_job(job_name, trusted=bool(flags.get("trust"))), flags)
    # pandas' own columns come back from the source, so only their names are needed.
    inputs = (
        pl.DataFrame(schema=list(map(str, source.columns))) if is_pandas(source) else pl.DataFrame(source)
    )
    table, names = empty_results(inputs, list(job.spec.vary), job.adds)
    table = renamed(table, headers := added_headers(names, name))
    return as_pandas(source, [], table, list(headers.values())) if is_pandas(source) else table


def _returned_table(folder: RunFolder, source: Source, name: str | None) -> Any:
    import polars as pl

    from .tables.returned import added_headers, as_pandas, is_pandas, renamed

    with finished_rows(folder) as (path, names):
        table = renamed(pl.read_parquet(path, glob=False), headers := added_headers(names, name))
    if not is_pandas(source):
        return table
    if folder.read_spec().options.group_by:  # whose rows are not the frame's
        return table.drop(pl.selectors.starts_with("__index_level_")).to_pandas()
    rows = pl.read_parquet(folder.index, glob=False).to_series().to_list()
    return as_pandas(source, rows, table, list(headers.values()))


def read_results(folder: str | Path) -> "pl.DataFrame":
    """A run's table or, while it is unfinished, the rows that it has so far."""
    import polars as pl

    with finished_rows(RunFolder(Path(folder))) as (path, _):
        return pl.read_parquet(path, glob=False)
