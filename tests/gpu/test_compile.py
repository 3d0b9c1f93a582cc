"""The real step at real shapes, compiled for each GPU with none present.

Triton itself refuses a kernel that needs more shared memory than the GPU has.
"""

import re
from dataclasses import replace
from itertools import product

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.errors import OutOfResources

from benchmarks.gpu.models import REAL, random_weights
from tests.gpu.blocks import EVERY_ENCODING, predicted
from tests.gpu.harness import one_layer
from tests.gpu.hybrids import PUBLISHED
from tests.gpu.no_gpu import GPUS, DeviceOnly, HostTensor, pretend
from tests.support.matrix import FULL_MATRIX, cases
from tests.support.opening import open_whole
from tests.support.specs import RMS, SHARING_SPEC, make_step, rotary
from unstall.backends.torch.inputs import Stager
from unstall.backends.torch.kernels import TritonOps, tilings
from unstall.ir.encodings import MXFP4, Q4_0, Q4_K, Q8_0
from unstall.ir.ops import Attend, AttendLatent, Convolve, Linear, LinearByHead, Modulate, Recur
from unstall.ir.sampling import Sampling
from unstall.ir.spec import Attention, LatentAttention, LayerEmbedding
from unstall.placement.settings import BackendSettings

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::unstall.core.errors.UnstallWarning")]

LLAMA = REAL["Llama-7B"].spec
ENCODINGS = (None, "int8", "int4")
FROM_80 = [capability for capability in GPUS if capability >= 80]


def launches(capability, spec, quantize, batch=1, new=1, dtype=None, sampling=None, stored=None, only=None, **more):
    spec, dtype = one_layer(spec), dtype or ("bfloat16" if capability >= 80 else "float16")
    step = make_step(*[([1] * new, 100, range(64))] * batch, last_only=True, sampling=sampling)
    with pretend(capability) as driver:
        settings = BackendSettings(dtype, spec.context, quantize, dtype, "meta", cache_tokens=1024, **more)
        backend = open_whole("torch", spec, random_weights(spec, "meta"), replace(settings, stored=stored or {}))
        inputs = Stager(backend.state).stage(step, backend.ops.static_lengths)
        with DeviceOnly():
            if only is None:
                backend.execute(inputs)
            for op in backend.state.config.program.ops:
                if isinstance(op, only or ()):
                    backend.ops.run(op, inputs)
    return driver.launches


def check_decode(kernels):
    for kernel in dict.fromkeys(kernels):
        assert kernel.spilled_bytes == 0, f"{kernel.name} spills"
        if kernel.name == "matmul":
            # int4's scales and a lone row of activations are too small to give each thread 16 bytes.
            tile = kernel.constants["BLOCK_N"] * kernel.constants["BLOCK_K"] * kernel.constants["BITS"] // 8
            wide = 16 * kernel.loop_loads.count(16)
            narrow = sum(kernel.loop_loads) - wide
            assert narrow < tile / kernel.threads <= wide, f"narrow loads: {kernel.loop_loads}"


def check_matmuls(kernels, count):
    """A layer's are on tensor cores, and their loops all but never go to memory for want of a register."""
    matmuls = [kernel for kernel in kernels if kernel.name == "matmul"]
    assert len(matmuls) == count
    for kernel in dict.fromkeys(matmuls):
        spilling = sum(bool(re.search(r"\b(LDL|STL)\b", text)) for text in kernel.loop) if kernel.spilled_bytes else 0
        assert spilling < 0.03 * len(kernel.loop), f"spills in the loop of {kernel.constants}"


def check_attention(kernels, new, on_tensor_cores=True):
    """One token stores its own key as it attends."""
    attention = [kernel for kernel in kernels if kernel.name in ("store_keys", "attend")]
    assert [kernel.name for kernel in attention] == ["store_keys"] * (new > 1) + ["attend"]
    assert attention[-1].uses_tensor_cores == on_tensor_cores


@pytest.mark.parametrize(
    ("capability", "name", "quantize"),
    cases(
        [
            *product([86], ["Llama-7B"], ENCODINGS),
            (75, "Llama-7B", "int4"),
            (90, "Llama-7B", "int4"),
            (86, "Falcon-7B", "int8"),
            (86, "Llama-1B", None),
            (90, "StarCoder-15B", None),
            (86, "Replit-3B", None),
        ],
        [*product(GPUS, REAL, [None]), *product(GPUS, ["Llama-7B"], ENCODINGS), *product(FROM_80, REAL, ENCODINGS)],
    ),
)
def test_decode(capability, name, quantize):
    kernels = launches(capability, REAL[name].spec, quantize, REAL[name].batch)
    assert [kernel.name for kernel in kernels].count("attend") == 1
    if capability >= 80:
        check_attention(kernels, 1)
        check_decode(kernels)
        # Outside the layer: the tokens, one or two embeddings, three for the head and two for the sampler.
        assert len(kernels) - 7 - REAL[name].spec.embedding.learned_positions <= 7


