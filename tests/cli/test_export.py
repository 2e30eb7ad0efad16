"""`nightmill export`: every value arrives, and none becomes a formula."""

import csv
import datetime
import decimal
import json
import resource
import zipfile
from pathlib import Path

import polars as pl
import pytest
from python_calamine import CalamineWorkbook
from support import wait_until

import nightmill
from nightmill import UsageError
from nightmill.cli.commands.export import command
from nightmill.engine.folder.run_folder import RunFolder
from nightmill.tables.exporting import export_table
from nightmill.tables.repeats import write_groups
from nightmill.tables.shapes import vector

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\uff1d1", '=HYPERLINK("x")']
HARMLESS = ["007", "-5", "+1.5e3", "a=b", "{=1+1}", "https://example.org", "<r><t>x</t></r>", 'é, "b"\nc']


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def read_excel(path):
    return CalamineWorkbook.from_path(path).get_sheet_by_name("results", load_merged_cells=False).to_python()


def exported(folder, table, name):
    pl.DataFrame(table).write_parquet(folder / "table.parquet")
    export_table(folder / "table.parquet", folder / name)
    return folder / name


@pytest.mark.parametrize("has_repeats", [False, True])
def test_distinct_rows_are_the_first_of_those_that_are_chosen(tmp_path, has_repeats):
    table = pl.DataFrame({"id": range(6), "chosen": [["a"], ["b"], ["a"], None, ["b"], None]})
    source, target = tmp_path / "table.parquet", tmp_path / "out.parquet"
    write_groups(table.iter_slices(2), table.schema, source) if has_repeats else table.write_parquet(source)
    assert export_table(source, target, distinct=True) == 6
    assert export_table(source, target, select=["chosen"], where="id > 0", distinct=True) == 3
    assert pl.read_parquet(target)["chosen"].to_list() == [["b"], ["a"], None]


def test_a_table_with_repeats_keeps_nested_text(tmp_path):
    cells = {
        "record": [{"name": "a"}, None, {"name": None}],
        "records": [[{"name": "a"}, None, {"name": "b" * 20}], None, []],
        "^lists$": [[["a"], [], None], [None], [[]]],
        "deep": [{"items": [{"data": b"a", "^number$": 1, "null": None}]}, {"items": None}, None],
        "none": pl.Series([[], None, []], dtype=pl.List(pl.String)),
        "pair": pl.Series([["a", "b"], ["a", "b"], ["c", None]], dtype=pl.Array(pl.String, 2)),
    }
    table = pl.concat([pl.DataFrame(cells)] * 700).with_row_index("id")  # past one batch of the writer
    source, target = tmp_path / "table.parquet", tmp_path / "out.parquet"
    write_groups(table.iter_slices(1100), table.schema, source)
    assert export_table(source, target, where="id > 0") == 2099
    assert pl.read_parquet(target).equals(table[1:])
    assert pl.read_parquet_schema(target) == table.schema


def test_each_format_through_the_command(cli, server, tmp_path):
    texts = FORMULAS + HARMLESS
    pl.DataFrame({"prompt": texts, "=header": "x"}).write_ndjson(tmp_path / "in.jsonl")
    assert cli("run", "prompts", "--input", "in.jsonl", "--out", "run", *server.flags).returncode == 0
    for name in ("out.csv", "out.jsonl", "new/out.XLSX", "out.parquet"):
        done = cli("export", "run", name)
        assert (done.returncode, done.stdout) == (0, f"Wrote 16 rows to {name}.\n")
    results = pl.read_parquet(tmp_path / "run/results.parquet")

    assert pl.read_parquet(tmp_path / "out.parquet").equals(results)
    assert [
        json.loads(line) for line in (tmp_path / "out.jsonl").read_bytes().splitlines()
    ] == results.to_dicts()
    header, *rows = read_csv(tmp_path / "out.csv")
    assert header[:3] == ["prompt", "'=header", "response"]
    assert [row[0] for row in rows] == [f"'{text}" for text in FORMULAS] + HARMLESS
    header, *rows = read_excel(tmp_path / "new/out.XLSX")
    assert header == results.columns
    assert [row[0] for row in rows] == texts
    sheet = zipfile.ZipFile(tmp_path / "new/out.XLSX").read("xl/worksheets/sheet1.xml")
    assert b"<f" not in sheet
    assert b"<hyperlink" not in sheet

    (tmp_path / "out.csv").write_text("mine")
    refusals = [("run", "out.csv", "--overwrite"), ("run", "out.txt", ".xlsx"), ("new", "a.csv", "not a run")]
    for folder, name, message in [*refusals, ("run", "out.csv/a.csv", "Cannot write")]:
        done = cli("export", folder, name)
        assert (done.returncode, message in done.stderr) == (2, True)
    assert (tmp_path / "out.csv").read_text() == "mine"
    assert cli("export", "run", "out.csv", "--overwrite").returncode == 0
    assert len(read_csv(tmp_path / "out.csv")) == 17


