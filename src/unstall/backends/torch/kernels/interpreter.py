"""Repairs to Triton 3.6's interpreter, without which `TRITON_INTERPRET=1` fails or silently computes rubbish."""

from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


@cache
def repair() -> None:
    _allow_loop_bounds()
    _compute_bfloat16_as_floats()
    _call_functions_quickly()


def _allow_loop_bounds() -> None:
    """A scalar is held as an array of one element, which NumPy 2.4 no longer takes for an integer."""
    patch = interpreter._patch_lang_tensor

    def patch_with_index(tensor: Any, scope: Any) -> None:
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patch_with_index


def _compute_bfloat16_as_floats() -> None:
    """bfloat16 is held as uint16, and multiplied as such. The kernels only ever convert it and pass it to `tl.dot`."""
    from ml_dtypes import bfloat16

    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    cast, dot = builder.cast_impl, builder.create_dot

    def widen(x: Any) -> Any:
        return handle(x.data.view(bfloat16).astype(np.float32), tl.float32) if x.dtype.scalar == tl.bfloat16 else x

    def convert(self: Any, x: Any, to: Any) -> Any:
        if to.scalar == tl.bfloat16:
            return handle(widen(x).data.astype(bfloat16).view(np.uint16), tl.bfloat16)
        return cast(self, widen(x), to)

    builder.cast_impl = convert
    builder.create_dot = lambda self, a, b, *rest: dot(self, widen(a), widen(b), *rest)


def _call_functions_quickly() -> None:
    """Every call from one kernel function to another patches the whole language again. The first is enough."""
    call, called = interpreter.InterpretedFunction.__call__, set()

    def quick_call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        if self in called:
            return self.rewrite()(*arguments, **keywords)
        called.add(self)
        return call(self, *arguments, **keywords)

    interpreter.InterpretedFunction.__call__ = quick_call
