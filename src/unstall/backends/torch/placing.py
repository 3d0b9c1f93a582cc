"""Putting a program's weights on the device, in the order of their use."""

from dataclasses import replace
from math import prod

import numpy as np

from unstall.backends.protocol import Group
from unstall.backends.torch.config import TorchConfig, config_for
from unstall.backends.torch.device import LOADING_CURE, after_the_caller, on_device
from unstall.backends.torch.matrices import DeviceWeights, upload_matrix, upload_vector
from unstall.backends.torch.streaming import Staging
from unstall.backends.torch.trial import TorchTrial
from unstall.core.progress import progress
from unstall.ir.operands import Matrix
from unstall.ir.program import Program
from unstall.passes.sources import sources_for
from unstall.placement.layout import Partition
from unstall.placement.sizing import whole_partition
from unstall.quant.calibration import calibrate
from unstall.quant.supply import WeightSupply


def place_weights(config: TorchConfig, supply: WeightSupply, group: Group | None = None) -> DeviceWeights:
    placed, device, importance = DeviceWeights(dict(supply.borrowed), {}), config.device, supply.importance or {}
    after_the_caller(device)
    with (
        on_device(config, "loading the model", LOADING_CURE),
        progress(f"Loading onto {device}", _values(config.program)) as advance,
    ):
        if supply.needs_trial:
            calibrate(TorchTrial(config, supply.weights, placed, advance, group), supply.calibration)
            return placed
        staging, streamed = Staging(config.program, device), {}
        for weight in config.program.weights:
            if weight.name in supply.borrowed:
                continue
            name, source = weight.name, supply.weights[weight.name]
            if isinstance(weight, Matrix):
                into = staging.place(weight) if weight.streamed else None
                placed.matrices[name] = upload_matrix(weight, source, device, advance, importance.get(name), into)
                if weight.streamed:
                    streamed[name] = staging.keep(weight)
            else:
                placed.vectors[name] = upload_vector(weight, source, device)
    return placed._replace(streamed=streamed)


def calibrate_whole_model(gpu: Partition, supply: WeightSupply) -> dict[str, np.ndarray]:
    """For a model that is about to be split. It passes through the GPU in int8, one op at a time, and is not kept."""
    spec = gpu.program.spec
    whole = whole_partition(spec, gpu.device, replace(gpu.settings, quantize="int8"))
    program = Program(spec, tuple(op for op in whole.program.ops if op.out.rows == "tokens"))
    config, sources = config_for(replace(whole, program=program)), sources_for(program, supply.weights)
    after_the_caller(config.device)
    with (
        on_device(config, "calibrating", "Free some memory, or use quantize='int8'."),
        progress("Calibrating", _values(program)) as advance,
    ):
        trial = TorchTrial(config, sources, DeviceWeights({}, {}), advance, keeps_matrices=False)
        return calibrate(trial, supply.calibration)


def _values(program: Program) -> int:
    return sum(prod(weight.shape) for weight in program.weights)
