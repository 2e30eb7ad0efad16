"""How busy a run with no flags keeps a batching server, beside a bare loop at the best fixed concurrency.

Usage: batching_server.py runs the command over real sockets, in under four minutes.
batching_server.py simulated runs only the gate, on a simulated clock, for ten seeds.
"""

import json
import resource
import sys
from pathlib import Path
from typing import NamedTuple

from harness import COMMAND, HERE, check_echoes, measure, scratch, serving, show, show_headers

from nightmill.pacing.concurrency import DEFAULT_CEILING
from nightmill.pacing.gate import Gate

# isort: split
from simulated_loop import simulate
from simulated_server import BatchingServer, Client, bare_loop, reply_lengths

SEEDS = 10
BARE_LOOP = (
    "import peer_programs as p, sys; p.CONCURRENCY = int(sys.argv[2]); p.bare(sys.argv[1], {})".format(
        "[p.json.loads(line)['prompt'] for line in open('in.jsonl')]"
    )
)


class Case(NamedTuple):
    name: str
    rows: int
    seats: int
    step: float
    per_request: float
    median: int = 200
    sigma: float = 1.0

    @property
    def best_concurrency(self) -> int:
        """A seat each: fewer leave seats empty, and more only wait. No loop gets more than a run may use."""
        return min(self.seats, DEFAULT_CEILING)

    def server(self) -> BatchingServer:
        return BatchingServer(self.seats, self.step, self.per_request)

    def lengths(self, seed: int) -> list[int]:
        return reply_lengths(self.rows, seed, self.median, self.sigma)


# The first is close to an 8B model on an H100. The next three run eight times faster than such a server.
OVER_SOCKETS = [
    Case("1,024 seats", 4000, 1024, 0.007, 0.00003),
    Case("1,024 seats, fast", 12_000, 1024, 0.008 / 8, 0.00003 / 8),
    Case("256 seats, fast", 8000, 256, 0.008 / 8, 0.00003 / 8),
    Case("No queue, fast", 12_000, 10**6, 0.04 / 8, 0),
]
SIMULATED = [
    *OVER_SOCKETS,
    Case("1,024 seats, fast", 80_000, 1024, 0.008 / 8, 0.00003 / 8),
    Case("1,024 seats", 1000, 1024, 0.007, 0.00005),
    Case("2,048 seats, short replies", 20_000, 2048, 0.012, 0.00002, 30, 0.7),
    Case("512 seats, long replies", 3000, 512, 0.02, 0.00005, 1500, 0.5),
    Case("64 seats, replies of one length", 3000, 64, 0.015, 0.0003, 100, 0),
    Case("3 seats, slow", 600, 3, 0.08, 0.02),
]


def over_sockets(case: Case) -> None:
    with serving("batching", case.seats, case.step, case.per_request, False) as server, scratch() as folder:
        prompts = (json.dumps({"prompt": f"{row}: {tokens}"}) for row, tokens in enumerate(case.lengths(0)))
        Path(folder / "in.jsonl").write_text("\n".join(prompts))
        loop = [sys.executable, "-c", BARE_LOOP, server.url, case.best_concurrency]
        bare = measure(loop, folder, PYTHONPATH=str(HERE)).seconds
        ours = measure(
            [COMMAND, "run", "prompts", "--input", "in.jsonl", "--out", "out", *server.flags], folder
        )
        check_echoes(folder / "out/results.parquet", case.rows)
        assert server.counts()["answered"] == 2 * case.rows
    show(case.name, f"{case.rows:,}", f"{bare:.1f}", f"{ours.seconds:.1f}", f"{bare / ours.seconds:.1%}")


def simulated(case: Case) -> None:
    shares, faults = [], 0
    for lengths in map(case.lengths, range(SEEDS)):
        bare = simulate(bare_loop(case.server(), lengths, case.best_concurrency))
        client = simulate(Client(case.server(), Gate(None, None, None, 600, 10**6)).run(lengths))
        shares.append(bare / client.seconds)
        faults += client.faults.total()
    show(case.name, f"{case.rows:,}", f"{min(shares):.1%}", f"{sum(shares) / SEEDS:.1%}", faults)


def main() -> None:
    if sys.argv[1:] == ["simulated"]:
        show_headers("Server", "Rows", "Worst share of the loop's speed", "Mean", "Timeouts")
        for case in SIMULATED:
            simulated(case)
        return
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (2 * DEFAULT_CEILING, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    )
    show_headers("Server", "Rows", "Bare loop, seconds", "nightmill", "Share of its speed")
    for case in OVER_SOCKETS:
        over_sockets(case)


if __name__ == "__main__":
    main()
