from pathlib import Path

import click

from ...errors import UsageError
from ..flags import run_folder


@click.command(short_help="Write a run's table as CSV, JSONL, Excel or Parquet.")
@run_folder
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path))
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
def command(folder: Path, file: Path, overwrite: bool) -> None:
    """Write the table of the run in DIR to FILE, which ends in .csv, .jsonl, .xlsx or .parquet.

    Of a run that has not finished, it writes the rows so far.
    """
    from ...engine.finished import finished_rows
    from ...engine.folder import RunFolder
    from ...tables.exporting import export_table, writer_for
    from ..outcome import say

    writer_for(file)
    if file.exists() and not overwrite:
        raise UsageError(f"{file} exists. Choose another name, or pass --overwrite.")
    run = RunFolder(folder)
    with finished_rows(run) as (results, _):
        rows = export_table(results, file)
    say(f"Wrote {rows:,} rows to {file}.")
    if results != run.results:
        say("The run has not finished, so these are its rows so far.", "yellow")
