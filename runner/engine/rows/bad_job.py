"""Telling a job that cannot succeed, which is stopped early, from a good one with a bad patch of rows."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from ...backends.faults import BadPrompt
from ...calls.reply_checks import PromptCut
from ...errors import RunStopped, Truncated
from ...spec.options import Options
from ...tables.parts import Outcome
from ..context.tally import Spent, Tally
from .failures import cause_of

# The first rows may be a bad patch. So after this many failures, as many rows from all over the window are
# sent ahead of the others, as a sample.
_SAMPLE_ROWS = 20
# A row that fails after its reply takes as long as a good one, so a good one would show among this many.
_PAID_FAILURES = 60
# Other failures cost nothing and come back sooner, so more rows are tried, and all of them awaited.
# So many paid failures end the wait for a sample that is slow.
_MOST_FAILURES = 200
_LABEL_LENGTH = 60  # a varied prompt may be long


class BadJobStop(RunStopped):
    """No row has succeeded, and so many have failed that the job itself must be wrong."""


class BadJobCheck:
    """Watches one variant in one pass, since a good variant must not hide a hopeless one.

    `running_rows` gives the rows in the window, `send_first` moves some up, and `labels` name the variant.
    """

    def __init__(
        self,
        options: Options,
        running_rows: Callable[[], Iterable[int]],
        send_first: Callable[[Collection[int]], None],
        labels: Mapping[str, str],
    ) -> None:
        self._labels = labels
        self._is_on = not options.keep_going  # until a row shows that the job can work
        # A pass over batches buys nothing, so it can look at every row before the next round is sent.
        self._judges_whole_pass = bool(options.batch) and not options.live_after
        self._running_rows = running_rows
        self._send_first = send_first
        self._failures = self._paid_failures = 0
        self._has_free_success = False
        self._causes: Counter[str] = Counter()
        self._first_errors: dict[str, str] = {}  # by cause
        self._awaited_sample: set[int] = set()

    def row_ended(self, outcomes: Sequence[Outcome], tally: Tally) -> None:
        if not self._is_on:
            return
        row = outcomes[0].index
        if any(one.error is None for one in outcomes) or _is_only_cut_short(outcomes, tally):
            self.row_succeeded(row, tally)
        elif any(isinstance(fault, PromptCut) for fault in tally.faults):
            self._count(row, outcomes[0].error or "", has_paid=True)
        elif tally.faults and all(isinstance(fault, BadPrompt) for fault in tally.faults):
            self._awaited_sample.discard(row)  # a blank or overlong row says nothing about the job
        elif tally.output_tokens and not tally.has_bought:
            self._awaited_sample.discard(row)  # a replay costs nothing, and must reach the good rows
        else:
            self._count(row, outcomes[0].error or "", has_paid=bool(tally.output_tokens))

    def row_succeeded(self, row: int, spent: Spent) -> None:
        if spent.input_tokens or spent.output_tokens:
            self._is_on = False
        else:  # it asked no model, as when a condition skips it, so the others may all fail
            self._has_free_success = True
            self._awaited_sample.discard(row)

    def row_deferred(self, row: int, tally: Tally) -> None:
        """A row that waits for a batch may be doing well, unless it waits to have a bad reply repaired."""
        if not tally.unusable:
            self._is_on = False
        elif self._is_on:
            self._count(row, tally.unusable, has_paid=True)

    @property
    def is_suspect(self) -> bool:
        """No more rows should start until those that are running have ended."""
        if self._judges_whole_pass or self._has_free_success:
            return False
        return self._is_on and self._failures >= _MOST_FAILURES

    @property
    def is_certain(self) -> bool:
        """Whether to stop now, in the middle of a pass."""
        enough = _MOST_FAILURES if self._awaited_sample else _PAID_FAILURES
        return self._is_on and not self._judges_whole_pass and self._paid_failures >= enough

    @property
    def forbids_next_round(self) -> bool:
        """Whether to stop at the end of a pass that has deferred rows."""
        return self._is_on and self._paid_failures >= _PAID_FAILURES

    def stop(self) -> BadJobStop:
        [(cause, count)] = self._causes.most_common(1)
        how = "alike" if count == self._failures else f"in several ways, {count:,} of them so"
        variant = ", ".join(f"{name}={label[:_LABEL_LENGTH]!r}" for name, label in self._labels.items())
        scope = f" with {variant}" if variant else ""
        return BadJobStop(
            f"No row has succeeded{scope}, and the first {self._failures:,} all failed {how}: "
            f"{self._first_errors[cause]}\n"
            "The log has more. Fix the cause first, or a resume goes on through all the rows."
        )

    def _count(self, row: int, error: str, *, has_paid: bool) -> None:
        self._failures += 1
        self._paid_failures += has_paid
        self._awaited_sample.discard(row)
        cause = cause_of(error)
        if cause in self._causes or len(self._causes) < _MOST_FAILURES:  # so that memory stays flat
            self._causes[cause] += 1
            self._first_errors.setdefault(cause, error)
        if has_paid and self._paid_failures == _SAMPLE_ROWS and not self._judges_whole_pass:
            others = sorted(set(self._running_rows()) - {row}, reverse=True)
            self._awaited_sample = set(others[:: len(others) // _SAMPLE_ROWS + 1])
            self._send_first(frozenset(self._awaited_sample))


def _is_only_cut_short(outcomes: Sequence[Outcome], tally: Tally) -> bool:
    """Whether the row's answer is the start of a reply, which a low output limit may be meant to give."""
    if not tally.faults:
        return not tally.unusable
    starts = {fault.reply.text for fault in tally.faults if isinstance(fault, Truncated) and fault.reply}
    cells = (cell for one in outcomes for output in one.outputs for cell in output.items())
    return any(
        name != "raw_reply" and type(text) is str and text.strip() and text in starts for name, text in cells
    )
