"""What a server's headers say about its rate limits and about waiting."""

import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)(ms|h|m|s|$)")
_SECONDS = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001, "": 1.0}
_WAIT_IN_MESSAGE = re.compile(r"try again in ((?:\d+(?:\.\d+)?(?:ms|h|m|s))+)")


class Allowance(NamedTuple):
    """A limit a minute, and what was left of it."""

    limit: float
    remaining: float | None = None


def duration(text: str) -> float:
    """Seconds in a duration such as `1m26.4s`, `6ms` or `30`."""
    return sum(float(number) * _SECONDS[unit] for number, unit in _DURATION_PART.findall(text))


def _number(text: str | None) -> float | None:
    if not text:
        return None
    with suppress(ValueError):
        if math.isfinite(number := float(text)) and number >= 0:
            return number
    return None


def allowance(headers: Mapping[str, str], kind: str) -> Allowance | None:
    """The allowance of `requests` or `tokens`; for tokens, the project's where that is tighter."""
    tightest = None
    for name in (kind, "project-tokens") if kind == "tokens" else (kind,):
        limit = _number(headers.get(f"x-ratelimit-limit-{name}"))
        if limit and (tightest is None or limit < tightest.limit):
            remaining = _number(headers.get(f"x-ratelimit-remaining-{name}"))
            tightest = Allowance(limit, remaining)
    return tightest


def wait_hint(headers: Mapping[str, str], message: str) -> float:
    """The least that the server asks us to wait, in seconds."""
    if (milliseconds := _number(headers.get("retry-after-ms"))) is not None:
        return milliseconds / 1000
    if retry_after := headers.get("retry-after"):
        if (seconds := _number(retry_after)) is not None:
            return seconds
        with suppress(ValueError):
            return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    found = _WAIT_IN_MESSAGE.search(message)
    return duration(found[1]) if found else 0.0
