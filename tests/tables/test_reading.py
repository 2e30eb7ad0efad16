"""Files as people save them give the clean file's rows, or an error that names the cause and the line."""

import csv
import datetime
import gzip
import io
import json
import math

import pandas as pd
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from nightmill import UsageError, read_rows
from nightmill.tables.columns import Columns
from nightmill.tables.limits import MAX_ROW_SIZE
from nightmill.tables.readers.files import zstd
from nightmill.tables.staged import StagedInput
from nightmill.tables.staging import stage_input

ROWS = [
    {"id": "007", "prompt": 'Café, or "tea"; which?'},
    {"id": "NA", "prompt": "two\nlines"},
    {"id": "", "prompt": "=1+1"},
]


def as_csv(separator=",", end="\n", header=("id", "prompt"), **options):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\r\n", **options)
    writer.writerows([header, *(row.values() for row in ROWS)])
    return text.getvalue().replace("\r\n", end)


def written(method, **options):
    file = io.BytesIO()
    getattr(pl.DataFrame(ROWS), method)(file, **options)
    return file.getvalue()


CSV = as_csv()
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


@pytest.fixture
def read(tmp_path):
    def read(content, name="in.csv", needs=("prompt",)):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_rows(path, needs))

    return read


SAVED_AS = {
    "clean.csv": CSV,
    "bom.csv": CSV.encode("utf-8-sig"),
    "utf16.txt": as_csv("\t", "\r\n").encode("utf-16"),
    **{f"{name}.csv": CSV.encode(name) for name in ("utf-16-be", "utf-16-le", "utf-32-be", "utf-32-le")},
    **{f"bom-{name}.csv": f"\ufeff{CSV}".encode(name) for name in ("utf-16-be", "utf-32-be", "utf-32-le")},
    "crlf.CSV": as_csv(end="\r\n"),
    "cr.csv": as_csv(end="\r"),
    "semicolons.csv": as_csv(";"),
    "tabs.csv": as_csv("\t"),
    "pipes.csv": as_csv("|"),
    "hint.csv": "sep=;\n" + as_csv(";"),
    "quoted.csv": as_csv(quoting=csv.QUOTE_ALL),
    "spaced.csv": as_csv("|", quoting=csv.QUOTE_ALL).replace("|", ", "),
    "spaces-in-header.csv": as_csv(header=("id ", "prompt ")),
    "title.csv": "Prompts, March\n\n" + CSV.replace("id,prompt", "id,prompt,"),
    "padded-title.csv": "Prompts;\n" + as_csv(";"),
    "empty-rows.csv": CSV.replace("NA,", "\n  \n,\nNA,") + ",\n\n",
    "trailing-separator.csv": as_csv(end=",\n"),
    "packed.csv.gz": gzip.compress(CSV.encode()),
    "packed.csv.zst": zstd.compress(CSV.encode()),
    "text-named.xls": as_csv("\t"),
    "clean.jsonl": JSONL,
    "two-frames.jsonl.zst": zstd.compress(JSONL[:9].encode()) + zstd.compress(JSONL[9:].encode()),
    "packed.parquet.gz": gzip.compress(written("write_parquet")),
    "file.arrow": written("write_ipc"),
    "packed.feather": written("write_ipc", compression="zstd"),
    "stream.arrow": written("write_ipc_stream"),
    "bom.jsonl": ("\n" + JSONL + " \n").encode("utf-8-sig"),
    "utf16.jsonl": JSONL.replace("}\n", "}\r\n").encode("utf-16"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "lines.json": JSONL,
    "no-extension": JSONL,
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_saved_forms_give_the_clean_rows(read, name):
    assert read(SAVED_AS[name], name) == ROWS


@pytest.mark.parametrize("name", sorted(SAVED_AS.keys() - {"title.csv"}))
def test_a_job_that_names_no_columns_gets_them_too(read, name):
    assert read(SAVED_AS[name], name, needs=()) == ROWS


@pytest.mark.parametrize("needs", [(), ("prompt",)])
def test_one_column_keeps_its_commas_and_semicolons(read, needs):
    rows = read('prompt\nHello, world\na;b\tc\n"Quoted, too"\nSay "hi"\n', needs=needs)
    assert [row["prompt"] for row in rows] == ["Hello, world", "a;b\tc", "Quoted, too", 'Say "hi"']


def test_one_column_with_a_comma_in_every_row(read):
    text = "prompt\nHello, world\nGoodbye, moon\n"
    assert read(text) == [{"prompt": "Hello, world"}, {"prompt": "Goodbye, moon"}]
    with pytest.raises(UsageError, match=r"line 1: .* one column, or a title"):
        read(text, needs=())


def test_one_column_with_empty_rows_is_not_taken_for_a_title(read):
    with pytest.raises(UsageError, match=r"line 1: .* one column, or a title"):
        read("text\n\nHello, world\n\nGoodbye, moon\n", needs=())


FAULTS = [
    ("in.csv", "", "in.csv: There are no rows"),
    ("in.csv", "id,prompt\n", "There are no rows"),
    ("in.csv", "id,promt\n1,a\n", "line 1: Missing column 'prompt'.*Did you mean 'promt'.*--column prompt="),
    ("in.csv", "What is 2, 3?\nName a cat\n", "line 1: Missing column 'prompt'"),
    ("in.csv", "apple\npear\nprompt\nplum\n", "line 1: Missing column 'prompt'"),
    ("in.csv", "1,apple\n2,prompt\n3,plum\n", "line 1: Missing column 'prompt'"),
    ("in.csv", "Prompt\nid,prompt\n1,a\n", "line 1: .* title above the header in line 2"),
    (
        "in.csv",
        'id,prompt\n1,"a\nb"\n2,Hello, world\n',
        "line 4: The header names 2 columns but this row has 3",
    ),
    ("in.csv", "id,prompt\n1,a\nb\n", "line 3: The header names 2 columns but this row has 1"),
    ("in.csv", 'id,prompt\n1,a\n2,"open\n3,c\n', "line 3: A cell opens with a double quote"),
    ("in.csv", 'prompt\n"Hi" she said\n', "line 2: A cell opens with a double quote"),
    ("in.csv", "prompt,n,n\na,1,2\n", "line 1: 2 columns are named 'n'"),
    ("in.csv", "Prompt,PROMPT\na,b\n", "line 1: Both 'Prompt' and 'PROMPT'"),
    ("in.csv", b"prompt\n" + b"row\n" * 5000 + b"caf\xe9\n", "line 5002: The text is not valid UTF-8"),
    ("in.csv.gz", gzip.compress(CSV.encode())[:-12], "cannot be read"),
    ("in.jsonl", JSONL + '{"prompt": "a"\n', "line 4: This is not valid JSON"),
    ("in.jsonl", JSONL + '"text"\n', "line 4: A row must be an object"),
    ("in.jsonl", '{"text": "a"}\n', "line 1: Missing column 'prompt'"),
    ("in.jsonl", '{"prompt": ' + "[" * 70 + "]" * 70 + "}", "line 1: .* limit of 64 levels"),
    ("in.jsonl", '{"prompt": ' + "[" * 99_999, "line 1: .* limit of 64 levels"),
    ("in.json", '[{"prompt": ' + "[" * 99_999, "line 1: .* limit of 64 levels"),
    ("in.json", '[\n{"prompt": "a"},\n{"prompt": b}\n]', "line 3: This is not valid JSON"),
    ("in.json", '[\n{"prompt": "a"}\n{"prompt": "b"}]', "line 3: .* a comma is missing"),
    ("in.json", '[\n{"prompt": "a"},\n', "line 3: The file ends before"),
    ("in.json", '[{"prompt": "a"}]\n[{"prompt": "b"}]', "line 2: There is more text after"),
    ("in.jsonl.zst", zstd.compress(JSONL.encode())[:-5], "cannot be read"),
    ("in.arrow", CSV, "in.arrow: The table cannot be read"),
    ("in.arrow", written("write_ipc")[:-30], "in.arrow: The table cannot be read"),
    ("in.arrow", written("write_ipc_stream")[:-100], "in.arrow: The table cannot be read"),
    ("in.csv", "id,prompt\n1,\n2, \n", "in.csv: The column 'prompt' is empty in every row"),
    ("in.jsonl", '{"prompt": null}\n{"id": 2}', "The column 'prompt' is empty in every row"),
    ("in.jsonl", JSONL + '{"Prompt": "a"}', "line 4: This row has 'Prompt' where others have 'prompt'"),
    ("in.jsonl", '{"prompt ": "a"}\n' + JSONL, "line 1: This row has 'prompt ' where"),
    ("in.jsonl", JSONL + '{"promtp": "a", "prompt": null}', "line 4: This row has 'promtp' where"),
    ("in.json", '{"id": [1, 2], "prompt": ["a", "b"]}', "one row or a whole table"),
    ("in.parquet", CSV, "in.parquet: The table cannot be read"),
    ("in.xlsx", CSV, "in.xlsx: This is not a workbook"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=[fault[2] for fault in FAULTS])
def test_faults_name_the_cause_and_the_line(read, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(content, name)


@pytest.mark.parametrize(
    ("name", "form"),
    [("a.csv", "prompt\n%s"), ("a.jsonl", '\n{"prompt":"%s"}'), ("a.json", '[\n{"prompt":"%s"}]')],
)
def test_a_row_may_be_long_but_not_endless(read, name, form):
    assert read(form % ("x" * 1_000_000), name) == [{"prompt": "x" * 1_000_000}]
    with pytest.raises(UsageError, match=r"line 2: .* limit of 32,000,000"):
        read(form % ("x" * (MAX_ROW_SIZE + 1)), name)


def test_keys_that_look_alike_may_be_different_columns(read, tmp_path):
    rows = [{"prompt": "a", "prompt2": "b", "Note": 1}, {"prompt2": "c", "note": 2}]
    assert [row["prompt"] for row in read(json.dumps(rows), "in.json")] == ["a", None]
    with pytest.raises(UsageError, match=r"has 'note' where others have 'Note'.* --column Note=Note"):
        read(json.dumps(rows), "in.json", needs=())
    assert stage_input(rows, tmp_path / "staged", Columns(mapping={"Note": "Note"})).row_count == 2


def test_one_of_two_alternatives_or_an_optional_column_may_be_empty():
    rows = [{"prompt": "", "messages": "[]", "label": ""}]
    assert list(read_rows(rows, [("prompt", "messages")], ["label"])) == rows


@pytest.mark.parametrize("needs", [(), ("prompt",)])
@pytest.mark.parametrize("name", ["in.json", "in.jsonl"])
@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records"])
def test_what_pandas_writes(read, orient, name, needs):
    frame = pd.DataFrame(ROWS * 4)
    assert read(frame.to_json(orient=orient), name, needs) == ROWS * 4
    assert read(frame[["prompt"]].to_json(orient=orient), name, needs)[2] == {"prompt": "=1+1"}
    shuffled = read(frame.iloc[[11, 0]].to_json(orient=orient), name, needs)
    labels = [row.pop("index", None) for row in shuffled]
    assert shuffled == [ROWS[2], ROWS[0]]
    assert orient == "records" or list(map(int, labels)) == [11, 0]


def test_pandas_tables_that_cannot_be_told_from_a_row(read):
    frame = pd.DataFrame(ROWS, index=["x", "y", "z"])
    assert read(frame.to_json(orient="index"), "in.json")[1] == {"index": "y", **ROWS[1]}
    for orient, needs in [("columns", ["prompt"]), ("columns", []), ("index", []), ("values", [])]:
        with pytest.raises(UsageError, match='orient="records"'):
            read(frame.to_json(orient=orient), "in.json", needs)


def test_rows_under_a_key_and_single_rows_that_hold_objects(read):
    assert read(json.dumps({"count": 3, "results": ROWS}), "in.json") == ROWS
    for row in [{"prompt": {"a": 1}}, {"prompt": ["a", "b"]}, {"prompt": "p", "data": ROWS}]:
        assert read(json.dumps(row), "in.jsonl") == [row]
    assert read(json.dumps({"messages": ROWS}), "in.json", ()) == [{"messages": ROWS}]


@pytest.mark.parametrize(
    ("saved", "named"),
    [("cp1252", "cp1252"), ("utf-8-sig", "utf-8"), ("utf-8-sig", "cp1252"), ("utf-16", "latin-1")],
)
def test_a_named_encoding_gives_way_to_a_byte_order_mark(tmp_path, saved, named):
    (tmp_path / "in.csv").write_bytes(CSV.encode(saved))
    assert list(read_rows("in.csv", ["id"], encoding=named)) == ROWS


@pytest.mark.parametrize(
    ("named", "message"),
    [(None, "line 2: .*--encoding"), ("cp1252", "line 2: .* that encoding"), ("base64", "Unknown encoding")],
)
def test_a_wrong_encoding(tmp_path, named, message):
    (tmp_path / "in.csv").write_bytes(b"prompt\n\x81\n")
    with pytest.raises(UsageError, match=message):
        list(read_rows("in.csv", encoding=named))


def test_json_values_reach_the_job_as_they_are(read):
    rows = [{"prompt": "a", "n": n} for n in (1, 2.5, "007", 2**70, None, [1, {"b": True}])]
    assert read(json.dumps(rows), "in.json") == rows


@pytest.mark.parametrize("name", ["in.jsonl", "in.json"])
def test_what_python_writes_for_nan_and_half_a_pair_is_read(read, name):
    assert read(json.dumps({"prompt": "a\ud83d", "n": math.nan}), name) == [{"prompt": "a\ufffd", "n": None}]


def test_a_late_key_is_none_in_earlier_rows(read):
    rows = read('{"prompt": "a"}\n' * 9000 + '{"prompt": "b", "late": 1}', "in.jsonl")
    assert (rows[0], rows[-1]) == ({"prompt": "a", "late": None}, {"prompt": "b", "late": 1})


def test_an_array_longer_than_the_reading_window(read):
    rows = [{"prompt": "é" * (n % 50), "n": -n / 7, "yes": True} for n in range(9000)]
    assert read(json.dumps(rows), "in.json") == rows


def test_openai_batch_requests(read):
    messages = [{"role": "user", "content": "Hi"}]
    body = {"model": "m", "messages": messages, "n": 8}
    line = json.dumps({"custom_id": "a", "method": "POST", "url": "/v1/chat/completions", "body": body})
    assert read(line, "in.jsonl", [("prompt", "messages")]) == [
        {"custom_id": "a", "messages": messages, "parameters": {"model": "m", "n": 8}}
    ]


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"strings_to_formulas": False, "default_date_format": "d/m/yy"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number + 2, 1, row)
    return path


def test_a_workbook_reads_as_the_text_it_shows(tmp_path):
    cells = ["007", 7, 0.1 + 0.2, True, datetime.date(2024, 1, 31)]
    table = [["March"], [], ["n", "Prompt"], *([cell, "p"] for cell in cells)]
    path = workbook(tmp_path / "in.xlsx", Notes=[["Read me"]], Data=table, Empty=[])
    assert list(read_rows(path, ["prompt"])) == [
        {"n": text, "prompt": "p"} for text in ("007", "7", "0.3", "TRUE", "2024-01-31")
    ]


def test_an_error_cell_is_not_read_as_empty(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "in.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write("A1", "prompt")
        sheet.write_formula("A2", "=NA()", None, "#N/A")
    assert list(read_rows(tmp_path / "in.xlsx")) == [{"prompt": "#N/A"}]


def test_a_workbook_with_two_likely_sheets_needs_a_choice(tmp_path):
    path = workbook(
        tmp_path / "in.xlsx", A=[["prompt"], ["a"]], B=[["prompt"], ["b"]], C=[["prompt"], ["c", "d"]]
    )
    columns = Columns(["prompt"])
    with pytest.raises(UsageError, match=r"'A', 'B', 'C'.*--sheet"):
        stage_input(path, tmp_path / "1", columns)
    assert list(stage_input(path, tmp_path / "2", columns, sheet="B").rows()) == [{"prompt": "b"}]
    with pytest.raises(UsageError, match=r"in\.xlsx, row 4: The header names 1 column"):
        stage_input(path, tmp_path / "3", columns, sheet="C")


def test_columns_match_loosely_or_by_flag(tmp_path):
    row = {"Question": "q", "prompt": "other", "Answer A": "a", "note": "n"}
    columns = Columns(["prompt"], ["answer_a", "label"], {"prompt": "question"})
    assert list(stage_input([row], tmp_path, columns).rows()) == [
        {"prompt": "q", "answer_a": "a", "note": "n"}
    ]
    with pytest.raises(UsageError, match="Did you mean 'label'"):
        Columns(["prompt"], ["label"], {"lable": "gold"})


def test_check_row_names_the_line(tmp_path):
    def check(row):
        if row["prompt"] == "=1+1":
            raise UsageError("No sums.")

    (tmp_path / "in.csv").write_text(CSV)
    with pytest.raises(UsageError, match=r"in\.csv, line 5: No sums\."):
        stage_input(tmp_path / "in.csv", tmp_path / "staged", Columns(["prompt"]), check_row=check)


def test_typed_sources_agree_and_the_folder_can_move(tmp_path):
    frame = pl.DataFrame({"prompt": ["a"] * 9000, "n": range(9000), "day": datetime.date(2024, 1, 31)})
    frame.write_parquet(tmp_path / "in[1].parquet")
    digests = set()
    for number, source in enumerate([frame, frame.lazy(), tmp_path / "in[1].parquet"]):
        stage_input(source, tmp_path / "draft", Columns(["prompt"]))
        staged = StagedInput((tmp_path / "draft").rename(tmp_path / str(number)))
        assert list(staged.rows()) == frame.to_dicts()
        digests.add((staged.digest, staged.row_count))
    assert len(digests) == 1


def test_the_digest_follows_the_rows_and_the_matching_only(tmp_path):
    def digest(text, **mapping):
        (tmp_path / "in.csv").write_text(text, newline="")
        return stage_input(tmp_path / "in.csv", tmp_path / "staged", Columns(["prompt"], (), mapping)).digest

    assert digest(CSV) == digest(as_csv(";", "\r\n"))
    assert len({digest(CSV), digest(CSV.replace("007", "7")), digest(CSV, prompt="id")}) == 3


def test_long_rows_make_short_chunks(tmp_path):
    rows = [{"prompt": "x" * 1_000_000}] * 9
    for number, source in enumerate([rows, pl.DataFrame(rows)]):
        staged = stage_input(source, tmp_path / str(number), Columns())
        assert max(len(staged.chunk(chunk).lines) for chunk in range(len(staged.chunk_starts))) <= 4


@pytest.mark.parametrize(
    "source", [{"prompt": ["a"]}, [1], [{"prompt": object()}], [], 3, pl.scan_csv("absent")]
)
def test_python_values_that_are_not_rows(tmp_path, source):
    with pytest.raises(UsageError, match="The input"):
        stage_input(source, tmp_path, Columns(["prompt"]))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.tuples(*[st.text(' ,;\t|"\r\naé', max_size=8)] * 3), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.integers(1, 3),
)
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, table, separator, width):
    header = ["prompt", "b", "c"][:width]
    rows = [["x" + row[0], *row[1:width]] for row in table]
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows([header, *rows])
    assert list(read_rows(path, ["prompt"])) == [dict(zip(header, row, strict=True)) for row in rows]
