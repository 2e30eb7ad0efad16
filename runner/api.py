"""Running jobs from Python. The keywords are the command line's flags."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict, Unpack

from .display import Display, lines_of
from .engine.blocking import run_blocking
from .engine.finished import finished_rows
from .engine.folder import RunFolder
from .engine.start import JobName, start
from .tables.sources import Source

if TYPE_CHECKING:
    import polars as pl


class Flags(TypedDict, total=False):
    out: str | Path | None
    overwrite: bool | None
    cache: str | Path | None
    settings: Mapping[str, Any] | None
    vary: Mapping[str, Sequence[Any]] | None
    columns: Mapping[str, str] | None
    sheet: str | None
    limit: int | None
    backend: Literal["local", "openai", "vllm"] | None
    model: str | None
    base_url: str | Sequence[str] | None
    api_key_env: str | None
    rpm: int | None
    tpm: int | None
    concurrency: int | None
    timeout: float | None
    retries: int | None
    patience: float | None
    keep_going: bool | None
    budget: float | None
    price: Sequence[float] | Mapping[str, Sequence[float]] | None
    flex: bool | None
    batch: bool | None
    live_after: str | None
    redo_truncated: int | None
    workers: int | None
    ray: str | None
    vllm_args: str | None
    vllm_program: str | Path | None
    replicas: int | None


def run(job: JobName, source: Source, *, progress: bool = True, **flags: Unpack[Flags]) -> "pl.DataFrame":
    """Run a job to its end and return its table. It also works while an event loop is running.

    `job` is a built-in name, a TOML file or an async function; `source` is a path, a Polars frame or rows.
    Rows that failed are in the table, with their `status`. A run that stops early raises RunStopped,
    and the same call again resumes it.
    """
    return run_blocking(run_async(job, source, progress=progress, **flags))


async def run_async(
    job: JobName, source: Source, *, progress: bool = True, **flags: Unpack[Flags]
) -> "pl.DataFrame":
    """`run` on the caller's event loop. Cancelling it interrupts the run."""
    with Display(shown=progress) as display:
        ending = await start(job, source, flags, display)
        display.notice("; ".join(lines_of(ending)))
    assert display.folder
    return read_results(display.folder)


def read_results(folder: str | Path) -> "pl.DataFrame":
    """A run's table or, while it is unfinished, the rows that it has so far."""
    import polars as pl

    with finished_rows(RunFolder(Path(folder))) as (path, _):
        return pl.read_parquet(path, glob=False)
