"""`nightmill report`, as Chromium shows it."""

import shutil

import polars as pl
import pytest
from fake_openai import completion, error, prompt_of
from playwright.sync_api import sync_playwright
from support import wait_until

from nightmill.cli.report.samples import sample_rows
from nightmill.engine.folder import RunFolder
from nightmill.tables.names import name_columns

HOSTILE = '</td></script><img src=x onerror="document.title=1"><script>document.title=1</script>{{ 7*7 }}'

STEPS = """
import polars as pl
from nightmill import job

def measure(table, settings):
    length = table.select(pl.col("answer").str.len_chars().max()).collect().item()
    return {"longest": length, "<b>by kind</b>": {"cats": {"share": 0.25}, "dogs": {"share": 0.75}}}

@job(needs=["prompt"], metrics=measure)
async def answer(row, ctx):
    return {"answer": (await ctx.ask(row["prompt"])).text}
"""


@pytest.fixture
def browse():
    """Opens a file. The page must raise no error and load nothing else."""
    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium on PATH: apt-get install chromium")
    faults = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        page.on("request", lambda request: request.is_navigation_request() or faults.append(request.url))

        def open_page(path):
            page.goto(path.as_uri())
            return page

        yield open_page
    assert faults == []


@pytest.fixture
def run_job(cli, server, tmp_path):
    (tmp_path / "steps.py").write_text(STEPS)
    (tmp_path / "job.toml").write_text('run = "steps.py:answer"')

    def run(table, out, *flags):
        pl.DataFrame(table).write_csv(tmp_path / "in.csv")
        return cli(
            "run",
            "job.toml",
            "--input",
            "in.csv",
            "--out",
            out,
            "--price",
            "1000,2000",
            *server.flags,
            *flags,
        )

    return run


def table_of(element):
    return [row.locator("th, td").all_text_contents() for row in element.locator("tr").all()]


def test_one_run(cli, server, run_job, browse, tmp_path):
    replies = {"bad": error(400, message=HOSTILE), "long": completion("cut", finish="length")}
    server.answer = lambda body: replies.get(prompt_of(body), prompt_of(body))
    prompts = ["red apple", "green apple", HOSTILE, "\x1b[2Jwipe", "bad", "long"]
    assert run_job({"prompt": prompts, "<i>note</i>": "n"}, "run").returncode == 1
    assert cli("report", "run").stdout == "Report: run/report.html\n"
    page = browse(tmp_path / "run/report.html")

    assert page.title() == "job on in.csv · nightmill"
    rows_ok, spent, _, answers, tokens = page.locator(".tiles b").all_text_contents()
    assert (rows_ok, spent, answers, tokens) == ("4", "$0.1000", "5", "25")
    assert page.locator(".outcome .legend span").all_text_contents() == ["4 ok", "1 truncated", "1 failed"]
    assert page.locator(".chart:has(svg .series circle)").count() == 4
    assert HOSTILE[:40] in page.locator(".causes").inner_text()
    assert [table_of(grid) for grid in page.locator(".metrics").all()] == [
        [["longest", str(len(HOSTILE))]],
        [["", "share"], ["cats", "0.25"], ["dogs", "0.75"]],
    ]

    header, *rows = table_of(page.locator(".samples"))
    assert header == ["#", "status", "prompt", "<i>note</i>", "answer", "error"]
    assert [row[4] for row in rows] == [*prompts[:3], r"\x1b[2Jwipe", "", "cut"]
    assert page.locator("img, th i, summary b").count() == 0

    numbers = page.locator(".samples tbody tr:visible td:first-child")
    page.get_by_role("searchbox").fill("APPLE green")
    assert (numbers.all_text_contents(), page.locator("output").inner_text()) == (["2"], "1")
    page.get_by_role("searchbox").fill("")
    page.get_by_label("Status").select_option("failed")
    assert numbers.all_text_contents() == ["5"]


def test_runs_and_variants_side_by_side(cli, spawn, server, run_job, browse, tmp_path):
    server.answer = lambda body: "<hang>" if prompt_of(body) == "slow" else body["model"]
    assert run_job({"prompt": ["a", "b"]}, "both", "--vary", "model=small,larger").returncode == 0
    (tmp_path / "live.csv").write_text("prompt\nquick\nslow\n")
    spawn("run", "prompts", "--input", "live.csv", "--out", "live", *server.flags)
    wait_until(lambda: RunFolder(tmp_path / "live").read_progress().done == 1)
    assert cli("report", "both", "live", "--out", "all.html").returncode == 0
    page = browse(tmp_path / "all.html")

    figures = {label: cells for label, *cells in table_of(page.locator(".comparison"))}
    assert figures[""] == ["both model=small", "both model=larger", "live"]
    assert figures["State"] == ["finished", "finished", "running"]
    assert figures["OK"] == ["2", "2", "1"]
    assert figures["Cost of the answers"][:2] == ["$0.0400", "$0.0400"]
    assert figures["longest"] == ["5", "6", ""]
    assert page.locator(".outcome .legend span").all_text_contents() == ["4 ok", "1 ok", "1 waiting"]


def test_only_a_report_is_replaced(cli, run_job, tmp_path):
    run_job({"prompt": ["a"]}, "run")
    assert [cli("report", "run").returncode for _ in range(2)] == [0, 0]
    done = cli("report", "run", "--out", "in.csv")
    assert (done.returncode, (tmp_path / "in.csv").read_text()) == (2, "prompt\na\n")
    done = cli("report", "run", "absent")
    assert (done.returncode, "absent is not a run folder" in done.stderr) == (2, True)


def test_a_large_table_shows_a_spread_and_its_rare_failures(tmp_path):
    statuses = ["failed" if n in (7, 77_777) else "ok" for n in range(100_000)]
    others = dict.fromkeys(["error", "input_tokens", "output_tokens", "cost"])
    pl.DataFrame({"^n$": range(100_000), "status": statuses, **others}).write_parquet(
        tmp_path / "results.parquet"
    )
    samples = sample_rows(tmp_path / "results.parquet", name_columns(["^n$"], {"n": "^n$"}, [], []))
    assert [row.number for row in samples.rows if row.status == "failed"] == [8, 77_778]
    assert (samples.total, len(samples.rows), samples.rows[-1].number) == (100_000, 1002, 99_903)
    assert all(row.cells[0] == str(row.number - 1) for row in samples.rows)
