"""How fast all but the network is when batches are as large as a GPU's. It needs no GPU.

A fast card can only be kept as busy as Python feeds it. `check` runs its real worker on a T5 of width 8 with
a dozen words. For `generate`, a stand-in gives five tails an input at once, so that only the driver is timed.
Each rate is from the median of whole processes with one worker, less the time that ten rows take.
"""

import json
import subprocess
import sys
from statistics import median

import polars as pl
from harness import HERE, made_up_events, measure, scratch, show, show_headers
from pool import FEW, ROUNDS, made_up_rows

BATCH_SIZES = (512, 8192)
MAKE_NETWORK = """
import sys, tokenizers, torch, transformers
torch.manual_seed(0)
words = "<pad> </s> <unk> Yes No True False A B C D E".split()
sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 1, "vocab_size": len(words)}
config = transformers.T5Config(**sizes, decoder_start_token_id=0)
transformers.T5ForConditionalGeneration(config).save_pretrained(sys.argv[1])
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(words, range(99))), "<unk>"))
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer.save(sys.argv[1] + "/tokenizer.json")
"""
COMMAND_WITH_BATCHES = """
import sys
from nightmill.cli.main import main
from nightmill.commonsense.cosmo import models
from nightmill.pool.batching import BatchSizer
size, begin = int(sys.argv.pop(1)), BatchSizer.__init__
BatchSizer.__init__ = lambda sizer, _: begin(sizer, size)
models._LOADERS["cosmo"] = "gpu_batches:load_stand_in", "stand-in"
main()
"""


def load_stand_in(**_: object) -> object:
    def write(batch: list[list[str]], **_: object) -> list:
        return [[[k, f"to see {head[-12:]} {k}", -3.0 - k, 5] for k in range(5)] for head, _ in batch]

    return write


def rate(rows: pl.DataFrame, size: int, counted: str, *arguments: str) -> float:
    """How many of what metrics.json counts under this name the command does a second."""
    found = []
    for some in (rows.head(FEW), rows):
        runs = []
        for _ in range(ROUNDS):
            with scratch() as run:
                some.write_parquet(run / "in.parquet")
                command = [sys.executable, "-c", COMMAND_WITH_BATCHES, size, "run", *arguments]
                command += ["--input", "in.parquet", "--out", "out", "--workers", 1]
                runs.append(measure(command, run, OMP_NUM_THREADS="1", PYTHONPATH=str(HERE)).seconds)
                count = json.loads((run / "out/metrics.json").read_text())[counted]
        found.append((count, median(runs)))
    (few, short), (many, long) = found
    return (many - few) / (long - short)


def main() -> None:
    show_headers("Calls a batch", "`check`, prompts a second", "`generate`, inputs a second")
    triples, events = made_up_rows(20_000).drop("prompt"), pl.DataFrame({"head": made_up_events(10_000)})
    with scratch() as folder:
        subprocess.run([sys.executable, "-c", MAKE_NETWORK, folder], check=True, capture_output=True)
        for size in BATCH_SIZES:
            checking = rate(
                triples, size, "requests", "check", "--model", str(folder), "--set", "method=zero-shot"
            )
            generating = rate(events, size, "computed", "generate", "--set", "weights=small")
            show(f"{size:,}", f"{checking:,.0f}", f"{generating:,.0f}")


if __name__ == "__main__":
    main()
