"""What an answer costs: at the listed rates, or at the user's own."""

from collections.abc import Mapping
from functools import lru_cache

from ..backends.reply import Reply
from .price_list import PriceList, Rates

# No listed model's rates change below this prompt length, so they are looked up once and multiplied.
_FLAT_RATE_TOKENS = 100_000
_LARGEST_OUTPUT = 128_000
_HIDDEN_PROMPT_TOKENS = 64
_TIER_FACTORS = {"flex": 0.5, "batch": 0.5, "priority": 2.0, "fast": 2.0}


class Prices:
    """`own` maps a model, or "" for any, to dollars a million tokens: input, output and maybe cached."""

    def __init__(self, own: Mapping[str, list[float]], listed: PriceList | None) -> None:
        self._own = own
        self._listed = listed
        self.rates = lru_cache(maxsize=256)(self._rates)

    def cost(self, model: str, reply: Reply) -> float | None:
        """None when the price is unknown, or when the server did not report its usage."""
        size = reply.input_tokens if reply.input_tokens > _FLAT_RATE_TOKENS else 0
        rates = self.rates(model, reply.tier, size)
        if rates is None or not (reply.input_tokens or reply.output_tokens):
            return None
        fresh = max(0, reply.input_tokens - reply.cached_tokens - reply.cache_write_tokens)
        return (
            fresh * rates.input
            + reply.cached_tokens * rates.cached
            + reply.cache_write_tokens * rates.cache_write
            + reply.output_tokens * rates.output
        )

    def worst_case(self, model: str, tier: str, body_bytes: int, output_cap: int | None) -> float | None:
        """The most that a request can cost, since no token is shorter than a byte."""
        tokens = body_bytes + _HIDDEN_PROMPT_TOKENS
        rates = self.rates(model, tier, tokens if tokens > _FLAT_RATE_TOKENS else 0)
        if rates is None:
            return None
        return tokens * max(rates.input, rates.cache_write) + (output_cap or _LARGEST_OUTPUT) * rates.output

    def charges_for_cache_writes(self, model: str) -> bool:
        rates = self._listed.rates(model, "default", 0) if self._listed else None
        return rates is not None and rates.cache_write > 1.01 * rates.input

    def _rates(self, model: str, tier: str, prompt_tokens: int) -> Rates | None:
        if own := self._own.get(model) or self._own.get(""):
            fresh, output, cached = (price * _TIER_FACTORS.get(tier, 1.0) / 1e6 for price in (own + own)[:3])
            return Rates(fresh, output, cached, fresh)
        return self._listed.rates(model, tier, prompt_tokens) if self._listed else None