def test_a_live_run_exports_its_finished_rows(cli, spawn, server, tmp_path):
    server.answer = lambda body: "<hang>" if body["messages"][-1]["content"] == "b" else "done"
    (tmp_path / "in.csv").write_text("prompt\na\nb\nc\n")
    spawn("run", "prompts", "--input", "in.csv", "--out", "run", *server.flags)
    wait_until(lambda: RunFolder(tmp_path / "run").read_progress().done == 2)
    assert "has not finished" in cli("export", "run", "out.csv").stdout
    assert [row[:2] for row in read_csv(tmp_path / "out.csv")[1:]] == [["a", "done"], ["c", "done"]]


def test_typed_columns(tmp_path):
    table = {
        "list": [["=a"], None],
        "day": [datetime.date(2024, 1, 31), None],
        "kind": pl.Series(["=b", None], dtype=pl.Categorical),
        "id": [2**60, -3],
        "score": [float("-inf"), 0.5],
        "yes": [True, None],
        "price": [decimal.Decimal("1.50"), None],
    }
    assert read_csv(exported(tmp_path, table, "out.csv"))[1:] == [
        ['["=a"]', "2024-01-31", "'=b", str(2**60), "-inf", "true", "1.50"],
        ["", "", "", "-3", "0.5", "", ""],
    ]
    assert read_excel(exported(tmp_path, table, "out.xlsx"))[1:] == [
        ['["=a"]', "2024-01-31", "=b", str(2**60), "-inf", True, 1.5],
        ["", "", "", -3, 0.5, "", ""],
    ]


