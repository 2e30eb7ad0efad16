"""A run ends with a table, or with a stop that can be gone on from, whatever its job and its folder do."""

import asyncio
import json
import os
import pty
import re
import shutil
import signal
import subprocess
import threading
import time
from contextvars import ContextVar
from pathlib import Path

import pytest
from fake_openai import completion, error, prompt_of
from support import COMMAND, echoes, numbered, prompts_run, results, rows_of, wait_until

import nightmill
from nightmill.engine.folder.run_folder import RunFolder


def run(server, job, rows, **flags):
    return nightmill.run(job, rows, progress=False, out="out", **server.options, **flags)


def own_job(code, count, *flags):
    Path("steps.py").write_text(
        f"import asyncio, time\n\nasync def f(row, ctx):\n    {code}\n    return {{}}\n"
    )
    Path("job.toml").write_text('run = "steps.py:f"')
    return ["run", "job.toml", *prompts_run(count, *flags)[2:]]


LEAVES_A_FILE_OPEN = """
import asyncio, atexit, os, signal, time, nightmill

LOG = open("log.txt", "w")
atexit.register(LOG.write, " and exit")

async def f(row, ctx):
    LOG.write("row")
    {}
    return {{}}
"""


@pytest.mark.parametrize(
    ("ending", "status", "written"),
    [
        ("pass", 0, "row and exit"),
        ("raise nightmill.RunStopped('enough')", 3, "row and exit"),
        ("os.kill(os.getpid(), signal.SIGINT); await asyncio.sleep(100)", 130, "row and exit"),
        ("os.kill(os.getpid(), signal.SIGINT); await asyncio.to_thread(time.sleep, 100)", 130, "row"),
    ],
)
def test_a_file_that_the_job_leaves_open_gets_all_that_was_written(spawn, ending, status, written):
    arguments = own_job("pass", 1)
    Path("steps.py").write_text(LEAVES_A_FILE_OPEN.format(ending))
    process = spawn(*arguments, "--cache", "store")
    said, _ = process.communicate()
    assert (process.returncode, Path("log.txt").read_text()) == (status, written), said
    assert "Traceback" not in said


async def waits_for_ever(ctx):
    await asyncio.Event().wait()


async def ignores_a_cancel(ctx):
    try:
        await asyncio.Event().wait()
    except asyncio.CancelledError:
        await asyncio.Event().wait()


async def waits_inside_once(ctx):
    await ctx.once("never", asyncio.Event().wait)


async def sleeps(ctx):
    time.sleep(1000)  # noqa: ASYNC251


async def spins_in_a_task(ctx):
    async def spin():
        while ctx:
            pass

    await asyncio.gather(spin())


async def backtracks(ctx):
    re.fullmatch("(a+)+", "a" * 60 + "b")


@pytest.mark.parametrize(
    "hang", [waits_for_ever, ignores_a_cancel, waits_inside_once, sleeps, spins_in_a_task, backtracks]
)
def test_a_stuck_row_fails_and_the_others_end(server, hang):
    async def job(row, ctx):
        if row["prompt"] == "p2":
            await hang(ctx)
        return {"reply": (await ctx.ask(row["prompt"])).text}

    table = run(server, job, rows_of(numbered(5)), row_timeout=0.3)
    assert table["status"].to_list() == ["ok", "ok", "failed", "ok", "ok"]
    assert "--row-timeout" in table["error"][2]


def test_a_spinning_row_also_fails_inside_a_running_loop(server):
    async def job(row, ctx):
        return await spins_in_a_task(ctx)

    async def notebook():
        return run(server, job, rows_of(["a"]), row_timeout=0.3)

    assert asyncio.run(notebook())["status"].to_list() == ["failed"]


def test_rows_that_wait_for_a_stuck_one_go_on_and_a_slow_reply_is_not_stuck(server):
    lock, server.latency = asyncio.Lock(), 0.4

    async def job(row, ctx):
        async with lock:
            await (waits_for_ever(ctx) if row["prompt"] == "p0" else ctx.ask(row["prompt"]))
        return {}

    assert run(server, job, rows_of(numbered(3)), row_timeout=0.2)["status"].to_list() == [
        "failed",
        "ok",
        "ok",
    ]


