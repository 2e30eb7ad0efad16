"""Leaving the process: properly if it has run other people's code, and otherwise at once."""

import atexit
import gc
import io
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ..plugins import has_loaded_outside_code

_FLUSH_SECONDS = 2.0  # the thread that never ends may be holding a file


def exit_within(seconds: float, status: int) -> NoReturn:
    """Exit, even if a thread never ends. The usual way closes the files that a job has left open."""
    _after(seconds, lambda: _flush_and_exit(status))
    sys.exit(status)


def _after(seconds: float, act: Callable[[], None]) -> None:
    timer = threading.Timer(seconds, act)
    timer.daemon = True
    timer.start()


def _flush_and_exit(status: int) -> None:
    _after(_FLUSH_SECONDS, lambda: os._exit(status))
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with suppress(OSError, ValueError):  # it may be closed
                file.flush()
    os._exit(status)


@contextmanager
def skipping_teardown() -> Iterator[None]:
    """Spare the interpreter a tenth of a second of freeing libraries, unless a job's objects need it."""
    statuses: list[int] = []

    def leave() -> None:
        if statuses and not has_loaded_outside_code():
            with suppress(OSError):  # which the usual way reports
                sys.stdout.flush()
                sys.stderr.flush()
                os._exit(statuses[0])

    atexit.register(leave)  # before any library's, so that it runs after them
    try:
        yield
    except SystemExit as ending:
        if isinstance(ending.code, int):
            statuses.append(ending.code)
        raise
