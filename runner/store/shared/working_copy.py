"""A process's own copy of a shared store, under TMPDIR. Its database is like a local store's."""

import fcntl
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from diskcache.core import DBNAME

from ...errors import UsageError
from ..database import FORMAT, FORMAT_KEY, Database
from ..keys import digest
from ..location import FORMAT_FILE, folder_of, local_folder
from .bucket import Bucket
from .frames import Entry, chunks_of
from .importer import Importer
from .publisher import OUTBOX, Publisher, new_writer

_FORMAT = msgspec.json.encode({"nightmill": FORMAT})
_LATEST_SECONDS = 10  # an outbox is filled every two seconds, and publishing an answer twice does no harm
_LATEST = (
    "SELECT key, store_time, CAST(value AS BLOB) FROM Cache "
    "WHERE key != ?1 AND store_time > (SELECT max(store_time) FROM Cache) - ?2"
)


def mark_file(key: str) -> str:
    """The file that shows that a store has a run's mark, so that nobody needs to read all answers to know."""
    return FORMAT_FILE if key == FORMAT_KEY else f"marks/{digest(key)}"


class WorkingCopy:
    def __init__(self, location: str, *, read_only: bool = False) -> None:
        self.bucket = Bucket(location)
        self.writer = new_writer()
        self.rescuer = new_writer()  # of abandoned answers, which must be imported as its own are not
        self.exists = self._check_format(location)
        if not (self.exists or read_only):
            self.bucket.write(FORMAT_FILE, _FORMAT)
        copies = local_folder(location)
        copies.mkdir(exist_ok=True)
        self.folder = Path(tempfile.mkdtemp(dir=copies, prefix="copy-"))
        self._lock = _locked(self.folder, fcntl.LOCK_EX)
        self.importer = Importer(self.bucket, self.folder, self.writer)
        self.publisher = Publisher(self.bucket, self.folder, self.writer)
        try:
            Database(self.folder).close()
            for name in self.bucket.sizes("inputs"):  # only where an old store has been merged in
                self.fetch_file(self.folder / "inputs" / Path(name).name)
            if not read_only:
                self._publish_abandoned(copies)
        except BaseException:
            self.close()
            raise

    def publish_file(self, file: Path) -> None:
        """Put a file of this copy on shared storage, under the same name."""
        self.bucket.write(str(file.relative_to(self.folder)), file)

    def fetch_file(self, file: Path) -> bool:
        """False if shared storage has no such file."""
        file.parent.mkdir(exist_ok=True)
        with file.open("wb") as target:
            is_there = self.bucket.download(str(file.relative_to(self.folder)), target)
        if not is_there:
            file.unlink()
        return is_there

    def close(self) -> None:
        """A copy with answers that are not published is left for the next process on this machine."""
        if not any(self.folder.glob(f"{OUTBOX}/*")):
            shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._lock)

    def _check_format(self, location: str) -> bool:
        """Whether there is a store yet."""
        if (folder := folder_of(location)) and (folder / DBNAME).exists():
            raise UsageError(
                f"{folder} holds a local store, which cannot be shared as it is. Move it to a local disk, "
                f"and run `nightmill store merge THAT_FOLDER --cache {location}`."
            )
        found = self.bucket.read(FORMAT_FILE)
        if found and not _FORMAT.startswith(found):  # a torn one is written again
            raise UsageError(f"{location} has a {FORMAT_FILE} that this nightmill does not know.")
        return found == _FORMAT

    def _publish_abandoned(self, copies: Path) -> None:
        """Publish what ended processes have left unpublished, and delete their copies."""
        rescued = self.folder / "rescued"
        rescued.mkdir()
        publisher = Publisher(self.bucket, rescued, self.rescuer)
        for outbox in copies.glob(f"copy-*/{OUTBOX}"):
            with suppress(BlockingIOError, FileNotFoundError):
                lock = _locked(outbox.parent, fcntl.LOCK_EX | fcntl.LOCK_NB)
                try:
                    for file in outbox.iterdir():
                        publisher.adopt(file)
                    if latest := _latest_entries(outbox.parent):
                        publisher.add(chunks_of(latest))
                    publisher.publish()
                    shutil.rmtree(outbox.parent, ignore_errors=True)
                finally:
                    os.close(lock)
        publisher.merge()


def _latest_entries(copy: Path) -> list[Entry]:
    """Those that a killed process may have committed, and not yet put in its outbox."""
    with suppress(sqlite3.Error), closing(sqlite3.connect(copy / DBNAME)) as database:  # it may be half made
        return database.execute(_LATEST, (FORMAT_KEY, _LATEST_SECONDS)).fetchall()
    return []


def _locked(folder: Path, mode: int) -> int:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
