"""When bfloat16 weights are held in 12 bits, and what a load that asks for that is told."""

from dataclasses import replace

from unstall.core.errors import ArgumentError
from unstall.formats.checkpoint import Checkpoint
from unstall.ir.encodings import Blocks
from unstall.load_options import LoadOptions
from unstall.placement.layout import Layout
from unstall.placement.settings import BackendSettings

# Of layers x width ** 2, about a tenth of the weights. A smaller model may lie in the processor's cache, where
# unpacking costs more than reading.
_LEAST_SIZE = 2**23


def lossless_by_default(checkpoint: Checkpoint, options: LoadOptions) -> bool:
    if options.quantize or options.dtype or checkpoint.stored_dtype != "bfloat16" or options.backend == "torch":
        return False
    return len(checkpoint.spec.layers) * checkpoint.spec.width**2 >= _LEAST_SIZE and _faster_here()


def _faster_here() -> bool:
    """Narrower kernels have not been timed on the processors that need them."""
    from unstall.backends import native

    return native.uses_avx512()


def check_lossless(checkpoint: Checkpoint, options: LoadOptions) -> None:
    if options.quantize != "lossless":
        return
    what = "quantize='lossless' holds a checkpoint's own bfloat16 values"
    if blocks := sorted({each.label for each in checkpoint.stored.values() if isinstance(each, Blocks)}):
        raise ArgumentError(
            f"{what}, and {checkpoint.name} is already quantised ({', '.join(blocks)}). "
            "Leave out quantize to run the file as it is."
        )
    if checkpoint.stored_dtype != "bfloat16":
        raise ArgumentError(
            f"{what}, and {checkpoint.name} is in {checkpoint.stored_dtype}. Leave out quantize to keep its values, "
            "or pass quantize='int8', which is smaller and loses little."
        )
    if options.dtype not in (None, "bfloat16"):
        raise ArgumentError(f"{what}, so it cannot go with dtype={options.dtype!r}. Leave out one of the two.")


def in_16_bits(layout: Layout) -> BackendSettings | None:
    """Its settings without `lossless`. None if it has no such weights, or has ranks, which must all plan alike."""
    matrices = (matrix for partition in layout.partitions for matrix in partition.program.matrices)
    if layout.kind == "ranks" or not any(matrix.may_compress for matrix in matrices):
        return None
    return replace(layout.partitions[0].settings, quantize=None, lossless_by_default=False)


def lossless_on_torch(options: LoadOptions, layout: Layout) -> tuple[str, ...]:
    """A note, if it was asked for and some weights go where there are no kernels for it."""
    if options.quantize != "lossless" or all(each.device.backend.name == "native" for each in layout.partitions):
        return ()
    return (
        "The torch back end has no kernels for quantize='lossless', so the weights on it stay in 16 bits, as they "
        "would without it. For fewer bytes there, pass quantize='int8'.",
    )
