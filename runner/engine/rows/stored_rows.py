"""Ending rows without running their job, where that is one prompt and the store has a whole reply to it."""

from collections.abc import Container, Sequence
from itertools import compress

from ...backends.request import Request
from ...calls.calls import Calls
from ...calls.clients import Client
from ...errors import RunStopped, UsageError
from ...spec.declaration import OnePrompt
from ...spec.job import Job, Variant
from ...store.keys import Key, request_keys
from ...tables.parts import Outcome
from ..context.context import as_messages
from ..context.row_samples import FIRST_PLACE
from .selection import Item

_Asked = tuple[int, str, Request]  # an item's number, its row's id and its request


class StoredRows:
    """Reads many rows' replies at once. A long reply or an unusual row is left to the job."""

    def __init__(self, job: Job, calls: Calls, faulty_rows: Container[int]) -> None:
        self._calls = calls
        self._faulty_rows = faulty_rows
        self._variants = [
            (number, variant, one_prompt)
            for number, variant in enumerate(job.variants)
            if (one_prompt := job.one_prompt(variant)) and not variant.steering.get("shared")
        ]
        self._hits_after_miss = -1

    async def outcomes(self, items: Sequence[Item]) -> dict[int, Outcome]:
        """The outcomes of those items that need no job, by their number."""
        counts = self._calls.counts
        # A miss costs a second look, so after some, wait until the job itself has found a stored answer.
        if counts.cache_hits == self._hits_after_miss:
            return {}
        found: dict[int, Outcome] = {}
        for number, variant, one_prompt in self._variants:
            asked = self._requests(items, number, variant, one_prompt)
            # Finding sources may download the model, which is not wanted if the rows name their own.
            if asked and (client := await self._client_with_sources(variant)):
                found |= self._of_variant(asked, number, variant, one_prompt, client)
        if not found:
            self._hits_after_miss = counts.cache_hits
        return found

    def _requests(
        self, items: Sequence[Item], own: int, variant: Variant, one_prompt: OnePrompt
    ) -> list[_Asked]:
        target, asked = variant.own_target, []
        for number, index, row_id, of_variant, row in items:
            if of_variant == own and index not in self._faulty_rows:
                try:
                    request = target.request(as_messages(one_prompt.prompt(row)))
                except Exception:  # the job meets it again, and fails its row
                    continue
                request.row = index
                asked.append((number, row_id, request))
        return asked

    async def _client_with_sources(self, variant: Variant) -> Client | None:
        try:
            client = await self._calls.clients.open(variant.backend)
            if variant.model not in client.sources:
                await client.find_sources(variant.model)
        except (RunStopped, UsageError):
            raise
        except Exception:  # as above
            return None
        return client

    def _of_variant(
        self, asked: Sequence[_Asked], own: int, variant: Variant, one_prompt: OnePrompt, client: Client
    ) -> dict[int, Outcome]:
        calls, sources, (_, _, first) = self._calls, client.sources[variant.model], asked[0]
        is_sampled = client.is_sampled(first)
        try:
            digest_with = request_keys(sources[0], first.key_fields(), "messages")
            if digest_with(first.messages) != client.backend.keys(first, sources)[0]:
                return {}  # the backend makes keys in a way of its own
            for _, row_id, request in asked:
                digest = digest_with(request.messages)
                request.key = Key(digest, row_id, FIRST_PLACE) if is_sampled else Key(digest)
        except Exception:  # as above
            return {}
        found, are_short = {}, calls.answers.read_ahead([request.key for _, _, request in asked])
        for number, _, request in compress(asked, are_short):
            reply = calls.stored_reply(client, request, request.key)
            if reply and reply.ending == "whole" and reply.text.strip():
                cost, cells = calls.accept(client, request, reply, bought=False), one_prompt.cells(reply)
                found[number] = Outcome(
                    request.row, own, [cells], "ok", None, reply.input_tokens, reply.output_tokens, cost
                )
        return found
