"""Which waiting calls go into a batch together."""

import asyncio
import heapq
from collections import deque
from dataclasses import dataclass, field

from .model import Model

# Batches are cut from this many batches' worth of the oldest calls: enough to even out lengths.
_LOOKAHEAD = 4


@dataclass(order=True, slots=True)
class Call:
    row: int
    arguments: bytes = field(compare=False)
    result: asyncio.Future[bytes] = field(compare=False)
    deaths_alone: int = field(default=0, compare=False)


class Lane:
    """The waiting calls to one model with one set of settings. Earlier rows go first."""

    def __init__(self, model: Model, settings: bytes, batch_size: int) -> None:
        self.model = model
        self.settings = settings
        self.batch_size = batch_size
        self._calls: list[Call] = []
        self._suspects: deque[list[Call]] = deque()

    def __len__(self) -> int:
        return len(self._calls) + sum(map(len, self._suspects))

    @property
    def oldest_row(self) -> int:
        return -1 if self._suspects else self._calls[0].row

    def add(self, call: Call) -> None:
        heapq.heappush(self._calls, call)

    def split(self, batch: list[Call]) -> None:
        """Try a failed batch again in halves, until the input that is to blame is alone."""
        middle = len(batch) // 2
        self._suspects.extend(half for half in (batch[:middle], batch[middle:]) if half)

    def take(self) -> list[Call]:
        """The oldest call, and those nearest to it in length."""
        if self._suspects:
            return self._suspects.popleft()
        count = min(len(self._calls), self.batch_size * _LOOKAHEAD)
        if not count:
            return []
        oldest = self._calls[0]
        calls = sorted((heapq.heappop(self._calls) for _ in range(count)), key=lambda c: len(c.arguments))
        place = next(place for place, call in enumerate(calls) if call is oldest)
        start = place - place % self.batch_size
        for call in calls[:start] + calls[start + self.batch_size :]:
            self.add(call)
        return [call for call in calls[start : start + self.batch_size] if not call.result.done()]
