"""Rows that end without their job, because its one reply is stored, end just as the job would end them."""

import itertools
import json
import random
import shutil
from pathlib import Path

import pytest
from fake_openai import completion, prompt_of
from hypothesis import given, settings
from hypothesis import strategies as st
from support import echoes, metrics, numbered, rows_of

import nightmill
from nightmill.backends.openai.chat import ChatBackend
from nightmill.calls.clients import Client
from nightmill.spec.job import Job
from nightmill.store.keys import request_key, request_keys

REPLIES = {
    "plain": lambda text: text,
    "reasoned": lambda text: completion(text, reasoning="because"),
    "tagged": lambda text: f"<think>because</think>{text}",
    "scored": lambda text: completion(text, top_logprobs={"a": -0.5}),
    "uncounted": lambda text: completion(text, usage={"prompt_tokens": 0, "completion_tokens": 0}),
    "cut": lambda text: completion(text, finish="length"),
    "refused": lambda text: completion(None, refusal="no"),
    "filtered": lambda text: completion(text, finish="content_filter"),
    "odd": lambda text: completion("so", finish="odd"),
    "empty": lambda text: " ",
    "calling": lambda text: completion("so", calls=[("f", {})]),
}
JOBS = {
    "prompts": "prompts",
    "template": 'system = "About {prompt}"\nprompt = "{prompt}"',
    "step": '[[steps]]\nname = "reply"\nprompt = "{prompt}"\nreasoning = true',
}
CASES = [
    ("prompts", {}),
    ("prompts", {"settings": {"temperature": 0, "reasoning": True, "system": "Be brief."}}),
    ("prompts", {"settings": {"shared": True, "max_tokens": 9}}),
    ("prompts", {"vary": {"top_p": [0.5, 1.0]}, "shard": "2/2"}),
    ("template", {"settings": {"stop": ["."]}}),
    ("step", {"sample": 40}),
]


@pytest.fixture
def asked(monkeypatch):
    """The prompts that jobs have passed to `ctx.ask`."""
    prompts, ask = [], nightmill.Context.ask

    def noting(ctx, prompt, **keywords):
        prompts.append(prompt)
        return ask(ctx, prompt, **keywords)

    monkeypatch.setattr(nightmill.Context, "ask", noting)
    return prompts


def run(server, job, rows, out, **flags):
    if job != "prompts":
        Path("job.toml").write_text(JOBS[job])
    job = "prompts" if job == "prompts" else "job.toml"
    flags = {**server.options, "cache": "store", "price": "1,2", **flags}
    return nightmill.run(job, rows, out=out, progress=False, **flags)


def mixed_rows(chance, job):
    prompts = [f"{chance.choice([*REPLIES, *['plain'] * 9])} {chance.randrange(3)}" for _ in range(60)]
    rows = rows_of(["plain first", "plain second", *prompts, " "])
    if job == "prompts":
        messages = [{"role": "user", "content": "plain in messages"}]
        rows += [
            {"messages": messages},
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "plain in a part"}]}]},
        ]
        rows += [{"custom_id": n, "messages": messages, "parameters": {"seed": n}} for n in range(2)]
    return rows


@pytest.mark.parametrize(("job", "flags"), CASES)
def test_the_table_and_the_figures_are_those_of_the_job(server, monkeypatch, asked, job, flags):
    numbers = itertools.count()
    server.answer = lambda body: REPLIES[prompt_of(body).split()[0]](f"sample {next(numbers)}")
    rows = mixed_rows(random.Random(len(json.dumps(flags))), job)
    bought = run(server, job, rows, "bought", **flags)
    by_job = len(asked)
    shutil.copytree("store", "copy")  # since each attempt asks again for a sample that was of no use
    short = run(server, job, rows, "short", cache="copy", **flags)
    is_shared = "shared" in flags.get("settings", {})
    assert len(asked) == 2 * by_job if is_shared else len(asked) < 1.6 * by_job
    monkeypatch.setattr(Job, "one_prompt", lambda *_: None)
    long = run(server, job, rows, "long", **flags)
    assert short.equals(long)
    assert short.filter(status="ok").equals(bought.filter(status="ok"))
    figures = [metrics(folder) | {"seconds": 0} for folder in ("short", "long")]
    assert figures[0].pop("saved") == pytest.approx(figures[1].pop("saved"))
    assert figures[0] == figures[1]


@pytest.mark.parametrize("job", JOBS)
def test_a_stored_row_does_not_run_its_job(server, asked, job):
    first = run(server, job, rows_of(numbered(300)), "first")
    asked.clear()
    assert run(server, job, rows_of(numbered(300)), "second").equals(first)
    assert asked == []


