"""The `vllm` backend against vLLM's own offline engine. It needs vLLM, so `make bench` leaves it out.

Usage: vllm_offline.py VLLM_PROGRAM MODEL PROMPTS [ENGINE_ARGUMENT...]. On a GPU, give 20000 prompts or so.
Both times include start-up.
"""

import json
import shlex
import sys
from pathlib import Path

from harness import COMMAND, measure, scratch, write_prompts

OUTPUT_TOKENS = 32


def offline(model: str, *arguments: str) -> None:
    """Runs in vLLM's own environment."""
    from vllm import LLM, EngineArgs, SamplingParams
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    usual = vars(parser.parse_args([]))
    chosen = vars(parser.parse_args(["--model", model, "--generation-config", "vllm", *arguments]))
    engine = LLM(**{name: value for name, value in chosen.items() if value != usual[name]})
    rows = map(json.loads, Path("in.jsonl").read_text().splitlines())
    chats = [[{"role": "user", "content": row["prompt"]}] for row in rows]
    replies = engine.chat(chats, SamplingParams(temperature=0, max_tokens=OUTPUT_TOKENS, ignore_eos=True))
    Path("out.json").write_text(json.dumps([reply.outputs[0].text for reply in replies]))


def main(program: str, model: str, count: str, *arguments: str) -> None:
    import polars as pl

    with scratch() as folder:
        write_prompts(folder / "in.jsonl", int(count))
        theirs = measure(
            [Path(program).with_name("python"), Path(__file__).resolve(), "offline", model, *arguments],
            folder,
        )
        command = [COMMAND, "run", "prompts", "--input", "in.jsonl", "--out", "out", "--backend", "vllm"]
        command += ["--model", model, "--vllm-program", program, "--vllm-args", shlex.join(arguments)]
        for setting in ("temperature=0", f"max_tokens={OUTPUT_TOKENS}", 'extra_body={"ignore_eos": true}'):
            command += ["--set", setting]
        ours = measure(command, folder, status=1)  # every reply runs to the limit, and so is truncated
        table = pl.read_parquet(folder / "out/results.parquet")
        assert table["output_tokens"].to_list() == [OUTPUT_TOKENS] * int(count)
        same = (table["response"] == pl.Series(json.loads((folder / "out.json").read_text()))).sum()
    print(f"nightmill {ours.seconds:.0f} s, offline {theirs.seconds:.0f} s; {same} of {count} alike")


if __name__ == "__main__":
    offline(*sys.argv[2:]) if sys.argv[1] == "offline" else main(*sys.argv[1:])
