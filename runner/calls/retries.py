"""What follows a failed attempt: a wait and another try, a failed row, or a stopped run."""

import asyncio
import logging
import random
import time

import msgspec

from .. import clock
from ..backends.faults import Fault, FaultKind, Forbidden
from ..errors import RowError, RunStopped
from ..pacing.outage import time_after
from .counts import CallCounts
from .health import Health

# Eight retries span about twenty seconds, which outlasts most passing faults.
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.1, 20.0
_TIMEOUT_WEIGHT = 3  # a timeout is slow and may be billed, so it uses up this many retries
# About eight minutes of being turned away. Bad luck does not last so long, even on a key that others share.
_MOST_THROTTLES = 40
_LONGEST_OWN_WAIT = 900.0  # a row that alone is told to wait longer would hold up the table
_WAIT_WORTH_SHOWING = 5.0


class History(msgspec.Struct):
    """One request's failures so far."""

    first_failed_at: float
    failures: int = 0
    used_retries: int = 0
    throttles: int = 0
    throttled_since: float | None = None


def backoff(failures: int, hint: float) -> float:
    """Seconds to wait. A hint is the least, and jitter keeps failed requests from returning together."""
    return hint + min(_LONGEST_BACKOFF, _FIRST_BACKOFF * 2 ** min(failures - 1, 10)) * random.uniform(0.5, 1)


class Retries:
    """Decides what follows a failure. That counts against a row only while the server answers others."""

    def __init__(self, allowed: int, patience: float, counts: CallCounts, log: logging.Logger) -> None:
        self.patience = patience
        self.long_waits: dict[int, float] = {}  # by row: the time at which it is tried again
        self._allowed = allowed
        self._counts = counts
        self._log = log

    def is_too_long(self, fault: Fault) -> bool:
        # A limit on tokens may well hold back a large request and let a probe through.
        longest = (
            self.patience if fault.kind is FaultKind.TOKEN_LIMIT else min(self.patience, _LONGEST_OWN_WAIT)
        )
        return fault.wait > longest

    async def after(self, fault: Fault | Forbidden, row: int, history: History, health: Health) -> None:
        """Returns when the request should be sent again."""
        history.failures += 1
        suspected = isinstance(fault, Fault) and health.outage.failed(
            fault, clock.now(), first_failure=history.failures == 1
        )
        verdict = self._verdict(fault, history)
        if verdict and await health.serves_others(history.first_failed_at):
            raise RowError(verdict)
        self._counts.retried(
            fault.kind.name.lower().replace("_", " ") if isinstance(fault, Fault) else "denied"
        )
        self._log.debug("Row %d is tried again: %s", row + 1, fault)
        if verdict or (suspected and not await health.check(hold=True)):
            history.used_retries = history.throttles = 0  # it was an outage, which has now ended
            history.throttled_since = None
        elif isinstance(fault, Fault):
            await self._sleep(backoff(history.failures, fault.wait), row)

    def _verdict(self, fault: Fault | Forbidden, history: History) -> str:
        """Why the row fails, unless the server turns out to be at fault. Empty if it may try again."""
        if isinstance(fault, Forbidden):
            return fault.said
        if self.is_too_long(fault):
            return (
                f"the server serves other requests, but this one not before {time_after(fault.wait)}: {fault}"
            )
        if fault.kind.is_throttled:
            history.throttles += fault.kind is not FaultKind.NO_CAPACITY
            history.throttled_since = history.throttled_since or clock.now()
            is_overdue = clock.now() - history.throttled_since > self.patience
            if is_overdue and fault.kind is FaultKind.NO_CAPACITY:  # which a probe would not show
                raise RunStopped(
                    f"The flex tier has had no room within --patience, {self.patience:g} s: {fault}\n"
                    "Resume later, or with --no-flex at full price."
                )
            is_hopeless = is_overdue or history.throttles > _MOST_THROTTLES
            return (
                f"turned away {history.failures} times while others were served: {fault}"
                if is_hopeless
                else ""
            )
        history.used_retries += _TIMEOUT_WEIGHT if fault.kind is FaultKind.TIMEOUT else 1
        advice = "; a longer --timeout may help" if fault.kind is FaultKind.TIMEOUT else ""
        return (
            f"{fault}{advice} (tried {history.failures} times)"
            if history.used_retries > self._allowed
            else ""
        )

    async def _sleep(self, seconds: float, row: int) -> None:
        if seconds > _WAIT_WORTH_SHOWING:
            self.long_waits[row] = time.time() + seconds
        try:
            await asyncio.sleep(seconds)
        finally:
            self.long_waits.pop(row, None)
