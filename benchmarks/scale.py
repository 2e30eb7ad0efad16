"""Time and peak memory as the rows grow, final merge included; and the commands that must be quick.

Usage: scale.py [ROWS...]
"""

import statistics
import sys

from harness import COMMAND, check_echoes, measure, scratch, serving, show, show_headers, write_prompts

SIZES = [int(rows) for rows in sys.argv[1:]] or [30_000, 300_000, 1_000_000]


def main() -> None:
    show_headers("Rows", "Seconds", "Microseconds a row", "Peak MB", "Seconds, all stored", "Peak MB")
    for rows in SIZES:
        with serving(0) as server, scratch() as folder:
            write_prompts(folder / "in.jsonl", rows)
            command = [COMMAND, "run", "prompts", "--input", "in.jsonl", *server.flags, "--out"]
            cold, stored = (measure([*command, out], folder) for out in ("cold", "stored"))
            assert server.counts()["answered"] == rows
            for out in ("cold", "stored"):
                check_echoes(folder / out / "results.parquet", rows)
            cells = f"{cold.seconds:.1f}", f"{1e6 * cold.seconds / rows:,.0f}", f"{cold.megabytes:.0f}"
            show(f"{rows:,}", *cells, f"{stored.seconds:.1f}", f"{stored.megabytes:.0f}")
            quick = {
                arguments: statistics.median(
                    measure([COMMAND, *arguments.split()], folder).seconds for _ in range(3)
                )
                for arguments in ("--help", "status cold")
            }
    print()
    print(", ".join(f"`nightmill {arguments}` {seconds:.2f} s" for arguments, seconds in quick.items()))


if __name__ == "__main__":
    main()
