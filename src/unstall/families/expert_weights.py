"""The entries of a weight map for a mixture of experts, whose checkpoints come in several layouts."""

import numpy as np

from unstall.core.frozen import frozen
from unstall.families.weight_map import Either, Entry, Find, Shape
from unstall.ir.spec import GatedMlp, Mixture
from unstall.ir.views import Joined, Picked, Repeated, turned
from unstall.ir.weights import Source, Stack

_PARTS = ("gate", "up", "down")


@frozen
class ExpertLayout:
    """Where a family keeps a mixture. All other names are within `block`.

    Experts may be separate modules, `experts.3.up_proj`, or fused as transformers 5 holds them: `experts.gate_up_proj`
    of (experts, 2 x neurons, width) with the gate first, or `experts.up_proj` with no gate, and `experts.down_proj`.
    """

    block: str = "layers.N.mlp"
    router: tuple[str, ...] = ("gate",)  # the first that the checkpoint has
    choice_bias: str = "gate.e_score_correction_bias"
    shared: str | None = "shared_experts"  # None: the shared expert is where the family has its ordinary MLP
    separate: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    fused: tuple[str, str] | None = None  # the family's own names for the two fused tensors
    transposed: bool = False  # fused tensors may also be (experts, inputs, outputs)
    alternating: bool = False  # the fused gate and up take turns, row by row

    def entries(self, mixture: Mixture) -> dict[str, Entry]:
        """All but the shared expert's, whose keys an ordinary layer uses too."""
        return {
            "N.router": Either([f"{self.block}.{name}" for name in self.router]),
            "N.choice_bias": f"{self.block}.{self.choice_bias}",
            "N.shared_gate": f"{self.block}.shared_expert_gate",
            **{f"N.expert_{part}": _ExpertPart(self, mixture, part) for part in _PARTS},
        }

    def shared_entries(self, layer: int) -> dict[str, Entry]:
        return {f"{layer}.{part}": f"{self.block}.{self.shared}.{part}_proj" for part in _PARTS if self.shared}


@frozen
class _ExpertPart:
    """The gate, up or down matrix of every expert, one under another; or their biases."""

    layout: ExpertLayout
    mixture: Mixture
    part: str

    def build(self, find: Find, shape: Shape) -> Source:
        layout, count = self.layout, self.mixture.count
        one = (shape[0] // count, *shape[1:])
        if fused := self._fused_module(find, self.part):
            return self._from_fused(find, fused, one)
        name = layout.separate[_PARTS.index(self.part)]
        modules = [f"{layout.block}.experts.{index}.{name}" for index in range(count)]
        if not any(map(find.shape_of, modules)):
            find.refuse(
                layout.block,
                f"has no experts in a layout that unstall recognises: it looked for experts.0.{name} and "
                f"{' and '.join(self._fused_names(self.part))}. Check that the weights are complete, or load them "
                "with transformers and save them again.",
            )
        return Joined([(find(module, one), range(one[0])) for module in modules])

    @property
    def _is_gated(self) -> bool:
        return isinstance(self.mixture.expert, GatedMlp)

    def _fused_names(self, part: str) -> list[str]:
        usual = ("experts.gate_up_proj" if self._is_gated else "experts.up_proj", "experts.down_proj")
        return [names[part == "down"] for names in (self.layout.fused, usual) if names]

    def _fused_module(self, find: Find, part: str) -> str | None:
        return next(filter(find.shape_of, (f"{self.layout.block}.{name}" for name in self._fused_names(part))), None)

    def _from_fused(self, find: Find, module: str, one: Shape) -> Source:
        count, rows, is_half = self.mixture.count, one[0], self._is_gated and self.part != "down"
        whole = (2 * rows if is_half else rows, *one[1:])
        transposed = len(one) == 2 and self._is_transposed(find)
        stack = find(module, (count, *(whole[::-1] if transposed else whole)))
        if not isinstance(stack, Stack):
            find.refuse(module, "holds all experts, and cannot take an adapter. Merge it with PEFT first.")
        half = int(self.part == "up")
        picked = 2 * np.arange(rows) + half if self.layout.alternating else np.arange(rows) + half * rows

        def expert(index: int) -> Source:
            member = turned(stack.member(index)) if transposed else stack.member(index)
            return Picked(member, picked) if is_half else member

        return Repeated(count, expert)

    def _is_transposed(self, find: Find) -> bool:
        """One of the two tensors may be square, but with a gate never both, so the other one tells."""
        if not self.layout.transposed:
            return False
        up, down = (find.shape_of(self._fused_module(find, part) or "") or () for part in ("up", "down"))
        neurons = self.mixture.expert.width
        if down[1:] != (neurons, neurons):
            return down[1:2] == (neurons,)
        return up[1:] == (neurons, 2 * neurons)
