"""Even spacing of requests or tokens."""

import math

import msgspec

_TIMER_SLACK = 0.02  # covers a timer that fires late, and is too short to make a burst


class Mark(msgspec.Struct, frozen=True, gc=False):
    """One request as a pace saw it: when it left, its weight, its number, and the weight of all up to it."""

    time: float
    weight: float
    number: int
    total: float


class Pace:
    """Lets `rate` units a second through. Up to `slack` seconds that went unused can be made up."""

    def __init__(self, reason: str, rate: float = math.inf, slack: float = _TIMER_SLACK) -> None:
        self.reason = reason
        self.rate = rate
        self.slack = slack
        self.due = 0.0
        self.held_back = False  # set by the gate: only a pace that binds has reason to rise

    def spend(self, weight: float, now: float) -> None:
        self.due = max(self.due, now - self.slack) + weight / self.rate
