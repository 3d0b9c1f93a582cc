"""Has common agent clients, as they come, finish a task with a tool against `unstall serve`.

    pip install openai anthropic "pydantic-ai-slim[openai]" langchain-openai "smolagents[openai]"
    python -m benchmarks.agents

The clients may live in an environment of their own: `--unstall` names the command that serves. A client passes if the
model calls the tool for the right city, and then gives an answer that only the tool's result holds, with no tags.
"""

import argparse
import json
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

from benchmarks.http_client import HOST, Server
from benchmarks.report import table

KEY = "a key"
MODEL = "local"  # the server answers to any name
QUESTION = "What is the temperature in Paris right now?"
DESCRIPTION = "Gives the current temperature in a city."
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
MAX_TOKENS = 100
MAX_TURNS = 4

cities_asked: list[str] = []


def get_temperature(city: str) -> str:
    """Gives the current temperature in a city.

    Args:
        city: The city's name.
    """
    cities_asked.append(city)
    return f"It is 17 degrees in {city}."


def openai_chat(url: str, stream: bool) -> str | None:
    from openai import OpenAI

    completions = OpenAI(base_url=f"{url}/v1", api_key=KEY).chat.completions
    function = {"name": "get_temperature", "description": DESCRIPTION, "parameters": PARAMETERS}
    messages = [{"role": "user", "content": QUESTION}]
    request = {"model": MODEL, "tools": [{"type": "function", "function": function}], "max_tokens": MAX_TOKENS}
    for _ in range(MAX_TURNS):
        if stream:
            with completions.stream(messages=messages, **request) as events:
                message = events.get_final_completion().choices[0].message
        else:
            message = completions.create(messages=messages, **request).choices[0].message
        if not message.tool_calls:
            return message.content
        messages.append(message)
        for call in message.tool_calls:
            result = get_temperature(**json.loads(call.function.arguments))
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return None


def openai_responses(url: str, stream: bool) -> str | None:
    from openai import OpenAI

    responses = OpenAI(base_url=f"{url}/v1", api_key=KEY).responses
    tool = {"type": "function", "name": "get_temperature", "description": DESCRIPTION, "parameters": PARAMETERS}
    items = [{"role": "user", "content": QUESTION}]
    request = {"model": MODEL, "tools": [tool], "max_output_tokens": MAX_TOKENS}
    for _ in range(MAX_TURNS):
        if stream:
            with responses.stream(input=items, **request) as events:
                response = events.get_final_response()
        else:
            response = responses.create(input=items, **request)
        calls = [item for item in response.output if item.type == "function_call"]
        if not calls:
            return response.output_text
        items += response.output
        for call in calls:
            result = get_temperature(**json.loads(call.arguments))
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": result})
    return None


def anthropic_messages(url: str, stream: bool) -> str | None:
    from anthropic import Anthropic

    client = Anthropic(base_url=url, api_key=KEY)
    tool = {"name": "get_temperature", "description": DESCRIPTION, "input_schema": PARAMETERS}
    messages = [{"role": "user", "content": QUESTION}]
    request = {"model": MODEL, "tools": [tool], "max_tokens": MAX_TOKENS}
    for _ in range(MAX_TURNS):
        if stream:
            with client.messages.stream(messages=messages, **request) as events:
                message = events.get_final_message()
        else:
            message = client.messages.create(messages=messages, **request)
        if message.stop_reason != "tool_use":
            return "".join(block.text for block in message.content if block.type == "text")
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": get_temperature(**block.input)}
            for block in message.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]
    return None


def pydantic_ai_agent(url: str, stream: bool) -> str | None:
    from pydantic_ai import Agent, UsageLimits
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    model = OpenAIChatModel(MODEL, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=KEY))
    agent = Agent(model, tools=[get_temperature], model_settings={"max_tokens": MAX_TOKENS})
    limits = UsageLimits(request_limit=MAX_TURNS)
    if stream:
        return agent.run_stream_sync(QUESTION, usage_limits=limits).get_output()
    return agent.run_sync(QUESTION, usage_limits=limits).output


def langchain_tools(url: str, stream: bool) -> str | None:
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    temperature = tool(get_temperature, parse_docstring=True)
    model = ChatOpenAI(model=MODEL, base_url=f"{url}/v1", api_key=KEY, max_tokens=MAX_TOKENS).bind_tools([temperature])
    messages = [HumanMessage(QUESTION)]
    for _ in range(MAX_TURNS):
        if stream:
            first, *rest = model.stream(messages)
            reply = sum(rest, first)
        else:
            reply = model.invoke(messages)
        if not reply.tool_calls:
            return reply.content
        messages += [reply, *(temperature.invoke(call) for call in reply.tool_calls)]
    return None


def smolagents_agent(url: str, stream: bool) -> str | None:
    from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool

    model = OpenAIModel(MODEL, api_base=f"{url}/v1", api_key=KEY, max_tokens=MAX_TOKENS)
    agent = ToolCallingAgent([tool(get_temperature)], model, stream_outputs=stream, verbosity_level=LogLevel.OFF)
    result = agent.run(QUESTION, max_steps=MAX_TURNS, return_full_result=True)
    return str(result.output) if result.state == "success" else None


CLIENTS: dict[str, Callable[[str, bool], str | None]] = {
    "openai-chat": openai_chat,
    "openai-responses": openai_responses,
    "anthropic": anthropic_messages,
    "pydantic-ai": pydantic_ai_agent,
    "langchain": langchain_tools,
    "smolagents": smolagents_agent,
}


def attempt(name: str, url: str, stream: bool) -> list[str]:
    cities_asked.clear()
    start = time.monotonic()
    try:
        answer = CLIENTS[name](url, stream)
        passed = any("Paris" in city for city in cities_asked) and "17" in (answer or "") and "<" not in answer
    except Exception as error:
        answer, passed = repr(error), False
    seconds = f"{time.monotonic() - start:.0f}"
    way, verdict = "streamed" if stream else "whole", "passed" if passed else "FAILED"
    row = [name, way, ", ".join(cities_asked), repr(answer)[:200], seconds, verdict]
    print(*row, file=sys.stderr, flush=True)
    return row


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantize", default="int8")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--unstall", default="unstall", help="the command that runs unstall")
    parser.add_argument("--clients", nargs="+", choices=CLIENTS, default=list(CLIENTS))
    options = parser.parse_args(arguments)
    os.environ |= {"LANGSMITH_TRACING": "false", "HF_HUB_DISABLE_TELEMETRY": "1", "OTEL_SDK_DISABLED": "true"}
    command = [*shlex.split(options.unstall), "serve", options.model, "--quantize", options.quantize, "--api-key", KEY]
    log = Path(tempfile.mkdtemp()) / "server.log"
    with closing(Server([*command, "--threads", options.threads], log)) as server:
        url = f"http://{HOST}:{server.port}"
        rows = [attempt(name, url, stream) for name in options.clients for stream in (False, True)]
    print(table(["Client", "Reply", "Tool called for", "Answer", "Seconds", "Result"], rows))
    print(f"The server's log is in {log}.")
    return 0 if all(row[-1] == "passed" for row in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
