"""gather, vote, extract and lists from a file."""

import asyncio
import itertools
import json
import random
import re
from pathlib import Path

import pytest
from fake_openai import completion, error, prompt_of

import nightmill
from nightmill import UsageError
from nightmill.prompts.patterns import Pattern


def run(server, steps, rows, more="", **flags):
    tables = (", ".join(f"{key} = {json.dumps(value)}" for key, value in step.items()) for step in steps)
    Path("job.toml").write_text(f"steps = [{', '.join(f'{{{one}}}' for one in tables)}]\n{more}")
    return nightmill.run("job.toml", rows, progress=False, **server.options, **flags)


def shout(body):
    prompt = prompt_of(body)
    return {"bad": error(400), "cut": completion("half", finish="length")}.get(prompt, prompt.upper())


EACH = [{"name": "word", "each": "words"}, {"name": "loud", "prompt": "{word}"}]


@pytest.mark.parametrize("batch", [False, True])
def test_gather_keeps_order_and_hides_no_failure(server, batch):
    server.answer = shout
    steps = [*EACH, {"name": "all", "gather": "loud", "when": "word != 'x'"}]
    rows = [{"words": words} for words in (["b", "x", "a"], [], ["a", "cut"], ["x"])]
    table = run(server, [*steps, {"name": "last", "prompt": "then {all}"}], rows, batch=batch)
    assert table.columns[:4] == ["words", "all", "last", "raw_reply"]
    assert table.select("all", "last", "status").rows() == [
        (["B", "A"], 'THEN ["B","A"]', "ok"),
        ([], None, "ok"),
        (None, None, "truncated"),
        ([], None, "ok"),
    ]
    assert table["error"][2].startswith("step all lacks a branch: step loud: ")


def test_fan_outs_close_from_the_inside(server):
    server.answer = shout
    steps = [
        {"name": "words", "each": "lines"},
        *EACH,
        {"name": "pairs", "gather": ["word", "loud"]},
        {"name": "again", "prompt": "{pairs[0].loud}!", "n": 1},
        {"name": "best", "vote": "again"},
        {"name": "all", "gather": "best"},
    ]
    table = run(server, steps, [{"lines": [["a", "b"], [], ["c"]]}, {"lines": [["a"], ["bad"]]}])
    assert table.select("all", "status").rows() == [(["A!", "C!"], "ok"), (None, "failed")]


def test_votes(server):
    server.answer = shout
    steps = [
        *EACH,
        {"name": "said", "extract": "loud", "pattern": r"=(\S+)"},
        {"name": "won", "vote": "said"},
    ]
    votes = ["=7 =1,000 =1000.0 none", "=b =a =a =b", "none none", "=a =a bad"]
    table = run(server, steps, [{"words": one.split()} for one in votes])
    assert table.select("won", "won_share", "status").rows() == [
        ("1,000", 0.5, "ok"),
        ("B", 0.5, "ok"),
        *[(None, None, "failed")] * 2,
    ]
    assert "the pattern matches nothing in loud" in table["error"][2]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([{"name": "a", "gather": "words"}], "needs an earlier n, each or split"),
        ([*EACH, {"name": "a", "vote": "words"}], "It undoes the step 'word'"),
        ([*EACH, {"name": "a", "vote": "loud"}, {"name": "b", "prompt": "{word}"}], "word is gone after"),
        *[
            ([{"name": "a", "extract": "words", "pattern": pattern}], message)
            for pattern, message in [
                ("a)(b", "unopened group"),
                ("(?<=a)b", "look-around"),
                ("(a{100}){100}", "repeats written out"),
                ("a{100}{100}", "repeats written out"),
            ]
        ],
    ],
)
def test_a_pipeline_that_cannot_work_is_refused(server, steps, message):
    with pytest.raises(UsageError, match=message):
        run(server, steps, [{"words": ["a"]}])


def last_matches(source, *texts):
    async def all_at_once(pattern):
        return await asyncio.gather(*map(pattern.last_match, texts))

    return asyncio.run(all_at_once(Pattern(source)))


