"""Writes a GGUF file of random blocks. Converting and quantising a model of many gigabytes would take far longer."""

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
    factors = np.array([1, 7.5]) if kind == Kind.Q4_K else np.ones(1)
    place = slice(-2, None) if kind == Kind.Q6_K else slice(2 * len(factors))
    blocks[:, place] = factors.astype(np.float16).view(np.uint8)
    blocks[:, place] = (factors * 0.02 / gguf.dequantize(blocks[:256], kind).std()).astype(np.float16).view(np.uint8)
    return blocks


def write(
    architecture: str,
    settings: Mapping[str, object],
    tensors: Sequence[Tensor],
    vector: Callable[[str, int], np.ndarray],
    vocabulary: str | int,
    path: str,
    mix: str = "Q4_K_M",
) -> None:
    """`vocabulary` is a file to take it from, or the size of one to make up."""
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{mix}"])
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{architecture}.{key}", value, kind)
    if isinstance(vocabulary, int):
        _make_up_vocabulary(writer, vocabulary)
    else:
        for key, field in gguf.GGUFReader(vocabulary).fields.items():
            if key.startswith("tokenizer."):
                writer.add_key_value(key, field.contents(), *field.types)
    for name, shape, kind in tensors:
        values, size = gguf.GGML_QUANT_SIZES[kind]
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype("f4"), math.prod(shape) // values * size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    pools = {kind: random_blocks(kind) for kind in {kind for _, _, kind in tensors} - {Kind.F32}}
    for index, (name, shape, kind) in enumerate(tensors):
        if kind == Kind.F32 and len(shape) == 2:
            writer.write_tensor_data(np.random.default_rng(index).normal(0, 0.02, shape).astype(np.float32))
        elif kind == Kind.F32:
            writer.write_tensor_data(vector(name, shape[0]))
        else:
            blocks = math.prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
            writer.write_tensor_data(np.resize(np.roll(pools[kind], -97 * index, 0), (blocks, pools[kind].shape[1])))
    writer.close()


def _make_up_vocabulary(writer: gguf.GGUFWriter, size: int) -> None:
    """Three special tokens, the bytes, and then numbers."""
    kinds = gguf.TokenType
    tokens = {"<unk>": kinds.UNKNOWN, "<s>": kinds.CONTROL, "</s>": kinds.CONTROL}
    tokens |= {f"<0x{byte:02X}>": kinds.BYTE for byte in range(256)}
    tokens |= {f"▁{number}": kinds.NORMAL for number in range(size - len(tokens))}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_scores([0.0] * size)
    writer.add_token_types(list(tokens.values()))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
