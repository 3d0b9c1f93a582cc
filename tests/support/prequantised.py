"""Checkpoints with random codes in each quantiser's layout, and their twins in float32.

A writer gives a module's tensors and the values that they stand for. `benchmarks.prequantised` holds the readers to
files that the quantisers' own packages write.
"""

import json
import re
from functools import cache, partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from tests.support.checkpoints import edit_json, resized, scratch
from unstall.ir.encodings import NF4

FP8, BFLOAT16 = ml_dtypes.float8_e4m3fn, ml_dtypes.bfloat16
_KINDS = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "bfloat16": "BF16"}
LINEAR = r".*\.(\w+_proj|in_proj_\w+|\w+_mqa|w[123]|c_attn|c_fc|query_key_value|dense\w*|fc[12]|(in|out)put_linear)"


def save(path, tensors):
    header, end = {}, 0
    for name, values in tensors.items():
        kind = _KINDS.get(values.dtype.name, f"{values.dtype.kind.upper()}{8 * values.itemsize}")
        header[name] = {"dtype": kind, "shape": values.shape, "data_offsets": [end, end := end + values.nbytes]}
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + b"".join(one.tobytes() for one in tensors.values()))


def words(codes, bits, order=None):
    """Along the last axis."""
    each = 32 // bits
    runs = np.pad(codes, ((0, 0), (0, -codes.shape[1] % each))).reshape(len(codes), -1, each).astype(np.uint32)
    return sum(runs[..., at] << np.uint32(bits * place) for place, at in enumerate(order or range(each))).view(np.int32)


def _scales(rng, shape, columns, largest, dtype=np.float32):
    """Such that a row's values have a length of about 1."""
    return (rng.uniform(1, 2, shape) / largest / columns**0.5).astype(dtype)


def _integers(rng, rows, columns, bits, group, symmetric, shuffled, dtype):
    index = np.arange(columns) // (columns if group == -1 else group)
    groups, index = index[-1] + 1, rng.permutation(index) if shuffled else index
    codes, middle = rng.integers(0, 2**bits, (rows, columns)), 2 ** (bits - 1)
    zeros = np.full((rows, groups), middle) if symmetric else rng.integers(middle - 2, middle + 2, (rows, groups))
    if not symmetric:
        zeros[0, 0], zeros[1, 0] = 0, 2**bits - 1
    scales = _scales(rng, (rows, groups), columns, middle * rng.choice([-1, 1], (rows, groups)), dtype)
    return codes, zeros, scales, index.astype(np.int32), (codes - zeros[:, index]) * scales.astype(float)[:, index]


def gptq(rng, rows, columns, bits=4, group=64, symmetric=True, desc_act=False, less=1):
    codes, zeros, scales, index, values = _integers(rng, rows, columns, bits, group, symmetric, desc_act, np.float16)
    stored = words((zeros.T - less) % 2**bits, bits)
    return {"qweight": words(codes, bits).T, "qzeros": stored, "scales": scales.T, "g_idx": index}, values


def awq(rng, rows, columns, group=64):
    codes, zeros, scales, _, values = _integers(rng, rows, columns, 4, group, False, False, np.float16)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": words(codes.T, 4, order), "qzeros": words(zeros.T, 4, order), "scales": scales.T}, values


def packed(rng, rows, columns, bits=4, group=64, symmetric=True, actorder=False):
    codes, zeros, scales, index, values = _integers(rng, rows, columns, bits, group, symmetric, actorder, BFLOAT16)
    tensors = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_shape": np.array([rows, columns])}
    if not symmetric:
        tensors["weight_zero_point"] = words(zeros.T, bits).T
    return tensors | ({"weight_g_idx": index} if actorder else {}), values


