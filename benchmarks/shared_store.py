"""A fresh machine's start on a shared store with many answers. Usage: shared_store.py [ANSWERS...]"""

import json
import secrets
import sys

from harness import COMMAND, check_echoes, measure, scratch, serving, show, show_headers, write_prompts

from nightmill.store.shared.frames import chunks_of
from nightmill.store.shared.working_copy import WorkingCopy

SIZES = [int(answers) for answers in sys.argv[1:]] or [100_000, 1_000_000]


def fill(store: str, answers: int) -> None:
    """Replies of 300 bytes, in files of as many as a night's merging leaves."""
    copy = WorkingCopy(store)
    for _ in range(answers // 10_000):
        values = (
            json.dumps({"model": "m", "value": {"text": secrets.token_hex(130)}}) for _ in range(10_000)
        )
        copy.publisher.add(chunks_of((secrets.token_hex(26), 0.0, value.encode()) for value in values))
        copy.publisher.publish()
    copy.close()


def main() -> None:
    show_headers("Stored answers", "Seconds for a run of one row", "CPU seconds", "Peak MB")
    for answers in SIZES:
        with serving(0) as server, scratch() as folder:
            fill(store := f"file://{folder}/cache", answers)
            write_prompts(folder / "in.jsonl", 1)
            flags = ["--input", "in.jsonl", "--out", "out", "--cache", store, *server.flags]
            run = measure([COMMAND, "run", "prompts", *flags], folder)
            check_echoes(folder / "out/results.parquet", 1)
        show(f"{answers:,}", f"{run.seconds:.1f}", f"{run.cpu:.1f}", f"{run.megabytes:.0f}")


if __name__ == "__main__":
    main()
