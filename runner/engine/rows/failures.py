"""Rows that are not ok: their causes, counted."""

import re

from ..progress.progress import Progress

_MOST_CAUSES = 50  # keeps the progress record small when every error is different
_CAUSE_LENGTH, _MESSAGE_LENGTH = 120, 300
# What differs from row to row in messages of one kind. An HTTP status is kept.
_NUMBERS = re.compile(r"(?<!HTTP )\b\d(?:[\d.,]*\d)?")
_AT_NUMBERS = re.compile(rf"({_NUMBERS.pattern}|\bN(?![A-Z]))")
_PARTICULARS = re.compile(r"""(: |input_value=)['"].*| \(tried .*|\b(req|chatcmpl)[_-]\w+""", re.DOTALL)
OTHER_CAUSES = "other causes"


def cause_of(error: str) -> str:
    return _NUMBERS.sub("N", _without_particulars(error))[:_CAUSE_LENGTH]


def _without_particulars(error: str) -> str:
    kind, colon, detail = error[:_MESSAGE_LENGTH].partition(": ")
    return kind + colon + _PARTICULARS.sub("", detail)


def _in_common(one: str, other: str) -> str:
    """Two messages of one cause, with N for each number in which they differ. A limit is the same in both."""
    pairs = zip(*(_AT_NUMBERS.split(_without_particulars(text)) for text in (one, other)), strict=False)
    shared = "".join(own if own == theirs else "N" for own, theirs in pairs)
    return shared if cause_of(shared) == cause_of(other) else cause_of(other)


class RowCounter:
    """Counts rows in `progress`. A cause keeps its own words for as long as its errors all have the same."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._shown: dict[str, str] = {}

    def add_ok(self, rows: int) -> None:
        self._progress.done += rows
        self._progress.statuses["ok"] = self._progress.statuses.get("ok", 0) + rows

    def add(self, status: str, error: str | None) -> tuple[str, int]:
        """The error's cause, and how many errors have had it."""
        progress = self._progress
        progress.done += 1
        progress.statuses[status] = progress.statuses.get(status, 0) + 1
        if error is None:
            return "", 0
        cause = cause_of(error)
        counted, message = cause, error[:_MESSAGE_LENGTH]
        if cause not in self._shown and len(self._shown) >= _MOST_CAUSES:
            counted = message = OTHER_CAUSES
        before = self._shown.get(counted, message)
        shown = self._shown[counted] = message if before == message else _in_common(before, message)
        progress.errors[shown] = progress.errors.pop(before, 0) + 1
        return cause, progress.errors[shown]
