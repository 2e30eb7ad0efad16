"""Cascades through Python and the command, on a server that has a small model and a large one."""

import enum
import itertools
import json
import math
import random
import re
from pathlib import Path
from typing import Literal

import polars as pl
import pydantic
import pytest
from fake_openai import completion, error, is_probe, prompt_of
from support import metrics, numbered, prompts_run, results, rows_of, wait_until, write_prompts

import nightmill
from nightmill import RunStopped, UsageError
from nightmill.spec.schema import structure_of

SMALL, LARGE = "openai:small", "openai:large"
PRICES = {"small": [1, 1], "large": [20, 20]}
SMALL_COST, LARGE_COST = 15e-6, 300e-6
ROWS = 300
SCHEMA = {
    "type": "object",
    "properties": {"why": {"type": "string"}, "label": {"enum": ["a", "A"]}, "urgent": {"type": "boolean"}},
}


def truth(prompt):
    """What the large model says, what the small one says, and how sure the small one rightly is."""
    rng = random.Random(prompt)
    large, sure = rng.random() < 0.5, 1 - rng.random() ** 2 / 2
    return large, large == (rng.random() < sure), sure


def in_tokens(*tokens):
    reply = completion("".join(text for text, _ in tokens))
    reply["choices"][0]["logprobs"] = {"content": [{"token": t, "logprob": math.log(p)} for t, p in tokens]}
    return reply


def answer(body):
    large, small, sure = truth(prompt_of(body))
    if body["model"] == "large":
        return "Yes." if large else "No."
    return in_tokens(("yes" if small else "no", sure)) if body.get("logprobs") else "no logprobs were asked"


@pytest.fixture
def server(server):
    server.answer = answer
    return server


def run(server, rows=ROWS, job="prompts", **flags):
    options = {"model": "large", "cheap": SMALL, "agreement": 0.9, "price": PRICES, "out": "out"}
    return nightmill.run(job, rows_of(numbered(rows)), progress=False, **(server.options | options | flags))


def sent_to(server, model):
    return [prompt_of(body) for body in server.requests if body["model"] == model and not is_probe(body)]


def agreement(table):
    return sum(row["response"] == ("Yes." if truth(row["prompt"])[0] else "No.") for row in table.to_dicts())


def test_only_the_doubtful_rows_go_to_the_expensive_model_and_a_repeat_buys_nothing(server):
    table, figures = run(server, 1000), metrics()["cascade"]
    spared, expensive = table.filter(answered_by=SMALL), table.filter(answered_by=LARGE)
    assert table["prompt"].to_list() == numbered(1000)
    assert table.columns[:4] == ["prompt", "response", "answered_by", "status"]
    assert set(table["response"]) == {"Yes.", "No."}
    assert 900 <= 1000 * figures["bound"] <= agreement(table) < 1000
    assert 450 < len(spared) == figures["spared"] == 1000 - len(expensive)
    assert sorted(sent_to(server, "small")) == sorted(numbered(1000))
    assert sorted(sent_to(server, "large")) == sorted(expensive["prompt"])
    assert spared["cost"].to_list() == pytest.approx([SMALL_COST] * len(spared))
    assert expensive["cost"].to_list() == pytest.approx([SMALL_COST + LARGE_COST] * len(expensive))
    assert set(expensive["input_tokens"]) == {20}
    assert metrics()["spent"] == pytest.approx(table["cost"].sum())
    assert figures["saved"] == pytest.approx(1000 * LARGE_COST - table["cost"].sum())
    assert (metrics()["rows"], metrics()["statuses"], metrics()["cache_hits"]) == (1000, {"ok": 1000}, 0)
    sent = len(server.requests)
    assert run(server, 1000).equals(table)
    assert (len(server.requests), metrics()["cascade"]) == (sent, figures)


def test_the_expensive_answers_serve_a_run_without_the_cascade(server):
    run(server)
    run(server, cheap=None, agreement=None, out="alone")
    assert sorted(sent_to(server, "large")) == sorted(numbered(ROWS))


