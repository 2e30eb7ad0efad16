"""An answer comes from the model that was named, whatever the server has behind that name."""

import asyncio
import json
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

import pytest
from aiohttp import web
from fake_openai import FakeOpenAI, completion, error, prompt_of
from support import metrics, numbered, prompts_run, results, rows_of

import nightmill
from nightmill.backends.model_names import answering_model
from nightmill.engine import start


class Checkpoints(FakeOpenAI):
    """It answers with the name of its weights, and tells that name as one kind of server does."""

    model = "tuned"

    def __init__(self, kind_of_server, weights):
        super().__init__()
        self.tells, self.weights, self.listings, self.failing = kind_of_server, weights, 0, ()
        self.answer = self._answer

    def _answer(self, body):
        if prompt_of(body) in self.failing:
            return error(400, message="not now")
        return completion(self.weights) | {
            "model": self.weights if self.tells == "replies" else body["model"]
        }

    async def _models(self, request):
        self.listings += 1
        if isinstance(self.tells, int):
            return error(self.tells)
        entry = {"id": self.model, "created": self.listings}
        if self.tells == "vllm":
            entry["root"] = f"/checkpoints/{self.weights}"
        if self.tells == "llama.cpp":
            entry["meta"] = {"n_params": 7, "size": 9, "n_ctx": self.listings}
        return web.json_response({"data": [entry]})

    def more_routes(self):
        async def props(request):
            return web.json_response({"model_path": f"/{self.weights}.gguf"})

        async def tags(request):
            return web.json_response({"models": [{"name": "tuned:latest", "digest": self.weights}]})

        return {"llama.cpp": [web.get("/props", props)], "ollama": [web.get("/api/tags", tags)]}.get(
            self.tells, []
        )


@pytest.fixture
def serve():
    started = []

    def serve(tells, weights="one"):
        started.append(Checkpoints(tells, weights))
        started[-1].start()
        return started[-1]

    def stop(server):
        started.remove(server)
        server.stop()

    serve.stop = stop
    yield serve
    for server in started:
        server.stop()


LISTING = ["vllm", "llama.cpp", "ollama"]


def run(server, out, rows=3, **flags):
    options = server.options | {"out": out, "progress": False} | flags
    return nightmill.run("prompts", rows_of(numbered(rows)), **options)["response"].to_list()


def resume(out, **flags):
    class Silent:
        begin = update = notice = lambda self, _: None

    asyncio.run(start.resume(Path(out), flags, Silent()))
    return results(out)["response"].to_list()


def planned(server, **flags):
    return asyncio.run(start.plan("prompts", rows_of(numbered(3)), server.options | flags)).requests


@pytest.mark.parametrize("tells", LISTING)
@pytest.mark.parametrize("is_named", [True, False])
def test_checkpoints_under_one_name_share_no_answers(serve, tells, is_named):
    server = serve(tells)
    for turn, (weights, new) in enumerate([("one", 3), ("two", 3), ("three", 3), ("one", 0), ("two", 0)]):
        server.weights, before = weights, len(server.requests)
        assert planned(server) == new
        assert run(server, f"out{turn}" if is_named else None) == [weights] * 3
        assert len(server.requests) - before == new
    assert is_named or len(list(Path("runs").iterdir())) == 3


def test_a_finished_run_resumes_as_it_was_and_its_command_refuses_new_weights(serve):
    server = serve("vllm")
    run(server, "first")
    server.weights = "two"
    run(server, "out")
    server.weights = "three"
    assert resume("out") == ["two"] * 3
    assert metrics()["weights"] == {"tuned": "/checkpoints/two"}
    with pytest.raises(nightmill.UsageError, match=r"weights .*/checkpoints/two.*/checkpoints/three"):
        run(server, "out")
    assert len(server.requests) == 6
    assert planned(server, out="out") == 3
    assert run(server, "out", overwrite=True) == ["three"] * 3
    serve.stop(server)
    assert planned(server, out="out") == 0
    assert resume("out") == run(server, "out") == ["three"] * 3
    with pytest.raises(nightmill.RunStopped, match="Only the server can say"):
        run(server, "new", patience=0.01)


