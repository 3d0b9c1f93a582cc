"""Shares of real models compile for real GPUs: Falcon-40B's shards, and the GPU's side of a hot and cold split."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

pytest.importorskip("triton")

from benchmarks.gpu.models import REAL, random_weights
from tests.gpu.harness import one_layer
from tests.gpu.no_gpu import DeviceOnly, pretend
from tests.support.checkpoints import checkpoint_of
from tests.support.matrix import cases
from tests.support.opening import META_GPU
from tests.support.real_configs import write_config
from tests.support.specs import make_step
from unstall.backends.partitions import open_partition
from unstall.backends.torch.inputs import Stager
from unstall.backends.traits import NATIVE
from unstall.ir.spec import GatedMlp, Predictor
from unstall.placement.hardware import Device
from unstall.placement.planner import plan_shards
from unstall.placement.settings import BackendSettings
from unstall.placement.sizing import with_caches
from unstall.placement.splitting import Assignment, split
from unstall.quant.supply import WeightSupply

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::unstall.core.errors.UnstallWarning")]


def compiled(capability, spec, partition, new, group=None):
    with pretend(capability) as driver:
        backend = open_partition(partition, WeightSupply(random_weights(spec, "meta")), group=group)
        inputs = Stager(backend.state).stage(make_step(([1] * new, 100, range(64)), last_only=True), False)
        with DeviceOnly():
            backend.execute(inputs)
    assert backend.ops.name == "Triton"
    return driver.launches


@pytest.mark.parametrize("ranks", cases([8], [2]))
@pytest.mark.parametrize(("quantize", "new"), cases([("int4", 1)], [(None, 1), (None, 256)]))
def test_falcon_40bs_shards(tmp_path, ranks, quantize, new):
    spec = one_layer(checkpoint_of(write_config(tmp_path, "falcon-40b")).spec)
    layout = plan_shards(spec, BackendSettings("float16", 2048, quantize, cache_tokens=1024), [META_GPU] * ranks)
    attention = layout.partitions[0].program.spec.layers[0].mixer
    assert (attention.heads, attention.kv_heads) == (128 // ranks, 8 // ranks)
    for partition in (layout.partitions[0], layout.partitions[-1]):
        together = []
        group = SimpleNamespace(collect=lambda collective, rows, seen=together: seen.append(collective.kind))
        kernels = compiled(80, spec, partition, new, group)
        assert together == ["broadcast", "sum", "gather"]
        assert "attend" in {kernel.name for kernel in kernels}
        assert new > 1 or not any(kernel.spilled_bytes for kernel in kernels)


@pytest.mark.parametrize(("quantize", "hot"), cases([("int4", 2064)], [(None, 0)]))
def test_the_gpus_side_of_hot_and_cold_neurons(quantize, hot):
    spec = one_layer(REAL["Llama-7B"].spec)
    spec = replace(spec, layers=(replace(spec.layers[0], mlp=GatedMlp(11008, "relu", predictor=Predictor(1024))),))
    settings, cpu = BackendSettings("float16", 2048, quantize, cache_tokens=1024), Device("cpu", NATIVE, 2**36, 4e10)
    partitions, *_ = split(spec, settings, [cpu, META_GPU], Assignment(0, (1,), 0, {0: hot}), [np.arange(11008)])
    kernels = compiled(86, spec, with_caches(partitions, 1024)[1], 1)
    assert len(kernels) >= 7 and not any(kernel.spilled_bytes for kernel in kernels)
