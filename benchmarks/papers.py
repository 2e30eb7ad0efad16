"""The papers' jobs, small and ten times as large, each with an empty store. It needs the public data."""

import json
from functools import partial
from typing import Any

from check import made_up_triples
from harness import (
    COMMAND,
    Lines,
    measure,
    run_both_ways,
    scratch,
    serving,
    show_size_headers,
    show_two_sizes,
)

from nightmill.commonsense.cosmo.evaluation import socialiqa_rows
from nightmill.commonsense.cosmo.triples import load_groups

EXEMPLARS = 1000
SMALL = {"weights": "small"}
UNRANKED = {"rank_tails": False}


def run(name: str, job: str, rows: list[dict[str, Any]], count: int, **options: Any) -> Lines:
    with scratch() as folder:
        (folder / "in.json").write_text(json.dumps(rows[:count]))
        first = next(iter(rows[0]))
        distinct = len({row[first] for row in rows[:count]})
        holds = f"COUNT(DISTINCT {first}) = {distinct} AND COUNT(*) >= {count}"
        return {name: run_both_ways(folder, job, "in.json", None, holds, **options)}


def kate(count: int) -> Lines:
    with scratch() as folder, serving(0) as server:
        (pool := folder / "pool.json").write_text(json.dumps(made_up_triples(EXEMPLARS)))
        settings = {"method": "few-shot-kate", "design": "1", "constraints": "none", "exemplars": str(pool)}
        name = f"KATE over {EXEMPLARS:,} exemplars, triples"
        return run(name, "check", made_up_triples(count), count, settings=settings, **server.options)


def train(steps: int) -> Lines:
    with scratch() as folder:
        measured = measure([COMMAND, "train", "--out", "out", "--steps", steps], folder)
        assert json.loads((folder / "out/log.jsonl").read_text())["step"] == steps
    return {"`train`, steps": [measured]}


def main() -> None:
    events = [{"head": head} for head in dict.fromkeys(group.head for group in load_groups(None)[1])]
    questions = socialiqa_rows(tuning=False)
    show_size_headers()
    for name, job, rows, settings, count in (
        ("`populate`, events", "populate", events, {}, 4),
        ("The same without `duplicate_of` and `specificity`", "populate", events, UNRANKED, 4),
        ("`generate`, events", "generate", events, {}, 12),
        ("The same with `weights=small`", "generate", events, SMALL, 12),
        ("`answer`, questions", "answer", questions, {}, 12),
        ("The same with `weights=small`", "answer", questions, SMALL, 12),
    ):
        show_two_sizes(partial(run, name, job, rows, settings=settings), count)
    show_two_sizes(kate, 100)
    show_two_sizes(train, 2)


if __name__ == "__main__":
    main()
