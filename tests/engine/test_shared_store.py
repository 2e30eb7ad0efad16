"""A store on shared storage, through the loss of machines, and shards under one budget."""

import asyncio
import fcntl
import itertools
import json
import os
import shutil
import signal
import sqlite3
import tempfile
import time
from collections import namedtuple
from contextlib import closing
from pathlib import Path

import pytest
from fake_openai import completion, error, prompt_of
from s3_server import free_port, s3_server
from support import echoes, metrics, numbered, prompts_run, results, rows_of, wait_until, write_prompts

import nightmill
from nightmill.engine.folder.run_folder import RunFolder
from nightmill.store.shared.bucket import Bucket, Unreachable
from nightmill.store.shared.frames import Chunk
from nightmill.store.shared.importer import Importer
from nightmill.store.shared.upkeep import describe, merge, prune
from nightmill.store.shared.working_copy import WorkingCopy
from nightmill.store.upkeep import Selection

# A request can cost one cent at most, and the fake's five output tokens cost half a cent.
CENT_AT_WORST = ["--price", "0,1000", "--set", "max_completion_tokens=10"]
CHEAP = {"prompt_tokens": 10, "completion_tokens": 1}
PRICED = {"price": [0, 1000], "settings": {"max_completion_tokens": 10}}


@pytest.fixture(autouse=True)
def node_disk(tmp_path, monkeypatch):
    (disk := tmp_path / "node").mkdir()
    monkeypatch.setenv("TMPDIR", str(disk))
    monkeypatch.setattr(tempfile, "tempdir", str(disk))


@pytest.fixture
def store(tmp_path):
    return f"file://{tmp_path}/store"


def run(server, count, **flags):
    return nightmill.run("prompts", rows_of(numbered(count)), **{"out": "out", **server.options, **flags})


def lose_machine(process=None):
    if process:
        process.kill()
        process.wait()
    shutil.rmtree("node")
    shutil.rmtree("out")
    Path("node").mkdir()


def keys_in(copy):
    with closing(sqlite3.connect(copy.folder / "cache.db")) as database:
        return dict(database.execute("SELECT key, value FROM Cache WHERE key != 'format'"))


def test_a_folder_on_a_network_file_system_is_shared_and_gets_no_database_or_lock(
    server, tmp_path, monkeypatch
):
    mount = namedtuple("mount", "mountpoint fstype")
    mounts = [mount("/", "ext4"), mount(str(tmp_path / "home"), "nfs4")]
    monkeypatch.setattr("psutil.disk_partitions", lambda **_: mounts)
    locked, flock = [], fcntl.flock

    def noting_flock(file, mode):
        locked.append(getattr(file, "name", ""))
        flock(file, mode)

    monkeypatch.setattr(fcntl, "flock", noting_flock)
    for out in ("home/first", "home/second"):
        assert run(server, 5, cache="home/cache", out=out)["response"].to_list() == echoes(numbered(5))
    assert len(server.requests) == 5
    assert not list(Path("home").rglob("*.db*"))
    assert not any("home" in Path(name).parts for name in locked)
    assert not list(Path("node").glob("*/*/copy-*"))

    folder = RunFolder(Path("home/first"))
    with folder.locked(), pytest.raises(nightmill.UsageError, match="Another nightmill"):
        run(server, 5, cache="home/cache", out="home/first")
    monkeypatch.setattr("nightmill.engine.folder.lease._WATCH_SECONDS", 0.1)
    (folder.work / "lease").write_text(json.dumps({"host": "dead", "pid": 1, "renewed": time.time()}))
    run(server, 5, cache="home/cache", out="home/first")


def test_a_run_goes_on_under_its_budget_when_its_machine_and_folder_are_lost(server, cli, spawn, store):
    hold = asyncio.Event()

    async def answer(body):
        if len(server.requests) > 20:
            await hold.wait()
        return "ok"

    server.answer = answer
    arguments = prompts_run(100, *server.flags, *CENT_AT_WORST, "--cache", store, "--concurrency", 2)
    process = spawn(*arguments, "--budget", 0.3)
    wait_until(
        lambda: Path("store/format.json").exists() and server.in_flight == 2 and len(server.requests) > 21
    )
    wait_until(lambda: describe(store).answers >= 19)
    lose_machine(process)
    server.answer = lambda body: "ok"
    stopped = cli(*arguments, "--budget", 0.3)
    assert stopped.returncode == 3, stopped.stderr
    assert 50 <= len(server.requests) <= 60
    lose_machine()
    assert cli(*arguments, "--budget", 1).returncode == 0
    assert len(server.requests) <= 103
    assert metrics()["spent"] + metrics()["unconfirmed"] >= 0.005 * len(server.requests)


