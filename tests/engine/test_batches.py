"""The Batch API as a way to fill the store."""

import asyncio

import pytest
from fake_openai import error, prompt_of
from support import echoes, metrics, numbered, prompts_run, results, rows_of, wait_until

import nightmill


def run(server, count, job="prompts", **flags):
    return nightmill.run(job, rows_of(numbered(count)), out="out", batch=True, **server.options, **flags)


def sizes(server):
    return [len(server.batches.lines(batch)) for batch in server.batches.made]


def test_a_job_of_several_steps_takes_one_round_a_step(server):
    async def branch(ctx, text):
        first = await ctx.ask(text)
        return {"text": (await ctx.ask(first.text, model="other")).text}

    async def job(row, ctx):
        try:
            return await asyncio.gather(*(branch(ctx, row["prompt"] + side) for side in "ab"))
        except Exception:
            return {"text": "a deferral was taken for a failure"}

    table = run(server, 30, job)
    assert table["text"].to_list() == [
        f"echo echo {prompt}{side}" for prompt in numbered(30) for side in "ab"
    ]
    assert sizes(server) == [60, 60]
    assert not server.requests


def test_an_expired_batch_keeps_its_answers(server):
    server.batches.finishes = lambda batch: 60 if batch["id"] == "0" else None
    assert run(server, 100)["response"].to_list() == echoes(numbered(100))
    assert sizes(server) == [100, 40]


def test_files_are_split_by_the_limits(server, monkeypatch):
    monkeypatch.setattr("nightmill.backends.batch_api.MAX_LINES", 40)
    server.batches.queue_limit = 25
    assert run(server, 100)["response"].to_list() == echoes(numbered(100))
    assert sorted(sizes(server)[:3]) == [20, 40, 40]
    assert len(server.batches.ran) == 100


def test_errors_in_a_batch_fail_or_are_retried_as_live_ones_are(server):
    faults = {"p1": lambda: error(400, "context_length_exceeded"), "p2": lambda: error(500)}
    server.answer = lambda body: faults.get(prompt_of(body), lambda: "ok")()
    assert run(server, 4)["status"].to_list() == ["ok", "failed", "failed", "ok"]
    assert sizes(server) == [4, 1, 1]


@pytest.mark.parametrize("call", ["upload", "create", "content"])
def test_a_lost_reply_is_tried_again_and_nothing_is_submitted_twice(server, call):
    lost = []

    async def lose_once(name):
        if name == call and not lost:
            lost.append(name)
            await asyncio.sleep(60)

    server.batches.after = lose_once
    assert run(server, 10, timeout=1.5)["response"].to_list() == echoes(numbered(10))
    assert lost
    assert sizes(server) == [10]


def test_a_kill_after_three_of_five_batches_creates_only_two_more(server, spawn, cli):
    server.batches.held = True
    server.batches.after = lambda name: asyncio.sleep(60) if len(server.batches.made) == 3 else None
    process = spawn(*prompts_run(10, *server.flags, "--batch", "--vary", "model=a,b,c,d,e"))
    wait_until(lambda: len(server.batches.made) == 3)
    process.kill()
    process.wait()
    server.batches.held, server.batches.after = False, lambda name: None
    assert cli("resume", "out").returncode == 0
    assert sizes(server) == [10] * 5
    assert results()["status"].to_list() == ["ok"] * 50


def test_what_is_not_back_in_time_is_finished_live(server):
    server.batches.held, server.batches.finishes = True, lambda batch: 7
    assert run(server, 20, live_after="3s")["response"].to_list() == echoes(numbered(20))
    assert [batch["status"] for batch in server.batches.made] == ["cancelled"]
    assert len(server.requests) == 13


def test_the_budget_holds_for_batches(server):
    flags = {"price": [0, 2000], "settings": {"max_completion_tokens": 10}}
    with pytest.raises(nightmill.RunStopped, match="budget"):
        run(server, 100, budget=0.101, **flags)
    assert len(server.batches.ran) == 19
    run(server, 100, budget=5, **flags)
    assert metrics()["spent"] == pytest.approx(0.5)


def test_another_run_does_not_pay_for_what_is_out_in_a_batch(server, spawn, cli):
    server.batches.held = True
    process = spawn(*prompts_run(10, *server.flags, "--batch"))
    wait_until(lambda: server.batches.made)
    process.terminate()
    process.wait()
    longer = prompts_run(11, *server.flags, "--batch", "--out", "longer")
    stopped = cli(*longer)
    assert stopped.returncode == 3
    assert "out has these requests out in a batch" in stopped.stderr
    server.batches.held = False
    assert cli("resume", "out").returncode == cli(*longer).returncode == 0
    assert sizes(server) == [10, 1]
