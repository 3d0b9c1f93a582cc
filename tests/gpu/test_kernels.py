"""Every kernel against its plain op."""

from dataclasses import replace

import pytest

from tests.gpu import draws
from tests.gpu.harness import INTERPRETED, NEEDS_KERNELS, assert_close, compare_ops, conversation, one_layer, open_tiny
from tests.support.reference import ReferenceBackend
from tests.support.specs import LAYER, RMS, SHARING_SPEC, SPECS, random_weights, rotary
from unstall.ir.ops import Attend, AttendLatent, Linear, LinearByHead, Modulate, Normalize
from unstall.ir.spec import Attention, GatedMlp, LatentAttention
from unstall.ir.step import Limits

pytestmark = NEEDS_KERNELS

LLAMA = one_layer(SPECS["grouped-rotary"])
PREFILL_THEN_DECODE = [(13, 2), (1, 1)]


def altered(**changes):
    return replace(LLAMA, layers=(replace(LLAMA.layers[0], **changes),))


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.parametrize("dtype", ["float32"] if INTERPRETED else ["float32", "bfloat16"])
def test_every_feature(name, dtype):
    spec = one_layer(SPECS[name])
    compare_ops(open_tiny(spec, dtype), conversation(spec, *PREFILL_THEN_DECODE))


def test_shared_keys_and_the_layers_embeddings():
    steps = conversation(SHARING_SPEC, *PREFILL_THEN_DECODE)
    compare_ops(open_tiny(SHARING_SPEC), steps, only=Attend | Modulate | Normalize)


def test_layers_that_share_keys_run_on_the_draws_of_a_prompt():
    step = next(conversation(SHARING_SPEC, (13, 2)))
    reference = ReferenceBackend(SHARING_SPEC, random_weights(SHARING_SPEC), Limits(16, 8, 64, 64))
    for ours, wanted in zip(
        *(each.submit(step).result() for each in (open_tiny(SHARING_SPEC), reference)), strict=True
    ):
        assert_close(ours.logits, wanted.logits, 1e-4, "logits")


@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("dtype", ["bfloat16"] if INTERPRETED else ["float16", "bfloat16"])  # each has its own PTX
def test_every_encoding(quantize, dtype):
    spec = altered(mlp=GatedMlp(336, "silu", bias=True))
    compare_ops(open_tiny(spec, dtype, quantize), conversation(spec, (17,), (1,)))


@pytest.mark.parametrize(("name", "quantize"), [("parallel-partial-rotary", None), ("grouped-rotary", "int4")])
def test_matmuls_through_cublas(name, quantize, monkeypatch):
    monkeypatch.setattr("unstall.backends.traits.torch_tensors.DECODED_VALUES", 200 * 64)
    monkeypatch.setattr("unstall.backends.torch.kernels.tilings.prefers_cublas", lambda *_: True)
    spec = replace(one_layer(SPECS[name]), width=96)  # wide enough that a matrix is decoded in two runs
    compare_ops(open_tiny(spec, "float16", quantize), conversation(spec, (3,)))


def test_a_scaled_branch_through_cublas(monkeypatch):
    monkeypatch.setattr("unstall.backends.torch.kernels.tilings.prefers_cublas", lambda *_: True)
    spec = altered(branch_scale=0.6)
    compare_ops(open_tiny(spec, "float16"), conversation(spec, (3,)))


def test_a_soft_cap_inside_a_layer_is_kept_where_cublas_is_preferred(monkeypatch):
    monkeypatch.setattr("unstall.backends.torch.kernels.tilings.prefers_cublas", lambda *_: True)
    backend = open_tiny(LLAMA, "float16")
    config = backend.state.config
    capped = tuple(replace(op, soft_cap=0.5) if isinstance(op, Linear) else op for op in config.program.ops)
    backend.state.config = replace(config, program=replace(config.program, ops=capped))
    compare_ops(backend, conversation(LLAMA, (3,)), only=Linear)


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_matmuls_shared_among_programs(quantize, monkeypatch):
    from unstall.backends.torch.kernels import tilings

    monkeypatch.setattr(tilings, "tile_matmul", lambda *_, **__: tilings.MatmulTiling(4, 128, 128, 1, 3, 4, 2, 256))
    spec = replace(altered(mlp=GatedMlp(650, "gelu")), width=300)
    compare_ops(open_tiny(spec, "float16", quantize), conversation(spec, (3,)))


ATTENTIONS = {
    "split-keys": (Attention(2, 1, 16, 0.25, rotary(16), gate="element", sinks=True), [(300, 1), (1, 1), (3, 1)]),
    "split-window": (Attention(1, 1, 16, 0.25, window=150), [(280,), (1,), (2,)]),
    "many-heads": (Attention(19, 1, 16, 0.25, rotary(8), head_norm=LAYER), [(1, 9), (2, 1), (1, 1)]),
    "wide-heads": (Attention(2, 1, 256, 0.06, rotary(256), soft_cap=50.0), [(40,), (18,), (1,)]),
    "widest-heads": (Attention(2, 1, 512, 0.04, rotary(512), value_epsilon=1e-6), [(40,), (3,), (1,)]),
    "two-tiles": (Attention(1, 1, 16, 0.25), [(5,), (130,)]),
}


@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_shapes(name):
    attention, turns = ATTENTIONS[name]
    spec = altered(mixer=attention)
    compare_ops(open_tiny(spec, "float16"), conversation(spec, *turns), only=Attend, skip=1)


def test_latent_attention_with_its_keys_shared_among_programs():
    spec = altered(mixer=LatentAttention(3, 32, 16, 16, 0.2, rotary(8), RMS, neighbours=False))
    compare_ops(open_tiny(spec, "float16"), conversation(spec, (150, 1), (1, 1), (7, 0)), only=AttendLatent, skip=1)


WITH_CODES = {
    "split-keys": ("float16", *ATTENTIONS["split-keys"]),
    "runs-of-80": ("bfloat16", Attention(3, 3, 80, 0.1, rotary(20), window=9, soft_cap=2.0), [(20,), (3,), (1,)]),
    "runs-of-7": ("float16", Attention(1, 1, 7, 0.3, value_epsilon=1e-3), [(2,), (3,), (1,)]),
    "latents": ("float16", LatentAttention(3, 40, 16, 16, 0.2, rotary(6), RMS), [(70, 1), (1, 1), (3, 0)]),
}


@pytest.mark.parametrize("name", WITH_CODES)
def test_an_8_bit_cache(name):
    dtype, mixer, turns = WITH_CODES[name]
    spec = altered(mixer=mixer)
    backend = open_tiny(spec, dtype, kv_cache="int8")
    compare_ops(backend, conversation(spec, *turns), only=Attend | AttendLatent, skip=1)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_quantised_matmuls_by_head(quantize):
    spec = altered(mixer=LatentAttention(2, 160, 20, 12, 0.2, rotary(8), RMS))
    compare_ops(open_tiny(spec, "float16", quantize), conversation(spec, (3,)), only=LinearByHead)


@pytest.mark.parametrize("name", draws.BATCHES)
def test_sampler(name):
    backend = open_tiny(draws.SPEC)
    for seed in range(2 if name == "adjusted" or not INTERPRETED else 1):  # a second step finds what the first left
        draws.compare_draws(backend, draws.BATCHES[name], seed)
