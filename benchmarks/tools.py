"""Tool calls on a real model: that they are valid, and what they cost.

python -m benchmarks.tools                 # every stage
python -m benchmarks.tools decode forced   # the two that need an idle machine
"""

import argparse
import itertools
import json
import statistics
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import jsonschema

import unstall
from benchmarks.report import ROOT, TARGET_COLUMNS, Report, table, target
from benchmarks.tool_schemas import random_tools
from benchmarks.turns import Ratio, take_turns
from unstall.model import runtime_of

CALLERS = 20  # at once, for each set of tools
CITIES = ("Paris", "Tokyo", "Lima", "Cairo", "Oslo")


def weather(city: str, unit: Literal["C", "F"] = "C") -> str:
    """Today's weather in a city."""
    return f"{len(city) + 12} degrees {unit} and clear in {city}."


def ask(text: str) -> list[dict[str, Any]]:
    return [{"role": "user", "content": text}]


def valid(model: unstall.Model, report: Report, arguments: argparse.Namespace) -> None:
    """At temperature 3 the model writes noise, so only the grammar stands between it and a broken call."""
    calls = cut_short = faults = 0
    with ThreadPoolExecutor(CALLERS) as pool:
        for batch in itertools.count():
            tools = random_tools(3, seed=batch)
            schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
            generate = partial(model.generate, ask("Call a tool."), tools=tools, tool_choice="required", temperature=3)
            seeds = range(batch * CALLERS, (batch + 1) * CALLERS)
            for job in [pool.submit(generate, seed=seed, max_new_tokens=160) for seed in seeds]:
                reply = job.result()
                found = [fault for call in reply.tool_calls if (fault := _fault(call, schemas))]
                if reply.finish_reason != "length" and not reply.tool_calls:
                    found.append(f"the reply ended with no call: {model.detokenize(reply.token_ids)!r}")
                for fault in found:
                    print(f"Tool set {batch}: {fault}", file=sys.stderr)
                calls += len(reply.tool_calls)
                cut_short += reply.finish_reason == "length"
                faults += len(found)
            print(f"{calls} calls, {faults} faults", file=sys.stderr, flush=True)
            if calls >= arguments.calls:
                break
    report.section(
        "Valid calls",
        f"{calls:,} completed calls at temperature 3, from {(batch + 1) * CALLERS:,} replies to {batch + 1} sets of "
        f"three random tools. {cut_short} replies reached the token limit, which drops an unfinished call.",
        table(TARGET_COLUMNS, [target("Invalid or missing calls", faults, 0, at_most=True, form="{}")]),
    )


def _fault(call: unstall.ToolCall, schemas: dict[str, Any]) -> str | None:
    if call.name not in schemas:
        return f"{call.name!r} was not offered"
    try:
        sent = json.loads(json.dumps(call.arguments, ensure_ascii=False, allow_nan=False).encode())
        jsonschema.validate(sent, schemas[call.name], format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError) as error:
        return f"{call.name}({call.arguments!r}): {str(error).splitlines()[0]}"
    return None


def decode(model: unstall.Model, report: Report, arguments: argparse.Namespace) -> None:
    """Both sides continue the same ids, so the ratio is the cost of the grammar and the parser."""
    tools = random_tools(20, seed=0)
    ids = model.tokenize(ask("Write a long story about a lighthouse."), tools=tools)
    prompter = runtime_of(model).prompter
    spelling = prompter.need_tokenizer("tools").token_bytes
    # With no end and no call, each token is free text, which gains nothing from forcing.
    openers = [token for token in range(prompter.vocabulary) if b"<" in spelling(token)]
    bias = dict.fromkeys([*prompter.end_tokens, *openers], float("-inf"))
    texts = set()

    def speed(_turn: int, **options: Any) -> float:
        reply = model.generate(ids, max_new_tokens=128, temperature=0, logit_bias=bias, **options)
        texts.add(tuple(reply.token_ids))
        return reply.timings.decode_tokens_per_second

    entrants = {"with tools": partial(speed, tools=tools), "without": speed}
    take_turns(entrants, 1)
    figures, _ = take_turns(entrants, arguments.turns, partial(report.record, "decode"))
    report.section(
        "Decode with tools",
        f"128 tokens of text after a prompt of {len(ids):,} that offers 20 tools. {_agreement(len(texts) == 1)}",
        table(("Decode", "Tokens a second"), [(name, f"{statistics.median(f):.1f}") for name, f in figures.items()]),
        table(TARGET_COLUMNS, [target("Speed kept", Ratio.of(figures["with tools"], figures["without"]), 0.95)]),
    )


