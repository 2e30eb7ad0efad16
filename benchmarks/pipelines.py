"""The examples of docs/examples.md, near-duplicate removal and gold labels, small and ten times as large.

The server is this file with the argument `serve`. It answers at once, so the times are nightmill's own.
"""

import base64
import json
import os
import random
import re
import subprocess
import sys
import zlib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from harness import (
    COMMAND,
    HERE,
    WORDS,
    Lines,
    as_flags,
    measure,
    run_both_ways,
    scratch,
    serving,
    show_size_headers,
    show_two_sizes,
)

FILES = dict(
    re.findall(r"`([\w.]+)`:\n\n```\w+\n(.*?)```", (HERE.parent / "docs/examples.md").read_text(), re.S)
)
DIMENSIONS, TOPICS = 384, 200
RECORDS = {
    "people": [{"name": name, "job": "nurse", "city": None} for name in ("Ann", "Bo")],
    "caption": "A red square.",
    "label": "other",
    "score": 5,
}


def serve() -> None:
    import socket

    import numpy as np
    from aiohttp import web

    topics = np.random.default_rng(0).normal(size=(TOPICS, DIMENSIONS))

    def embedding(text: str) -> str:
        """Texts that agree up to a "/" have a similarity of about 0.94, and others of one topic, 0.47."""
        meaning, wording = (zlib.crc32(part.encode()) for part in (text.partition("/")[0], text))
        own, noise = (np.random.default_rng(seed).normal(size=DIMENSIONS) for seed in (meaning, [wording, 1]))
        return base64.b64encode((topics[meaning % TOPICS] + own + 0.35 * noise).astype("<f4")).decode()

    async def answer(request: web.Request) -> web.Response:
        body = await request.json()
        if "input" in body:
            data = [{"index": n, "embedding": embedding(text)} for n, text in enumerate(body["input"])]
            return web.json_response({"object": "list", "data": data, "usage": {"prompt_tokens": 10}})
        text = f"Why {random.random()}?"
        if schema := body.get("response_format"):
            text = json.dumps({name: RECORDS[name] for name in schema["json_schema"]["schema"]["properties"]})
        choice = {"finish_reason": "stop", "message": {"content": text}}
        return web.json_response(
            {"choices": [choice], "usage": {"prompt_tokens": 10, "completion_tokens": 5}}
        )

    app = web.Application()
    app.router.add_post("/{path:.*}", answer)
    listening = socket.create_server(("127.0.0.1", 0), backlog=4096)
    print(listening.getsockname()[1], flush=True)
    web.run_app(app, sock=listening, backlog=4096, print=None)


def documents(folder: Path, count: int) -> None:
    """Of two chunks each."""
    folder.mkdir()
    for number in range(count):
        (folder / f"{number}.txt").write_text(" ".join(random.choices(WORDS, k=1400)))


def photos(folder: Path, count: int) -> None:
    """Of about 70 kB each. What follows the end of a JPEG makes it another file."""
    from PIL import Image

    folder.mkdir()
    Image.effect_noise((400, 300), 64).save(folder / "0.jpg")
    for number in range(1, count):
        (folder / f"{number}.jpg").write_bytes((folder / "0.jpg").read_bytes() + b"%d" % number)


def topics(file: Path, count: int) -> None:
    file.write_text("\n".join(["topic", *map(str, range(count))]))


def texts(file: Path, count: int) -> None:
    """The last fifth reword earlier ones."""
    file.write_text("\n".join(["text", *(f"{n % (count * 4 // 5)}/{n}" for n in range(count))]))


def example(name: str, job: str, write: Callable[[Path, int], None], rows_each: int, count: int) -> Lines:
    with scratch() as folder:
        source = "in.csv" if write is topics else "in"
        write(folder / source, count)
        (folder / job).write_text(FILES[job].replace('"anthropic"', '"openai"'))
        return {name: run_both_ways(folder, job, source, count * rows_each)}


def duplicates(count: int) -> Lines:
    with scratch() as folder:
        texts(folder / "in.csv", count)
        (folder / "job.toml").write_text('run = "nightmill.prompts:embed"\nbackend = "openai"')
        measure([COMMAND, "run", "job.toml", "--input", "in.csv", "--cache", "kept"], folder)
        found = f"COUNT(duplicate_of) BETWEEN {0.98 * count / 5} AND {count / 5}"
        options = {"cache": "kept", "settings": {"duplicates": 0.9}}
        return {
            "Near-duplicates among texts": run_both_ways(
                folder, "job.toml", "in.csv", count, found, **options
            )
        }


def labels(count: int) -> Lines:
    """Every answer is stored by a first run, so the others pay for none."""
    with serving(0) as server, scratch() as folder:
        # The server says yes to these, so three in four are right.
        rows = [{"prompt": f"{n}: Yes or No?", "label": "yes" if n % 4 else "no"} for n in range(count)]
        (folder / "in.json").write_text(json.dumps(rows))
        options = {
            "backend": "openai",
            "base_url": server.url,
            "vary": {"model": ["a", "b"]},
            "cache": "kept",
        }
        measure([COMMAND, "run", "prompts", "--input", "in.json", *as_flags(options)], folder)
        run = partial(run_both_ways, folder, "prompts", "in.json", 2 * count, **options)
        reports = (
            [COMMAND, "report", "out"],
            [sys.executable, "-c", "import nightmill; nightmill.report('out')"],
        )
        lines = {
            "Two models' rows, without labels": run(),
            "The same with `--gold`": run(gold={"response": "label"}),
            "`report` on that run": [measure(program, folder) for program in reports],
        }
        assert json.loads((folder / "out/metrics.json").read_text())["gold"]["response"]["accuracy"] == 0.75
        assert "75.0%" in (folder / "out/report.html").read_text()
    return lines


def main() -> None:
    with subprocess.Popen([sys.executable, __file__, "serve"], stdout=subprocess.PIPE) as server:
        try:
            os.environ["OPENAI_BASE_URL"] = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            show_size_headers()
            show_two_sizes(partial(example, "Records from documents", "records.toml", documents, 4), 200)
            show_two_sizes(partial(example, "Labelled images", "photos.toml", photos, 1), 200)
            show_two_sizes(partial(example, "A fine-tuning set, by topics", "tuning.toml", topics, 3), 100)
            show_two_sizes(duplicates, 10_000)
            show_two_sizes(labels, 10_000)
        finally:
            server.kill()


if __name__ == "__main__":
    serve() if sys.argv[1:] == ["serve"] else main()
