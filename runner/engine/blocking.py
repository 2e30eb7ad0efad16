"""Waiting for a run from code that is not async, whether or not its thread has an event loop."""

import asyncio
import math
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

import uvloop

T = TypeVar("T")

_WIND_DOWN_SECONDS = 4


@dataclass
class _Patience:
    until: float = math.inf


_patience: ContextVar[_Patience] = ContextVar("patience")


def ask_for_time(seconds: float) -> None:
    """From work that has been cancelled: it needs this much longer to wind down."""
    patience = _patience.get(_Patience())
    patience.until = max(patience.until, time.monotonic() + seconds + _WIND_DOWN_SECONDS)


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """The loop gets a thread of its own, so Ctrl-C is heard even while a job's code hogs it."""
    loop, patience, context = uvloop.new_event_loop(), _Patience(), copy_context()
    context.run(_patience.set, patience)
    task = loop.create_task(work, context=context)
    ended = threading.Event()

    def serve() -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                runner.run(asyncio.wait([task]))
        finally:
            ended.set()

    def wait() -> None:
        # In turns, as a signal that went to another thread is only seen at the next.
        while not ended.wait(0.2) and time.monotonic() < patience.until:
            pass

    def cancel() -> None:
        patience.until = time.monotonic() + _WIND_DOWN_SECONDS
        with suppress(RuntimeError):  # the loop has just closed
            loop.call_soon_threadsafe(task.cancel)
        wait()

    try:
        threading.Thread(target=serve, name="nightmill", daemon=True).start()
        wait()
    except KeyboardInterrupt:
        try:
            cancel()
        except KeyboardInterrupt:
            cancel()
        raise
    return task.result()
