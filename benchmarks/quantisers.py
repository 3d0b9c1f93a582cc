"""Writes a model with each quantiser's own package. The package decodes it too, or was given the values.

A writer takes a model in bfloat16 and a folder, and returns the float32 weights that the files there stand for.
Codes are rounded to the nearest, with no calibration, as only the layouts are in question.
"""

import json
import sys
import types
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file

GROUP = 64  # SmolLM2's rows are not whole groups of 128
Decoded = dict[str, torch.Tensor]


def _linears(model: Any) -> dict[str, Any]:
    return {name: one for name, one in model.named_modules() if isinstance(one, torch.nn.Linear) and name != "lm_head"}


def _save(model: Any, folder: Path, modules: dict[str, Decoded], settings: dict | None) -> None:
    """With these tensors in place of each module's weight."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    for name, parts in modules.items():
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{part}": values.contiguous() for part, values in parts.items()}
    save_file(tensors, folder / "model.safetensors")
    if settings:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))


def fp8_blocks(model: Any, folder: Path) -> Decoded:
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = transformers.FineGrainedFP8Config(weight_block_size=(GROUP, GROUP))
    quantiser, modules, decoded = types.SimpleNamespace(quantization_config=config), {}, {}
    for name, linear in _linears(model).items():
        parts = Fp8Quantize(quantiser).convert({".weight": linear.weight.data})
        modules[name] = {part.lstrip("."): values for part, values in parts.items()}
        decoded[name] = Fp8Dequantize(quantiser).convert(modules[name])["weight"].float()
    _save(model, folder, modules, config.to_dict())
    return decoded


def compressed_tensors(model: Any, folder: Path, preset: str) -> Decoded:
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    weights = scheme.weights
    if weights.group_size == 128:
        weights.group_size = GROUP
    apply_quantization_config(model, QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"]))
    for linear in _linears(model).values():
        weight, whole = linear.weight.data, None
        if weights.strategy == "tensor":
            block = tuple(weight.shape)
        else:
            block = tuple(weights.block_structure or (1, weights.group_size or weight.shape[1]))
        least, most = (
            sign * torch.max_pool2d(sign * weight.float()[None], block, ceil_mode=True)[0] for sign in (-1, 1)
        )
        if hasattr(linear, "weight_global_scale"):
            whole = linear.weight_global_scale.data = generate_gparam(least.min(), most.max())
            linear.input_global_scale.data.fill_(1)
        scales, zeros = calculate_qparams(least, most, weights, whole)
        linear.weight_scale.data.copy_(scales.reshape(linear.weight_scale.shape))
        if hasattr(linear, "weight_zero_point"):
            linear.weight_zero_point.data.copy_(zeros.reshape(linear.weight_scale.shape))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(str(folder))
    for linear in _linears(model).values():
        if linear.weight_scale.itemsize > 1:  # it decodes in its scales' type
            linear.weight_scale.data = linear.weight_scale.data.float()
    compressor.decompress_model(model)
    return {name: linear.weight.data.float() for name, linear in _linears(model).items()}


def modelopt_nvfp4(model: Any, folder: Path) -> Decoded:
    """Its exporter needs a GPU, so this takes the tensors from the class that the exporter packs them with."""
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    modules, decoded = {}, {}
    for name, linear in _linears(model).items():
        codes, scales, whole = NVFP4QTensor.quantize(linear.weight.data, 16)
        modules[name] = {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": whole}
        decoded[name] = codes.dequantize(torch.float32, scale=scales, double_scale=whole, block_sizes={-1: 16})
    _save(model, folder, modules, None)
    settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": None, "group_size": 16, "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))
    return decoded


def autoawq(model: Any, folder: Path) -> Decoded:
    # The package's first lines import its models, which need an older transformers.
    sys.modules["awq"] = package = types.ModuleType("awq")
    package.__path__ = [str(Path(path, "awq")) for path in sys.path]
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    modules, decoded = {}, {}
    for name, linear in _linears(model).items():
        linear.weight.data, scales, zeros = _rounded(linear.weight.data)
        packed = WQLinear_GEMM.from_linear(linear, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        modules[name] = packed.state_dict()
        decoded[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), 4, GROUP).T
    _save(model, folder, modules, transformers.AwqConfig(group_size=GROUP).to_dict())
    return decoded


def _rounded(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """To 4 bits, with each group's scale and zero point."""
    groups = weight.float().unflatten(1, (-1, GROUP))
    least, most = groups.aminmax(dim=2, keepdim=True)
    scales = ((most - least) / 15).clamp(min=1e-5).half().float()
    zeros = (-least / scales).round().clamp(1, 15)
    codes = (groups / scales + zeros).round().clamp(0, 15)
    return ((codes - zeros) * scales).flatten(1), scales[..., 0], zeros[..., 0]


