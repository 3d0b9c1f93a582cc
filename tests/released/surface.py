"""Lists all that programs may depend on, as lines of text. `interface.txt` has the lines that have been released."""

import dataclasses
import inspect
import json
import os

import typer
from fastapi.testclient import TestClient
from typer.testing import CliRunner

import unstall
import unstall.hf
import unstall.server
from unstall.cli import app


def names():
    for module in (unstall, unstall.hf, unstall.server):
        for name in module.__all__:
            yield f"{module.__name__}.{name}"
    model = unstall.Model
    methods = [getattr(model, name) for name in vars(model) if not name.startswith("_")]
    yield from (f"Model.{name}" for name in vars(model) if not name.startswith("_"))
    for function in (unstall.load, unstall.diagnose, unstall.hf.accelerate, unstall.server.create_app, *methods):
        if inspect.isfunction(function):
            yield from _parameters(function)


def fields(model):
    completion = model.generate([1, 5], max_new_tokens=2, logprobs=1)
    placement = model.placement
    for name, value in {
        "Completion": completion,
        "Chunk": next(model.stream([1, 5], max_new_tokens=1)),
        "timings": completion.timings,
        "logprobs": completion.logprobs[0],
        "placement": placement,
        "placement.parts": placement.parts[0],
        "placement.devices": placement.devices[0],
    }.items():
        yield from (f"{name}.{member}" for member in dir(value) if not member.startswith("_"))
        yield from (f"{name}[{place}] is {field.name}" for place, field in enumerate(dataclasses.fields(value)))


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for parameter in command.params:
            yield from (f"{name} {flag}" for flag in (*parameter.opts, *parameter.secondary_opts) if flag[0] == "-")


def json_keys(folder):
    for command, arguments in {
        "run": ["-p", "Hello", "-n", "2", "--logprobs", "0"],
        "bench": ["-p", "4", "-n", "2", "-r", "1"],
        "plan": ["--gpu", "t4"],
        "doctor": [],
    }.items():
        result = CliRunner().invoke(app, [command, os.fspath(folder), "--json", *arguments], catch_exceptions=False)
        yield from _keys(f"{command} --json ", json.loads(result.stdout))


def server(model):
    served = unstall.server.create_app(model)
    for route in served.routes:
        yield from (f"{method} {route.path}" for method in getattr(route, "methods", None) or ())
    with TestClient(served) as client:
        client.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 1})
        yield from (line for line in client.get("/metrics").text.splitlines() if line.startswith("# TYPE"))


def _parameters(function):
    for place, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
            continue
        position = "keyword" if parameter.kind is parameter.KEYWORD_ONLY else f"argument {place}"
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        yield f"{function.__name__}: {position} {parameter.name}{default}"


def _keys(path, value):
    if isinstance(value, list):
        for item in value:
            yield from _keys(f"{path}[]", item)
    # Findings come and go with the machine's load, and a profile's keys are data.
    elif isinstance(value, dict) and not path.endswith((".findings[]", ".profile.seconds")):
        for key, item in value.items():
            yield f"{path}.{key}"
            if not key.endswith("_trouble") and key != "cards":  # their contents depend on the machine
                yield from _keys(f"{path}.{key}", item)
