from pathlib import Path

import click


@click.command(short_help="Write an HTML report on one or more runs.")
@click.argument(
    "folders", metavar="DIR...", nargs=-1, required=True, type=click.Path(file_okay=False, path_type=Path)
)
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    metavar="FILE",
    help="Default: report.html in the first DIR.",
)
def command(folders: tuple[Path, ...], out: Path | None) -> None:
    """Write one self-contained HTML file on the run in each DIR, side by side if there are several."""
    from ..outcome import say
    from ..report.page import write_report

    target = out or folders[0] / "report.html"
    write_report(folders, target)
    say(f"Report: {target}")