def gptq(model: Any, folder: Path, version: int, desc_act: bool) -> Decoded:
    """auto-round's layers pack both versions. Its exporter writes only the first, and never an order."""
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    layer, modules, decoded = (qlinear_torch_zp if version == 1 else qlinear_torch).QuantLinear, {}, {}
    for name, linear in _linears(model).items():
        rows, columns = linear.weight.shape
        order = linear.weight.float().norm(dim=0).argsort(descending=True) if desc_act else torch.arange(columns)
        values, scales, zeros = _rounded(linear.weight.data[:, order])
        linear.weight.data, groups = values[:, order.argsort()], order.argsort() // GROUP
        # Its packer takes groups in order. So the zero points are packed by group, and the codes a column at a time.
        packed, by_column = (layer(4, size, columns, rows, False, g_idx=True) for size in (GROUP, 1))
        packed.device = by_column.device = "cpu"
        packed.pack(linear, scales, zeros)
        by_column.pack(linear, scales[:, groups], zeros[:, groups])
        packed.qweight, packed.g_idx = by_column.qweight, groups.int()
        modules[name], decoded[name] = packed.state_dict(), linear.weight.data
    settings = {"quant_method": "gptq", "bits": 4, "group_size": GROUP, "sym": False, "desc_act": desc_act}
    _save(model, folder, modules, settings | {"checkpoint_format": "gptq" if version == 1 else "gptq_v2"})
    return decoded


def auto_round(model: Any, folder: Path, layout: str) -> Decoded:
    from auto_round import AutoRound
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    shapes = {name: linear.weight.shape for name, linear in _linears(model).items()}
    tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path)
    quantiser = AutoRound(model, tokenizer, scheme="W4A16", group_size=GROUP, iters=0, disable_opt_rtn=True)
    quantiser.quantize_and_save(str(folder), format=layout)
    for file in [*folder.glob("*/*")]:  # it names a folder of its own inside this one
        file.rename(folder / file.name)
    tensors, decoded = load_file(folder / "model.safetensors"), {}
    for name, (rows, columns) in shapes.items():
        layer = QuantLinear(4, GROUP, columns, rows, False)
        layer.load_state_dict({part: tensors[f"{name}.{part}"] for part in layer.state_dict()})
        decoded[name] = layer.float()(torch.eye(columns)).T
    return decoded


def bitsandbytes(model: Any, folder: Path, **settings: Any) -> Decoded:
    from bitsandbytes import functional

    model.save_pretrained(folder / "floats")
    config = transformers.BitsAndBytesConfig(**settings)
    model = type(model).from_pretrained(folder / "floats", quantization_config=config, device_map="cpu")
    model.save_pretrained(folder)
    weights = {name: linear.weight for name, linear in _linears(model).items()}
    if config.load_in_8bit:
        return {name: functional.int8_vectorwise_dequant(one.data, one.SCB).float() for name, one in weights.items()}
    for weight in weights.values():
        weight.quant_state.dtype = torch.float32
    return {name: functional.dequantize_4bit(one.data, one.quant_state) for name, one in weights.items()}


_NF4 = partial(bitsandbytes, load_in_4bit=True, bnb_4bit_quant_type="nf4")
# With the package that writes it.
WRITERS: dict[str, tuple[str, Callable[[Any, Path], Decoded]]] = {
    "fp8-blocks": ("transformers", fp8_blocks),
    "fp8-short-blocks": ("compressed-tensors", partial(compressed_tensors, preset="FP8_BLOCK")),
    "fp8-rows": ("compressed-tensors", partial(compressed_tensors, preset="FP8_DYNAMIC")),
    "nvfp4": ("compressed-tensors", partial(compressed_tensors, preset="NVFP4")),
    "nvfp4-modelopt": ("nvidia-modelopt", modelopt_nvfp4),
    "w4a16": ("compressed-tensors", partial(compressed_tensors, preset="W4A16")),
    "w4a16-zeros": ("compressed-tensors", partial(compressed_tensors, preset="W4A16_ASYM")),
    "w8a8": ("compressed-tensors", partial(compressed_tensors, preset="W8A8")),
    "awq": ("autoawq", autoawq),
    "gptq": ("auto-round", partial(auto_round, layout="auto_gptq")),
    "gptq-v2": ("auto-round", partial(gptq, version=2, desc_act=False)),
    "gptq-desc-act": ("auto-round", partial(gptq, version=1, desc_act=True)),
    "auto-round": ("auto-round", partial(auto_round, layout="auto_round")),
    "nf4": ("bitsandbytes", _NF4),
    "nf4-nested": ("bitsandbytes", partial(_NF4, bnb_4bit_use_double_quant=True)),
    "bitsandbytes-int8": ("bitsandbytes", partial(bitsandbytes, load_in_8bit=True)),
}
