"""Each kind of code and of scale, folded norms and 8-bit prefill, compiled for each GPU with none present."""

import re
from itertools import product

import pytest

pytest.importorskip("triton")

from tests.gpu.blocks import encodings
from tests.gpu.no_gpu import GPUS
from tests.gpu.test_compile import FROM_80, LLAMA, check_matmuls, gguf_matmuls, launches, spills
from tests.support.matrix import FULL_MATRIX, cases
from unstall.ir.encodings import IQ4_NL, IQ4_XS, NVFP4, Q2_K, Q3_K, Q4_1, Q5_1, fp8, integers, nf4
from unstall.ir.ops import Embed, Linear

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::unstall.core.errors.UnstallWarning")]

PERMUTED = integers(8, 64, zero_point=True, permuted=True)
MODELS = {
    "gguf": encodings(IQ4_NL, Q5_1, q=Q2_K, k=Q2_K, v=Q2_K, out=Q4_1, gate=IQ4_XS, up=IQ4_XS, down=Q3_K),
    "safetensors": encodings(
        NVFP4, integers(4, 32), q=fp8(), k=nf4(), v=NVFP4, out=integers(4, 128, True),
        gate=PERMUTED, up=PERMUTED, down=integers(4, 128),
    ),
}  # fmt: skip


def check_loop(kernel):
    constants = kernel.constants
    weights = constants["BLOCK_N"] * constants["BLOCK_K"] * (1 if "gate" in constants else 2) / kernel.threads
    assert not any(re.search(r"\bSTS\b", text) for text in kernel.loop), "weights pass through shared memory twice"
    assert 16 * kernel.loop_loads.count(16) >= weights * (constants["BITS"] // 2) / 4, "narrow loads"
    assert len(kernel.loop) / weights < 5.5, constants["LAYOUT"]


def test_a_table_is_read_from_registers():
    (kernel,) = gguf_matmuls(launches(86, LLAMA, None, stored={"layers.0.out": nf4()}, only=Linear))
    assert not kernel.spilled_bytes
    check_loop(kernel)


if FULL_MATRIX:

    @pytest.mark.parametrize(("capability", "name"), list(product(GPUS, MODELS)))
    def test_decode(capability, name):
        dtype = "float16" if capability == 80 else None
        kernels = launches(capability, LLAMA, None, dtype=dtype, stored=MODELS[name], only=Embed | Linear)
        assert len(gguf_matmuls(kernels)) == {"gguf": 5, "safetensors": 7}[name] and not spills(kernels)
        for kernel in gguf_matmuls(kernels) if capability >= 80 else ():
            check_loop(kernel)

    @pytest.mark.parametrize(("capability", "name", "new"), list(product([86, 90], MODELS, [16, 128])))
    def test_more_rows(capability, name, new):
        kernels = launches(capability, LLAMA, None, new=new, stored=MODELS[name], only=Linear)
        check_matmuls(kernels, {"gguf": 5, "safetensors": 7}[name])

    @pytest.mark.parametrize("capability", FROM_80)
    def test_folding_norms_adds_nothing_to_a_loop(capability, monkeypatch):
        loops, norms = [], []
        for switch in "01":
            monkeypatch.setenv("UNSTALL_FOLD_NORMS", switch)
            kernels = launches(capability, LLAMA, "int4", only=Linear)
            loops.append([len(kernel.loop) for kernel in kernels if kernel.name == "matmul"])
            norms.append([kernel.name for kernel in kernels].count("normalize"))
            assert not spills(kernels)
        assert loops[1] == pytest.approx(loops[0], rel=0.02) and norms == [3, 2]


@pytest.mark.parametrize(
    ("capability", "name"), cases([(86, "int4")], [*product(FROM_80, ["int4"]), *product([86, 90], MODELS)])
)
def test_int8_prefill_is_on_the_8_bit_instructions(capability, name, monkeypatch):
    monkeypatch.setenv("UNSTALL_INT8_PREFILL", "1")
    quantize = None if name in MODELS else name
    kernels = launches(capability, LLAMA, quantize, new=512, stored=MODELS.get(name), only=Linear)
    assert [kernel.name for kernel in kernels].count("matmul") == 1 and not spills(kernels)  # the head
    products = {kernel for kernel in kernels if kernel.name == "matmul_int8"}
    assert products
    for kernel in products:
        instructions = set(re.findall(r"\b[A-Z]+MMA\b", " ".join(kernel.loop)))
        assert instructions == {"IGMMA" if capability == 90 else "IMMA"} and set(kernel.loop_loads) == {16}