def test_the_command_plans_stops_at_the_budget_and_resumes_on_a_server_that_moved(cli, server, servers):
    flags = ["prompts", "--input", write_prompts(numbered(ROWS)), "--backend", "openai", "--model", "large"]
    flags += ["--base-url", server.url, "--cheap", SMALL, "--agreement", 0.9, "--price", "small=1,1"]
    flags += ["--price", "20,20", "--set", "max_completion_tokens=5"]
    planned = " ".join(cli("plan", *flags).stdout.split())
    assert f"Requests {2 * ROWS}" in planned
    assert re.search(r"the most that the run can take.* a sample of about \d\d rows", planned)
    assert not server.requests
    stopped = cli("run", *flags, "--out", "out", "--budget", 0.03)
    assert stopped.returncode == 3
    assert re.match(rf"[1-9]\d of {ROWS} rows", stopped.stdout)
    assert 0 < len(sent_to(server, "large")) <= (0.03 - ROWS * SMALL_COST) / LARGE_COST
    moved = servers()
    moved.answer = answer
    done = cli("resume", "out", "--budget", 1, "--base-url", moved.url)
    assert done.returncode == 0
    expensive = results().filter(answered_by=LARGE)["prompt"]
    said = " ".join(done.stdout.split())
    assert f"asked about {len(expensive)} of {ROWS} rows, and {SMALL} answered the other" in said
    assert re.search("saving about .* in at least 90.0% of rows", said)
    assert sorted(sent_to(server, "large") + sent_to(moved, "large")) == sorted(expensive)
    assert not sent_to(moved, "small")


def test_batches_take_three_rounds_of_the_expensive_model_and_give_the_same_table(server):
    live = run(server, out="live", cache="other")
    server.requests.clear()
    table = run(server, batch=True)
    assert table.drop("cost").equals(live.drop("cost"))
    assert (len(sent_to(server, "small")), sent_to(server, "large")) == (ROWS, [])
    assert len(server.batches.made) == 3
    assert sorted(map(prompt_of, server.batches.ran)) == sorted(table.filter(answered_by=LARGE)["prompt"])


@pytest.mark.parametrize("fewer", [{"limit": 100}, {"rows": 100}], ids=["a limit lifted", "rows appended"])
def test_more_rows_keep_the_expensive_answers_so_far_and_the_sample(server, fewer):
    trial = set(run(server, **fewer).filter(answered_by=LARGE)["prompt"])
    assert metrics()["cascade"]["rows"] == 100
    table = run(server)
    expensive = table.filter(answered_by=LARGE)["prompt"]
    assert trial < set(expensive)
    assert sorted(sent_to(server, "large")) == sorted(expensive)
    assert agreement(table) >= 0.9 * ROWS


def test_expensive_answers_stay_in_the_table_when_a_release_changes_a_built_in_job(server):
    trial = set(run(server, limit=100).filter(answered_by=LARGE)["prompt"])
    [paid] = Path("out").rglob("paid-*")
    paid.rename(paid.with_name(f"paid-{'0' * 32}"))  # 0.2.0 named it by a hash of the job's source
    assert trial < set(run(server).filter(answered_by=LARGE)["prompt"])


def test_shuffled_rows_and_an_added_column_cost_nothing(server):
    table = run(server)
    sent = len(server.requests)
    options = server.options | {"model": "large", "cheap": SMALL, "agreement": 0.9, "price": PRICES}
    shuffled = nightmill.run("prompts", rows_of(numbered(ROWS)[::-1]), **options)
    assert shuffled.reverse().equals(table)
    wider = [{**row, "id": number} for number, row in enumerate(rows_of(numbered(ROWS)))]
    for flags in ({"out": "wider"}, {"out": "by-id", "id": "id"}):
        assert nightmill.run("prompts", wider, **options, **flags).drop("id").equals(table)
    assert len(server.requests) == sent


@pytest.mark.parametrize("part", [{"shard": "2/3"}, {"sample": 100}])
def test_a_part_of_the_input_is_a_cascade_of_its_own(server, part):
    table = run(server, **part)
    assert len(table) == metrics()["cascade"]["rows"] == 100
    assert agreement(table) >= 90
    assert sorted(sent_to(server, "large")) == sorted(table.filter(answered_by=LARGE)["prompt"])


def test_joined_shards_resume_as_one_cascade_that_keeps_their_expensive_answers(cli, server):
    shards = [run(server, shard=f"{number}/2", out=f"shard{number}") for number in (1, 2)]
    assert cli("join", "shard1", "shard2", "--out", "out").returncode == 0
    assert cli("resume", "out").returncode == 0
    expensive = results().filter(answered_by=LARGE)["prompt"]
    assert set(pl.concat(shards).filter(answered_by=LARGE)["prompt"]) <= set(expensive)
    assert sorted(sent_to(server, "large")) == sorted(expensive)
    assert metrics()["cascade"]["rows"] == ROWS