@pytest.mark.parametrize("tells", ["vllm", "replies"])
@pytest.mark.parametrize("way", ["put back", "overwrite", "any model"])
def test_rows_that_are_left_stop_at_other_weights_and_each_way_on_works(serve, tells, way):
    server = serve(tells)
    server.failing = ["p1"]
    run(server, "out")
    server.weights, server.failing = "two", ()
    with pytest.raises(nightmill.RunStopped, match=r"one.*two.*--overwrite.*--any-model"):
        resume("out")
    if way == "put back":
        server.weights = "one"
        assert resume("out") == ["one"] * 3
    elif way == "overwrite":
        assert run(server, "out", overwrite=True) == ["two"] * 3
        assert len(server.requests) == 6
    else:
        assert resume("out", any_model=True) == resume("out") == ["one", "two", "one"]
        server.weights = "one"
        assert run(server, "later", rows=4) == ["one"] * 4


@pytest.mark.parametrize("tells", ["vllm", "replies"])
def test_a_change_in_the_middle_of_a_run_stops_it(serve, tells):
    server = serve(tells)
    usual = server.answer

    def restart(body):
        if prompt_of(body) == "p2" and server.weights == "one":
            server.weights = "two"
            return error(503, headers={"retry-after-ms": "1"})
        return usual(body)

    server.answer = restart
    with pytest.raises(nightmill.RunStopped, match=r"one.*two"):
        run(server, "out", rows=5, concurrency=1)
    server.answer, server.weights = usual, "one"
    assert resume("out") == ["one"] * 5


@pytest.mark.parametrize("lists_too", [False, True])
def test_replies_in_flight_from_new_weights_are_kept_for_their_own_run(serve, lists_too):
    server = serve("vllm" if lists_too else "replies")

    def swap(body):
        server.weights = "one" if len(server.requests) == 1 else "two"
        return completion(server.weights) | {"model": server.weights}

    server.answer, server.latency = swap, 0.05
    run(server, "out", rows=1, settings={"temperature": 0})
    with pytest.raises(nightmill.RunStopped, match=r"one.*two"):
        run(server, "out", rows=20, concurrency=20, settings={"temperature": 0})
    assert run(server, "new", rows=20, settings={"temperature": 0}) == ["two"] * 20
    assert len(server.requests) == 21


class SwappedDuringListing(Checkpoints):
    """After its first reply it is asked for its list, and the other replies overtake that."""

    def __init__(self):
        super().__init__("vllm", "one")
        self.arrivals, self.swapped = 0, asyncio.Event()
        self.answer = lambda body: completion(self.weights) | {"model": self.weights}

    async def _chat(self, request):
        self.arrivals += 1
        if self.arrivals > 1:
            await self.swapped.wait()
        return await super()._chat(request)

    async def _models(self, request):
        listing = await super()._models(request)
        if self.arrivals and not self.swapped.is_set():
            self.weights = "two"
            self.swapped.set()
            await asyncio.sleep(0.2)
        return listing


async def ask_twice_in_each_branch(row, ctx):
    async def branch():
        return [(await ctx.ask("same")).text for _ in range(2)]

    async def deeper():
        return [(await ctx.ask("same")).text, *await asyncio.create_task(branch())]

    return {"replies": await asyncio.gather(deeper(), deeper())}


@pytest.mark.parametrize("swapped_at", range(2, 7))
def test_a_kept_reply_from_new_weights_stays_with_the_call_that_took_it(serve, swapped_at):
    server = serve("replies")

    def answer(body):
        weights = "two" if len(server.requests) >= swapped_at else "one"
        return completion(f"{weights} {len(server.requests)}") | {"model": weights}

    def replies(**flags):
        options = server.options | {"out": "out", "progress": False, "concurrency": 1}
        return nightmill.run(ask_twice_in_each_branch, **options, **flags)["replies"].to_list()

    server.answer = answer
    with pytest.raises(nightmill.RunStopped, match="now answers"):
        replies()
    assert replies(overwrite=True) == replies()
    assert len(server.requests) == swapped_at - 1 + 6


