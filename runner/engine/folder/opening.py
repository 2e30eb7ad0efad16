"""Opening a run folder, for `run`, `resume`, `plan` and `join` alike. Only here is job.json written."""

import errno
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import msgspec

from ...errors import RunStopped, UsageError
from ...spec.code import same_code
from ...spec.job import Job
from ...spec.key_commands import with_commands_put_aside
from ...spec.spec import Spec
from ...spec.trust import approve
from ...store.location import folder_of, is_shared, local_folder
from ...tables.confinement import refuse_links
from ...tables.shapes import declared_shape
from ..results.earlier_table import set_aside
from .continuation import WAY_OUT
from .input_copy import remove_abandoned_copies
from .locations import StoreChoice, relocated, store_of
from .repair import repair
from .run_folder import RunFolder, write_json

_STORE_FILES = ("cache.db*", "claims", "locks", "inputs", "prices.json", "answers", "accounts", "marks")
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class OpenRun(msgspec.Struct, frozen=True):
    """`saved` is the job that the folder held when it was opened. `notices` are for the user."""

    folder: RunFolder
    saved: Spec | None
    overwrite: bool = False
    notices: list[str] = []

    def with_store(self, job: Job, choice: StoreChoice) -> Job:
        """The job, set to use the store that has this folder's answers."""
        store = store_of(job.spec, self.saved, self.folder, choice)
        if files := folder_of(store):
            refuse_links(files, _STORE_FILES)
            if (batches := files / "batches").is_symlink():
                raise UsageError(f"{batches} is a link. Remove it, or put a copy in its place.")
            refuse_links(batches, ["*.*"])  # the links that release 0.1 kept there have no suffix
        if store != job.spec.options.cache:
            self.notices.append(f"Using the store in {store}, as an earlier run did.")
        return job.with_options(cache=store)

    def clear(self) -> None:
        """Make room for another run. The earlier table is kept under a number."""
        folder = self.folder
        if folder.results.exists():
            self.notices.append(set_aside(folder))
        files = (folder.results, folder.metrics, folder.job, folder.ledger, folder.progress, folder.timeline)
        for file in (*files, folder.index, folder.bad_job_mark, folder.member):
            file.unlink(missing_ok=True)
        for tree in (folder.parts, folder.batches, folder.cascade):
            shutil.rmtree(tree, ignore_errors=True)

    def begin(self, job: Job) -> Job:
        """Make the folder ready for an attempt at this job. Returns the job to run."""
        folder = self.folder
        # A user who starts the same code again after it was stopped as a bad job wants it to go on.
        is_same_code = self.saved is not None and same_code(self.saved, job.spec)
        keeps_going = is_same_code and folder.bad_job_mark.exists()
        folder.bad_job_mark.unlink(missing_ok=True)
        folder.unfinished_mark.touch()
        self.notices.extend(repair(folder, local_folder(job.spec.options.cache)))
        if self.overwrite and (job.spec.options.shard or is_shared(job.spec.options.cache)):
            folder.afresh_mark.touch()
        job = job.with_spec(adds={name: declared_shape(kind) for name, kind in job.adds.items()})
        approve(job.spec, folder.stamp)
        job = self.save(job)
        return job.with_options(keep_going=True) if keeps_going else job

    def save(self, job: Job) -> Job:
        """Write job.json. Returns the job as it is saved, which says where its folder is."""
        job = job.with_spec(folder=str(self.folder.path.resolve()))
        write_json(self.folder.job, with_commands_put_aside(job.spec))
        return job


@contextmanager
def open_run(
    folder: RunFolder, *, read_only: bool = False, overwrite: bool = False, trust_moved_code: bool = True
) -> Iterator[OpenRun]:
    """Lock the folder, unless it is only read, and read its saved job: migrated, and with today's paths.

    A folder whose files belong to no readable run is refused without `overwrite`. A caller that will load the
    saved job's code, and not only compare it, says whether that code is trusted if it has moved.
    """
    with ExitStack() as stack:
        if not read_only:
            stack.enter_context(_removed_if_unused(folder))
            stack.enter_context(folder.locked())
            remove_abandoned_copies(folder)
        saved = _saved_spec(folder, overwrite=overwrite)
        yield OpenRun(folder, saved and relocated(saved, folder, trusted=trust_moved_code), overwrite)


@contextmanager
def explaining_write_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        kind = RunStopped if error.errno in _NO_ROOM else UsageError
        raise kind(f"Cannot write {error.filename or 'the run folder'}: {error.strerror}.") from None


@contextmanager
def _removed_if_unused(folder: RunFolder) -> Iterator[None]:
    """A command that is refused leaves no empty folder behind."""
    made = next((path for path in (folder.path, folder.work) if not path.exists()), None)
    try:
        yield
    finally:
        if made and not folder.is_run and not folder.is_locked():
            shutil.rmtree(folder.work, ignore_errors=True)
            with suppress(OSError):
                made.rmdir()


def _saved_spec(folder: RunFolder, *, overwrite: bool) -> Spec | None:
    if folder.is_run:
        try:
            return folder.read_spec()
        except UsageError:
            if not overwrite:
                raise
    found = [path for path in (folder.results, folder.metrics, folder.job) if path.exists()]
    if found and not overwrite:
        raise UsageError(f"{found[0]} exists, and belongs to no run that nightmill can go on with. {WAY_OUT}")
    return None
