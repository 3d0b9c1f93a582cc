"""Many callers at `int4` with speculation off: threads, a chat's second turn, and HTTP against llama.cpp's server."""

import asyncio
import sys
import time
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.cpu.bench import INT4, Q4_0, Bench, list_failures
from benchmarks.cpu.worker import Worker
from benchmarks.http_client import Server, events, post
from benchmarks.report import TARGET_COLUMNS, table, target
from benchmarks.turns import BestSetting, Ratio, Unavailable, fresh_ids

THREADS, CLIENTS = 16, (1, 4, 16)
PROMPT_TOKENS, NEW_TOKENS, CHAT_TOKENS = 16, 64, 1000
# Its cheapest way to decode greedily, and no copying of prompts that will not come again.
LLAMA_FIELDS = {"samplers": ["top_k"], "top_k": 1, "cache_prompt": False}


def sharing(bench: Bench, model: str) -> None:
    if "unstall" not in bench.engines:
        return
    count, text = bench.tokens(NEW_TOKENS), (Path(__file__).parent.parent / "texts" / "prose.txt").read_text("utf-8")

    def start() -> Worker:
        worker = Worker(sys.executable, "benchmarks.cpu.workers.run_shared", bench.peers.folder / "logs" / "shared.log")
        path = str(bench.peers.weights("unstall", model, "int4"))
        worker.call("load", path=path, precision="int4", threads=bench.threads, prefix_cache=True)
        worker.call("generate", ids=fresh_ids(8, "warm-up", 0), count=3)
        return worker

    with bench.running({INT4: start}) as (workers, failures):

        def calls(threads: int, turn: int) -> float:
            prompts = [fresh_ids(PROMPT_TOKENS, f"call {call} of {threads}", turn) for call in range(THREADS)]
            return workers[INT4].call("call_from_threads", prompts=prompts, count=count, threads=threads)

        def chat(turn: int) -> dict:
            return workers[INT4].call("two_turns", text=text, tokens=bench.tokens(CHAT_TOKENS), turn=turn)

        entrants = {"in turn": partial(calls, 1), "at once": partial(calls, THREADS), "chat": chat}
        figures = bench.in_turns(f"sharing {model}", entrants if workers else {}, failures)
    chats = figures.pop("chat", [])
    figures |= {f"{name} turn": [chat[name] for chat in chats] for name in ("first", "second") if chats}
    labels = {
        "in turn": f"{THREADS} calls of {PROMPT_TOKENS} + {count} tokens, in turn",
        "at once": f"The same from {THREADS} threads",
    }
    if chats:
        labels["first turn"] = f"First token of a chat of {chats[0]['tokens']:,} tokens"
        labels["second turn"] = f"First token of its second turn, with {chats[0]['cached']:,} cached"
    checks = [
        target(f"{THREADS} threads finish sooner", Ratio.of(figures.get("in turn"), figures.get("at once")), 3.2),
        target("The second turn starts sooner", Ratio.of(figures.get("first turn"), figures.get("second turn")), 10),
    ]
    bench.report.section(
        f"{model}: one model, many callers",
        table(("Job", "Seconds"), [(labels[name], f"{median(seconds):.3f}") for name, seconds in figures.items()]),
        table(TARGET_COLUMNS, checks),
        list_failures(failures),
    )


def http(bench: Bench, model: str) -> None:
    rows, checks, failures = [], [], {}
    for clients in CLIENTS:
        speeds, settings = _race(bench, model, clients, failures)
        rows.append((clients, *(f"{median(speeds[c]):.1f}" if c in speeds else None for c in (INT4, Q4_0)), settings))
        checks.append(target(f"{INT4} over {Q4_0}, {clients} at once", Ratio.of(*map(speeds.get, (INT4, Q4_0))), 1.5))
    bench.report.section(
        f"{model}: over HTTP",
        f"Tokens a second, over streamed requests of {PROMPT_TOKENS} + {bench.tokens(NEW_TOKENS)} tokens.",
        table(("Clients", str(INT4), str(Q4_0), "llama.cpp's best settings"), rows),
        table(TARGET_COLUMNS, checks),
        list_failures(failures),
    )


