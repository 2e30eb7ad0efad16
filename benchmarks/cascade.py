"""The cascade's guarantee and savings on simulated models.

`cascade.py real [STORE]` instead runs it on CKBPv2 with real models. That needs the public data, and
downloads flan-t5-base and flan-t5-large.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
from harness import scratch, show, show_headers

# isort: split
from fake_openai import FakeOpenAI, prompt_of
from simulated_cascade import KINDS, Trial, simulate, spared_in_hindsight

import nightmill
from nightmill.commonsense.checker.benchmarks import benchmark

TARGETS = (0.9, 0.95)
TRIALS, SIMULATED_ROWS = 1000, 5000
# The model's own threshold spared more rows of the dev split than the shipped calibration did.
ONE_PROMPT = {"method": "zero-shot", "design": "1", "constraints": "none", "calibration": "none"}
BASE, LARGE = "google/flan-t5-base", "google/flan-t5-large"


def simulations() -> None:
    show_headers("Cheap model's confidence", "Missed 90%", "Missed 95%", "Spared at 90%", "Of the best")
    for kind in KINDS:
        at_90, at_95 = (
            Trial(*np.array([simulate(kind, SIMULATED_ROWS, target, seed) for seed in range(TRIALS)]).T)
            for target in TARGETS
        )
        missed = (at_90.agreement < TARGETS[0]).mean(), (at_95.agreement < TARGETS[1]).mean()
        spared = at_90.spared.mean()
        show(
            kind, *(f"{share:.1%}" for share in (*missed, spared, spared / at_90.spared_in_hindsight.mean()))
        )


def real_models(store: Path) -> None:
    show_headers(
        "Expensive model", "Rows", "Cheap alone agrees", "Target", "Spared", "Agreement", "Best threshold"
    )
    compare("flan-t5-large", benchmark("ckbp2-test"), store, model=LARGE)
    server, replies = FakeOpenAI().start(), recorded_replies()
    server.answer = lambda body: replies[prompt_of(body)]
    served = server.options | {"model": "gpt-3.5-turbo-0301"}
    compare("ChatGPT, as recorded", benchmark("ckbp2"), store, **served)
    server.stop()


def recorded_replies() -> dict[str, str]:
    """By prompt, for design 1. The recordings hold only the verdicts."""
    prompts = pl.read_csv(nightmill.data_path("ckbp/tst_data_to_eval.csv"))["naive1"]
    recorded = pl.read_csv(nightmill.data_path("ckbp/recorded/chatgpt-0301.csv"), infer_schema=False).filter(
        benchmark="ckbp2", question="zero-shot", design="1", form="verdict"
    )
    assert len(recorded) == len(prompts)
    return {
        prompts[int(row)]: "Yes" if said == "1" else "No" for row, said in recorded["row", "answer"].rows()
    }


def compare(name: str, triples: Any, store: Path, **expensive: Any) -> None:
    def check(**options: Any) -> Any:
        with scratch() as folder:
            table = nightmill.run(
                "check", triples, settings=ONE_PROMPT, cache=store, out=folder, progress=False, **options
            )
        assert (table["status"] == "ok").all()
        return table

    cheap, alone = check(model=BASE), check(**expensive)["plausible"]
    confidence, differs = np.abs(cheap["score"].to_numpy() - 0.5), (cheap["plausible"] != alone).to_numpy()
    for target in TARGETS:
        table = check(cheap=f"local:{BASE}", agreement=target, **expensive)
        spared, agreement = (
            (table["answered_by"] == f"local:{BASE}").mean(),
            (table["plausible"] == alone).mean(),
        )
        shares = spared, agreement, spared_in_hindsight(confidence, differs, target)
        show(
            name,
            f"{len(table):,}",
            f"{1 - differs.mean():.1%}",
            f"{target:.0%}",
            *map("{:.1%}".format, shares),
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["real"]:
        with scratch() as temporary:
            real_models(Path(sys.argv[2]) if sys.argv[2:] else temporary)
    else:
        simulations()
