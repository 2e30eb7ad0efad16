from pathlib import Path

import pytest
from support import write_prompts


@pytest.fixture
def pool_run():
    """The arguments that run a function of steps.py on some texts."""

    def arguments(texts, function="double"):
        Path("job.toml").write_text(
            f'run = "{Path(__file__).with_name("steps.py")}:{function}"\n[settings]\npause = 0.0'
        )
        return ["run", "job.toml", "--input", write_prompts(texts), "--out", "out"]

    return arguments


@pytest.fixture
def batches():
    """For each batch so far: the worker's process, its threads and the inputs' lengths."""

    def read():
        lines = Path("batches.txt").read_text().split("\n")[:-1] if Path("batches.txt").exists() else []
        return [
            (pid, threads, lengths) for pid, threads, *lengths in (map(int, line.split()) for line in lines)
        ]

    return read
