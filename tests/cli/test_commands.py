import importlib.metadata
import io
import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

import unstall
from unstall.cli import app
from unstall.cli.chat import _read_line
from unstall.cli.terminal import show, tell, use_utf8_on_windows
from unstall.core.errors import warn


def command(*arguments, given=b""):
    line = [sys.executable, "-m", "unstall", *map(str, arguments), "--device", "cpu"]
    done = subprocess.run(line, input=given, capture_output=True, timeout=120)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


def invoke(*arguments, given=""):
    """In this process, which is quicker."""
    line = [*map(str, arguments), "--device", "cpu"]
    return CliRunner().invoke(app, line, input=given, catch_exceptions=False)


def test_run_takes_llama_cpps_flags_and_keeps_standard_output_for_the_text(folder, model):
    flags = ["-m", folder, "-p", "Hello", "-n", 9, "-t", 1, "-c", 64, "--temp", 0.8, "--repeat-penalty", 1.1, "-s", 3]
    code, out, err = command("run", *flags)
    expected = model.generate("Hello", max_new_tokens=9, temperature=0.8, repetition_penalty=1.1, seed=3)
    assert (code, out) == (0, expected.text + "\n")
    assert "layers.0-1" in err
    assert f"{len(expected.token_ids)} new" in err


def test_text_that_is_piped_on_windows_loses_no_character(monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252")
    with monkeypatch.context() as patch:
        for name, value in {"platform": "win32", "stdin": None, "stdout": pipe, "stderr": None}.items():
            patch.setattr(sys, name, value)
        use_utf8_on_windows()
        show([Mock(reasoning="", text="空は青い")])
    assert pipe.buffer.getvalue().decode().strip() == "空は青い"


def test_a_prompt_file_saved_on_windows_is_the_same_prompt(folder, model):
    _, out, _ = command("run", folder, "-n", 5, "--json", "--logprobs", 1, given="\ufeffHello\r\nbig\r\n".encode())
    result, expected = json.loads(out), model.generate("Hello\nbig", max_new_tokens=5)
    assert result["token_ids"] == expected.token_ids
    assert result["timings"]["prompt_tokens"] == expected.timings.prompt_tokens


def test_chat_remembers_clears_and_survives_a_line_that_is_too_long(folder, model):
    code, out, err = command("chat", folder, "-n", 4, given=b"Hello\n" + b"q z " * 300 + b"\nbig\n/clear\nHello\n")
    first = [{"role": "user", "content": "Hello"}]
    reply = model.generate(first, max_new_tokens=4).text
    second = [*first, {"role": "assistant", "content": reply}, {"role": "user", "content": "big"}]
    assert (code, out) == (0, f"{reply}\n{model.generate(second, max_new_tokens=4).text}\n{reply}\n")
    assert "no room in the context" in err


def test_run_with_chat_answers_through_the_template(folder, model):
    question = {"role": "user", "content": "Hello"}
    for flags, messages in [
        (["--chat"], [question]),
        (["--system", "big"], [{"role": "system", "content": "big"}, question]),
    ]:
        result = json.loads(invoke("run", folder, "-p", "Hello", "-n", 5, "--json", *flags).stdout)
        assert result["timings"]["prompt_tokens"] == len(model.tokenize(messages))
        assert result["token_ids"] == model.generate(messages, max_new_tokens=5).token_ids


@pytest.mark.parametrize(
    ("flags", "cause", "offers_chat"),
    [
        (["--logit-bias", '{"2": 100}'], "end token came first", True),
        (["--logit-bias", '{"2": 100}', "--json"], "end token came first", True),
        (["--logit-bias", '{"2": 100}', "--chat"], "end token came first", False),
        (["--logit-bias", '{"1": 100}'], "only blanks, special tokens", False),
    ],
)
def test_an_empty_answer_is_explained(folder, flags, cause, offers_chat):
    told = invoke("run", folder, "-p", "Why?", "-n", 3, *flags).stderr
    assert cause in told
    assert ("add --chat" in told) == offers_chat


@pytest.mark.parametrize("name", ["run", "chat"])
def test_endless_input_is_refused(folder, name):
    writer = [sys.executable, "-c", "import os\nwhile True: os.write(1, b'y' * 65536)"]
    with subprocess.Popen(writer, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as endless:
        line = [sys.executable, "-m", "unstall", name, str(folder), "--device", "cpu"]
        done = subprocess.run(line, stdin=endless.stdout, capture_output=True, text=True, timeout=120)
        endless.kill()
    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith("error: The prompt on standard input is longer than the limit of 64")


def test_chat_keeps_its_commands_from_the_model(folder, model):
    lines = ["/help", "/?", "/hlep", "Hello", "/UNDO", "//help", "/reset", "/etc/hosts", "/quit", "unread"]
    result = invoke("chat", folder, "-n", 4, given="\r\n".join(lines))
    sent = ["Hello", "/help", "/etc/hosts"]
    replies = [model.generate([{"role": "user", "content": text}], max_new_tokens=4).text for text in sent]
    assert result.stdout_bytes.decode().replace(os.linesep, "\n") == "".join(f"{reply}\n" for reply in replies)
    assert result.stderr.count("forget the last exchange") == 2
    assert "There is no command /hlep." in result.stderr


def test_bench_reports_speeds_and_the_share_of_bandwidth(folder):
    result = json.loads(command("bench", folder, "--json", "-n", 4, "-r", 1)[1])
    assert result["prompt_tokens"] == 255
    assert result["prefill_tokens_per_second"] > 0
    read = result["bytes_per_token"] * result["decode_tokens_per_second"]
    assert result["bandwidth_share"] == pytest.approx(read / result["bandwidth_bytes_per_second"])


@pytest.mark.parametrize(
    ("arguments", "given", "message"),
    [
        (["--quantize", "int3", "-p", "x"], b"", "'int8', 'int4'"),
        (["--logit-bias", "{", "-p", "x"], b"", "takes JSON"),
        (["--top-p", "5", "--tokenizer", "/no/such/folder", "-p", "x"], b"", "top_p must be"),
        (["-p", "q z " * 300], b"", "no room in the context"),
        (["-m", "another", "-p", "x"], b"", "Name one model"),
        ([], "Hello".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_mistake_prints_one_message_and_no_traceback(folder, arguments, given, message):
    code, out, err = command("run", folder, *arguments, given=given)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_text_from_a_checkpoint_cannot_steer_the_terminal(capsys):
    tell(unstall.UnstallError("a\x1b[2Jb\x9bc"))
    assert capsys.readouterr().err == "a[2Jbc\n"


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_under_standard_output_is_one_message(folder):
    line = [sys.executable, "-m", "unstall", "run", str(folder), "-p", "Hello", "-n", "2", "--device", "cpu"]
    with open("/dev/full", "w") as full:
        done = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True, timeout=120)
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "error: [Errno 28] No space left on device")


def test_at_the_chat_prompt_ctrl_c_drops_only_the_line_and_undecodable_input_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "stdin", Mock(isatty=lambda: True))
    failures = [KeyboardInterrupt(), UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid start byte")]
    monkeypatch.setattr("builtins.input", Mock(side_effect=failures))
    assert _read_line() == ""
    with pytest.raises(unstall.UnstallError, match="not utf-8"):
        _read_line()


def test_version():
    shown = subprocess.check_output([sys.executable, "-m", "unstall", "--version"], text=True)
    assert shown == f"unstall {importlib.metadata.version('unstall')}\n"


def test_llama_cpps_count_of_layers_points_to_the_budget(folder):
    code, _, err = command("run", folder, "-ngl", 32, "-p", "Hello")
    assert code == 1 and "--vram-budget" in err


def test_a_warning_cannot_steer_the_terminal():
    with pytest.warns(unstall.UnstallWarning, match=r"^sets \[2Jx$"):
        warn("sets \x1b[2Jx")
