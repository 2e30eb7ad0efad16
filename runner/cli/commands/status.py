from pathlib import Path

import click

from ..flags import run_folder


@click.command(short_help="Show how far a run has come.")
@run_folder
@click.option("--json", "as_json", is_flag=True, help="Print it as JSON.")
def command(folder: Path, as_json: bool) -> None:
    """Show the progress, spend and errors of the run in DIR, and whether it is alive."""
    import msgspec

    from ...engine.folder import RunFolder

    run = RunFolder(folder)
    spec, progress = run.read_spec(), run.read_progress()
    if as_json:
        status = {"job": spec.name, "alive": run.is_alive(), **msgspec.structs.asdict(progress)}
        click.echo(msgspec.json.format(msgspec.json.encode(status)))
        return
    from ..outcome import resume_advice, say, say_progress

    say(f"{spec.name} on {spec.input}: {progress.state}. {progress.reason}".strip(), "bold")
    say_progress(progress)
    if progress.state not in ("running", "finished"):
        say(resume_advice(folder))
