"""`nightmill export`: every value arrives, and none becomes a formula."""

import csv
import datetime
import decimal
import json
import zipfile

import polars as pl
import pytest
from python_calamine import CalamineWorkbook
from support import wait_until

from nightmill import UsageError
from nightmill.engine.folder import RunFolder
from nightmill.tables.exporting import export_table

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
        ['["=a"]', "2024-01-31", "'=b", str(2**60), "-inf", "True", "1.50"],
        ["", "", "", "-3", "0.5", "", ""],
    ]
    assert read_excel(exported(tmp_path, table, "out.xlsx"))[1:] == [
        ['["=a"]', "2024-01-31", "=b", str(2**60), "-inf", True, 1.5],
        ["", "", "", -3, 0.5, "", ""],
    ]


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
