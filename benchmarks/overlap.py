"""`populate` with a remote judge, against each of its halves alone.

The server is set to match the pool, which is the hardest case. After the defaults come the small weights: the
faster the pool, the more the driver's own work shows. Last, the pool leaves a core to the driver and server.
"""

import itertools

import polars as pl
from harness import COMMAND, made_up_events, measure, scratch, serving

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
    print(
        f"weights={weights}, pool of {cores}, {events} events, {triples:,} triples: "
        f"generating {generating:.1f} s, judging {judging:.1f} s, "
        f"both {both:.1f} s, which is {both / max(generating, judging):.2f} times the slower half"
    )


if __name__ == "__main__":
    for weights, events in itertools.product(("base", "small"), (100, 1000)):
        compare(weights, events, usable_cores())
    for events in (100, 1000):
        compare("small", events, max(1, usable_cores() - 1))
