"""Writing tails: greedily, by sampling or by beam search. A finished row costs nothing further."""

import math
import random
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .mixture import MAX_TAIL_TOKENS, Mixture


class Written(NamedTuple):
    """A finished tail. `logprob` is the model's own, end marker included, whatever the temperature."""

    tokens: list[int]
    logprob: float


def decode(
    model: Mixture, sources: list[list[int]], *, latents: int, beams: int, temperature: float, seed: int
) -> list[list[Written]]:
    """For each source and each latent in turn, up to `beams` tails, best first.

    A tail that has not ended after MAX_TAIL_TOKENS is the model repeating itself, and is left out.
    """
    inputs = torch.arange(len(sources), device=model.latents.device).repeat_interleave(latents)
    vectors = model.latent_vectors()[:latents].repeat(len(sources), 1)
    steps = model.network.steps(model.network.encode(sources), inputs, vectors, model.shortlist)
    if beams > 1:
        return _beam_search(model, steps, len(inputs), beams)
    # A row's random numbers come from its own text, so that its neighbours in the batch change nothing.
    draws = [
        random.Random(f"{seed}/{k}/{source}") for source in sources for k in range(latents) if temperature
    ]
    return _single_path(model, steps, len(inputs), temperature, draws)


def _next_logprobs(model: Mixture, steps: Any, history: Tensor) -> Tensor:
    logprobs: Tensor = steps.step(history[:, -1]).log_softmax(-1, dtype=torch.float32)
    if history.shape[1] == 1:  # no empty tails
        logprobs[:, model.place_in_shortlist[model.network.end]] = -math.inf
    return logprobs


def _single_path(
    model: Mixture, steps: Any, count: int, temperature: float, draws: list[random.Random]
) -> list[list[Written]]:
    written: list[list[Written]] = [[] for _ in range(count)]
    rows = torch.arange(count, device=model.latents.device)
    history, totals = rows.new_full((count, 1), model.network.start), torch.zeros(count, device=rows.device)
    for _ in range(MAX_TAIL_TOKENS):
        logprobs = _next_logprobs(model, steps, history)
        if temperature:
            places = _sample(logprobs / temperature, [draws[row].random() for row in rows.tolist()])
        else:
            places = logprobs.argmax(-1, keepdim=True)
        totals = totals + logprobs.gather(1, places)[:, 0]
        history = torch.cat([history, model.shortlist[places]], dim=1)
        ended = history[:, -1] == model.network.end
        for row, tokens, total in zip(*(t[ended].tolist() for t in (rows, history, totals)), strict=True):
            written[row].append(Written(tokens[1:], total))
        going = (~ended).nonzero()[:, 0]
        if not len(going):
            break
        rows, history, totals = rows[going], history[going], totals[going]
        steps.keep(going)
    return written


def _sample(logits: Tensor, uniforms: list[float]) -> Tensor:
    cumulative = logits.softmax(-1).cumsum(-1)
    return torch.searchsorted(cumulative, (1 - cumulative.new_tensor(uniforms))[:, None] * cumulative[:, -1:])


def _beam_search(model: Mixture, steps: Any, count: int, beams: int) -> list[list[Written]]:
    written: list[list[Written]] = [[] for _ in range(count)]
    searches = list(range(count))  # the search that each row belongs to
    history = model.shortlist.new_full((count, 1), model.network.start)
    totals = torch.zeros(count, device=history.device)
    for _ in range(MAX_TAIL_TOKENS):
        # One more than the width, since one continuation of each row may be the end marker.
        logprobs = _next_logprobs(model, steps, history) + totals[:, None]
        best, places = logprobs.topk(min(beams + 1, logprobs.shape[1]))
        options: dict[int, list[tuple[float, int, int]]] = {}
        for row, (scores, tokens) in enumerate(
            zip(best.tolist(), model.shortlist[places].tolist(), strict=True)
        ):
            options.setdefault(searches[row], []).extend(
                zip(scores, [row] * len(tokens), tokens, strict=True)
            )
        pasts = history[:, 1:].tolist()
        going = [
            option
            for search, offered in options.items()
            for option in _advance(offered, written[search], pasts, beams, model.network.end)
        ]
        if not going:
            break
        scores, parents, tokens = (list(column) for column in zip(*going, strict=True))
        searches, totals, kept = (
            [searches[p] for p in parents],
            totals.new_tensor(scores),
            history.new_tensor(parents),
        )
        history = torch.cat([history[kept], history.new_tensor(tokens)[:, None]], dim=1)
        steps.keep(kept)
    return written


def _advance(
    options: list[tuple[float, int, int]],
    written: list[Written],
    pasts: list[list[int]],
    beams: int,
    end: int,
) -> list[tuple[float, int, int]]:
    """Move one search's best endings into `written`, and return the (score, row, token) that go on."""
    going: list[tuple[float, int, int]] = []
    for score, row, token in sorted(options, reverse=True):
        # Scores only fall, so an option below a full list's last tail can never enter it.
        if score <= (written[-1].logprob if len(written) == beams else -math.inf):
            break
        if token == end:
            written[:] = sorted([*written, Written([*pasts[row], end], score)], key=lambda w: -w.logprob)[
                :beams
            ]
        elif len(going) < beams:
            going.append((score, row, token))
    return going
