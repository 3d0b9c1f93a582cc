"""Finds a source for each weight of a program, which may cut or turn what the checkpoint supplies."""

from unstall.ir.program import Program
from unstall.ir.views import Joined, Transposed
from unstall.ir.weights import Source, Weights
from unstall.passes.lower import qkv_widths


def sources_for(program: Program, weights: Weights) -> Weights:
    return {weight.name: _source(weight.name, program, weights) for weight in program.weights}


def _source(name: str, program: Program, weights: Weights) -> Source:
    if name in weights:
        return weights[name]
    _, index, kind, *bias = name.split(".")
    if kind == "down_t":
        return Transposed(weights[f"layers.{index}.down"])
    widths = qkv_widths(program.spec.layers[int(index)].attention)
    first = sum(widths[part] for part in "qkv".partition(kind)[0])
    whole = weights[".".join(["layers", index, "qkv", *bias])]
    return Joined([(whole, range(first, first + sum(widths[part] for part in kind)))])
