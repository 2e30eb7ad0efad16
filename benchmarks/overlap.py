"""`populate` with a remote judge, against each of its halves alone.

Usage: overlap.py [WEIGHTS EVENTS CORES]. The server is set to match the pool, which is the hardest case.
The faster the pool, as with the small weights, the more the driver's own work shows.
"""

import sys

import polars as pl
from harness import COMMAND, made_up_events, measure, scratch, serving, show, show_headers

from nightmill.models.hardware import usable_cores

CONCURRENCY = 200


def compare(weights: str, events: int, cores: int) -> None:
    with scratch() as folder:
        pl.DataFrame({"head": made_up_events(events)}).write_csv(folder / "in.csv")

        def seconds(job: str, out: str, cache: str, *flags: object) -> float:
            command = [COMMAND, "run", job, "--input", "in.csv", "--out", out, "--cache", cache, *flags]
            return measure(
                [*command, "--workers", cores, "--set", f"weights={weights}"], folder, OMP_NUM_THREADS="1"
            ).seconds

        generating = seconds("generate", "tails", "halves")
        triples = pl.read_parquet(folder / "tails/results.parquet").height
        with serving(0.8 * generating * CONCURRENCY / triples) as server:
            flags = [*server.flags, "--concurrency", CONCURRENCY, "--set", "design=1"]
            judging = seconds("populate", "judged", "halves", *flags)  # its tails are stored
            both = seconds("populate", "both", "fresh", *flags)
        table = pl.read_parquet(folder / "both/results.parquet")
        assert table["head"].n_unique() == events
        assert table["baseline"].all()
    times = (f"{one:.1f}" for one in (generating, judging, both))
    show(weights, cores, f"{events:,}", *times, f"{both / max(generating, judging):.2f}")


if __name__ == "__main__":
    halves = "Generating, seconds", "Judging", "Both", "Times the slower half"
    show_headers("Weights", "Cores for the pool", "Events", *halves)
    if sys.argv[1:]:
        compare(sys.argv[1], *map(int, sys.argv[2:]))
    else:
        for events in (50, 500):
            compare("base", events, usable_cores())
