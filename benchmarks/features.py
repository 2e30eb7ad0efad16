"""Each feature through the command and through Python, small and ten times as large, beside plain rows.

Usage: features.py [WORD...], for only the lines that have one of those words. The servers answer at once.
"""

import io
import json
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import polars as pl
from harness import (
    COMMAND,
    Lines,
    Measured,
    Server,
    both_ways,
    check_rows,
    measure,
    run_both_ways,
    scratch,
    serving,
    show_size_headers,
    show_two_sizes,
    write_prompts,
)

# isort: split
from engine.test_recordings import video, wav
from fake_gemini import FakeGemini
from fake_openai import FakeOpenAI
from notice_server import notice_server
from tables.test_documents import docx, photograph, pptx, typed, workbook

ROWS, FILES, SHARDS = 1300, 130, 4
ECHOED = "response = 'echo ' || prompt"
GEMINI = {"backend": "gemini", "model": "gemini-3.5-flash-lite"}
BUDGET = {"price": "1,1", "budget": 100, "settings": {"max_completion_tokens": 100}}
TAUGHT = {"model": "teacher", "cheap": "learned", "agreement": 0.9}
LEARNED = "AVG((response = 'Yes') = (prompt LIKE '%river%')) > 0.85 AND AVG(answered_by = 'learned') > 0"
# The large model always says yes, which would start a search for rare answers.
CASCADE = {"model": "large", "cheap": "openai:small", "agreement": 0.9, "recall": {"no": 0}}
FIVE = '[[steps]]\nname = "reply"\nprompt = "{prompt}"\nn = 5\n'
GATHER = FIVE + '[[steps]]\nname = "replies"\ngather = "reply"'
EXTRACT = FIVE + "[[steps]]\nname = 'number'\nextract = 'reply'\npattern = '(\\d+):'\n"
VOTE = EXTRACT + '[[steps]]\nname = "answer"\nvote = "number"'
LISTED = 'prompt = "{prompt} {labels}"\nsettings.labels = { file = "labels.txt" }'
EACH = """settings.labels = { file = "labels.txt" }
steps = [{ name = "label", each = "labels" }, { name = "reply", prompt = "{label}" }]"""
ATTACHING = 'prompt = "{path}"\nattach = ["path"]'
PAGE = ["The tenant shall pay the rent on the first day of each month."] * 40
FORMATS: dict[str, Callable[[list[str]], bytes]] = {
    "txt": lambda lines: "\n".join(lines).encode(),
    "pdf": lambda lines: typed(*lines).replace(b"[0 0 300 99]", b"[0 -500 300 99]"),  # a page for all lines
    "docx": lambda lines: docx(" ".join(lines)),
    "pptx": lambda lines: pptx(" ".join(lines)),
    "xlsx": lambda lines: workbook({f"A{row}": line for row, line in enumerate(lines, 1)}),
    "html": lambda lines: "".join(f"<p>{line}</p>" for line in lines).encode(),
    "eml": lambda lines: "\n".join(["From: ann@example.com", "Subject: Rent", "", *lines]).encode(),
    "tiff": lambda lines: tiff() + lines[0].encode(),
    "wav": lambda lines: wav(48_000) + lines[0].encode(),
    "mp4": lambda lines: video() + (8 + len(lines[0])).to_bytes(4) + b"free" + lines[0].encode(),
}


def tiff() -> bytes:
    photograph().save(saved := io.BytesIO(), "TIFF")
    return saved.getvalue()


def prompts(folder: Path, count: int) -> str:
    write_prompts(folder / "in.jsonl", count, words=6)
    return "in.jsonl"


def labels(folder: Path, count: int) -> None:
    (folder / "labels.txt").write_text("\n".join(f"label_{number}" for number in range(count)))


def prompts_and_labels(folder: Path, count: int) -> str:
    labels(folder, 77)
    return prompts(folder, count)


def groups(folder: Path, count: int) -> str:
    """Of ten rows each, which lie far apart."""
    write_prompts(folder / "in.jsonl", 10 * count)
    rows = pl.read_ndjson(folder / "in.jsonl").with_columns(key=pl.int_range(pl.len()) % count)
    rows.write_ndjson(folder / "in.jsonl")
    return "in.jsonl"


def earlier_run(folder: Path, count: int) -> str:
    (folder / "steps.py").write_text("async def nothing(row, ctx):\n    return {}")
    (folder / "earlier.toml").write_text('run = "steps.py:nothing"')
    measure([COMMAND, "run", "earlier.toml", "--input", prompts(folder, count), "--out", "earlier"], folder)
    return "earlier"


def files(suffix: str, folder: Path, count: int) -> str:
    (folder / "files").mkdir()
    for number in range(count):
        (folder / f"files/{number}.{suffix}").write_bytes(
            FORMATS[suffix]([f"File {number}.{suffix} begins.", *PAGE])
        )
    return "files"


class Work(NamedTuple):
    name: str
    options: dict[str, Any] = {}
    job: str = 'prompt = "{prompt}"'
    holds: str = ECHOED  # of every row of the table, in SQL
    count: int = ROWS
    write: Callable[[Path, int], str | None] = prompts
    rows_each: int = 1
    is_shared: bool = False
    batches: type[FakeOpenAI] | None = None  # the tests' server, whose work is in the seconds too


