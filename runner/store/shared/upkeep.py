"""Looking after a shared store: each command works on a whole copy of it, and publishes what has changed."""

import io
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain, islice
from pathlib import Path

from diskcache.core import DBNAME
from msgspec.structs import replace

from ...errors import UsageError
from .. import upkeep
from ..database import FORMAT_KEY
from ..location import is_shared
from .bucket import ACCOUNTS, Bucket
from .frames import Damaged, chunks_of, read_frames
from .segments import FOLDER
from .working_copy import WorkingCopy, mark_file

_CHUNKS_A_FILE = 32


@contextmanager
def _whole_copy(location: str, *, may_be_new: bool = False) -> Iterator[WorkingCopy]:
    with closing(WorkingCopy(location, read_only=not may_be_new)) as copy:
        if not (copy.exists or may_be_new or copy.bucket.sizes(FOLDER)):
            raise UsageError(f"There is no store in {location}.")
        copy.importer.catch_up()
        yield copy


@contextmanager
def readable_folder(location: str) -> Iterator[Path]:
    """A local store with the answers of this one."""
    if is_shared(location):
        with _whole_copy(location) as copy:
            yield copy.folder
    else:
        yield Path(location)


def holds(location: str, mark: str) -> bool:
    """All answers are read only if the mark's own file is missing, as after a purge of old files."""
    bucket = Bucket(location)
    if bucket.read(mark_file(mark)) is not None:
        return True
    if not bucket.sizes(FOLDER):
        return False
    with _whole_copy(location) as copy:
        return upkeep.holds(copy.folder, mark)


def describe(location: str) -> upkeep.Contents:
    with _whole_copy(location) as copy:
        size = sum(copy.bucket.sizes(FOLDER).values())
        return replace(upkeep.describe(copy.folder), folder=location, size_on_disk=size)


def verify(location: str) -> upkeep.Verdict:
    with _whole_copy(location) as copy:
        torn = sorted(segment.path for segment in copy.importer.damaged)
        return replace(upkeep.verify(copy.folder), damaged_files=torn)


def count(location: str, selection: upkeep.Selection) -> int:
    with _whole_copy(location) as copy:
        return upkeep.count(copy.folder, selection)


def merge(source: str, location: str) -> upkeep.Merged:
    """Either store may be local or shared."""
    merged = _merge_answers(source, location)
    _copy_accounts(Bucket(source), Bucket(location))
    return merged


def _merge_answers(source: str, location: str) -> upkeep.Merged:
    with readable_folder(source) as theirs:
        if not is_shared(location):
            return upkeep.merge(theirs, Path(location))
        with _whole_copy(location, may_be_new=True) as copy:
            with closing(sqlite3.connect(copy.folder / DBNAME)) as database:
                (last_row,) = database.execute("SELECT max(rowid) FROM Cache").fetchone()
            merged = upkeep.merge(theirs, copy.folder)
            _publish_rows(copy, after=last_row)
            for file in copy.folder.glob("inputs/*.rows"):
                copy.publish_file(file)
            return merged


def _copy_accounts(source: Bucket, target: Bucket) -> None:
    """Take along what runs have spent. An account that has gone another way in the target stays as it is."""
    differing = set()
    for name in sorted(source.sizes(ACCOUNTS)):
        run, path = name.partition("/")[0], f"{ACCOUNTS}/{name}"
        if run not in differing:
            content = _if_whole(source.read(path) or b"")
            if not target.create(path, content) and _if_whole(target.read_taken(path)) != content:
                differing.add(run)


def _if_whole(content: bytes) -> bytes:
    """In a store from someone else, a link may lead to any file of the user's."""
    with suppress(Damaged):
        list(read_frames(io.BytesIO(content), dict))
        return content
    return b""


def prune(location: str, selection: upkeep.Selection) -> int:
    """Publish all that stays, and only then delete the files that were read."""
    with _whole_copy(location) as copy:
        deleted = upkeep.prune(copy.folder, selection)
        damaged = copy.importer.damaged if selection.damaged else {}
        if deleted or damaged:
            _publish_rows(copy, after=0)
            for segment in (*copy.importer.whole, *damaged):
                copy.bucket.delete(segment.path)
        return deleted


def _publish_rows(copy: WorkingCopy, *, after: int) -> None:
    with closing(sqlite3.connect(copy.folder / DBNAME)) as database:
        query = "SELECT key, store_time, value FROM Cache WHERE rowid > ? AND key != ?"
        chunks = chunks_of(database.execute(query, (after, FORMAT_KEY)))
        for first in chunks:
            copy.publisher.add(chain([first], islice(chunks, _CHUNKS_A_FILE - 1)))
            copy.publisher.publish()
        for (mark,) in database.execute(
            "SELECT key FROM Cache WHERE rowid > ? AND key GLOB 'run *'", (after,)
        ):
            copy.bucket.write(mark_file(mark), b"")