def test_a_kill_in_the_expensive_half_costs_no_answer_and_changes_no_row(spawn, cli, server):
    whole = run(server, out="whole", cache="other")
    server.requests.clear()
    server.answered.clear()
    turns = itertools.count(1)  # not the requests so far, which may include later ones
    server.answer = lambda body: "<hang>" if body["model"] == "large" and next(turns) > 80 else answer(body)
    flags = ["--backend", "openai", "--model", "large", "--base-url", server.url, "--concurrency", 4]
    process = spawn(*prompts_run(ROWS, *flags, "--cheap", SMALL, "--agreement", 0.9))
    wait_until(lambda: len(sent_to(server, "large")) >= 84)
    process.kill()
    process.wait()
    server.answer = answer
    assert cli("resume", "out").returncode == 0
    assert results().drop("cost").equals(whole.drop("cost"))
    assert len(sent_to(server, "small")) == ROWS
    assert server.answered.total() <= ROWS + len(whole.filter(answered_by=LARGE)) + 4


def test_every_protocol_can_be_the_expensive_one(server, any_server):
    Path("job.toml").write_text(
        f'prompt = "{{prompt}}"\n[backends.quick]\n'
        f'backend = "openai"\nmodel = "small"\nbase_url = "{server.url}"'
    )
    any_server.answer = lambda body: "Yes."
    server.answer = lambda body: in_tokens(("yes", 0.9)) if body["model"] == "small" else "Yes."
    table = nightmill.run(
        "job.toml", rows_of(numbered(100)), cheap="quick", agreement=0.9, **any_server.options
    )
    assert set(table["response"]) == {"Yes."}
    assert set(table["answered_by"]) == {"quick", any_server.options["backend"]}


def test_rows_that_the_cheap_model_fumbles_go_to_the_expensive_one(server):
    fumbles = {
        "p3": lambda: error(400),
        "p40": lambda: completion("", refusal="no"),
        "p41": lambda: completion("ye", finish="length"),
        "p42": lambda: in_tokens(("yes " * 30, 1.0)),
        "p43": lambda: "yes",
    }
    server.answer = lambda body: (
        fumbles[prompt_of(body)]()
        if body["model"] == "small" and prompt_of(body) in fumbles
        else answer(body)
    )
    table = run(server)
    assert set(table.filter(pl.col("prompt").is_in(list(fumbles)))["answered_by"]) == {LARGE}
    assert metrics()["statuses"] == {"ok": ROWS}


def test_expensive_failures_stay_failures_and_a_resume_only_mends_them(server):
    def failing(body):
        return error(400) if body["model"] == "large" and prompt_of(body).endswith("7") else answer(body)

    server.answer = failing
    first = run(server)
    failed = set(first.filter(status="failed")["prompt"])
    assert failed == {prompt for prompt in sent_to(server, "large") if prompt.endswith("7")} != set()
    assert len(set(sent_to(server, "large"))) == len(sent_to(server, "large"))
    server.answer, server.requests = answer, []
    second = run(server)
    assert set(sent_to(server, "large")) <= failed
    assert set(second["status"]) == {"ok"}
    assert set(first.filter(answered_by=LARGE, status="ok")["prompt"]) <= set(
        second.filter(answered_by=LARGE)["prompt"]
    )
    assert agreement(second) >= 0.9 * ROWS


def test_confidence_that_is_noise_saves_little_and_breaks_nothing(server):
    server.answer = lambda body: (
        answer(body) if body["model"] == "large" else in_tokens(("yes", random.Random(str(body)).random()))
    )
    assert agreement(run(server)) >= 0.9 * ROWS
    assert metrics()["cascade"]["spared"] < 0.2 * ROWS


def test_a_schema_is_judged_by_its_enum_and_boolean_fields_alone(server):
    def fields(body):
        large, small, sure = truth(prompt_of(body))
        if body["model"] == "large":
            return json.dumps({"why": "I thought hard", "label": "aA"[large], "urgent": True})
        rambling = random.Random(str(body)).random() / 1000
        return in_tokens(
            *(('{"why": "', 1), ('the \\"label\\": ' * 9, rambling), ('", "label": "', rambling)),
            *(("aA"[small], math.sqrt(sure)), ('", "urgent":', 1), (" true", math.sqrt(sure)), ("}", 0.1)),
        )

    server.answer = fields
    table = run(server, 1000, settings={"schema": SCHEMA})
    assert metrics()["cascade"]["columns"] == ["label", "urgent"]
    assert sum(row["label"] == "aA"[truth(row["prompt"])[0]] for row in table.to_dicts()) >= 900
    assert metrics()["cascade"]["spared"] > 450
    assert "logprobs" not in table.columns


