"""Sends `unstall serve` a mix of requests on loopback, a fifth of them cancelled or malformed.

It passes if no good request fails, every bad one is refused, no work is left over, and memory is flat after warm-up.
"""

import argparse
import asyncio
import json
import random
import re
import secrets
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil

from benchmarks.http_client import Server, events, post, posting
from benchmarks.report import table

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
WORDS = ["the", "llama", "ran", "over", "a", "hill", "and", "saw", "tea", "naïve", "日本", "🦙", "42", "\n"]
SCHEMA = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 5}, "size": {"enum": [1, 2, 3]}},
    "required": ["name", "size"],
    "additionalProperties": False,
}
MALFORMED = [
    b'{"prompt": "cut sho',
    b"\xff\xfe\xfd",
    b"[" * 5000,
    {"prompt": ""},
    {"prompt": [-1]},
    {"prompt": [1] * 200_000},
    {"prompt": "a", "n": 10**6},
    {"prompt": "a", "temperature": "hot", "stream": True},
    {"prompt": "a", "logit_bias": {"99999999": 1}},
    {"prompt": "a", "tools": [{"type": "function"}]},
    {"prompt": "a", "json_schema": {"type": "nothing"}},
]
WARM_UP = 0.3  # of the requests
MAX_GROWTH = 0.03  # of resident memory, from the tenth after the warm-up to the last tenth


class Soak:
    def __init__(self, server: Server, key: str, options: argparse.Namespace) -> None:
        self.counts: Counter[str] = Counter()
        self.failures: list[str] = []
        self.memory: list[int] = []
        self._port, self._options = server.port, options
        self._process = psutil.Process(server.process.pid)
        self._headers = f"Authorization: Bearer {key}\r\n"
        self._answers: dict[str, list[str]] = {}

    async def run(self) -> None:
        numbers = iter(range(self._options.requests))
        deadline = time.monotonic() + self._options.seconds

        async def client() -> None:
            for number in numbers:
                if time.monotonic() > deadline:
                    return
                rng = random.Random(f"{self._options.seed} {number}")
                kind = rng.choices([self.good, self.cancelled, self.malformed], [8, 1, 1])[0]
                self.counts[kind.__name__] += 1
                try:
                    await asyncio.wait_for(kind(rng), 120)
                except Exception as error:
                    self.failures.append(f"request {number} ({kind.__name__}): {error!r:.300}")
                if number % max(1, self._options.requests // 200) == 0:
                    self.memory.append(self._process.memory_info().rss)

        await asyncio.gather(*(client() for _ in range(self._options.clients)))

    async def good(self, rng: random.Random) -> None:
        """A quarter repeat earlier ones, streamed or not, and must get the same text in whatever company they run."""
        repeated = rng.random() < 0.25
        path, body = make_request(random.Random(rng.randrange(50)) if repeated else rng)
        stream = rng.random() < 0.5
        streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        status, reply = await post(self._port, path, body | streaming, self._headers)
        expect(status == 200, f"status {status}: {reply[:200]!r}")
        replies = events(reply) if stream else [json.loads(reply)]
        texts, reasons = [""] * body["n"], [None] * body["n"]
        for choice in (choice for reply in replies for choice in reply["choices"]):
            message = choice.get("delta") or choice.get("message") or {"content": choice.get("text")}
            texts[choice["index"]] += message.get("content") or ""
            reasons[choice["index"]] = choice["finish_reason"]
        expect(all(reasons), "a choice did not finish")
        expect(0 < replies[-1]["usage"]["completion_tokens"] <= body["n"] * body["max_tokens"], "usage is wrong")
        if "response_format" in body:
            objects = [json.loads(text) for text, reason in zip(texts, reasons, strict=True) if reason == "stop"]
            expect(all(list(each) == SCHEMA["required"] for each in objects), f"{texts} does not fit the schema")
        if repeated:
            expect(self._answers.setdefault(json.dumps(body), texts) == texts, "the same request got another answer")

    async def cancelled(self, rng: random.Random) -> None:
        path, body = make_request(rng)
        body |= {"max_tokens": 200, "stream": rng.random() < 0.5}
        async with posting(self._port, path, body, self._headers) as reader:
            if body["stream"] and rng.random() < 0.5:
                await reader.readuntil(b"data: ")
            await asyncio.sleep(rng.random() * 0.02)

    async def malformed(self, rng: random.Random) -> None:
        wrong_key = rng.random() < 0.1
        body = {"prompt": "a"} if wrong_key else rng.choice(MALFORMED)
        status, reply = await post(self._port, TEXT, body, "" if wrong_key else self._headers)
        expect(status == (401 if wrong_key else 400) and json.loads(reply)["error"]["message"], f"status {status}")


def make_request(rng: random.Random) -> tuple[str, dict]:
    def text() -> str:
        return " ".join(rng.choices(WORDS, k=rng.randint(1, 25)))

    body = {"max_tokens": rng.randint(1, 32), "n": rng.choice([1, 1, 1, 3]), "seed": rng.randrange(1000)}
    body |= rng.choice([{"temperature": 0}, {"temperature": 1, "top_p": 0.9, "frequency_penalty": 0.3}])
    schema = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}, "max_tokens": 64}
    body |= rng.choices([{}, {"stop": ["e", "and"]}, {"logit_bias": {"7": 2}}, schema], [6, 2, 1, 1])[0]
    if rng.random() < 0.5:
        shared = {"role": "system", "content": "Answer as briefly as you can. " * rng.randint(1, 3)}
        logprobs = {"logprobs": True, "top_logprobs": 3} if rng.random() < 0.2 else {}
        return CHAT, {"messages": [shared, {"role": "user", "content": text()}], **body, **logprobs}
    echo = {"echo": True, "logprobs": 2} if rng.random() < 0.2 and "response_format" not in body else {}
    return TEXT, {"prompt": text(), **body, **echo}


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise AssertionError(complaint)


