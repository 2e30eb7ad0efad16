"""Leaving the process: properly if it has run other people's code, and otherwise at once."""

import atexit
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from ..plugins import has_loaded_outside_code


def exit_within(seconds: float, status: int) -> NoReturn:
    """Exit, even if a thread never ends. The usual way closes the files that a job has left open."""
    last_resort = threading.Timer(seconds, os._exit, [status])
    last_resort.daemon = True
    last_resort.start()
    sys.exit(status)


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
