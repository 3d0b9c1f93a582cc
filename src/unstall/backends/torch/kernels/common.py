# mypy: allow-untyped-defs, allow-incomplete-defs, disable-error-code="annotation-unchecked"
"""Pieces that several kernels share.

With `OVERLAP` (programmatic dependent launch, sm_90 on), a kernel starts while the one before it still runs. Until
`wait_for_inputs` it may read only what no kernel of the step writes: weights, staged tables and older keys.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr):
    """Let the next kernel start, and wait until the one before has finished."""
    if OVERLAP:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def prefetch(starts, size):
    """Ask for `size` bytes at each address to be brought into L2. All are multiples of 16, and a thread takes one."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; mov.u32 $0, %tid.x; setp.lt.s32 p, $0, $3; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=&r,l,r,r",
        [starts, size, tl.where(size > 0, starts.shape[0], 0)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def arrives_last(counter, expected):
    """True in the one program that sees what all the others stored. Adding in a fixed order there keeps sums exact."""
    tl.debug_barrier()
    last = tl.atomic_add(counter, 1, sem="acq_rel") == expected - 1
    if last:
        tl.store(counter, 0)
    return last


@triton.jit
def is_chosen(selector, THRESHOLD: tl.constexpr):
    return selector.to(tl.float32) != 0 if THRESHOLD is None else selector.to(tl.float32) >= THRESHOLD


@triton.jit
def dot(a, b, total):
    if a.dtype == tl.float32:
        return tl.dot(a, b, total, input_precision="ieee")
    else:
        return tl.dot(a, b, total)


@triton.jit
def settled(total):
    """Wait for a dot's sum, by using it.

    On sm_90, Triton 3.6 lets a dot run on while the next tile is unpacked, and one tiling then gave wrong sums on
    an H100.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [total], tl.float32, is_pure=True, pack=1)


@triton.jit
def tanh(x):
    # The series avoids the cancellation near zero, which a soft cap would magnify.
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
    return tl.where(square < 0.01, series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def soft_cap(x, CAP: tl.constexpr):
    if CAP is not None:
        x = CAP * tanh(x * (1 / CAP))
    return x