def forced(model: unstall.Model, report: Report, arguments: argparse.Namespace) -> None:
    """The prompts are cached on both sides, as all but the end of an agent's prompt is."""
    loop = runtime_of(model).loop
    texts, steps = set(), {}

    def seconds(name: str, _turn: int) -> float:
        before, options = loop.steps, {"tools": [weather], "tool_choice": "weather", "temperature": 0}
        replies = [model.generate(ask(f"How warm is it in {city}?"), max_new_tokens=64, **options) for city in CITIES]
        texts.add(tuple(token for reply in replies for token in reply.token_ids))
        steps[name] = loop.steps - before
        return sum(reply.timings.total_seconds for reply in replies)

    def stepwise(turn: int) -> float:
        with mock.patch("unstall.engine.batch.only_token", lambda mask: None):  # the same masks, but a step for each
            return seconds("a token at a time", turn)

    entrants = {"forced": partial(seconds, "forced"), "a token at a time": stepwise}
    take_turns(entrants, 1)
    figures, _ = take_turns(entrants, arguments.turns, partial(report.record, "forced"))
    rows = [(name, steps[name], f"{statistics.median(times):.2f}") for name, times in figures.items()]
    report.section(
        "Forced calls",
        f"{len(CITIES)} calls of a named tool, {len(min(texts))} tokens in all. {_agreement(len(texts) == 1)}",
        table(("Calls", "Steps", "Seconds"), rows),
        table(TARGET_COLUMNS, [target("Sooner", Ratio.of(figures["a token at a time"], figures["forced"]), 1.3)]),
    )


def reuse(model: unstall.Model, report: Report, _arguments: argparse.Namespace) -> None:
    """Each turn calls a tool, and the next brings the result."""
    messages = ask(f"What is the weather in {', '.join(CITIES)}? Take one city at a time.")
    rows, shares, previous = [], [], 0
    for turn in range(1, 6):
        reply = model.generate(messages, tools=[weather], tool_choice="weather", temperature=0, max_new_tokens=128)
        messages.append(reply.message)
        for call in reply.tool_calls:
            messages.append({"role": "tool", "tool_call_id": call.id, "content": weather(**call.arguments)})
        timings = reply.timings
        if previous:
            shares.append(timings.cached_tokens / previous)
        share = f"{shares[-1]:.1%}" if previous else None
        rows.append((turn, timings.prompt_tokens, timings.new_tokens, timings.cached_tokens, share))
        previous = timings.prompt_tokens + timings.new_tokens
    report.section(
        "Reuse across turns",
        table(("Turn", "Prompt", "New", "Reused", "Share of the turn before"), rows),
        table(TARGET_COLUMNS, [target("Least share reused", min(shares), 0.9, form="{:.1%}")]),
    )


def _agreement(is_same: bool) -> str:
    return "Both sides gave the same tokens." if is_same else "**The two sides gave different tokens.**"


STAGES = {stage.__name__: stage for stage in (valid, decode, forced, reuse)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="stage", help=", ".join(STAGES))
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--chat-template", type=Path, help="a file, to try another format of call")
    parser.add_argument("--quantize", default="int8")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--calls", type=int, default=1000, help="how many the valid stage checks")
    parser.add_argument("--output", type=Path, default=ROOT / "results" / "tools")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(STAGES):
        parser.error(f"there is no stage {min(unknown)}. The stages are {', '.join(STAGES)}.")

    report = Report(arguments.output, arguments.threads, arguments.turns)
    report.machine = f"{arguments.model} at {arguments.quantize}; {report.machine}"
    template = arguments.chat_template.read_text(encoding="utf-8") if arguments.chat_template else None
    settings = {"quantize": arguments.quantize, "threads": arguments.threads, "chat_template": template}
    with unstall.load(arguments.model, device="cpu", draft=None, **settings) as model:
        for name in arguments.stages or STAGES:
            STAGES[name](model, report, arguments)


if __name__ == "__main__":
    main()
