"""Outcomes in any order become one table with every value, in input order."""

import dataclasses
import datetime
import decimal
import enum
import json
import math
import random
import resource
import subprocess
import sys
from typing import Literal

import numpy as np
import polars as pl
import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nightmill.tables.columns import Columns
from nightmill.tables.inference import to_series, widen
from nightmill.tables.merging import merge_results
from nightmill.tables.parts import Outcome, PartWriter
from nightmill.tables.results import scan_results, write_results
from nightmill.tables.shapes import declared_shape, schema_columns, vector
from nightmill.tables.staging import stage_input

STATUSES = ["status", "error", "input_tokens", "output_tokens", "cost"]


class Run:
    def __init__(self, folder, rows, columns=None):
        self.folder, self.target = folder, folder / "results.parquet"
        self.staged = stage_input(rows, folder / "input", columns or Columns())
        self.parts = PartWriter(folder / "parts", self.staged)

    def add(self, *outputs):
        for index, output in enumerate(outputs):
            self.parts.add(Outcome(index, 0, output if isinstance(output, list) else [output], "ok"))
        return self

    def table(self, adds=None, variants=({},), optional=()):
        self.parts.flush()
        self.names = write_results(
            self.staged,
            self.folder / "parts",
            self.target,
            adds=adds or {},
            variants=variants,
            optional=optional,
            index=self.folder / "index.parquet",
        )
        return pl.read_parquet(self.target)


def numbered(count):
    return [{"n": n} for n in range(count)]


@pytest.mark.parametrize(("count", "length"), [(9000, 1), (300, 20_000)])
def test_rows_come_out_in_input_then_variant_order(tmp_path, count, length):
    run = Run(tmp_path, numbered(count))
    places = [(index, variant) for index in range(count) for variant in (0, 1)]
    for index, variant in random.Random(0).sample(places, len(places)):
        run.parts.add(Outcome(index, variant, [{"echo": f"{index}/{variant}".ljust(length)}], "ok"))
    table = run.table(variants=[{"model": "a"}, {"model": "b"}])
    assert table.columns == ["n", "model", "echo", *STATUSES]
    assert table.select("n", "model", "echo").rows() == [
        (i, "ab"[v], f"{i}/{v}".ljust(length)) for i, v in places
    ]


def test_several_outputs_share_one_cost_and_a_failure_keeps_its_row(tmp_path):
    run = Run(tmp_path, numbered(3))
    run.parts.add(Outcome(2, 0, [], "failed", "boom", 3, 0, None))
    run.parts.add(Outcome(0, 0, [{"tail": "a"}, {"tail": "b"}], "ok", None, 10, 5, 0.25))
    assert run.table().rows() == [
        (0, "a", "ok", None, 10, 5, 0.25),
        (0, "b", "ok", None, 0, 0, 0.0),
        (2, None, "failed", "boom", 3, 0, None),
    ]


@pytest.mark.parametrize("outputs", [[], [[]]])
def test_declared_columns_are_there_without_any_value(tmp_path, outputs):
    table = (
        Run(tmp_path, numbered(1)).add(*outputs).table({"yes": bool, "tags": list[str], "p": float | None})
    )
    assert table.height == len(outputs)
    assert table.dtypes[1:4] == [pl.Boolean, pl.List(pl.String), pl.Float64]


def test_types_come_from_all_rows(tmp_path):
    early = {"late": None, "number": 1, "mixed": 1, "record": {"a": 1}, "declared": 1.0}
    last = {
        "late": [0.5],
        "number": -math.inf,
        "mixed": "1",
        "record": {"b": "x"},
        "declared": "n/a",
        "new": True,
    }
    table = Run(tmp_path, numbered(9001)).add(*[early] * 9000, last).table({"declared": float})
    assert table.columns[1:7] == ["declared", "late", "number", "mixed", "record", "new"]
    assert table.row(0)[1:7] == ("1.0", None, 1.0, "1", {"a": 1, "b": None}, None)
    assert table.row(-1)[1:7] == ('"n/a"', [0.5], -math.inf, '"1"', {"a": None, "b": "x"}, True)


@dataclasses.dataclass
class Point:
    x: int


class Label(pydantic.BaseModel):
    name: str


