"""An event loop whose clock jumps to the next timer, so that hours take no time."""

import asyncio
import selectors

import pytest


class SimulatedLoop(asyncio.SelectorEventLoop):
    def __init__(self, monkeypatch):
        self.now = 1000.0
        loop = self

        class Jumping(selectors.SelectSelector):
            def select(self, timeout=None):
                loop.now += timeout or 0
                return []

        super().__init__(Jumping())
        monkeypatch.setattr("time.monotonic", self.time)

    def time(self):
        return self.now

    def work(self, seconds):
        """Keep the loop's own thread busy."""
        self.now += seconds

    def run(self, work):
        with asyncio.Runner(loop_factory=lambda: self) as runner:
            return runner.run(work)


def simulate(work):
    """The result of a coroutine, run on a clock of its own."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        return SimulatedLoop(monkeypatch).run(work)
