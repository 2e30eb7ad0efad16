"""The flags of a run. Their values go to the engine as they are; None means not given."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


def _pairs(_: click.Context, flag: click.Parameter, given: tuple[str, ...]) -> dict[str, Any] | None:
    pairs: dict[str, Any] = {}
    for text in given:
        name, equals, value = text.partition("=")
        if not equals:
            raise click.BadParameter(f"write {flag.metavar}, not {text!r}")
        pairs[name.strip()] = [one.strip() for one in value.split(",")] if flag.name == "vary" else value
    return pairs or None


def _several(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> list[str] | None:
    return list(given) or None


def _flag(*names: str, **details: Any) -> Callable[[F], F]:
    return click.option(*names, **{"default": None, **details})


_FOLDER = click.Path(file_okay=False, path_type=Path)
_PAIRS = {"multiple": True, "callback": _pairs}
_SEVERAL = {"multiple": True, "callback": _several}

# These make a run what it is, so `resume` takes them from the run folder.
_WHAT = [
    _flag("--out", type=_FOLDER, metavar="DIR", help="The run folder. Default: one under runs/."),
    _flag("--overwrite", is_flag=True, help="Replace a different run in that folder."),
    _flag("--backend", type=click.Choice(["local", "openai", "vllm"]), help="Default: local."),
    _flag("--model", metavar="NAME", help="The model. Each backend has a default."),
    _flag("--set", "settings", metavar="KEY=VALUE", help="A job setting or request parameter.", **_PAIRS),
    _flag("--vary", metavar="KEY=A,B", help="Run each value of a setting, or of model.", **_PAIRS),
    _flag("--column", "columns", metavar="NAME=HEADER", help="Read a job's column from another.", **_PAIRS),
    _flag("--sheet", metavar="NAME", help="The sheet of an Excel workbook."),
    _flag("--limit", type=int, metavar="ROWS", help="Only the first rows, as a trial."),
    _flag("--vllm-args", metavar="TEXT", help="Further arguments for `vllm serve`."),
]
_HOW = [
    _flag("--cache", type=_FOLDER, metavar="DIR", help="The store. Default: $NIGHTMILL_CACHE or cache/."),
    _flag("--base-url", metavar="URL", help="The server. Repeat it for replicas.", **_SEVERAL),
    _flag("--api-key-env", metavar="NAME", help="The environment variable with this server's key."),
    _flag("--rpm", type=int, metavar="N", help="At most this many requests a minute."),
    _flag("--tpm", type=int, metavar="N", help="At most this many tokens a minute."),
    _flag("--concurrency", type=int, metavar="N", help="At most this many in flight. Default: 1000."),
    _flag("--timeout", type=float, metavar="SECONDS", help="For one request. Default: 600; flex, 900."),
    _flag("--retries", type=int, metavar="N", help="For a request that itself fails. Default: 8."),
    _flag(
        "--patience", type=float, metavar="SECONDS", help="Wait out an outage this long. Default: 6 hours."
    ),
    _flag("--keep-going", is_flag=True, help="Go on even if the first rows all fail alike."),
    _flag("--budget", type=float, metavar="USD", help="Never spend more, over all resumes."),
    _flag("--price", metavar="[MODEL=]IN,OUT[,CACHED]", help="Dollars a million tokens.", **_SEVERAL),
    _flag("--flex/--no-flex", help="Half price and slower: the flex tier."),
    _flag("--batch/--no-batch", help="Half price, within 24 hours a step: the Batch API."),
    _flag("--live-after", metavar="TIME", help="Finish batches live at 06:30, say, or after 8h."),
    _flag("--redo-truncated", type=int, metavar="TOKENS", help="Ask cut-off replies again with this limit."),
    _flag("--workers", type=int, metavar="N", help="Pool workers. Default: by GPUs or cores."),
    _flag("--ray", metavar="ADDRESS", help="Run the pool's workers on this Ray cluster."),
    _flag("--vllm-program", metavar="PATH", help="The vllm program of another environment."),
    _flag("--replicas", type=int, metavar="N", help="vLLM servers to launch. Default: by GPUs."),
]


def _applied(flags: list[Callable[[Any], Any]], command: F) -> F:
    for flag in reversed(flags):
        command = flag(command)
    return command


def run_flags(command: F) -> F:
    return _applied(_WHAT + _HOW, command)


def resume_flags(command: F) -> F:
    return _applied(_HOW, command)


def _complete_job(_: click.Context, __: click.Parameter, typed: str) -> list[str]:
    from ..engine.job_file import built_in_jobs

    return [name for name in (*built_in_jobs(), *map(str, Path().glob("*.toml"))) if name.startswith(typed)]


def job_and_input(command: F) -> F:
    source = click.Path(dir_okay=False, path_type=Path)
    flags = [
        click.argument("job", shell_complete=_complete_job),
        click.option("--input", "source", type=source, required=True, metavar="FILE", help="The rows."),
    ]
    return _applied(flags, command)


def run_folder(command: F) -> F:
    return click.argument("folder", metavar="DIR", type=_FOLDER)(command)