def test_values_that_jobs_return(tmp_path):
    output = {
        "numpy": np.float32(0.5),
        "array": np.arange(2),
        "text": np.str_("t"),
        "day": datetime.date(2024, 1, 31),
        "point": Point(1),
        "label": Label(name="cat"),
        "half": "a\ud83d",
        "counts": {1: 2},
    }
    row = Run(tmp_path, numbered(1)).add(output).table().row(0)
    assert row[1:9] == (0.5, [0, 1], "t", "2024-01-31", {"x": 1}, {"name": "cat"}, "a\ufffd", {"1": 2})


class Mood(enum.Enum):
    GLAD = "glad"


class Person(pydantic.BaseModel):
    name: str
    age: int | None = None


class Tree(pydantic.BaseModel):
    children: list["Tree"]


class Extraction(pydantic.BaseModel):
    people: list[Person]
    author: Person | None
    mood: Mood
    stars: Literal[1, 2] | None
    size: int | float
    day: datetime.date
    price: decimal.Decimal
    span: tuple[int, int]
    either: int | str
    counts: dict[str, int]
    tree: Tree


PERSON = pl.Struct({"name": pl.String, "age": pl.Int64})


def test_types_follow_from_a_schema_and_not_from_the_data(tmp_path):
    common = {"mood": "glad", "day": "2024-01-31", "price": "1.50", "span": (1, 2), "tree": {"children": []}}
    sparse = {"people": [], "author": None, "stars": None, "size": 2**60, "either": 1, "counts": {}}
    full = {"people": [{"name": "A", "age": 3}], "author": {"name": "B"}, "stars": 2, "size": 0.5}
    full |= {"either": "1", "counts": {"a": 1}}
    outputs = [[], *(Extraction(**common, **own).model_dump() for own in (sparse, full))]
    adds = schema_columns(Extraction)
    table = pl.concat(
        Run(tmp_path / str(n), numbered(1)).add(one).table(adds) for n, one in enumerate(outputs)
    )
    assert table.dtypes[1:12] == [
        *(pl.List(PERSON), PERSON, pl.String, pl.Int64, pl.Float64, pl.String, pl.String, pl.List(pl.Int64)),
        *[pl.String] * 3,
    ]
    assert table.row(2)[1:12] == (
        *(
            [{"name": "A", "age": 3}],
            {"name": "B", "age": None},
            "glad",
            2,
            0.5,
            "2024-01-31",
            "1.50",
            [1, 2],
        ),
        *('"1"', '{"a":1}', '{"children":[]}'),
    )
    assert schema_columns(Tree.model_json_schema()) == {"children": "json"}


@pytest.mark.parametrize(
    ("field", "declared"),
    [
        ({"type": ["integer", "null"]}, int),
        ({"enum": ["a", None]}, str),
        ({"const": True}, bool),
        ({"allOf": [{"$ref": "#/definitions/a~1b"}]}, float),
        ({"type": "integer", "anyOf": [{"maximum": 0}, {"minimum": 5}]}, int),
        (
            {"oneOf": [{"properties": {"a": {"type": "string"}}}, {"properties": {"b": {"const": 1}}}]},
            {"a": str, "b": int},
        ),
        ({"type": "array", "items": {"type": "array", "items": {"type": "number"}}}, list[list[float]]),
        *(
            (field, int | str)
            for field in [{}, True, {"type": "array"}, {"$ref": "#"}, {"$ref": "other.json"}]
        ),
    ],
)
def test_a_schema_and_a_python_type_agree(field, declared):
    schema = {"properties": {"x": field}, "definitions": {"a/b": {"type": "number"}}}
    assert schema_columns(schema) == {"x": declared_shape(declared)}