def documents(name: str, suffix: str) -> Work:
    holds = "response = 'echo ' || text AND STRPOS(text, 'File ' || path || ' begins') > 0"
    holds += " AND LENGTH(text) > 2400"
    return Work(f"Documents of a page: {name}", {}, 'prompt = "{text}"', holds, FILES, partial(files, suffix))


def attachments(name: str, suffix: str, count: int = FILES) -> Work:
    return Work(name, GEMINI, ATTACHING, "response = 'echo ' || path", count, partial(files, suffix))


def all_work(notices: str) -> list[Work]:
    fifth, number = ROWS // 5, "SPLIT_PART(prompt, ':', 1)"
    return [
        Work("Plain rows"),
        Work("With `--budget`", BUDGET),
        Work("With a shared store", is_shared=True),
        Work("With both", BUDGET, is_shared=True),
        Work("With `--notify`", {"notify": notices}),
        Work("With `--api-key-command`", {"api_key_command": "echo key"}),
        Work("With `--id`", {"id": "prompt"}),
        Work("On Gemini", GEMINI),
        Work("With `--batch`", {"batch": True}, batches=FakeOpenAI),
        Work("With `--batch`, on Gemini", {"batch": True}, batches=FakeGemini),
        Work("With `--cheap`", CASCADE, holds="AVG(answered_by = 'openai:small') > 0.5"),
        Work("With `--cheap learned`", TAUGHT, holds=LEARNED, count=400),
        Work("With a list of 77 labels", {}, LISTED, "response LIKE '%label_76%'", write=prompts_and_labels),
        Work("No input: items of a list", {}, EACH, "reply = 'echo ' || label", write=labels),
        Work("Rows of a run folder", write=earlier_run),
        Work("Groups of ten rows", {"group_by": "key"}, holds="ARRAY_LENGTH(prompt) = 10", write=groups),
        Work("Rows with five samples", {}, FIVE, "reply = 'echo ' || prompt", fifth, rows_each=5),
        Work("The same with `gather`", {}, GATHER, "ARRAY_LENGTH(replies) = 5", fifth),
        Work("The same with `extract`", {}, EXTRACT, f"number = {number}", fifth, rows_each=5),
        Work("The same with `extract` and `vote`", {}, VOTE, f"answer = {number}", fifth),
        documents("text", "txt"),
        documents("PDF", "pdf"),
        documents("Word", "docx"),
        documents("PowerPoint", "pptx"),
        documents("Excel", "xlsx"),
        documents("HTML", "html"),
        documents("mail", "eml"),
        attachments("TIFF images of 300 x 400, on Gemini", "tiff", FILES // 3),
        attachments("Sounds of 3 seconds, on Gemini", "wav"),
        attachments("Videos of 3 seconds, on Gemini", "mp4"),
    ]


def run(work: Work, server: Server, count: int) -> Lines:
    fake = work.batches and work.batches().start()
    with scratch() as folder:
        (folder / "job.toml").write_text(work.job)
        store = f"file://{folder}/cache" if work.is_shared else "cache"
        options = (fake or server).options | work.options | {"cache": store}
        source, rows = work.write(folder, count), count * work.rows_each
        measured = run_both_ways(folder, "job.toml", source, rows, work.holds, **options)
    if fake:
        assert not fake.requests
        fake.stop()
    return {work.name: measured}


def shards(server: Server, count: int) -> Lines:
    """All at once. The seconds are the slowest one's, and the CPU seconds their sum."""
    measured = []
    for way in range(2):
        with scratch() as folder, ThreadPoolExecutor(SHARDS) as threads:
            source, store = prompts(folder, count), f"file://{folder}/store"
            options = server.options | BUDGET | {"cache": store}
            outs = {f"{n}/{SHARDS}": f"shards/{n}" for n in range(1, SHARDS + 1)}
            programs = [both_ways("prompts", source, shard=n, out=outs[n], **options)[way] for n in outs]
            seconds, cpu, megabytes = zip(
                *threads.map(partial(measure, folder=folder), programs), strict=True
            )
            measured.append(Measured(max(seconds), sum(cpu), max(megabytes)))
            status = measure([COMMAND, "status", "shards"], folder)
            assert f"{count:,}" in (folder / "said.txt").read_text()
            joining = measure([COMMAND, "join", *outs.values(), "--out", "out", "--cache", store], folder)
            check_rows(folder / "out", count, ECHOED)
    return {f"{SHARDS} shards with one budget": measured, "`status` on them": [status], "`join`": [joining]}


def plan(server: Server, count: int) -> Lines:
    with scratch() as folder:
        command, python = both_ways("prompts", prompts(folder, count), "plan", **server.options)
        python[-1] += f"; assert result.requests == {count}"
        measured = [measure(python, folder), measure([*command, "--json"], folder)]
        assert json.loads((folder / "said.txt").read_text())["requests"] == count
    return {"`plan`": measured[::-1]}


def main(*words: str) -> None:
    show_size_headers()
    with serving(0) as server, notice_server() as notices:
        lines = {one.name: (partial(run, one, server), one.count) for one in all_work(notices.address)}
        lines |= {"shards": (partial(shards, server), ROWS), "plan": (partial(plan, server), 10 * ROWS)}
        for name, line in lines.items():
            if not words or any(word in name for word in words):
                show_two_sizes(*line)
                assert len(notices.notices) == 4 * ("--notify" in name)
                notices.notices.clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
