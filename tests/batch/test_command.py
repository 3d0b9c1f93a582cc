import json
import os
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import llguidance
import pytest
from fastapi.testclient import TestClient
from typer.testing import CliRunner

import unstall
from unstall.batch import lines, order
from unstall.batch.job import open_job
from unstall.cli import app
from unstall.server import create_app

CHAT = [{"role": "user", "content": "the llama"}]
TOOL = {"name": "tea", "parameters": {"type": "object", "properties": {"hot": {"type": "boolean"}}}}
SCHEMA = {"type": "object", "properties": {"size": {"enum": [1, 2]}}, "required": ["size"]}
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs signals, links or limits")


class Files:
    def __init__(self, folder, directory):
        self.input, self.output = directory / "in.jsonl", directory / "out.jsonl"
        self.arguments = ["batch", str(folder), "--device", "cpu", "-t", "1"]
        self.arguments += ["-i", str(self.input), "-o", str(self.output)]

    def write(self, rows):
        self.input.write_text("".join((row if isinstance(row, str) else json.dumps(row)) + "\n" for row in rows))

    def run(self, *flags):
        done = CliRunner().invoke(app, [*self.arguments, "--json", *map(str, flags)], catch_exceptions=False)
        assert done.exit_code == 0, done.stderr
        return json.loads(done.stdout)

    def start(self, *flags, setup="", **keywords):
        program = f"import sys\n{setup}\nfrom unstall.cli import main\nmain()"
        line = [sys.executable, "-c", program, *self.arguments, *flags]
        return subprocess.Popen(line, stderr=subprocess.PIPE, text=True, **keywords)

    def results(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def texts(self):
        results = self.results()
        texts = {each["custom_id"]: each["response"]["body"]["choices"][0]["text"] for each in results}
        assert len(texts) == len(results)
        return texts

    def refuses(self, message, *flags):
        before = self.output.read_bytes() if self.output.exists() else None
        with pytest.raises(unstall.UnstallError, match=message):
            self.run(*flags)
        assert (self.output.read_bytes() if self.output.exists() else None) == before


@pytest.fixture
def job(folder, tmp_path):
    return Files(folder, tmp_path)


def sampled(count):
    return [{"prompt": "a llama", "max_tokens": 8, "temperature": 1.0, "ignore_eos": True}] * count


def enveloped(custom_id, url, body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": {"model": "any", **body}}


def without_chance(value):
    if isinstance(value, dict):
        passing = ("id", "call_id", "created", "created_at", "completed_at", "model")
        return {key: without_chance(item) for key, item in value.items() if key not in passing and "cache" not in key}
    return [without_chance(item) for item in value] if isinstance(value, list) else value


def test_each_reply_is_the_servers(job, model):
    schema = {"type": "json_schema", "json_schema": {"name": "size", "schema": SCHEMA}}
    tools = {"tools": [{"type": "function", "function": TOOL}], "tool_choice": "required", "parallel_tool_calls": False}
    requests = [
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 9, "n": 2, "temperature": 1, "seed": 3}),
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 99, "reasoning_effort": "none", **tools}),
        ("/v1/chat/completions", {"messages": CHAT, "max_tokens": 99, "response_format": schema, "logprobs": True}),
        ("/v1/completions", {"prompt": ["a", "the hill"], "echo": True, "logprobs": 2}),
        ("/v1/completions", {"prompt": "a hill", "echo": True, "logprobs": 0, "max_tokens": 0}),
        ("/v1/responses", {"input": "the llama", "max_output_tokens": 9}),
        ("/v1/embeddings", {"input": ["the llama", "a hill", "the llama"], "dimensions": 8}),
        ("/v1/embeddings", {"input": [5, 6], "encoding_format": "base64", "pooling": "mean"}),
        ("/v1/messages", {"messages": CHAT, "max_tokens": 9}),
    ]
    job.write(enveloped(index, url, body) for index, (url, body) in enumerate(requests))
    job.run()
    results = {result["custom_id"]: result for result in job.results()}
    with TestClient(create_app(model)) as client:
        for index, (url, body) in enumerate(requests):
            assert (results[index]["error"], results[index]["response"]["status_code"]) == (None, 200)
            assert without_chance(results[index]["response"]["body"]) == without_chance(
                client.post(url, json=body).json()
            )
    assert results[1]["response"]["body"]["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "tea"


def test_plain_lines_take_the_librarys_options_over_the_flags(job, model):
    job.write(
        [
            {"prompt": "a"},
            {"id": 7, "prompt": "a", "max_new_tokens": 2},
            {"custom_id": "c", "prompt": "a", "choices": ["hill"], "ignore_eos": False},
            enveloped("azure", "/completions", {"prompt": "a", "stream": True}),
        ]
    )
    summary = job.run("-n", 30, "--ignore-eos")
    long, short = (model.generate("a", max_new_tokens=count, ignore_eos=True).text for count in (30, 2))
    assert job.texts() == {"row-1": long, 7: short, "c": "hill", "azure": long}
    assert (summary["written"], summary["errors"], summary["cut_short"]) == (4, 0, 3)


def test_a_bad_line_gets_an_error_with_its_number(job, monkeypatch):
    monkeypatch.setattr(lines, "MAX_BODY_BYTES", 9000)
    bad = {
        "JSON: Expecting ',' delimiter: column 15": '{"prompt": "a"',
        "must be a JSON object": "[1]",
        "is an array, or is indented": "[",
        'can go under "metadata"': {"prompt": "a", "url": "its source"},
        "levels deep": "[" * 5000,
        "past the limit": json.dumps({"prompt": "a" * 20_000}),
        "not UTF-8": '{"prompt": "LATIN"}',
        "either prompt or messages": {"text": "a"},
        "custom_id is missing": {"url": "/v1/completions", "body": {"prompt": "a"}},
        "custom_id must be": {"custom_id": [1], "prompt": "a"},
        "url must be one of": enveloped("u", "/v1/images", {}),
        "is empty": enveloped("e", "/v1/embeddings", {"input": ["a", ""]}),
        "method must be": enveloped("m", "/v1/completions", {"prompt": "a"}) | {"method": "GET"},
        "body must be": {"custom_id": "b", "url": "/v1/completions", "body": "a"},
        "Did you mean 'temperature'": {"prompt": "a", "temprature": 1},
        "leaves no room": {"prompt": [5] * 1100},
        "No token could be drawn": {"prompt": "a", "n": 2, "logit_bias": dict.fromkeys(range(320), -1e300)},
    }
    job.write(row for each in bad.values() for row in (each, "", {"prompt": "a", "max_tokens": 1}))
    job.input.write_bytes(job.input.read_bytes().replace(b"LATIN", b"caf\xe9"))
    assert job.run()["errors"] == len(bad)
    errors = {result["error"]["line"]: result["error"]["message"] for result in job.results() if result["error"]}
    for place, cause in enumerate(bad):
        assert errors[3 * place + 1].startswith(f"Line {3 * place + 1}: ") and cause in errors[3 * place + 1]
    before = job.output.read_bytes()
    assert len(before.splitlines()) == 2 * len(bad)
    assert (job.run()["written"], job.output.read_bytes()) == (0, before)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_way_that_a_file_was_saved_changes_nothing(job, encoding):
    job.write([*sampled(3), {"prompt": "空\u2028", "max_tokens": 2}])
    job.run()
    clean, rows = job.texts(), job.input.read_text().replace("\\u2028", "\u2028").split("\n")[:-1]
    job.input.write_bytes(("\r\n" + "\r\n \r\n".join(rows)).encode(encoding))
    assert job.run()["written"] == 0
    job.output.unlink()
    job.run()
    assert job.texts() == clean


@pytest.mark.parametrize(("whole", "torn"), [(0, 5), (0, 90), (3, 0), (3, 90), (3, -1)])
def test_a_second_run_redoes_a_torn_line_and_samples_as_the_first_would_have(job, whole, torn):
    job.write(sampled(6))
    job.run()
    unbroken, written = job.texts(), job.output.read_bytes().splitlines(keepends=True)
    assert len(set(unbroken.values())) == 6
    job.output.write_bytes(b"".join(written[:whole]) + written[whole][:torn])
    assert job.run()["written"] == 6 - whole - (torn == -1)
    assert job.texts() == unbroken
    assert job.output.read_bytes().startswith(b"".join(written[:whole]))


def test_a_finished_job_loads_no_model_and_other_flags_get_a_warning(job, monkeypatch):
    job.write(sampled(2))
    job.run()
    monkeypatch.setattr(unstall, "load", None)
    with pytest.warns(unstall.UnstallWarning, match="another model or other flags"):
        assert job.run("--seed", 1)["earlier"] == 2


def test_mended_added_and_retried_lines_are_done_once(job):
    rows = [{"id": name, "prompt": "a", "max_tokens": 1} for name in "abcd"]
    long = {"id": "long", "prompt": [5] * 100, "max_tokens": 1}
    job.write([rows[0] | {"top_p": 9}, "{", rows[2], long])
    assert job.run("-c", 64)["errors"] == 3
    job.write([long, *reversed(rows)])
    summary = job.run()
    assert (summary["written"], summary["errors"]) == (3, 1)
    assert job.run("--retry-errors")["written"] == 1
    assert sorted(job.texts()) == ["a", "b", "c", "d", "long"]


def test_the_order_of_a_lines_keys_changes_nothing(job):
    job.write([{"prompt": "a", "max_tokens": 1, "metadata": {"label": 1, "by": "me"}}])
    assert job.run()["errors"] == 0
    job.write([json.dumps(json.loads(job.input.read_text()), sort_keys=True)])
    assert job.run()["earlier"] == 1


def test_what_the_lines_repeat_is_validated_once(job, monkeypatch):
    validate = Mock(wraps=llguidance.LLMatcher.validate_grammar_with_warnings)
    monkeypatch.setattr(llguidance.LLMatcher, "validate_grammar_with_warnings", validate)
    schema = SCHEMA | {"title": "in no other test"}
    tool = {"type": "function", "function": TOOL | {"parameters": schema}}
    kinds = [{"json_schema": schema}, {"tools": [tool]}, {"choices": ["only", "here"]}]
    job.write([{"messages": CHAT, "max_tokens": 1} | kind for kind in kinds] * 5)
    assert job.run()["errors"] == 0
    grammars = [call.args[0] for call in validate.call_args_list]
    assert len(grammars) == len(set(grammars)) > 1


def test_a_prompt_may_be_a_chat(job):
    job.write([{name: CHAT, "max_tokens": 4, "temperature": 0} for name in ("prompt", "messages")])
    job.run()
    first, second = (result["response"]["body"]["choices"][0]["message"] for result in job.results())
    assert first == second


def test_a_line_removed_from_among_those_without_ids_is_refused_with_a_cure_that_works(job):
    first, last = ({"prompt": text, "max_tokens": 1} for text in "ab")
    job.write([first, "bad", last])
    job.run()
    job.write([first, last])
    job.refuses("go by their place, .* put {} for any removed")
    job.write([first, {}, last])
    assert job.run()["earlier"] == 2


def test_refusals_come_before_the_load_and_change_no_file(job, monkeypatch):
    job.write([{"id": "a", "prompt": "a", "max_tokens": 1}])
    job.run()
    monkeypatch.setattr(unstall, "load", None)
    with pytest.warns(unstall.UnstallWarning), open_job(str(job.input), str(job.output), {}, False):
        job.refuses("Another job is writing")
    job.refuses("same file as the input", "-o", job.input)
    job.refuses("Cannot read", "-i", job.input.with_name("missing"))
    job.refuses("Cannot write", "-o", job.input.parent)
    for rows in ([{"id": "a", "prompt": "b", "max_tokens": 1}], [{"id": "b", "prompt": "a", "max_tokens": 1}], []):
        job.write(rows)
        job.refuses("belongs to another input")
    for text in (b"my notes", b'{"prompt": "a"}\n', b'{"id":"batch_req_\n{}\n'):
        job.output.write_bytes(text)
        job.refuses("line 1 is not a result")
    job.output.unlink()
    job.write([{"id": "a", "prompt": "a"}, "", {"prompt": "b"}, {"custom_id": "a", "prompt": "c"}])
    job.refuses("Lines 1 and 4 .* duplicate custom_id, 'a'")


@posix
def test_a_link_to_the_input_is_the_input(job):
    job.write(sampled(1))
    for link in (os.link, os.symlink):
        link(job.input, job.output)
        job.refuses("same file as the input")
        job.output.unlink()


def test_an_input_that_changes_under_the_job_stops_it(job, model):
    job.write(sampled(1000))
    with open_job(str(job.input), str(job.output), {}, False) as opened:
        job.write([*sampled(2), {"prompt": "b"}])
        with pytest.raises(unstall.UnstallError, match="changed while"):
            opened.run(model, "tiny", {}, progress=False)


def test_lines_that_begin_alike_run_together_within_a_window(job, monkeypatch):
    """The cache holds a few of the twenty documents at a time."""
    job.write({"prompt": [10 + row % 20] * 64 + [row], "max_tokens": 1} for row in range(80))
    assert job.run("--cache-tokens", 1024)["cached_tokens"] >= 55 * 64
    job.output.unlink()
    monkeypatch.setattr(order, "WINDOW_LINES", 20)
    assert job.run("--cache-tokens", 1024)["cached_tokens"] < 20 * 64


@posix
def test_a_full_disk_stops_the_job_with_whole_lines(job):
    job.write(sampled(20))
    full = job.start(setup="import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))")
    told = full.communicate()[1]
    assert (full.returncode, "Traceback" in told, "Free some disk space" in told) == (1, False, True)
    written = len(job.texts())
    assert 0 < written < 20
    assert job.run()["written"] == 20 - written


@posix
def test_signals_stop_it_and_the_next_run_goes_on(job):
    job.write(sampled(1500))
    size = 0
    for number, code in ((signal.SIGKILL, -9), (signal.SIGINT, 130), (signal.SIGTERM, 143)):
        running = job.start(setup="import signal; signal.signal(signal.SIGINT, signal.default_int_handler)")
        while running.poll() is None and (not job.output.exists() or job.output.stat().st_size < size + 2000):
            time.sleep(0.002)
        running.send_signal(number)
        told = running.communicate()[1]
        assert (running.returncode, "Run the same command again" in told) == (code, code > 0)
        size = job.output.stat().st_size
    job.run()
    broken = job.texts()
    job.output.unlink()
    job.run()
    assert broken == job.texts() and len(broken) == 1500


def test_it_works_between_pipes_and_without_the_servers_packages(job):
    absent = "sys.modules.update(dict.fromkeys(['fastapi', 'starlette', 'uvicorn', 'prometheus_client', 'torch']))"
    piped = job.start("-i", "-", "-o", "-", setup=absent, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    out, told = piped.communicate(json.dumps({"messages": CHAT, "max_tokens": 2}))
    assert json.loads(out)["response"]["body"]["object"] == "chat.completion"
    assert "1 of 1 lines are done" in told


@posix
def test_a_pipe_that_the_disk_cannot_hold_is_refused_with_a_cure(job):
    setup = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))"
    told = job.start("-i", "-", setup=setup, stdin=subprocess.PIPE).communicate('{"prompt": "a"}\n' * 200)[1]
    assert "set TMPDIR" in told and not job.output.exists()
