"""Published mixtures' kernels, compiled for each GPU with none present."""

import re
from itertools import product

import pytest

pytest.importorskip("triton")

from tests.gpu.mixtures import MIXTURES, stored_in
from tests.gpu.no_gpu import GPUS
from tests.gpu.test_compile import check_unpacking, launches, spills
from tests.support.matrix import FULL_MATRIX, cases
from unstall.ir.encodings import IQ4_XS, MXFP4, NVFP4, Q3_K, Q4_0, Q4_K, Q5_0, Q5_K, Q6_K, Q8_0, fp8, integers
from unstall.ir.ops import Experts, Route

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::unstall.core.errors.UnstallWarning")]

IMPORTED = {encoding.name: encoding for encoding in (Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, MXFP4)}
OTHERS = {each.name: each for each in (IQ4_XS, Q3_K, NVFP4, fp8(), integers(4, 128, True, permuted=True))}
QWEN, STEPS = "Qwen3-30B-A3B", (1, 16, 512)


def kernels_of(capability, name, encoding, tokens):
    quantize, dtype = encoding if encoding in ("int8", "int4") else None, encoding if encoding == "float32" else None
    stored = stored_in(IMPORTED[encoding]) if encoding in IMPORTED else None
    return launches(capability, MIXTURES[name], quantize, new=tokens, dtype=dtype, stored=stored, only=Route | Experts)


@pytest.mark.parametrize(
    ("capability", "name", "encoding", "tokens"),
    cases(
        [(86, QWEN, "int4", 1), (90, "gpt-oss-20b", "mxfp4", 16), (86, "DeepSeek-V3", "q4_k", 512)],
        [
            *product(GPUS, [QWEN], [None, "int8", "int4", "q4_k", "q6_k"], STEPS),
            *product(GPUS, ["gpt-oss-20b"], ["mxfp4"], STEPS),
            *product([86], [QWEN], [*IMPORTED, "float32"], STEPS),
            *product([90], MIXTURES, ["int4"], [1, 512]),
        ],
    ),
)
def test_experts(capability, name, encoding, tokens):
    kernels = kernels_of(capability, name, encoding, tokens)
    assert not spills(kernels)
    names, products = [kernel.name for kernel in kernels], ["multiply_experts"] * 2
    routing = ["route"] if tokens <= 16 else ["matmul", *["normalize"] * (encoding != "float32"), "route"]
    if MIXTURES[name].layers[0].mlp.shared_gate:  # which is a router too
        routing *= 2
    routed = routing + (products if tokens == 1 else ["group_choices", *products, "sum_choices"])
    assert names[: len(routed)] == routed
    assert not any(kernel.uses_tensor_cores for kernel in kernels[: len(routing)] if capability >= 80)
    for kernel in kernels[len(routing) : len(routed)] if capability >= 80 and encoding != "float32" else ():
        if kernel.name == "multiply_experts":
            assert kernel.programs >= GPUS[capability][0], "some multiprocessors have no work"
            assert 16 in kernel.loop_loads and not any(re.search(r"\bSTS\b", text) for text in kernel.loop)
            if tokens == 1 and encoding in IMPORTED and encoding != "q8_0":
                check_unpacking(kernel)


if FULL_MATRIX:

    @pytest.mark.parametrize(("capability", "encoding", "tokens"), list(product([86, 90], OTHERS, [1, 512])))
    def test_other_kinds_of_code_and_permuted_columns(capability, encoding, tokens):
        stored = stored_in(OTHERS[encoding])
        kernels = launches(capability, MIXTURES[QWEN], None, new=tokens, stored=stored, only=Experts)
        assert not spills(kernels)
        assert [kernel.name for kernel in kernels].count("permute_inputs") == 2 * OTHERS[encoding].permuted
        assert [kernel.uses_tensor_cores for kernel in kernels if kernel.name == "multiply_experts"] == [True] * 2


def test_steps_of_any_length_share_a_few_kernels():
    kernels = {
        (kernel.name, kernel.binary)
        for tokens in (1, 2, 3, 8, 16, 17, 200, 512, 513, 900)
        for kernel in launches(86, MIXTURES[QWEN], "int4", new=tokens, only=Route | Experts)
    }
    assert len(kernels) <= 13 and [name for name, _ in kernels].count("multiply_experts") == 6
