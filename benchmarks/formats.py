"""Each input format through the command and through Python, then each export and the report.

Run it with `python benchmarks/formats.py`. The job calls no model, so the time is that of starting, reading,
scheduling and writing. Every measurement is a whole process, and every result is checked.
"""

import gzip
import sys
from pathlib import Path

import polars as pl
import xlsxwriter
from harness import COMMAND, measure, scratch, show, show_headers

from nightmill import read_rows

SIZES = (5_000, 50_000)
SHARDS = 20
STEPS = 'async def count(row, ctx):\n    return {"length": len(row["text"])}\n'
THROUGH_PYTHON = "import sys, nightmill; nightmill.run('job.toml', {}, out=sys.argv[1], progress=False)"
FRAMES = {
    "Polars lazy frame": "__import__('polars').scan_parquet('in.parquet')",
    "pandas frame": "__import__('pandas').read_parquet('in.parquet')",
    "Hugging Face data set": "__import__('datasets').Dataset.from_parquet('in.parquet', cache_dir='hf')",
}


def write_inputs(folder: Path, table: pl.DataFrame) -> list[str]:
    table.write_csv(folder / "in.csv")
    table.write_csv(folder / "in.tsv", separator="\t")
    (folder / "in.csv.gz").write_bytes(gzip.compress((folder / "in.csv").read_bytes()))
    table.write_ndjson(folder / "in.jsonl")
    table.write_ndjson(folder / "in.jsonl.zst", compression="zstd")
    table.write_ipc(folder / "in.arrow")
    (folder / "in.shards").mkdir()
    for number, shard in enumerate(table.iter_slices(table.height // SHARDS)):
        shard.write_parquet(folder / "in.shards" / f"{number:02}.parquet")
    table.write_json(folder / "in.json")
    table.write_parquet(folder / "in.parquet")
    with xlsxwriter.Workbook(folder / "in.xlsx") as book:
        sheet = book.add_worksheet()
        for place, column in enumerate(table):
            sheet.write_column(0, place, [column.name, *column])
    return sorted(path.name for path in folder.glob("in.*"))


def timed(folder: Path, *command: str) -> float:
    return measure(command, folder, HF_HUB_OFFLINE="1").seconds


def time_formats(folder: Path, rows: int) -> dict[str, float]:
    texts = [f'Review {n}: the "kettle" boils, though it took {n % 97} days to arrive.' for n in range(rows)]
    table = pl.DataFrame({"id": [f"{n:07}" for n in range(rows)], "text": texts})
    expected = table.with_columns(length=pl.col("text").str.len_chars().cast(pl.Int64))
    (folder / "steps.py").write_text(STEPS)
    (folder / "job.toml").write_text('run = "steps.py:count"')
    seconds = {}
    ways = {}
    for name in write_inputs(folder, table):
        kind = name.removeprefix("in.")
        ways[f"{kind}, command"] = (COMMAND, "run", "job.toml", "--input", name, "--out")
        ways[f"{kind}, Python"] = (sys.executable, "-c", THROUGH_PYTHON.format(repr(name)))
    ways["standard input"] = ("sh", "-c", 'cat in.csv | "$0" run job.toml --input - --out "$1"', COMMAND)
    ways |= {kind: (sys.executable, "-c", THROUGH_PYTHON.format(code)) for kind, code in FRAMES.items()}
    for number, (way, command) in enumerate(ways.items()):
        out = f"run-{number}"
        seconds[way] = timed(folder, *command, out)
        assert pl.read_parquet(folder / out / "results.parquet", columns=expected.columns).equals(expected)
    for name in ("out.csv", "out.jsonl", "out.xlsx", "data-set"):
        seconds[f"export to {name.removeprefix('out.')}"] = timed(folder, COMMAND, "export", out, name)
        assert [row["text"] for row in read_rows(folder / name)] == texts
    chat = ("chat.jsonl", "--user", "text", "--assistant", "length")
    seconds["export as chat"] = timed(folder, COMMAND, "export", out, *chat)
    assert [row["messages"][0]["content"] for row in read_rows(folder / "chat.jsonl")] == texts
    seconds["report"] = timed(folder, COMMAND, "report", out)
    assert f"of {rows:,}" in (folder / out / "report.html").read_text(encoding="utf-8")
    return seconds


def main() -> None:
    columns = []
    for rows in SIZES:
        with scratch() as folder:
            columns.append(time_formats(folder, rows))
    show_headers("Work", *(f"Seconds for {rows:,} rows" for rows in SIZES))
    for work in columns[0]:
        show(work, *(f"{column[work]:.2f}" for column in columns))


if __name__ == "__main__":
    main()
