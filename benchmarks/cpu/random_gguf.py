"""Writes a Q4_K_M file of random blocks. Converting and quantising a model of many gigabytes would take far longer."""

import math
from collections.abc import Callable, Mapping, Sequence

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

Tensor = tuple[str, tuple[int, ...], Kind]

_POOL = 2**16 + 1  # blocks, which are repeated. No row's length divides it, so that rows differ


def has_more_bits(layer: int, layers: int) -> bool:
    """Whether llama-quantize keeps this layer's values and down projection in Q6_K."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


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


def write(
    architecture: str,
    settings: Mapping[str, object],
    tensors: Sequence[Tensor],
    vector: Callable[[str, int], np.ndarray],
    vocabulary: str,
    path: str,
) -> None:
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    for key, field in gguf.GGUFReader(vocabulary).fields.items():
        if key.startswith("tokenizer."):
            writer.add_key_value(key, field.contents(), *field.types)
    for name, shape, kind in tensors:
        values, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), math.prod(shape) // values * size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    pools = {kind: random_blocks(kind) for kind in (Kind.BF16, Kind.Q4_K, Kind.Q6_K)}
    for index, (name, shape, kind) in enumerate(tensors):
        if kind == Kind.F32 and len(shape) == 2:
            writer.write_tensor_data(np.random.default_rng(index).normal(0, 0.02, shape).astype(np.float32))
        elif kind == Kind.F32:
            writer.write_tensor_data(vector(name, shape[0]))
        else:
            blocks = math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
            writer.write_tensor_data(pools[kind][(np.arange(blocks) + 97 * index) % _POOL])
    writer.close()
