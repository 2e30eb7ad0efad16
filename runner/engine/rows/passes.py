"""Running a job on some rows of the input until each of them has ended."""

import logging
from collections.abc import Callable, Sequence

import msgspec

from ...backends.request import Request
from ...calls.batches.rounds import LaterStep, PassFacts
from ...calls.calls import Calls
from ...calls.delivery import Delivery
from ...spec.checks import request_like
from ...spec.job import Job
from ...store.row_index import RowIndex
from ...tables.staged import StagedInput
from ..progress.progress import Progress
from .scheduler import Recorder, Scheduler
from .selection import selected_rows


class _Purchases(msgspec.Struct):
    """Answers that the run has bought, and their price."""

    answers: int = 0
    dollars: float = 0.0


async def facts_of_pass(job: Job, calls: Calls, share_of_rows: float = 1.0) -> PassFacts:
    later_steps = []
    for step in zip(*(job.calls(variant)[1:] for variant in job.variants), strict=False):
        requests = []
        for call, variant in zip(step, job.variants, strict=True):
            client = await calls.clients.open(call.backend or variant.backend)
            requests.append((client, request_like(call, variant, client.backend)))
        later_steps.append(LaterStep(step[0].step, step[0].is_conditional, requests))
    limits = {Request(variant.model, parameters=variant.parameters).output_cap for variant in job.variants}
    return PassFacts(later_steps, limits, calls.stored_replies, calls.stored_output_tokens, share_of_rows)


class Passes(msgspec.Struct):
    """Runs jobs on the rows of one input. A cascade uses it several times, one after another."""

    staged: StagedInput
    row_index: RowIndex
    calls: Calls
    delivery: Delivery
    progress: Progress
    log: logging.Logger
    wanted_calls: Callable[[], int]
    publish: Callable[[], None]  # shows the progress, also while a job blocks the event loop
    # Bought in this attempt, and not yet read from the store by a row.
    _unused: _Purchases = msgspec.field(default_factory=_Purchases)

    async def run(self, job: Job, rows: Sequence[int], new_recorder: Callable[[], Recorder]) -> None:
        """Run a job to its end. That is one pass or, with batches, one for each step and a last one.

        Each pass starts over with a new recorder, and the last one gets the outcomes of all the rows.
        """
        progress = self.progress
        progress.total = len(rows) * len(job.variants)
        hits, saved, models = progress.cache_hits, progress.saved, progress.models
        before = self._bought()
        while True:
            self.calls.unread = await self.delivery.batches.collect()
            progress.restart_rows()
            progress.cache_hits, progress.saved, progress.models = hits, saved, dict(models)
            scheduler = Scheduler(
                job, self.staged, self.row_index, rows, self.calls, progress,
                new_recorder(), self.log, self.wanted_calls, self.publish, self.delivery.send_first,
            )  # fmt: skip
            bought = self._bought()
            own = _Purchases(
                self._unused.answers + bought.answers - before.answers,
                self._unused.dollars + bought.dollars - before.dollars,
            )
            try:
                await scheduler.run()
            finally:
                unused = self._discount(own, hits, saved)
            if not scheduler.deferred:
                self._unused = unused
                return
            share = len(rows) / len(selected_rows(job.spec.options, self.staged.row_count))
            self.delivery.batches.seal(len(self.calls.unread), await facts_of_pass(job, self.calls, share))

    def _bought(self) -> _Purchases:
        return _Purchases(self.progress.requests + self.progress.computed, self.delivery.snapshot().spent)

    def _discount(self, own: _Purchases, hits: int, saved: float | None) -> _Purchases:
        """A replay reads from the store what this attempt has bought, which is no hit and saves nothing.

        `hits` and `saved` are the figures before the pass. Returns what is left of `own` after it.
        """
        progress = self.progress
        answers = min(own.answers, progress.cache_hits - hits)
        dollars = min(own.dollars, (progress.saved or 0.0) - (saved or 0.0))
        progress.cache_hits -= answers
        if progress.cache_hits == hits:
            progress.saved = saved
        elif progress.saved:
            progress.saved -= dollars
        return _Purchases(own.answers - answers, own.dollars - dollars)
