"""A provider's Batch API, as a backend offers it."""

from collections.abc import AsyncIterator, Iterator, Mapping
from pathlib import Path
from typing import Protocol

import msgspec

from .reply import Reply
from .request import Request

# A request's reply, its error, or None if it was never run.
BatchResult = Reply | Exception | None


class BatchDraft(msgspec.Struct, frozen=True):
    """A file of requests to one model. `token` names it, and `handle` is what `prepare` returned."""

    token: str
    path: Path
    lines: int
    embeds: bool
    handle: str = ""

    def custom_ids(self) -> Iterator[str]:
        with self.path.open("rb") as lines:
            for line in lines:
                yield msgspec.json.decode(line, type=_Line).custom_id


class _Line(msgspec.Struct):
    custom_id: str


class BatchStatus(msgspec.Struct, frozen=True):
    id: str
    state: str  # in the provider's words
    ended: bool = False
    cancelling: bool = False
    answered: int = 0
    # The account's queue had no room, so nothing ran. Smaller files may fit.
    queue_full: bool = False
    # Why the whole file was rejected, and the lines to blame, counted from 1, where the provider says.
    rejection: str = ""
    bad_lines: Mapping[int, str] = {}
    # Where the results are.
    outputs: tuple[str, ...] = ()
    expires: bool = True  # after a day, so a batch that is still running much later is stuck
    may_cancel: bool = True  # False where that might lose answers which are paid for


class QueueFull(Exception):
    """Raised by `create` when the account's queue has no room for this batch."""


class Undecided(Exception):
    """Raised by `find` while it cannot tell whether the batch was made. It is called again later."""


class BatchBackend(Protocol):
    """A provider's Batch API. A call that raises a Fault is made again, and the caller sets the time limits.

    For an HTTP provider, subclass `HttpBatches`. A class may also set `needs_own_deployment`, if a model that
    takes batches answers no live request.
    """

    max_lines: int
    max_bytes: int

    def line(self, custom_id: str, request: Request) -> bytes:
        """A request as one line of JSON with the field `custom_id`. `prepare` may upload another form."""

    async def prepare(self, draft: BatchDraft) -> str:
        """Do what costs nothing, such as an upload. The handle that it returns is saved before `create`."""

    async def create(self, draft: BatchDraft) -> str:
        """Make a paid batch, and return its id. A Fault of a throttled kind says that none was made."""

    async def find(self, draft: BatchDraft) -> str | None:
        """The id of the batch that an earlier `create` made, whose reply may have been lost."""

    async def poll(self, batch_id: str) -> BatchStatus: ...

    async def cancel(self, batch_id: str) -> None: ...

    def results(self, status: BatchStatus, draft: BatchDraft) -> AsyncIterator[tuple[str, BatchResult]]:
        """Each result of an ended batch, with its `custom_id`."""

    async def discard(self, draft: BatchDraft, status: BatchStatus | None) -> None:
        """Delete what the provider still holds for a batch that is collected, or was never made."""
