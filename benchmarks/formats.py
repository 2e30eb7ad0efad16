"""Each input format through the command and through Python, then each export and the report.

Run it with `python benchmarks/formats.py`. The job calls no model, so the time is that of starting, reading,
scheduling and writing. Every measurement is a whole process, and every result is checked.
"""

import gzip
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
import xlsxwriter

from nightmill import read_rows

SIZES = (5_000, 50_000)
COMMAND = str(Path(sys.executable).with_name("nightmill"))
STEPS = 'async def count(row, ctx):\n    return {"length": len(row["text"])}\n'
THROUGH_PYTHON = (
    "import sys, nightmill; nightmill.run('job.toml', sys.argv[1], out=sys.argv[2], progress=False)"
)


def write_inputs(folder: Path, table: pl.DataFrame) -> list[str]:
    table.write_csv(folder / "in.csv")
    table.write_csv(folder / "in.tsv", separator="\t")
    (folder / "in.csv.gz").write_bytes(gzip.compress((folder / "in.csv").read_bytes()))
    table.write_ndjson(folder / "in.jsonl")
    table.write_json(folder / "in.json")
    table.write_parquet(folder / "in.parquet")
    with xlsxwriter.Workbook(folder / "in.xlsx") as book:
        sheet = book.add_worksheet()
        for place, column in enumerate(table):
            sheet.write_column(0, place, [column.name, *column])
    return sorted(path.name for path in folder.glob("in.*"))


def timed(folder: Path, *command: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def measure(folder: Path, rows: int) -> dict[str, float]:
    texts = [f'Review {n}: the "kettle" boils, though it took {n % 97} days to arrive.' for n in range(rows)]
    table = pl.DataFrame({"id": [f"{n:07}" for n in range(rows)], "text": texts})
    expected = table.with_columns(length=pl.col("text").str.len_chars().cast(pl.Int64))
    (folder / "steps.py").write_text(STEPS)
    (folder / "job.toml").write_text('run = "steps.py:count"')
    seconds = {}
    for name in write_inputs(folder, table):
        ways = {
            "command": (COMMAND, "run", "job.toml", "--input", name, "--out"),
            "Python": (sys.executable, "-c", THROUGH_PYTHON, name),
        }
        for way, command in ways.items():
            out = f"{way}-{name}"
            seconds[f"{name.removeprefix('in.')}, {way}"] = timed(folder, *command, out)
            assert pl.read_parquet(folder / out / "results.parquet", columns=expected.columns).equals(
                expected
            )
    for kind in ("csv", "jsonl", "xlsx"):
        seconds[f"export to {kind}"] = timed(folder, COMMAND, "export", out, f"out.{kind}")
        assert [row["text"] for row in read_rows(folder / f"out.{kind}")] == texts
    seconds["report"] = timed(folder, COMMAND, "report", out)
    assert f"of {rows:,}" in (folder / out / "report.html").read_text(encoding="utf-8")
    return seconds


def main() -> None:
    columns = []
    for rows in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            columns.append(measure(Path(folder), rows))
    print("| Seconds |", " | ".join(f"{rows:,} rows" for rows in SIZES), "|")
    print("| --- " * (1 + len(SIZES)) + "|")
    for work in columns[0]:
        print(f"| {work} |", " | ".join(f"{column[work]:.2f}" for column in columns), "|")


if __name__ == "__main__":
    main()
