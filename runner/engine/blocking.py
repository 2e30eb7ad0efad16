"""Waiting for a run from code that is not async, whether or not its thread has an event loop."""

import asyncio
import threading
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_WIND_DOWN_SECONDS = 4


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """The loop gets a thread of its own, so Ctrl-C is heard even while a job's code hogs it."""
    loop = uvloop.new_event_loop()
    task = loop.create_task(work)
    ended = threading.Event()

    def serve() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    try:
        threading.Thread(target=serve, name="nightmill", daemon=True).start()
        while not ended.wait(0.2):  # a signal that went to another thread is seen at the next turn
            pass
    except KeyboardInterrupt:
        with suppress(RuntimeError):  # the loop has just closed
            loop.call_soon_threadsafe(task.cancel)
        ended.wait(_WIND_DOWN_SECONDS)
        raise
    return task.result()
