"""What the pool costs apart from the network, and the default judge's start-up.

The network is a T5 of width 8 with Flan-T5's vocabulary. Each figure is the median of whole processes, each
with an empty store. Rates leave out the time that the same command takes for 200 rows.
"""

import itertools
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median

import polars as pl
from harness import COMMAND, WORDS, made_up_events, measure, scratch

from nightmill import weights_folder

ROUNDS, FEW = 3, 10
ENOUGH = 200  # rows for two workers to start
RELATIONS = ("xWant", "xNeed", "xAttr", "xEffect")
SAMPLING = ("--set", "temperature=1", "--set", "max_completion_tokens=16")
WORK = {
    "check": (12_000, ("check", "--model", "tiny", "--set", "method=zero-shot")),
    "prompts, 16 sampled tokens": (2_000, ("prompts", "--model", "tiny", *SAMPLING)),
}
MAKE_NETWORK = """
import sys, torch, transformers
torch.manual_seed(0)
sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
config = transformers.T5Config(**sizes, feed_forward_proj="gated-gelu", decoder_start_token_id=0)
transformers.T5ForConditionalGeneration(config).save_pretrained(sys.argv[1])
"""


def made_up_rows(count: int) -> pl.DataFrame:
    """No two rows share a head or a tail, so no answer comes from the store."""
    tails = (f"to see {' '.join(words)}" for words in itertools.product(WORDS, repeat=5))
    rows = zip(made_up_events(count), itertools.cycle(RELATIONS), tails)
    return pl.DataFrame(list(rows), ["head", "relation", "tail"], orient="row").with_columns(prompt="head")


def timed(folder: Path, count: int, arguments: tuple[str, ...]) -> float:
    made_up_rows(count).write_parquet(folder / "in.parquet")
    command = [COMMAND, "run", *arguments, "--input", "in.parquet", "--out", "out", "--cache", "store"]
    seconds = []
    for _ in range(ROUNDS):
        # A random network never ends its reply, and a row that was cut off makes the status 1.
        seconds.append(measure(command, folder, status=int(arguments[0] == "prompts")).seconds)
        status = pl.read_parquet(folder / "out/results.parquet")["status"]
        assert status.is_in(["ok", "truncated"]).sum() == count
        for used in ("out", "store"):
            shutil.rmtree(folder / used)
    return median(seconds)


def main() -> None:
    with scratch() as folder:
        subprocess.run([sys.executable, "-c", MAKE_NETWORK, folder / "tiny"], check=True, capture_output=True)
        shutil.copy(weights_folder("google/flan-t5-base") / "tokenizer.json", folder / "tiny")
        for name, (count, arguments) in WORK.items():
            short, long = (timed(folder, rows, arguments) for rows in (ENOUGH, count))
            print(f"{name}: {(count - ENOUGH) / (long - short):,.0f} rows a second")
        print(f"The default judge on {FEW} rows: {timed(folder, FEW, ('check',)):.2f} s")


if __name__ == "__main__":
    main()
