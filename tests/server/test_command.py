"""`unstall serve`, in a process of its own."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, closing

import pytest

from benchmarks import soak
from tests.server.harness import CHAT, HELLO, TEXT, Served, wait_until

pytestmark = pytest.mark.timeout(120)
SERVE = [sys.executable, "-m", "unstall", "serve", "--device", "cpu", "--threads", "1"]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGTERM")
def test_it_serves_on_loopback_and_drains_on_sigterm(folder, monkeypatch):
    monkeypatch.setenv("UNSTALL_API_KEY", "key")
    command = [*SERVE, folder, "--port", "0", "--name", "tiny", "--cache-tokens", "512"]
    with subprocess.Popen(command, stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True) as process:
        try:
            announcement = next(line for line in process.stdout if line.startswith("Serving"))
            server = Served(int(re.fullmatch(r"Serving on http://127.0.0.1:(\d+)/v1\n", announcement)[1]), key="key")
            assert server.ask("/v1/models", headers={})[0] == 401
            fields = {"prompt": "private words", "max_tokens": 400, "ignore_eos": True, "n": 16}
            with closing(server.send(TEXT, fields)) as pending:
                wait_until(lambda: server.metric("sequences"))
                process.send_signal(signal.SIGTERM)
                reply = json.load(pending.getresponse())
            assert (reply["model"], reply["usage"]["completion_tokens"]) == ("tiny", 6400)
            assert (process.wait(20), process.stdout.read()) == (0, "")
        finally:
            process.kill()


@pytest.mark.skipif(sys.platform == "win32", reason="it has no limit on file handles")
def test_it_outlasts_more_silent_connections_than_it_has_file_handles(folder):
    command = ["sh", "-c", 'ulimit -n 128 && exec "$@"', "sh", *SERVE, folder, "--port", "0", "--cache-tokens", "512"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process, ExitStack() as silent:
        try:
            announcement = next(line for line in process.stderr if line.startswith("Serving"))
            server = Served(int(re.search(r":(\d+)/v1", announcement)[1]))
            for _ in range(130):
                client = silent.enter_context(socket.create_connection(("127.0.0.1", server.port)))
                client.sendall(b"POST /v1/completions HTTP/1.1\r\n")
            assert server.ask(CHAT, {"messages": HELLO, "max_tokens": 1})[0] == 200
            process.send_signal(signal.SIGTERM)
            assert process.wait(20) == 0
            (line,) = process.stderr
            assert "ulimit -n" in line
        finally:
            process.kill()


def test_a_port_in_use_is_reported_before_loading():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = subprocess.run([*SERVE, "./no-such-model", "--port", port], capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch(rf"error: Cannot listen on 127.0.0.1 port {port}: .*\n", result.stderr)


def test_a_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['fastapi'] = None; from unstall.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "serve", "./no-such-model"], capture_output=True, text=True)
    assert re.fullmatch(r'error: The server needs fastapi.*pip install "fastapi>=[0-9.]+"\n', result.stderr)


def test_a_short_soak_has_no_failures(folder, capsys):
    soak.main(["--model", str(folder), "--requests", "150"])
    report = capsys.readouterr().out
    # Memory is still warming up in so short a run.
    assert [line.endswith("| met |") for line in report.splitlines()[2:6]] == [True] * 4, report
