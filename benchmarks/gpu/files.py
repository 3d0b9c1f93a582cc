"""GGUF files of published shapes, written from random blocks in seconds."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType as Kind

from benchmarks.cpu import random_qwen3_moe
from benchmarks.cpu.random_gguf import Tensor, has_more_bits, write
from benchmarks.gpu.jobs import Setting
from benchmarks.gpu.stages import DENSE, EXPERTS


@dataclass(frozen=True)
class Shape:
    vocabulary: int
    width: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    hidden: int
    experts: int = 0
    chosen: int = 0


_REAL = {DENSE: Shape(128256, 4096, 32, 32, 8, 128, 14336), EXPERTS: Shape(151936, 2048, 48, 32, 4, 128, 768, 128, 8)}
_TOY = {DENSE: Shape(320, 256, 3, 4, 2, 64, 512), EXPERTS: Shape(320, 256, 2, 4, 2, 64, 256, 4, 2)}
# The types of most matrices, of the head, and of those that llama-quantize gives more bits in some layers.
_MIXES = {
    "BF16": (Kind.BF16, Kind.BF16, Kind.BF16),
    "Q8_0": (Kind.Q8_0, Kind.Q8_0, Kind.Q8_0),
    "Q4_0": (Kind.Q4_0, Kind.Q6_K, Kind.Q4_0),
    "Q4_K_M": (Kind.Q4_K, Kind.Q6_K, Kind.Q6_K),
}


def shape_of(setting: Setting, model: str) -> Shape:
    return (_TOY if setting.toy else _REAL)[model]


def write_file(setting: Setting, model: str, mix: str) -> Path:
    shape, path = shape_of(setting, model), Path(tempfile.mkdtemp()) / f"{model}-{mix}.gguf"
    settings = {
        "block_count": shape.layers,
        "context_length": 40960,
        "embedding_length": shape.width,
        "feed_forward_length": shape.hidden,
        "attention.head_count": shape.heads,
        "attention.head_count_kv": shape.kv_heads,
        "attention.key_length": shape.head_size,
        "attention.value_length": shape.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": 1e6,
    }
    if shape.experts:
        settings |= {"expert_count": shape.experts, "expert_used_count": shape.chosen}
        settings |= {"expert_feed_forward_length": shape.hidden}
    architecture, vector = ("qwen3moe", random_qwen3_moe.vector) if shape.experts else ("llama", _ones)
    write(architecture, settings, list(_tensors(shape, mix)), vector, shape.vocabulary, str(path), mix)
    return path


def _tensors(shape: Shape, mix: str) -> Iterator[Tensor]:
    usual, head, finer = _MIXES[mix]
    width, queries, keys = shape.width, shape.heads * shape.head_size, shape.kv_heads * shape.head_size
    stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    yield "token_embd", (shape.vocabulary, width), usual
    yield "output", (shape.vocabulary, width), head
    yield "output_norm", (width,), Kind.F32
    for layer in range(shape.layers):
        sensitive = finer if has_more_bits(layer, shape.layers) else usual
        described = {
            **dict.fromkeys(("attn_norm", "ffn_norm"), ((width,), Kind.F32)),
            "attn_q": ((queries, width), usual),
            "attn_k": ((keys, width), usual),
            "attn_v": ((keys, width), sensitive),
            "attn_output": ((width, queries), usual),
            **dict.fromkeys((f"ffn_gate{suffix}", f"ffn_up{suffix}"), ((*stack, shape.hidden, width), usual)),
            f"ffn_down{suffix}": ((*stack, width, shape.hidden), sensitive),
        }
        if shape.experts:
            described |= dict.fromkeys(("attn_q_norm", "attn_k_norm"), ((shape.head_size,), Kind.F32))
            described["ffn_gate_inp"] = (shape.experts, width), Kind.F32
        for name, (dimensions, kind) in described.items():
            yield f"blk.{layer}.{name}", dimensions, kind


def _ones(name: str, size: int) -> np.ndarray:
    return np.ones(size, np.float32)
