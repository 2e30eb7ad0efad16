"""Which backends get batches, and until when."""

import time

import msgspec

from ...errors import RunStopped
from ..clients import Client

NO_LIVE_ANSWERS = "This server's batches need a deployment of their own, which answers no live request."


class BatchPolicy(msgspec.Struct, frozen=True):
    live_at: float | None  # when batches give way to live requests
    patience: float

    def must_send_live(self, client: Client) -> bool:
        """Whether a client's requests must go live, even if that cancels the batches of other runs."""
        if client.options.batch is False:
            return True
        return self.live_at is not None and time.time() >= self.live_at and answers_live(client)

    def uses_batches(self, client: Client) -> bool:
        return bool(client.options.batch and client.backend.batches) and not self.must_send_live(client)

    def pause(self, seconds: float) -> float:
        """How long to wait: so many seconds, or less if batches give way to live requests sooner."""
        until_live = (self.live_at or 0.0) - time.time()
        return min(seconds, until_live) if until_live > 0 else seconds


def answers_live(client: Client) -> bool:
    """Whether a model that takes this backend's batches can also be asked directly."""
    return not getattr(client.backend.batches, "needs_own_deployment", False)


def batches_failed(client: Client, reason: str) -> RunStopped:
    if answers_live(client):
        return RunStopped(f"{reason}\nIt can be sent live instead.", "--no-batch")
    return RunStopped(f"{reason}\n{NO_LIVE_ANSWERS} Check that --model names such a deployment.")
