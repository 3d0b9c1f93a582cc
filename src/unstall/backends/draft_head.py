"""Opens a checkpoint's draft head beside its model, whose embedding and head it borrows."""

from dataclasses import replace

from unstall.backends.partitions import open_partition
from unstall.backends.protocol import Backend, PartitionBackend
from unstall.backends.split import SplitBackend
from unstall.formats.checkpoint import Checkpoint
from unstall.placement.layout import Layout
from unstall.placement.report import Part, Placement
from unstall.quant.supply import WeightSupply


def open_draft_head(layout: Layout, checkpoint: Checkpoint, model: Backend) -> PartitionBackend:
    """It cannot read a text alone, so its int4 codes are not calibrated."""
    head = checkpoint.draft_head()
    (partition,) = (one.draft_head for one in layout.partitions if one.draft_head)
    lender = model.sampler if isinstance(model, SplitBackend) else model
    assert isinstance(lender, PartitionBackend)
    ends = [matrix for matrix in partition.program.matrices if matrix.name in ("embedding", "head")]
    borrowed = {matrix.name: lender.lend(matrix.name) for matrix in ends if matrix.borrowed}
    weights = head.open_weights()
    if len(borrowed) < len(ends):
        weights = {**checkpoint.open_weights(), **weights}
    supply = WeightSupply(weights, f"the draft head of {checkpoint.name}", head.identity(), borrowed=borrowed)
    return open_partition(partition, supply, threads_of=lender)


def with_draft_head(model: Placement, head: Placement) -> Placement:
    layer = next(part for part in reversed(head.parts) if part.name.startswith("layers."))
    part = Part("draft_head", layer.device, head.weight_bytes, layer.encoding, layer.kernels)
    return replace(model, parts=(*model.parts, part), cache_bytes=model.cache_bytes + head.cache_bytes)
