"""Reading the input and claiming a run folder for it, without harming what the folder holds."""

import itertools
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from ..errors import UsageError
from ..store.keys import digest
from ..tables.columns import Columns
from ..tables.sources import Source
from ..tables.staging import StagedInput, stage_input
from .folder import RunFolder, write_json
from .job import Row
from .resolve import Job, carried_over
from .spec import Spec

_DEFAULT_PARENT = Path("runs")
_STAGING_PREFIX = ".staging-"


def stage(job: Job, source: Source, folder: Path, sheet: str | None) -> StagedInput:
    """Copy and check the whole input, and note it in the job's spec."""
    check = job.declaration.check_row

    def check_row(row: Row) -> None:
        assert check
        for variant in job.variants:
            check(row, variant.settings)

    columns = Columns(job.needs, job.declaration.optional, job.spec.columns)
    staged = stage_input(source, folder, columns, check_row=check_row if check else None, sheet=sheet)
    job.spec.input = source.name if isinstance(source, Path) else "rows"
    job.spec.input_digest = staged.digest
    return staged


@contextmanager
def claim(
    job: Job, source: Source, out: Path | None, sheet: str | None, *, overwrite: bool
) -> Iterator[RunFolder]:
    """The locked folder, with the input and the job saved in it."""
    with ExitStack() as stack:
        # The default name depends on the input, so that folder can only be locked once the input is read.
        if out:
            stack.enter_context(_removed_if_unused(RunFolder(out)))
            stack.enter_context(RunFolder(out).locked())
            for leftover in RunFolder(out).work.glob(f"{_STAGING_PREFIX}*"):
                shutil.rmtree(leftover)
        parent = RunFolder(out).work if out else _DEFAULT_PARENT
        parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=parent) as scratch:
            stage(job, source, Path(scratch, "input"), sheet)
            folder = RunFolder(out or _default_path(job.spec))
            if not out:
                stack.enter_context(folder.locked())
            if not _continues(job.spec, folder, overwrite=overwrite):
                _clear(folder)
                Path(scratch, "input").rename(folder.input)
        save(job, folder)
        yield folder


@contextmanager
def _removed_if_unused(folder: RunFolder) -> Iterator[None]:
    made = next((path for path in (folder.path, folder.work) if not path.exists()), None)
    try:
        yield
    finally:
        if made and not folder.is_run and not folder.is_alive():
            shutil.rmtree(folder.work, ignore_errors=True)
            with suppress(OSError):
                made.rmdir()


def save(job: Job, folder: RunFolder) -> None:
    """Write job.json. Results that other code made are kept under a number."""
    if folder.results.exists() and folder.read_spec().code_digest != job.spec.code_digest:
        numbered = (folder.results.with_suffix(f".{number}.parquet") for number in itertools.count(1))
        folder.metrics.unlink(missing_ok=True)
        folder.results.rename(next(path for path in numbered if not path.exists()))
    for draft in folder.path.glob(f".{folder.results.name}.*.tmp"):  # of a merge that was killed
        draft.unlink()
    write_json(folder.job, job.spec)


def _default_path(spec: Spec) -> Path:
    name = re.sub(r"[^\w-]+", "_", f"{spec.name}-{spec.input.partition('.')[0]}")[:80]
    trial = f"-first{spec.options.limit}" if spec.options.limit else ""
    return _DEFAULT_PARENT / f"{name}-{digest(spec.identity)[:8]}{trial}"


def _continues(spec: Spec, folder: RunFolder, *, overwrite: bool) -> bool:
    """Whether the folder holds this same run. If it holds anything else of value, that is an error."""
    way_out = "Choose another --out, or pass --overwrite. Stored answers are reused either way."
    if not folder.is_run:
        for path in (folder.results, folder.metrics, folder.job):
            if path.exists() and not overwrite:
                raise UsageError(f"{path} exists, and nightmill did not write it. {way_out}")
        return False
    old, progress = folder.read_spec(), folder.read_progress()
    differing = [name for name, value in spec.identity.items() if digest(value) != digest(old.identity[name])]
    if differing == ["server"] and spec.options.base_url and not overwrite:
        moved_before = spec.options.base_url == old.options.base_url
        if moved_before or (old.options.base_url and not progress.all_ok):
            spec.server, differing = old.server, []
    if differing:
        if not overwrite:
            raise UsageError(f"{folder.path} holds a run with another {' and '.join(differing)}. {way_out}")
        if any(folder.batches.glob("*.jsonl")):
            raise UsageError(f"{folder.path} has paid batches still out. Resume it, or choose another --out.")
        return False
    limit, old_limit = spec.options.limit, old.options.limit
    if (
        limit
        and limit < (old_limit or StagedInput(folder.input).row_count)
        and folder.results.exists()
        and not overwrite
    ):
        raise UsageError(f"{folder.path} holds results for more rows than --limit {limit}. {way_out}")
    spec.options = carried_over(spec.options, old.options)
    return True


def _clear(folder: RunFolder) -> None:
    files = (folder.results, folder.metrics, folder.job, folder.ledger, folder.progress, folder.timeline)
    for file in files:
        file.unlink(missing_ok=True)
    for tree in (folder.input, folder.parts, folder.batches):
        shutil.rmtree(tree, ignore_errors=True)
