"""The store as the event loop sees it: awaitable reads and writes, done in groups by one thread."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ..errors import RunStopped
from .database import Database


@dataclass
class _Group:
    writes: list[tuple[str, bytes]] = field(default_factory=list)
    reads: list[str] = field(default_factory=list)
    draws: list[str] = field(default_factory=list)
    waiting: list[tuple[asyncio.Future[Any], str]] = field(default_factory=list)


class Store:
    """Groups run one at a time, writes first, so a read sees every write that was asked for before it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "nightmill-store")
        self._next = _Group()
        self._serving: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        self._database = await self._loop.run_in_executor(self._thread, Database, self.folder)
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._serving:
            await self._serving
        await self._loop.run_in_executor(self._thread, self._database.close)
        self._thread.shutdown()

    def get(self, key: str) -> asyncio.Future[bytes | None]:
        self._next.reads.append(key)
        return self._wait(key)

    def draws_of(self, request: str) -> asyncio.Future[list[str] | None]:
        self._next.draws.append(request)
        return self._wait(request + ".")

    def put(self, key: str, value: bytes) -> asyncio.Future[None]:
        """Done once the answer is committed, and would survive a kill."""
        self._next.writes.append((key, value))
        return self._wait("")

    def _wait(self, name: str) -> asyncio.Future[Any]:
        future = self._loop.create_future()
        self._next.waiting.append((future, name))
        if self._serving is None:
            self._serving = self._loop.create_task(self._serve())
        return future

    async def _serve(self) -> None:
        while self._next.waiting:
            group, self._next = self._next, _Group()
            try:
                found = await self._loop.run_in_executor(self._thread, self._apply, group)
            except Exception as error:
                # diskcache's own rollback fails after a full disk, and hides the cause.
                stop = RunStopped(f"The store in {self.folder} failed: {error.__context__ or error}.")
                for future, _ in group.waiting:
                    if not future.done():
                        future.set_exception(stop)
                continue
            for future, name in group.waiting:
                if not future.done():
                    future.set_result(found.get(name))
        self._serving = None

    def _apply(self, group: _Group) -> dict[str, Any]:
        found: dict[str, Any] = {}
        if group.writes:
            self._database.write_many(group.writes)
        if group.reads:
            found = self._database.read_many(list(set(group.reads)))
        if group.draws:
            for request, keys in self._database.draws_of(list(set(group.draws))).items():
                found[request + "."] = keys
        return found
