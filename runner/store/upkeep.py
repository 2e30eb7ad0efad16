"""Looking after a store as a whole: what it holds, whether it is sound, merging and pruning."""

import shutil
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import msgspec
from diskcache.core import DBNAME, MODE_RAW

from ..errors import RunStopped, UsageError
from .database import FORMAT, FORMAT_KEY, MARKER, Database, check_folder

_GROUP = 2000  # answers a transaction, so that a run that shares the store never waits for long
_IS_MARKER = f"value IS x'{MARKER.hex()}'"
_IS_ANSWER = f"key IS NOT '{FORMAT_KEY}' AND NOT {_IS_MARKER}"
_TEXT = "CAST(value AS TEXT)"
_IS_SOUND = (
    f"CASE WHEN raw = 1 AND mode = {MODE_RAW} AND typeof(key) = 'text' AND typeof(value) = 'blob' "
    f"AND instr(value, x'0a') = 0 AND json_valid({_TEXT}) "
    f"THEN json_type({_TEXT}, '$.model') IS 'text' AND json_type({_TEXT}, '$.value') IS NOT NULL ELSE 0 END"
)
_MODEL = f"CASE WHEN {_IS_SOUND} THEN json_extract({_TEXT}, '$.model') END"
_INSERT = f"INSERT OR IGNORE INTO Cache (key, raw, store_time, mode, value) VALUES (?, 1, ?, {MODE_RAW}, ?)"


class ModelAnswers(msgspec.Struct, frozen=True):
    model: str | None
    answers: int
    size: int
    oldest: float
    newest: float


class Contents(msgspec.Struct, frozen=True):
    folder: str
    format: int
    answers: int
    size_on_disk: int
    models: list[ModelAnswers]


class Verdict(msgspec.Struct, frozen=True):
    answers: int
    damaged: int
    file_faults: list[str]
    damaged_files: Sequence[str] = ()  # of a shared store


class Merged(msgspec.Struct, frozen=True):
    added: int
    present: int
    damaged: int


class Selection(msgspec.Struct, frozen=True):
    """The answers that meet every condition given."""

    older_than_days: float | None = None
    model: str | None = None
    damaged: bool = False

    def condition(self) -> tuple[str, list[object]]:
        clauses: list[str] = [_IS_ANSWER]
        values: list[object] = []
        if self.older_than_days is not None:
            clauses.append("store_time < ?")
            values.append(time.time() - 86_400 * self.older_than_days)
        if self.model is not None:
            clauses.append(f"{_MODEL} = ?")
            values.append(self.model)
        if self.damaged:
            clauses.append(f"NOT {_IS_SOUND}")
        return " AND ".join(clauses), values


@contextmanager
def _opened(folder: Path, mode: str = "ro") -> Iterator[sqlite3.Connection]:
    """An existing store, by SQL alone: diskcache would create a missing one, and writes when it opens one."""
    path = folder.resolve() / DBNAME
    if not path.is_file():
        raise UsageError(f"There is no store in {folder}.")
    check_folder(folder)
    uri = f"{path.as_uri()}?mode={mode}"
    with closing(sqlite3.connect(uri, timeout=60, isolation_level=None, uri=True)) as connection:
        _check_format(connection, folder)
        try:
            yield connection
        except sqlite3.Error as error:
            raise RunStopped(f"The store failed: {error}. `nightmill store verify` checks a store.") from None


def _check_format(store: sqlite3.Connection, folder: Path) -> None:
    try:
        found = store.execute("SELECT value FROM Cache WHERE key = ?", (FORMAT_KEY,)).fetchone()
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_CORRUPT:
            return  # a damaged store must still open, to be verified and saved
        raise UsageError(f"Cannot open the store in {folder}: {error}") from None
    if found is None:
        raise UsageError(f"{folder} holds another program's cache, not a nightmill store.")
    if found[0] != FORMAT:
        raise UsageError(f"The store in {folder} has format {found[0]}; this nightmill reads {FORMAT}.")


def _size_on_disk(folder: Path) -> int:
    return sum(path.stat().st_size for path in (*folder.glob(f"{DBNAME}*"), *_input_records(folder)))


def _input_records(folder: Path) -> list[Path]:
    """Release 0.2.0 kept a record of each input: a line with its columns, and a hash of every cell."""
    records = folder.glob("inputs/*.rows")
    return [path for path in records if not (path.is_symlink() or path.parent.is_symlink())]


def _write_columns(record: Path, target: Path) -> None:
    """Copy a record's first line, which is all that is still read."""
    with record.open("rb") as file, NamedTemporaryFile(dir=target.parent, delete=False) as draft:
        draft.write(file.readline())
    shutil.copymode(record, draft.name)
    Path(draft.name).replace(target)