def test_every_kernel_asks_for_fused_multiplies_and_adds():
    assert [kernel.name for kernel in launches(86, LLAMA, "int4") if not kernel.fuses] == []


@pytest.mark.parametrize(
    ("capability", "quantize"), cases([(86, "int4")], [*product(GPUS, ["int4"]), *product([86, 90], ENCODINGS)])
)
def test_prefill_and_the_whole_sampler(capability, quantize):
    kernels = launches(capability, LLAMA, quantize, new=512, sampling=Sampling(0.7, 40, 0.9, 0.1, 0.9, 1.2))
    assert {"count_history", "narrow"} <= {kernel.name for kernel in kernels}
    if capability >= 80:
        check_attention(kernels, 512)
        check_matmuls(kernels, 5 if quantize else 1)  # cuBLAS has all but the head of a model in floats


@pytest.mark.parametrize("capability", cases([86], GPUS))
def test_a_long_prefill_decodes_the_weights_for_cublas(capability):
    names = [kernel.name for kernel in launches(capability, LLAMA, "int4", new=900)]
    assert "decode_rows" in names and names.count("matmul") == 1


@pytest.mark.parametrize(
    ("capability", "quantize", "batch"),
    cases(
        [(90, "int8", 16), (86, "int8", 128)],
        # The least shared memory, and other tensor-core instructions.
        [*product([86, 90], ENCODINGS, [16, 64]), *product([86, 90], ["int8", "int4"], [128])],
    ),
)
def test_larger_batches(capability, quantize, batch):
    kernels = launches(capability, LLAMA, quantize, batch, dtype="float16")
    check_matmuls(kernels, 5)
    if batch == 16:
        check_decode(kernels)


@pytest.mark.parametrize(
    ("capability", "name", "new"),
    cases(
        [(86, "Replit-3B", 512), (90, "StarCoder-15B", 4)],
        product([86, 90], ["Replit-3B", "StarCoder-15B", "Falcon-7B"], [512, 4]),
    ),
)
def test_prefill_and_drafts_with_other_heads(capability, name, new):
    check_attention(launches(capability, REAL[name].spec, None, new=new), new)


@pytest.mark.parametrize(
    ("capability", "dtype", "new"),
    # sm_80 has more shared memory than sm_86, and so deeper pipelines.
    cases([(86, "bfloat16", 512)], product([86, 80], ["bfloat16", "float32"], [1, 512])),
)
def test_the_widest_heads_fit_shared_memory(capability, dtype, new):
    attention = Attention(8, 4, 256, 0.06, rotary(256), window=512, soft_cap=50.0, head_norm=RMS)
    spec = replace(LLAMA, layers=(replace(LLAMA.layers[0], mixer=attention),))
    check_attention(launches(capability, spec, None, new=new, dtype=dtype), new, dtype != "float32")


@pytest.mark.parametrize(
    ("capability", "dtype", "step"),
    cases(
        [(75, "float16", "prefill"), (86, "bfloat16", "decode"), (75, "float32", "shared")],
        [*product(GPUS, ["float16", "float32"], ["prefill", "decode", "shared"])],
    ),
)
def test_heads_of_512_fit_shared_memory(capability, dtype, step):
    attention = Attention(8, 1, 512, 1.0, rotary(512), head_norm=RMS, value_epsilon=1e-6)
    mixer = replace(attention, shares=0) if step == "shared" else attention
    layer = replace(SHARING_SPEC.layers[0], mixer=mixer, embedding=LayerEmbedding(256, 35, "gelu_tanh"))
    spec, new = replace(SHARING_SPEC, layers=(layer,), context=1024), 512 if step == "prefill" else 1
    kernels = launches(capability, spec, None, new=new, dtype=dtype, only=Attend | Modulate)
    assert [kernel.name for kernel in kernels] == ["store_keys"] * (new > 1) + ["attend", "modulate"]
    if capability >= 80 and dtype != "float32":
        check_attention(kernels, new)
        assert not any(kernel.spilled_bytes for kernel in kernels)


