"""Choosing among servers that give the same answers, and leaving out one that fails."""

import time
from collections import OrderedDict

import msgspec

from ..faults import Fault, FaultKind
from ..request import Request
from .endpoint import Endpoint
from .shared_prefix import remember

_FAULTS_FOR_COOLDOWN = 3  # one or two in a row may be the requests' own
_COOLDOWN_SECONDS = 2.0  # short, as only one request at a time tries a replica that has failed
_SHORTEST_PREFIX = 256  # characters; less saves the server too little to choose by
_REMEMBERED_PREFIXES = 50_000  # more than the servers' caches hold, in a few megabytes
# A prefix moves to another replica when its own is this much busier than the mean. The slack keeps small
# swings from moving it, as each move costs the server the whole prefix.
_MOST_OVERLOAD, _SLACK_REQUESTS = 1.25, 8


class Replica(msgspec.Struct, eq=False):
    endpoint: Endpoint
    in_flight: int = 0
    faults_in_a_row: int = 0
    cooldown_until: float = 0.0
    last_answer: float = 0.0

    def answered(self) -> None:
        self.faults_in_a_row, self.cooldown_until, self.last_answer = 0, 0.0, time.monotonic()

    def failed(self, fault: Fault) -> None:
        self.faults_in_a_row += _FAULTS_FOR_COOLDOWN if fault.kind is FaultKind.UNREACHABLE else 1
        if self.faults_in_a_row >= _FAULTS_FOR_COOLDOWN:
            self.cooldown_until = max(self.cooldown_until, time.monotonic() + _COOLDOWN_SECONDS)


class Replicas:
    """A backend's servers. A request goes where its prompt's start went before, to reuse that work."""

    def __init__(self, endpoints: list[Endpoint]) -> None:
        self.all = [Replica(endpoint) for endpoint in endpoints]
        # Where each prefix went last, by its hash, with the least recently used first.
        self._by_prefix: OrderedDict[int, Replica] = OrderedDict()

    def in_service(self) -> list[Replica]:
        now = time.monotonic()
        return [replica for replica in self.all if replica.cooldown_until <= now]

    def choose(self, request: Request) -> Replica:
        if len(self.all) == 1:
            return self.all[0]
        serving = self.in_service() or [min(self.all, key=lambda one: one.cooldown_until)]
        least_busy = min(serving, key=lambda one: one.in_flight)
        prefixes = _prefixes(request.contents()[0])
        known = (self._by_prefix[one] for one in reversed(prefixes) if one in self._by_prefix)
        previous = next(known, least_busy)
        fair_share = sum(one.in_flight for one in serving) / len(serving)
        has_room = previous in serving and previous.in_flight <= _MOST_OVERLOAD * fair_share + _SLACK_REQUESTS
        replica = previous if has_room else least_busy
        for prefix in prefixes:
            remember(self._by_prefix, prefix, replica, _REMEMBERED_PREFIXES)
        if replica.faults_in_a_row >= _FAULTS_FOR_COOLDOWN:
            # One request at a time finds out if it is back.
            replica.cooldown_until = max(replica.cooldown_until, time.monotonic() + _COOLDOWN_SECONDS)
        return replica


def _prefixes(text: str) -> list[int]:
    """Hashes of prefixes of doubling lengths, so that shared instructions do not hide a shared document."""
    return [hash(text[: _SHORTEST_PREFIX << n]) for n in range((len(text) // _SHORTEST_PREFIX).bit_length())]
