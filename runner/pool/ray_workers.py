"""Pool workers as actors on an existing Ray cluster."""

import logging
from typing import Any

from ..errors import RunStopped, UsageError
from .host import Host, Result, Task

_CORES_A_WORKER = 4


class RayWorker:
    def __init__(self, threads: int, gpus: int) -> None:
        self._threads = threads
        self.gpus = gpus
        self._actor: Any = None

    async def call(self, task: Task) -> Result:
        import ray

        if self._actor is None:
            # It stays pending, holding no calls, for as long as the cluster has no room for it.
            remote: Any = ray.remote(Host)
            placed = remote.options(num_cpus=self._threads, num_gpus=self.gpus, scheduling_strategy="SPREAD")
            self._actor = placed.remote(self._threads)
        try:
            result: Result = await self._actor.handle.remote(task)
        except ray.exceptions.RayError as error:
            await self.close()
            return Result(
                failure="died", message=f"the Ray actor died ({type(error).__name__})", details=str(error)
            )
        return result

    async def close(self) -> None:
        import ray

        if self._actor is not None:
            ray.kill(self._actor)
            self._actor = None


def ray_workers(address: str, count: int | None) -> list[RayWorker]:
    """One worker a GPU of the cluster or, with no GPUs, one for every four cores of each node."""
    try:
        import ray
    except ImportError:
        raise UsageError('--ray needs Ray. In the nightmill checkout, run: pip install ".[ray]"') from None
    try:
        ray.init(address, ignore_reinit_error=True, log_to_driver=False, logging_level=logging.ERROR)
    except ConnectionError as error:
        raise RunStopped(f"Cannot reach the Ray cluster at {address}: {error}") from error
    workers: list[RayWorker] = []
    for node in ray.nodes():  # type: ignore[no-untyped-call]
        cores, cards = (int(node["Resources"].get(kind, 0)) for kind in ("CPU", "GPU"))
        if node["Alive"] and cores:
            share = cards or max(1, cores // _CORES_A_WORKER)
            workers += [RayWorker(max(1, cores // share), min(cards, 1)) for _ in range(share)]
    if not workers:
        raise RunStopped(f"The Ray cluster at {address} has no node with a CPU to offer.")
    return ([worker for worker in workers if worker.gpus] or workers)[:count]
