"""Finds every kernel that a program can ask for, by going through its ops in every shape of step without launching.

It knows no op and no kernel. It relies on this: an op's launches follow from the program, the op and the `Shape`, and
only an op with a store looks at more of the shape than its number of rows.
"""

from collections.abc import Callable, Iterator
from functools import partial

from unstall.backends.torch.inputs import Inputs
from unstall.backends.torch.kernels.launching import Launch
from unstall.backends.torch.kernels.matmul_ops import MatmulOps
from unstall.backends.torch.shapes import Shape, every_shape, every_stages
from unstall.ir.ops import Op


def rehearse(ops: MatmulOps, inputs_for: Callable[[Shape], Inputs]) -> Iterator[Launch]:
    config, noting = ops.state.config, ops.launcher.noting
    every = [inputs_for(shape) for shape in every_shape(config.limits, bool(ops.state.slots))]
    by_tokens = list({inputs.shape.tokens: inputs for inputs in every}.values())
    by_draws = list({inputs.shape.draws: inputs for inputs in every}.values())

    def launches(op: Op, shapes: list[Inputs]) -> Iterator[Launch]:
        for inputs in shapes:
            yield from noting(partial(ops.run, op, inputs))

    # Ops that launch alike in a small step, a middling one and the largest are the same op of different layers.
    samples = [by_tokens[0], by_tokens[len(by_tokens) // 3], by_tokens[-1]]
    kinds = {(type(op), *(launch.outline for launch in launches(op, samples))): op for op in config.program.ops}
    for op in kinds.values():
        yield from launches(op, every if op.stores else by_tokens if op.out.rows == "tokens" else by_draws)
    for inputs in by_tokens:
        yield from noting(partial(ops.begin, inputs))
    if config.program.samples:
        staged = [inputs_for(every[0].shape._replace(stages=stages)) for stages in every_stages()]
        for inputs in (*by_draws, *staged):
            yield from noting(partial(ops.sample, inputs))
