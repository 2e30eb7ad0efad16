"""Which rows of the input a run takes. A selection is any ascending sequence of row indices."""

import heapq
import random
import re
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import TypeVar

from ...errors import UsageError
from ...spec.declaration import Row
from ...spec.options import Options

T = TypeVar("T")
# A row under one variant: its number in the pass, its index, its id, the variant's number and its cells.
Item = tuple[int, int, str, int, Row]


def selected_rows(options: Options, row_count: int) -> Sequence[int]:
    """The rows of --limit, --sample and --shard, in that order, so that shards add up to the trial."""
    rows = range(row_count)[: options.limit]
    number, count = shard_of(options)
    if options.sample:
        return [index for index in random_rows(rows, options.sample) if index % count == number - 1]
    return rows[number - 1 :: count]


def random_rows(rows: Sequence[int], count: int, seed: int = 0) -> list[int]:
    """Each position has a fixed random rank, so a larger sample holds a smaller one, also after appending."""
    ranks = iter(random.Random(seed).random, None)
    return sorted(index for _, index in heapq.nsmallest(count, zip(ranks, rows, strict=False)))


def shard_of(options: Options) -> tuple[int, int]:
    """The shard's number, from 1, and how many shards there are."""
    found = re.fullmatch(r"([1-9]\d{0,8})/([1-9]\d{0,8})", options.shard or "1/1")
    if not found or int(found[1]) > int(found[2]):
        raise UsageError(f"--shard takes K/N with K from 1 to N, such as 3/16, not {options.shard!r}.")
    return int(found[1]), int(found[2])


def picked(items: Iterator[T], rows: Sequence[int]) -> Iterator[T]:
    """The items at these positions."""
    if isinstance(rows, range):
        return islice(items, rows.start, rows.stop, rows.step)
    gaps = (index - before - 1 for before, index in zip(chain([-1], rows), rows, strict=False))
    return (next(islice(items, gap, None)) for gap in gaps)