@pytest.mark.parametrize("moment", ["create", "poll", "delete"])
def test_a_batch_is_bought_once_wherever_its_machine_is_lost(server, cli, spawn, store, moment):
    arguments = prompts_run(20, *server.flags, *CENT_AT_WORST, "--cache", store, "--batch", "--budget", 20)
    process = spawn(*arguments)
    server.batches.after = lambda name: process.kill() if name == moment else None
    assert process.wait(90) == -signal.SIGKILL
    lose_machine()
    server.batches.after = lambda name: None
    assert cli(*arguments).returncode == 0
    assert results()["response"].to_list() == echoes(numbered(20))
    assert len(server.batches.made) == 1
    assert (metrics()["spent"], metrics()["unconfirmed"]) == pytest.approx((0.05, 0))


def test_nothing_rests_on_a_listing(server, store, monkeypatch):
    with pytest.raises(nightmill.RunStopped, match="budget"):
        run(server, 30, cache=store, budget=0.1, **PRICED)
    lose_machine()
    monkeypatch.setattr(Bucket, "sizes", lambda *_: {})
    run(server, 30, cache=store, budget=1, **PRICED)
    assert len(server.requests) == 30
    assert metrics()["spent"] == pytest.approx(0.15)


def test_a_store_that_is_down_stops_the_sending_and_loses_nothing(server, store, monkeypatch):
    monkeypatch.setattr("nightmill.store.shared.store._MOST_SECONDS_BEHIND", 0.2)
    monkeypatch.setattr("nightmill.store.shared.store._CLOSING_SECONDS", 0.2)
    write, server.latency = Bucket.write, 0.02

    def failing(*arguments):
        if server.requests:
            raise Unreachable("It is down.")
        write(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "write", failing)
        patch.setattr("nightmill.store.shared.store._PUBLISH_SECONDS", 0.05)
        with pytest.raises(nightmill.RunStopped, match="It is down"):
            run(server, 200, cache=store, patience=1, concurrency=1)
    assert 0 < len(server.requests) <= 12
    monkeypatch.setattr("nightmill.store.shared.store._MOST_SECONDS_BEHIND", 60)
    monkeypatch.setattr(Bucket, "sizes", lambda *_: {})
    run(server, 200, cache=store)
    assert len(server.requests) == 200


def test_a_night_leaves_few_files_and_a_reader_finds_them_all_at_any_moment(store, monkeypatch):
    monkeypatch.setattr(Bucket, "_sync", lambda *_: None)
    with closing(WorkingCopy(store)) as writer, closing(WorkingCopy(store)) as follower:
        for number in range(300):
            writer.publisher.add([Chunk([(f"k{number}", 0.0, b"{}")])])
            writer.publisher.publish()
            writer.publisher.merge()
            if number % 37 == 0:
                follower.importer.catch_up()
                assert len(keys_in(follower)) == number + 1
        assert len(list(Path("store/answers").iterdir())) == 1 + 2 + 12
        monkeypatch.setattr(Bucket, "sizes", lambda *_: {})
        with closing(WorkingCopy(store)) as successor:
            successor.importer.catch_up([writer.writer])
            assert len(keys_in(successor)) == 300


def test_a_torn_file_is_never_read_as_an_answer(server, cli, store):
    run(server, 5, cache=store)
    file = max(Path("store/answers").iterdir(), key=lambda one: one.stat().st_size)
    whole = file.read_bytes()
    with closing(WorkingCopy(store)) as copy:
        copy.importer.catch_up()
        sound = keys_in(copy)
    for cut in range(0, len(whole), 41):
        for damaged in (whole[:cut], whole[:cut] + bytes([whole[cut] ^ 4]) + whole[cut + 1 :]):
            file.write_bytes(damaged)
            with closing(WorkingCopy(store)) as copy:
                copy.importer.catch_up()
                assert keys_in(copy).items() <= sound.items()
    file.write_bytes(whole[:50])
    verdict = cli("store", "verify", "--cache", store)
    assert (verdict.returncode, file.name in "".join((verdict.stdout + verdict.stderr).split())) == (1, True)
    assert run(server, 5, cache=store)["response"].to_list() == echoes(numbered(5))
    assert cli("store", "prune", "--damaged", "--yes", "--cache", store).returncode == 0
    assert cli("store", "verify", "--cache", store).returncode == 0


