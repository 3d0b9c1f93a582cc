"""Runs the kernels' tests in Triton's interpreter, which has to be chosen before Triton is imported."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.matrix import cases

pytest.importorskip("triton")

MODULES = cases(
    ["kernels", "gguf_kernels", "sparse_kernels", "recurrent_kernels", "expert_kernels", "fused_kernels", "replay"],
    ["family_kernels"],
)


@pytest.mark.timeout(900)
def test_in_the_interpreter():
    here = Path(__file__).parent
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--confcutdir={here}"]
    command = [sys.executable, "-m", "pytest", *options, *(here / f"test_{name}.py" for name in MODULES)]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert "skipped" not in done.stdout and "deselected" not in done.stdout