def test_values_that_json_lacks_are_text_at_any_depth(tmp_path):
    moment, text = datetime.datetime(2024, 1, 31, 8, 5), "2024-01-31T08:05:00"
    table = {
        "*": [b"\xff", None],
        "^at$": [moment.replace(tzinfo=datetime.UTC), None],
        "deep": [[{"at": moment, "raw": b"a", "n": float("nan")}, None], None],
        "time": [moment.time(), None],
        "wait": [datetime.timedelta(seconds=90), None],
        "vector": pl.Series([[0.1, 2], None], dtype=pl.Array(pl.Float32, 2)),
    }
    deep = [{"at": text, "raw": "YQ==", "n": None}, None]
    cells = ["/w==", f"{text}+00:00", deep, "08:05:00", "PT1M30S", [0.1, 2.0]]
    lines = exported(tmp_path, table, "out.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == [dict(zip(table, cells, strict=True)), dict.fromkeys(table)]
    flat = [cell if isinstance(cell, str) else json.dumps(cell, separators=",:") for cell in cells]
    assert read_csv(exported(tmp_path, table, "out.csv")) == [list(table), flat, [""] * 6]


def test_a_null_is_still_a_row_of_a_csv_with_one_column(tmp_path):
    assert read_csv(exported(tmp_path, {"a": ["x", None]}, "out.csv")) == [["a"], ["x"], [""]]


async def grade(row, ctx):
    if row["prompt"] == "fails":
        raise ValueError("no")
    return {"response": row["prompt"].upper(), "score": len(row["prompt"]), "vector": [0.5, 1]}


@pytest.fixture
def graded():
    earlier = [{"role": "system", "content": "Own"}, {"role": "user", "content": "Hi", "name": "Al"}]
    rows = [
        {"prompt": "a", "response": "old"},
        {"prompt": "fails"},
        {"prompt": "bb"},
        {"prompt": " ", "messages": earlier},
    ]
    job = nightmill.job(adds={"response": str, "score": int, "vector": vector(2)})(grade)
    nightmill.run(job, rows, out="run", progress=False)
    return earlier


def export(*arguments):
    command.main(["run", *arguments], standalone_mode=False)


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


@pytest.mark.usefixtures("graded")
def test_chosen_columns_and_rows():
    export(
        "a.jsonl",
        "--select",
        "Score,prompt",
        "--select",
        "status",
        "--where",
        "score > 1 OR error IS NOT NULL",
    )
    assert [list(row.items()) for row in lines("a.jsonl")] == [
        [("score", None), ("prompt", "fails"), ("status", "failed")],
        [("score", 2), ("prompt", "bb"), ("status", "ok")],
    ]
    export("none.csv", "--select", "prompt", "--where", "score > 9")
    assert read_csv(Path("none.csv")) == [["prompt"]]
    for arguments, message in [
        (["b.csv", "--select", "scor"], "Did you mean 'score'"),
        (["b.csv", "--where", "score >"], "--where cannot"),
        (["b.csv", "--where", "scor > 1"], "--where cannot.*scor"),
        (["b.csv", "--where", "score > 1 status = 'ok'"], "--where cannot"),
        (["b.xlsx", "--where", "CAST(prompt AS INT) > 1"], "--where cannot"),
        (["b.csv", "--chat"], "must end in .jsonl"),
        (["b.jsonl", "--chat", "--select", "score"], "--user and --assistant"),
        (["run/results.parquet", "--where", "score > 1", "--overwrite"], "own table"),
    ]:
        with pytest.raises(UsageError, match=message):
            export(*arguments)
    assert not list(Path().glob("*b.*"))


def test_conversations_for_fine_tuning(graded, capsys):
    def chat(question, answer):
        turns = [("system", "Shout"), ("user", question), ("assistant", answer)]
        return {"messages": [{"role": role, "content": content} for role, content in turns]}

    export("a.jsonl", "--chat", "--system", "Shout")
    assert lines("a.jsonl") == [chat("a", "A"), chat("bb", "BB")]
    assert "Left out 2" in capsys.readouterr().out
    export("b.jsonl", "--assistant", "score", "--system", "Shout", "--where", "score = 1")
    assert lines("b.jsonl") == [
        chat("a", "1"),
        {"messages": [*graded, {"role": "assistant", "content": "1"}]},
    ]
    export("c.jsonl", "--user", "prompt,response", "--assistant", "response_new,score", "--system", "Shout")
    assert lines("c.jsonl")[0] == chat("a\n\nold", '{"response_new":"A","score":1}')


@pytest.mark.usefixtures("graded")
def test_a_folder_that_load_dataset_opens(monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)  # or it reports the use to its makers
    export("set")
    loaded = datasets.load_dataset("./set", split="train", cache_dir="hf")
    assert loaded.to_list() == nightmill.read_results("run").to_dicts()
    with pytest.raises(UsageError, match="--overwrite"):
        export("set")


@pytest.mark.usefixtures("graded")
@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_full_disk_leaves_no_half_file(cli, name):
    done = cli(
        "export", "run", name, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (150, 150))
    )
    assert (done.returncode, "Cannot write" in done.stderr, list(Path().glob("*out*"))) == (2, True, [])


def test_a_table_longer_than_one_read(tmp_path):
    rows = read_csv(exported(tmp_path, {"n": range(150_000)}, "out.csv"))
    assert rows == [["n"], *([str(n)] for n in range(150_000))]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"text": ["a", "x" * 32_768]}, "Row 2, column 'text' has 32,768"),
        ({"n": range(2**20)}, "1,048,575 rows"),
    ],
)
def test_excel_never_cuts_anything_off(tmp_path, table, message):
    with pytest.raises(UsageError, match=message):
        exported(tmp_path, table, "out.xlsx")
    assert [path.name for path in tmp_path.iterdir()] == ["table.parquet"]
