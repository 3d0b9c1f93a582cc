"""What a quantiser's config declares. Whatever cannot be read is refused here, before any weights are downloaded."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

from unstall.core.frozen import frozen
from unstall.families.config import Config
from unstall.files.recognise import USE_ORIGINAL, refuse_quantised
from unstall.formats.transformers.prequantised.module import eight_bits, span_for
from unstall.ir.encodings import INT8_ROWS, MXFP4, NVFP4, SPANS, Blocks, fp8, integers, nf4

HEAD = "lm_head"
_BLOCK = 128  # FP8's usual height and width
_MODELOPT = {
    **dict.fromkeys(("fp8", "fp8_per_channel_per_token", "fp8_pb_wo"), fp8()),
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4", "nvfp4_awq", "w4a8_nvfp4_fp8"), NVFP4),
    **dict.fromkeys(("w8a16", "w8a8_sq_per_channel"), INT8_ROWS),
    "mxfp8": fp8(32),
}
_COMPRESSED_FORMATS = (
    *("dense", "mixed-precision", "pack-quantized", "int-quantized", "float-quantized", "naive-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"),
)
_AUTO_ROUND_FORMATS = {
    "auto_round": "gptq_v2",
    "auto_round:gptqmodel": "gptq_v2",
    **dict.fromkeys(("auto_round:auto_gptq", "auto_round:gptq", "auto"), "gptq"),
    **dict.fromkeys(("auto_round:auto_awq", "auto_round:awq"), "awq"),
}

# A module's name or a part of it, a glob, or "re:" and a regular expression; and the encoding, or None for floats.
Rule = tuple[str, Blocks | None]


@frozen
class Declared:
    # The first that matches says what to expect of a module until its tensors are downloaded.
    rules: tuple[Rule, ...] = ()
    # The rest is what tensors do not show.
    group_sizes: tuple[int, ...] = (_BLOCK,)
    block_rows: tuple[int, ...] = (_BLOCK,)
    zero_offset: int = 1  # how much less than its zero points GPTQ has stored
    symmetric: bool = False
    needs_zero_points: bool = False  # for every module of compressed-tensors' integers


def read_declared(method: str, settings: Config) -> Declared:
    reader = _READERS.get(method.strip().lower().replace("_", "-"))
    if reader is None:
        refuse_quantised(settings.name, f"{method:.80}")
    return reader(settings)


def _gptq(settings: Config) -> Declared:
    key = "checkpoint_format" if settings.get("checkpoint_format") else "format"
    version = _one_of(settings, key, "gptq", ("gptq", "gptq_v2"))
    _refuse_if_set(settings, "is_marlin_format", "rotation", "adapter")
    _one_of(settings, "pack_dtype", "int32", ("int32", "torch.int32"))
    overrides = [
        (f"re:{pattern.removeprefix('+:').removeprefix('-:')}", None if pattern.startswith("-:") else own)
        for pattern, own in _sections(settings, "dynamic")
        if own.values or pattern.startswith("-:")
    ]
    return _grouped(settings, overrides, version)


def _awq(settings: Config) -> Declared:
    for key in ("version", "format"):  # other layouts have other shapes, or the same ones in another order
        _one_of(settings, key, "gemm", ("gemm",))
    if str(settings.get("backend")).lower() == "llm-awq":
        settings.refuse("backend", USE_ORIGINAL)
    older = {"bits": settings.get("w_bit", 4), "group_size": settings.get("q_group_size", _BLOCK)}
    settings = settings.with_defaults(**older)
    _exactly(settings, "bits", 4)
    symmetric = not settings.flag("zero_point", True)  # transformers saves GPTQ's `sym` too, which means nothing here
    return _grouped(settings.with_values({"sym": symmetric}), [], "awq")


def _auto_round(settings: Config) -> Declared:
    key = "packing_format" if settings.get("packing_format") else "backend"
    version = _AUTO_ROUND_FORMATS[_one_of(settings, key, "auto_round:auto_gptq", tuple(_AUTO_ROUND_FORMATS))]
    _one_of(settings, "data_type", "int", ("int", "int_sym", "int_asym"))
    _refuse_if_set(settings, "rotation_config", "spinquant_config", "hadamard_config", "transform_config")
    overrides = [
        (f"re:{name}" if any(mark in name for mark in "*\\") else name, own)
        for name, own in _sections(settings, "extra_config")
    ]
    return _grouped(settings, overrides, version)


def _grouped(settings: Config, overrides: Sequence[tuple[str, Config | None]], version: str) -> Declared:
    sizes, symmetric = [], settings.flag("sym", True)

    def encoding(own: Config) -> Blocks | None:
        if own.get("bits") in (16, 32):
            return None
        own = own.with_defaults(**{key: settings.get(key) for key in ("bits", "group_size", "desc_act")})
        sizes.append(group := _group(own, "group_size"))
        is_permuted = bool(own.get("desc_act") and group and not settings.get("static_groups"))
        return integers(_bits(own, "bits"), span_for(group or _BLOCK), not own.flag("sym", symmetric), is_permuted)

    usual = encoding(settings)
    rules: list[Rule] = [(pattern, encoding(own) if own else None) for pattern, own in overrides]
    rules += [*_ignored(settings, "modules_to_not_convert"), (HEAD, usual if settings.get("lm_head") else None)]
    listed = settings.get("modules_in_block_to_quantize")
    if isinstance(listed, list) and all(isinstance(names, list) for names in listed):
        rules += [(str(name), usual) for names in listed for name in names]
    else:
        rules.append(("*", usual))
    return Declared(tuple(rules), _distinct(sizes), zero_offset=int(version == "gptq"), symmetric=symmetric)


def _fp8(settings: Config) -> Declared:
    _one_of(settings, "fmt", "e4m3", ("e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn"))
    _one_of(settings, "expert_dtype", "fp8", ("fp8",))
    rows, columns = _block(settings, "weight_block_size") or (_BLOCK, _BLOCK)
    ignored = [*_ignored(settings, "modules_to_not_convert"), *_ignored(settings, "ignored_layers"), (HEAD, None)]
    return Declared((*ignored, ("*", fp8(span_for(columns)))), (columns,), (rows,))


def _bitsandbytes(settings: Config) -> Declared:
    is_nf4 = bool(settings.get("load_in_4bit") or settings.get("_load_in_4bit"))
    if is_nf4:
        _one_of(settings, "bnb_4bit_quant_type", "nf4", ("nf4",))
    return Declared((*_ignored(settings, "llm_int8_skip_modules"), (HEAD, None), ("*", nf4() if is_nf4 else INT8_ROWS)))


def _modelopt(settings: Config) -> Declared:
    if settings.get("quantization"):  # hf_quant_config.json's form, which some configs have copied
        settings = settings.section("quantization")

    def encoding(own: Config) -> Blocks | None:
        if own.get("quant_algo") is None:  # only the KV cache was quantised
            return None
        found = _MODELOPT[_one_of(own, "quant_algo", "", tuple(_MODELOPT))]
        if found == NVFP4:
            _exactly(own, "group_size", 16)
        return found

    rules = [*_ignored(settings, "exclude_modules"), *_ignored(settings, "ignore")]
    if str(settings.get("quant_algo")).lower() == "mixed_precision":
        rules += [(name, encoding(own)) for name, own in _sections(settings, "quantized_layers")]
    else:
        rules.append(("*", encoding(settings)))
    return Declared(tuple(rules), (_BLOCK, 32))


def _compressed_tensors(settings: Config) -> Declared:
    _one_of(settings, "format", "dense", _COMPRESSED_FORMATS)
    _one_of(settings.section("sparsity_config"), "format", "dense", ("dense",))
    for _, transform in _sections(settings.section("transform_config"), "config_groups"):
        uses = transform.get("apply")
        for use in uses if isinstance(uses, list) else ():
            # One that applies to weights is in them already. Any other rotates activations as the model runs.
            if not isinstance(use, Mapping) or not str(use.get("location")).startswith("weight"):
                refuse_quantised(settings.name, "a transform_config that rotates activations")

    schemes = []
    for _, group in _sections(settings, "config_groups"):
        _one_of(group, "format", "dense", _COMPRESSED_FORMATS)
        if group.get("weights"):
            schemes.append((_names(group, "targets"), *_compressed_weights(group.section("weights"))))
    named = [(target, encoding) for targets, encoding, _ in schemes for target in targets if target != "Linear"]
    others = [("*", encoding) for targets, encoding, _ in schemes if "Linear" in targets]
    blocks = [block for *_, block in schemes if block]
    return Declared(
        (*_ignored(settings, "ignore"), *named, *others),
        _distinct([columns for _, columns in blocks]),
        _distinct([rows for rows, _ in blocks]),
        needs_zero_points=bool(schemes) and all(encoding.zero_point for _, encoding, _ in schemes),
    )


def _compressed_weights(weights: Config) -> tuple[Blocks, tuple[int, int] | None]:
    """With the rows and columns that share a scale, if that is less than a row."""
    bits, is_float = _bits(weights, "num_bits"), _one_of(weights, "type", "int", ("int", "float")) == "float"
    _one_of(weights, "strategy", "tensor", ("tensor", "channel", "group", "block", "tensor_group"))
    if is_float and bits == 4:
        return NVFP4 if _exactly(weights, "group_size", 16, 32) == 16 else MXFP4, None
    group = _group(weights, "group_size")
    block = _block(weights, "block_structure") or ((1, group) if group else None)
    group, has_zeros = block and block[1], not weights.flag("symmetric", True)
    is_permuted = str(weights.get("actorder")).lower() in ("group", "dynamic", "true")
    if bits == 8 and not is_permuted:
        return eight_bits(is_float, group, has_zeros), block
    return integers(bits, span_for(group or _BLOCK), has_zeros, is_permuted), block


_READERS: dict[str, Callable[[Config], Declared]] = {
    "gptq": _gptq,
    "awq": _awq,
    **dict.fromkeys(("auto-round", "intel/auto-round"), _auto_round),
    **dict.fromkeys(("fp8", "fbgemm-fp8"), _fp8),
    "bitsandbytes": _bitsandbytes,
    **dict.fromkeys(("modelopt", "modelopt-fp8", "modelopt-fp4", "modelopt-mixed"), _modelopt),
    **dict.fromkeys(("compressed-tensors", "sparseml"), _compressed_tensors),
}


def _one_of(settings: Config, key: str, default: str, choices: tuple[str, ...]) -> str:
    if (value := str(settings.get(key, default)).strip().lower()) not in choices:
        _refuse(settings, key, ", ".join(choices))
    return value


def _exactly(settings: Config, key: str, *choices: int) -> int:
    """The first is the default."""
    if (value := settings.get(key, choices[0])) not in choices:
        _refuse(settings, key, " or ".join(map(str, choices)))
    return int(value)


def _bits(settings: Config, key: str) -> Literal[4, 8]:
    return 4 if _exactly(settings, key, 4, 8) == 4 else 8


def _group(settings: Config, key: str) -> int | None:
    """None for a whole row."""
    if settings.get(key, -1) in (-1, 0):
        return None
    if (size := settings.count(key)) % SPANS[0]:
        _refuse(settings, key, f"multiples of {SPANS[0]}, or -1")
    return size


def _block(settings: Config, key: str) -> tuple[int, int] | None:
    sizes = settings.get(key)
    if sizes is None:
        return None
    if isinstance(sizes, str) and (older := re.fullmatch(r"([0-9]{1,7})x([0-9]{1,7})", sizes)):
        sizes = list(map(int, older.groups()))
    if not isinstance(sizes, list | tuple) or len(sizes) != 2:
        settings.reject(key, "a list of two sizes")
    rows, columns = (settings.with_values({key: size}).count(key) for size in sizes)
    if columns % SPANS[0]:
        _refuse(settings, key, f"blocks whose width is a multiple of {SPANS[0]}")
    return rows, columns


def _refuse_if_set(settings: Config, *keys: str) -> None:
    for key in filter(settings.get, keys):
        settings.refuse(key, USE_ORIGINAL)


def _refuse(settings: Config, key: str, readable: str) -> None:
    settings.refuse(key, f"It reads {readable}. {USE_ORIGINAL}")


def _sections(settings: Config, key: str) -> Iterator[tuple[str, Config]]:
    outer = settings.section(key)
    return ((str(name), outer.section(name)) for name in outer.values)


def _names(settings: Config, key: str) -> list[str]:
    names = settings.get(key, [])
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        settings.reject(key, "a list of names")
    return list(names)


def _ignored(settings: Config, key: str) -> list[Rule]:
    return [(name, None) for name in _names(settings, key)]


def _distinct(sizes: list[Any]) -> tuple[int, ...]:
    return tuple(dict.fromkeys(filter(None, sizes)))
