import json
import os
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import unstall
from unstall.cli import app

WITHOUT_TORCH = "import sys; sys.modules.update(torch=None, transformers=None, triton=None, pynvml=None)\n"


def doctor(*arguments):
    return CliRunner().invoke(app, ["doctor", *map(str, arguments)], catch_exceptions=False).stdout


def test_the_machine_and_a_model_are_measured_with_no_torch(folder, tmp_path):
    page, trace = tmp_path / "report.html", tmp_path / "trace.json"
    start = [sys.executable, "-c", WITHOUT_TORCH + "from unstall.cli import main; main()", "doctor", str(folder)]
    flags = ["--json", "--html", page, "--trace", trace, "--device", "cpu", "-q", "int8", "-p", "Hello", "-n", "8"]
    done = subprocess.run([*start, *flags], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["machine"]["bandwidth"] > 0 and result["machine"]["cores"] == result["model"]["threads"]
    assert len(result["model"]["step_seconds"]) == 7
    assert "unstall int8 on cpu" in page.read_text(encoding="utf-8")
    assert sum(event["name"] == "step" for event in json.loads(trace.read_text())["traceEvents"]) == 8


def test_transformers_is_diagnosed_with_unstall_beside_it(folder, machine):
    lines = doctor(folder, "--transformers", "--device", "cpu", "-t", 1, "-n", 6).splitlines()
    assert lines[0].startswith("Slow:") and lines[3].startswith("1. host-bound")
    speeds = lines[lines.index("Tokens a second") + 1 :]
    assert [line.replace(",", " ").split()[:2] for line in speeds[:2]] == [
        ["transformers", "float32"],
        ["unstall", "float32"],
    ]
    assert "estimated" not in speeds[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--transformers"], "need a model"),
        (["-q", "int4"], "need a model"),
        (["no/such-model", "--html", "/no/such/folder/a.html"], "Cannot write"),
        (["no/such-model", "--trace", "."], "Cannot write"),
        (["no/such-model", "-n", 0], "max_new_tokens must be"),
    ],
)
def test_mistakes_are_refused_before_any_download(arguments, message):
    with pytest.raises(unstall.UnstallError, match=message):
        doctor(*arguments)


def test_without_transformers_the_flag_says_what_to_install(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(unstall.UnstallError, match=r"needs transformers.*pip install"):
        doctor(folder, "--transformers")


@pytest.mark.skipif(sys.platform == "win32" or not shutil.which("bash"), reason="needs bash")
def test_bash_completes_commands_flags_values_and_downloaded_models(tmp_path):
    (tmp_path / "models--some-org--some-model").mkdir()
    (tmp_path / "unstall").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m unstall "$@"\n')
    (tmp_path / "unstall").chmod(0o755)
    script = """
    eval "$(unstall --show-completion; true)"
    function=$(complete -p unstall | sed 's/.*-F //; s/ .*//')
    press_tab() { COMP_WORDS=(unstall "$@"); COMP_CWORD=$#; $function unstall; echo "${COMPREPLY[*]}"; }
    press_tab do; press_tab doctor --tra; press_tab run --quantize ""; press_tab chat some; press_tab plan --gpu v1
    """
    variables = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}", "HF_HUB_CACHE": str(tmp_path)}
    shown = subprocess.check_output(["bash", "-c", script], env=os.environ | variables, text=True, timeout=120)
    assert shown.splitlines() == [
        "doctor",
        "--transformers --trace",
        "lossless int8 int4",
        "some-org/some-model",
        "v100-16g v100-32g",
    ]


def test_starting_the_command_imports_nothing_heavy():
    script = "import sys, unstall.cli; print(*{'huggingface_hub', 'unstall.doctor'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
