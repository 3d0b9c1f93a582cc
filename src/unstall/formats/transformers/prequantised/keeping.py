"""Which encoding each of a program's matrices keeps. One that is made of unlike modules can keep none."""

from collections import defaultdict
from collections.abc import Iterator
from functools import reduce

from unstall.core.errors import warn
from unstall.core.frozen import frozen
from unstall.core.sizes import format_bytes
from unstall.files.lora import Merged
from unstall.formats.transformers.prequantised.joining import ScaledInputs
from unstall.formats.transformers.prequantised.module import QuantisedMatrix, common_encoding
from unstall.ir.encodings import Blocks, Quantize
from unstall.ir.operands import Matrix
from unstall.ir.spec import LatentAttention, ModelSpec
from unstall.ir.views import origins
from unstall.ir.weights import Source, Weights
from unstall.passes.lower import checkpoint_weights

_ADAPTED = "the adapter changes them, and a merged matrix has no codes"
_SCALED = "they have a scale for each input, which the kernels lack"
_PERMUTED = "their columns are in an order of their own, which the kernels for them lack"
_UNLIKE = "one matmul computes modules that are quantised in different ways"
_NEVER_PERMUTED = ("embedding", "layer_table", "value_up")


@frozen
class Kept:
    stored: dict[str, Blocks]  # as in `Checkpoint.stored`
    decoded: dict[str, list[int]]  # for each cause, the size of each matrix that it turns into floats

    def warn_of_decoding(self, name: str, quantize: Quantize | None) -> None:
        for cause, sizes in self.decoded.items():
            cost = (
                f"They are then quantised again, to {quantize}, at some loss."
                if quantize in ("int8", "int4")
                else f"As 16-bit floats they take {format_bytes(2 * sum(sizes))}, and time in proportion. "
                "quantize= makes them small again, at some loss."
            )
            warn(f"{len(sizes)} of the quantised matrices of {name} are decoded as they load, as {cause}. {cost}")


def kept_encodings(spec: ModelSpec, weights: Weights) -> Kept:
    matrices = {name: (size, list(origins(source, rows))) for name, source, rows, size in _matrices(spec, weights)}
    stored, decoded = {}, defaultdict(list)
    for name, (size, own) in matrices.items():
        sources = [*own, *matrices.get(_partner(name), (0, []))[1]]
        encoding = _common(sources)
        if encoding and encoding.permuted and name.endswith(_NEVER_PERMUTED):
            decoded[_PERMUTED].append(size)
        elif encoding:
            stored[name] = encoding
        elif any(isinstance(_unchanged(source), QuantisedMatrix) for source in own):
            decoded[_cause(sources)].append(size)
    return Kept(stored, dict(decoded))


def _matrices(spec: ModelSpec, weights: Weights) -> Iterator[tuple[str, Source, range, int]]:
    """By their names in `Precision.stored`, with their rows in their sources and their sizes."""
    for weight in checkpoint_weights(spec):
        if not isinstance(weight, Matrix) or weight.name not in weights or weight.role in ("router", "positions"):
            continue
        mixer = None if weight.layer is None else spec.layers[weight.layer].mixer
        fused = {} if mixer is None or isinstance(mixer, LatentAttention) else mixer.parts
        parts, first = {weight.name: weight.rows}, 0
        if weight.name == f"{weight.part}.{''.join(fused)}":
            parts = {f"{weight.part}.{part}": rows for part, rows in fused.items()}
        for name, rows in parts.items():
            yield name, weights[weight.name], range(first, first + rows), rows * weight.columns
            first += rows


def _partner(name: str) -> str:
    """A gate and its up projection are one matmul."""
    for one, other in (("gate", "up"), ("up", "gate")):
        if name.endswith((f".{one}", f".expert_{one}")):
            return name.removesuffix(one) + other
    return ""


def _common(sources: list[Source]) -> Blocks | None:
    encodings = {source.encoding if isinstance(source, QuantisedMatrix) else None for source in sources}
    return reduce(lambda one, other: one and other and common_encoding(one, other), encodings)


def _unchanged(source: Source) -> Source:
    source = source.base if isinstance(source, Merged) else source
    return source.stored if isinstance(source, ScaledInputs) else source


def _cause(sources: list[Source]) -> str:
    if any(isinstance(source, Merged) for source in sources):
        return _ADAPTED
    return _SCALED if any(isinstance(source, ScaledInputs) for source in sources) else _UNLIKE
