"""The Batch API path: write the requests, upload, download, store and replay. The tests' server stands in."""

import sys

from harness import COMMAND, HERE, check_echoes, measure, scratch, write_prompts

SIZES = (5_000, 50_000)
THROUGH_PYTHON = (
    "import nightmill, sys; nightmill.run('prompts', 'in.jsonl', out='out', backend='openai',"
    " base_url=sys.argv[1], batch=True)"
)


def main() -> None:
    sys.path.append(str(HERE.parent / "tests"))
    from fake_openai import FakeOpenAI

    for rows in SIZES:
        server = FakeOpenAI().start()
        command = [COMMAND, "run", "prompts", "--input", "in.jsonl", "--out", "out", "--batch", *server.flags]
        for way, program in {
            "command": command,
            "Python": [sys.executable, "-c", THROUGH_PYTHON, server.url],
        }.items():
            with scratch() as folder:
                write_prompts(folder / "in.jsonl", rows)
                measured = measure(program, folder)
                check_echoes(folder / "out/results.parquet", rows)
            assert not server.requests
            print(f"Batch, {way}: {rows:,} rows in {measured.seconds:.1f} s, {measured.cpu:.1f} s of our CPU")
        server.stop()


if __name__ == "__main__":
    main()
