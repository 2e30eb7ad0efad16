"""What a run has spent over all its resumes, and the ceiling on it."""

import asyncio
import os
from pathlib import Path

import msgspec

from ..errors import RunStopped, UsageError
from .prices import Prices
from .request import Request

_RECORD_BYTES = 128


class _Ledger(msgspec.Struct):
    spent: float = 0.0
    unconfirmed: float = 0.0  # the worst case of requests whose reply never came: they may have been billed
    reserved: float = 0.0


class Budget:
    """The ledger is written before a request leaves, so a kill cannot make the run forget a payment."""

    def __init__(self, ceiling: float | None, prices: Prices, path: Path) -> None:
        self.ceiling = ceiling
        self.prices = prices
        self.batches_spent = 0.0
        self.batches_reserved = 0.0
        self.waiting = 0
        self._file = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
        saved = msgspec.json.decode(os.read(self._file, _RECORD_BYTES) or b"{}", type=_Ledger)
        self._ledger = _Ledger(saved.spent, saved.unconfirmed + saved.reserved)
        self._reservations = 0
        self._queue = asyncio.Lock()
        self._settled = asyncio.Event()
        self._due_save: asyncio.Handle | None = None
        self._save()

    @property
    def spent(self) -> float:
        return self._ledger.spent + self.batches_spent

    @property
    def unconfirmed(self) -> float:
        return self._ledger.unconfirmed

    def worst_case(self, request: Request, body_bytes: int, tier: str) -> float:
        """Zero without a ceiling, when nothing needs to be reserved."""
        if self.ceiling is None:
            return 0.0
        model = request.body["model"]
        worst = self.prices.worst_case(model, tier, body_bytes, request.output_cap)
        if worst is None:
            raise no_price(model)
        return worst

    def fits(self, amount: float) -> bool:
        held = self.unconfirmed + self._ledger.reserved + self.batches_reserved
        return self.ceiling is None or self.spent + held + amount <= self.ceiling

    def exhausted(self, worst: float, request: Request) -> RunStopped:
        lost = f", ${self.unconfirmed:.4f} may have been billed for lost replies" if self.unconfirmed else ""
        advice = "" if request.output_cap else " Setting max_completion_tokens lowers that worst case."
        return RunStopped(
            f"The budget of ${self.ceiling:g} is reached: ${self.spent:.4f} is spent{lost}, and the next "
            f"request could cost ${worst:.4f}.{advice} Resume with a higher --budget."
        )

    async def reserve(self, request: Request, body_bytes: int) -> float:
        # A flex request may be served, and billed, at the default tier.
        tier = request.body.get("service_tier", "default")
        worst = self.worst_case(request, body_bytes, "default" if tier == "flex" else tier)
        if not worst:
            return 0.0
        self.waiting += 1
        try:
            async with self._queue:
                while not self.fits(worst):
                    if not self._reservations:
                        raise self.exhausted(worst, request)
                    self._settled.clear()
                    await self._settled.wait()
        finally:
            self.waiting -= 1
        self._reservations += 1
        self._ledger.reserved += worst
        self._save()
        return worst

    def settle(self, reserved: float, cost: float | None) -> None:
        """With no known cost, the reservation counts against the ceiling for good."""
        if reserved:
            self._reservations -= 1
            self._ledger.reserved = self._ledger.reserved - reserved if self._reservations else 0.0
            self._settled.set()
        if cost is None:
            self._ledger.unconfirmed += reserved
        else:
            self._ledger.spent += cost
        if reserved:
            self._save()
        elif cost and not self._due_save:  # with no ceiling, once for all replies of this turn of the loop
            self._due_save = asyncio.get_running_loop().call_soon(self._save)

    def close(self) -> None:
        if self._due_save:
            self._due_save.cancel()
            self._save()
        os.close(self._file)

    def _save(self) -> None:
        self._due_save = None
        # In place and of one size: a single write that needs no new disk space.
        os.pwrite(self._file, msgspec.json.encode(self._ledger).ljust(_RECORD_BYTES), 0)


def no_price(model: str) -> UsageError:
    return UsageError(
        f"--budget needs a price, and none is known for {model!r}. "
        "Give one with --price INPUT,OUTPUT, in dollars a million tokens."
    )
