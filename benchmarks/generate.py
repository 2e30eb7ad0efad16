"""CosMo's speed: greedy `generate` against batched transformers `generate`.

    python benchmarks/generate.py      (needs the public data)

Decoding is compared on a GPU if there is one, and else on one thread, start-up aside, with the same weights
and inputs. transformers gets the merged adapter, the latents and the output shortlist, and one row a latent,
so it writes the same tails.
"""

import random
import time
from collections.abc import Callable

import torch
from harness import show, show_headers
from transformers import AutoModelForSeq2SeqLM

import nightmill
from nightmill.commonsense.cosmo import worker
from nightmill.commonsense.cosmo.diversity import averaged, quality
from nightmill.commonsense.cosmo.mixture import MAX_TAIL_TOKENS
from nightmill.commonsense.cosmo.triples import Group, load_groups
from nightmill.commonsense.cosmo.weights import locate
from nightmill.models.tensors import load_quietly, pad

ON_GPU = torch.cuda.is_available()
DEVICE, CLOCK = ("cuda:0", time.perf_counter) if ON_GPU else ("cpu", time.process_time)
BATCH_SIZES = (512, 2048, 4096) if ON_GPU else (16, 48)  # each side is timed at all, and keeps its best
INPUTS = BATCH_SIZES[-1]
WEIGHTS = locate("small", "cosmo")
Writer = Callable[[list[list[str]]], list[dict[int, str]]]  # [head, relation] -> {latent: tail}


def ours(precision: str) -> Writer:
    predict = worker.load(DEVICE, str(WEIGHTS), untrained=False, precision=precision)
    greedy = {"task": "write", "latents": 5, "beams": 1, "temperature": 0, "seed": 0}
    return lambda batch: [{latent: tail for latent, tail, *_ in found} for found in predict(batch, **greedy)]


def theirs(precision: str) -> Writer:
    cosmo = worker.load_mixture(WEIGHTS)
    model = load_quietly(AutoModelForSeq2SeqLM, nightmill.weights_folder(cosmo.about["base"]))
    model.load_state_dict(cosmo.network.state_dict(), strict=False)
    model.to(DEVICE, getattr(torch, precision))
    latents, end = cosmo.latent_vectors().to(DEVICE, model.dtype), cosmo.network.end
    unlisted = torch.where(cosmo.place_in_shortlist < 0, -torch.inf, 0).to(DEVICE)
    model.decoder.register_forward_pre_hook(
        lambda decoder, args, given: (
            args,
            given
            | {
                "input_ids": None,
                "inputs_embeds": decoder.embed_tokens(given["input_ids"])
                + latents.repeat(len(given["input_ids"]) // len(latents), 1)[:, None],
            },
        ),
        with_kwargs=True,
    )

    def write(batch: list[list[str]]) -> list[dict[int, str]]:
        sources = [cosmo.source_tokens(*each) for each in batch for _ in latents]
        ids, present = pad(sources, model.device)
        written = model.generate(
            input_ids=ids,
            attention_mask=present.long(),
            min_new_tokens=1,
            max_new_tokens=MAX_TAIL_TOKENS,
            logits_processor=[lambda _, scores: scores + unlisted],
        )
        return [
            {latent: cosmo.tail_text(row, relation) for latent, row in enumerate(rows.tolist()) if end in row}
            for (_, relation), rows in zip(batch, written.cpu().split(len(latents)), strict=True)
        ]

    return write


@torch.inference_mode()
def timed(write: Writer, inputs: list[list[str]]) -> tuple[float, list[dict[int, str]]]:
    """Inputs a second at the best batch size, and the tails."""
    write(inputs[:2])
    seconds = []
    for size in BATCH_SIZES:
        started = CLOCK()
        written = [found for n in range(0, len(inputs), size) for found in write(inputs[n : n + size])]
        seconds.append(CLOCK() - started)
    return len(inputs) / min(seconds), written


def compare_decoding(held_out: list[Group]) -> None:
    groups = sorted(random.Random(0).sample(held_out, INPUTS), key=lambda group: len(group.head))
    inputs = [[head, relation] for head, relation, _ in groups]
    precisions = dict.fromkeys(["float32", nightmill.choose_precision()])
    results = {
        (name, precision): timed(make(precision), inputs)
        for name, make in (("transformers", theirs), ("nightmill", ours))
        for precision in precisions
    }
    _, reference = results["transformers", "float32"]
    print(f"generate, weights=small: {INPUTS} held-out inputs, 5 latents, greedy, on {DEVICE}")
    rates = "nightmill, inputs a second", "transformers", "Ratio"
    show_headers("Precision", *rates, "Tails that differ from transformers' in float32", "BLEU precision")
    for precision in precisions:
        (rate, written), (their_rate, _) = results["nightmill", precision], results["transformers", precision]
        differ = sum(a.get(k) != b.get(k) for a, b in zip(written, reference, strict=True) for k in range(5))
        scores = averaged([quality([*w.values()], g.tails) for w, g in zip(written, groups, strict=True)])
        speeds = (f"{one:.1f}" for one in (rate, their_rate, rate / their_rate))
        show(precision, *speeds, f"{differ} of {5 * INPUTS}", scores["precision"])


def main() -> None:
    torch.set_num_threads(1)
    compare_decoding(load_groups(None)[1])


if __name__ == "__main__":
    main()