def work_left(server: Server, key: str) -> dict[str, float]:
    """The gauges that are not back at zero after a few seconds."""
    pattern = r"^unstall_(completions_in_progress|sequences|kv_cache_held_tokens) (\S+)$"
    for _ in range(50):
        gauges = re.findall(pattern, server.get("/metrics", {"Authorization": f"Bearer {key}"})[1], re.MULTILINE)
        expect(len(gauges) == 3, "/metrics lacks a gauge")
        if not (left := {name: float(value) for name, value in gauges if float(value)}):
            break
        time.sleep(0.1)
    return left


def parse(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--model", help="a hub name or folder with a chat template (default: a tiny random model)")
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--seconds", type=float, default=1800, help="give up after this long")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if options.requests < 100 or options.clients < 1:
        parser.error("it takes at least 100 requests and one client")
    return options


def main(arguments: list[str] | None = None) -> int:
    options, key = parse(arguments), secrets.token_hex(8)
    with tempfile.TemporaryDirectory() as scratch:
        log, model = Path(scratch) / "server.log", options.model
        if model is None:
            from tests.server.tiny import write_tiny_model

            model = write_tiny_model(Path(scratch) / "model")
        # The cache is small, so that sequences are preempted, and the prefix cache is full before the warm-up ends.
        flags = ["--api-key", key, "--threads", options.threads, "--device", "cpu", "--cache-tokens", 2048]
        with closing(Server([sys.executable, "-m", "unstall", "serve", model, *flags], log)) as server:
            soak, start = Soak(server, key, options), time.perf_counter()
            asyncio.run(soak.run())
            seconds, left = time.perf_counter() - start, work_left(server, key)
        complaints = log.read_text().partition("Serving on")[2].partition("\n")[2]
    tenth = max(1, len(soak.memory) // 10)
    warm = statistics.median(soak.memory[int(len(soak.memory) * WARM_UP) :][:tenth])
    last = statistics.median(soak.memory[-tenth:])
    sent = soak.counts.total()
    checks = [
        ("Requests", f"{sent:,} in {seconds:.0f} s: {dict(soak.counts)}", sent == options.requests),
        ("Failures", len(soak.failures), not soak.failures),
        ("Work left over", left or "none", not left),
        ("Errors in the server's log", complaints[:300] or "none", not complaints),
        ("Memory", f"{warm / 1e6:.1f} MB after warm-up, {last / 1e6:.1f} MB last", last <= warm * (1 + MAX_GROWTH)),
    ]
    print(table(("Check", "Measured", "Verdict"), [(*check, "met" if met else "**missed**") for *check, met in checks]))
    print(*soak.failures[:20], sep="\n")
    return 0 if all(met for *_, met in checks) else 1


if __name__ == "__main__":
    sys.exit(main())
