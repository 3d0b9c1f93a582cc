"""Kinds of core and NUMA nodes, from simulated copies of Linux's files."""

import errno
import mmap
import os
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

import unstall
from tests.native.probes import logits, open_model
from tests.native.test_host import write
from tests.support.specs import HYBRID_SPECS, MIXTURE_SPECS, PREDICTED_SPECS, SPECS, random_weights
from unstall.backends.native import host, numa, preparing, topology
from unstall.core.errors import ArgumentError, UnstallWarning
from unstall.doctor import machine, summary

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

CPU = "sys/devices/system/cpu/cpu{}/"
MIB = 2**20


def siblings(*cores):
    return {CPU.format(cpu) + "topology/thread_siblings_list": f"{min(c)},{max(c)}" for c in cores for cpu in c}


def intel(big, atoms, uncached=0, own_unit=False):
    """Each performance core has two threads. The last `uncached` atoms are outside the L3."""
    cpus = 2 * big + atoms
    files = siblings(*((2 * core, 2 * core + 1) for core in range(big)))
    files |= {CPU.format(cpu) + "cache/index3/level": "3" for cpu in range(cpus - uncached)}
    files["sys/devices/cpu_atom/cpus"] = f"{2 * big}-{cpus - 1 - uncached * own_unit}"
    return files | ({"sys/devices/cpu_lowpower/cpus": f"{cpus - uncached}-{cpus - 1}"} if own_unit else {})


def arm(*capacities):
    return {CPU.format(cpu) + "cpu_capacity": str(capacity) for cpu, capacity in enumerate(capacities)}


def server(*cpu_lists, policy="default", memory=None, allowed=None):
    everything = f"0-{len(cpu_lists) - 1}"
    return {
        "sys/devices/system/node/has_cpu": everything,
        "sys/devices/system/node/has_memory": memory or everything,
        **{f"sys/devices/system/node/node{number}/cpulist": cpus for number, cpus in enumerate(cpu_lists)},
        "proc/thread-self/status": f"Mems_allowed:\t3\nMems_allowed_list:\t{allowed or everything}\nother:\t7",
        "proc/thread-self/numa_maps": f"00400000 {policy} file=/opt/a:1/python mapped=2 N0=2 kernelpagesize_kB=4",
    }


TWO_SOCKETS = server("0-7,16-23", "8-15,24-31") | siblings(*((cpu, cpu + 16) for cpu in range(16)))


@pytest.fixture
def simulate(tmp_path, monkeypatch):
    """Lays out a machine. Binding a thread then only notes its CPUs, in `bound`."""

    def simulate(files, cpus):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(cpus))
        monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: setattr(simulate.bound, "cpus", cpus))
        monkeypatch.setattr(topology, "ROOT", write(tmp_path, files))
        return tmp_path

    simulate.bound = threading.local()
    monkeypatch.delenv("UNSTALL_NUMA", raising=False)
    return simulate


@pytest.mark.parametrize(
    ("files", "cpus", "kinds", "threads"),
    [
        pytest.param(intel(8, 16), range(32), (8, 16, 0), 24, id="Raptor Lake"),
        pytest.param(intel(8, 16), range(16), (8, 0, 0), 8, id="its performance cores"),
        pytest.param(intel(6, 10, 2), range(22), (6, 8, 2), 14, id="Meteor Lake"),
        pytest.param(intel(6, 10, 2), [20, 21], (0, 2, 0), 2, id="its low-power cores"),
        pytest.param(intel(6, 10, 2, own_unit=True), range(22), (6, 8, 2), 14, id="a unit for them"),
        pytest.param(intel(4, 4, 4), range(12), (4, 0, 4), 8, id="too many to spare"),
        pytest.param(arm(414, 414, 414, 414, 1024, 1024, 1002, 1002), range(8), (4, 4, 0), 8, id="big.LITTLE"),
        pytest.param(arm(325, 325, 828, 1024), range(4), (2, 2, 0), 4, id="three sizes"),
        pytest.param(arm(1024, 1024), range(2), (2, 0, 0), 2, id="alike"),
        pytest.param({"sys/devices/cpu_atom/cpus": "", **arm("", "?")}, range(2), (2, 0, 0), 2, id="unreadable"),
    ],
)
def test_kinds_of_core(simulate, files, cpus, kinds, threads):
    root = simulate(files, cpus)
    assert (topology.core_kinds(root), host.usable_cores(root)) == (kinds, threads)


