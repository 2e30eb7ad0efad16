"""`local` with a chat model: 64 rows behind a long instruction, against the same rows without it.

Run it with `python benchmarks/prefix.py [banking77.csv]`. The file has the columns `text` and `gold`, and
the instruction lists its labels. Without a file, the texts and 77 labels are made up.
"""

import csv
import itertools
import json
import random
import sys
import time
from pathlib import Path
from statistics import median

from harness import COMMAND, WORDS, measure, scratch, show, show_headers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, REPLY_TOKENS, TURNS = 64, 16, 3
SCHEMA = {"type": "object", "properties": {"label": {"type": "string"}}, "required": ["label"]}
WORK = {
    "replies": {"max_completion_tokens": REPLY_TOKENS},
    "replies with a schema": {"max_completion_tokens": REPLY_TOKENS, "schema": json.dumps(SCHEMA)},
    "scores": {"score": True},
}


def texts_and_labels(file: str | None) -> tuple[list[str], list[str]]:
    chance = random.Random(0)
    if not file:
        texts = [" ".join(chance.choices(WORDS, k=chance.randint(5, 25))) for _ in range(ROWS)]
        return texts, list(map("_".join, itertools.permutations(WORDS, 3)))[:77]
    with Path(file).open(newline="", encoding="utf-8") as lines:
        rows = list(csv.DictReader(lines))
    return [row["text"] for row in chance.sample(rows, ROWS)], sorted({row["gold"] for row in rows})


def prompts(texts: list[str], labels: list[str], prefixes: int) -> list[str]:
    """The texts behind none, one or several instructions. Each of those starts at another label."""
    listed = [", ".join(labels[start:] + labels[:start]) for start in range(prefixes)]
    instructions = [f"Answer with one of these labels: {one}.\n\n" for one in listed] or [""]
    return [instruction + text for text, instruction in zip(texts, itertools.cycle(instructions))]


def whole_command(asked: list[str]) -> tuple[float, float, float]:
    with scratch() as folder:
        (folder / "rows.json").write_text(json.dumps([{"prompt": prompt} for prompt in asked]))
        flags = ["--model", MODEL, "--set", f"max_tokens={REPLY_TOKENS}"]
        command = [COMMAND, "run", "prompts", "--input", "rows.json", "--out", "out", *flags]
        return measure(command, folder, status=1)  # replies are cut off, so that both sides write as much


def model_alone(texts: list[str], labels: list[str]) -> None:
    """CPU seconds on one thread. No prefix is left from an earlier batch."""
    import torch

    from nightmill import choose_precision
    from nightmill.backends.local.model import load
    from nightmill.backends.local.prefixes import Prefixes

    torch.set_num_threads(1)
    model = load("cpu", MODEL, choose_precision())

    @torch.inference_mode()
    def seconds(asked: list[str], settings: dict[str, object]) -> float:
        model.network._prefixes = Prefixes(model.network.model)
        second = ["yes", "no"] if "score" in settings else 0
        began = time.process_time()
        model([[[{"role": "user", "content": prompt}], second] for prompt in asked], **settings)
        return time.process_time() - began

    for name, settings in WORK.items():
        seconds(texts[:1], settings)  # the vocabulary and the grammar are made once
        none, one, four = (seconds(prompts(texts, labels, count), settings) for count in (0, 1, 4))
        show(name.capitalize(), f"{none:.2f}", f"{one:.2f} ({one / none:.2f} times)", f"{four:.2f}")


if __name__ == "__main__":
    data = texts_and_labels(sys.argv[1] if sys.argv[1:] else None)
    turns = [[whole_command(prompts(*data, count)) for count in (0, 1)] for _ in range(TURNS)]
    without, behind = (list(map(median, zip(*runs, strict=True))) for runs in zip(*turns, strict=True))
    show_headers("Work", "No instruction", "One instruction", "Four different ones")
    for unit, plain, long in zip(("seconds", "CPU seconds", "peak MB"), without, behind, strict=True):
        show(f"The command, {unit}", f"{plain:.1f}", f"{long:.1f} ({long / plain:.2f} times)", "")
    model_alone(*data)
