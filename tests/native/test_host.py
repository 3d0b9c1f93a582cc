"""Cores, memory, threads and processes."""

import mmap
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
import psutil
import pytest

from tests.native.probes import logits, open_model
from tests.native.runner.builds import BUILDS, ROOT, build
from tests.support.specs import RMS, SPECS, random_weights
from unstall import _native
from unstall.backends import native
from unstall.backends.native import host, packing
from unstall.core.errors import ArgumentError, UnstallError, UnstallWarning, UnsupportedError
from unstall.ir.spec import Attention, LayerSpec, PlainMlp, Wiring

SPEC = SPECS["grouped-rotary"]
WEIGHTS = random_weights(SPEC)
PROMPT = ([1, 2, 3], 0, [0])
linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def run_python(code):
    prelude = "from tests.native.test_host import *\n"
    done = subprocess.run([sys.executable, "-c", prelude + code], cwd=ROOT, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def version_1(quota):
    return {"sys/fs/cgroup/cpu/cpu.cfs_quota_us": quota, "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"sys/fs/cgroup/cpu.max": "200000 100000"}, 2),
        ({"sys/fs/cgroup/cpu.max": "50000 100000"}, 1),
        ({"sys/fs/cgroup/cpu.max": "max 100000"}, 64),
        (version_1("200000"), 2),
        (version_1("50000"), 1),
        (version_1("-1"), 64),
        ({"proc/self/cgroup": "4:cpu,cpuacct:/docker/1\n0::/", **version_1("350000")}, 3),
        ({"proc/self/cgroup": "0::/a/b", "sys/fs/cgroup/a/cpu.max": "4 1", "sys/fs/cgroup/a/b/cpu.max": "8 1"}, 4),
        (
            {
                f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings_list": f"{i % 32},{i % 32 + 32}"
                for i in range(64)
            },
            32,
        ),
    ],
)
def test_usable_cores(files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    assert native.usable_cores(write(tmp_path, files)) == cores


@linux
def test_a_pinned_process_takes_one_thread_unless_told():
    code = "os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
    code += "print([open_model(SPEC, WEIGHTS, threads=n).placement.threads for n in (None, 3)])"
    assert run_python(code) == "[1, 3]"


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1000", "memory.current": "700", "memory.stat": "anon 500\ninactive_file 200"},
        {"memory/memory.limit_in_bytes": "1000", "memory/memory.usage_in_bytes": "500"},
    ],
)
def test_memory_limit_of_a_container(files, tmp_path):
    write(tmp_path / "sys/fs/cgroup", files)
    assert host.available_memory(tmp_path) == 500


@linux
def test_the_cache_becomes_resident_as_it_is_used():
    layer = LayerSpec(Wiring.PRE_NORM, RMS, Attention(16, 16, 128, 0.1), PlainMlp(8, "relu"))
    spec, page = replace(SPEC, width=8, layers=(layer,) * 16), 4 * 2**20
    weights, before = random_weights(spec), psutil.Process().memory_info().rss
    backend = open_model(spec, weights, "bfloat16", cache_tokens=4096)
    assert backend.placement.cache_bytes == pytest.approx(128 * page, rel=0.01)

    def resident_pages(used):
        for index in range(used):
            logits(backend, ([1] * 32, 0, [index]), last_only=True)
        return (psutil.Process().memory_info().rss - before) / page

    one = resident_pages(1)
    assert one < 8
    assert resident_pages(9) - one == pytest.approx(8, abs=1.5)
    backend.close()
    assert resident_pages(0) < 3


def test_weights_are_read_in_blocks_and_released(monkeypatch):
    calls = []

    class Watched:
        shape = WEIGHTS["head"].shape

        def read(self, start, stop):
            calls.append(stop - start)
            return WEIGHTS["head"].read(start, stop)

        def release(self):
            calls.append("release")

    wanted = logits(open_model(SPEC, WEIGHTS, "int4"), PROMPT)
    monkeypatch.setattr(packing, "_CHUNK_VALUES", 100 * 64)
    np.testing.assert_array_equal(logits(open_model(SPEC, {**WEIGHTS, "head": Watched()}, "int4"), PROMPT), wanted)
    assert calls == [96, "release", 96, "release", 11, "release"]


