"""What the weights are expected to be, from the config alone. A plan needs that before any are downloaded."""

import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import NoReturn

import numpy as np

from unstall.core.errors import CheckpointError
from unstall.core.frozen import frozen
from unstall.families.binding import entry_for, without_wrappers
from unstall.families.weight_map import Architecture, Shape
from unstall.formats.transformers.prequantised.declared import Rule
from unstall.formats.transformers.prequantised.module import QuantisedMatrix
from unstall.ir.encodings import Blocks
from unstall.ir.operands import Matrix
from unstall.ir.weights import ArraySource, Source, Weights
from unstall.passes.lower import checkpoint_weights

_WRAPPERS = ("", "model.", "model.language_model.", "language_model.model.", "transformer.", "backbone.")
_FUSED = re.compile(r"\.experts\.(gate_up|up|down)_proj$")
_MOST_PATTERNS, _MOST_REPEATS = 512, 4


def expected_weights(architecture: Architecture, rules: Sequence[Rule], adapted: Collection[str]) -> Weights:
    """Stand-ins for the matrices that a quantiser may have changed. Those of `adapted` modules become floats."""
    matcher, weights = _Matcher(rules), {}
    for weight in checkpoint_weights(architecture.spec):
        if isinstance(weight, Matrix) and weight.role not in ("embedding", "positions"):
            entry, layer = entry_for(architecture, weight.name)
            find = _Finder(matcher, adapted, partial(architecture.module, layer=layer))
            weights[weight.name] = (
                find(entry, weight.shape) if isinstance(entry, str) else entry.build(find, weight.shape)
            )
    return weights


class _Matcher:
    """Each quantiser has its own way to name modules. This takes them all, as a forecast may be a little wrong."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self._rules = rules
        self._names: dict[str, int] = {}
        self._globs: list[tuple[int, str]] = []
        self._expressions: list[tuple[int, re.Pattern[str]]] = []
        for index, (pattern, _) in enumerate(rules):
            if "*" not in pattern and not pattern.startswith("re:"):
                self._names.setdefault(without_wrappers(pattern).strip("."), index)
            elif pattern != "*" and len(self._globs) + len(self._expressions) >= _MOST_PATTERNS:
                continue
            elif not pattern.startswith("re:"):
                self._globs.append((index, without_wrappers(pattern)))
            elif expression := _quick_expression(pattern.removeprefix("re:")):
                self._expressions.append((index, expression))

    def encoding_of(self, module: str) -> Blocks | None:
        parts = module.split(".")
        runs = (".".join(parts[first:end]) for end in range(len(parts) + 1) for first in range(end))
        spellings = [wrapper + module for wrapper in _WRAPPERS]
        matches = [self._names[run] for run in runs if run in self._names]
        matches += [index for index, glob in self._globs if fnmatchcase(module, glob)]
        matches += [index for index, expression in self._expressions if any(map(expression.match, spellings))]
        return self._rules[min(matches)][1] if matches else None


def _quick_expression(pattern: str) -> re.Pattern[str] | None:
    """None if it is not valid, or might take long to match: a config is untrusted."""
    repeats, choices = len(re.findall(r"[*+{]", pattern)), len(re.findall(r"[(?]", pattern))
    if len(pattern) > 400 or repeats + choices / 2 > _MOST_REPEATS or re.search(r"\)[*+{]", pattern):
        return None
    try:
        return re.compile(pattern)
    except (re.error, OverflowError):
        return None


@frozen
class _Finder:
    """A `Find` for a checkpoint that has every module. Its experts are fused, so that the first speaks for all."""

    matcher: _Matcher
    adapted: Collection[str]
    in_layer: Callable[[str], str]

    def __call__(self, module: str, shape: Shape, transposed: bool = False) -> Source:
        module = self.in_layer(module)
        name = _FUSED.sub(lambda fused: f".experts.0.{fused[1].removeprefix('gate_')}_proj", module)
        is_linear = len(shape) == 2 or name != module  # quantisers pass over other tensors of all experts
        encoding = self.matcher.encoding_of(name) if is_linear and name not in self.adapted else None
        return ArraySource(np.broadcast_to(np.float32(0), shape)) if encoding is None else _Expected(shape, encoding)

    def shape_of(self, module: str) -> Shape | None:
        return (1,)

    def refuse(self, module: str, fault: str) -> NoReturn:
        raise CheckpointError(f"{module} {fault}")


class _Expected(QuantisedMatrix):
    def __init__(self, shape: Shape, encoding: Blocks) -> None:
        self.shape, self.encoding = shape, encoding

    def member(self, index: int) -> Source:
        return _Expected(self.shape[1:], self.encoding)