def _race(bench: Bench, model: str, clients: int, failures: dict) -> tuple[dict, str]:
    """llama.cpp's settings are fixed at its start, so each has a server of its own, with a slot for each client."""
    count = bench.tokens(NEW_TOKENS)
    choices = [(flash, unified) for flash in (True, False) for unified in (False, True)[: 1 + (clients > 1)]]
    starters = {INT4: partial(_start_ours, bench, model)} if "unstall" in bench.engines else {}
    if "llama.cpp" in bench.engines:
        starters |= {choice: partial(_start_llama, bench, model, clients, *choice) for choice in choices}
    with bench.running(starters) as (servers, failed):
        failures |= {name if name == INT4 else Q4_0: reason for name, reason in failed.items()}

        def speed(name: object, turn: int, count: int = count) -> float:
            time.sleep(0.1)  # for the last server's threads to stop spinning
            fields = {} if name == INT4 else LLAMA_FIELDS
            return asyncio.run(_load(servers[name].port, clients, count, turn, fields))

        for name in servers:
            speed(name, -1, count=2)
        settings = [{"flash": flash, "unified": unified} for flash, unified in choices if (flash, unified) in servers]
        entrants = {INT4: partial(speed, INT4)} if INT4 in servers else {}
        if settings:
            entrants[Q4_0] = BestSetting(lambda turn, flash, unified: speed((flash, unified), turn), settings)
        speeds = bench.in_turns(f"http {model} {clients}", entrants, failures)
    winner = entrants[Q4_0].winner if Q4_0 in speeds else {}
    return speeds, ", ".join(f"{key} {'on' if on else 'off'}" for key, on in winner.items())


def _start_ours(bench: Bench, model: str) -> Server:
    command = [sys.executable, "-m", "unstall", "serve", bench.peers.weights("unstall", model, "int4")]
    flags = ["--quantize", "int4", "--device", "cpu", "--draft", "none", "--threads", bench.threads]
    return Server([*command, *flags], bench.peers.folder / "logs" / "serve-unstall.log")


def _start_llama(bench: Bench, model: str, clients: int, flash: bool, unified: bool) -> Server:
    command = [bench.peers.llama_build("llama-server"), "--model", bench.peers.weights("llama.cpp", model, "Q4_0")]
    flags = ["--threads", bench.threads, "--parallel", clients, "--ctx-size", 256 * clients, "--cache-ram", 0]
    flags += ["--flash-attn", "on" if flash else "off", "--kv-unified" if unified else "--no-kv-unified"]
    flags += ["--offline", "--verbosity", 1]
    return Server([*command, *flags], bench.peers.folder / "logs" / f"serve-llama-{flash}-{unified}.log")


async def _load(port: int, clients: int, count: int, turn: int, fields: dict) -> float:
    """New tokens a second, from the first request's start to the last one's end."""
    fixed = {"max_tokens": count, "temperature": 0, "ignore_eos": True, "stream": True, **fields}
    fixed["stream_options"] = {"include_usage": True}

    async def client(number: int) -> list[tuple[int, bytes]]:
        requests = range(2 if clients == 1 else 1)
        prompts = [fresh_ids(PROMPT_TOKENS, f"client {number} of {clients}, {request}", turn) for request in requests]
        return [await post(port, "/v1/completions", {"prompt": prompt, **fixed}) for prompt in prompts]

    start = time.perf_counter()
    try:
        replies = [reply for replies in await asyncio.gather(*map(client, range(clients))) for reply in replies]
        seconds = time.perf_counter() - start
        for status, stream in replies:
            if status != 200 or events(stream)[-1]["usage"]["completion_tokens"] != count:
                raise ValueError(f"asked for {count} tokens and got status {status}: {stream[-200:]!r}")
    except (OSError, ValueError, LookupError) as error:
        raise Unavailable(f"a request failed: {error!r}") from error
    return len(replies) * count / seconds
