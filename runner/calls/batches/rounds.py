"""How many rounds of batches the budget spreads a step over. A run and its plan both ask here."""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from ...backends.reply import Reply
from ...backends.request import Request
from ..budget import Bound, Budget, plain_dollars
from ..clients import Client
from ..worst_case import likely_input_tokens, most_input_tokens, most_output_tokens
from .policy import BatchPolicy, answers_live

MOST_ROUNDS = 2  # of one step; each can take a day
_GUESSED_OUTPUT = 256  # tokens: a paragraph or two, with no output limit or stored reply to go by
_OUTPUT_LIMITS = range(16, 128_000)  # worth advising; some models accept none that is lower
_ROUNDING = 1 + 1e-9  # sums of floats must not leave the last request out


def expected_output(stored_mean: float | None, limit: int | None) -> float:
    """Tokens of a reply that has not come yet."""
    if limit is None:
        return stored_mean or _GUESSED_OUTPUT
    return min(stored_mean or limit, limit)


class LaterStep(NamedTuple):
    """A step that the job declares after its first, with a request like its own for each variant."""

    name: str
    is_conditional: bool
    requests: Sequence[tuple[Client, Request]]


class PassFacts(NamedTuple):
    """What is known of a pass over the rows, besides its misses."""

    later_steps: Sequence[LaterStep]
    run_limits: Collection[int | None]  # the output limits of the run itself, which --set changes
    stored_replies: int
    stored_output_tokens: int
    share_of_rows: float  # below 1 in a cascade, which may go on to ask about all the rest

    @property
    def mean_output(self) -> float | None:
        return self.stored_output_tokens / self.stored_replies if self.stored_replies else None


class Refusal(NamedTuple):
    reason: str
    flags: str  # with which the run would go on


class _Kind(NamedTuple):
    client: Client
    model: str
    limit: int | None  # on the output, as sent
    asked_limit: int | None  # as the job set it, and 0 where it has no bearing


class _Sums(msgspec.Struct):
    requests: float = 0.0
    likely_input: float = 0.0
    most_input: float = 0.0


class _Demand:
    """The requests of one step."""

    def __init__(self) -> None:
        self._kinds: dict[_Kind, _Sums] = defaultdict(_Sums)
        self.held = self.exposed = 0.0

    def add(self, client: Client, request: Request, bound: Bound, count: float = 1) -> None:
        backend, asked_limit = client.backend, 0 if request.choices else request.output_cap
        sums = self._kinds[_Kind(client, request.model, most_output_tokens(backend, request), asked_limit)]
        sums.requests += count
        sums.likely_input += count * likely_input_tokens(backend, request)
        sums.most_input += count * most_input_tokens(request)
        self.held += count * bound.held
        self.exposed += count * bound.exposed

    def likely_cost(self, mean_output: float | None) -> float:
        cost = 0.0
        for kind, sums in self._kinds.items():
            typical = Reply(
                input_tokens=round(sums.likely_input / sums.requests),
                output_tokens=round(expected_output(mean_output, kind.limit)),
                tier="batch",
            )
            cost += sums.requests * (kind.client.backend.prices.cost(kind.model, typical) or 0.0)
        return cost

    def worst_cost(self, *, with_margin: bool) -> float:
        return self.exposed if with_margin else self.held

    def with_limit(self, budget: Budget, old_limits: Collection[int | None], limit: int) -> "_Demand":
        """This demand in dollars, if the requests that have one of the old limits had the new one."""
        changed = _Demand()
        for kind, sums in self._kinds.items():
            tokens = math.ceil(sums.most_input / sums.requests)
            output = limit if kind.asked_limit in old_limits else kind.limit
            bound = budget.bound_of_size(kind.client.backend, kind.model, "batch", tokens, output)
            changed.held += sums.requests * bound.held
            changed.exposed += sums.requests * bound.exposed
        return changed