@pytest.mark.parametrize(
    ("capability", "dtype", "quantize", "new"),
    cases(
        [(86, "bfloat16", "int4", 1), (86, "float16", None, 512), (75, "float32", None, 1)],
        [*product(GPUS, ["float16"], [None, "int4", "gguf"], [1, 512]), *product(GPUS, ["float32"], [None], [1, 512])],
    ),
)
def test_latent_attention_fits_shared_memory(capability, dtype, quantize, new):
    attention = LatentAttention(20, 512, 192, 256, 0.06, rotary(64), RMS, 768)  # GLM-4.7-Flash's
    spec = replace(LLAMA, layers=(replace(LLAMA.layers[0], mixer=attention),))
    stored = {"layers.0.key_up": Q8_0, "layers.0.value_up": Q4_K} if quantize == "gguf" else None
    quantize = None if stored else quantize
    kernels = launches(
        capability, spec, quantize, new=new, dtype=dtype, stored=stored, only=LinearByHead | AttendLatent
    )
    print({kernel.name: (kernel.registers, kernel.spilled_bytes) for kernel in kernels})
    assert [kernel.name for kernel in kernels] == [
        "matmul_by_head",
        "store_latents",
        "attend_latents",
        "matmul_by_head",
    ]
    if capability >= 80 and dtype != "float32":
        assert [kernel.uses_tensor_cores for kernel in kernels] == [True, False, True, True]
        assert not any(kernel.spilled_bytes for kernel in kernels)


CODED_MIXERS = {
    "64": Attention(32, 32, 64, 0.1, rotary(64)),
    "80": Attention(32, 32, 80, 0.1, rotary(32)),
    "128": Attention(32, 8, 128, 0.1, rotary(128), head_norm=RMS),
    "256": Attention(8, 4, 256, 0.06, rotary(256), window=512, soft_cap=50.0, head_norm=RMS),
    "512": Attention(8, 1, 512, 1.0, rotary(512), head_norm=RMS, value_epsilon=1e-6),
    "latent": LatentAttention(20, 512, 192, 256, 0.06, rotary(64), RMS, 768),
}


@pytest.mark.parametrize(
    ("capability", "dtype", "name", "new"),
    cases(
        [(90, "bfloat16", "128", 1), (86, "float16", "64", 512)],
        [
            *product([75, 86, 90], ["float16"], CODED_MIXERS, [1, 512]),
            *product(FROM_80, ["bfloat16"], ["128"], [1, 512]),
        ],
    ),
)
def test_an_8_bit_cache(capability, dtype, name, new):
    spec = replace(LLAMA, layers=(replace(LLAMA.layers[0], mixer=CODED_MIXERS[name]),))
    kernels = launches(capability, spec, None, new=new, dtype=dtype, only=Attend | AttendLatent, kv_cache="int8")
    assert kernels[-1].name == ("attend_latents" if name == "latent" else "attend")
    if capability >= 80:
        # Rotating 64 queries of 128 values overflows the registers a little, once, before the loop.
        allowed = 192 if (name, new) == ("128", 512) else 0
        assert kernels[-1].uses_tensor_cores and sum(kernel.spilled_bytes for kernel in kernels) <= allowed
        assert not any(re.search(r"\b(LDL|STL)\b", text) for text in kernels[-1].loop), "the loop spills"
        conversions = [text for text in kernels[-1].loop if re.search(r"\bI2FP?\b", text)]
        assert not conversions, "codes become floats at a quarter of the speed"


def gguf_matmuls(kernels):
    return [
        kernel
        for kernel in dict.fromkeys(kernels)
        if kernel.name == "matmul" and kernel.constants["LAYOUT"].startswith("planes")
    ]


def spills(kernels):
    """Attention is left to `check_decode`, as it does spill before sm_80."""
    return [kernel.name for kernel in dict.fromkeys(kernels) if kernel.name != "attend" and kernel.spilled_bytes]


def check_unpacking(kernel):
    constants = kernel.constants
    weights = constants["BLOCK_N"] * constants["BLOCK_K"] * (1 if "gate" in constants else 2) / kernel.threads
    assert not any(re.search(r"\bSTS\b", text) for text in kernel.loop), "weights pass through shared memory twice"
    assert 16 * kernel.loop_loads.count(16) >= weights * (1 if constants["BITS"] == 8 else 0.5), "narrow loads"
    # int4's loop, which an H100 has timed, has 3 to 3.3 instructions for a weight of 4.5 bits.
    assert len(kernel.loop) / weights < 0.97 * (constants["BITS"] + 0.5)


@pytest.mark.parametrize("capability", cases([86], [75, *FROM_80]))
def test_decode_with_ggufs_encodings(capability):
    kernels = launches(capability, LLAMA, None, dtype="float16" if capability == 80 else None, stored=EVERY_ENCODING)
    assert len(gguf_matmuls(kernels)) == 6 and not spills(kernels)
    norms = 3 if capability > 80 else 4  # Q, K and V share one, and in bfloat16 the MLP's is folded
    assert [kernel.name for kernel in kernels].count("normalize") == norms
    for kernel in gguf_matmuls(kernels) if capability >= 80 else ():
        check_unpacking(kernel)


