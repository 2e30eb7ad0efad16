"""A Chat Completions and Gemini server that takes as little of the machine as it can.

Usage: server.py LATENCY [UNIT PER_MINUTE STATED], for a fixed latency and an optional token bucket, or
server.py batching SEATS STEP PER_REQUEST STATES_QUEUE, where a prompt's last word is its reply's length.
It prints its port. GET /v1 gives its counts and resets them.
"""

import asyncio
import math
import sys
import time
import zlib
from collections import Counter
from pathlib import Path

import msgspec
import uvloop

LATENCY, UNIT, RATE, STATED, BATCHES = 0.0, "", 0.0, sys.argv[-1] == "True", None
if sys.argv[1] == "batching":
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    from simulated_server import BatchingServer

    BATCHES = BatchingServer(*map(float, sys.argv[2:5]))
else:
    LATENCY = float(sys.argv[1])
    if sys.argv[2:]:
        UNIT, RATE = sys.argv[2], int(sys.argv[3]) / 60
REFUSAL = {"error": {"message": "Rate limit reached", "type": UNIT, "code": "rate_limit_exceeded"}}
counts: Counter[str] = Counter()


class Bucket:
    """One second of burst. Tokens are charged on arrival: the larger of the prompt and the output cap."""

    level, filled_at = RATE, time.monotonic()

    def take(self, cost: float) -> tuple[bool, str]:
        now = time.monotonic()
        self.level, self.filled_at = min(RATE, self.level + RATE * (now - self.filled_at)), now
        allowed = self.level >= cost
        self.level -= cost * allowed
        counts["charged"] += round(cost * allowed)
        reset = math.ceil(1000 * (RATE - self.level) / RATE)
        stated = {"limit": round(RATE * 60), "remaining": int(self.level), "reset": f"{reset}ms"}
        return allowed, "".join(
            f"x-ratelimit-{name}-{UNIT}: {value}\r\n" for name, value in stated.items() if STATED
        )


bucket = Bucket()


def yes_or_no(prompt: str, *, is_small: bool) -> dict:
    """For a cascade. The small model agrees with the large one just as often as it says."""
    sure, luck = (zlib.crc32(text.encode()) / 2**32 for text in (prompt, prompt[::-1]))
    sure = 1 - sure**2 / 2
    token = {"token": "No" if is_small and luck > sure else "Yes", "logprob": math.log(sure)}
    return {"message": {"content": token["token"]}, "logprobs": {"content": [token]} if is_small else None}


class Connection(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport, self.buffer = transport, b""

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        head, whole, body = self.buffer.partition(b"\r\n\r\n")
        length = int(head.lower().partition(b"content-length:")[2].partition(b"\r")[0] or 0)
        if not whole or len(body) < length:
            return
        self.buffer = b""
        if head.startswith(b"POST /v1/models/"):
            self.answer_as_gemini(msgspec.json.decode(body))
        elif head.startswith(b"POST"):
            self.answer(msgspec.json.decode(body))
        elif head.startswith(b"GET /v1 "):
            self.send(200, dict(counts))
            counts.clear()
        elif head.startswith(b"GET /metrics ") and BATCHES and STATED:
            gauges = {"running": len(BATCHES.running), "waiting": len(BATCHES.waiting)}
            lines = (f'vllm:num_requests_{name}{{engine="0"}} {value}.0\n' for name, value in gauges.items())
            self.send(200, msgspec.Raw("".join(lines).encode()))
        else:
            self.send(404, {})

    def answer_as_gemini(self, request: dict) -> None:
        counts["answered"] += 1
        prompt = "".join(part.get("text", "") for part in request["contents"][-1]["parts"])
        candidate = {"content": {"parts": [{"text": f"echo {prompt}"}]}, "finishReason": "STOP"}
        usage = {"promptTokenCount": len(prompt) // 4, "candidatesTokenCount": 20}
        self.send(200, {"candidates": [candidate], "usageMetadata": usage})

    def answer(self, request: dict) -> None:
        content = request["messages"][-1]["content"] if request["messages"] else ""  # curator probes so
        prompt = content if isinstance(content, str) else content[0]["text"]
        cost = 1 if UNIT == "requests" else max(len(prompt) / 4, request.get("max_completion_tokens", 0))
        allowed, headers = bucket.take(cost) if UNIT else (True, "")
        counts["answered" if allowed else "refused"] += 1
        if not allowed:
            self.send(429, REFUSAL, headers)
            return
        text = "Yes" if "Yes or No" in prompt or "True" in prompt else f"echo {prompt}"
        if request["model"] == "teacher":  # for a classifier to learn
            text = "Yes" if "river" in prompt else "No"
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}
        if request["model"] in ("small", "large"):
            choice |= yes_or_no(prompt, is_small=request["model"] == "small")
        read, written = len(prompt) // 4, int(prompt.split()[-1]) if BATCHES else 20
        usage = {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
        reply = {
            "id": "1",
            "object": "chat.completion",
            "model": request["model"],
            "choices": [choice],
            "usage": usage,
        }
        if BATCHES:
            BATCHES.submit(written).add_done_callback(lambda _: self.send(200, reply))
        elif LATENCY:
            asyncio.get_running_loop().call_later(LATENCY, self.send, 200, reply, headers)
        else:
            self.send(200, reply, headers)

    def send(self, status: int, body: object, headers: str = "") -> None:
        payload = msgspec.json.encode(body)
        head = f"HTTP/1.1 {status} -\r\ncontent-type: application/json\r\ncontent-length: {len(payload)}\r\n"
        if not self.transport.is_closing():
            self.transport.write(f"{head}{headers}\r\n".encode() + payload)


async def main() -> None:
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()


uvloop.run(main())
