"""Which waiting calls go into a batch together, how many, and how long the batch may take."""

import asyncio
import heapq
import itertools
from collections import deque

import msgspec

from .host import Result
from .model import Snapshot

# Batches are cut from this many batches' worth of the oldest calls: enough to even out lengths.
LOOKAHEAD = 4

_GPU_FACTOR = 4  # for the first batch, before the GPU's memory has been measured
# On an H100, T5 models gain little past this, and the driver holds several batches' worth of calls.
_LARGEST_BATCH = 8192
_WORTHWHILE_GAIN = 1.1  # a batch is doubled again only if the last doubling raised the rate by this factor
_LONGEST_SECONDS_TO_DOUBLE = 15.0  # a kill loses the batch that is running
_SMALLEST_CUT_BATCH = 4  # one huge input must not end batching for the rest of the night

_TIMES_THE_SLOWEST = 10  # sizes only ever double, which leaves a factor of five for longer inputs


class Call(msgspec.Struct):
    """One `ctx.compute` call that waits for its result."""

    row: int
    arguments: bytes
    result: asyncio.Future[bytes]
    deaths_alone: int = 0


class BatchSizer:
    """A queue's batch size and time limit, from its batches so far. Only a GPU exceeds the given size."""

    def __init__(self, batch_size: int) -> None:
        self.size = self._usual = batch_size
        self._ceiling = max(_LARGEST_BATCH, _GPU_FACTOR * batch_size)
        self._on_gpu = False
        self._rates: dict[int, float] = {}
        self._slowest = 0.0

    def use_gpu(self) -> None:
        if not self._on_gpu:
            self._on_gpu = True
            self._usual *= _GPU_FACTOR
            self.size = min(self._usual, self._ceiling)

    def time_limit(self, timeout: float) -> float:
        return max(timeout, _TIMES_THE_SLOWEST * self._slowest)

    def record(self, count: int, result: Result) -> None:
        if result.failure is None:
            self._slowest = max(self._slowest, result.seconds)
            if count == self.size:
                self._rates[count] = count / max(result.seconds, 1e-9)
                self.size = min(self._next_size(result), self._ceiling)
        elif result.failure == "memory" and count > 1:
            self._ceiling = min(self._ceiling, max(count // 2, _SMALLEST_CUT_BATCH))
            self.size = min(self.size, self._ceiling)
        elif result.failure == "timeout":
            self.size = 1  # it doubles again, with a time limit that follows the batches before it

    def _next_size(self, result: Result) -> int:
        if self.size < self._usual:  # it was cut when a batch ran out of time
            return min(2 * self.size, self._usual)
        gained = self._rates[self.size] > _WORTHWHILE_GAIN * self._rates.get(self.size // 2, 0.0)
        quick = result.seconds < _LONGEST_SECONDS_TO_DOUBLE
        return 2 * self.size if result.could_double and gained and quick else self.size


class CallQueue:
    """The waiting calls to one model with one set of settings. Earlier rows go first."""

    def __init__(self, model: Snapshot, settings: bytes, batch_size: int) -> None:
        self.model = model
        self.settings = settings
        self.sizer = BatchSizer(batch_size)
        self.waiting = 0
        self.running_batches = 0
        self._arrivals = itertools.count()
        self._calls: list[tuple[int, int, Call]] = []
        self._batches: deque[list[Call]] = deque()

    @property
    def oldest_row(self) -> int:
        return _first_row(self._batches[0]) if self._batches else self._calls[0][0]

    def add(self, call: Call) -> None:
        heapq.heappush(self._calls, (call.row, next(self._arrivals), call))
        self.waiting += 1

    def put_back(self, batch: list[Call]) -> None:
        self._batches.appendleft(batch)
        self.waiting += len(batch)

    def split(self, batch: list[Call], size: int) -> None:
        """Try a failed batch again in parts of this size, until the input that is to blame is alone."""
        for start in reversed(range(0, len(batch), size)):
            self.put_back(batch[start : start + size])

    def take(self) -> list[Call]:
        """The next batch, of calls that are alike in length. Cancelled calls are left out."""
        size = self.sizer.size
        if not self._batches:
            count = min(len(self._calls), size * min(LOOKAHEAD, max(1, len(self._calls) // size)))
            calls = [heapq.heappop(self._calls)[2] for _ in range(count)]
            calls.sort(key=lambda call: len(call.arguments))
            self._batches.extend(sorted((calls[n : n + size] for n in range(0, count, size)), key=_first_row))
        batch = self._batches.popleft()
        if len(batch) > size:
            self._batches.appendleft(batch[size:])
            batch = batch[:size]
        self.waiting -= len(batch)
        return [call for call in batch if not call.result.done()]


def _first_row(batch: list[Call]) -> int:
    return min(call.row for call in batch)
