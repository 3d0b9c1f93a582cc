"""A Q4_K_M file of a Gemma 4's shape, made of random blocks. Converting and quantising its 9 GB would take far longer.

python -m benchmarks.cpu.random_gemma4 VOCABULARY.gguf FILE.gguf
"""

import math
import sys
from collections.abc import Iterator

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

# E2B, as its config.json has it. The layers from SHARING on read earlier ones' keys, and have MLPs twice as wide.
VOCABULARY, WIDTH, MLP_WIDTH, LAYERS, SHARING, HEADS, LAYER_WIDTH = 262144, 1536, 6144, 35, 15, 8, 256
NEAR_SIZE, FAR_SIZE, WINDOW = 256, 512, 512
SLIDES = [(layer + 1) % 5 != 0 for layer in range(LAYERS)]
MLP_WIDTHS = [MLP_WIDTH * (1 + (layer >= SHARING)) for layer in range(LAYERS)]

_POOL = 2**16 + 1  # blocks, which are repeated. No row's length divides it, so that rows differ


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


def tensors() -> Iterator[tuple[str, tuple[int, ...], Kind]]:
    """Each with the type that llama-quantize gives it."""
    yield "token_embd", (VOCABULARY, WIDTH), Kind.Q6_K
    yield "per_layer_token_embd", (VOCABULARY, LAYERS * LAYER_WIDTH), Kind.Q6_K
    yield "per_layer_model_proj", (LAYERS * LAYER_WIDTH, WIDTH), Kind.BF16
    yield "per_layer_proj_norm", (LAYER_WIDTH,), Kind.F32
    yield "output_norm", (WIDTH,), Kind.F32
    yield "rope_freqs", (FAR_SIZE // 2,), Kind.F32
    for layer, (slides, neurons) in enumerate(zip(SLIDES, MLP_WIDTHS, strict=True)):
        size = NEAR_SIZE if slides else FAR_SIZE
        more_bits = layer < LAYERS // 8 or layer >= 7 * LAYERS // 8 or (layer - LAYERS // 8) % 3 == 2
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
            kind = Kind.Q6_K if more_bits and name in ("attn_v", "ffn_down") else Kind.Q4_K
            yield f"blk.{layer}.{name}", shape, kind if len(shape) == 2 else Kind.F32


def random_blocks(kind: Kind) -> np.ndarray:
    """Of values whose deviation is 0.02."""
    random = np.random.default_rng(0)
    if kind == Kind.BF16:
        return gguf.quantize(random.normal(0, 0.02, (_POOL, 1)).astype(np.float32), kind)
    blocks = random.integers(0, 256, (_POOL, gguf.GGML_QUANT_SIZES[kind][1]), np.uint8)
    place, factors = (slice(0, 4), np.array([1, 7.5])) if kind == Kind.Q4_K else (slice(-2, None), np.ones(1))
    blocks[:, place] = factors.astype(np.float16).view(np.uint8)
    blocks[:, place] = (factors * 0.02 / gguf.dequantize(blocks[:256], kind).std()).astype(np.float16).view(np.uint8)
    return blocks


def vector(name: str, size: int) -> np.ndarray:
    if name == "rope_freqs":
        return np.where(np.arange(size) < size // 4, 1, 1e30).astype(np.float32)
    return np.full(size, 0.1 if name.endswith("attn_k_norm") else 1, np.float32)  # nothing else scales the scores


def write(vocabulary: str, path: str) -> None:
    writer = gguf.GGUFWriter(path, "gemma4")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    for key, value in settings().items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"gemma4.{key}", value, kind)
    for key, field in gguf.GGUFReader(vocabulary).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    for name, shape, kind in tensors():
        values, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), math.prod(shape) // values * size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    pools = {kind: random_blocks(kind) for kind in (Kind.BF16, Kind.Q4_K, Kind.Q6_K)}
    for index, (name, shape, kind) in enumerate(tensors()):
        if kind == Kind.F32:
            writer.write_tensor_data(vector(name, shape[0]))
        else:
            blocks = math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
            writer.write_tensor_data(pools[kind][(np.arange(blocks) + 97 * index) % _POOL])
    writer.close()


if __name__ == "__main__":
    write(*sys.argv[1:])
