"""Running a single op's kernels, in a program that has nothing else."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch

from tests.gpu.blocks import random_source
from tests.gpu.harness import DEVICE, INTERPRETED, open_tiny
from tests.gpu.ptx import run_as_on_a_gpu
from tests.gpu.replays import SPEC
from unstall.backends.torch.matrices import DeviceWeights, upload_matrix
from unstall.backends.torch.state import State
from unstall.ir.encodings import Blocks
from unstall.ir.operands import Matrix
from unstall.ir.program import Program
from unstall.ir.weights import ArraySource


def open_op(op, dtype, monkeypatch, size=None, **switches):
    """Its `ops`, and its weights' `values` in float64. Matrices have random values of about `size`."""
    from unstall.backends.torch.kernels import TritonOps

    rng, device = np.random.default_rng(0), torch.device(DEVICE)
    weights, values = DeviceWeights({}, {}), {}
    for seed, weight in enumerate(op.weights):
        if not isinstance(weight, Matrix):
            stored = weights.vectors[weight.name] = torch.from_numpy(rng.standard_normal(weight.size, "f")).to(device)
            values[weight.name] = stored.cpu().double().numpy()
        elif isinstance(weight.encoding, Blocks) and weight.encoding.imported:
            source = random_source(weight, size, seed)
            weights.matrices[weight.name] = upload_matrix(weight, source, device)
            values[weight.name] = source.read(0, weight.rows).astype(float)
        else:
            source = ArraySource(rng.standard_normal(weight.shape, "f") * (size or weight.columns**-0.5))
            stored = weights.matrices[weight.name] = upload_matrix(weight, source, device)
            values[weight.name] = stored.decode(slice(None), torch.float32).cpu().double().numpy()
    config = replace(open_tiny(SPEC, dtype).state.config, program=Program(SPEC, (op,)), **switches)
    opened = SimpleNamespace(ops=TritonOps(State(config, weights)), values=values)
    if INTERPRETED and dtype != "float32":
        run_as_on_a_gpu(opened, monkeypatch)
    return opened


def run_op(opened, op, given, **inputs):
    """Fills the buffers with the arrays given for them, which are rounded in place. Returns the op's whole output."""
    buffers = opened.ops.state.buffers
    count = len(next(iter((given or inputs).values())))
    buffers[op.out].fill_(torch.nan)
    for buffer, array in given.items():
        buffers[buffer][:count] = torch.from_numpy(array)
        array[:] = buffers[buffer][:count].cpu().double().numpy()
    opened.ops.run(op, SimpleNamespace(shape=SimpleNamespace(tokens=count), **inputs))
    assert buffers[op.out][count:].isnan().all()
    return buffers[op.out][:count].cpu().double().numpy()