def test_a_window_full_of_stuck_rows_is_given_up_at_once(server, monkeypatch):
    monkeypatch.setattr("nightmill.engine.rows.scheduler._WINDOW_BYTES", 0)  # which leaves room for 16 rows
    stuck, stuck_at_start = set(), []

    async def job(row, ctx):
        stuck_at_start.append(len(stuck))
        await ctx.ask("same", temperature=0)
        stuck.add(row["prompt"])
        try:
            await waits_for_ever(ctx)
        finally:
            stuck.remove(row["prompt"])

    assert run(server, job, rows_of(numbered(17)), row_timeout=0.2)["status"].to_list() == ["failed"] * 17
    assert stuck_at_start[16] == 0


def test_a_blocked_run_names_its_row_stays_fresh_and_hears_ctrl_c(server, spawn):
    process = spawn(*own_job("time.sleep(1000 * (row['prompt'] == 'p1'))", 3, *server.flags))
    folder = RunFolder(Path("out"))
    wait_until(lambda: re.match("row 2 has blocked .* in steps.py, line 4", folder.read_progress().activity))
    seen = folder.read_progress().updated
    wait_until(lambda: folder.read_progress().updated > seen)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130


def test_a_thread_that_never_ends_does_not_keep_the_command_alive(server, cli):
    done = cli(*own_job("await asyncio.to_thread(time.sleep, 1000)", 1, *server.flags, "--row-timeout", 0.2))
    assert done.returncode == 1
    assert results()["status"].to_list() == ["failed"]


@pytest.mark.parametrize("redirection", [">&- 2>&- <&-", "2>&-", ">/dev/full 2>/dev/full"])
def test_output_that_goes_nowhere_changes_nothing(server, redirection):
    arguments = own_job("print('x' * 9000); await ctx.ask(row['prompt'])", 3, *server.flags)
    done = subprocess.run(["bash", "-c", f'"$@" {redirection}', "-", COMMAND, *arguments], check=False)
    assert done.returncode == 0
    assert results()["status"].to_list() == ["ok"] * 3


def test_a_run_outlives_its_terminal(server):
    is_gone = threading.Event()

    async def afterwards(body):
        await asyncio.to_thread(is_gone.wait)
        return "done"

    server.answer = afterwards
    ours, theirs = pty.openpty()
    command = [COMMAND, *prompts_run(2, *server.flags)]
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env={**os.environ, "TERM": "xterm"})
    os.close(theirs)
    wait_until(lambda: server.requests)
    os.close(ours)
    is_gone.set()
    assert process.wait(60) == 0


def test_a_cancel_during_staging_frees_the_folder(server):
    is_reading, may_go_on = threading.Event(), threading.Event()

    def slow_rows():
        is_reading.set()
        may_go_on.wait()
        yield {"prompt": "a"}

    async def cancel_and_run_again():
        first = asyncio.create_task(nightmill.run_async("prompts", slow_rows(), out="out", **server.options))
        await asyncio.to_thread(is_reading.wait)
        first.cancel()
        await asyncio.wait([first])
        try:
            return await nightmill.run_async("prompts", rows_of(["b"]), out="out", **server.options)
        finally:
            may_go_on.set()

    assert asyncio.run(cancel_and_run_again())["response"].to_list() == ["echo b"]
    assert nightmill.read_results("out")["prompt"].to_list() == ["b"]


def test_first_rows_that_fail_alike_do_not_stop_the_rows_that_succeed(server):
    async def job(row, ctx):
        if int(row["prompt"][1:]) < 100:
            raise ValueError("odd")
        return {"reply": (await ctx.ask(row["prompt"])).text}

    server.latency = 0.1
    assert run(server, job, rows_of(numbered(500)))["status"].to_list() == ["failed"] * 100 + ["ok"] * 400


