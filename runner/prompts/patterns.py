"""An `extract` step's regular expression. It may come from anyone, so its time has a limit.

Polars' engine never backtracks: a search takes at most the pattern's size times the text's length.
"""

import asyncio
import re
from collections.abc import Sequence

from ..backends.faults import BadPrompt
from ..errors import UsageError

_MOST_SIZE = 5000  # a pattern for a date or an address is under 200
_MOST_WORK = 500_000_000  # size times characters: seconds at the worst, and 10 MB for a usual pattern
_MOST_SHARED_WORK = 100_000  # of each of thousands of texts in one search, which nothing can interrupt
_COUNT = re.compile(r"(?<=(.))\{([\d\s,]+)\}", re.DOTALL)  # with the character before it


class Pattern:
    def __init__(self, source: str) -> None:
        import polars as pl

        if re.search(r"\(\?[a-zA-Z]*x", source):
            raise UsageError("The pattern cannot use the flag x.")
        self._source, self._size = source, _written_out_size(source)
        if self._size > _MOST_SIZE:
            raise UsageError(f"With its repeats written out, the pattern is over {_MOST_SIZE:,} characters.")
        # One pass finds the last match. Searching again after each match could take quadratic time.
        self._up_to_last = rf"\A((?:(?s:.*?)({source}))+)"
        self._waiting: dict[str, str | None] = {}  # the texts of the next search, and then their matches
        try:
            pl.Series([""]).str.contains(source)
            self._has_groups = len(_groups([""], self._up_to_last)[0]) > 2
        except pl.exceptions.PolarsError as error:
            cause = re.search(r"^error: (.+)", str(error), re.MULTILINE)
            raise UsageError(f"The pattern cannot be used: {cause[1] if cause else error}") from None

    async def last_match(self, text: str) -> str | None:
        """The last match's first group that took part in it, or else that whole match."""
        if (work := self._size * len(text)) > _MOST_WORK:
            raise BadPrompt(f"this pattern searches at most {_MOST_WORK // self._size:,} characters")
        if work > _MOST_SHARED_WORK:
            return self._last_matches([text]).get(text)
        # A call to Polars costs as much as dozens of short searches, so all rows that are ready share one.
        matches = self._waiting
        matches[text] = None
        await asyncio.sleep(0)
        if matches is self._waiting:
            self._waiting = {}
            matches.update(self._last_matches(list(matches)))
        return matches[text]

    def _last_matches(self, texts: list[str]) -> dict[str, str]:
        matches = {}
        # The first pass leaves groups of earlier matches standing, so a second reads the last match alone.
        # It begins a character earlier, if there is one, which \b and ^ need.
        tails: dict[str, dict[str, str]] = {"": {}, "(?s:.)": {}}
        for text, (up_to_end, match, *_) in zip(texts, _groups(texts, self._up_to_last), strict=True):
            if up_to_end is not None and match is not None:
                matches[text], start = match, len(up_to_end) - len(match)
                tails["(?s:.)" if start else ""][text] = text[max(0, start - 1) :]
        for before, some in tails.items():
            if some and self._has_groups:
                found = _groups(list(some.values()), rf"\A{before}(?:{self._source})")
                for text, groups in zip(some, found, strict=True):
                    matches[text] = next((group for group in groups if group is not None), matches[text])
        return matches


def _groups(texts: Sequence[str], pattern: str) -> list[tuple[str | None, ...]]:
    import polars as pl

    return pl.Series(texts).str.extract_groups(pattern).struct.unnest().rows()


def _written_out_size(source: str) -> int:
    """An upper bound. A count after one character adds to it, and a count after a group multiplies it."""
    size, factor = len(source), 1
    for found in _COUNT.finditer(source[:_MOST_SIZE]):
        count = max([1, *(int(number[:10]) for number in re.findall(r"[1-9]\d*", found[2]))])
        if found[1] in ")}*+?":
            factor *= count
        else:
            size += count
    return size * factor
