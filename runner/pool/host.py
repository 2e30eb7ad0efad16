"""The inside of a worker: it holds the loaded models and runs batches, in a process or a Ray actor."""

import pickle
import traceback
from collections.abc import Callable
from typing import Any, Literal

import msgspec

from ..errors import RowError, UsageError
from ..references import load_reference


class Task(msgspec.Struct):
    """Load a model, if `recipe` is given; else run a batch, both parts of which are JSON."""

    model: str
    recipe: bytes = b""
    batch: list[bytes] = []
    settings: bytes = b"{}"


class Result(msgspec.Struct):
    values: list[bytes] = []
    failure: Literal["usage", "memory", "error", "died"] | None = None
    message: str = ""
    details: str = ""


class Host:
    def __init__(self, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)
        self._device = "cuda:0" if torch.cuda.is_available() else "cpu"
        self._models: dict[str, Callable[..., Any]] = {}
        self._encode = msgspec.json.Encoder(enc_hook=lambda array: array.tolist()).encode

    def handle(self, task: Task) -> Result:
        import torch

        try:
            if task.recipe:
                return self._load(task)
            with torch.inference_mode():
                return self._predict(task)
        except UsageError as error:
            return Result(failure="usage", message=str(error))
        except RowError as error:
            return Result(failure="error", message=str(error))
        except Exception as error:
            no_memory = isinstance(error, MemoryError | torch.OutOfMemoryError) or "allocate memory" in str(
                error
            )
            message = f"{type(error).__name__}: {error}"
            return Result([], "memory" if no_memory else "error", message, traceback.format_exc())

    def _load(self, task: Task) -> Result:
        loader, options = pickle.loads(task.recipe)  # from our own driver, never from disk
        load = load_reference(loader) if isinstance(loader, str) else loader
        self._models[task.model] = load(device=self._device, **options)
        return Result()

    def _predict(self, task: Task) -> Result:
        batch = [msgspec.json.decode(arguments) for arguments in task.batch]
        values = list(self._models[task.model](batch, **msgspec.json.decode(task.settings)))
        if len(values) != len(batch):
            raise UsageError(f"A pool model returned {len(values)} results for a batch of {len(batch)}.")
        return Result([self._encode(value) for value in values])
