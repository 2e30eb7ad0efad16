"""A cascade's passes: a cheap answer to every row, then the expensive model on two samples and the rest."""

import math
from array import array
from collections.abc import Sequence
from contextlib import closing
from itertools import compress, groupby
from operator import attrgetter

import numpy as np

from ...metrics.same_answer import bare_answer, plain_answer
from ...spec.cheap import backend_names, is_learned
from ...spec.job import Job
from ...tables.parts import Outcome
from ..folder.run_folder import RunFolder
from ..progress.progress import Progress
from ..rows.failures import RowCounter
from ..rows.passes import Passes
from ..rows.scheduler import Recorder
from ..rows.selection import picked
from .answer_names import MOST_SPELLINGS
from .cheap_answers import CheapAnswers
from .figures import CascadeFigures
from .paid_rows import read_paid_rows, write_paid_rows
from .recall import Checks, Goal
from .sampling import CONFIDENCE, Mask


class _Spellings:
    """How the expensive model writes each answer, so that "yes" and "Yes." do not become two groups."""

    def __init__(self) -> None:
        # The earliest row's position and text: by column and answer, and then by the answer's letter case.
        self._first: dict[tuple[str, str], dict[str, tuple[int, str]]] = {}

    def add(self, column: str, text: str, position: int) -> None:
        key, answer = (column, plain_answer(text)), bare_answer(text)
        if key in self._first or len(self._first) < MOST_SPELLINGS:
            by_case = self._first.setdefault(key, {})
            by_case[answer] = min((position, text), by_case.get(answer, (position, text)))

    def respell(self, column: str, text: str) -> str:
        by_case = self._first.get((column, plain_answer(text)), {})
        _, spelling = by_case.get(bare_answer(text)) or min(by_case.values(), default=(0, text))
        return spelling


