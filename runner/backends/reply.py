"""A model's reply: as a job sees it, as it is stored, and as Chat Completions sends it."""

import json
import re
from typing import Any

import msgspec


class Alternative(msgspec.Struct, gc=False):
    token: str
    logprob: float


class TokenLogprob(msgspec.Struct, gc=False):
    token: str
    logprob: float
    top_logprobs: list[Alternative] = []


class Reply(msgspec.Struct, omit_defaults=True):
    """`parsed` holds the validated value when the request had a schema; it is never stored."""

    text: str = ""
    finish_reason: str = "stop"
    refusal: str | None = None
    logprobs: list[TokenLogprob] | None = None
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    tier: str = "default"
    parsed: Any = None


class _Message(msgspec.Struct, gc=False):
    content: str | None = None
    refusal: str | None = None


class _Token(msgspec.Struct, gc=False):
    token: str
    logprob: float
    top_logprobs: list[Alternative] | None = None


class _Logprobs(msgspec.Struct, gc=False):
    content: list[_Token] | None = None


class _Choice(msgspec.Struct, gc=False):
    message: _Message | None = None
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class _PromptDetails(msgspec.Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None


class _Usage(msgspec.Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None


class _Completion(msgspec.Struct, gc=False):
    choices: list[_Choice]
    usage: _Usage | None = None
    service_tier: str | None = None


_decode_completion = msgspec.json.Decoder(_Completion).decode
_HALF_PAIR = re.compile("[\ud800-\udfff]")


def parse_completion(payload: bytes) -> Reply:
    """Raises ValueError for anything but a whole Chat Completions reply."""
    try:
        completion = _decode_completion(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        completion = _decode_mended(payload)
    if not completion.choices:
        raise ValueError("it has no choices")
    choice, usage = completion.choices[0], completion.usage or _Usage()
    if choice.message is None and choice.finish_reason != "content_filter":
        raise ValueError("it has no message")
    if choice.finish_reason in ("abort", "error"):
        raise ValueError("the server gave up on it")
    message, details = choice.message or _Message(), usage.prompt_tokens_details or _PromptDetails()
    tokens = choice.logprobs.content if choice.logprobs else None
    return Reply(
        message.content or "",
        choice.finish_reason or "stop",
        message.refusal or None,
        [TokenLogprob(t.token, t.logprob, t.top_logprobs or []) for t in tokens] if tokens else None,
        usage.prompt_tokens or 0,
        usage.completion_tokens or 0,
        details.cached_tokens or 0,
        details.cache_write_tokens or 0,
        completion.service_tier or "default",
    )


def mend_json(payload: bytes) -> str:
    """The JSON with each half of a UTF-16 pair as U+FFFD. Models do write them, and UTF-8 cannot."""
    value = json.loads(payload.decode(errors="replace"))
    return _HALF_PAIR.sub("\ufffd", json.dumps(value, ensure_ascii=False))


def _decode_mended(payload: bytes) -> _Completion:
    try:
        return _decode_completion(mend_json(payload))
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
