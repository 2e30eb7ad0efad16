"""`check` on the local backend against a batched transformers loop, and the time of metrics.

Run it with `python benchmarks/check.py`. Both sides are whole processes with every core, on the same prompts.
"""

import itertools
import json
import random
import sys
import time
from functools import cache
from pathlib import Path

from harness import COMMAND, measure, scratch, show, show_headers

MODEL = "google/flan-t5-base"
SIZES, BATCH = (60, 600), 32


def transformers_loop(folder: str, precision: str, prompts_file: str, odds_file: str) -> None:
    """The peer: one forward pass for each batch of prompts, sorted by length. Writes log-odds of a yes."""
    import torch
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=getattr(torch, precision)).eval()

    @cache
    def first_tokens(word: str) -> list[int]:
        return [tokenizer.encode(form)[0] for form in (word, word.lower())]

    asked = json.loads(Path(prompts_file).read_text())
    ordered, odds = sorted(asked, key=len), {}
    with torch.inference_mode():
        for start in range(0, len(ordered), BATCH):
            batch = ordered[start : start + BATCH]
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            logits = model(**inputs, decoder_input_ids=torch.zeros(len(batch), 1, dtype=torch.long)).logits
            for prompt, row in zip(batch, logits[:, 0].float(), strict=True):
                yes, no = (row[first_tokens(word)].logsumexp(0) for word in asked[prompt])
                odds[prompt] = float(yes - no)
    Path(odds_file).write_text(json.dumps(odds))


def run_check(folder: Path, name: str, triples: list[dict[str, object]], *flags: object) -> float:
    (folder / f"{name}.json").write_text(json.dumps(triples))
    places = ["--input", folder / f"{name}.json", "--out", folder / name, "--cache", folder / f"{name}-store"]
    return measure([COMMAND, "run", "check", *places, "--set", "constraints=none", *flags], folder).seconds


def made_up_triples(count: int) -> list[dict[str, object]]:
    from nightmill.commonsense.checker.chains import worked_examples

    parts = zip(*(item["triple"] for item in worked_examples()["chains"]), strict=True)
    every = list(itertools.product(*(sorted(set(part)) for part in parts)))
    return [
        {"head": head, "relation": relation, "tail": tail, "label": number % 2}
        for number, (head, relation, tail) in enumerate(random.Random(count).sample(every, count))
    ]


def against_transformers(folder: Path, count: int) -> None:
    from nightmill import choose_precision, read_results, weights_folder
    from nightmill.commonsense.checker.prompts import zero_shot
    from nightmill.commonsense.checker.rules import load_rules
    from nightmill.commonsense.checker.wording import make_triple

    rules, triples, weights = load_rules(), made_up_triples(count), weights_folder(MODEL)
    ours = run_check(folder, f"local-{count}", triples, "--model", MODEL, "--set", "method=zero-shot")
    asked, odds = {}, {}
    for row in read_results(folder / f"local-{count}").iter_rows(named=True):
        for number, design in rules.designs.items():
            prompt = zero_shot(design, make_triple(rules, row["head"], row["relation"], row["tail"]))
            asked[prompt], odds[prompt] = design.answers, json.loads(row["answers"])[f"design {number}"]
    (folder / "prompts.json").write_text(json.dumps(asked))
    # float32 is what transformers loads unless told. It would take minutes at the larger size.
    for precision in dict.fromkeys(["float32"] * (count == SIZES[0]) + [choose_precision()]):
        peer = [sys.executable, Path(__file__).resolve(), weights, precision, "prompts.json", "odds.json"]
        theirs = measure(peer, folder).seconds
        their_odds = json.loads((folder / "odds.json").read_text())
        gaps = [abs(value - odds[prompt]) for prompt, value in their_odds.items()]
        gap = sum(gaps) / len(gaps)
        assert gap < 0.1, f"the two sides disagree by {gap} in log-odds"
        show(
            f"{len(asked):,}", f"{ours:.1f}", f"{theirs:.1f}", precision, f"{theirs / ours:.1f}", f"{gap:.3f}"
        )


def metrics(folder: Path) -> None:
    from nightmill import read_results
    from nightmill.commonsense.checker.metrics import check_metrics
    from nightmill.commonsense.checker.settings import CheckSettings

    for count in (100_000, 1_000_000):
        table = read_results(folder / f"local-{SIZES[0]}").sample(count, with_replacement=True, seed=0)
        start = time.perf_counter()
        assert check_metrics(table.lazy(), CheckSettings())["labelled"] == count
        print(f"metrics with bootstrap intervals: {count} triples in {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    if sys.argv[1:]:
        transformers_loop(*sys.argv[1:])
    else:
        show_headers(
            "Prompts", "nightmill, seconds", "transformers", "Its precision", "Ratio", "Gap in log-odds"
        )
        with scratch() as place:
            for size in SIZES:
                against_transformers(place, size)
            print()
            metrics(place)