class Cascade:
    """Runs the job on `rows` as a cascade, and gives each row's outcomes to `record` once."""

    def __init__(
        self, job: Job, rows: Sequence[int], passes: Passes, record: Recorder, folder: RunFolder
    ) -> None:
        self._job = job
        self._rows = rows
        self._passes = passes
        self._record = record
        self._folder = folder
        self._cheap = _kind_of_cheap_model(job)(job, rows, passes, folder)
        self._cheap_name, self._expensive_name = backend_names(job.spec)
        self._asked, self._differs = np.zeros((2, len(rows)), bool)
        self._expensive_cost = 0.0
        self._expensive_costs = np.zeros(len(rows), np.float32)  # NaN where unknown
        self._paid = read_paid_rows([folder], job.spec, passes.staged.row_count)
        self._spellings = _Spellings()
        self._totals = Progress()  # of the table, where the run's own are of the pass at hand
        self._counter = RowCounter(self._totals)

    async def run(self) -> None:
        progress, totals = self._passes.progress, self._totals
        try:
            checks = await self._answer_all()
        finally:  # a run that stops early also tells how far its table is, and not how far its last pass
            progress.total, progress.done, progress.statuses = len(self._rows), totals.done, totals.statuses
        progress.errors, progress.final_failures = totals.errors, totals.final_failures
        progress.cascade = self._figures(checks)

    async def _answer_all(self) -> Checks:
        with closing(self._cheap) as cheap:
            selection = await cheap.answer_all(self._ask_expensive, self._paid_rows())
            goals = cheap.names.goals(self._job.spec)
            self._warn_of_unseen(goals or ())
            checks = Checks(
                selection,
                cheap.agreement,
                cheap.cheap,
                cheap.expensive,
                self._differs,
                goals,
                cheap.names.name_of,
            )
            for wanted in checks.rounds():
                await self._ask_expensive(wanted | self._paid_rows())
                self._differs[:] = cheap.differences()
            self._keep_cheap_answers()
        return checks

    def _warn_of_unseen(self, goals: Sequence[Goal]) -> None:
        for goal in goals:
            if not (goal.covers(self._cheap.cheap) | goal.covers(self._cheap.expensive)).any():
                self._passes.log.warning(
                    "--recall names %r, which no row has been given so far. Unless one is, nearly all rows "
                    "go to %s.", goal.name, self._expensive_name
                )  # fmt: skip

    def _paid_rows(self) -> Mask:
        return np.fromiter(picked(iter(self._paid), self._rows), bool, len(self._rows))

    async def _ask_expensive(self, wanted: Mask) -> None:
        if rows := array("q", compress(self._rows, wanted & ~self._asked)):
            self._passes.log.info("Asking %s about more rows (%s).", self._expensive_name, f"{len(rows):,}")
            try:
                await self._passes.run(self._job, rows, lambda: self._record_expensive)
            finally:
                write_paid_rows(self._folder, self._job.spec, self._paid)
            self._totals.final_failures += self._passes.progress.final_failures

    def _keep_cheap_answers(self) -> None:
        for outcome in self._cheap.outcomes():
            if not self._asked[self._cheap.position_of(outcome.index)]:
                for name, text in self._cheap.texts(outcome).items():
                    outcome.outputs[0][name] = self._spellings.respell(name, text)
                self._finish([outcome], self._cheap_name)

    def _record_expensive(self, *outcomes: Outcome) -> None:
        for _, of_row in groupby(outcomes, attrgetter("index")):
            self._record_expensive_row(list(of_row))

    def _record_expensive_row(self, outcomes: Sequence[Outcome]) -> None:
        first, position = outcomes[0], self._cheap.position_of(outcomes[0].index)
        if self._asked[position]:  # batches replay the rows that have ended, too
            return
        self._expensive_costs[position] = cost = math.nan if first.cost is None else first.cost
        self._expensive_cost += cost
        self._cheap.record_expensive(outcomes)
        self._cheap.charge_to(first)
        self._finish(outcomes, self._expensive_name)
        self._asked[position], self._paid[first.index] = True, first.status != "failed"
        if first.status == "ok":
            for name, text in self._cheap.texts(first).items():
                self._spellings.add(name, text, position)

    def _finish(self, outcomes: Sequence[Outcome], backend: str) -> None:
        for outcome in outcomes:
            outcome.outputs = [{**output, "answered_by": backend} for output in outcome.outputs]
        self._record(*outcomes)
        worst = max(outcomes, key=lambda outcome: outcome.status != "ok")
        self._counter.add(worst.status, worst.error)

    def _figures(self, checks: Checks) -> CascadeFigures:
        rows, spared, checked = len(self._rows), int((~self._asked).sum()), checks.sampled
        # Rows that are in doubt may be longer than others, so the sample stands for those that were spared.
        like_spared = self._expensive_costs[checked if checked.any() else self._asked]
        usual_cost = like_spared.mean(dtype=float) if len(like_spared) else math.nan
        avoided_cost = spared * usual_cost if spared else 0.0
        recall = checks.estimated_recall(self._asked)
        return CascadeFigures(
            cheap=self._cheap_name,
            dear=self._expensive_name,
            columns=self._cheap.columns,
            target=checks.agreement,
            confidence=CONFIDENCE,
            bound=max(checks.selection.bound(checks.agreement), (rows - spared) / rows),
            rows=rows,
            spared=spared,
            sampled=int(checked.sum()),
            disagreed=int((checked & self._differs).sum()),
            cheap_cost=_known(self._cheap.cost),
            dear_cost=_known(self._expensive_cost),
            saved=_known(avoided_cost - self._cheap.cost),
            taught=self._cheap.taught,
            recall={checks.name_of(answer): round(share, 4) for answer, share in recall.items()},
            recall_targets={goal.name: goal.target for goal in checks.goals},
        )


def _kind_of_cheap_model(job: Job) -> type[CheapAnswers]:
    if not is_learned(job.spec.options):
        return CheapAnswers
    from .learned.answers import LearnedAnswers  # which imports scipy

    return LearnedAnswers


def _known(dollars: float) -> float | None:
    return None if math.isnan(dollars) else round(float(dollars), 9)
