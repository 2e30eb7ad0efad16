"""The `nightmill` command, and the exit status for each way that it can end."""

import gc
import io
import os
import pkgutil
import signal
import sys
import time
from importlib import import_module
from typing import Any, NoReturn

import click

from .. import __version__
from ..errors import RowError, RunStopped, UsageError, unknown_name
from ..plugins import has_loaded_outside_code, load_registered, registered
from . import commands
from .exiting import exit_within, skipping_teardown

BAD_USAGE, STOPPED, INTERRUPTED = 2, 3, 130
_ECHO_SECONDS = 0.3  # longer than between a wrapper's two signals, and shorter than between a person's
_EXIT_SECONDS = 1.0  # for a job's threads to end, after a run that was cut short
_interrupted_at = 0.0


def _own_commands() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(commands.__path__)]


class _Commands(click.Group):
    """The modules in commands/, and the commands of plugins. Each is loaded only when it is asked for."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted({*_own_commands(), *registered("commands")})

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        if not (self.get_command(ctx, args[0]) or ctx.resilient_parsing):
            ctx.fail(unknown_name("command", args[0], self.list_commands(ctx)))
        return super().resolve_command(ctx, args)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in _own_commands():
            command: click.Command = import_module(f"{commands.__name__}.{cmd_name}").command
        elif cmd_name in registered("commands"):
            command = load_registered("commands", cmd_name)
        else:
            return None
        command.name = cmd_name
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        groups = {"Commands": _own_commands(), "Commands from plugins": sorted(registered("commands"))}
        for heading, names in groups.items():
            found = {name: command for name in names if (command := self.get_command(ctx, name))}
            with formatter.section(heading):
                formatter.write_dl(
                    [(name, command.get_short_help_str(80)) for name, command in found.items()]
                )

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (UsageError, RowError) as error:  # outside a run, as in training, a bad row is bad input
            _end(f"Error: {error}", error, BAD_USAGE)
        except RunStopped as error:
            _end(f"Stopped: {error}", error, STOPPED)
        except KeyboardInterrupt as error:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            _end("Interrupted.", error, INTERRUPTED)


def _end(message: str, error: BaseException, status: int) -> NoReturn:
    from ..terminal import messages, plain

    try:
        for line in (message, *getattr(error, "__notes__", ())):
            messages.print(plain(line), soft_wrap=True)
        sys.stdout.flush()
    finally:
        if has_loaded_outside_code():
            exit_within(_EXIT_SECONDS, status)
        # Not sys.exit, which would wait for threads that are reading an input or downloading a model.
        os._exit(status)


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100}
)
@click.version_option(__version__, prog_name="nightmill")
def nightmill() -> None:
    """Overnight batch jobs for language models: paced, stored on disk, resumable."""


def _interrupt(*_: object) -> None:
    """Handle Ctrl-C, ignoring a quick repeat: `timeout` signals both its child and the child's group."""
    global _interrupted_at
    if time.monotonic() > _interrupted_at + _ECHO_SECONDS:
        _interrupted_at = time.monotonic()
        raise KeyboardInterrupt


def _hang_up(*_: object) -> None:
    """Stop once when the terminal closes. A second signal would abandon replies that are paid for."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    raise KeyboardInterrupt


def _open_closed_streams() -> None:
    """Point closed standard streams at the null device, or the next opened file would become one."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            file = open(os.devnull, mode)  # noqa: PTH123, SIM115 - for the life of the process
            os.set_inheritable(file.fileno(), True)
            setattr(sys, name, file)


def main() -> None:
    _open_closed_streams()
    gc.set_threshold(150_000)  # imports make many objects and no garbage
    for ending in (signal.SIGINT, signal.SIGTERM):
        signal.signal(ending, _interrupt)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _hang_up)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    with skipping_teardown():
        nightmill(prog_name="nightmill")
