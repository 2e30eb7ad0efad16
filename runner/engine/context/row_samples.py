"""Which of a row's samples goes to which of its calls."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from ...store.keys import Key
from ...store.sample_keys import HASHED_PLACE_LENGTH, hashed_place
from ...store.samples import StoredSamples

FIRST_PLACE = "0"  # of a request that the job's main task has not made before


class SampledCall(msgspec.Struct):
    equal_calls: "EqualCalls"
    key: Key
    number: int  # of equal calls before it in the row
    repeat: int  # of equal calls before it in its branch


class EqualCalls(msgspec.Struct, eq=False):
    """The calls of one row that make the same request. Each gets a sample of its own.

    In the job's main task, a call's place is its number among them. In a branch it is a hash of the branch's
    place. `requests` are the request's digest and those of its older spellings.
    """

    requests: Sequence[str]
    row_id: str
    position: int | None
    _places: list[str] = []  # of the calls so far
    _repeats: dict[str, int] = {}  # by branch
    # What the store has for the row, read when a call first finds nothing under its own key.
    _stock: "_Stock | None" = None
    _has_none: bool = False
    _reading: asyncio.Lock | None = None

    def next_call(self, branch: str) -> SampledCall:
        while True:
            number, repeat = len(self._places), self._repeats.get(branch, 0)
            self._repeats[branch] = repeat + 1
            place = hashed_place(branch, repeat) if branch else f"{number:x}"
            self._places.append(place)
            if self._stock is None or self._stock.take_at(place):
                return SampledCall(self, Key(self.requests[0], self.row_id, place), number, repeat)

    async def find(
        self, call: SampledCall, samples: StoredSamples, wait_for_others: Callable[[], Awaitable[None]]
    ) -> Key | None:
        """The key of a stored sample for a call that has none under its own."""
        if self._has_none:
            return None
        if self._stock is None:
            if not (requests := samples.with_samples(self.requests)):
                self._has_none = True
                return None
            self._reading = self._reading or asyncio.Lock()
            async with self._reading:
                if self._stock is None:
                    found = await samples.of_row(self.row_id, self.position, requests)
                    self._stock = _Stock(found, self._places)
        stock, place = self._stock, call.key.place
        sample = stock.assigned.get(place) or stock.take_numbered(call.number)
        if not sample and stock.spare_for(call):
            await wait_for_others()  # which take the samples that are at their own places
            sample = stock.take(stock.spare_for(call))
        if sample:
            await samples.assign(sample, self.row_id, place)
        return sample


class _Stock:
    """A row's stored samples of one request, each assigned to one call at most."""

    def __init__(self, by_place: dict[str, Key], asked: Sequence[str]) -> None:
        self.assigned: dict[str, Key | None] = {}  # by the call's place
        self._by_place = by_place
        self._taken: set[Key] = set()
        self._branches_match = False  # a branch has found a sample at its own place
        self._spare = dict.fromkeys(sample for place, sample in sorted(by_place.items()) if _is_hashed(place))
        self._numbered = {
            int(place, 16): sample for place, sample in by_place.items() if sample not in self._spare
        }
        # A sample that is under a place's own key has been read already, so those come first.
        for place in sorted(asked, key=lambda place: place not in by_place or by_place[place].place != place):
            self.take_at(place)

    def take_at(self, place: str) -> bool:
        """Assign any sample at this place to the call there. False if it has gone to another call."""
        sample = self._by_place.get(place)
        if sample in self._taken:
            return False
        if sample:
            self.assigned[place] = self.take(sample)
            self._branches_match |= _is_hashed(place)
        return True

    def take_numbered(self, number: int) -> Key | None:
        """A call that has moved from the main task into a branch keeps the sample of its number."""
        sample = self._numbered.get(number)
        return None if sample in self._taken else self.take(sample)

    def spare_for(self, call: SampledCall) -> Key | None:
        """A sample that may be this call's, as after an edit of the job or where workers share a queue."""
        for number, sample in self._numbered.items():
            if number < call.number and sample not in self._taken:
                return sample
        if self._branches_match and not call.repeat:  # then the rest are for branches that are yet to come
            return None
        return next(iter(self._spare), None)

    def take(self, sample: Key | None) -> Key | None:
        if sample:
            self._taken.add(sample)
            self._spare.pop(sample, None)
        return sample


def _is_hashed(place: str) -> bool:
    return len(place) == HASHED_PLACE_LENGTH
