"""More devices for launch-day Falcon-40B, with no launcher and no `__main__` guard, or under torchrun."""

import json
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest

import unstall
from tests.support.old_checkpoints import write_launch_falcon

pytestmark = pytest.mark.filterwarnings("ignore:.*were repaired")
PROMPTS = ["Once upon a time there was", "Falcon", "The end"]
SCRIPT = f"""
import json, os, pathlib, sys
import psutil, unstall

model = unstall.load(sys.argv[1], tensor_parallel=2, dtype="float32", device="cpu", cache_tokens=512)
result = {{
    "greedy": [one.token_ids for one in model.generate_batch({PROMPTS}, max_new_tokens=20, ignore_eos=True)],
    "unseeded": model.generate("Once", max_new_tokens=20, temperature=1.0, ignore_eos=True).token_ids,
    "logits": model.logits(list(range(20))).tolist(),
    "placement": str(model.placement),
    "workers": [child.pid for child in psutil.Process().children()],
}}
pathlib.Path(sys.argv[2], f"result{{os.environ.get('RANK', '')}}.json").write_text(json.dumps(result))
if sys.argv[3:] == ["crash"]:
    os._exit(0)
"""


@pytest.fixture(scope="module")
def falcon(tmp_path_factory):
    folder = tmp_path_factory.mktemp("falcon-40b")
    write_launch_falcon(folder)
    (folder / "script.py").write_text(SCRIPT)
    return folder


def run(falcon, results, launcher=(), *more):
    line = [sys.executable, *launcher, falcon / "script.py", falcon, results, *more]
    done = subprocess.run(line, capture_output=True, text=True, timeout=200, cwd=None if launcher else results)
    assert done.returncode == 0, done.stderr
    return [json.loads(path.read_text()) for path in sorted(results.glob("result*.json"))]


def assert_matches_one_process(falcon, result):
    with unstall.load(falcon, dtype="float32", device="cpu") as model:
        alone = model.generate_batch(PROMPTS, max_new_tokens=20, ignore_eos=True)
        np.testing.assert_allclose(result["logits"], model.logits(list(range(20))), atol=1e-4)
    assert result["greedy"] == [completion.token_ids for completion in alone]
    assert "layers.0-1 (rank 0)" in result["placement"] and "layers.0-1 (rank 1)" in result["placement"]


@pytest.mark.parametrize("ending", ["exit", "crash"])
def test_two_ranks_give_the_same_result_and_end_with_the_script(falcon, tmp_path, ending):
    (tmp_path / "queue.py").write_text("raise SystemExit('code in the working directory was run')")
    (result,) = run(falcon, tmp_path, (), ending)
    assert_matches_one_process(falcon, result)
    assert len(result["workers"]) == 2
    deadline = time.monotonic() + 30
    while alive := [
        one
        for one in psutil.process_iter(["status"])
        if one.pid in result["workers"] and one.info["status"] != "zombie"
    ]:
        assert time.monotonic() < deadline, alive
        time.sleep(0.05)


def test_under_torchrun_every_process_gets_the_same_result(falcon, tmp_path):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
    ]
    first, second = run(falcon, tmp_path, [*launcher, "--local-addr=127.0.0.1"])
    assert first == second and first["workers"] == []
    assert_matches_one_process(falcon, first)
