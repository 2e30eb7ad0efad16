"""Time and peak memory as the rows grow, final merge included; and the commands that must be quick."""

import statistics

from harness import COMMAND, check_echoes, measure, scratch, serving, write_prompts

# Rows and words a prompt. Each reply is as long as its prompt.
SIZES = [(30_000, 15), (300_000, 15), (1_000_000, 15), (5_000, 4_500)]


def main() -> None:
    print("| Rows | Words | Seconds | Microseconds a row | Peak MB | Seconds, all stored | Peak MB |")
    print("| --- " * 7 + "|")
    for rows, words in SIZES:
        with serving(0) as server, scratch() as folder:
            write_prompts(folder / "in.jsonl", rows, words)
            command = [COMMAND, "run", "prompts", "--input", "in.jsonl", *server.flags, "--out"]
            cold, stored = (measure([*command, out], folder) for out in ("cold", "stored"))
            assert server.counts()["answered"] == rows
            for out in ("cold", "stored"):
                check_echoes(folder / out / "results.parquet", rows)
            print(
                f"| {rows:,} | {words:,} | {cold.seconds:.1f} | {1e6 * cold.seconds / rows:,.0f} "
                f"| {cold.megabytes:.0f} | {stored.seconds:.1f} | {stored.megabytes:.0f} |",
                flush=True,
            )
            quick = {
                arguments: statistics.median(
                    measure([COMMAND, *arguments.split()], folder).seconds for _ in range(3)
                )
                for arguments in ("--help", "status cold")
            }
    print(", ".join(f"`nightmill {arguments}` {seconds:.2f} s" for arguments, seconds in quick.items()))


if __name__ == "__main__":
    main()
