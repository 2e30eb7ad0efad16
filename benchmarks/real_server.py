"""A run with no flags beside a bare loop, on a server that you have started. `make bench` leaves it out.

Usage: real_server.py BACKEND BASE_URL MODEL SEATS ROWS MEDIAN_TOKENS. The server must honour `ignore_eos`, as
vLLM and llama.cpp do, so that each request fixes its reply's length. The loop keeps one or two requests a
seat in flight. Only nightmill's time includes its start-up.
"""

import asyncio
import json
import sys
import time

import aiohttp
from harness import COMMAND, HERE, measure, scratch

sys.path.append(str(HERE.parent / "tests"))
from simulated_server import reply_lengths


def bodies(model: str, lengths: list[int], name: str) -> list[dict]:
    """Each client's prompts have a name of their own, so that none finds another's in the server's cache."""
    common = {"model": model, "temperature": 0, "ignore_eos": True}
    return [
        {**common, "messages": [{"role": "user", "content": f"{name}{row}: a story"}], "max_tokens": tokens}
        for row, tokens in enumerate(lengths)
    ]


async def bare_loop(url: str, requests: list[dict], concurrency: int) -> float:
    rest, began = iter(requests), time.perf_counter()

    async def work(session: aiohttp.ClientSession) -> None:
        for body in rest:
            async with session.post(f"{url}/chat/completions", json=body) as reply:
                assert (await reply.json())["usage"]["completion_tokens"] == body["max_tokens"]

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        await asyncio.gather(*(work(session) for _ in range(concurrency)))
    return time.perf_counter() - began


def main(backend: str, url: str, model: str, seats: int, rows: int, median: int) -> None:
    lengths = reply_lengths(rows, 0, median)
    asyncio.run(bare_loop(url, bodies(model, [median] * seats, "w"), seats))  # warms the server up
    loops = [
        asyncio.run(bare_loop(url, bodies(model, lengths, name), count))
        for name, count in (("a", seats), ("b", 2 * seats))
    ]
    with scratch() as folder:
        lines = (
            json.dumps({"custom_id": str(row), "method": "POST", "url": "/v1/chat/completions", "body": body})
            for row, body in enumerate(bodies(model, lengths, "c"))
        )
        (folder / "in.jsonl").write_text("\n".join(lines))
        command = [COMMAND, "run", "prompts", "--input", "in.jsonl", "--out", "out", "--backend", backend]
        # Every reply runs to its limit, and so is truncated.
        ours = measure([*command, "--base-url", url, "--model", model], folder, status=1).seconds
        metrics = json.loads((folder / "out/metrics.json").read_text())
    assert metrics["output_tokens"] == sum(lengths)
    print(
        f"Bare loop {loops[0]:.1f} s and {loops[1]:.1f} s, nightmill {ours:.1f} s: "
        f"{min(loops) / ours:.1%} of the better one's speed, with {sum(metrics['retries'].values())} retries"
    )


if __name__ == "__main__":
    main(*sys.argv[1:4], *map(int, sys.argv[4:]))
