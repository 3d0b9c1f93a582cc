"""The set `amx` gives the bits of `avx512vnni`, and shares a process with others."""

import errno

import numpy as np
import pytest

from tests.native import test_float_scales, test_gguf_blocks
from tests.native.probes import feed, open_ops, outputs
from tests.native.test_host import run_python
from tests.native.test_matrices import normal
from tests.support.quantised import CodesSource, random_codes
from unstall import _native
from unstall.backends import native
from unstall.core.errors import UnstallWarning, UnsupportedError
from unstall.ir.encodings import INT4, INT6, INT8, ROTATED8
from unstall.ir.operands import Buffer, Matrix
from unstall.ir.ops import Linear

OWN = [INT4, INT6, ROTATED8, INT8]
here = pytest.mark.skipif("amx" not in _native.instruction_sets(), reason="needs AMX")


def random_weight(encoding, rows, columns, seed):
    if encoding in OWN:
        return normal(rows, columns, seed=seed)
    if encoding in test_gguf_blocks.FACTORS:
        return test_gguf_blocks.FileMatrix.random(encoding, rows, columns + -columns % encoding.span, seed)
    return CodesSource(random_codes(encoding, rows, columns, seed))


@pytest.mark.amx
@pytest.mark.parametrize(
    "encoding", [*OWN, *test_gguf_blocks.FACTORS, *test_float_scales.ENCODINGS], ids=lambda encoding: encoding.name
)
def test_same_bits_as_vectors(encoding, kernels, monkeypatch):
    """Panels have odd numbers of blocks, down to one, and the steps end in tiles of every height."""
    for columns, chunks in [(288, [13, 16, 17, 19, 21, 23, 25, 27]), (480, [9, 12, 110]), (20, [10, 15, 33])]:
        values = {name: random_weight(encoding, 40, columns, seed) for seed, name in enumerate(("weight", "gate"))}
        shape = values["weight"].shape
        inputs = normal(sum(chunks), shape[1]) * np.exp(2 * normal(sum(chunks), 1))
        inputs[1], inputs[2], inputs[3], inputs[4, 7] = 0, 1, -1, np.nan
        source, out = Buffer("source", shape[1]), Buffer("out", 40)
        weight, gate = (Matrix(name, *shape, encoding) for name in values)
        ops = [feed(source, inputs), Linear(out, source, weight, gate=gate, activation="silu")]
        results = []
        for name in (kernels, "avx512vnni"):
            monkeypatch.setenv("UNSTALL_ISA", name)
            results.append(outputs(open_ops(ops, {**values, "embedding": inputs}), chunks))
        assert np.isfinite(results[0]).all(1).sum() == len(inputs) - 1
        np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(("code", "cure"), [(errno.ENOSPC, "sigaltstack"), (errno.EPERM, "arch_prctl")])
def test_a_refusal_is_explained(code, cure, monkeypatch):
    monkeypatch.setattr(_native, "instruction_sets", lambda: ["amx", "avx512vnni"])
    monkeypatch.setattr(_native, "request_amx", lambda: code)
    monkeypatch.delenv("UNSTALL_ISA", raising=False)
    with pytest.warns(UnstallWarning, match=cure):
        assert native.instruction_set() == "avx512vnni"
    monkeypatch.setenv("UNSTALL_ISA", "AMX")
    with pytest.raises(UnsupportedError, match=cure):
        native.instruction_set()


@here
def test_a_small_signal_stack_costs_only_amx_and_another_set_leaves_it_possible():
    code = """
import ctypes, warnings
os.environ["UNSTALL_ISA"] = "avx512vnni"
open_model(SPEC, WEIGHTS)
del os.environ["UNSTALL_ISA"]
stack = ctypes.create_string_buffer(8192)
assert ctypes.CDLL(None).sigaltstack((ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack)), None) == 0
with pytest.warns(UnstallWarning, match="signal stack"):
    backend = open_model(SPEC, WEIGHTS, "int4")
assert np.isfinite(logits(backend, ([5] * 20, 0, [0]))).all()
print(backend.placement.parts[0].kernels)
"""
    assert run_python(code) == "avx512vnni"


@here
@pytest.mark.parametrize("theirs", [bytes(64), bytes([1, *[0] * 15, 8, *[0] * 31, 3, *[0] * 15])], ids=["none", "some"])
def test_a_threads_shapes_are_left_as_found_and_a_forked_child_needs_none(theirs):
    """The two functions are `ldtilecfg (%rdi); ret` and `sttilecfg (%rdi); ret`."""
    code = f"""
import ctypes
os.environ["UNSTALL_ISA"] = "amx"
page = mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
page.write(bytes.fromhex("c4e2784907c3 c4e2794907c3"))
start = ctypes.addressof(ctypes.c_char.from_buffer(page))
set_shapes, get_shapes = (ctypes.CFUNCTYPE(None, ctypes.c_char_p)(start + at) for at in (0, 6))
backend, prompt = open_model(SPEC, WEIGHTS, "int4", threads=1), ([5] * 20, 0, [0])
wanted = logits(backend, prompt)
set_shapes({theirs!r})
assert (logits(backend, prompt) == wanted).all()
get_shapes(found := ctypes.create_string_buffer(64))
assert found.raw == {theirs!r}
if (child := os.fork()) == 0:
    os._exit(int((logits(backend, prompt) != wanted).any()))
assert os.waitpid(child, 0)[1] == 0
"""
    run_python(code)
