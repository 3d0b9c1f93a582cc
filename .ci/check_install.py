"""Checks an installed wheel as a new user meets it. Run it with that environment's Python, outside the checkout."""

import json
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

import unstall
from unstall import _native

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = str(Path(sysconfig.get_path("scripts"), "unstall"))


def run(*command: str, fails: bool = False) -> subprocess.CompletedProcess[str]:
    print("$", *command, flush=True)
    done = subprocess.run(command, capture_output=True, encoding="utf-8", errors="replace")
    print(done.stderr + done.stdout[:2000], flush=True)
    assert bool(done.returncode) == fails, f"its status was {done.returncode}"
    return done


def output(*command: str, fails: bool = False) -> str:
    done = run(*command, fails=fails)
    return done.stderr if fails else done.stdout


sys.stdout.reconfigure(errors="replace")  # a log on Windows may lack the characters of a table
package = Path(unstall.__file__).parent
assert package.is_relative_to(sys.prefix), f"unstall comes from {package}, and not from this environment"
assert (package / "py.typed").exists()
assert not any(map(find_spec, ("torch", "transformers", "fastapi"))), "the core must not bring in an extra"

tuned = _native.instruction_sets()[0]
assert tuned != "portable", "the wheel has no tuned kernels for this processor"
answer = run(COMMAND, "run", MODEL, "--chat", "-p", "Why is the sky blue?", "--quantize", "int4")
assert tuned in answer.stderr.split() and "scatter" in answer.stdout.lower()

assert "Paris" in output(COMMAND, "run", MODEL, "--quantize", "int8", "-n", "16", "-p", "The capital of France is")
assert "not installed" in output(COMMAND, "doctor")
with tempfile.TemporaryDirectory() as folder:
    page = Path(folder, "report.html")
    report = json.loads(output(COMMAND, "doctor", MODEL, "--quantize", "int8", "--json", "--html", str(page)))
    assert report["model"]["ms_per_token"] > 0 and MODEL in page.read_text(encoding="utf-8")

for package, arguments in [
    ("torch", ("doctor", MODEL, "--transformers")),
    ("torch", ("run", MODEL, "--backend", "torch", "-p", "Hello")),
    ("fastapi", ("serve", MODEL, "--port", "0")),
]:
    message = output(COMMAND, *arguments, fails=True)
    assert f'pip install "{package}>=' in message and "Traceback" not in message
assert '"transformers>=' in output(sys.executable, "-c", "import unstall.hf", fails=True)
