"""What an answer costs: from genai-prices, which works offline, or from the user's own prices."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from ..backends.reply import Reply

# No listed model's rates change below this prompt length, so they are looked up once and multiplied.
_FLAT_RATE_TOKENS = 100_000
_LARGEST_OUTPUT = 128_000
_HIDDEN_PROMPT_TOKENS = 64
_TIER_FACTORS = {"flex": 0.5, "batch": 0.5, "priority": 2.0, "fast": 2.0}


class Rates(NamedTuple):
    """US dollars a token."""

    input: float
    output: float
    cached: float
    cache_write: float


class Prices:
    """`own` maps a model, or "" for any, to dollars a million tokens: input, output and maybe cached."""

    def __init__(self, own: Mapping[str, list[float]], *, listed: bool) -> None:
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
        rates = _listed_rates(model, "default", 0) if self._listed else None
        return rates is not None and rates.cache_write > 1.01 * rates.input

    def _rates(self, model: str, tier: str, prompt_tokens: int) -> Rates | None:
        if own := self._own.get(model) or self._own.get(""):
            fresh, output, cached = (price * _TIER_FACTORS.get(tier, 1.0) / 1e6 for price in (own + own)[:3])
            return Rates(fresh, output, cached, fresh)
        return _listed_rates(model, tier, prompt_tokens) if self._listed else None


@lru_cache(maxsize=256)
def _listed_rates(model: str, tier: str, prompt_tokens: int) -> Rates | None:
    from genai_prices import Usage, calc_price

    size = prompt_tokens or 1000
    context = {"processing": "batch"} if tier == "batch" else {"service_tier": tier}

    def price(**parts: int) -> float:
        usage = Usage(input_tokens=size, **parts)
        return float(calc_price(usage, model, provider_id="openai", price_context=context).total_price) / size

    try:
        fresh = price()
    except LookupError:
        return None
    return Rates(
        fresh,
        price(output_tokens=size) - fresh,
        price(cache_read_tokens=size),
        price(cache_write_tokens=size),
    )
