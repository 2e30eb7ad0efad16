"""What a choice is, and how sure the cheap model was of its own."""

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from ...backends.reply import Reply, TokenLogprob
from ...calls.clients import Client
from ...errors import UsageError
from ...spec.cheap import FOR_THE_EXPENSIVE_MODEL, cheap_variant, choice_columns
from ...spec.declaration import Row
from ...spec.job import Job, Variant
from ...spec.schema import structure_of
from ...spec.target import Target
from ..context.context import Context, Prompt
from ..rows.outcomes import as_outputs

LONGEST_CHOICE = 60  # characters: a few words. Two models seldom write more than that alike.
_ALTERNATIVES = 5  # the most that every server lists
_LEAST_CONFIDENCE = 1e-30  # in place of 0, which has no logarithm
_MARKUP = " \r\n\t▁*\"'`"
_JSON_VALUE = r'\s*:\s*(?:"((?:[^"\\]|\\.)*)"|\[([^\]]*)\]|([^,}\s]+))'


def cheap_job(job: Job, record: "Callable[[ScoringContext], None]") -> Job:
    """The job as it runs on the cheap backend. `record` gets the context of each row that has an answer."""
    columns, confidence = choice_columns(job), job.declaration.confidence

    async def answer(row: Row, ctx: Context[Any]) -> list[Row]:
        scoring = ScoringContext(ctx, job.variants[0], columns)
        outputs = as_outputs(await job.function(row, scoring))
        check_choice(outputs, columns)
        if outputs and not outputs[0].get("error"):
            if confidence:
                scoring.add(math.log(max(confidence(outputs[0]), _LEAST_CONFIDENCE)))
            record(scoring)
        return outputs

    return replace(job, function=answer, variants=[cheap_variant(job)])


def check_choice(outputs: Sequence[Row], columns: Collection[str]) -> None:
    if len(outputs) > 1:
        raise UsageError(f"--cheap needs one answer a row, and this job gives {len(outputs)}.")
    if outputs and not outputs[0].get("error") and (missing := set(columns) - outputs[0].keys()):
        raise UsageError(f"The job names {min(missing)!r} as its choice, and returns no such column.")


class ScoringContext(Context[Any]):
    """Asks for log-probabilities, and adds up those of the choices in the replies, unseen by the job."""

    __slots__ = ("_columns", "_expensive", "fields", "logprob", "row")

    def __init__(self, cheap: Context[Any], expensive: Variant, columns: Collection[str]) -> None:
        super().__init__(cheap._calls, cheap._variant)
        self.row = cheap._calls.row
        self._expensive = expensive
        self._columns = columns
        self.logprob: float | None = None
        self.fields: set[str] = set()  # the enum and Boolean fields of the schemas

    async def ask(self, prompt: Prompt, **keywords: Any) -> Reply:
        if keywords.get("backend") or self._is_another(keywords.get("model")):  # it answers for both halves
            return await super().ask(prompt, **keywords)
        keywords = {name: value for name, value in keywords.items() if name not in FOR_THE_EXPENSIVE_MODEL}
        own = {**self.parameters, **keywords}
        keywords |= {"logprobs": True, "top_logprobs": own.get("top_logprobs") or _ALTERNATIVES}
        reply = await super().ask(prompt, **keywords)
        tokens = reply.logprobs or []
        if schema := keywords.get("schema"):
            structure = structure_of(schema)
            self.fields.update(structure.choice_fields)
            tokens = list(_tokens_of_fields(tokens, [*structure.choice_fields, *self._columns]))
        elif len(reply.text) > LONGEST_CHOICE:
            tokens = []
        if tokens:
            has_words = any(_word_of(token.token) for token in tokens)  # a rating in stars has none
            self.add(sum(_logprob(token) if has_words else token.logprob for token in tokens))
        return reply if own.get("logprobs") else msgspec.structs.replace(reply, logprobs=None)

    def add(self, logprob: float) -> None:
        self.logprob = (self.logprob or 0.0) + logprob

    def _is_another(self, model: str | None) -> bool:
        return bool(model) and model != self.model

    async def _target(self, backend: str | None, model: str | None) -> tuple[Client, Target]:
        if not backend and self._is_another(model):  # the job means one on the run's own server
            return await Context(self._calls, self._expensive)._target(None, model)
        return await super()._target(backend, model)


def _tokens_of_fields(tokens: Sequence[TokenLogprob], names: Collection[str]) -> Iterator[TokenLogprob]:
    """The tokens that spell the values of these fields in a JSON reply."""
    text = "".join(token.token for token in tokens).replace("▁", " ")
    fields = re.finditer(f'"(?:{"|".join(map(re.escape, names))})"{_JSON_VALUE}', text)
    spans, end = [field.span(field.lastindex or 0) for field in fields], 0
    for token in tokens:
        start, end = end, end + len(token.token)
        if any(start < last and first < end for first, last in spans):
            yield token


def _word_of(token: str) -> str:
    """A token without its markup. Unlike a whole answer, it has just one side of any quotes or stars."""
    return token.lstrip(_MARKUP).rstrip(f"{_MARKUP}.!").casefold()


def _logprob(token: TokenLogprob) -> float:
    """The log-probability of a token in any spelling. Doubt about a full stop or a space does not count."""
    word = _word_of(token.token)
    if not word:
        return 0.0
    alike = sum(math.exp(min(0.0, one.logprob)) for one in token.top_logprobs if _word_of(one.token) == word)
    return max(token.logprob, math.log(alike)) if alike else token.logprob
