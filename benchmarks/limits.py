"""How much of a limit that it was not told a run uses, start-up included, against a bucket of one second."""

import sys

from harness import COMMAND, check_echoes, measure, scratch, serving, show, show_headers, write_prompts

SECONDS = int(sys.argv[1]) if sys.argv[1:] else 15
LATENCY, CAP = 0.1, 100
LIMITS = [("requests", 6_000, 1), ("tokens", 300_000, CAP)]  # the last is what the server charges a request


def main() -> None:
    show_headers("Limit a minute", "Headers", "Share used", "Share refused")
    for unit, limit, charge in LIMITS:
        for stated in (True, False):
            with serving(LATENCY, unit, limit, stated) as server, scratch() as folder:
                rows = SECONDS * limit // 60 // charge
                write_prompts(folder / "in.jsonl", rows, words=40)
                command = [COMMAND, "run", "prompts", "--input", "in.jsonl", "--out", "out", *server.flags]
                seconds = measure([*command, "--set", f"max_completion_tokens={CAP}"], folder).seconds
                check_echoes(folder / "out/results.parquet", rows)
                counts = server.counts()
                used, refused = (
                    counts["charged"] / (seconds * limit / 60),
                    counts["refused"] / (rows + counts["refused"]),
                )
                show(f"{limit:,} {unit}", "yes" if stated else "no", f"{used:.1%}", f"{refused:.1%}")


if __name__ == "__main__":
    main()
