"""`populate` with a remote judge, against each of its halves alone. The server is set to match the pool."""

import polars as pl
from harness import COMMAND, made_up_events, measure, scratch, serving

SIZES, CONCURRENCY = (100, 1000), 200


def compare(events: int) -> None:
    with scratch() as folder:
        pl.DataFrame({"head": made_up_events(events)}).write_csv(folder / "in.csv")

        def seconds(job: str, out: str, cache: str, *flags: object) -> float:
            return measure(
                [COMMAND, "run", job, "--input", "in.csv", "--out", out, "--cache", cache, *flags], folder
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
        f"{events} events, {triples:,} triples: generating {generating:.1f} s, judging {judging:.1f} s, "
        f"both {both:.1f} s, which is {both / max(generating, judging):.2f} times the slower half"
    )


if __name__ == "__main__":
    for size in SIZES:
        compare(size)
