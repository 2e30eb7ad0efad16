"""How near a plan comes to the bill, and how long it takes on a million rows.

Usage: plan.py [CSV], where the file has a column `text`. Without one, only the time is measured.
The server bills by SmolLM2's tokenizer, with the schema's JSON and 300 tokens more for a schema.
"""

import json
import sys
from pathlib import Path

from harness import COMMAND, measure, scratch, serving, show, show_headers, write_prompts

import nightmill

LABELS = [f"question_about_topic_{number}" for number in range(77)]
SCHEMA = {"properties": {"topic": {"enum": LABELS}}}
CHOOSE = f"Choose from {', '.join(LABELS)}: "
STEPS = [
    {"name": "french", "prompt": "Translate to French: {text}"},
    {"name": "label", "prompt": CHOOSE + "{french}", "schema": SCHEMA},
]
JOBS = {
    "77 classes": {"prompt": CHOOSE + "{text}", "schema": SCHEMA},
    "Translation": {"prompt": "Translate to French: {text}"},
    "Two steps": {"steps": STEPS},
}


def accuracy(source: str) -> None:
    from fake_openai import FakeOpenAI, completion, prompt_of
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")

    def answer(body: dict) -> dict:
        prompt, schema = prompt_of(body), body.get("response_format")
        text = json.dumps({"topic": LABELS[len(prompt) % 77]}) if schema else prompt.partition(": ")[2]
        read = len(tokenizer.encode(prompt + (json.dumps(schema) if schema else ""))) + (307 if schema else 7)
        return completion(
            text, usage={"prompt_tokens": read, "completion_tokens": len(tokenizer.encode(text))}
        )

    server = FakeOpenAI()
    server.start()
    server.answer = answer
    show_headers("Job", "Trial", "Plan over bill")
    for name, settings in JOBS.items():
        for trial in ("sample", "limit"):
            with scratch() as folder:
                (job := folder / "job.toml").write_text("steps = []")
                flags = {**server.options, "price": "1,4", "cache": folder / "cache", "settings": settings}
                tried = nightmill.run(
                    job, source, out=folder / "trial", progress=False, **{trial: 50}, **flags
                )
                planned = nightmill.plan(job, source, **flags).cost
                whole = nightmill.run(job, source, out=folder / "whole", progress=False, **flags)
                bill = whole["cost"].sum() - tried["cost"].sum()
                show(name, f"`--{trial} 50`", f"{planned / bill - 1:+.1%}")


def speed() -> None:
    with serving(0) as server, scratch() as folder:
        write_prompts(folder / "in.jsonl", 1_000_000)
        Path(folder, "schema.json").write_text(json.dumps(SCHEMA))
        job = [CHOOSE + "{prompt}", "--input", "in.jsonl", "--set", "schema=schema.json", *server.flags]
        took = measure([COMMAND, "plan", *job], folder)
        assert "1,000,000" in (folder / "said.txt").read_text()
    print(f"A million rows: {took.seconds:.1f} s, {took.cpu:.1f} CPU s, {took.megabytes:.0f} MB")


if __name__ == "__main__":
    speed()
    for source in sys.argv[1:]:
        accuracy(source)