def test_nested_declarations_hold_whatever_the_rows_are(tmp_path):
    adds = {"people": list[Person], "own": {"name": str, "age": int | None}, "point": Point | None, "n": int}
    adds |= {"mood": Mood, "embedding": vector(2), "passages": [{"embedding": vector(1)}]}
    saved = json.loads(json.dumps({name: declared_shape(declared) for name, declared in adds.items()}))
    row = {
        "people": [{"age": 3.0}],
        "n": 2.0,
        "embedding": np.array([1, 0.5]),
        "passages": [{"embedding": [1]}],
    }
    failed = Run(tmp_path / "a", [{"id": 0}]).add([]).table(saved)
    table = pl.concat([failed, Run(tmp_path / "b", [{"id": 0}] * 2).add([], row).table(adds)])
    assert table.dtypes[1:7] == [
        *(pl.List(PERSON), PERSON, pl.Struct({"x": pl.Int64}), pl.Int64, pl.String, pl.Array(pl.Float32, 2))
    ]
    assert table.row(1)[1:8] == (None,) * 7
    assert table.row(2)[1:8] == (
        [{"name": None, "age": 3}],
        None,
        None,
        2,
        None,
        [1, 0.5],
        [{"embedding": [1]}],
    )


@pytest.mark.parametrize(
    ("declared", "values", "dtype"),
    [
        (vector(), [[0.5, 1, 2], None], pl.Array(pl.Float32, 3)),
        (vector(2), [[0.5, 1], [2]], pl.List(pl.Float32)),
        (vector(), [[]], pl.List(pl.Float32)),
        (int, [1, 2.5], pl.Float64),
    ],
)
def test_no_value_is_lost_to_a_declared_type(tmp_path, declared, values, dtype):
    column = Run(tmp_path, numbered(2)).add(*({"v": value} for value in values)).table({"v": declared})["v"]
    assert (column.dtype, column.to_list()) == (dtype, values)


def test_shards_merge_into_the_table_of_one_run(tmp_path):
    chance = random.Random(0)
    runs = [Run(tmp_path / str(number), numbered(2000)) for number in range(5)]
    whole, failing, *others, _unused = runs
    for index in range(2000):
        shard = chance.choices([failing, *others], [1, 2, 9])[0]
        outputs = [] if shard is failing else [{"part": part} for part in range(chance.randint(1, 3))]
        for run in (whole, shard):
            run.parts.add(*(Outcome(index, variant, outputs, "ok") for variant in (0, 1)))
    expected, *_ = [run.table(variants=[{"model": "a"}, {"model": "b"}]) for run in runs]
    merge_results(
        [(run.target, run.folder / "index.parquet") for run in runs[1:]], tmp_path / "merged.parquet"
    )
    merged = pl.read_parquet(tmp_path / "merged.parquet")
    assert (merged.schema, merged.rows()) == (expected.schema, expected.rows())


def test_tables_of_different_columns_and_types_become_one(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1, "about": {"x": 1}, "day": null}')
    day = datetime.date(2024, 1, 31)
    pl.DataFrame({"day": [day], "id": pl.Series([2], dtype=pl.Int8), "about": [{"y": "b"}]}).write_parquet(
        "b.parquet"
    )
    pl.DataFrame({"id": [3.5], "day": [None], "late": [b"c"]}).write_ipc("c.arrow")
    run = Run(tmp_path / "run", ["a.jsonl", "b.parquet", "c.arrow"])
    assert run.staged.schema["late"] == pl.Binary
    assert run.add({}, {}, {}).table().drop(STATUSES).rows() == [
        (1, {"x": 1, "y": None}, None, None),
        (2, {"x": None, "y": "b"}, day, None),
        (3.5, None, None, b"c"),
    ]


def test_sparse_rows_are_stored_sparse_and_come_out_whole(tmp_path):
    rows = [{"prompt": "p", f"key {n}": n} for n in range(1500)]
    run = Run(tmp_path, rows)
    dense_size = len("null,") * 1500 * 1500 / 2
    assert sum(path.stat().st_size for path in (tmp_path / "input").iterdir()) < 0.7 * dense_size
    table = run.add(*[{}] * 1500).table().drop(STATUSES)
    blank = dict.fromkeys(table.columns)
    assert table.to_dicts() == list(run.staged.rows()) == [blank | row for row in rows]
    assert list(run.staged.rows(nulls=False)) == rows


def test_a_value_that_cannot_be_a_cell_adds_nothing(tmp_path):
    run = Run(tmp_path, numbered(1))
    loop = []
    loop.append(loop)
    for value in (object(), 2**70, loop, {(1, 2): 3}):
        with pytest.raises(TypeError):
            run.add({"value": value})
    assert run.add({"value": 1}).table()["value"].to_list() == [1]


