"""`--cheap learned`: the rows that it spares on real tasks, and its guarantees on simulated ones.

learned.py [RUNS]           seeded runs of each simulated task, 1,000 unless told
learned.py FILE.csv ...     five runs of the command on each file, whose answers a local server replays
learned.py make FOLDER      writes ckbp2.csv and feelings.csv from the public data

A file has the columns `text`, `llm` (a model's answer) and perhaps `gold`.
"""

import csv
import json
import os
import random
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import mean
from typing import Any

# The threads of NumPy's and SciPy's libraries get in each other's way on matrices this small.
os.environ["OPENBLAS_NUM_THREADS"] = "1"

from cascade import TARGETS, TRIALS, recorded_replies
from harness import COMMAND, measure, scratch, show, show_headers

SEEDS, SIMULATED_ROWS, FEELINGS = 5, 1000, 100_000
# The seed is the same in all rows, so the classifier does not read it, and it changes every sample.
JOB = 'prompt = "{seed} {text}"'


def real_tasks(files: list[str]) -> None:
    import polars as pl
    from fake_openai import FakeOpenAI, prompt_of

    show_headers(
        "Task",
        "Rows",
        "Target",
        "Never sent",
        "Least",
        "Least agreement",
        "Accuracy",
        "The model's",
        "Peak MB",
    )
    server, answers = FakeOpenAI().start(), {}
    server.answer = lambda body: answers.get(prompt_of(body).partition(" ")[2], "?")
    command = [COMMAND, "run", "job.toml", "--input", "in.csv", "--cheap", "learned", "--overwrite"]
    command += ["--backend", "openai", "--model", "large", "--base-url", server.url, "--set", "temperature=0"]
    for file in map(Path, files):
        task = pl.read_csv(file, infer_schema=False).with_columns(pl.col("llm").first().over("text"))
        answers.update(task["text", "llm"].rows())
        with scratch() as folder:
            (folder / "job.toml").write_text(JOB)
            for target in TARGETS:
                tables = []
                for seed in range(SEEDS):
                    task.select("text", seed=seed).write_csv(folder / "in.csv")
                    out = folder / f"{target}-{seed}"
                    measured = measure([*command, "--agreement", target, "--out", out], folder)
                    tables.append(
                        pl.read_parquet(out / "results.parquet", columns=["response", "answered_by"])
                    )
                    server.requests.clear()
                spared = [(table["answered_by"] == "learned").mean() for table in tables]
                shares = [
                    mean(spared),
                    min(spared),
                    min((one["response"] == task["llm"]).mean() for one in tables),
                ]
                if "gold" in task:
                    shares.append(mean((one["response"] == task["gold"]).mean() for one in tables))
                    shares.append((task["llm"] == task["gold"]).mean())
                cells = [*map("{:.1%}".format, shares), "", ""][:5]
                show(file.stem, f"{len(task):,}", f"{target:.0%}", *cells, f"{measured.megabytes:.0f}")
    server.stop()


def make_tasks(folder: Path) -> None:
    """ChatGPT's recorded verdicts on CKBPv2, and flan-t5-small's on pairs of ATOMIC's traits and feelings."""
    import polars as pl

    import nightmill

    replies = recorded_replies()
    pl.DataFrame({"text": list(replies), "llm": list(replies.values())}).write_csv(folder / "ckbp2.csv")
    tails = defaultdict(set)
    for split in ("dev", "tst"):
        with nightmill.data_path(f"atomic/v4_atomic_{split}.csv").open() as file:
            for row in csv.DictReader(file):
                for relation in ("xAttr", "xReact"):
                    said = {tail.strip(" .").lower() for tail in json.loads(row[relation])}
                    tails[row["event"], relation] |= said - {"none", ""}
    events = {event for event, _ in tails}
    pairs = {(a, b) for event in events for a in tails[event, "xAttr"] for b in tails[event, "xReact"]}
    texts = sorted({f"Alex is {trait} and feels {feeling}." for trait, feeling in pairs})
    texts += sorted({f"Alex feels {feeling} and is {trait}." for trait, feeling in pairs})
    random.Random(0).shuffle(texts)
    del texts[FEELINGS:]
    prompts = [{"prompt": f"{text}\nIs this positive or negative?"} for text in texts]
    with scratch() as out:
        table = nightmill.run(
            "prompts", prompts, model="google/flan-t5-small", out=out, cache=folder / "cache"
        )
    pl.DataFrame({"text": texts, "llm": table["response"]}).write_csv(folder / "feelings.csv")


def simulations(trials: int = TRIALS) -> None:
    from simulated_cascade import TASKS, simulate_learning, simulate_rare

    def show_misses(name: str, target: float, runs: Iterable[Any], *, is_about_recall: bool) -> None:
        counts = [
            (
                (table.answers == truth).mean() < target,
                (table.answers[truth == 2] == 2).mean() < target,
                1 - table.asked.mean(),
            )
            for table, truth in runs
        ]
        agreement, recall, spared = (
            f"{mean(map(float, column)):.1%}" for column in zip(*counts, strict=True)
        )
        show(name, f"{target:.0%}", agreement, recall if is_about_recall else "", spared)

    show_headers("Case", "Target", "Missed agreement", "Missed recall", "Spared")
    seeds = range(trials)
    for target in TARGETS:
        for task in TASKS:
            runs = (simulate_learning(task, SIMULATED_ROWS, target, seed) for seed in seeds)
            show_misses(f"learned: {task}", target, runs, is_about_recall="rare" in task)
        runs = (
            simulate_learning(
                "a model that is erratic", SIMULATED_ROWS, target, seed, {2: target}, in_batches=True
            )
            for seed in seeds
        )
        show_misses("learned: erratic, `--batch --recall`", target, runs, is_about_recall=True)
        for name, share, recall in (
            ("3% have the answer", 0.03, None),
            ("24%, `--recall`", 0.24, {2: target}),
        ):
            runs = (simulate_rare(share, 5 * SIMULATED_ROWS, target, seed, recall) for seed in seeds)
            show_misses(f"a language model: {name}", target, runs, is_about_recall=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["make"]:
        make_tasks(Path(sys.argv[2]))
    elif all(map(str.isdigit, sys.argv[1:])):
        simulations(*map(int, sys.argv[1:]))
    else:
        real_tasks(sys.argv[1:])
