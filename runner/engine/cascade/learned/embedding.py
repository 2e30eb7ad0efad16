"""The job that embeds each row's text, with the encoder that `--cheap learned` names."""

import asyncio
import textwrap
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from ....errors import RowError
from ....spec.declaration import Row
from ....spec.job import Job, Variant
from ....spec.target import Target
from ...context.context import Context
from ..sampling import Floats

_PIECE_LENGTH = 800  # characters, which in English fit the 256 tokens of the default encoder
_SHORTEST_PIECE = 100  # fits any encoder, so such a piece has failed for another reason
_LONGEST_TEXT = 16_000  # the mean of more pieces says little of any, so the row is left to the model


def embedding_job(job: Job, read: Callable[[Row], str], record: Callable[[int, Floats], None]) -> Job:
    """`record` gets the index and the vector of each row whose whole text could be embedded."""
    name = str(job.spec.options.cheap)
    options = job.spec.backends[name]

    async def embed(row: Row, ctx: Context[Any]) -> Row:
        if 0 < len(text := read(row)) <= _LONGEST_TEXT:
            record(ctx._calls.row, await _embedded(ctx, text, _PIECE_LENGTH))
        return {}

    variant = Variant(None, name, options.backend, Target(options.model, {}), {})
    return replace(job.with_options(keep_going=True), function=embed, variants=[variant])


async def _embedded(ctx: Context[Any], text: str, length: int) -> Floats:
    """The sum of the embeddings of the text's pieces, each weighted by its length."""
    if len(text) > length:
        pieces = await asyncio.gather(*(_embedded(ctx, one, length) for one in textwrap.wrap(text, length)))
        return np.asarray(np.sum(pieces, axis=0))
    try:
        return np.asarray(np.multiply(len(text), await ctx.embed(text, model=ctx.model)))
    except RowError:  # the encoder refuses a text that it would have to cut
        if len(text) <= _SHORTEST_PIECE:
            raise
        return await _embedded(ctx, text, 2 * len(text) // 3)
