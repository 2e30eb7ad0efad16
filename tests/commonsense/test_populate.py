"""The main job with the real models, from a wheel that is installed outside the checkout."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import polars as pl
from fake_openai import prompt_of
from markupsafe import Markup
from support import ROOT, metrics, results

import nightmill
from nightmill.commonsense.populate import event_tree
from nightmill.commonsense.ranking import ANY_EVENT

RELATIONS = {"xIntent", "xNeed", "xAttr", "xEffect", "xReact", "xWant", "oEffect", "oReact", "oWant"}


def test_the_installed_wheel_populates_and_a_second_run_computes_nothing(tmp_path):
    for name in ("runner", "jobs"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    subprocess.run(
        [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", "site", "./source"],
        check=True,
    )
    shutil.rmtree("source")
    installed = {
        "env": {**os.environ, "PYTHONPATH": str(tmp_path / "site")},
        "capture_output": True,
        "text": True,
        "check": True,
    }
    where = subprocess.run(
        [sys.executable, "-c", "import nightmill.jobs as j; print(j.__file__)"], **installed
    )
    assert where.stdout.startswith(str(tmp_path))
    assert Path("site/nightmill/py.typed").exists()

    command = [
        "site/bin/nightmill",
        "run",
        "populate",
        "--input",
        "site/nightmill/jobs/samples/events.csv",
        "--limit",
        "1",
    ]
    shown = subprocess.run([*command, "--out", "out", "--workers", "1"], **installed).stdout
    assert "plausible" in shown
    assert "distinct, specific ones first" in shown
    assert "out/results.parquet" in shown
    table = results()
    assert set(table["relation"]) == RELATIONS
    assert table.select("relation", "tail").n_unique() >= 3 * len(RELATIONS)
    assert set(table["plausible"]) == {True, False}
    repeats = table.drop_nulls("duplicate_of").select("relation", "duplicate_of").rows()
    assert repeats
    assert set(repeats) <= set(table.filter(pl.col("duplicate_of").is_null())["relation", "tail"].rows())
    assert all(own["specificity"].is_sorted(descending=True) for own in table.partition_by("relation"))
    subprocess.run([*command, "--out", "again"], **installed)
    assert (metrics("again")["computed"], metrics("again")["requests"]) == (0, 0)
    assert results("again").equals(table)


def test_a_server_judges_when_only_flags_change(server):
    def answer(body):
        prompt = prompt_of(body)
        return "event/activity" if "Which aspect" in prompt else "No" if "needed" in prompt else "Yes"

    server.answer = answer
    rows = [
        {"head": "PersonX misses the last train", "relation": name, "label": 1}
        for name in ("xNeed", "xReact", "xWant")
    ]
    table = nightmill.run(
        "populate", rows, out="out", settings={"design": "1", "weights": "small"}, workers=1, **server.options
    )
    verdicts = table.select("relation", "baseline", "plausible", pl.col("violated").fill_null("")).unique(
        maintain_order=True
    )
    assert verdicts.rows() == [
        ("xNeed", False, False, ""),
        ("xReact", True, False, "typing"),
        ("xWant", True, True, ""),
    ]
    assert metrics()["job"]["accepted"] == table["plausible"].sum()
    assert "f1" not in metrics()["job"]
    assert all(tail in json.dumps(server.requests) for tail in table["tail"])


def test_named_people_get_the_tails_and_verdicts_of_roles(server):
    server.answer = lambda body: "Yes" if len(prompt_of(body)) % 2 else "No"
    rows = [{"head": head} for head in ("PersonX thanks PersonY", "Dr. Oyelaran thanks Siobhán")]
    settings = {"design": "1", "constraints": "none", "weights": "small"}
    table = nightmill.run("populate", rows, settings=settings, workers=1, progress=False, **server.options)
    roles, named = table.partition_by("head")
    assert roles["plausible"].equals(named["plausible"])
    assert set(roles["plausible"]) == {True, False}
    with_names = roles["tail"].str.replace_many({"PersonX": "Dr. Oyelaran", "PersonY": "Siobhán"})
    assert named["tail"].equals(with_names)
    assert not named["tail"].equals(roles["tail"])
    assert named["specificity"].equals(roles["specificity"])
    assert named["duplicate_of"].is_null().equals(roles["duplicate_of"].is_null())


def test_the_tails_of_an_event_that_says_nothing_are_not_specific(server):
    server.answer = lambda body: "Yes"
    rows = [{"head": head, "relation": "xWant"} for head in (ANY_EVENT, "PersonX catches a salmon")]
    settings = {"design": "1", "constraints": "none", "weights": "small"}
    table = nightmill.run("populate", rows, settings=settings, workers=1, progress=False, **server.options)
    empty, fishing = table.partition_by("head")
    assert empty["specificity"].abs().max() < 0.5  # rounding in bfloat16
    assert fishing["specificity"].max() > 3


def test_the_export_recipe_says_each_thing_once_though_an_event_is_repeated(server, cli):
    server.answer = lambda body: "Yes"
    heads = ["PersonX catches a salmon", "PersonX thanks PersonY", "PersonX catches a salmon"]
    rows = [{"id": number, "head": head, "relation": "xWant"} for number, head in enumerate(heads)]
    settings = {"design": "1", "constraints": "none", "weights": "small"}
    table = nightmill.run("populate", rows, settings=settings, workers=1, out="runs/kb", **server.options)
    recipe = re.search(r"^nightmill (export runs/kb .*)", (ROOT / "docs/cosmo.md").read_text(), re.MULTILINE)
    assert cli(*shlex.split(recipe[1])).returncode == 0
    once = table.filter("plausible", pl.col("duplicate_of").is_null(), pl.col("id") < 2)
    assert once["head"].n_unique() == 2
    assert pl.read_csv("kb.csv")["head", "tail"].equals(once["head", "tail"])


def test_the_tree_has_one_events_accepted_tails_best_first():
    rows = [
        ("Ann naps", "xReact", "cross", 0.1, False),
        ("Bo wins", "xReact", "calm", 0.8, True),
        ("Bo wins", "xReact", "sad", 0.9, False),
        ("Bo wins", "xReact", "proud", 0.95, True),
        ("Bo wins", "Earns", "a medal", 0.9, True),
        ("Cy runs", "xReact", "tired", 0.99, True),
        ("Bo wins", "xReact", "calm", 0.8, True),
    ]
    table = pl.LazyFrame(rows, schema=["head", "relation", "tail", "score", "plausible"], orient="row")
    assert event_tree(table) == [
        "Bo wins  (3 of 4 tails accepted, best first)",
        "├─ feels (xReact)  proud · calm",
        "└─ Earns           a medal",
    ]
    assert event_tree(table.head(1)) == []


def test_the_tree_and_the_report_have_distinct_tails_with_specific_ones_first():
    async def populate(row, ctx):
        names = ["relation", "plausible", "tail", "score", "specificity", "duplicate_of"]
        tails = [("happy", 0.9, -0.5, None), ("glad", 0.8, 7.0, "happy"), ("victorious", 0.7, 6.0, None)]
        return [dict(zip(names, ("xReact", True, *tail), strict=True)) for tail in tails]

    table = nightmill.run(populate, [{"head": "Bo wins"}] * 2, out="run", progress=False)
    assert event_tree(table.lazy()) == [
        "Bo wins  (3 of 3 tails accepted, 2 distinct, specific ones first)",
        "└─ feels (xReact)  victorious · happy",
    ]
    unranked = table.lazy().with_columns(specificity=None, duplicate_of=None)
    assert event_tree(unranked)[0] == "Bo wins  (3 of 3 tails accepted, best first)"
    accepted = re.search(r'<ul class="accepted">(.*?)</ul>', nightmill.report("run").read_text(), re.DOTALL)
    assert Markup(accepted[1]).striptags() == "victorious 0.70 happy 0.90 = glad"


def test_a_triple_without_a_verdict_fails_alone(server, cli):
    replies = iter(["Yes", "Who can say?"])
    server.answer = lambda body: next(replies, "Yes")
    Path("in.csv").write_text("head,relation\nPersonX misses the last train,xWant\n")
    arguments = ["run", "populate", "--input", "in.csv", "--out", "out", "--set", "design=1", "--workers", 1]
    arguments += ["--set", "weights=small"]
    assert cli(*arguments, *server.flags).returncode == 1
    table = results()
    assert table["tail"].null_count() == 0
    assert table.filter(status="failed").select("plausible", pl.col("error").is_null()).rows() == [
        (None, False)
    ]
    assert table.filter(status="ok")["plausible"].to_list() == [True] * (table.height - 1)
    assert table["input_tokens"].sum() == 10 * len(server.requests)
