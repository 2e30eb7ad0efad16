from pathlib import Path

import click

from ...errors import UsageError
from ..flags import run_folder
from ..printing import say


@click.command(short_help="Write a run's table as a file, a data set or fine-tuning data.")
@run_folder
@click.argument("target", metavar="FILE", type=click.Path())
@click.option("--select", multiple=True, metavar="A,B", help="Write only these columns, in this order.")
@click.option(
    "--where", metavar="SQL", help="Write only the rows that meet a condition, such as \"status = 'ok'\"."
)
@click.option("--distinct", is_flag=True, help="Leave out a row whose cells are those of an earlier one.")
@click.option("--chat", is_flag=True, help="Write the rows that are ok as conversations, for fine-tuning.")
@click.option(
    "--user", multiple=True, metavar="COLUMN", help="For --chat: the question, if not `prompt` or `messages`."
)
@click.option(
    "--assistant", multiple=True, metavar="COLUMN", help="For --chat: the answer, if not `response`."
)
@click.option("--messages", metavar="COLUMN", help="For --chat: whole conversations, if not `messages`.")
@click.option(
    "--text-only", is_flag=True, help="For --chat: leave out the images and PDFs that were attached."
)
@click.option("--system", metavar="TEXT", help="For --chat: a system message to begin with.")
@click.option("--overwrite", is_flag=True, help="Replace FILE if it exists.")
def command(
    folder: Path,
    target: str,
    select: tuple[str, ...],
    where: str | None,
    distinct: bool,
    chat: bool,
    user: tuple[str, ...],
    assistant: tuple[str, ...],
    messages: str | None,
    text_only: bool,
    system: str | None,
    overwrite: bool,
) -> None:
    """Write the table of the run in DIR to FILE, which ends in .csv, .jsonl, .xlsx or .parquet.

    A name without an ending becomes a folder that datasets.load_dataset opens. Of a run that has not
    finished, it writes the rows so far. FILE may be an address, such as s3://bucket/labels.parquet.
    """
    from ...engine.folder.run_folder import RunFolder
    from ...engine.results.finished import finished_rows
    from ...prompts.chat_export import chat_of
    from ...tables.destination import destination
    from ...tables.exporting import export_chat, export_table, file_for

    run = RunFolder(folder)
    as_chat = chat or user or assistant or system or messages or text_only
    if as_chat and select:
        raise UsageError(
            "A conversation's columns are chosen with --user and --assistant, not with --select."
        )
    if as_chat and distinct:
        raise UsageError("--distinct is for tables, and not for conversations.")
    with destination(target, file_for) as file, finished_rows(run) as (results, names):
        written = file_for(file)
        if written.resolve() == run.results.resolve():
            raise UsageError(f"{file} is the run's own table. Choose another name.")
        if written.exists() and not overwrite:
            raise UsageError(f"{written} exists. Choose another name, or pass --overwrite.")
        if as_chat:
            turns = chat_of(
                run,
                names,
                user=user,
                assistant=assistant,
                messages=messages,
                system=system,
                text_only=text_only,
            )
            rows, left_out = export_chat(results, file, names, turns, where=where)
        else:
            rows, left_out = export_table(results, file, select=select, where=where, distinct=distinct), 0
    say(f"Wrote {rows:,} rows to {target}.")
    if left_out:
        say(f"Left out {left_out:,} that are not ok, or are no whole conversation.", "yellow")
    if results != run.results:
        say("The run has not finished, so these are its rows so far.", "yellow")