def test_a_store_is_known_by_its_answers_when_its_small_files_are_missing(server, store):
    run(server, 5, cache=store)
    shutil.rmtree("store/marks")
    Path("store/format.json").unlink()
    assert describe(store).answers == 5
    run(server, 5, cache=store)
    assert len(server.requests) == 5


def test_a_local_store_merges_in_and_the_commands_work(server, cli, store):
    run(server, 6)
    run(server, 2, model="other", out="other")
    assert cli("store", "merge", "cache", "--cache", store).returncode == 0
    assert cli("resume", "out", "--cache", store).returncode == 0
    plan = cli("plan", *prompts_run(6, *server.flags, "--cache", store, "--json")[1:])
    assert json.loads(plan.stdout)["answers_stored"] == 6
    assert len(server.requests) == 8
    assert cli("store", "prune", "--model", "other", "--yes", "--cache", store).returncode == 0
    assert json.loads(cli("store", "info", "--json", "--cache", "store").stdout)["answers"] == 6
    assert cli("store", "merge", store, "--cache", "back").returncode == 0
    assert cli("resume", "out", "--cache", "back").returncode == 0
    assert len(server.requests) == 8


@pytest.mark.parametrize("address", ["ftp://127.0.0.1/store", "s3://", "s3://key:secret@bucket/store"])
def test_a_bad_address_is_refused(server, address):
    with pytest.raises(nightmill.UsageError, match="address"):
        run(server, 1, cache=address)


@pytest.mark.parametrize("kind", ["local", "shared"])
def test_shards_share_one_budget_and_one_rate(server, cli, spawn, store, kind):
    job = ["run", "prompts", "--input", write_prompts(numbered(90)), *server.flags, *CENT_AT_WORST]
    job += ["--cache", store if kind == "shared" else "cache"]
    shards = [[*job, "--shard", f"{number}/3", "--out", f"shards/{number}"] for number in (1, 2, 3)]
    processes = [spawn(*shard, "--budget", 0.3, "--rpm", 1200) for shard in shards]
    assert 3 in [process.wait(90) for process in processes]
    assert 50 <= len(server.requests) <= 60
    assert min(late - early for early, late in zip(server.times, server.times[40:], strict=False)) > 1.5
    for shard in shards:
        assert cli(*shard, "--budget", 0.47).returncode == 0
    assert len(server.requests) == 90
    files = sorted(Path("store").rglob("*"))
    assert cli("join", *Path("shards").iterdir(), "--out", "out").returncode == 0
    assert sorted(Path("store").rglob("*")) == files
    assert Path("cache").exists() == (kind == "local")
    assert cli("resume", "out").returncode == 0
    assert len(server.requests) == 90
    assert metrics()["spent"] == pytest.approx(0.45)


def test_a_shard_uses_what_a_finished_one_leaves_but_not_an_unseen_ones_part(server, monkeypatch):
    monkeypatch.setattr("nightmill.calls.shared_budget._NOTICE_SECONDS", 0.0)
    server.answer = lambda body: completion("x", usage=CHEAP) if prompt_of(body)[-1] in "02468" else "x"
    flags = {"budget": 0.14, **PRICED}
    with pytest.raises(
        nightmill.RunStopped, match=r"\$0.0700 is kept for shards.*once the other shards have run"
    ):
        run(server, 40, shard="2/2", out="2", **flags)
    run(server, 40, shard="1/2", out="1", **flags)
    run(server, 40, shard="2/2", out="2", **flags)
    assert metrics("2")["spent"] == pytest.approx(0.1)


def test_the_same_run_started_elsewhere_ends_the_first(server, cli, spawn, store):
    server.latency = 0.05
    arguments = ["run", "prompts", "--input", write_prompts(numbered(2000)), *server.flags, *CENT_AT_WORST]
    arguments += ["--cache", store, "--budget", 0.8, "--concurrency", 1]
    first = spawn(*arguments, "--out", "here/out")
    wait_until(lambda: server.requests)
    first.send_signal(signal.SIGSTOP)
    server.latency = 0.0
    assert cli(*arguments, "--out", "there/out").returncode == 3
    first.send_signal(signal.SIGCONT)
    assert "started elsewhere" in " ".join(first.communicate(timeout=90)[0].split())
    assert len(server.requests) <= 160


def test_sigterm_publishes_every_answer(server, cli, spawn, store):
    server.latency = 0.02
    arguments = prompts_run(300, *server.flags, "--cache", store, "--concurrency", 2)
    process = spawn(*arguments)
    wait_until(lambda: len(server.requests) > 10)
    process.terminate()
    assert process.wait(30) == 130
    lose_machine()
    server.latency = 0.0
    assert cli(*arguments).returncode == 0
    assert len(server.requests) == 300


