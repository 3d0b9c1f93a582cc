"""Planned bytes against what the back ends really allocate."""

import gc
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.models import llama
from tests.placement.test_planner import predicted, skewed_counts
from tests.support.opening import whole_partition
from tests.support.specs import SPECS, random_weights
from unstall.backends.devices import native_cpu
from unstall.backends.partitions import open_partition
from unstall.backends.traits import stand_in
from unstall.backends.traits.torch import GPU_RESERVE, TORCH
from unstall.placement.hardware import Hardware
from unstall.placement.planner import find_layout
from unstall.placement.settings import BackendSettings
from unstall.quant.supply import WeightSupply

SPEC = llama(2000, 256, 4, 4, 2, 768, tied=False).spec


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
@pytest.mark.parametrize("name", SPECS)
def test_so_do_those_of_shapes_that_need_padding(name, quantize, backend):
    settings = BackendSettings("float16", 64, quantize, threads=1, cache_tokens=100)
    partition = whole_partition(backend, SPECS[name], settings)
    placement = open_partition(partition, WeightSupply(random_weights(SPECS[name]))).placement
    assert (placement.weight_bytes, placement.cache_bytes) == (partition.footprint.weights, partition.footprint.cache)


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
