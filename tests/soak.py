"""Kills a run at random moments, under faults, and checks that it ends in the table of an undisturbed run.

The test suite runs a short version. For the long one: `make soak`.
"""

import random
import shutil
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from fake_openai import FakeOpenAI, error, prompt_of
from support import COMMAND, numbered, results, write_prompts

CONCURRENCY = 32
TWO_STEPS = """
async def twice(row, ctx):
    first = await ctx.ask(row["prompt"])
    second = await ctx.ask(first.text)
    return [{"step": 1, "text": first.text}, {"step": 2, "text": second.text}]
"""


def one_in_five_fails(seed):
    chance = random.Random(seed)

    def answer(body):
        faults = [error(429, "rate_limit_exceeded"), error(500), error(503), "<reset>", "<html>", "<cut>"]
        return chance.choice(faults) if chance.random() < 0.2 else f"echo {prompt_of(body)}"

    return answer


def soak(folder, *, kills, rows, seed):
    """Returns how many runs it took to get in that many kills."""
    server, chance = FakeOpenAI().start(), random.Random(seed)
    (folder / "steps.py").write_text(TWO_STEPS)
    (folder / "job.toml").write_text('run = "steps.py:twice"')
    write_prompts(numbered(rows), folder / "in.jsonl")

    def start(name):
        command = [COMMAND, "run", "job.toml", "--input", "in.jsonl", *server.flags]
        command += ["--out", name, "--cache", f"{name}/cache", "--concurrency", str(CONCURRENCY)]
        return subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)

    began = time.monotonic()
    assert start("calm").wait() == 0
    span = 1.5 * (time.monotonic() - began)
    server.answer, runs = one_in_five_fails(seed), 0
    while kills > 0:
        runs, killed = runs + 1, 0
        server.answered.clear()
        while True:
            process, moment = start("rough"), chance.random()
            if killed < min(kills, 10):
                if moment < 0.25:  # aimed at the final merge, which a random moment would seldom meet
                    while process.poll() is None and not list(
                        folder.glob(f"rough/.results*.{process.pid}.*")
                    ):
                        time.sleep(0.001)
                else:
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(span * chance.random() ** 2)
                process.kill()
            if process.wait() == 0:
                break
            assert process.returncode == -9
            killed += 1
        assert not list(folder.glob("rough/.results*"))
        assert results(folder / "rough").equals(results(folder / "calm"))
        assert server.answered.total() <= 2 * rows + killed * CONCURRENCY
        kills -= killed
        shutil.rmtree(folder / "rough")
    server.stop()
    return runs


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        count = soak(Path(scratch), kills=100, rows=2000, seed=0)
    print(f"100 kills over {count} runs, each of which ended in the undisturbed table")
