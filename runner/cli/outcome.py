"""Watching a run from the command line, and saying how it ended."""

import shlex
import sys
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Column, Table

from ..display import Display, counted, lines_of
from ..engine.folder.run_folder import RunFolder
from ..engine.progress.progress import Progress, Watcher, resume_advice
from ..errors import RunStopped
from ..reports.wording import models_text
from ..terminal import console, plain, unfailing
from .exiting import exit_within
from .metrics_view import say_metrics
from .printing import say

_SOME_ROWS_NOT_OK = 1
_CAUSES_SHOWN, _ROWS_SHOWN, _COLUMNS_SHOWN, _CELL_LENGTH = 5, 12, 6, 60
_ROWS_SAMPLED = 500
_EXIT_SECONDS = 5.0


def say_progress(progress: Progress) -> None:
    for line in lines_of(progress):
        say(line)
    for cause, count in sorted(progress.errors.items(), key=lambda error: -error[1])[:_CAUSES_SHOWN]:
        say(f"{count:>8,} x {cause}", "yellow")


def watch(run: Callable[[Watcher], Awaitable[Progress]], flags: Mapping[str, Any]) -> None:
    """Run with a progress display, then show the outcome and exit with its status."""
    from ..engine.blocking import run_blocking
    from ..notifier import notifying

    sys.stdout, sys.stderr = unfailing(sys.stdout), unfailing(sys.stderr)
    display = Display()
    try:
        with display:
            progress = run_blocking(notifying(run, flags, display))
    except (RunStopped, KeyboardInterrupt) as ending:
        if display.folder:
            say_progress(display.progress)
        ending.add_note(
            resume_advice(display.folder, display.progress)
            if display.folder
            else "To go on, run the same command."
        )
        raise
    assert display.folder
    conclude(RunFolder(display.folder), progress)


def conclude(folder: RunFolder, progress: Progress) -> None:
    """Show a finished run, and exit with its status."""
    metrics = folder.read_metrics()
    _show_rows(folder.results, metrics["columns"])
    say_metrics(metrics)
    say_progress(progress)
    if models := models_text(metrics, folder.read_spec(), unless_expected=True):
        say(models)
    say(f"Results: {folder.results}", "bold")
    again = f"nightmill resume {shlex.quote(str(folder.path))}"
    if progress.retryable_failures > 0:
        say(f"To try the failed rows again: {again}")
    if progress.statuses.get("truncated"):
        say(f"To redo the truncated rows with a higher limit: {again} --redo-truncated TOKENS")
    if final := progress.final_failures + progress.statuses.get("refused", 0):
        say(
            f"A resume would not change {counted(final, 'row', 'rows')}. That takes another prompt, schema, "
            "parameter or model, or an edit of the input."
        )
    exit_within(_EXIT_SECONDS, 0 if progress.all_ok else _SOME_ROWS_NOT_OK)


def _show_rows(results: Path, names: dict[str, dict[str, str]]) -> None:
    """Print a few rows from across the start of the table, with the columns that matter most."""
    import polars as pl

    from ..tables.frames import named

    inputs = list(dict.fromkeys(names["inputs"].values()))[:3]
    added = [*names["variants"].values(), *names["outputs"].values()]
    columns, whole = inputs + added, pl.scan_parquet(results, glob=False)
    start = whole.select(map(named, columns)).head(_ROWS_SAMPLED).collect()
    rows = start[:: max(1, start.height // _ROWS_SHOWN)].head(_ROWS_SHOWN)
    if len(columns) > _COLUMNS_SHOWN:  # text and verdicts tell more at a glance than numbers do
        columns = [name for name in columns if name in inputs or not rows[name].dtype.is_numeric()]
    columns = columns[:_COLUMNS_SHOWN]
    table = Table(
        *(Column(plain(name), overflow="fold") for name in columns), box=box.SIMPLE_HEAD, pad_edge=False
    )
    for row in rows.iter_rows(named=True):
        table.add_row(*(plain(_cell(row[name])) for name in columns))
    console.print(table)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    text = f"{value:.3g}" if isinstance(value, float) else " ".join(str(value)[:500].split())
    return text if len(text) <= _CELL_LENGTH else text[: _CELL_LENGTH - 1] + "…"
