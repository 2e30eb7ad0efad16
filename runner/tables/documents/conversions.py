"""The texts that a run's documents were converted to, which its copy of the input keeps.

Another version of a library may give a slightly different text, and so a new request. A run that has begun
therefore goes on with the text that it has, for each file whose content is the same.
"""

import hashlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import msgspec

from .formats import needs_converting
from .worker import Reading, Worker, read

FOLDER = "converted"
_MOST_WORKERS = 4  # each may take 1 GiB of memory
_FILES_A_WORKER = 20  # to start one takes about as long as to convert so many


class Conversions:
    def __init__(self, copy: Path, begun_copy: Path | None, encoding: str | None) -> None:
        self._folder, self._encoding = copy / FOLDER, encoding
        self._earlier = begun_copy / FOLDER if begun_copy else None
        self._workers: list[Worker] = []

    def readings(self, files: Sequence[tuple[Path, bool]]) -> Iterator[Reading]:
        """Each file's text, in order. A file comes with whether to read it verbatim."""
        from ...models.hardware import usable_cores

        count = min(usable_cores(), _MOST_WORKERS, 1 + len(files) // _FILES_A_WORKER)
        self._workers = [Worker() for _ in range(count)]
        begun: deque[Callable[[], Reading]] = deque()
        for (path, verbatim), worker in zip(files, cycle(self._workers)):
            if len(begun) == count:
                yield begun.popleft()()  # which frees this worker
            begun.append(self._begin(path, worker, verbatim=verbatim))
        for finish in begun:
            yield finish()

    def _begin(self, path: Path, worker: Worker, *, verbatim: bool) -> Callable[[], Reading]:
        """Start on a file. The function that is returned waits for its text."""
        try:
            if not needs_converting(path):
                text = read(path, self._encoding)
                return lambda: text
            with path.open("rb") as file:
                digest = hashlib.file_digest(file, "sha256")
        except OSError as error:
            fault = f"The file cannot be read: {error.strerror}."
            return lambda: Reading(None, fault, is_sound=False)
        digest.update(repr((path.suffix.lower(), self._encoding, verbatim)).encode())
        name = f"{digest.hexdigest()}.json"
        if kept := self._kept(name):
            return lambda: self._keep(name, kept)
        worker.begin(path, self._encoding, verbatim=verbatim)
        return lambda: self._keep(name, worker.finish())

    def _keep(self, name: str, reading: Reading) -> Reading:
        self._folder.mkdir(exist_ok=True)
        (self._folder / name).write_bytes(msgspec.json.encode(reading))
        return reading

    def _kept(self, name: str) -> Reading | None:
        if self._earlier:
            with suppress(OSError, msgspec.DecodeError):
                return msgspec.json.decode((self._earlier / name).read_bytes(), type=Reading)
        return None

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
