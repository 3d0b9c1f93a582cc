"""Planned bytes against what the back ends really allocate."""

import gc
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.models import llama
from tests.placement.test_planner import predicted, skewed_counts
from tests.support.opening import whole_partition
from tests.support.specs import HYBRID_SPECS, PREDICTED_SPECS, SHARING_SPEC, SPECS, random_weights
from unstall.backends.devices import native_cpu
from unstall.backends.partitions import open_partition
from unstall.backends.traits import NATIVE, stand_in
from unstall.backends.traits.torch import GPU_RESERVE, TORCH
from unstall.placement.hardware import Device, Hardware
from unstall.placement.planner import find_layout
from unstall.placement.settings import BackendSettings
from unstall.placement.sizing import fit_whole, room_for
from unstall.quant.supply import WeightSupply

SPEC = llama(2000, 256, 4, 4, 2, 768, tied=False).spec
TINY_SPECS = SPECS | PREDICTED_SPECS | HYBRID_SPECS | {"shared-keys": SHARING_SPEC}


def tensor_bytes():
    gc.collect()
    tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor and not one.is_meta)
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


def native_buffer_bytes(backend):
    """The executor's buffers are found by their addresses, as several share one allocation."""
    buffers = [backend._executor.buffer(index) for index in backend._indices.values()]
    extents = {}
    for rows in buffers:
        extents[rows.ctypes.data] = max(extents.get(rows.ctypes.data, 0), rows.strides[0] * len(rows))
    return sum(extents.values())


@pytest.mark.parametrize(
    ("sparse", "quantize", "mebibytes"), [(False, None, 8), (False, "int8", 6), (False, "int4", 4.5), (True, "int8", 6)]
)
def test_planned_bytes_equal_allocated_bytes(sparse, quantize, mebibytes):
    spec = predicted(SPEC, 256) if sparse else SPEC
    settings, cpu = BackendSettings("float16", 1024, quantize, cache_tokens=1024), native_cpu(1)
    hardware = Hardware(cpu, (stand_in(cpu, int(mebibytes * 2**20)),))
    layout = find_layout(spec, settings, hardware, counts=skewed_counts(spec) if sparse else None)
    assert layout.kind == "split" and bool(layout.partitions[1].details) == sparse
    weights, before = random_weights(spec), tensor_bytes()
    host, gpu = (open_partition(partition, WeightSupply(weights)) for partition in layout.partitions)
    for partition, backend in zip(layout.partitions, (host, gpu), strict=True):
        assert backend.placement.weight_bytes == partition.footprint.weights
        assert backend.placement.cache_bytes == partition.footprint.cache
    assert native_buffer_bytes(host) == layout.partitions[0].footprint.working
    staging = sum(tensor.nbytes for tensor in gpu._stager._hosts)  # in the host's memory, whatever the device
    assert tensor_bytes() - before - staging == layout.partitions[1].footprint.total


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("name", TINY_SPECS)
def test_so_do_those_of_shapes_that_need_padding(name, quantize, backend):
    settings = BackendSettings("float16", 64, quantize, threads=1, cache_tokens=100)
    partition = whole_partition(backend, TINY_SPECS[name], settings)
    placement = open_partition(partition, WeightSupply(random_weights(TINY_SPECS[name]))).placement
    assert (placement.weight_bytes, placement.cache_bytes) == (partition.footprint.weights, partition.footprint.cache)


