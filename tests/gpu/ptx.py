"""The few PTX instructions that the kernels write by hand, evaluated in NumPy, as Triton's interpreter cannot."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np

_PAIRS = {"bf16x2": ml_dtypes.bfloat16, "f16x2": np.float16}


def evaluate(code, *operands):
    """The operands and the result are arrays of 32-bit registers."""
    registers = {f"${index}": operand for index, operand in enumerate(operands, 1)}
    for instruction in code.strip("{ }").split(";")[:-1]:
        name, target, *sources = instruction.replace(",", "").split()
        if name != ".reg":
            values = [registers[x] if x in registers else np.uint32([int(x, 0)]) for x in sources]
            registers[target] = _run(name.split("."), *np.broadcast_arrays(*values))
    return registers["$0"]


def _run(name, *values):
    match name, values:
        case ["mov", "b32"], [a]:
            return a
        case ["shr", "u32"], [a, b]:
            return a >> b
        case ["and", "b32"], [a, b]:
            return a & b
        case ["lop3", "b32"], [a, b, c, table]:
            rows = [row for row in range(8) if table[0] >> row & 1]
            return sum((a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) for row in rows)
        case ["prmt", "b32"], [a, b, choice]:
            picks = np.stack([choice >> shift & 15 for shift in (0, 4, 8, 12)], 1)  # past 7 they would copy a sign
            picked = np.take_along_axis(np.stack([a, b], 1).view(np.uint8), picks, 1)
            return picked.ravel().view(np.uint32)
        case ["cvt", "rn", kind, "f32"], [upper, lower]:
            return np.stack([lower, upper], 1).view(np.float32).astype(_PAIRS[kind]).ravel().view(np.uint32)
        case ["fma", "rn", kind], _:
            a, b, c = (x.copy().view(_PAIRS[kind]).astype(float) for x in values)
            return (a * b + c).astype(_PAIRS[kind]).view(np.uint32)
    raise NotImplementedError(name)


def run_as_on_a_gpu(backend, monkeypatch):
    """Make the interpreter take the paths that hold inline PTX."""
    from triton.runtime import interpreter

    def create_inline_asm(builder, code, constraints, values, types, pure, pack):
        result = evaluate(code, *(np.ascontiguousarray(value.data).ravel().view(np.uint32) for value in values))
        kind = types[0].scalar
        data = result.copy().view(interpreter._get_np_dtype(kind)).reshape(values[0].data.shape)
        return SimpleNamespace(get_result=lambda index: interpreter.TensorHandle(data, kind))

    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_inline_asm", create_inline_asm)
    backend.ops._packed = True
