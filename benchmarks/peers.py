"""nightmill beside lm-deluge, curator and a bare aiohttp loop: whole processes, in turn, outputs checked."""

import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from harness import COMMAND, HERE, Measured, Server, check_echoes, measure, scratch, serving, write_prompts

PROMPTS, REPEATS = 20_000, 3
STORED_REPEATS = 15  # short runs vary the most
CURATOR_PROMPTS = 2_000  # all of them would take it minutes
OFFLINE = {
    "TELEMETRY_ENABLED": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "CURATOR_CACHE_DIR": "curator-cache",
}
THROUGH_PYTHON = (
    "import nightmill, sys; nightmill.run('prompts', 'in.jsonl', out=sys.argv[2], backend='openai',"
    " base_url=sys.argv[1], concurrency=1000)"
)
PEERS = {"lm-deluge": "deluge", "curator": "curator", "bare aiohttp, no cache": "bare"}


def run(name: str, server: Server, folder: Path, count: int, out: str) -> Measured:
    if name in PEERS:
        python = sys.executable if PEERS[name] == "bare" else HERE.parent / f".venv-{PEERS[name]}/bin/python"
        measured = measure([python, HERE / "peer_programs.py", PEERS[name], server.url], folder, **OFFLINE)
        prompts = [json.loads(line)["prompt"] for line in (folder / "in.jsonl").read_text().splitlines()]
        assert json.loads((folder / "out.json").read_text()) == [f"echo {prompt}" for prompt in prompts]
        return measured
    command = [COMMAND, "run", "prompts", "--input", "in.jsonl", "--out", out, *server.flags]
    programs = {
        "nightmill": [*command, "--concurrency", 1000],
        "nightmill, no flags": command,
        "nightmill from Python": [sys.executable, "-c", THROUGH_PYTHON, server.url, out],
    }
    measured = measure(programs[name], folder)
    check_echoes(folder / out / "results.parquet", count)
    return measured


def main() -> None:
    found: defaultdict[tuple[str, str, int], list[Measured]] = defaultdict(list)
    for latency in (0, 0.2):
        with serving(latency) as server:
            names = ["nightmill", "nightmill from Python", "lm-deluge", "bare aiohttp, no cache"]
            names += ["nightmill, no flags"] if latency else []
            for name in [*names * REPEATS, "curator"]:
                count = CURATOR_PROMPTS if name == "curator" else PROMPTS
                with scratch() as folder:
                    write_prompts(folder / "in.jsonl", count)
                    found[f"latency {latency} s", name, count].append(
                        run(name, server, folder, count, "cold")
                    )
                    assert server.counts()["answered"] >= count
    with serving(0) as server, scratch() as folder:
        write_prompts(folder / "in.jsonl", PROMPTS)
        for name in ("nightmill", "lm-deluge"):
            run(name, server, folder, PROMPTS, "cold")
        server.counts()
        for turn, name in enumerate(["nightmill", "nightmill from Python", "lm-deluge"] * STORED_REPEATS):
            found["all stored", name, PROMPTS].append(run(name, server, folder, PROMPTS, f"stored{turn}"))
        assert server.counts()["answered"] == 0
    print("| Work | Program | Prompts | Seconds (least to most) | Prompts a second | CPU seconds | Peak MB |")
    print("| --- " * 7 + "|")
    for (work, name, count), runs in sorted(found.items(), key=lambda item: item[0][0]):
        seconds, cpu, megabytes = (statistics.median(values) for values in zip(*runs, strict=True))
        span = f"{seconds:.2f} ({min(runs).seconds:.2f} to {max(runs).seconds:.2f})"
        print(
            f"| {work} | {name} | {count:,} | {span} | {count / seconds:,.0f} | {cpu:.2f} | {megabytes:.0f} |"
        )


if __name__ == "__main__":
    main()