class Round:
    """The batch requests of one pass. Those whose worst case fits the budget are admitted, in order."""

    def __init__(self, budget: Budget, policy: BatchPolicy) -> None:
        self.asked = self.admitted = 0
        self._budget = budget
        self._policy = policy
        self._demand = _Demand()
        self._admitted_held = self._admitted_margins = 0.0
        self._ends_live = policy.live_at is not None

    def admit(self, client: Client, request: Request, count: int = 1) -> Bound | None:
        """Reserves the worst case of `count` such requests. None if they have to wait for a later round."""
        budget = self._budget
        bound = budget.bound(client.backend, request, "batch")
        self.asked += count
        self._ends_live = self._ends_live and answers_live(client)
        if bound.held:
            self._demand.add(client, request, bound, count)
            needed = self._admitted_margins + count * bound.exposed if self.admitted else count * bound.held
            if not budget.fits(needed):
                return None
        self.admitted += count
        self._admitted_held += count * bound.held
        self._admitted_margins += count * (bound.exposed - bound.held)
        budget.reserve_for_batch(count * bound.held)
        return bound

    def count(self, facts: PassFacts) -> int | None:
        """The rounds that all these requests take at their likely cost. None if the budget ends first."""
        if not (waiting := self.asked - self.admitted):
            return 1
        if not self.admitted:
            return None
        billed_share = min(1.0, self._demand.likely_cost(facts.mean_output) / self._demand.held)
        held_each = (self._demand.held - self._admitted_held) / waiting
        room, rounds = self._budget.room + self._admitted_held * (1 - billed_share), 1
        while waiting:
            if (taken := min(waiting, int(room / held_each))) < 1:
                return None
            waiting, room, rounds = waiting - taken, room - taken * held_each * billed_share, rounds + 1
        return rounds

    def refusal(self, facts: PassFacts) -> Refusal | None:
        """Why nothing of this round should be submitted, and which flags would help."""
        if self._budget.ceiling is None or not self.asked:
            return None
        if self._ends_live and self.admitted:  # --live-after bounds the time, however many rounds it allows
            return None
        room = self._budget.room + self._admitted_held
        used = self._budget.ceiling - room * self._budget.sharers
        later = [self._foreseen(step) for step in facts.later_steps]
        if not (reason := self._too_many_rounds(facts, later, room)):
            return None
        steps = [self._demand, *later]

        def remedies(*, with_margin: bool) -> list[str]:
            needed = _needed(steps, with_margin=with_margin) / facts.share_of_rows
            found = [f"--budget {_rounded_up(used + needed * self._budget.sharers)}"]
            if limit := self._highest_limit(steps, room, facts, with_margin=with_margin):
                found.append(f"the output limit --set max_completion_tokens={limit}")
            return found

        for_one = remedies(with_margin=True)
        lines = [reason, f"For one round{' a step' if later else ''}: {', or '.join(for_one)}"]
        if for_two := [one for one in remedies(with_margin=False) if one not in for_one]:
            how = "the first a small one that shows how this server bills"
            lines.append(f"For two, {how}: {', or '.join(for_two)}")
        return Refusal("\n".join(lines), for_one[0])

    def _foreseen(self, step: LaterStep) -> _Demand:
        """The demand of a later step, given as many requests as this round has, with empty prompts."""
        demand = _Demand()
        for client, request in step.requests:
            if self._policy.uses_batches(client):
                bound = self._budget.bound(client.backend, request, "batch")
                demand.add(client, request, bound, self.asked / len(step.requests))
        return demand

    def _too_many_rounds(self, facts: PassFacts, later: Sequence[_Demand], room: float) -> str:
        rounds, left = self.count(facts), f"The budget has ${plain_dollars(max(0.0, room))} left"
        if rounds is None or rounds > MOST_ROUNDS:
            outcome = f"take about {rounds:,} rounds of up to a day each" if rounds else "not be finished"
            likely = plain_dollars(self._demand.likely_cost(facts.mean_output))
            return (
                f"{left}, which covers the worst case of {self.admitted:,} of this step's {self.asked:,} "
                f"requests. In batches it would {outcome}, so they are not submitted. Their likely cost is "
                f"${likely}."
            )
        is_first_step = not self._budget.spent and facts.stored_replies < self.asked
        for step, demand in zip(facts.later_steps, later, strict=True):
            if is_first_step and not step.is_conditional and demand.held > MOST_ROUNDS * room:
                return (
                    f"{left}, and the worst case of the step {step.name!r} is ${plain_dollars(demand.held)}. "
                    f"In batches that would take over {MOST_ROUNDS} rounds of up to a day each, so nothing "
                    "is submitted."
                )
        return ""

    def _highest_limit(
        self, steps: Sequence[_Demand], room: float, facts: PassFacts, *, with_margin: bool
    ) -> int | None:
        """The output limit for the run with which these steps just fit the room."""
        if len(facts.run_limits) > 1:  # --vary sets them
            return None
        if self._budget.spent:  # under another limit, the run's answers would be bought again
            return None
        # So would those that are stored, which makes more requests.
        room *= facts.share_of_rows * self.asked / (self.asked + facts.stored_replies)

        def is_too_high(limit: int) -> bool:
            limited = [step.with_limit(self._budget, facts.run_limits, limit) for step in steps]
            return _needed(limited, with_margin=with_margin) * _ROUNDING >= room

        fitting = bisect_left(_OUTPUT_LIMITS, True, key=is_too_high)
        return _OUTPUT_LIMITS[fitting - 1] if fitting else None


def _needed(steps: Sequence[_Demand], *, with_margin: bool) -> float:
    """The dollars that these steps need. A later one, with unknown prompts, gets at least the first's."""
    costs = [step.worst_cost(with_margin=with_margin) for step in steps]
    return sum(max(cost, costs[0]) for cost in costs)


def _rounded_up(dollars: float) -> str:
    """An amount as text, rounded up to three digits."""
    decimals = max(0, 2 - math.floor(math.log10(dollars)))
    return f"{(math.floor(dollars * _ROUNDING * 10**decimals) + 1) / 10**decimals:.{decimals}f}"
