"""A Q4_K_M file of eight of Qwen3-30B-A3B's 48 layers, made of random blocks.

python -m benchmarks.cpu.random_qwen3_moe VOCABULARY.gguf FILE.gguf
"""

import sys
from collections.abc import Iterator

import numpy as np
from gguf import GGMLQuantizationType as Kind

from benchmarks.cpu.random_gguf import Tensor, has_more_bits, write

VOCABULARY, WIDTH, LAYERS, HEADS, KV_HEADS, HEAD_SIZE, EXPERTS, EXPERT_WIDTH = 151936, 2048, 8, 32, 4, 128, 128, 768
SETTINGS = {
    "block_count": LAYERS,
    "context_length": 40960,
    "embedding_length": WIDTH,
    "feed_forward_length": 6144,
    "expert_count": EXPERTS,
    "expert_used_count": 8,
    "expert_feed_forward_length": EXPERT_WIDTH,
    "attention.head_count": HEADS,
    "attention.head_count_kv": KV_HEADS,
    "attention.key_length": HEAD_SIZE,
    "attention.value_length": HEAD_SIZE,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "rope.freq_base": 1e6,
}


def tensors() -> Iterator[Tensor]:
    """Each with the type that llama-quantize gives it."""
    yield "token_embd", (VOCABULARY, WIDTH), Kind.Q4_K
    yield "output", (VOCABULARY, WIDTH), Kind.Q6_K
    yield "output_norm", (WIDTH,), Kind.F32
    for layer in range(LAYERS):
        sensitive = Kind.Q6_K if has_more_bits(layer, LAYERS) else Kind.Q4_K
        described = {
            **dict.fromkeys(("attn_norm", "ffn_norm"), ((WIDTH,), Kind.F32)),
            **dict.fromkeys(("attn_q_norm", "attn_k_norm"), ((HEAD_SIZE,), Kind.F32)),
            "attn_q": ((HEADS * HEAD_SIZE, WIDTH), Kind.Q4_K),
            "attn_k": ((KV_HEADS * HEAD_SIZE, WIDTH), Kind.Q4_K),
            "attn_v": ((KV_HEADS * HEAD_SIZE, WIDTH), sensitive),
            "attn_output": ((WIDTH, HEADS * HEAD_SIZE), Kind.Q4_K),
            "ffn_gate_inp": ((EXPERTS, WIDTH), Kind.F32),
            **dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), ((EXPERTS, EXPERT_WIDTH, WIDTH), Kind.Q4_K)),
            "ffn_down_exps": ((EXPERTS, WIDTH, EXPERT_WIDTH), sensitive),
        }
        for name, (shape, kind) in described.items():
            yield f"blk.{layer}.{name}", shape, kind


def vector(name: str, size: int) -> np.ndarray:
    """Attention is kept weak. With random weights it makes all tokens alike, and they would choose the same experts."""
    return np.full(size, 0.01 if name.endswith("attn_norm") else 1, np.float32)


if __name__ == "__main__":
    write("qwen3moe", SETTINGS, list(tensors()), vector, *sys.argv[1:])
