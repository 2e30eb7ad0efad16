"""Finding the rows whose embedding is near that of an earlier row."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from msgspec import Meta

if TYPE_CHECKING:
    import numpy as np
    import polars as pl

DUPLICATE_OF = "duplicate_of"

Similarity = Annotated[float, Meta(gt=0, le=1)]

_BLOCK = 1024  # rows that are compared with each other in one product
_MOST_EXACT = 20_000  # up to here, comparing every pair takes a few seconds
# Beyond that the vectors are clustered, and each is looked for in its nearest clusters.
_CLUSTERS_SEARCHED = 12
_TRAINING_ROWS_PER_CLUSTER = 40  # faiss asks for 39
_ROUNDING = 1e-5  # in float32, a vector's similarity to itself may be just under 1


def duplicate_of(table: "pl.LazyFrame", column: str, similarity: float) -> "pl.Series":
    """For each row, the position of a kept earlier row that is at least this similar. Null if it is kept."""
    import numpy as np
    import polars as pl

    from ..tables.frames import named

    vectors = table.select(named(column).alias("vector"))
    is_ok = table.select(pl.col("status") == "ok").collect().to_series()
    usable = is_ok & vectors.select(pl.col("vector").is_not_null()).collect().to_series()
    found = np.full(len(usable), -1)
    if usable.any():
        index, least = _empty_index(vectors, usable), similarity - _ROUNDING
        for positions, block in _blocks(vectors, usable):
            nearness, nearest = (one[:, 0] for one in index.search(block, 1))
            originals = np.where(nearness >= least, nearest, -1)
            is_near = np.triu(block @ block.T >= least, 1)
            for row in np.flatnonzero(is_near.any(axis=1)):
                if originals[row] < 0:
                    originals[is_near[row] & (originals < 0)] = positions[row]
            index.add_with_ids(block[originals < 0], positions[originals < 0])
            found[positions] = originals
    return pl.Series(found).replace(-1, None)


def _empty_index(vectors: "pl.LazyFrame", usable: "pl.Series") -> Any:
    import faiss
    import numpy as np

    count, size = int(usable.sum()), next(_blocks(vectors, usable))[1].shape[1]
    if count <= _MOST_EXACT:
        return faiss.index_factory(size, "IDMap,Flat", faiss.METRIC_INNER_PRODUCT)
    clusters = int(min(3 * math.sqrt(count), count / _TRAINING_ROWS_PER_CLUSTER))
    index = faiss.index_factory(size, f"IVF{clusters},Flat", faiss.METRIC_INNER_PRODUCT)
    step = count // (clusters * _TRAINING_ROWS_PER_CLUSTER)
    index.train(np.concatenate([block[::step].copy() for _, block in _blocks(vectors, usable)]))
    faiss.extract_index_ivf(index).nprobe = _CLUSTERS_SEARCHED
    return index


def _blocks(vectors: "pl.LazyFrame", usable: "pl.Series") -> Iterator[tuple["np.ndarray", "np.ndarray"]]:
    """The usable rows' positions, and their vectors at unit length."""
    import numpy as np

    start = 0
    for frame in vectors.collect_batches(chunk_size=_BLOCK):
        wanted = usable[start : start + frame.height]
        if wanted.any():
            block = np.stack(list(frame.to_series().filter(wanted).to_numpy()))
            lengths = np.linalg.norm(block, axis=1, keepdims=True)
            yield start + np.flatnonzero(wanted.to_numpy()), block / np.where(lengths, lengths, 1)
        start += frame.height
