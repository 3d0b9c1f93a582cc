"""When a long prompt is quicker with the experts that are in RAM copied to the GPU, a layer at a time.

Each step copies all of them, so only a long one gains. The GPU's kernels read another layout than the CPU's, so RAM
holds streamed experts twice.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from unstall.passes.part_experts import Parted
from unstall.placement import costs
from unstall.placement.hardware import Device

STEP_TOKENS = 2048  # of a split that streams
FREE_RAM = 1 / 4  # the share that second copies leave to the user's program
REPLY_TOKENS = 256  # staging memory slows a reply, which is weighed against a prompt of `STEP_TOKENS`


class InRam(NamedTuple):
    """A layer whose experts are in RAM."""

    layer: Parted
    cpu: Device
    gpu: Device

    @property
    def copy_bytes(self) -> int:
        return self.gpu.backend.staging_bytes([self.layer.streamed])

    def streamed_seconds(self, tokens: int) -> float:
        return costs.bus_seconds(self.copy_bytes) + costs.long_step_seconds(self.layer.streamed, self.gpu, tokens)

    def saved_seconds(self, tokens: int) -> float:
        """By streaming them, in a step of this many tokens."""
        op = self.layer.on_cpu
        rows = costs.bus_seconds(4 * tokens * sum(buffer.width for buffer in (*op.inputs, op.out)))
        return rows + costs.long_step_seconds(op, self.cpu, tokens) - self.streamed_seconds(tokens)


def least_streamed_tokens(layers: Sequence[InRam]) -> int:
    """The shortest step that is quicker for streaming these, or else the longest step."""
    return bisect_left(
        range(STEP_TOKENS), True, lo=2, key=lambda tokens: sum(layer.saved_seconds(tokens) for layer in layers) > 0
    )
