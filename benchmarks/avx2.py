"""`check` and `answer` on a processor held to AVX2, against version 0.2.0, which used float32 there.

Run it with `python benchmarks/avx2.py CHECKOUT`, where CHECKOUT is commit 057961f after `make setup`.
It needs CKBPv2 and SocialIQA from `nightmill data`, and reads only their dev rows.
"""

import json
import sys
from pathlib import Path

from harness import Measured, measure, scratch, show, show_headers

AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NIGHTMILL_PRECISION": "",
}
COMMAND = "from nightmill.cli.main import main; main()"
# 0.2.0 chooses its precision from /proc/cpuinfo, whatever torch is held to.
OLD_COMMAND = f"from nightmill.models import hub; hub.processor_has = lambda feature: False; {COMMAND}"
FLAN = ["--model", "google/flan-t5-base", "--set", "method=zero-shot", "--set", "constraints=none"]


def compare(old: Path, name: str, job: list[str], rows: list[dict[str, object]], verdict: str) -> None:
    from nightmill import read_results

    def run(python: Path | str, code: str) -> tuple[Measured, list[object]]:
        with scratch() as folder:
            (folder / "rows.json").write_text(json.dumps(rows))
            command = [python, "-c", code, "run", *job, "--input", "rows.json", "--out", "out"]
            return measure(command, folder, **AVX2), read_results(folder / "out")[verdict].to_list()

    (before, theirs), (now, ours) = run(old / ".venv/bin/python", OLD_COMMAND), run(sys.executable, COMMAND)
    same = sum(one == other for one, other in zip(theirs, ours, strict=True))
    seconds = f"{before.seconds:.1f}", f"{now.seconds:.1f}", f"{before.seconds / now.seconds:.2f}"
    show(name, len(rows), *seconds, same)


if __name__ == "__main__":
    from nightmill.commonsense.checker.benchmarks import benchmark
    from nightmill.commonsense.cosmo.evaluation import socialiqa_rows

    checkout, triples = Path(sys.argv[1]).resolve(), benchmark("ckbp2-dev").to_dicts()
    show_headers("Work", "Rows", "float32, seconds", "int8, seconds", "Ratio", "The same answer")
    compare(checkout, "`check` with the critic", ["check"], triples, "plausible")
    compare(checkout, "`check` with flan-t5-base", ["check", *FLAN], triples[::10], "plausible")
    compare(checkout, "`answer`", ["answer"], socialiqa_rows(tuning=True)[:64], "choice")
