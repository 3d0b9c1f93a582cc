"""Judging, on replayed measurements. Whatever needs no GPU is also planted in a real model, in the other files."""

import ast
from dataclasses import replace

import pytest

from tests.doctor.cases import A100, ONE_CORE, WITH_GPU, faults, finding, ids, layers, measured
from unstall.doctor import profiles
from unstall.doctor.findings import judge
from unstall.doctor.records import ATTENTION, ELSEWHERE, HOST, MATRICES, OTHER, Race, Trouble, WeightGroup

BROKEN = Trouble("undefined symbol: cuLaunchKernel", "Set TRITON_LIBCUDA_PATH.")
ON_CPU = {"weights": layers("cpu", "cpu"), "threads": 8, "floor_seconds": 0.1}
# id: the machine, its measurements, and figures that the evidence must give
PLANTED = {
    "host-bound": (WITH_GPU, measured({MATRICES: 9, HOST: 21}, card_utilization=0.3), ["70%", "1,200", "30% used"]),
    "cache-unused": (WITH_GPU, measured(step_tokens=(17, 18), short_step_seconds=0.004), ["17, 18", "4.0 ms"]),
    "layers-on-cpu": (
        WITH_GPU,
        measured({MATRICES: 5, ELSEWHERE: 395}, weights=layers("cuda:0", "cpu", "cpu", "disk")),
        ["3.00 GiB of the 4.00 GiB", "on the CPU and on disk"],
    ),
    "gpu-unused": (WITH_GPU, measured({MATRICES: 120}, **ON_CPU), ["2.00 GiB", "A100", "11.0 ms"]),
    "slow-quantization": (WITH_GPU, measured(quantization=Race(0.002, 0.0005, share=0.25)), ["8.0 ms", "4.0 times"]),
    "wide-weights": (WITH_GPU, measured(weights=layers("cuda:0", encoding="float32")), ["1.00 GiB"]),
    "toolchain-broken": (replace(WITH_GPU, triton_trouble=BROKEN), measured(), ["cuLaunchKernel"]),
    "thread-mismatch": (
        replace(ONE_CORE, cores=2, cpus=2, cpu_quota=2.5),
        measured({MATRICES: 120}, **ON_CPU),
        ["8 threads for 2", "2.5 CPUs"],
    ),
    "at-memory-limit": (WITH_GPU, measured(), ["14.00 GiB", "8.0 ms"]),
}


@pytest.mark.parametrize("slowdown", [1, 30])
@pytest.mark.parametrize("name", PLANTED)
def test_each_fault_is_found_alone_however_busy_the_machine(name, slowdown):
    machine, m, figures = PLANTED[name]
    found = judge(machine, replace(m, step_seconds=tuple(slowdown * seconds for seconds in m.step_seconds)))
    assert ids(found) == [name]
    assert [figure for figure in figures if figure not in found[0].evidence] == []


@pytest.mark.parametrize(
    ("machine", "m"),
    [
        pytest.param(WITH_GPU, measured({MATRICES: 9, HOST: 4}), id="the host takes under a third"),
        pytest.param(WITH_GPU, measured({MATRICES: 0.01, HOST: 0.1}, interface="library"), id="a toy"),
        pytest.param(WITH_GPU, measured(sequences=32, step_tokens=(32, 32)), id="a batch wider than its prompts"),
        pytest.param(WITH_GPU, measured(step_tokens=()), id="a compiled model that shows no lookups"),
        pytest.param(
            WITH_GPU,
            measured(weights=(WeightGroup("embedding", "cpu", "float32", 2**32, 0), *layers("cuda:0", "cuda:1"))),
            id="only a table on the CPU",
        ),
        pytest.param(WITH_GPU, measured(quantization=Race(0.0011, 0.001, 1)), id="quantised and about as fast"),
        pytest.param(replace(WITH_GPU, cards=()), measured(**{**ON_CPU, "threads": 16}), id="hardware threads"),
        pytest.param(replace(WITH_GPU, cards=()), measured(**{**ON_CPU, "threads": 6}), id="two cores left free"),
    ],
)
def test_near_misses_stay_silent(machine, m):
    assert faults(judge(machine, m)) == set()


