"""Planned bytes against what the back ends really allocate."""

import gc
from dataclasses import replace

import pytest
import torch

from benchmarks.gpu.models import llama
from tests.placement.test_planner import predicted, skewed_counts
from tests.support.specs import random_weights
from unstall.backends.devices import native_cpu
from unstall.backends.partitions import open_partition
from unstall.placement.hardware import Hardware, stand_in
from unstall.placement.planner import find_layout
from unstall.placement.settings import BackendSettings
from unstall.quant.supply import WeightSupply

SPEC = llama(2000, 256, 4, 4, 2, 768, tied=False).spec


def tensor_bytes():
    gc.collect()
    tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor and not one.is_meta)
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


def native_bytes(backend):
    """The executor's buffers are found by their addresses, as several share one allocation."""
    buffers = [backend._executor.buffer(index) for index in backend._indices.values()]
    extents = {}
    for rows in buffers:
        extents[rows.ctypes.data] = max(extents.get(rows.ctypes.data, 0), rows.strides[0] * len(rows))
    return backend.placement.weight_bytes + backend.placement.cache_bytes + sum(extents.values())


@pytest.mark.parametrize(
    ("sparse", "quantize", "mebibytes"), [(False, None, 8), (False, "int4", 4.5), (True, "int8", 6)]
)
def test_planned_bytes_are_within_five_percent_of_allocated(sparse, quantize, mebibytes):
    spec = predicted(SPEC, 256) if sparse else SPEC
    settings, cpu = BackendSettings("float16", 1024, quantize, cache_tokens=1024), native_cpu(1)
    hardware = Hardware(cpu, (stand_in(cpu, int(mebibytes * 2**20)),))
    layout = find_layout(spec, settings, hardware, counts=skewed_counts(spec) if sparse else None)
    assert layout.kind == "split" and bool(layout.partitions[1].details) == sparse
    weights, before = random_weights(spec), tensor_bytes()
    host, gpu = (open_partition(partition, WeightSupply(weights)) for partition in layout.partitions)
    assert native_bytes(host) == pytest.approx(layout.partitions[0].footprint.total, rel=0.05)
    assert tensor_bytes() - before == pytest.approx(layout.partitions[1].footprint.total, rel=0.05)
    for partition, backend in zip(layout.partitions, (host, gpu), strict=True):
        assert backend.placement.weight_bytes == pytest.approx(partition.footprint.weights, rel=0.05)


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("name", ["Llama-7B", "Falcon-7B", "Llama-1B"])
def test_on_a_gpu_the_kernels_scratch_is_counted_too(name, quantize):
    """At the real shapes, on the meta device. The context and the reserve are estimates, left for a GPU to check."""
    pytest.importorskip("triton")
    from benchmarks.gpu import models
    from tests.gpu.no_gpu import pretend
    from unstall.placement import footprint
    from unstall.placement.hardware import gpu

    spec = replace(models.REAL[name].spec, layers=models.REAL[name].spec.layers[:2])
    settings, device = (
        BackendSettings("bfloat16", 2048, quantize, cache_tokens=2048),
        gpu(0, "a GPU", 2**34, 1e12, (8, 6)),
    )
    (partition,) = find_layout(spec, settings, Hardware(native_cpu(1), (replace(device, name="meta"),))).partitions
    with pretend(86):
        backend = open_partition(partition, WeightSupply(models.random_weights(spec, "meta")))
    held = [*vars(backend.state).values(), *vars(backend.ops).values(), *backend.state.position_tables.values()]
    held += backend.state.buffers.values()
    storages = {
        one.untyped_storage()._cdata: one.untyped_storage().nbytes() for one in held if isinstance(one, torch.Tensor)
    }
    allocated = sum(storages.values()) + backend.placement.weight_bytes + backend.placement.cache_bytes
    assert backend.ops.name == "Triton"
    assert allocated == pytest.approx(
        partition.footprint.total - device.context_bytes - footprint._GPU_RESERVE, rel=0.05
    )
