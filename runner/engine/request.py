"""A chat request on its way from the store's miss to whoever fills it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Protocol

from ..backends.reply import Reply

_BYTES_A_TOKEN = 4


@dataclass(slots=True)
class Request:
    key: str
    body: dict[str, Any]
    row: int

    @property
    def output_cap(self) -> int | None:
        cap: int | None = self.body.get("max_completion_tokens") or self.body.get("max_tokens")
        return cap

    @property
    def prompt_tokens(self) -> float:
        """A guess from the length, as providers make it on arrival."""
        return sum(len(str(message.get("content"))) for message in self.body["messages"]) / _BYTES_A_TOKEN + 1


class Deferred(BaseException):
    """Ends a row for now, as its answer will come later. A job's `except Exception` lets it pass."""


Keep = Callable[[str, str, Reply], Awaitable[None]]


class Sender(Protocol):
    async def send(self, request: Request, keep: Keep) -> Reply:
        """Get the reply. The request counts as in flight until `keep(key, model, reply)` has stored it."""