# Before sm_80, longer steps go to cuBLAS.
@pytest.mark.parametrize(("capability", "new"), cases([(86, 1)], [(75, 1), *product(FROM_80, [1, 16, 128])]))
def test_mxfp4_at_a_width_that_is_not_whole_spans(capability, new):
    stored = dict.fromkeys(("layers.0.gate", "layers.0.up"), MXFP4)
    kernels = launches(capability, replace(LLAMA, width=2880), None, new=new, stored=stored, only=Linear)
    (kernel,) = [kernel for kernel in kernels if kernel.name == "matmul" and "e2m1" in kernel.constants["LAYOUT"]]
    assert new > 1 or not kernel.spilled_bytes
    if capability >= 80:
        check_matmuls([kernel], 1)
        assert not any(re.search(r"\bSTS\b", text) for text in kernel.loop), "weights pass through shared memory twice"
    if capability >= 80 and new == 1:
        check_unpacking(kernel)


def test_prefill_with_ggufs_encodings_is_on_tensor_cores():
    stored = EVERY_ENCODING if FULL_MATRIX else dict.fromkeys(("layers.0.out", "layers.0.down"), Q4_K)
    matmuls = gguf_matmuls(launches(86, LLAMA, None, new=128, stored=stored))
    assert matmuls and all(kernel.uses_tensor_cores for kernel in matmuls)
    assert "decode_rows" in {kernel.name for kernel in launches(86, LLAMA, None, new=512, stored=stored)}


@pytest.mark.parametrize(
    ("capability", "new", "encoding"),
    cases([(86, 1, Q4_0)], [(75, 1, Q4_0), (90, 1, Q4_K), (86, 1, None), (86, 128, Q4_0)]),
)
def test_sparse_mlps(capability, new, encoding):
    stored = {f"layers.0.{name}": encoding for name in ("gate", "up", "down_t") if encoding}
    kernels = launches(capability, predicted(LLAMA), None, new=new, stored=stored)
    names = [kernel.name for kernel in kernels]
    assert (names.count("list_neurons"), names.count("matmul_down")) == (3 if new == 1 else 0, 1)
    assert new > 1 or not spills(kernels)


@pytest.mark.parametrize(
    ("capability", "name", "batch", "new"),
    cases(
        [(90, "Qwen3.5-0.8B", 1, 1), (86, "Qwen3.5-27B", 1, 512), (86, "granite-4.0-h-micro", 16, 1)],
        [*product(GPUS, PUBLISHED, [1], [1, 512]), *product(GPUS, PUBLISHED, [16], [1])],
    ),
)
def test_recurrent_layers(capability, name, batch, new):
    """`pytest -rP` shows the registers."""
    kernels = launches(capability, PUBLISHED[name], None, batch, new, only=Convolve | Recur)
    print(capability, name, batch, new, {kernel.name: kernel.registers for kernel in kernels})
    assert len(kernels) == (1 if "LFM" in name else 3) and not spills(kernels)
    for kernel in kernels[1:2]:
        assert kernel.programs >= GPUS[capability][0], "some multiprocessors have no work"
        if capability >= 75:  # Triton's disassembler no longer reads sm_70
            # Only q, k and a few sums should change threads. The state would take 16 more, there and back.
            assert kernel.shared_stores <= (20 if kernel.threads > 32 else 12), "the state goes through shared memory"


def planted(monkeypatch, **changes):
    tile = tilings.tile_matmul
    monkeypatch.setattr(tilings, "tile_matmul", lambda *sizes, **kind: tile(*sizes, **kind)._replace(**changes))


def test_too_much_shared_memory_is_caught(monkeypatch):
    planted(monkeypatch, outputs=64, columns=256, slices=1, warps=4, stages=6)
    with pytest.raises(OutOfResources):
        launches(86, LLAMA, None)


def test_a_spill_is_caught(monkeypatch):
    launch = TritonOps._launch
    monkeypatch.setattr(
        TritonOps, "_launch", lambda *arguments, **constants: launch(*arguments, **constants | {"maxnreg": 32})
    )
    with pytest.raises(AssertionError, match="spills"):
        check_decode(launches(86, LLAMA, None))


def test_narrow_loads_are_caught():
    with pytest.raises(AssertionError, match="narrow loads"):
        check_decode(launches(86, replace(LLAMA, width=4098), None))


def test_a_host_tensor_is_caught(monkeypatch):
    monkeypatch.setattr(TritonOps, "begin", lambda self, inputs: inputs.tokens.add_(torch.ones(())))
    with pytest.raises(HostTensor):
        launches(86, LLAMA, None)