def test_weights_that_are_all_fetched_to_the_gpu_do_not_leave_it_unused():
    m = measured({MATRICES: 5, ELSEWHERE: 395}, weights=layers("cpu", "cpu"), fetched_to="cuda:0")
    assert ids(judge(WITH_GPU, m)) == ["layers-on-cpu"]


def test_a_model_that_cannot_be_copied_is_loaded_again_with_its_bits_and_its_adapter():
    weights = (WeightGroup("head", "cuda:0", "float16", 2**33, 2**33), *layers("cuda:0", encoding="8-bit"))
    m = replace(PLANTED["host-bound"][1], weights=weights, copyable=False, has_adapter=True)
    fix = judge(WITH_GPU, m)[0].fix
    assert "from_pretrained" in fix and 'quantize="int8"' in fix and "adapter=" in fix


def test_a_model_far_from_the_limit_is_not_said_to_be_at_it():
    assert judge(WITH_GPU, measured({MATRICES: 9, ATTENTION: 30})) == []


def test_findings_come_in_the_order_of_their_costs():
    wide = layers("cuda:0", encoding="float32")
    assert ids(judge(WITH_GPU, measured({MATRICES: 10, HOST: 40}, weights=wide))) == ["host-bound", "wide-weights"]
    slow = measured({MATRICES: 60, HOST: 40}, quantization=Race(0.06, 0.006, 1))
    found = judge(replace(WITH_GPU, triton_trouble=BROKEN), slow)
    assert ids(found) == ["slow-quantization", "host-bound", "toolchain-broken"]
    assert [one.seconds for one in found] == pytest.approx([0.054, 0.041, 0], abs=0.001)


def test_our_own_fallback_costs_what_it_adds_to_the_floor():
    m = measured({MATRICES: 28}, interface="library", kernel_trouble=BROKEN)
    assert finding(judge(WITH_GPU, m), "toolchain-broken").seconds == pytest.approx(0.02, abs=0.001)


def test_a_gpu_that_cannot_be_used_gets_the_cure_for_that():
    machine = replace(WITH_GPU, card_trouble=Trouble("PyTorch is built without CUDA", "pip install torch"))
    for m in (None, PLANTED["gpu-unused"][1]):
        (found,) = judge(machine, m)
        assert (found.id, found.fix) == ("gpu-unused", "pip install torch")
    assert judge(WITH_GPU, None) == []


def test_an_old_gpu_is_not_told_to_use_bfloat16():
    v100 = replace(WITH_GPU, cards=(replace(A100, capability="7.0"),))
    assert judge(v100, PLANTED["wide-weights"][1])[0].fix == "import torch; model = model.to(torch.float16)"


@pytest.mark.parametrize("interface", ["library", "drop-in", "accelerated", "transformers"])
@pytest.mark.parametrize("supported", [True, False])
def test_every_fix_is_python_in_which_a_name_stays_text(interface, supported):
    name = 'a"); import os; ("\x1b[2J\n'
    for planted in PLANTED.keys() - {"toolchain-broken"}:
        machine, m, _ = PLANTED[planted]
        m = replace(m, name=name, interface=interface, outlook=m.outlook if supported else None, copyable=supported)
        tree = ast.parse(judge(machine, m)[0].fix)
        assert tree.body and "os" not in [node.name for node in ast.walk(tree) if isinstance(node, ast.alias)]