@pytest.mark.parametrize(("fastest", "kinds"), [(6, (6, 4, 0)), (10, (10, 0, 0)), (0, (10, 0, 0))])
def test_kinds_of_core_on_a_mac(fastest, kinds, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(os, "sched_getaffinity")
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(psutil, "cpu_count", lambda logical: 10)
        patch.setattr(topology, "_sysctl", {"hw.perflevel0.physicalcpu": fastest}.get)
        assert topology.core_kinds() == kinds


@pytest.mark.parametrize(
    ("cpus", "threads", "placed"),
    [
        (range(32), 16, (8, 8)),
        (range(32), 5, (3, 2)),
        (range(32), 3, ()),
        (range(10), 10, (8, 2)),  # taskset
        ([*range(8), 8, 24], 4, (3, 1)),
        (range(8, 16), 8, ()),  # numactl --cpunodebind=1
    ],
)
def test_threads_go_to_nodes_by_the_cores_that_are_allowed(simulate, cpus, threads, placed):
    simulate(TWO_SOCKETS, cpus)
    plan = numa.plan_nodes(threads)
    assert (plan.threads, plan.notes) == (placed, ())
    assert all(set(kept_on) <= set(cpus) for _, kept_on in plan.seats)
    assert not hasattr(simulate.bound, "cpus")


@pytest.mark.parametrize("policy", ["interleave:0-1", "bind=static:0,1", "prefer (many):1", "weighted interleave:0-1"])
def test_the_users_memory_policy_stands(simulate, policy):
    simulate(server("0-3", "4-7", policy=policy), range(8))
    plan = numa.plan_nodes(8)
    assert (plan.threads, plan.policy, plan.notes) == ((), policy, ())


def test_local_is_what_would_happen_anyway(simulate):
    simulate(server("0-3", "4-7", policy="local"), range(8))
    assert numa.plan_nodes(8).threads == (4, 4)


@pytest.mark.parametrize("lack", [{"memory": "0"}, {"allowed": "0"}])
def test_a_node_without_memory_is_named(simulate, lack):
    simulate(server("0-3", "4-7", **lack), range(8))
    plan = numa.plan_nodes(8)
    assert not plan.threads and "no memory on node 1" in plan.notes[0]


def test_the_switch(simulate, monkeypatch):
    simulate(TWO_SOCKETS, range(32))
    monkeypatch.setenv("UNSTALL_NUMA", " Off ")
    assert numa.plan_nodes(16) == numa.NodePlan()
    monkeypatch.setenv("UNSTALL_NUMA", "distribute")
    with pytest.raises(ArgumentError, match=r"'distribute'.*off"):
        numa.plan_nodes(16)


def test_a_refusal_is_said_once_and_the_model_runs(simulate, monkeypatch):
    def refuse(pid, cpus):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    spec = SPECS["grouped-rotary"]
    weights, prompt = random_weights(spec), ([1, 2, 3], 0, [0])
    wanted = logits(open_model(spec, weights), prompt)
    simulate(TWO_SOCKETS, range(32))
    monkeypatch.setattr(os, "sched_setaffinity", refuse)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        backend = open_model(spec, weights, threads=4)
        open_model(spec, weights, beside=backend)
        np.testing.assert_array_equal(logits(backend, prompt), wanted)
    assert [str(one.message) for one in said] == list(backend.placement.notes)
    assert len(said) == 1 and "refused sched_setaffinity" in str(said[0].message)


class Watched(np.ndarray):
    """Notes the CPUs of the thread that writes each page."""

    def __setitem__(self, run, values):
        self.writers[run.start // mmap.PAGESIZE : -(-run.stop // mmap.PAGESIZE)] = self.bound.cpus[0]
        super().__setitem__(run, values)


def test_each_page_is_written_from_the_node_that_reads_it(simulate, monkeypatch):
    def watched(size):
        memory = host.reserve(size).view(Watched)
        memory.writers, memory.bound = np.full(-(-size // mmap.PAGESIZE), -1), simulate.bound
        return memory

    simulate(server("0-5", "6-7"), range(8))
    monkeypatch.setattr(numa, "reserve", watched)
    monkeypatch.setattr(numa, "allow_huge_pages", lambda memory, allowed: None)
    monkeypatch.setattr(numa, "_check", lambda placed, plan: ())
    monkeypatch.setattr(numa, "_PIECE_BYTES", 4 * MIB)
    source = host.reserve(14 * MIB + 100)
    source[:] = wanted = np.random.default_rng(0).integers(1, 256, source.size, np.uint8)
    experts = [(start * MIB, (start + 1) * MIB) for start in (12, 13)]
    placed, _ = numa.place(source, [(0, 12 * MIB), *experts], numa.plan_nodes(8))
    quarters = [0] * 36 + [6] * 12 + [0, 0, 0, 6] * 2
    assert placed.writers.tolist() == [*np.repeat(quarters, MIB // 4 // mmap.PAGESIZE), 6]
    assert (np.asarray(placed) == wanted).all()
    assert not source.any()  # it was given back


def test_a_page_is_huge_only_if_one_node_reads_it_all(simulate):
    def huge_bytes():
        with open("/proc/self/smaps_rollup") as file:
            return next(1024 * int(line.split()[1]) for line in file if line.startswith("AnonHugePages"))

    simulate(server("0-3", "4-7"), range(8))
    source, trial, before = host.reserve(12 * MIB), host.reserve(12 * MIB), huge_bytes()
    trial[:] = 1
    if huge_bytes() - before != 12 * MIB:
        pytest.skip("this machine has no huge pages to spare")
    del trial
    placed, _ = numa.place(source, [(0, 10 * MIB), (10 * MIB, 12 * MIB)], numa.plan_nodes(8))
    assert huge_bytes() - before == placed.size - 4 * MIB  # the middle of each matrix


def test_pages_are_counted_in_the_kernels_own_list():
    if not os.path.exists("/proc/thread-self/numa_maps"):
        pytest.skip("this kernel knows no nodes")
    with open(sys.executable, "rb") as file:
        memory = np.frombuffer(mmap.mmap(file.fileno(), 2 * mmap.PAGESIZE, access=mmap.ACCESS_READ), np.uint8)
    assert numa._pages_by_node(memory).total() == 0
    assert memory.any() and memory.sum() and numa._pages_by_node(memory).total() == 2


def lying(monkeypatch, **pages):
    """The kernel's list has these pages for any mapping."""
    counts = {int(node[1:]): count for node, count in pages.items()}
    monkeypatch.setattr(topology, "pages_by_node", lambda start, stop, root: topology.Counter(counts))


def test_a_full_node_is_named(simulate, monkeypatch):
    simulate(TWO_SOCKETS, range(32))
    spec = SPECS["grouped-rotary"]
    lying(monkeypatch, N0=52, N1=48)
    assert open_model(spec, random_weights(spec), threads=4).placement.notes == ()
    lying(monkeypatch, N0=80, N1=20)
    with pytest.warns(UnstallWarning, match="node 1 had too little free memory, so 30%"):
        assert len(open_model(spec, random_weights(spec), threads=4).placement.notes) == 1


@pytest.mark.parametrize(
    ("cpus", "policy", "node", "copied"),
    [
        (range(4, 8), "default", "N1", False),
        (range(4, 8), "default", "N0", True),
        (range(8), "interleave:0-1", "N0", True),
    ],
)
def test_a_cached_file_is_copied_unless_it_lies_where_the_process_is_bound(
    simulate, monkeypatch, tmp_path, cpus, policy, node, copied
):
    simulate(server("0-3", "4-7", policy=policy), cpus)
    lying(monkeypatch, **{node: 3})
    (tmp_path / "packed").write_bytes(content := os.urandom(10_000))
    with open(tmp_path / "packed", "rb") as file:
        mapped = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    placed, notes = numa.place(mapped, [], numa.plan_nodes(4))
    assert (placed is not mapped, placed.tobytes(), notes) == (copied, content, ())


@pytest.mark.parametrize(
    "name", ["gated-scaled", "latent", "predicted-gated", "mamba", "gated-shared-expert", "clamped-biased-experts"]
)
def test_nodes_change_no_bit(name, simulate):
    spec = (SPECS | PREDICTED_SPECS | HYBRID_SPECS | MIXTURE_SPECS)[name]
    weights = random_weights(spec)

    def results(backend):
        return [logits(backend, (range(1, 1 + rows), 0, [0, 1])) for rows in (1, 2, 7, 40)]

    wanted = results(open_model(spec, weights, "int4"))
    simulate(server("0-2", "3-4", "5-6"), range(7))
    backend = open_model(spec, weights, "int4", threads=7)
    assert "7 threads on 3 NUMA nodes" in str(backend.placement)
    for got, same in zip(results(backend), wanted, strict=True):
        np.testing.assert_array_equal(got, same)


def test_every_expert_is_divided_among_the_nodes(monkeypatch):
    def watch(memory, matrices, plan):
        spans.extend(matrices)
        return memory, ()

    spans, spec = [], MIXTURE_SPECS["softmax-experts"]
    monkeypatch.setattr(preparing, "place", watch)
    program = open_model(spec, random_weights(spec), "int4")._program
    assert len(spans) == sum(matrix.count for matrix in program.matrices) > len(program.matrices)
    assert spans == sorted(spans)


def test_weights_from_the_cache_are_placed_too(folder, simulate, monkeypatch):
    def text(threads):
        with unstall.load(folder, device="cpu", quantize="int8", threads=threads) as model:
            return model.generate([1, 5, 9], max_new_tokens=8, temperature=0).token_ids

    copy, writable = numa._copy, []
    monkeypatch.setattr(
        numa, "_copy", lambda source, *rest: writable.append(source.flags.writeable) or copy(source, *rest)
    )
    wanted = text(1)
    simulate(TWO_SOCKETS, range(32))
    assert (text(4), writable) == (wanted, [False])


def test_our_threads_are_bound_and_the_callers_are_not(tmp_path, monkeypatch):
    """Two real CPUs stand for two nodes. The caller takes a place on whichever it is on."""
    allowed = os.sched_getaffinity(0)
    if len(allowed) < 2:
        pytest.skip("needs two CPUs")
    cpus, spec, prompt = sorted(allowed)[:2], MIXTURE_SPECS["softmax-experts"], ([1, 2, 3], 0, [0])
    weights = random_weights(spec)
    wanted = logits(open_model(spec, weights), prompt)
    monkeypatch.setattr(topology, "ROOT", write(tmp_path, server(*map(str, cpus))))
    before = {thread.id for thread in psutil.Process().threads()}
    backend = open_model(spec, weights, threads=4)

    def call_from(cpu):
        os.sched_setaffinity(0, [cpu])
        with backend.tracing() as steps:
            same = (logits(backend, prompt) == wanted).all()
        return same and all(spent > 0 for _, spent in steps[0].ops) and os.sched_getaffinity(0) == {cpu}

    def masks():
        ours = {thread.id for thread in psutil.Process().threads()} - before - {caller}
        return sorted(sorted(os.sched_getaffinity(thread)) for thread in ours)

    with ThreadPoolExecutor(1) as callers:
        caller = callers.submit(threading.get_native_id).result()
        assert all(callers.map(call_from, cpus * 50))
        assert masks() == [cpus[:1]] * 2 + [cpus[1:]] * 2
    assert os.sched_getaffinity(0) == allowed
    backend.close()


@pytest.mark.parametrize(
    ("files", "cpus", "said"),
    [
        (arm(1024, 1024), range(2), []),
        (intel(6, 10, 2), range(22), ["6 performance, 8 efficiency, 2 low-power; each", "threads=16"]),
        (TWO_SOCKETS, range(32), ["2 of 2 nodes; each holds"]),
        (TWO_SOCKETS | {"proc/sys/kernel/numa_balancing": "1"}, range(32), ["each holds", "numa_balancing=0"]),
        (TWO_SOCKETS, range(8), ["1 of 2 nodes", "Allow more"]),
        (server("0-3", "4-7", policy="interleave:0-1"), range(8), ["interleave:0-1", "set no memory policy"]),
        (server("0-3", "4-7", allowed="0"), range(8), ["not placed", "no memory on node 1", "Allow it only"]),
    ],
)
def test_the_doctor_says_what_it_found_and_what_to_do(simulate, monkeypatch, files, cpus, said):
    monkeypatch.setattr(machine.native, "measure_bandwidth", lambda threads, undisturbed: 7e9)
    monkeypatch.setattr(machine, "with_gpus", lambda examined: examined)
    facts = summary.machine_facts(machine.examine_machine(simulate(files, cpus)))
    lines = [fact for name, fact in facts if name in ("core kinds", "NUMA", "")]
    assert all(words in line and len(line) < 70 for words, line in zip(said, lines, strict=True))
