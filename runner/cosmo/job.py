"""The `generate` job: tails for an event, one a latent."""

import asyncio
import math
from dataclasses import dataclass
from typing import Any

from .. import Context, RowError, UsageError, job, unknown_name
from .paths import PathSettings, paths
from .people import Cast
from .relations import RELATIONS


@dataclass(frozen=True, kw_only=True)
class GenerateSettings(PathSettings):
    tails_per_latent: int = 1
    tail_temperature: float = 0.0  # `temperature` and `seed` are the language model's, in `populate`
    tail_seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.tails_per_latent <= self.beams:
            raise UsageError(f"tails_per_latent must be from 1 to the number of beams ({self.beams}).")
        if not 0 <= self.tail_temperature < math.inf:
            raise UsageError("tail_temperature must be 0 or more.")
        if self.tail_temperature and self.beams > 1:
            raise UsageError("Choose sampling (tail_temperature) or beam search (beams), not both.")


def relations_of(row: dict[str, Any], settings: GenerateSettings | None = None) -> list[str]:
    """The row's relation. Without one, all that the settings' weights were trained on, or ATOMIC's nine."""
    known = settings.cosmo.about["relations"] if settings else RELATIONS
    if relation := str(row.get("relation") or "").strip():
        spelling = {name.lower(): name for name in known}
        return [relation if relation in known else spelling.get(relation.lower(), relation)]
    return [name for name in RELATIONS if name in known] + [name for name in known if name not in RELATIONS]


def check_event(row: dict[str, Any], settings: GenerateSettings) -> None:
    if not isinstance(row["head"], str) or not row["head"].strip():
        raise UsageError("`head` must be an event in words, such as 'PersonX bakes a cake'.")
    known = settings.cosmo.about["relations"]
    for relation in relations_of(row, settings):
        if relation not in known:
            raise UsageError(unknown_name("relation", relation, known))


async def tails(ctx: Context[Any], head: str, relation: str) -> list[dict[str, Any]]:
    """One dict a tail. With `hops`, one an edge: it leads from `source`, at distance `hop` from the head."""
    settings: GenerateSettings = ctx.settings
    cast = Cast.of(head)
    found = await paths(
        ctx,
        cast.to_roles(" ".join(head.replace("___", "something").split())),
        relation,
        each=settings.tails_per_latent,
        temperature=settings.tail_temperature,
        seed=settings.tail_seed,
    )
    edges: dict[tuple[str, str], dict[str, Any]] = {}
    for path in found:
        clause, hop = path[-1], len(path) - 1
        edge = {
            "relation": relation,
            "latent": clause.latent,
            "tail": cast.to_names(clause.tail),
            "logprob": clause.logprob,
        }
        if settings.hops:
            edge |= {"hop": hop, "source": cast.to_names(clause.event) if hop else head}
        edges.setdefault((clause.event, clause.tail), edge)
    return list(edges.values())


def generate_columns(settings: GenerateSettings) -> dict[str, type]:
    edge = {"hop": int, "source": str} if settings.hops else {}
    return {"relation": str, "latent": int, "tail": str, "logprob": float, **edge}


@job(
    needs=["head"],
    optional=["relation"],
    adds=generate_columns,
    settings=GenerateSettings,
    check_row=check_event,
)
async def generate(row: dict[str, Any], ctx: Context[GenerateSettings]) -> list[dict[str, Any]]:
    found = await asyncio.gather(*(tails(ctx, row["head"], name) for name in relations_of(row, ctx.settings)))
    if not any(found):
        raise RowError("CosMo wrote no usable tail for this event.")
    return [tail for of_relation in found for tail in of_relation]