@pytest.mark.parametrize("name", HYBRID_SPECS)
def test_so_do_those_of_recurrent_states(name):
    spec, cpu = HYBRID_SPECS[name], native_cpu(1)
    settings = BackendSettings("float32", 256, threads=1, cache_tokens=256)
    wholes = [whole_partition(backend, spec, settings) for backend in ("native", "torch")]
    layout = find_layout(spec, settings, Hardware(cpu, (stand_in(cpu, wholes[1].footprint.total * 7 // 10),)))
    assert layout.kind == "split" and all(partition.footprint.state for partition in (*layout.partitions, *wholes))
    for partition in (*layout.partitions, *wholes):
        placement = open_partition(partition, WeightSupply(random_weights(spec))).placement
        assert placement.cache_bytes == partition.footprint.cache


def windowed(spec, windows):
    first = spec.layers[0]
    return replace(spec, layers=tuple(replace(first, mixer=replace(first.mixer, window=w)) for w in windows))


@pytest.mark.parametrize("windows", [(40, None, 40, None), (40,) * 4, (7, 100, 4096, None)], ids=str)
def test_so_do_those_of_sliding_windows(windows):
    spec, cpu = windowed(SPEC, windows), native_cpu(1)
    settings = BackendSettings("float16", 1024, cache_tokens=1024)
    layout = find_layout(spec, settings, Hardware(cpu, (stand_in(cpu, 9 * 2**20),)))
    assert layout.kind == "split" and any(partition.limits.windows for partition in layout.partitions)
    wholes = [whole_partition(backend, spec, settings) for backend in ("native", "torch")]
    weights = random_weights(spec)
    for partition in (*layout.partitions, *wholes):
        assert open_partition(partition, WeightSupply(weights)).placement.cache_bytes == partition.footprint.cache


@pytest.mark.parametrize("backend", [NATIVE, TORCH], ids=["native", "torch"])
@pytest.mark.parametrize(
    ("layers", "kv_heads", "head_size", "window"),
    [(26, 1, 256, 512), (34, 4, 256, 1024), (48, 8, 256, 1024), (62, 16, 128, 1024)],
    ids=["1B", "4B", "12B", "27B"],
)
def test_gemma_3_at_16384_tokens_holds_under_30_percent_of_every_position(backend, layers, kv_heads, head_size, window):
    spec = llama(2000, kv_heads * head_size, layers, kv_heads, kv_heads, 768, tied=False).spec
    spec = windowed(spec, [window if (index + 1) % 6 else None for index in range(layers)])
    settings = BackendSettings("bfloat16", 16384, cache_tokens=16384)
    partition = fit_whole(spec, Device("cpu", backend, 2**40, 1e10), settings)
    every_position = 16384 * layers * 2 * kv_heads * head_size * 2
    assert partition.cache_tokens == 16384 and 1 / 7 < partition.footprint.cache / every_position <= 0.3


@pytest.mark.parametrize("backend", [NATIVE, TORCH], ids=["native", "torch"])
@pytest.mark.parametrize("windows", [(512, None), (512, 512)], ids=str)
def test_the_room_that_is_reported_for_windows_is_the_most_that_fits(backend, windows):
    spec, device = windowed(SPEC, windows), Device("cpu", backend, 2**26, 1e10)
    settings = BackendSettings("float16", 16384)
    room = room_for(fit_whole(spec, device, settings))
    assert fit_whole(spec, device, replace(settings, cache_tokens=room))
    assert not fit_whole(spec, device, replace(settings, cache_tokens=room + 32))


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("name", ["Llama-7B", "Falcon-7B", "Llama-1B"])
def test_on_a_gpu_the_kernels_scratch_is_counted_too(name, quantize):
    """At the real shapes, on the meta device. The context and the reserve are estimates, left for a GPU to check."""
    pytest.importorskip("triton")
    from benchmarks.gpu import models
    from tests.gpu.no_gpu import pretend
    from unstall.backends.traits import gpu

    spec = replace(models.REAL[name].spec, layers=models.REAL[name].spec.layers[:2])
    settings, device = (
        BackendSettings("bfloat16", 2048, quantize, cache_tokens=2048),
        gpu(0, "a GPU", 2**34, 1e12, (8, 6)),
    )
    (partition,) = find_layout(spec, settings, Hardware(native_cpu(1), (replace(device, name="meta"),))).partitions
    with pretend(86):
        backend = open_partition(partition, WeightSupply(models.random_weights(spec, "meta")))
    held = [*vars(backend.state).values(), *vars(backend.ops).values(), *backend.state.position_tables.values()]
    held += [*backend.state.buffers.values(), backend._stager._device]
    held = [one for one in held if one is not backend.state.history]  # it counts as KV cache
    storages = {
        one.untyped_storage()._cdata: one.untyped_storage().nbytes() for one in held if isinstance(one, torch.Tensor)
    }
    allocated = sum(storages.values()) + backend.placement.weight_bytes + backend.placement.cache_bytes
    assert backend.ops.name == "Triton"
    estimates = device.context_bytes + GPU_RESERVE + TORCH.rounding_bytes(partition.program.ops, device)
    assert allocated == partition.footprint.total - estimates