def test_forcing_an_instruction_set(monkeypatch):
    monkeypatch.setenv("UNSTALL_ISA", " Portable ")
    with pytest.warns(UnstallWarning, match="portable kernels"):
        assert {part.kernels for part in open_model(SPEC, WEIGHTS).placement.parts} == {"portable"}
    monkeypatch.setenv("UNSTALL_ISA", "sse9")
    with pytest.raises(ArgumentError, match=r"'sse9'.*portable"):
        native.instruction_set()
    monkeypatch.setenv("UNSTALL_ISA", "AVX-512" if "neon" in _native.instruction_sets() else "NEON")
    with pytest.raises(UnsupportedError, match="lacks"):
        native.instruction_set()


@linux
def test_two_back_ends_share_threads_which_sleep_when_idle_and_end_on_close():
    def threads():
        return {thread.id: thread.user_time + thread.system_time for thread in psutil.Process().threads()}

    before = threads()
    first = open_model(SPEC, WEIGHTS, threads=4)
    second = open_model(SPEC, WEIGHTS, beside=first)
    ours = threads().keys() - before.keys()
    assert len(ours) == 3
    wanted = logits(first, PROMPT)
    with ThreadPoolExecutor(2) as callers:
        assert all(callers.map(lambda b: all((logits(b, PROMPT) == wanted).all() for _ in range(200)), (first, second)))
    first.close()
    np.testing.assert_array_equal(logits(second, PROMPT), wanted)
    with pytest.raises(UnstallError, match="closed"):
        logits(first, PROMPT)
    busy = threads()
    time.sleep(0.3)
    assert sum(threads()[thread] - busy[thread] for thread in ours) < 0.05
    second.close()
    time.sleep(0.1)  # a thread stays listed for a moment after it is joined
    assert not ours & threads().keys()


@linux
def test_a_child_forked_in_mid_step_can_use_or_drop_the_threads():
    code = """
import signal, threading
backend = open_model(SPEC, WEIGHTS, threads=3)
wanted = logits(backend, PROMPT)
def keep_busy():
    while True:
        logits(backend, ([5] * 250, 0, range(1, 9)), last_only=True)
threading.Thread(target=keep_busy, daemon=True).start()
idle = open_model(SPEC, WEIGHTS, threads=2)
for _ in range(10):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        idle.close()
        same = (logits(backend, PROMPT) == wanted).all() and psutil.Process().num_threads() == 3
        backend.close()
        os._exit(int(not same))
    assert os.waitpid(child, 0)[1] == 0
"""
    run_python(code)


def test_op_timer():
    backend = open_model(SPEC, WEIGHTS)
    with backend.tracing() as steps:
        logits(backend, PROMPT)
    assert {"embed", "qkv", "attend", "out", "up", "down", "head", "sample"} <= {op.name for op, _ in steps[0].ops}
    assert all(spent > 0 for _, spent in steps[0].ops)


@pytest.mark.parametrize("undisturbed", [False, True])
def test_bandwidth_is_that_of_the_best_way_to_read(undisturbed, monkeypatch):
    class Clocked:
        def time_reading(self, memory, streams, prefetch_distance):
            return memory.size / (20e9 if streams == 4 else 8e9)

    monkeypatch.setattr(native.machine, "available_memory", lambda: 0)  # a small buffer
    monkeypatch.setattr(native.machine, "start_machine", lambda kernels, threads, nodes: Clocked())
    assert native.measure_bandwidth(2, undisturbed) == pytest.approx(20e9)


@pytest.mark.skipif(sys.platform != "linux", reason="counts page faults")
@pytest.mark.parametrize(("threads", "streams"), [(1, 1), (1, 8), (2, 4)])
def test_timing_a_read_covers_every_page_and_counts_in_seconds(threads, streams):
    """Each bound holds however busy the machine is."""
    import resource

    pages, machine = 8192, native.machine.start_machine(native.instruction_set(), threads)
    mapping = mmap.mmap(-1, pages * mmap.PAGESIZE, mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    started, worked = time.perf_counter(), time.thread_time()
    seconds = machine.time_reading(np.frombuffer(mapping, np.uint8), streams, 0)
    worked, waited = time.thread_time() - worked, time.perf_counter() - started
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults >= pages
    assert 0.5 * worked < seconds <= waited


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_each_instruction_set_exports_only_its_table():
    """Or the linker could choose its copy of an inline function for a processor that cannot run it."""
    build("clang")
    for name in set(BUILDS["clang"].sets) - {"amx"}:  # which is a second table of avx512vnni's
        (path,) = (ROOT / "build/runner-clang").glob(f"**/kernels_{name}.dir/**/table.cpp.o")
        symbols = subprocess.run(
            ["nm", "-gC", "--defined-only", path], capture_output=True, text=True, check=True
        ).stdout
        assert {line.split()[2].partition("_")[0] for line in symbols.splitlines()} == {"unstall::kernels"}