def test_a_fix_keeps_the_precision_and_the_command_gets_flags():
    machine, m, _ = PLANTED["thread-mismatch"]
    m = replace(m, weights=layers("cpu", encoding="int8"))
    fix = judge(machine, replace(m, interface="library"))[0].fix
    assert fix == 'model = unstall.load("org/model", quantize="int8", threads=2)'
    assert judge(machine, replace(m, interface="command"))[0].fix == "--threads 2"


def event(category, name, start, length):
    return {"ph": "X", "cat": category, "name": name, "tid": 1, "ts": start, "dur": length}


def test_a_gpus_idle_time_is_the_hosts_or_the_offloaded_layers():
    events = [event("kernel", "the prompt's gemm", 0, 9000)]
    for start in (10_000, 40_000, 70_000):
        events += [
            event("user_annotation", profiles.STEP_MARK, start, 1),
            event("gpu_user_annotation", profiles.STEP_MARK, start + 5, 1),
            event("kernel", "void internal::gemvx::kernel<int, __half>", start + 100, 4000),
            event("kernel", "pytorch_flash::flash_fwd_splitkv_kernel<cutlass::half_t>", start + 5000, 700),
            event("kernel", "at::native::vectorized_elementwise_kernel<4>", start + 6000, 300),
            event("gpu_memcpy", "Memcpy HtoD (Pageable -> Device)", start + 7000, 9000),
            *[event("cuda_runtime", "cudaLaunchKernel", start + 10 + n, 1) for n in range(3)],
        ]
    profile = profiles.from_gpu_trace(events, step_seconds=0.02)
    assert profile.calls == 3
    assert profile.seconds == pytest.approx({MATRICES: 0.004, ATTENTION: 0.0007, OTHER: 0.0003, HOST: 0.015})
    assert profiles.from_gpu_trace(events, 0.02, offloaded=True).seconds[ELSEWHERE] == pytest.approx(0.015)
    assert profiles.from_gpu_trace([one for one in events if one["cat"] != "kernel"], 0.02) is None


def test_delays_that_strike_every_step_but_not_the_same_op_do_not_count():
    def trace(delay):
        events, now = [], 0
        for step in range(4):
            events.append(event("user_annotation", profiles.STEP_MARK, now, 1))
            for op in range(4):
                now += 50 + delay * (op == step)
                length = 200 + delay * (op == 3 - step)
                events += [
                    event("cpu_op", "aten::linear", now, length + 5),
                    event("cpu_op", "aten::mm", now + 2, length),
                ]
                now += length + 5
        return [*events, event("user_annotation", profiles.STEP_MARK, now, 1)]

    for delay in (0, 8000):
        profile = profiles.from_cpu_trace(trace(delay), step_seconds=(1020 + 2 * delay) / 1e6)
        assert (profile.calls, profile.seconds) == (4, pytest.approx({MATRICES: 800e-6, HOST: 220e-6}))


def test_a_model_larger_than_the_gpu_is_not_told_to_move_there():
    machine, m = PLANTED["gpu-unused"][:2]
    small = replace(machine, cards=(replace(machine.cards[0], memory_bytes=2**30, free_bytes=2**30),))
    fix = finding(judge(small, m), "gpu-unused").fix
    assert '.to("cuda")' not in fix and 'device="auto", quantize="int4"' in fix and "unstall.hf" in fix


def test_a_dead_cache_is_costed_at_the_callers_length():
    machine, m = PLANTED["cache-unused"][:2]
    short, long = (finding(judge(machine, replace(m, max_length=n)), "cache-unused").seconds for n in (None, 1024))
    assert long > 5 * short > 0


def test_compiling_is_not_offered_where_transformers_would_not_do_it():
    machine, m = PLANTED["host-bound"][:2]
    on_gpu = replace(m, outlook=None)
    assert "static" in finding(judge(machine, on_gpu), "host-bound").fix
    on_cpu = replace(on_gpu, weights=tuple(replace(part, device="cpu") for part in m.weights))
    assert "padding=True" in finding(judge(machine, on_cpu), "host-bound").fix
