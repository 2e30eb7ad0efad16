"""Prices, the budget, the flex tier and the provider's prompt cache."""

import json

import pytest
from fake_openai import completion, prompt_of
from support import metrics, numbered, prompts_run, results, rows_of, wait_until

import nightmill

USAGE = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 800}}
LISTED = (200 * 0.10 + 800 * 0.01 + 100 * 0.50) / 1e6
# With these, a request can cost one cent at most, and the fake's five output tokens cost half a cent.
CENT_AT_WORST = ["--price", "0,1000", "--set", "max_completion_tokens=10"]


def run(server, prompts, **flags):
    return nightmill.run("prompts", rows_of(prompts), **{**server.options, **flags})


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, LISTED),
        ({"flex": True}, LISTED / 2),
        ({"batch": True}, LISTED / 2),
        ({"price": [1, 2, 0.5]}, (200 + 400 + 200) / 1e6),
        ({"model": "mine", "price": {"mine": [1, 2]}}, (1000 + 200) / 1e6),
        ({"model": "unheard-of"}, None),
        ({"backend": "vllm"}, None),
    ],
)
def test_a_row_is_priced_by_its_usage(server, flags, expected):
    server.answer = lambda body: completion("x", usage=USAGE, service_tier=body.get("service_tier"))
    table = run(server, ["a"], out="out", **flags)
    assert table.select("input_tokens", "output_tokens").row(0) == (1000, 100)
    assert table["cost"][0] == metrics()["spent"] == (expected and pytest.approx(expected))


def test_the_tier_of_the_reply_and_a_very_long_prompt_change_the_price(server):
    usage = {"prompt_tokens": 300_000, "completion_tokens": 1000}
    server.answer = lambda body: completion("x", usage=usage, service_tier="default")
    assert run(server, ["a"], flex=True)["cost"][0] == pytest.approx((300_000 * 0.2 + 1000 * 0.75) / 1e6)
    assert server.requests[0]["service_tier"] == "flex"


def test_what_was_spent_is_told_from_what_the_store_saved(server):
    run(server, numbered(3), price=[0, 1000])
    run(server, numbered(10), price=[0, 1000], out="out")
    assert (metrics()["spent"], metrics()["saved"]) == pytest.approx((0.035, 0.015))


def test_the_budget_holds_across_resumes(server, cli):
    server.latency = 0.02
    arguments = prompts_run(100, *server.flags, *CENT_AT_WORST)
    stopped = cli(*arguments, "--budget", 0.201)
    assert stopped.returncode == 3
    assert "budget" in stopped.stderr
    assert len(server.requests) == 39  # a 40th could have cost a whole cent
    assert cli("resume", "out").returncode == cli(*arguments).returncode == 3
    assert len(server.requests) == 39
    assert cli("resume", "out", "--budget", 1).returncode == 0
    assert metrics()["spent"] == pytest.approx(results()["cost"].sum()) == pytest.approx(0.5)


def test_requests_lost_to_a_kill_count_against_the_budget(server, spawn, cli):
    server.answer = lambda body: "<hang>"
    process = spawn(*prompts_run(100, *server.flags, *CENT_AT_WORST, "--budget", 0.055))
    wait_until(lambda: len(server.requests) == 5)
    process.kill()
    process.wait()
    server.answer = lambda body: "ok"
    assert cli("resume", "out").returncode == 3
    assert len(server.requests) == 5
    assert json.loads(cli("status", "out", "--json").stdout)["unconfirmed"] == pytest.approx(0.05)


def test_a_budget_with_no_known_price_is_refused(server):
    with pytest.raises(nightmill.UsageError, match="--price"):
        run(server, ["a"], model="unheard-of", budget=5)
    assert not server.requests


def marked_parts(body):
    parts = [part for one in body["messages"] if isinstance(one["content"], list) for part in one["content"]]
    return [part["text"] for part in parts if "prompt_cache_breakpoint" in part]


def test_only_a_shared_prefix_is_written_to_the_prompt_cache(server):
    rules = "Follow this rule.\n" * 400
    prompts = [f"{rules}Row {number}" for number in range(5)]
    run(server, prompts)
    assert sorted(map(prompt_of, server.requests)) == prompts
    assert sorted(map(marked_parts, server.requests)) == [[], *[[rules]] * 4]
    server.requests.clear()
    run(server, numbered(3), settings={"system": rules})
    assert sorted(map(marked_parts, server.requests)) == [[], [rules], [rules]]
    assert all(body["prompt_cache_options"] == {"mode": "explicit"} for body in server.requests)


def test_unique_long_prompts_turn_the_cache_off_and_others_are_left_alone(server):
    long_prompts = [f"{number} " * 4000 for number in range(2)]
    run(server, long_prompts)
    assert [(marked_parts(body), "prompt_cache_options" in body) for body in server.requests] == [
        ([], True)
    ] * 2
    server.requests.clear()
    run(server, long_prompts, model="gpt-4o-mini")
    run(server, ["short"])
    assert [set(body) for body in server.requests] == [{"model", "messages"}] * 3