def test_named_backends_answer_under_their_names_each_with_its_own_parameters(server, servers):
    other = servers()
    other.answer = answer
    Path("job.toml").write_text(
        f'prompt = "{{prompt}}"\nbackend = "careful"\ncheap = "quick"\nagreement = 0.9\n'
        f'[backends.careful]\nbackend = "openai"\nmodel = "large"\nbase_url = "{server.url}"\n'
        f'[backends.quick]\nbackend = "vllm"\nmodel = "small"\nbase_url = "{other.url}"\n'
        "parameters = { top_k = 1 }\n"
    )
    settings = {"reasoning_effort": "high", "max_completion_tokens": 50}
    table = nightmill.run("job.toml", rows_of(numbered(100)), settings=settings, out="out")
    assert set(table["answered_by"]) == {"quick", "careful"}
    assert other.requests[0].items() >= {"temperature": 0, "top_k": 1, "max_completion_tokens": 50}.items()
    assert "reasoning_effort" not in other.requests[0]
    assert server.requests[0].keys() & {"reasoning_effort", "logprobs", "top_k"} == {"reasoning_effort"}
    assert metrics()["cascade"]["saved"] is None


@nightmill.job(choice=["agrees"])
async def asks(row, ctx):
    await ctx.ask("the same for both", model="third", temperature=0)
    return {"agrees": (await ctx.ask(row["prompt"])).text.lower().startswith("yes")}


def test_a_job_of_ones_own_declares_its_choice_and_may_ask_other_models_too(server):
    table = run(server, job=asks)
    assert sum(row["agrees"] == truth(row["prompt"])[0] for row in table.to_dicts()) >= 0.9 * ROWS
    assert metrics()["cascade"]["spared"] > 0.35 * ROWS
    assert sent_to(server, "third") == ["the same for both"]


def test_check_is_ranked_by_its_score(server):
    def verdict(body):
        large, small, sure = truth(re.search(r"key \d+", prompt_of(body))[0])
        said, chance = (large, 0.99) if body["model"] == "large" else (small, sure)
        word, other = ("Yes", "No") if said else ("No", "Yes")
        return completion(word, top_logprobs={word: math.log(chance), other: math.log(1 - chance)})

    server.answer = verdict
    triples = [
        {"head": f"PersonX loses key {n}", "relation": "xWant", "tail": "to look"} for n in range(ROWS)
    ]
    settings = {"method": "zero-shot", "design": "1", "constraints": "none", "decide": "score"}
    options = server.options | {"model": "large", "cheap": SMALL, "agreement": 0.9, "out": "out"}
    table = nightmill.run("check", triples, settings=settings, **options)
    assert sum(said == truth(f"key {n}")[0] for n, said in enumerate(table["plausible"])) >= 0.9 * ROWS
    assert metrics()["cascade"]["spared"] > 0.35 * ROWS


def test_steps_are_judged_by_the_last_answer_and_any_enum_before_it(server):
    def steps(body):
        if "response_format" in body:
            return in_tokens(('{"topic": "', 0.5), ("bug", 0.999), ('"}', 1))
        return in_tokens(("a long digest " * 9, 1e-9)) if prompt_of(body) == "digest bug" else answer(body)

    server.answer = steps
    Path("job.toml").write_text(
        '[[steps]]\nname = "sort"\nprompt = "{prompt}"\nschema.properties.topic.enum = ["bug", "wish"]\n'
        '[[steps]]\nname = "digest"\nprompt = "digest {topic}"\n'
        '[[steps]]\nname = "response"\nprompt = "{prompt}"\nparameters.temperature = 0.7\n'
    )
    assert agreement(run(server, job="job.toml")) >= 0.9 * ROWS
    assert metrics()["cascade"]["columns"] == ["topic", "response"]
    assert metrics()["cascade"]["spared"] > 0.35 * ROWS
    assert {body["temperature"] for body in server.requests if body["model"] == "small"} == {0}