def test_replies_that_overtake_an_outdated_listing_are_kept_too():
    server = SwappedDuringListing().start()
    try:
        with suppress(nightmill.RunStopped):
            run(server, "out", rows=4, settings={"temperature": 0})
        assert run(server, "new", rows=4, settings={"temperature": 0}) == ["two"] * 4
        assert len(server.requests) == 5
    finally:
        server.stop()


def test_new_runs_with_any_model_share_no_answers_between_checkpoints(serve):
    server = serve("vllm")
    assert run(server, "one", any_model=True) == ["one"] * 3
    server.weights = "two"
    assert run(server, "two", any_model=True) == ["two"] * 3


def test_a_new_run_warns_of_answers_that_were_stored_without_their_weights(serve):
    server = serve("vllm")
    run(server, "old")
    assert "recorded no weights" not in Path("old/run.log").read_text()
    with closing(sqlite3.connect("cache/cache.db")) as store, store:
        undated = "json_remove(CAST(value AS TEXT), '$.value.answered_at', '$.value.model')"
        store.execute(f"UPDATE Cache SET value = CAST({undated} AS BLOB) WHERE key != 'format'")
    assert run(server, "new") == ["one"] * 3
    assert Path("new/run.log").read_text().count("recorded no weights") == 1
    nightmill.run("prompts", rows_of(numbered(5)), out="new", progress=False, **server.options)
    assert "weights" in metrics("old")
    assert "weights" not in metrics("new")


def test_a_new_run_drops_stored_answers_once_a_reply_names_another_model(serve):
    server = serve("replies")
    run(server, "first")
    server.weights = "two"
    assert run(server, "out", rows=5) == ["two"] * 5
    assert (len(server.requests), metrics()["models"]) == (8, {"two": 5})
    assert run(server, "again", rows=5) == ["two"] * 5
    assert resume("first") == ["one"] * 3
    assert len(server.requests) == 8


@pytest.mark.parametrize("tells", ["vllm", "replies"])
def test_replicas_that_differ_stop_the_run(serve, tells):
    one, two = serve(tells), serve(tells, "two")
    one.latency = two.latency = 0.05  # so that requests overlap, and both replicas get some
    with pytest.raises(nightmill.RunStopped, match="--any-model"):
        run(one, "out", rows=20, base_url=[one.url, two.url], concurrency=4)
    assert set(resume("out", any_model=True)) == {"one", "two"}


def test_two_names_that_one_model_answers_stop_the_run(serve):
    server = serve("replies", "llama-70b")
    with pytest.raises(nightmill.RunStopped, match=r"answers both .* with the model 'llama-70b'"):
        run(server, "out", model=None, vary={"model": ["gemma", "mistral"]})
    assert run(server, "alone", model="gemma") == ["llama-70b"] * 3
    aliases = {"model": ["llama-70b", "meta/llama-70b", "llama-70b-latest"]}
    assert run(server, "aliases", model=None, vary=aliases) == ["llama-70b"] * 9


@pytest.mark.parametrize("name", ["tuned", "gpt-6-luna"], ids=["alias", "deployment"])
def test_a_new_dated_snapshot_buys_no_table_again(serve, name):
    server = serve("replies", old := f"{name}-2026-01-15")
    run(server, "first")
    server.weights = new = f"{name}-2026-08-01"
    assert run(server, "out", rows=4) == [old, old, old, new]
    assert metrics()["models"] == {old: 3, new: 1}


@pytest.mark.parametrize(
    ("asked", "one", "other", "are_same"),
    [
        ("gpt-4o", "openai/gpt-4o", "azure/gpt-4o-2024-08-06", True),
        ("claude", "claude-20250514", "claude@20251101", True),
        ("mistral-large-latest", "mistral-large-2407", "mistral-large-2411", True),
        ("gpt-3.5-turbo", "gpt-3.5-turbo-0613", "gpt-3.5-turbo-0125", True),
        ("llama3", "llama3", "llama3:latest", True),
        ("openrouter/auto", "gemma", "mistral", True),
        ("tuned", "tuned-1000", "tuned-2000", False),
        ("tuned", "tuned-0500", "tuned-1500", False),
        ("final", "/a/final", "/b/final", False),
        ("gpt-4o", "gpt-4o", "gpt-4o-mini", False),
    ],
)
def test_spellings_of_one_model(asked, one, other, are_same):
    assert (answering_model(asked, one) == answering_model(asked, other)) == are_same


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_moved_run_keeps_its_answers_and_gives_neither_server_the_others(serve, temperature):
    a, b, settings = serve("nothing", "A"), serve("nothing", "B"), {"temperature": temperature}
    a.failing = ["p1"]
    run(a, "out", settings=settings)
    a.failing = ()
    assert planned(b, out="out", settings=settings) == 1
    assert run(b, "out", settings=settings) == ["A", "B", "A"]
    assert run(a, "on-a", settings=settings) == ["A"] * 3
    assert run(b, "on-b", settings=settings) == ["B"] * 3
    assert resume("out") == resume("out", base_url=[a.url]) == ["A", "B", "A"]
    assert (len(a.requests), len(b.requests)) == (4, 4)