@pytest.mark.parametrize("first", ["payer", "other"])
def test_another_run_waits_for_a_batch_that_is_out(server, cli, spawn, store, first):
    server.batches.held = True
    arguments = prompts_run(10, *server.flags, "--cache", store, "--batch")
    payer = spawn(*arguments)
    wait_until(lambda: list(Path("store/batches").glob("*.json")))
    payer.send_signal(signal.SIGSTOP)
    other = spawn(*arguments, "--out", "other")
    wait_until(lambda: "another run" in RunFolder(Path("other")).read_progress().activity)
    other.send_signal(signal.SIGSTOP)
    server.batches.held = False
    for process in (payer, other) if first == "payer" else (other, payer):
        process.send_signal(signal.SIGCONT)
        assert process.wait(90) == 0
    assert len(server.batches.made) == 1
    assert not list(Path("store/batches").iterdir())


@pytest.mark.slow
def test_a_store_in_a_bucket(server, cli):
    with s3_server() as s3:
        arguments = prompts_run(40, *server.flags, *CENT_AT_WORST, "--cache", "s3://bucket/store")
        assert cli(*arguments, "--budget", 0.101, env=s3.env).returncode == 3
        lose_machine()
        assert cli(*arguments, "--budget", 0.101, env=s3.env).returncode == 3
        assert len(server.requests) == 19
        assert cli("resume", "out", "--budget", 1, env=s3.env).returncode == 0
        assert len(server.requests) == 40
        assert cli("store", "verify", "--cache", "s3://bucket/store", env=s3.env).returncode == 0
        missing = cli(*arguments, "--cache", "s3://missing/store", "--out", "new", env=s3.env)
        assert (missing.returncode, "NoSuchBucket." in " ".join(missing.stderr.split())) == (3, True)


def test_a_run_with_appended_rows_is_found_again_and_another_input_is_not(server, store):
    flags = {"cache": store, "budget": 0.101, **PRICED}
    run(server, 10, **flags)
    for _ in range(2):
        with pytest.raises(nightmill.RunStopped, match="budget"):
            run(server, 40, **flags)
        lose_machine()
    assert len(server.requests) == 19
    nightmill.run("prompts", rows_of(["another input"]), out="out", **server.options, **flags)
    assert metrics()["spent"] == pytest.approx(0.005)


@pytest.mark.parametrize("shard", [None, "1/1"])
def test_an_edited_input_has_a_budget_of_its_own_though_it_begins_alike(server, store, shard):
    flags = {"cache": store, "budget": 0.061, "shard": shard, "out": "out", **PRICED, **server.options}
    monday, tuesday = numbered(10), [*numbered(1), *numbered(20)[11:]]
    for prompts, spent in ((monday, 0.05), (tuesday, 0.045), (monday, 0.05), (tuesday, 0.045)):
        nightmill.run("prompts", rows_of(prompts), overwrite=True, **flags)
        assert metrics()["spent"] == pytest.approx(spent)


def test_a_merged_store_knows_what_the_shards_have_spent(server, store, monkeypatch):
    monkeypatch.setattr("nightmill.calls.shared_budget._NOTICE_SECONDS", 0.0)
    run(server, 40, shard="1/2", out="1", limit=2, budget=0.121, **PRICED)
    run(server, 40, shard="2/2", out="2", budget=0.121, **PRICED)
    Path("secret").write_text("PRIVATE")
    Path("cache/accounts/link").symlink_to(Path("secret").resolve())
    for _ in range(2):
        merge("cache", store)
    with pytest.raises(nightmill.RunStopped, match="budget"):
        run(server, 40, shard="1/2", out="1", cache=store, budget=0.121, **PRICED)
    assert len(server.requests) <= 24
    assert not any(b"PRIVATE" in file.read_bytes() for file in Path("store").rglob("*") if file.is_file())


def test_a_prune_while_a_run_starts_costs_it_nothing(server, store, monkeypatch):
    run(server, 5, cache=store, out="first")
    run(server, 1, cache=store, out="other", model="other")
    import_all = Importer._import_all

    def pruned_first(*arguments):
        monkeypatch.setattr(Importer, "_import_all", import_all)
        assert prune(store, Selection(model="other")) == 1
        import_all(*arguments)

    monkeypatch.setattr(Importer, "_import_all", pruned_first)
    run(server, 5, cache=store)
    assert len(server.requests) == 6


