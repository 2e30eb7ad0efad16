"""The peers, as their users would write them.

Usage: peer_programs.py NAME URL. It reads in.jsonl and writes out.json.
"""

import asyncio
import json
import sys
from pathlib import Path

CONCURRENCY, UNLIMITED = 1000, 10**9


def deluge(url: str, prompts: list[str]) -> list[str]:
    from lm_deluge import LLMClient
    from lm_deluge.cache import LevelDBCache
    from lm_deluge.models import register_model

    register_model("bench", "bench", url, "OPENAI_API_KEY")
    client = LLMClient(
        "bench",
        max_requests_per_minute=UNLIMITED,
        max_tokens_per_minute=UNLIMITED * 100,
        max_concurrent_requests=CONCURRENCY,
        cache=LevelDBCache("deluge-cache"),
    )
    return [reply.completion for reply in client.process_prompts_sync(prompts, show_progress=False)]


def curator(url: str, prompts: list[str]) -> list[str]:
    import litellm.litellm_core_utils.default_encoding  # noqa: F401 - else tiktoken downloads its vocabulary
    from bespokelabs.curator import LLM

    limits = {"max_requests_per_minute": UNLIMITED, "max_tokens_per_minute": UNLIMITED}
    parameters = {"base_url": url, "max_concurrent_requests": CONCURRENCY, **limits}
    return list(
        LLM(model_name="gpt-4o-mini", backend="openai", backend_params=parameters)(prompts).dataset[
            "response"
        ]
    )


def bare(url: str, prompts: list[str]) -> list[str]:
    """No cache, no retries and no limits: the floor."""
    import aiohttp

    replies, numbered = [""] * len(prompts), enumerate(prompts)

    async def work(session: aiohttp.ClientSession) -> None:
        for number, prompt in numbered:
            body = {"model": "bench", "messages": [{"role": "user", "content": prompt}]}
            async with session.post(f"{url}/chat/completions", json=body) as reply:
                replies[number] = (await reply.json())["choices"][0]["message"]["content"]

    async def main() -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(work(session) for _ in range(CONCURRENCY)))

    asyncio.run(main())
    return replies


if __name__ == "__main__":
    given = [json.loads(line)["prompt"] for line in Path("in.jsonl").read_text().splitlines()]
    program = {"deluge": deluge, "curator": curator, "bare": bare}[sys.argv[1]]
    Path("out.json").write_text(json.dumps(program(sys.argv[2], given)))