def test_no_column_is_overwritten(tmp_path):
    row = {"Prompt ": "p", "response": "old", "status": "draft", "model": "mine", "*": "star", "": "blank"}
    run = Run(tmp_path, [row], Columns(["prompt"])).add({"response": "new", "cost": "high"})
    table = run.table(variants=[{"model": "a"}])
    unpaid = {"error": None, "input_tokens": 0, "output_tokens": 0, "cost": None}
    added = {"model_new": "a", "response_new": "new", "cost_new": "high", "status_new": "ok"}
    assert table.to_dicts() == [row | added | unpaid]
    seen = scan_results(run.target, json.loads(json.dumps(run.names))).collect().row(0, named=True)
    assert [seen[name] for name in ("prompt", "response", "status", "model")] == ["p", "new", "ok", "a"]
    assert [seen[name] for name in ("response_input", "status_input", "*")] == ["old", "draft", "star"]


@pytest.mark.parametrize(("second", "added"), [("xWant", []), ("xNeed", ["relation_new"])])
def test_an_optional_column_is_doubled_only_if_it_differs(tmp_path, second, added):
    run = Run(tmp_path, [{"relation": "xWant"}] * 3, Columns(optional=["relation"]))
    table = run.add({"relation": "xWant"}, {"relation": second}, []).table(
        {"relation": str}, optional=["relation"]
    )
    assert table.columns == ["relation", *added, *STATUSES]
    assert scan_results(run.target, run.names).collect()["relation"][1] == second


def test_a_typed_input_keeps_its_types(tmp_path):
    frame = pl.DataFrame(
        {
            "small": [1, 2],
            "kind": ["a", "b"],
            "when": datetime.datetime(2024, 1, 31),
            "raw": b"\xff",
            "no": None,
        },
        schema_overrides={"small": pl.UInt8, "kind": pl.Enum(["b", "a"]), "when": pl.Datetime("ms", "UTC")},
    )
    table = Run(tmp_path, frame).add({}, {}).table().select(frame.columns)
    assert (table.schema, table.rows()) == (frame.schema, frame.rows())


def test_a_part_that_is_being_written_can_be_read(tmp_path):
    run = Run(tmp_path, numbered(2)).add({"a": 0})
    run.parts.flush()
    (part,) = (tmp_path / "parts").iterdir()
    first = part.stat().st_size
    run.parts.add(Outcome(1, 0, [{"a": 1}], "ok"))
    run.parts.flush()
    whole = part.read_bytes()
    for end in range(len(whole) + 1):
        part.write_bytes(whole[:end])
        assert run.table()["n"].to_list() == [0, 1][: (end >= first) + (end == len(whole))]


FULL_DISK = """
import sys, pathlib
from nightmill.tables.results import write_results
from nightmill.tables.staged import StagedInput
folder = pathlib.Path(sys.argv[1])
try:
    staged = StagedInput(folder / "input")
    write_results(staged, folder / "parts", folder / "results.parquet", adds={}, variants=[{}])
except OSError:
    sys.exit(3)
"""


def test_a_full_disk_leaves_the_earlier_results(tmp_path):
    run = Run(tmp_path, numbered(1)).add({"noise": random.Random(0).randbytes(100_000).hex()})
    table = run.table()
    done = subprocess.run(
        [sys.executable, "-c", FULL_DISK, tmp_path],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
    )
    assert done.returncode == 3
    assert pl.read_parquet(run.target).equals(table)
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        "index.parquet",
        "input",
        "parts",
        "results.parquet",
    ]


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "b", "", "*"]), inner),
    max_leaves=5,
)


def without_nulls(value):
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(VALUES, min_size=1, max_size=3))
def test_any_json_values_survive_parquet(tmp_path_factory, values):
    shape = None
    for value in values:
        shape = widen(shape, [value])
    path = tmp_path_factory.getbasetemp() / "values.parquet"
    to_series("v", values, shape).to_frame().write_parquet(path)
    column = pl.read_parquet(path)["v"]
    found = column.to_list()
    if column.dtype == pl.String and shape not in ("str", None):
        found = [text and json.loads(text) for text in found]
    assert without_nulls(found) == without_nulls(values)