def test_an_attempt_submits_no_batch_while_the_next_one_reads_the_store(server, spawn, store, monkeypatch):
    reading, catch_up = [], Importer.catch_up

    async def hold_upload(name):
        reading.append(name)
        while "store" not in reading:  # noqa: ASYNC110 - another thread sets it
            await asyncio.sleep(0.01)

    def read_slowly(*arguments):
        reading.append("store")
        wait_until(lambda: first.poll() is not None)
        catch_up(*arguments)

    server.batches.before = hold_upload
    arguments = prompts_run(5, *server.flags, "--cache", store, "--batch")
    first = spawn(*arguments)
    wait_until(lambda: reading)
    monkeypatch.setattr(Importer, "catch_up", read_slowly)
    nightmill.run("prompts", "in.jsonl", cache=store, batch=True, out="there/out", **server.options)
    assert "started elsewhere" in " ".join(first.communicate()[0].split())
    assert len(server.batches.made) == 1


def test_an_attempt_that_waits_for_a_full_queue_leaves_its_batch_to_the_next(server, cli, spawn, store):
    calls = []
    server.batches.before = lambda name: calls.append(name) or (error(429) if name == "create" else None)
    arguments = prompts_run(5, *server.flags, "--cache", store, "--batch")
    first = spawn(*arguments)
    wait_until(lambda: calls.count("create") > 1)
    second = spawn(*arguments, "--out", "there/out")
    assert "started elsewhere" in " ".join(first.communicate(timeout=60)[0].split())
    server.batches.before = lambda name: None
    assert second.wait(90) == 0
    assert len(server.batches.made) == 1


def test_a_buckets_password_is_not_shown(monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_REGION", "us-east-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:PRIVATE@127.0.0.1:{free_port()}")
    with pytest.raises(Unreachable, match=r"127\.0\.0\.1") as raised:
        Bucket("s3://bucket/store").read("format.json")
    assert "PRIVATE" not in str(raised.value)


def test_a_job_file_needs_trust_to_name_an_address(server, store):
    Path("job.toml").write_text(f'prompt = "{{prompt}}"\ncache = "{store}"\n')
    with pytest.raises(nightmill.UsageError, match="--trust"):
        nightmill.run("job.toml", rows_of(["a"]), **server.options)
    nightmill.run("job.toml", rows_of(["a"]), trust=True, **server.options)
    assert describe(store).answers == 1


@pytest.mark.parametrize("hanging", ["write", "create"])
def test_requests_keep_to_the_rate_after_storage_has_hung(server, store, monkeypatch, hanging):
    monkeypatch.setattr("nightmill.store.shared.store._MOST_SECONDS_BEHIND", 0.3)
    monkeypatch.setattr("nightmill.store.shared.store._PUBLISH_SECONDS", 0.05)
    usual, pauses = getattr(Bucket, hanging), [1.5]

    def hang_once(*arguments):
        if server.requests and pauses:
            time.sleep(pauses.pop())
        return usual(*arguments)

    monkeypatch.setattr(Bucket, hanging, hang_once)
    run(server, 45, cache=store, rpm=1800, concurrency=64, budget=5, **PRICED)
    assert not pauses
    assert min(late - early for early, late in zip(server.times, server.times[24:], strict=False)) > 0.25


def test_sigterm_does_not_wait_for_a_reply_until_sigkill(server, store, monkeypatch):
    monkeypatch.setattr("nightmill.engine.blocking._SAVING_SECONDS", 29.5)
    monkeypatch.setattr("nightmill.engine.run._GRACE_WHEN_INTERRUPTED", 10**6)

    def answer(body):
        os.kill(os.getpid(), signal.SIGTERM)
        return "<hang>"

    server.answer, usual = answer, signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(server, 1, cache=store, budget=1, timeout=10**6, **PRICED)
    finally:
        signal.signal(signal.SIGTERM, usual)
    assert RunFolder(Path("out")).read_progress().unconfirmed == pytest.approx(0.01)


def test_a_kill_that_leaves_the_disk_loses_only_what_was_in_flight(server, store, spawn, cli):
    numbers = itertools.count()
    server.answer = lambda body: "<hang>" if next(numbers) >= 40 else f"echo {prompt_of(body)}"
    arguments = prompts_run(50, *server.flags, "--cache", store, "--concurrency", 2)
    process = spawn(*arguments)
    wait_until(lambda: len(server.requests) == 42)
    process.kill()
    process.wait()
    server.answer = lambda body: f"echo {prompt_of(body)}"
    assert cli(*arguments).returncode == 0
    assert results()["response"].to_list() == echoes(numbered(50))
    assert len(server.requests) == 52
