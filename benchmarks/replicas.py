"""Four replicas with small prefix caches: nightmill with no flags, beside a loop that picks the least busy.

Each replica reads one prompt at a time, slowly unless its prefix is among the last few that it has read.
"""

import asyncio
import json
import random
import threading
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web
from harness import COMMAND, WORDS, check_echoes, measure, scratch, show, show_headers

REPLICAS, PREFIXES, ROWS = 4, 200, 4000
MISS_SECONDS, HIT_SECONDS, WRITING_SECONDS = 0.02, 0.002, 0.05
CONCURRENCY = 128  # the loop is no faster with more


def replica(room: int) -> Callable[[web.Request], Awaitable[web.Response]]:
    cached: OrderedDict[str, None] = OrderedDict()
    free_at = 0.0

    async def answer(request: web.Request) -> web.Response:
        nonlocal free_at
        prompt = (await request.json())["messages"][0]["content"]
        prefix, now = prompt.partition("\n")[0], time.monotonic()
        free_at = max(free_at, now) + (HIT_SECONDS if prefix in cached else MISS_SECONDS)
        cached[prefix] = None
        cached.move_to_end(prefix)
        if len(cached) > room:
            cached.popitem(last=False)
        await asyncio.sleep(free_at - now + WRITING_SECONDS)
        usage = {"prompt_tokens": len(prompt) // 4, "completion_tokens": 20}
        return web.json_response({"choices": [{"message": {"content": f"echo {prompt}"}}], "usage": usage})

    return answer


async def serve(room: int) -> str:
    app = web.Application()
    app.router.add_post("/v1/chat/completions", replica(room))
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    return f"http://127.0.0.1:{runner.addresses[0][1]}/v1"


async def least_busy(urls: list[str], prompts: list[str]) -> float:
    in_flight, rest, began = dict.fromkeys(urls, 0), iter(prompts), time.perf_counter()

    async def work(session: aiohttp.ClientSession) -> None:
        for prompt in rest:
            url = min(urls, key=in_flight.__getitem__)
            in_flight[url] += 1
            async with session.post(
                f"{url}/chat/completions", json={"messages": [{"content": prompt}]}
            ) as reply:
                assert (await reply.json())["choices"][0]["message"]["content"] == f"echo {prompt}"
            in_flight[url] -= 1

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(work(session) for _ in range(CONCURRENCY)))
    return time.perf_counter() - began


def main() -> None:
    loop, chance = asyncio.new_event_loop(), random.Random(0)
    threading.Thread(target=loop.run_forever, daemon=True).start()
    prefixes = [" ".join(chance.choices(WORDS, k=400)) for _ in range(PREFIXES)]
    prompts = [f"{chance.choice(prefixes)}\nQuestion {number}" for number in range(ROWS)]

    def fresh(room: int) -> list[str]:
        return [asyncio.run_coroutine_threadsafe(serve(room), loop).result() for _ in range(REPLICAS)]

    show_headers("Prefixes that a replica holds", "Least busy, seconds", "nightmill, seconds", "Ratio")
    for room in (64, 32):
        baseline = asyncio.run(least_busy(fresh(room), prompts))
        with scratch() as folder:
            rows = ({"id": str(number), "prompt": prompt} for number, prompt in enumerate(prompts))
            (folder / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
            flags = ["--backend", "vllm", "--model", "m", "--base-url", ",".join(fresh(room))]
            ours = measure([COMMAND, "run", "prompts", "--input", "in.jsonl", "--out", "out", *flags], folder)
            check_echoes(folder / "out/results.parquet", ROWS, "id")
        show(room, f"{baseline:.1f}", f"{ours.seconds:.1f}", f"{baseline / ours.seconds:.1f}")


if __name__ == "__main__":
    main()