@pytest.mark.parametrize("pays", [True, False])
def test_a_job_that_only_fails_is_stopped_once(server, pays):
    async def job(row, ctx):
        if pays:
            await ctx.ask(row["prompt"])
        raise ValueError("odd")

    rows = rows_of(numbered(600))
    with pytest.raises(nightmill.RunStopped, match="all failed alike: ValueError: odd"):
        run(server, job, rows, concurrency=4)
    assert len(server.requests) < 100
    assert run(server, job, rows)["status"].to_list() == ["failed"] * 600


def cut(path):
    Path(path).write_bytes(Path(path).read_bytes()[:9])


@pytest.mark.parametrize(
    "damage",
    [
        lambda: cut("out/.nightmill/spend.json"),
        lambda: Path("out/.nightmill/spend.json").unlink(),
        lambda: cut("out/.nightmill/progress.json"),
        lambda: cut("out/.nightmill/input/input.json"),
        lambda: cut("out/.nightmill/input/000000.jsonl"),
        lambda: shutil.rmtree("out/.nightmill/input"),
        lambda: cut("out/metrics.json"),
        lambda: cut("out/results.parquet"),
        lambda: Path("out/.nightmill/store").write_bytes(b"\0" * 36),
        lambda: (Path("out/.nightmill/batches").mkdir(), Path("out/.nightmill/batches/x.json").touch()),
    ],
)
def test_the_same_command_mends_a_damaged_folder(server, damage):
    first = run(server, "prompts", rows_of(numbered(3)), price="1000,1000")
    damage()
    assert run(server, "prompts", rows_of(numbered(3)), price="1000,1000").equals(first)
    assert json.loads(Path("out/metrics.json").read_text())["spent"] == pytest.approx(0.045)
    assert len(server.requests) == 3


@pytest.mark.parametrize(
    ("damage", "overwrite"),
    [
        (lambda: cut("out/job.json"), True),
        (lambda: shutil.rmtree("out/.nightmill"), True),
        (lambda: cut("out/.nightmill/input/000000.jsonl"), False),
    ],
)
def test_a_resume_that_cannot_go_on_names_the_command_that_can(server, cli, damage, overwrite):
    run(server, "prompts", rows_of(numbered(3)))
    damage()
    refused = cli("resume", "out")
    assert (refused.returncode, "--overwrite" in refused.stderr) == (2, overwrite)
    assert "Repeat the `nightmill run` command" in refused.stderr
    table = run(server, "prompts", rows_of(numbered(3)), overwrite=overwrite)
    assert table["response"].to_list() == echoes(numbered(3))
    assert len(server.requests) == 3


def test_parts_that_are_deleted_mid_run_lose_no_row(server):
    parts = Path("out/.nightmill/parts")

    async def job(row, ctx):
        if row["prompt"] == "p1" and not Path("done").exists():
            await asyncio.to_thread(wait_until, lambda: list(parts.iterdir()))
            next(parts.iterdir()).unlink()
            Path("done").touch()
        return {}

    with pytest.raises(nightmill.RunStopped, match="parts"):
        run(server, job, rows_of(numbered(2)))
    assert run(server, job, rows_of(numbered(2))).height == 2


def test_the_summary_keeps_an_errors_numbers_and_advises_only_what_can_help(server, cli):
    answers = {"p0": completion("", refusal="No, by rule 17"), "p1": completion("")}
    server.answer = lambda body: answers.get(prompt_of(body), "fine")
    said = cli(*prompts_run(3, *server.flags, "--set", "temperature=0")).stdout
    assert "1 x No, by rule 17" in said
    assert "A resume would not change 2 rows" in said
    assert "nightmill resume" not in said
    answers["p2"] = error(500)
    said = cli(*prompts_run(3, *server.flags, "--overwrite", "--retries", 0)).stdout
    assert "To try the failed rows again: nightmill resume out" in said


def test_what_a_row_leaves_in_its_task_does_not_reach_the_next(server):
    earlier_row = ContextVar("earlier_row", default="none")

    async def job(row, ctx):  # it never waits, like a row whose answers are stored
        found = earlier_row.get()
        earlier_row.set("some")
        return {"found": found}

    assert run(server, job, [{"n": n} for n in range(50)])["found"].to_list() == ["none"] * 50
