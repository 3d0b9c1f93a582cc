"""Limits that count memory when it is reserved, as the KV cache is."""

import subprocess
import sys

import pytest

from tests.support.checkpoints import copy_of
from unstall.backends.native import host

SCRIPT = """
import resource, sys, psutil, unstall.api.loading
kind, counted = getattr(resource, sys.argv[2]), getattr(psutil.Process().memory_info(), sys.argv[3])
resource.setrlimit(kind, (counted + 2**29,) * 2)
with unstall.load(sys.argv[1], device="cpu", threads=2) as model:
    print(len(model.generate([5, 9], max_new_tokens=4).token_ids), model.placement.cache_bytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these")
@pytest.mark.parametrize("limit", [("RLIMIT_AS", "vms"), ("RLIMIT_DATA", "data")])
def test_a_model_runs_under_ulimit_with_a_smaller_cache(limit, tmp_path):
    folder = copy_of("llama", tmp_path, max_position_embeddings=2**18)  # 64 contexts of it would take gigabytes
    done = subprocess.run([sys.executable, "-c", SCRIPT, folder, *limit], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    tokens, cache_bytes = map(int, done.stdout.split())
    assert tokens == 4 and 0 < cache_bytes < 2**29


def test_a_system_that_does_not_overcommit(tmp_path):
    (tmp_path / "proc/sys/vm").mkdir(parents=True)
    (tmp_path / "proc/sys/vm/overcommit_memory").write_text("2\n")
    (tmp_path / "proc/meminfo").write_text("MemTotal:  9000 kB\nCommitLimit:  5000 kB\nCommitted_AS:  4000 kB\n")
    assert host.available_memory(tmp_path) == 1024000