def fp8(rng, rows, columns, block=(64, 64), name="weight_scale_inv"):
    """With no block, one scale serves the matrix."""
    codes, (height, width) = (100 * rng.standard_normal((rows, columns))).clip(-448, 448), block or (rows, columns)
    codes, scales = codes.astype(FP8), _scales(rng, (-(-rows // height), -(-columns // width)), columns, 150)
    values = codes.astype(float) * scales.repeat(height, 0)[:rows, np.arange(columns) // width]
    return {"weight": codes, name: scales if block else scales.reshape(()), "input_scale": np.ones(1, "f4")}, values


def int8(rng, rows, columns, name="weight_scale"):
    codes, scales = rng.integers(-128, 128, (rows, columns), np.int8), _scales(rng, (rows, 1), columns, 128, BFLOAT16)
    values = codes * scales.astype(float)
    if name == "SCB":
        return {"weight": codes, name: 127 * scales[:, 0].astype("f4"), "weight_format": np.zeros((), "u1")}, values
    return {"weight": codes, name: scales}, values


def _e2m1(rng, rows, columns):
    codes = rng.integers(0, 16, (rows, columns), np.uint8)
    return codes[:, ::2] + 16 * codes[:, 1::2], codes.view(ml_dtypes.float4_e2m1fn).astype(float)


def nvfp4(rng, rows, columns, modelopt=False):
    (pairs, values), scales = _e2m1(rng, rows, columns), rng.uniform(100, 448, (rows, columns // 16)).astype(FP8)
    factor = _scales(rng, (), columns, 1200)
    values = values * scales.astype(float).repeat(16, 1) * factor
    if modelopt:
        return {"weight": pairs, "weight_scale": scales, "weight_scale_2": factor, "input_scale": factor}, values
    inverse = np.array([1 / factor], np.float32)
    tensors = {"weight_packed": pairs, "weight_scale": scales, "weight_global_scale": inverse}
    return tensors | {"input_global_scale": inverse}, values


def mxfp4(rng, rows, columns):
    (pairs, values), exponents = _e2m1(rng, rows, columns), rng.integers(121, 124, (rows, columns // 32), np.uint8)
    return {"weight_packed": pairs, "weight_scale": exponents}, values * 2.0 ** (exponents.repeat(32, 1) - 127.0)


def nf4(rng, rows, columns, nested=False, storage=np.uint8, experts=()):
    shape = (*experts, rows, columns)
    codes, table = rng.integers(0, 16, np.prod(shape), np.uint8), np.array(NF4, np.float32)
    blocks, state = -(-len(codes) // 64), {"quant_type": "nf4", "blocksize": 64, "shape": shape}
    maxima = _scales(rng, blocks, columns, 1)
    tensors = {"weight": (16 * codes[::2] + codes[1::2]).view(storage)[:, None], "weight.absmax": maxima}
    if nested:
        inner, steps = rng.integers(0, 256, blocks, np.uint8), np.linspace(-1, 1, 256, dtype=np.float32) ** 3
        outer, offset = _scales(rng, -(-blocks // 256), columns, 4), float(maxima.mean())
        tensors |= {"weight.absmax": inner, "weight.nested_absmax": outer, "weight.nested_quant_map": steps}
        state |= {"nested_blocksize": 256, "nested_offset": offset}
        maxima = steps[inner] * outer.repeat(256)[:blocks] + offset
    tensors |= {"weight.quant_map": table}
    tensors["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), np.uint8)
    return tensors, (table[codes] * maxima.repeat(64)[: len(codes)]).reshape(shape)


class Format(NamedTuple):
    write: Any
    config: dict
    label: str  # of the encoding that holds it


def gptq_config(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": 64, "sym": True, "desc_act": False, **changes}


def compressed(ignore=("lm_head",), **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "symmetric": True, **weights}}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": list(ignore)}


_NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
FORMATS = {
    "gptq": Format(gptq, gptq_config(), "int4_g64"),
    "gptq-zeros": Format(partial(gptq, symmetric=False, group=32), gptq_config(sym=False, group_size=32), "uint4_g32"),
    "gptq-v2": Format(
        partial(gptq, symmetric=False, less=0), gptq_config(sym=False, checkpoint_format="gptq_v2"), "uint4_g64"
    ),
    "gptq-8-by-row": Format(
        partial(gptq, bits=8, group=-1, symmetric=False), gptq_config(bits=8, group_size=-1, sym=False), "uint8_g128"
    ),
    "gptq-desc-act": Format(partial(gptq, desc_act=True), gptq_config(desc_act=True), "int4_g64"),
    "auto-round": Format(
        partial(gptq, symmetric=False, less=0),
        {"quant_method": "auto-round", "packing_format": "auto_round", "bits": 4, "group_size": 64, "sym": False},
        "uint4_g64",
    ),
    "awq": Format(awq, {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, "uint4_g64"),
    "w4a16": Format(packed, compressed(group_size=64), "int4_g64"),
    "w4a16-zeros-actorder": Format(
        partial(packed, symmetric=False, actorder=True),
        compressed(group_size=64, symmetric=False, actorder="group"),
        "uint4_g64",
    ),
    "w8a16": Format(partial(packed, bits=8), compressed(num_bits=8, group_size=64), "int8_g64"),
    "w8a8": Format(int8, compressed(num_bits=8, strategy="channel"), "int8_rows"),
    "fp8-blocks": Format(fp8, {"quant_method": "fp8", "weight_block_size": [64, 64]}, "fp8_g64"),
    "fp8-rows": Format(
        partial(fp8, block=(1, 2**20), name="weight_scale"), compressed(num_bits=8, type="float"), "fp8_g128"
    ),
    "fp8-whole": Format(partial(fp8, block=None, name="weight_scale"), {"quant_method": "fp8"}, "fp8_g128"),
    "nvfp4": Format(nvfp4, compressed(type="float", group_size=16), "nvfp4"),
    "nvfp4-modelopt": Format(
        partial(nvfp4, modelopt=True),
        {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]},
        "nvfp4",
    ),
    "mxfp4": Format(mxfp4, compressed(type="float", group_size=32), "mxfp4"),
    "nf4": Format(nf4, _NF4, "nf4_g64"),
    "nf4-nested": Format(partial(nf4, nested=True, storage=BFLOAT16), _NF4, "nf4_g64"),
    "bitsandbytes-int8": Format(partial(int8, name="SCB"), {"load_in_8bit": True}, "int8_rows"),
}


class Written(NamedTuple):
    folder: Any
    twin: Any
    tensors: dict

    def rewrite(self, changes):
        """A value of None removes the tensor."""
        changed = {**self.tensors, **changes}
        save(self.folder / "model.safetensors", {key: one for key, one in changed.items() if one is not None})


def write(original, parent, config, writers):
    """`writers` has a writer, or None, for each pattern of modules' names. The first that matches counts."""
    rng, tensors, floats = np.random.default_rng(0), {}, load_file(original / "model.safetensors")
    settings = json.loads((original / "config.json").read_text())
    for key, weight in floats.items():
        module = key.removesuffix(".weight")
        writer = next((writer for pattern, writer in writers.items() if re.fullmatch(pattern, module)), None)
        if writer is None or weight.ndim < 2:
            tensors[key] = weight
        elif weight.ndim == 3 and getattr(writer, "func", writer) is nf4:  # one run of codes for all the experts
            parts, values = writer(rng, *weight.shape[1:], experts=weight.shape[:1])
            tensors |= {part.replace("weight", key): one for part, one in parts.items()}
            floats[key] = values.astype(np.float32)
        elif weight.ndim == 3:
            parts, values = zip(*(writer(rng, *weight.shape[1:]) for _ in weight), strict=True)
            names = {part: part.replace("weight", key) for part in parts[0] if "weight" in part}
            tensors |= {name: np.stack([one[part] for one in parts]) for part, name in names.items()}
            floats[key] = np.array(values, np.float32)
        else:
            turn = np.transpose if settings["model_type"] == "gpt2" else np.asarray
            parts, values = writer(rng, *turn(weight).shape)
            tensors |= {f"{module}.{part}": one for part, one in parts.items()}
            floats[key] = turn(values).astype(np.float32)
    for name, content, more in (("quantised", tensors, {"quantization_config": config or ...}), ("twin", floats, {})):
        (parent / name).mkdir()
        save(parent / name / "model.safetensors", content)
        edit_json(parent / name / "config.json", **settings | more)
    return Written(parent / "quantised", parent / "twin", tensors)


_WIDE = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 192}
_EXPERTS = {**_WIDE, "moe_intermediate_size": 128}
_SIZES = {
    "llama": {**_WIDE, "intermediate_size": 160},  # not whole groups
    "gpt2": {"n_embd": 128},
    "falcon-40b": {"hidden_size": 128},
    "opt": {"hidden_size": 128, "ffn_dim": 192},
    "qwen3-moe": {**_EXPERTS, "num_experts": 4},
    "qwen3-vl-moe": {**_EXPERTS, "num_experts": 4, "moe_intermediate_size": 96},
    "qwen3.5": {**_WIDE, "linear_num_value_heads": 8},
    "granite-hybrid": {**_WIDE, "mamba_n_heads": 8},
    "gemma4": {**_WIDE, "hidden_size_per_layer_input": 32},
    "deepseek-v3": {"hidden_size": 128, "moe_intermediate_size": 64, "kv_lora_rank": 128, "q_lora_rank": 96},
}


@cache
def original(variant, fused=False):
    folder = scratch() / f"to-quantise-{variant}-{fused}"
    resized(variant, **_SIZES.get(variant, _WIDE)).save_pretrained(folder, save_original_format=not fused)
    return folder


def written(parent, name, variant="llama", config=None, fused=False, first=()):
    """`first` are writers that come before the format's own."""
    writers = {**dict(first), LINEAR: FORMATS[name].write}
    return write(original(variant, fused), parent, FORMATS[name].config if config is None else config, writers)