def holds(folder: Path, key: str) -> bool:
    return _has_entry(folder, "key = ?", key)


def holds_answer_from(folder: Path, start: float, end: float) -> bool:
    return _has_entry(folder, f"{_IS_ANSWER} AND store_time BETWEEN ? AND ?", start, end)


def _has_entry(folder: Path, condition: str, *values: object) -> bool:
    """False where there is no store. One that cannot be read may hold anything."""
    if not (folder / DBNAME).is_file():
        return False
    with suppress(UsageError, RunStopped), _opened(folder) as store:
        return bool(store.execute(f"SELECT 1 FROM Cache WHERE {condition} LIMIT 1", values).fetchone())
    return True


def describe(folder: Path) -> Contents:
    size = _size_on_disk(folder)
    with _opened(folder) as store:
        rows = store.execute(
            f"SELECT {_MODEL}, count(*), coalesce(sum(length(value)), 0), min(store_time), max(store_time) "
            f"FROM Cache WHERE {_IS_ANSWER} GROUP BY 1 ORDER BY 2 DESC"
        )
        models = [ModelAnswers(*row) for row in rows]
    return Contents(str(folder), FORMAT, sum(model.answers for model in models), size, models)


def verify(folder: Path) -> Verdict:
    """Check the database's own structure, and then that each answer is JSON that nightmill can read."""
    with _opened(folder) as store:
        try:
            faults = [fault for (fault,) in store.execute("PRAGMA integrity_check(10)") if fault != "ok"]
        except sqlite3.DatabaseError as error:
            faults = [str(error)]
        if faults:
            return Verdict(0, 0, faults)
        answers, sound = store.execute(
            f"SELECT count(*), total({_IS_SOUND}) FROM Cache WHERE {_IS_ANSWER}"
        ).fetchone()
    return Verdict(answers, answers - int(sound), [])


def merge(source: Path, folder: Path) -> Merged:
    """Add the sound answers of `source` that `folder` lacks, with their dates. `source` is only read."""
    if source.resolve() == folder.resolve():
        raise UsageError(f"{source} is the store that you are merging into.")
    added = seen = damaged = 0
    with _opened(source) as theirs:
        Database(folder).close()
        with _opened(folder, "rw") as ours:
            for group in _readable_groups(theirs):
                sound = [entry for is_sound, *entry in group if is_sound]
                answers = [entry for entry in sound if entry[-1] != MARKER]
                with ours:
                    ours.execute("BEGIN IMMEDIATE")
                    added += ours.executemany(_INSERT, answers).rowcount
                    ours.executemany(_INSERT, (entry for entry in sound if entry[-1] == MARKER))
                seen += len(answers)
                damaged += len(group) - len(sound)
    for record in _input_records(source):
        copy = folder / record.relative_to(source)
        if not copy.exists():
            copy.parent.mkdir(exist_ok=True)
            _write_columns(record, copy)
    return Merged(added, seen - added, damaged)


def _readable_groups(store: sqlite3.Connection) -> Iterator[list[tuple[object, ...]]]:
    """Every answer and marker, with whether it is sound. One on a damaged page counts as not sound."""
    query = (
        f"SELECT {_IS_SOUND}, key, store_time, value FROM Cache "
        f"WHERE key IS NOT '{FORMAT_KEY}' AND rowid BETWEEN ? AND ?"
    )

    def read(first: int, last: int) -> list[tuple[object, ...]]:
        try:
            return store.execute(query, (first, last)).fetchall()
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_CORRUPT:
                raise
            middle = (first + last) // 2
            return [(False,)] if first == last else read(first, middle) + read(middle + 1, last)

    # From an index, which is whole even where the table's last page is not.
    (end,) = store.execute("SELECT max(+rowid) FROM Cache INDEXED BY Cache_key_raw").fetchone()
    return (read(first, first + _GROUP - 1) for first in range(1, end + 1, _GROUP))


def count(folder: Path, selection: Selection) -> int:
    condition, values = selection.condition()
    with _opened(folder) as store:
        return int(store.execute(f"SELECT count(*) FROM Cache WHERE {condition}", values).fetchone()[0])


def prune(folder: Path, selection: Selection) -> int:
    """Delete the selected answers and give their space back. Returns how many there were."""
    condition, values = selection.condition()
    with _opened(folder, "rw") as store:
        deleted = store.execute(f"DELETE FROM Cache WHERE {condition}", values).rowcount
        store.execute("VACUUM")
        store.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    for record in _input_records(folder):
        _write_columns(record, record)
    return deleted