def test_a_run_that_takes_a_new_store_gets_no_answers_of_its_other_weights(serve):
    server = serve("vllm", "two")
    run(server, "other", cache="theirs")
    server.weights = "one"
    run(server, "out")
    assert resume("out", cache="theirs", new_store=True) == ["one"] * 3


@pytest.mark.parametrize("status", [403, 500])
def test_a_listing_that_always_fails_is_soon_left_alone(serve, status):
    server = serve(status)
    assert run(server, "out", rows=20, concurrency=1) == run(server, "again", rows=20) == ["one"] * 20
    assert len(server.requests) == 20
    assert server.listings <= 3


def test_shards_join_only_with_the_same_weights_and_resume_with_them(serve, cli):
    server = serve("vllm")
    run(server, "a1", rows=4, shard="1/2")
    run(server, "a2", rows=4, shard="2/2")
    server.weights = "two"
    run(server, "b1", rows=4, shard="1/2")
    run(server, "b2", rows=4, shard="2/2")
    refused = cli("join", "a1", "b2", "--out", "mixed")
    assert (refused.returncode, "/checkpoints/two" in refused.stderr) == (2, True)
    assert cli("join", "b1", "b2", "--out", "out").returncode == 0
    assert metrics()["models"] == {"tuned": 4}
    assert resume("out") == ["two"] * 4
    assert len(server.requests) == 8


def test_the_results_say_which_model_answered(serve, cli):
    server = serve("replies", "<b>llama</b>")
    done = cli(*prompts_run(2, *server.flags, "--revision", "retrained"))
    assert "Answered by <b>llama</b>; revision retrained." in done.stdout
    assert (metrics()["models"], metrics()["revision"]) == ({"<b>llama</b>": 2}, "retrained")
    cli("report", "out")
    assert "Answered by &lt;b&gt;llama&lt;/b&gt;; revision retrained." in Path("out/report.html").read_text()
    assert json.loads(cli("store", "info", "--json").stdout)["answers"] == 2


def test_batches_count_each_model_once_and_never_mix_two(serve):
    server = serve("replies")
    run(server, "first", batch=True)
    assert metrics("first")["models"] == {"one": 3}
    server.weights = "two"
    with pytest.raises(nightmill.RunStopped, match=r"both '\w+' and '\w+'.*--revision"):
        run(server, "out", rows=4, batch=True)
    assert run(server, "out", rows=4, batch=True, overwrite=True, revision="two") == ["two"] * 4


def test_a_folder_of_an_earlier_release_keeps_the_first_keys_under_new_weights(serve):
    server = serve("vllm")
    run(server, "out")
    Path("out/.nightmill/models.json").unlink()
    server.weights = "two"
    run(server, "other")
    assert resume("out") == ["one"] * 3
    assert len(server.requests) == 6


def test_a_lost_folder_does_not_tie_a_run_to_weights_that_are_gone(serve, tmp_path):
    server, flags = serve("vllm"), {"cache": f"file://{tmp_path}/store", "price": [0, 1000]}
    flags["settings"] = {"max_completion_tokens": 10}
    with pytest.raises(nightmill.RunStopped, match="budget"):
        run(server, "out", budget=0.012, **flags)
    shutil.rmtree("out")
    server.weights = "two"
    assert run(server, "out", **flags) == ["two"] * 3