def test_a_pattern_gives_what_python_finds_last():
    chance = random.Random(0)
    for source in (r"\b(-?\d+)", r"a(\d+)|é(\d+)", r"\w+", r"(?m)^(\w)", r"(?i)A(1)?"):
        texts = ["".join(chance.choices("aé12- \n", k=chance.randrange(12))) for _ in range(40)]
        for text, match in zip(texts, last_matches(source, *texts), strict=True):
            found = [[*one.groups(), one[0]] for one in re.finditer(source, text)]
            expected = next(one for one in found[-1] if one is not None) if found else None
            assert match == expected, (source, text)


def test_short_texts_share_a_search_and_each_long_one_has_its_own(monkeypatch):
    searches, search = [], Pattern._last_matches
    monkeypatch.setattr(
        Pattern, "_last_matches", lambda one, texts: searches.append(texts) or search(one, texts)
    )
    long = " " * 50_000
    assert last_matches(r"\d+", "1", f"{long}2", long, "3") == ["1", "2", None, "3"]
    assert list(map(len, searches)) == [1, 1, 2]


def test_patterns_that_hang_other_engines_end():
    assert last_matches("(a+)+$", "a" * 100_000 + "b") == [None]
    assert last_matches(".*[^A-Z]|[A-Z]", "A" * 200_000 + "Z") == ["Z"]
    with pytest.raises(nightmill.RowError, match="searches at most"):
        last_matches("a{4000}", "a" * 200_000)


def labelling(enum='"{labels}"', file="labels.txt"):
    Path("jobs").mkdir(exist_ok=True)
    Path("jobs/job.toml").write_text(
        f'prompt = "{{labels}} {{text}}"\nschema.properties.label.enum = {enum}\n'
        f'[settings]\nlabels = {{ file = "{file}" }}'
    )
    return "jobs/job.toml", [{"text": "hi"}]


@pytest.mark.parametrize("enum", ['"{labels}"', '["{labels}"]'])
def test_a_list_feeds_the_prompt_and_the_schema_and_is_known_by_content(server, enum):
    server.answer = lambda _: '{"label": "é"}'
    job = labelling(enum)
    for content in ("é\nb c".encode(), " é \r\n\r\nb c\r\n".encode("utf-16")):
        Path("jobs/labels.txt").write_bytes(content)
        assert nightmill.run(*job, out="out", **server.options)["label"].to_list() == ["é"]
    (sent,) = server.requests
    assert prompt_of(sent) == '["é","b c"] hi'
    assert sent["response_format"]["json_schema"]["schema"]["properties"]["label"]["enum"] == ["é", "b c"]
    Path("jobs/labels.txt").write_text("other")
    with pytest.raises(UsageError, match="differs in its settings"):
        nightmill.run(*job, out="out", **server.options)


@pytest.mark.parametrize("value", ['{ file = "a.txt" }', '{"file": "a.txt"}'])
def test_a_list_is_named_on_the_command_line(server, cli, value):
    Path("a.txt").write_text("x\ny")
    cli("run", "Pick {labels}", "--set", f"labels={value}", *server.flags)
    assert list(server.asked) == ['Pick ["x","y"]']


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"file": "../mine.txt"}, "outside the job's folder"),
        ({"file": "link.txt"}, "outside the job's folder"),
        ({"file": ".env"}, "hidden file"),
        ({"file": "gone.txt"}, "is not a file"),
        ({"enum": '["{text}"]'}, "text must be a list under"),
    ],
)
def test_lists_that_are_refused(server, keys, message):
    job = labelling(**keys)
    for name in ("mine.txt", "jobs/.env", "jobs/labels.txt"):
        Path(name).write_text("a")
    Path("jobs/link.txt").symlink_to("../mine.txt")
    with pytest.raises(UsageError, match=message):
        nightmill.run(*job, **server.options)


def test_gathering_keeps_each_sample_in_its_branch_and_buys_none_again(server):
    numbers = itertools.count()
    server.answer = lambda _: str(next(numbers))
    steps = [EACH[0], {"name": "draw", "prompt": "{topic}", "n": 3}]
    rows = [{"topic": "t", "words": ["a", "b"]}]
    draws = run(server, steps, rows)["draw"].to_list()
    closed = [*steps, {"name": "draws", "gather": "draw"}, {"name": "all", "gather": "draws"}]
    assert run(server, closed, rows)["all"].to_list() == [[draws[:3], draws[3:]]]
    assert len(set(draws)) == len(server.requests) == 6