def test_stored_rows_are_found_again_after_new_ones(server, asked):
    stored, new = numbered(2000), [f"new {number}" for number in range(20)]
    run(server, "prompts", rows_of(stored), "first")
    asked.clear()
    assert run(server, "prompts", rows_of(new + stored), "second")["response"].to_list() == echoes(
        new + stored
    )
    assert len(server.requests) == 2020
    assert len(asked) < 100


@pytest.mark.parametrize(
    ("key", "replies"),
    [
        ("", ["sample 0", "sample 0"]),
        ("when = \"prompt == 'other'\"", ["sample 0", None]),
        ("parameters = { seed = 1 }", ["sample 0", "sample 1"]),
        ("[settings]\nshared = true", ["sample 0", "sample 1"]),
    ],
)
def test_a_step_that_asks_otherwise_does_not_get_the_plain_steps_reply(server, key, replies):
    server.answer = lambda body: f"sample {len(server.requests) - 1}"
    for number, more in enumerate(["", key]):
        Path("job.toml").write_text(f"{JOBS['step']}\n{more}")
        table = nightmill.run("job.toml", rows_of(["hi"]), out=f"{number}", cache="store", **server.options)
        assert table["reply"].to_list() == [replies[number]]


def test_a_row_that_an_earlier_run_failed_fails_though_its_reply_is_stored(server):
    rows, settings = rows_of(["good", "bad"]), {"temperature": 0}
    run(server, "prompts", rows, "stored", settings=settings)
    server.answer = lambda body: "so" if prompt_of(body) == "good" else completion(None, refusal="no")
    run(server, "prompts", rows, "earlier")
    table = run(server, "prompts", "earlier", "later", settings=settings)
    assert "the earlier run's row is refused" in str(table.row(1))
    assert len(server.requests) == 4


def test_long_replies_are_left_to_the_job_which_holds_one_at_a_time(server, asked):
    server.answer = lambda body: "word " * int(prompt_of(body))
    rows = rows_of(["3", "4000", "5", "4001", "7"])
    first = run(server, "prompts", rows, "first")
    asked.clear()
    assert run(server, "prompts", rows, "second").equals(first)
    assert asked == ["4000", "4001"]


def test_the_default_model_is_not_looked_up_for_rows_that_name_their_own(server, monkeypatch):
    models, find = set(), Client.find_sources
    monkeypatch.setattr(
        Client, "find_sources", lambda client, model: models.add(model) or find(client, model)
    )
    row = {"custom_id": 1, "messages": [{"role": "user", "content": "Hi"}], "parameters": {"model": "own"}}
    nightmill.run("prompts", [row], backend="openai", base_url=server.url, progress=False)
    assert models == {"own"}


def test_a_backend_with_keys_of_its_own_gets_no_answer_from_under_the_usual_ones(server, monkeypatch):
    run(server, "prompts", rows_of(numbered(3)), "first")
    keys = ChatBackend.keys
    monkeypatch.setattr(ChatBackend, "keys", lambda *arguments: [key[::-1] for key in keys(*arguments)])
    run(server, "prompts", rows_of(numbered(3)), "second")
    assert len(server.requests) == 6


WRAPPER = """
import functools
from nightmill.prompts import prompts

@functools.wraps(prompts)
async def shout(row, ctx):
    return {"response": (await prompts(row, ctx))["response"].upper()}
"""


def test_a_function_that_wraps_a_built_in_job_runs_on_stored_rows_too(server):
    Path("loud.py").write_text(WRAPPER)
    Path("loud.toml").write_text('run = "loud.py:shout"')
    for out in ("bought", "stored"):
        table = nightmill.run("loud.toml", rows_of(["hi"]), out=out, cache="store", **server.options)
        assert table["response"].to_list() == [echoes(["hi"])[0].upper()]
    assert len(server.requests) == 1


SCALARS = st.one_of(st.none(), st.booleans(), st.integers(-9, 9), st.sampled_from([0.5, 2.0]), st.text())
FIELDS = st.sampled_from(["a", "model", "messages", "service_tier", "z\0"])


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(), st.dictionaries(FIELDS, SCALARS), st.lists(st.dictionaries(st.text(), SCALARS)))
def test_keys_that_share_their_encoding_are_the_usual_ones(source, body, messages):
    whole = {**body, "messages": messages}
    assert request_keys(source, body, "messages")(messages) == request_key(source, whole)
