"""The kernel that `unstall doctor` launches to try the toolchain."""

import triton
import triton.language as tl


@triton.jit
def add_one(values: tl.tensor, COUNT: tl.constexpr) -> None:
    at = values + tl.arange(0, COUNT)
    tl.store(at, tl.load(at) + 1)