def test_the_fields_of_a_schema_that_are_choices():
    class Mood(enum.Enum):
        GLAD = "glad"

    class Review(pydantic.BaseModel):
        mood: Mood
        maybe: Mood | None
        stars: Literal[1, 2]
        tags: list[Mood]
        urgent: bool | None
        why: str | None
        count: int
        either: Mood | str
        replies: "list[Review]"

    class Page(Review):
        pass

    assert structure_of(Page).choice_fields == ["mood", "maybe", "stars", "tags", "urgent"]


def test_a_cheap_model_that_answers_no_row_stops_the_run(server):
    server.answer = lambda body: error(400, message="too long") if body["model"] == "small" else answer(body)
    with pytest.raises(RunStopped, match=r"small answered no row.*too long"):
        run(server, 10)
    assert not sent_to(server, "large")


async def undeclared(row, ctx):
    return {}


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"job": undeclared}, r"does not declare one.*@job\(choice="),
        ({"settings": {"n": 3}}, "one answer a row"),
        ({"settings": {"schema": {"properties": {"why": {"type": "string"}}}}}, "enum or a Boolean"),
        ({"vary": {"temperature": [0, 1]}}, "cannot go with --vary"),
        ({"cheap": None}, "--agreement needs --cheap"),
        ({"cheap": LARGE}, "the run's own model"),
        ({"cheap": "locl"}, "local"),
        ({"cheap": "thinker"}, "gives no log-probabilities"),
        ({"cheap": "claude"}, "gives no log-probabilities"),
        ({"job": "embed"}, "each step must be a prompt"),
        ({"price": {"": [20, 20]}, "budget": 1}, "small"),
    ],
)
def test_what_cannot_be_a_cascade_is_refused_before_anything_is_sent(server, flags, reason, monkeypatch):
    Path("config.toml").write_text(
        f'[backends.thinker]\nbackend = "openai"\nbase_url = "{server.url}"\n'
        'parameters = { reasoning_effort = "high" }\n'
        f'[backends.claude]\nbackend = "anthropic"\nbase_url = "{server.url}"\n'
    )
    monkeypatch.setenv("NIGHTMILL_CONFIG", "config.toml")
    with pytest.raises(UsageError, match=reason):
        run(server, **flags)
    assert not server.requests


@pytest.mark.parametrize(
    ("yes", "no"),
    [
        ("*****", "*"),
        ("C#", "C"),
        ("--", "-"),
        ("...", "."),
        ("👍🏽", "👍"),
        ("MB", "Mb"),
        ("5!", "5"),
        ("1.10", "1.1"),
    ],
)
def test_answers_that_look_alike_stay_apart(server, yes, no):
    def says(body):
        large, small, sure = truth(prompt_of(body))
        text = yes if (large if body["model"] == "large" else small) else no
        return in_tokens((text, sure))

    server.answer = says
    rows = [(truth(row["prompt"]), row) for row in run(server).to_dicts()]
    for (large, small, _), row in rows:
        assert row["response"] == (yes if (large if row["answered_by"] == LARGE else small) else no)
    assert sum(row["response"] == (yes if large else no) for (large, _, _), row in rows) >= 0.9 * ROWS
    assert metrics()["cascade"]["spared"] > 0.35 * ROWS


def test_a_step_that_the_first_rows_skip_is_still_a_choice(server):
    Path("job.toml").write_text(
        f'[[steps]]\nname = "response"\nprompt = "{{prompt}}"\nwhen = "prompt not in {numbered(40)}"\n'
    )
    table = run(server, job="job.toml")
    assert table["response"].is_null().to_list() == [True] * 40 + [False] * (ROWS - 40)
    assert set(table["status"]) == {"ok"}
    assert metrics()["cascade"]["spared"] > 0.25 * ROWS


@nightmill.job(choice=["label"])
async def misspelt(row, ctx):
    return {"lable": (await ctx.ask(row["prompt"])).text}


@pytest.mark.parametrize(
    ("job", "reply", "reason"),
    [
        ("prompts", in_tokens(("a long story " * 9, 0.5)), "32 of the first 32 replies are longer"),
        ("prompts", "yes", "came without log-probabilities"),
        (misspelt, in_tokens(("yes", 0.5)), "returns no such column"),
    ],
)
def test_what_the_first_cheap_answers_show_is_refused_before_the_expensive_model_is_paid(
    server, job, reply, reason
):
    server.answer = lambda body: reply
    with pytest.raises(RunStopped, match=reason):
        run(server, job=job)
    assert len(sent_to(server, "small")) == len(server.requests) <= 32
