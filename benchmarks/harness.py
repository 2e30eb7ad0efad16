"""What the benchmarks share: a server, inputs, the measuring of a whole process, and Markdown tables."""

import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl

HERE = Path(__file__).resolve().parent
COMMAND = str(Path(sys.executable).with_name("nightmill"))
WORDS = ["river", "cloud", "engine", "paper", "winter", "garden", "signal", "market", "letter", "bridge"]
# A child's peak memory starts at that of its parent, so a small process starts and measures each command.
LAUNCHER = """
import os, sys, time
began, output = time.perf_counter(), [(os.POSIX_SPAWN_DUP2, 2, 1)]
_, ending, usage = os.wait4(os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=output), 0)
print(time.perf_counter() - began, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
sys.exit(os.waitstatus_to_exitcode(ending))
"""

sys.path.append(str(HERE.parent / "tests"))  # for their fake servers and simulations


class Measured(NamedTuple):
    seconds: float
    cpu: float
    megabytes: float


Lines = dict[str, list[Measured]]  # by the name of the work: through the command, and perhaps through Python


class Server(NamedTuple):
    url: str

    @property
    def options(self) -> dict[str, str]:
        return {"backend": "openai", "model": "gpt-6-luna", "base_url": self.url}

    @property
    def flags(self) -> list[str]:
        return as_flags(self.options)

    def counts(self) -> dict[str, int]:
        """Since the last call."""
        with urllib.request.urlopen(self.url) as reply:
            return {"answered": 0, "refused": 0, **json.load(reply)}


@contextmanager
def serving(*arguments: object) -> Iterator[Server]:
    with subprocess.Popen(
        [sys.executable, HERE / "server.py", *map(str, arguments)], stdout=subprocess.PIPE
    ) as process:
        try:
            yield Server(f"http://127.0.0.1:{int(process.stdout.readline())}/v1")
        finally:
            process.kill()


@contextmanager
def scratch() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


def measure(command: Sequence[object], folder: Path, status: int = 0, **environment: str) -> Measured:
    keys = {"OPENAI_API_KEY": "none", "GEMINI_API_KEY": "none"}
    variables = {**os.environ, **keys, "NIGHTMILL_CACHE": "cache", **environment}
    with (folder / "said.txt").open("w") as said:
        launcher = [sys.executable, "-S", "-c", LAUNCHER, *map(str, command)]
        process = subprocess.run(launcher, cwd=folder, stdout=subprocess.PIPE, stderr=said, env=variables)
    assert process.returncode == status, (folder / "said.txt").read_text()[-3000:]
    return Measured(*map(float, process.stdout.split()))


def as_flags(options: dict[str, Any]) -> list[str]:
    """The command's flags for these keywords of `nightmill.run`."""
    flags = []
    for name, value in options.items():
        flag = "--set" if name == "settings" else f"--{name.replace('_', '-')}"
        if isinstance(value, dict):
            for key, one in value.items():
                flags.append(f"{flag}={key}={','.join(one) if isinstance(one, list) else one}")
        else:
            flags.append(flag if value is True else f"{flag}={value}")
    return flags


def both_ways(job: str, source: str | None, verb: str = "run", **options: Any) -> list[list[str]]:
    """The same run as a command, and as a Python program."""
    command = [COMMAND, verb, job, *(["--input", source] if source else []), *as_flags(options)]
    program = f"import nightmill; result = nightmill.{verb}({job!r}, {source!r}, **{options!r})"
    return [command, [sys.executable, "-c", program]]


def run_both_ways(
    folder: Path, job: str, source: str | None, rows: int | None, holds: str = "TRUE", **options: Any
) -> list[Measured]:
    """Each starts without the folders `out` and `cache`. A store of another name is kept."""
    measured = []
    for program in both_ways(job, source, out="out", **options):
        for used in ("out", "cache"):
            shutil.rmtree(folder / used, ignore_errors=True)
        measured.append(measure(program, folder))
        check_rows(folder / "out", rows, holds)
    return measured


def show(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def show_headers(*headers: str) -> None:
    print()
    show(*headers)
    show(*["---"] * len(headers))


def show_size_headers() -> None:
    seconds = "Seconds, command", "Seconds, Python", "Ten times as many: command", "Python"
    show_headers("Work", "Count", *seconds, "CPU ms for one more", "Peak MB")


def show_two_sizes(timed: Callable[[int], Lines], count: int) -> None:
    """The last two cells are the command's: its CPU time with start-up aside, and its larger run's memory."""
    few, many = timed(count), timed(10 * count)
    for name in few:
        both = ([*(f"{one.seconds:.1f}" for one in runs), ""][:2] for runs in (few[name], many[name]))
        small, large = few[name][0], many[name][0]
        further = max(0, 1000 * (large.cpu - small.cpu) / (9 * count))
        show(name, f"{count:,}", *itertools.chain(*both), f"{further:,.2f}", f"{large.megabytes:.0f}")


def write_prompts(path: Path, count: int, words: int = 15) -> None:
    chance = random.Random(count)
    with path.open("w") as file:
        for number in range(count):
            print(json.dumps({"prompt": f"{number}: {' '.join(chance.choices(WORDS, k=words))}"}), file=file)


def made_up_events(count: int) -> list[str]:
    events = itertools.product(range(2, 100), ("paints", "photographs", "describes"), WORDS, WORDS)
    chosen = itertools.islice(events, count)
    return [f"PersonX {verb} {many} {one}s near the {other}" for many, verb, one, other in chosen]


def check_rows(run: Path, rows: int | None, holds: str) -> None:
    """That all rows are ok and meet a condition in SQL, and their number if it is known."""
    table = pl.read_parquet(run / "results.parquet")
    assert (
        0 < table.filter(pl.sql_expr(holds), status="ok").height == table.height == (rows or table.height)
    ), table


def check_echoes(results: Path, count: int, numbered: str = "prompt") -> None:
    in_place = pl.col(numbered).str.split(":").list.first().cast(int) == pl.int_range(pl.len())
    right = in_place & (pl.col("response") == "echo " + pl.col("prompt"))
    assert pl.scan_parquet(results).select(right.sum(), pl.len()).collect().row(0) == (count, count)
