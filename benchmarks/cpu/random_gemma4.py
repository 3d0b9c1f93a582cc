"""A Q4_K_M file of a Gemma 4's shape, made of random blocks.

python -m benchmarks.cpu.random_gemma4 VOCABULARY.gguf FILE.gguf
"""

import sys
from collections.abc import Iterator

import numpy as np
from gguf import GGMLQuantizationType as Kind

from benchmarks.cpu.random_gguf import Tensor, has_more_bits, write

# E2B, as its config.json has it. The layers from SHARING on read earlier ones' keys, and have MLPs twice as wide.
VOCABULARY, WIDTH, MLP_WIDTH, LAYERS, SHARING, HEADS, LAYER_WIDTH = 262144, 1536, 6144, 35, 15, 8, 256
NEAR_SIZE, FAR_SIZE, WINDOW = 256, 512, 512
SLIDES = [(layer + 1) % 5 != 0 for layer in range(LAYERS)]
MLP_WIDTHS = [MLP_WIDTH * (1 + (layer >= SHARING)) for layer in range(LAYERS)]


def settings() -> dict[str, object]:
    return {
        "block_count": LAYERS,
        "context_length": 131072,
        "embedding_length": WIDTH,
        "embedding_length_per_layer_input": LAYER_WIDTH,
        "feed_forward_length": MLP_WIDTHS,
        "final_logit_softcapping": 30.0,
        "attention.head_count": HEADS,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.shared_kv_layers": LAYERS - SHARING,
        "attention.sliding_window": WINDOW,
        "attention.sliding_window_pattern": SLIDES,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
        **{
            f"{key}{suffix}": size
            for key in ("attention.key_length", "attention.value_length", "rope.dimension_count")
            for suffix, size in (("", FAR_SIZE), ("_swa", NEAR_SIZE))
        },
    }


def tensors() -> Iterator[Tensor]:
    """Each with the type that llama-quantize gives it."""
    yield "token_embd", (VOCABULARY, WIDTH), Kind.Q6_K
    yield "per_layer_token_embd", (VOCABULARY, LAYERS * LAYER_WIDTH), Kind.Q6_K
    yield "per_layer_model_proj", (LAYERS * LAYER_WIDTH, WIDTH), Kind.BF16
    yield "per_layer_proj_norm", (LAYER_WIDTH,), Kind.F32
    yield "output_norm", (WIDTH,), Kind.F32
    yield "rope_freqs", (FAR_SIZE // 2,), Kind.F32
    for layer, (slides, neurons) in enumerate(zip(SLIDES, MLP_WIDTHS, strict=True)):
        size = NEAR_SIZE if slides else FAR_SIZE
        shapes = {
            **dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm"), (WIDTH,)),
            **dict.fromkeys(("attn_q_norm", "attn_k_norm"), (size,)),
            "attn_q": (HEADS * size, WIDTH),
            **dict.fromkeys(("attn_k", "attn_v"), (size, WIDTH)),  # the published files have these in every layer
            "attn_output": (WIDTH, HEADS * size),
            **dict.fromkeys(("ffn_gate", "ffn_up"), (neurons, WIDTH)),
            "ffn_down": (WIDTH, neurons),
            "inp_gate": (LAYER_WIDTH, WIDTH),
            "proj": (WIDTH, LAYER_WIDTH),
            "layer_output_scale": (1,),
        }
        for name, shape in shapes.items():
            kind = Kind.Q6_K if has_more_bits(layer, LAYERS) and name in ("attn_v", "ffn_down") else Kind.Q4_K
            yield f"blk.{layer}.{name}", shape, kind if len(shape) == 2 else Kind.F32


def vector(name: str, size: int) -> np.ndarray:
    if name == "rope_freqs":
        return np.where(np.arange(size) < size // 4, 1, 1e30).astype(np.float32)
    return np.full(size, 0.1 if name.endswith("attn_k_norm") else 1, np.float32)  # nothing else scales the scores


if __name__ == "__main__":
    write("gemma4", settings(), list(tensors()), vector, *sys.argv[1:])
