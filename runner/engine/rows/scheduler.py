"""One pass over the rows, a bounded window of them at a time."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import islice, repeat
from types import FrameType
from typing import Any

from ... import clock
from ...backends.faults import BadPrompt
from ...calls.calls import Calls
from ...errors import RowError, RunStopped, UsageError
from ...spec.declaration import Row
from ...spec.job import Job
from ...store.row_index import RowIndex
from ...tables.parts import Outcome
from ...tables.staged import StagedInput
from ..collector import make_room_for
from ..context.branches import Branches, tracking_tasks
from ..context.context import Context
from ..context.links import Links
from ..context.row_calls import PassState, RowCalls
from ..context.tally import Tally
from ..progress.progress import Progress
from .bad_job import BadJobCheck
from .failures import RowCounter
from .outcomes import as_outputs, as_row_error, is_retryable, outcomes_of
from .selection import Item, picked
from .stored_rows import StoredRows
from .watchdog import Stuck, Watchdog

# Takes all the outcomes of one or more rows.
Recorder = Callable[..., None]

_SMALLEST_WINDOW = 1024  # calls; enough to keep a server busy before its own capacity is known
_WINDOW_BYTES = 24 * 2**20  # of input in the running rows, so that long documents leave memory flat
_ROWS_A_TICK = 256  # started in one turn of the loop; more would keep replies waiting to be read
_LOOK_SECONDS = 0.25  # between looks at the running rows: twice for each update of the display
_CANCEL_SECONDS = 1.0  # a job that takes longer to be cancelled is left behind
_QUIET_SECONDS = 10.0  # a run that stands still for longer says where
_SETTLE_SECONDS = 0.01  # for the rows that waited for a cancelled one to show that they can go on
_TRACEBACKS_A_CAUSE = 3
_ENGINE = __name__.removesuffix("rows.scheduler")  # how the names of this package's modules begin
_NIGHTMILL = _ENGINE.removesuffix("engine.")


class Scheduler:
    """Runs rows side by side. They leave the window in any order, so a slow one holds up nothing."""

    def __init__(
        self,
        job: Job,
        staged: StagedInput,
        row_index: RowIndex,
        rows: Sequence[int],
        calls: Calls,
        progress: Progress,
        record: Recorder,
        log: logging.Logger,
        wanted_calls: Callable[[], int],
        publish: Callable[[], None] = lambda: None,
        send_first: Callable[[Collection[int]], None] = lambda rows: None,
    ) -> None:
        self.deferred = 0
        self._job = job
        self._staged = staged
        self._row_index = row_index
        self._rows = rows
        self._publish = publish
        self._calls = calls
        self._progress = progress
        self._record = record
        self._log = log
        self._state = PassState(calls, job.spec, Links(job.spec, calls))
        self._wanted_calls = wanted_calls
        self._resize()
        # A user's job may keep things in its task or in context variables, so each of its rows gets a task.
        self._shares_tasks = str(getattr(job.function, "__module__", "")).startswith(_NIGHTMILL)
        self._stored_rows = StoredRows(job, calls, staged.faults)
        self._due: deque[Item] = deque()  # in the window, and not yet started
        self._running: dict[int, asyncio.Task[None]] = {}
        self._started: dict[int, tuple[int, int, Tally]] = {}  # of those, the row, variant and tally
        self._calls_of_ended_rows = 0
        self._row_ended = asyncio.Event()
        self._counter = RowCounter(progress)
        self._bad_job_checks = [
            BadJobCheck(job.spec.options, self._running_rows, send_first, labels)
            for labels in job.spec.labels
        ]
        self._ending = False

    async def run(self) -> None:
        """Returns when every row has ended or been deferred. Raises what stopped the run, if anything did."""
        limit = self._job.spec.options.row_timeout
        with tracking_tasks(), Watchdog(limit, self._row_in, self._show) as watchdog:
            own = [asyncio.create_task(self._feed()), asyncio.create_task(self._look_after_rows(watchdog))]
            try:
                waits: list[asyncio.Future[Any]] = [*own, self._calls.stopped]
                ended, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
                if self._calls.stopped.done():
                    raise self._calls.stopped.result()
                ended.pop().result()
            finally:
                self._ending, self._progress.partly_done = True, 0.0
                tasks = [*own, *self._running.values()]
                for task in tasks:
                    task.cancel()
                tasks += self._state.once.cancel()
                await asyncio.wait([asyncio.gather(*tasks, return_exceptions=True)], timeout=_CANCEL_SECONDS)

    def _running_rows(self) -> Iterator[int]:
        return (index for index, _, _ in self._started.values())

    def _resize(self) -> None:
        """The window follows what the servers and the pool can take, within what memory should hold."""
        self._most_calls = max(_SMALLEST_WINDOW, self._wanted_calls())
        make_room_for(self._most_calls)
        self._most_rows = min(self._most_calls, max(16, _WINDOW_BYTES // max(1, self._staged.row_size)))

    def _items(self) -> Iterator[Item]:
        ids, rows = picked(self._row_index.ids(), self._rows), picked(self._staged.rows(), self._rows)
        count, variants = len(self._rows), len(self._job.variants)
        if variants == 1:
            return zip(range(count), self._rows, ids, repeat(0, count), rows, strict=True)
        return (
            (position * variants + variant, index, row_id, variant, dict(row))
            for position, index, row_id, row in zip(range(count), self._rows, ids, rows, strict=True)
            for variant in range(variants)
        )

    async def _feed(self) -> None:
        running, calls, items = self._running, self._state, self._items()
        burst, calls_before = 1, calls.begun
        for first in items:
            while burst <= 0:
                full = running and (len(running) >= self._most_rows or calls.open >= self._most_calls)
                await (self._next_ending() if full else asyncio.sleep(0))
                while suspects := [check for check in self._bad_job_checks if check.is_suspect]:
                    if not running:
                        raise suspects[0].stop()
                    await self._next_ending()
                self._resize()
                burst = min(self._burst(first[0], calls.begun - calls_before), self._most_rows - len(running))
            await self._start_rows([first, *islice(items, burst - 1)])
            burst = 0
        await asyncio.sleep(0)  # for the last rows to start
        while running:
            await self._next_ending()
        for check in self._bad_job_checks:
            if self.deferred and check.forbids_next_round:
                raise check.stop()

    def _burst(self, rows: int, calls: int) -> int:
        """How many rows may start in one turn of the loop, after so many rows and calls.

        A row's calls only show some turns after its start, and it may make thousands. So begin with few rows,
        and expect as many calls of each as the earlier ones made.
        """
        room = self._most_calls - self._state.open
        if room <= 0 and self._running:
            return 0
        return max(1, min(_ROWS_A_TICK, rows // 2, room * rows // max(rows, calls)))

    async def _next_ending(self) -> None:
        self._row_ended.clear()
        await self._row_ended.wait()

    async def _start_rows(self, items: list[Item]) -> None:
        """One task gets through all rows whose answers are stored. If it has to wait, each other gets one."""
        stored = await self._stored_rows.outcomes(items)
        if stored:
            self._finish_stored(stored.values())
        self._due.extend(item for item in items if item[0] not in stored)
        if self._due and self._shares_tasks:
            asyncio.Task(self._run_due_rows())
            await asyncio.sleep(0)
        for _ in self._due:
            asyncio.Task(self._run_due_rows())

    async def _run_due_rows(self) -> None:
        task = asyncio.current_task()
        assert task
        while self._due and not (self._ending or task.cancelling()):
            self._running[self._due[0][0]] = task
            await self._run_row(*self._due.popleft())
            if not self._shares_tasks:
                return

    async def _run_row(self, number: int, index: int, row_id: str, variant: int, row: Row) -> None:
        tally, error = Tally(row_id, Branches(self._running[number]), index), None
        outputs: list[dict[str, Any]] = []
        self._started[number] = index, variant, tally
        try:
            try:
                if index in self._staged.faults:
                    raise BadPrompt(self._staged.faults[index])
                context: Context[Any] = Context(
                    RowCalls(self._state, index, tally), self._job.variants[variant]
                )
                outputs = as_outputs(await self._job.function(row, context))
            except (Exception, BaseExceptionGroup, SystemExit, asyncio.CancelledError, Stuck) as raised:
                error = _first_cause(raised)
            tally.branches.job_ended()
            if self._ending or number not in self._running:
                return None
            if isinstance(error, RunStopped | UsageError):
                raise error
            # `gather` raises one branch's error while the others go on.
            if error and not tally.branches.are_all_waiting():
                await tally.settle()
            elif tally.open or tally.deferred:
                await tally.drain()
            if tally.deferred:
                self.deferred += 1
                self._bad_job_checks[variant].row_deferred(index, tally)
                return None
            if not error:
                try:
                    return self._finish(outcomes_of(index, variant, outputs, tally), tally, None)
                except TypeError as unfit:  # a value that cannot be a cell
                    error = unfit
            failure = [{"error": as_row_error(error, row)}]
            self._finish(outcomes_of(index, variant, failure, tally), tally, error)
        except Exception as fatal:
            self._calls.stop(fatal)
        finally:
            tally.branches.close()
            if self._running.pop(number, None):  # unless it was given up
                del self._started[number]
                self._row_ended.set()

    def _finish(self, outcomes: list[Outcome], tally: Tally, error: BaseException | None) -> None:
        self._record(*outcomes)
        outcome = outcomes[0] if len(outcomes) == 1 else max(outcomes, key=lambda one: one.status != "ok")
        progress, bad_job = self._progress, self._bad_job_checks[outcome.variant]
        _, count = self._counter.add(outcome.status, outcome.error)
        self._calls_of_ended_rows += tally.calls
        bad_job.row_ended(outcomes, tally)
        if outcome.error is None:
            return
        progress.final_failures += outcome.status == "failed" and not any(map(is_retryable, tally.faults))
        explain = not isinstance(error, RowError) and count <= _TRACEBACKS_A_CAUSE
        self._log.debug("Row %d: %s", outcome.index + 1, outcome.error, exc_info=error if explain else None)
        if bad_job.is_certain and progress.done < progress.total:
            raise bad_job.stop()

    def _finish_stored(self, outcomes: Collection[Outcome]) -> None:
        self._record(*outcomes)
        self._counter.add_ok(len(outcomes))
        self._calls_of_ended_rows += len(outcomes)
        for outcome in outcomes:
            self._bad_job_checks[outcome.variant].row_succeeded(outcome.index, outcome)

    async def _look_after_rows(self, watchdog: Watchdog) -> None:
        """Give rows up when the whole run stands still. Until then, one may just be waiting for another."""
        state, progress, limit = self._state, self._progress, self._job.spec.options.row_timeout
        seen, since, shown = (0, 0), clock.now(), ""
        while True:
            await asyncio.sleep(min(_LOOK_SECONDS, limit / 4))
            watchdog.loop_turned()
            self._weigh_running_rows()
            if shown and progress.activity == shown:
                progress.activity = ""
            if state.open > state.waiting or seen != (state.begun, progress.done) or not self._started:
                seen, since = (state.begun, progress.done), clock.now()
            elif (seconds := clock.now() - since) >= limit:
                await self._give_up_stuck_rows(seconds)
            elif seconds > _QUIET_SECONDS:
                index = next(iter(self._started.values()))[0]
                shown = f"waiting for the job's own code, since {seconds:,.0f} s ago in row {index + 1:,}"
                progress.activity = shown

    async def _give_up_stuck_rows(self, seconds: float) -> None:
        """Fail stuck rows, oldest first, until something moves: one may hold what the others wait for."""
        state, progress = self._state, self._progress
        message = f"the job's own code stood still for {seconds:,.0f} s, with no call open (--row-timeout)"
        for number in list(self._started):
            if number not in self._started:  # it has been deferred meanwhile
                break
            index, variant, tally = self._started.pop(number)
            tally.abandoned = True
            self._running.pop(number).cancel()
            error = RowError(message)
            self._finish(outcomes_of(index, variant, [{"error": error}], tally), tally, error)
            seen = state.begun, progress.done
            await asyncio.sleep(_SETTLE_SECONDS)
            if seen != (state.begun, progress.done):
                break
        self._row_ended.set()  # only now, or a new row would pass for one of these that moves

    def _weigh_running_rows(self) -> None:
        """Count running rows as partly done, so that there is a rate before a long first row ends."""
        progress, tallies = self._progress, [tally for _, _, tally in self._started.values()]
        if progress.done:
            usual = self._calls_of_ended_rows / progress.done
        else:
            usual = max((tally.calls for tally in tallies), default=0)
        progress.partly_done = sum((one.calls - one.open) / max(usual, one.calls, 1) for one in tallies)

    def _row_in(self, frame: FrameType) -> int | None:
        """The row whose `ctx` the frame of a job's code has."""
        if not str(frame.f_globals.get("__name__")).startswith(_ENGINE):
            for value in list(frame.f_locals.values()):
                if issubclass(type(value), Context) and value._calls.state is self._state:
                    return int(value._calls.row)
        elif frame.f_code is Scheduler._run_row.__code__ and (local := frame.f_locals)["self"] is self:
            return local["index"] if "tally" in local and local["tally"].branches.job else None
        return None

    def _show(self, activity: str) -> None:
        self._progress.activity, self._progress.updated = activity, time.time()
        self._publish()


def _first_cause(error: BaseException) -> BaseException:
    """The error itself or, from a TaskGroup, the first one that its tasks raised."""
    return _first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
