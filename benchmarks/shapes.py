"""Time and peak memory on work of unusual shapes, each small and ten times as large.

Usage: shapes.py [ROWS], where ROWS is the smaller count of the last line, with repeated prompts.
"""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

from harness import (
    COMMAND,
    Measured,
    Server,
    check_echoes,
    check_rows,
    measure,
    scratch,
    serving,
    show,
    show_headers,
    write_prompts,
)

from nightmill.store.database import Database

REPEATED_ROWS = int(sys.argv[1]) if sys.argv[1:] else 100_000
SLOW_FIRST_ROW = """
import asyncio

ended, others_done = 0, asyncio.Event()

async def answer(row, ctx):
    global ended
    if row["prompt"].startswith("0:"):
        await others_done.wait()
    reply = await ctx.ask(row["prompt"])
    ended += 1
    if ended == {rows} - 1:
        others_done.set()
    return dict(response=reply.text)
"""


def echoing(
    server: Server, folder: Path, rows: int, job: str = "prompts", source: str = "in.jsonl"
) -> Measured:
    measured = measure([COMMAND, "run", job, "--input", source, "--out", "out", *server.flags], folder)
    check_echoes(folder / "out/results.parquet", rows)
    return measured


def long_rows(server: Server, folder: Path, rows: int) -> Measured:
    write_prompts(folder / "in.jsonl", rows, 4_500)
    return echoing(server, folder, rows)


def wide_rows(server: Server, folder: Path, rows: int) -> Measured:
    with (folder / "in.jsonl").open("w") as file:
        for row in range(rows):
            cells = {f"column {n}": f"cell {row + n}" for n in range(500)}
            print(json.dumps({"prompt": f"{row}: hello", **cells}), file=file)
    return echoing(server, folder, rows)


def sparse_rows(server: Server, folder: Path, rows: int) -> Measured:
    with (folder / "in.jsonl").open("w") as file:
        for row in range(rows):
            print(json.dumps({"prompt": f"{row}: hello", f"key {row}": "cell"}), file=file)
    return echoing(server, folder, rows)


def shards(server: Server, folder: Path, count: int) -> Measured:
    (folder / "shards").mkdir()
    for shard in range(count):
        lines = (f"{row}: hello\n" for row in range(20 * shard, 20 * (shard + 1)))
        (folder / f"shards/{shard:06}.csv").write_text("".join(["prompt\n", *lines]))
    return echoing(server, folder, 20 * count, source="shards")


def documents(server: Server, folder: Path, count: int) -> Measured:
    (folder / "documents").mkdir()
    for number in range(count):
        (folder / f"documents/{number:06}.txt").write_text(f"{number}: {'word ' * 1000}end")
    flags = ["--input", "documents", "--column", "prompt=text", "--out", "out", *server.flags]
    measured = measure([COMMAND, "run", "prompts", *flags], folder)
    check_rows(folder / "out", count, "response = 'echo ' || text")
    return measured


def many_outputs(server: Server, folder: Path, rows: int) -> Measured:
    write_prompts(folder / "in.jsonl", rows)
    command = [COMMAND, "run", "prompts", "--input", "in.jsonl", "--out", "out", "--set", "n=200"]
    measured = measure([*command, *server.flags], folder)
    assert server.counts()["answered"] == 200 * rows
    check_rows(folder / "out", 200 * rows, "response = 'echo ' || prompt")
    return measured


def slow_row(server: Server, folder: Path, rows: int) -> Measured:
    write_prompts(folder / "in.jsonl", rows)
    (folder / "steps.py").write_text(SLOW_FIRST_ROW.format(rows=rows))
    (folder / "job.toml").write_text('run = "steps.py:answer"')
    return echoing(server, folder, rows, "job.toml")


def repeated_prompts(server: Server, folder: Path, rows: int) -> Measured:
    with (folder / "in.csv").open("w") as file:
        print("id,prompt", file=file)
        file.writelines(f"{row},What is the square of {row % 1000}?\n" for row in range(rows))
    command = [COMMAND, "run", "prompts", "--input", "in.csv", "--out", "out", "--set", "temperature=0"]
    measured = measure([*command, *server.flags], folder)
    assert server.counts()["answered"] == 1000
    check_echoes(folder / "out/results.parquet", rows, numbered="id")
    return measured


def large_store(server: Server, folder: Path, answers: int) -> Measured:
    fill(folder / "cache", answers)
    write_prompts(folder / "in.jsonl", 30_000)
    return echoing(server, folder, 30_000)


def fill(store: Path, answers: int) -> None:
    """In the keys' order, which is the quick way to fill an index."""
    value = json.dumps({"model": "other", "value": {"text": "word " * 20}}).encode()
    with Database(store) as database:
        for start in range(0, answers, 100_000):
            places = (n * 2**64 // answers for n in range(start, min(answers, start + 100_000)))
            database.write_many([(f"{place:016x}{os.urandom(8).hex()}", value) for place in places])


SHAPES: dict[str, tuple[Callable[[Server, Path, int], Measured], int]] = {
    "Rows with a 30 kB prompt and as long a reply": (long_rows, 1_000),
    "Rows of 500 columns": (wide_rows, 1_000),
    "Rows that each have a key of their own": (sparse_rows, 1_500),
    "CSV shards of 20 rows": (shards, 200),
    "Documents of 5 kB in a folder": (documents, 2_000),
    "Rows with 200 samples each": (many_outputs, 50),
    "Rows, of which the first ends last": (slow_row, 5_000),
    "Answers in the store before a run of 30,000 rows": (large_store, 300_000),
    "Rows that repeat 1,000 prompts at temperature 0": (repeated_prompts, REPEATED_ROWS),
}


def main() -> None:
    show_headers("Work", "Count", "Seconds", "Peak MB", "Ten times as many: seconds", "Peak MB")
    for name, (work, count) in SHAPES.items():
        cells = [name, f"{count:,}"]
        for size in (count, 10 * count):
            with serving(0) as server, scratch() as folder:
                measured = work(server, folder, size)
            cells += [f"{measured.seconds:.1f}", f"{measured.megabytes:.0f}"]
        show(*cells)


if __name__ == "__main__":
    main()
