"""Tiny models as GGUF and PowerInfer files, written by the gguf package and laid out as their converters do.

path = write_gguf(folder / "model.gguf", gguf_model("llama", **BLOCK_SIZES), "Q8_0")
made = write_powerinfer(folder, statistics=True)        # made.path, made.dense, made.counts
"""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from tests.support.checkpoints import VOCABULARY, random_model
from tests.support.expert_files import add_expert_settings, feed_forward_length, gguf_mixture_tensors, gpt_oss_tensors
from tests.support.tokenizers import CHAT_TEMPLATE, llama_piece_model

BLOCK_SIZES = {"hidden_size": 256, "intermediate_size": 512}  # rows of whole blocks, in every type
_ARCHITECTURES = {
    "mistral": "llama",
    "phi": "phi2",
    "gemma3_text": "gemma3",
    "gpt_neox": "gptneox",
    "gpt_bigcode": "starcoder",
    "ministral3": "mistral3",
    "olmo3": "olmo2",
    "qwen3_vl": "qwen3vl",
    "muse_glimmer": "muse-glimmer",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_moe": "qwen3moe",
    "qwen3_vl_moe": "qwen3vlmoe",
    "glm4_moe": "glm4moe",
    "gpt_oss": "gpt-oss",
    "minimax_m2": "minimax-m2",
}
_PAIRED = ("llama", "granite", "granitemoe", "mistral3", "smollm3", "muse-glimmer")
_WINDOWED = ("phi3", "gemma2", "gemma3", "gpt-oss")
_NAMED_AS = {"muse-glimmer": "afmoe"}  # the gguf package is older than these, and knows another with the same names
_ORIGINAL = "original_max_position_embeddings"


@dataclass
class Contents:
    """What a file will hold, open to any change before it is written. Tensors are float32."""

    architecture: str
    settings: dict[str, Any]
    tensors: dict[str, np.ndarray] = field(default_factory=dict)
    magic: bytes = b"GGUF"

    def set(self, **settings):
        """Under the architecture's prefix, with `__` for a dot. None leaves a setting out."""
        for key, value in settings.items():
            self.settings[f"{self.architecture}.{key.replace('__', '.')}"] = value
        return self


def write_gguf(path, contents, kind="F32", kinds=None, parts=1):
    """`kind` is the matrices' type, and `kinds` has exceptions by a part of the name. Returns the first part."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    most = math.ceil(len(contents.tensors) / parts) if parts > 1 else 0
    writer = gguf.GGUFWriter(path, contents.architecture, split_max_tensors=most)
    for key, value in contents.settings.items():
        if value is not None:
            unsigned = type(value) is int and value >= 0
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if unsigned else gguf.GGUFValueType.get_type(value)
            )
    for name, values in contents.tensors.items():
        usual = kind if values.ndim > 1 and "ffn_gate_inp" not in name and name.endswith(".weight") else "F32"
        own = next((own for part, own in (kinds or {}).items() if part in name), usual)
        writer.add_tensor(name, encode(values, own), raw_dtype=gguf.GGMLQuantizationType[own])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    paths = writer.format_shard_names(path)
    with paths[0].open("r+b") as file:
        file.write(contents.magic)
    return paths[0]


def encode(values, kind):
    """The package cannot make K- or I-quants, so those are only random blocks of about the values' size."""
    number, values = gguf.GGMLQuantizationType[kind], np.ascontiguousarray(values, np.float32)
    if not kind.endswith("_K") and not kind.startswith("IQ"):
        return gguf.quantize(values, number)
    span, size = gguf.GGML_QUANT_SIZES[number]
    seed = values.view(np.uint32).ravel()[:4].tolist()
    blocks = np.random.default_rng(seed).integers(0, 256, (values.size // span, size), np.uint8)
    factors = {"Q2_K": [1, 1.5], "Q4_K": [1, 7.5], "Q5_K": [1, 15.5]}.get(kind, [1])  # the minimum centres the codes
    place = slice(-2 * len(factors), None) if kind in ("Q2_K", "Q3_K", "Q6_K") else slice(2 * len(factors))
    blocks[:, place] = np.array(factors, np.float16).view(np.uint8)
    scale = values.std() / gguf.dequantize(blocks, number).std()
    blocks[:, place] = (scale * np.array(factors)).astype(np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def llama_vocabulary(size=VOCABULARY):
    """The settings for the tokenizer of `write_llama_pieces`, with its chat template."""
    pieces = llama_piece_model()
    ids, spare = range(len(pieces)), range(len(pieces), size)
    kinds = [2 if pieces.IsUnknown(i) else 3 if pieces.IsControl(i) else 6 if pieces.IsByte(i) else 1 for i in ids]
    return {
        "tokenizer.ggml.model": "llama",
        "tokenizer.ggml.tokens": [*map(pieces.IdToPiece, ids), *(f"[PAD{i}]" for i in spare)],
        "tokenizer.ggml.scores": [*map(pieces.GetScore, ids), *(-1e4 for _ in spare)],
        "tokenizer.ggml.token_type": [*kinds, *(5 for _ in spare)],
        "tokenizer.ggml.bos_token_id": 1,
        "tokenizer.ggml.eos_token_id": 2,
        "tokenizer.chat_template": CHAT_TEMPLATE,
    }


def gguf_model(variant, **changes):
    """One of `checkpoints.VARIANTS`, with the Llama vocabulary."""
    return converted(random_model(variant, **changes))


def converted(model):
    """What llama.cpp's converter makes of a transformers model; for OPT, PowerInfer's."""
    config = model.config.get_text_config()
    architecture = _ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    contents = Contents(architecture, llama_vocabulary(config.vocab_size))
    heads, layers = config.num_attention_heads, config.num_hidden_layers
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    if architecture == "falcon":
        kv_heads = config.num_kv_heads if config.new_decoder_architecture else 1
    # OPT's tensors are those of a Llama and of a Phi, and llama.cpp has no name for it.
    numbers = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(
        numbers.get(_NAMED_AS.get(architecture, architecture), gguf.MODEL_ARCH.PHI2), layers
    )
    for key, tensor in model.state_dict().items():
        if key == "lm_head.weight" and getattr(model.config, "tie_word_embeddings", False):
            continue
        if config is not model.config and key.startswith("model.") and ".language_model." not in key:
            continue  # a tower
        of_experts = gpt_oss_tensors if architecture == "gpt-oss" else gguf_mixture_tensors
        if of_mixture := of_experts(key, tensor.numpy()):
            contents.tensors |= of_mixture
            continue
        key = key.replace(".language_model.", ".").replace(".sinks", ".sinks.weight")
        name = _opt_name(key) if architecture == "opt" else names.get_name(key, try_suffixes=(".weight", ".bias"))
        if architecture == "muse-glimmer" and "_feedforward_layernorm" in key:
            name = f"blk.{key.split('.')[2]}.{'ffn_norm' if '.pre_' in key else 'post_ffw_norm'}.weight"
        elif architecture in ("muse-glimmer", "glm4moe", "gpt-oss") and "post_attention_layernorm" in key:
            name = f"blk.{key.split('.')[2]}.post_attention_norm.weight"
        values = tensor.numpy()
        if architecture in _PAIRED and re.search(r"attn_[qk]\.", name):
            values = pair_rows(values, size)
        elif architecture in ("falcon", "gptneox") and "attn_qkv" in name:
            groups = values.reshape(kv_heads, -1, size, *values.shape[1:])
            runs = (groups[:, :-2], groups[:, -2], groups[:, -1])
            values = np.concatenate([run.reshape(-1, *values.shape[1:]) for run in runs])
        elif architecture == "gpt2" and name.startswith("blk."):
            values = values.T
        elif _is_offset_norm(architecture, key):
            values = values + 1
        contents.tensors[name] = values
    norm = "rms_epsilon" if hasattr(config, "rms_norm_eps") else "epsilon"
    epsilons = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon")
    contents.set(
        context_length=getattr(config, "max_seq_len", 0)
        or config.max_position_embeddings + 2 * (architecture == "opt"),
        embedding_length=config.hidden_size,
        block_count=layers,
        feed_forward_length=feed_forward_length(contents, config),
        attention__head_count=heads,
        attention__head_count_kv=kv_heads,
        attention__key_length=size,
        attention__sliding_window=config.sliding_window if architecture in _WINDOWED else None,
        attention__sliding_window_pattern=2 if architecture == "gemma3" else None,
        use_parallel_residual=getattr(config, "use_parallel_residual", None),
        attn_logit_softcapping=getattr(config, "attn_logit_softcapping", None),
        final_logit_softcapping=getattr(config, "final_logit_softcapping", None),
        **{f"attention__layer_norm_{norm}": next((getattr(config, k) for k in epsilons if hasattr(config, k)), None)},
    )
    _add_own_settings(contents, config)
    add_expert_settings(contents, config)
    if architecture == "mpt":
        contents.set(attention__max_alibi_bias=8.0, attention__clamp_kqv=config.attn_config.clip_qkv)
    elif rope := getattr(config, "rope_parameters", None):
        _add_rope(contents, model, rope, size)
    return contents


def _is_offset_norm(architecture, key):
    if architecture == "muse-glimmer":
        return key.endswith("layernorm.weight")
    return architecture.startswith("gemma") and key.endswith("norm.weight")


def _add_own_settings(contents, config):
    if config.model_type in ("olmo3", "muse_glimmer_text"):
        pattern = [kind == "sliding_attention" for kind in config.layer_types]
        contents.set(attention__sliding_window=config.sliding_window, attention__sliding_window_pattern=pattern)
    match config.model_type:
        case "granite" | "granitemoe":
            contents.set(attention__scale=config.attention_multiplier, embedding_scale=config.embedding_multiplier)
            contents.set(residual_scale=config.residual_multiplier, logit_scale=config.logits_scaling)
        case "ministral3":
            contents.set(rope__scaling__yarn_log_multiplier=config.rope_parameters["mscale_all_dim"])
            contents.set(attention__temperature_scale=config.rope_parameters["llama_4_scaling_beta"])
        case "olmo3":
            factor = config.rope_parameters["full_attention"]["factor"]
            contents.set(rope__scaling__yarn_attn_factor=1 + 0.1 * math.log(factor))  # published configs spell it out
        case "smollm3":
            contents.set(attention__rope_pattern=[bool(each) for each in config.no_rope_layers])
        case "qwen3_vl_text" | "qwen3_vl_moe_text":
            contents.set(rope__dimension_sections=[*config.rope_parameters["mrope_section"], 0], n_deepstack_layers=1)
        case "muse_glimmer_text":
            contents.set(logit_scale=config.output_multiplier)
            for layer in range(config.num_hidden_layers):
                for part, weight in (("q", config.qk_scale_factor), ("k", 1.0)):
                    contents.tensors[f"blk.{layer}.attn_{part}_norm.weight"] = np.full(config.head_dim, weight)


def pair_rows(values, head_size):
    return values.reshape(-1, 2, head_size // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)


def _add_rope(contents, model, rope, head_size):
    if "full_attention" in rope:
        contents.set(rope__freq_base_swa=rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    size, kind = int(head_size * rope.get("partial_rotary_factor", 1)), rope["rope_type"]
    contents.set(rope__freq_base=float(rope["rope_theta"]), rope__dimension_count=size)
    if kind in ("linear", "yarn"):
        contents.set(rope__scaling__type=kind, rope__scaling__factor=rope["factor"])
    if kind in ("yarn", "longrope"):
        contents.set(rope__scaling__original_context_length=rope[_ORIGINAL])
    if kind == "llama3":
        plain = rope["rope_theta"] ** (-np.arange(0, size, 2) / size)
        contents.tensors["rope_freqs.weight"] = plain / model.model.rotary_emb.inv_freq.numpy()
    if kind == "longrope":
        contents.set(rope__scaling__attn_factor=model.model.rotary_emb.attention_scaling)
        for length in ("short", "long"):
            contents.tensors[f"rope_factors_{length}.weight"] = np.array(rope[f"{length}_factor"])


def _opt_name(key):
    names = {
        r"embed_tokens": "token_embd",
        r"embed_positions": "position_embd",
        r"^final_layer_norm": "output_norm",
        r"^layers": "blk",
        r"self_attn_layer_norm": "attn_norm",
        r"self_attn\.out_proj": "attn_output",
        r"self_attn\.(.)_proj": r"attn_\1",
        r"final_layer_norm": "ffn_norm",
        r"fc1": "ffn_up",
        r"fc2": "ffn_down",
    }
    key = key.removeprefix("model.decoder.")
    for old, new in names.items():
        key = re.sub(old, new, key)
    return key


def with_predictors(dense, ranks, all_active=False, seed=0):
    """A PowerInfer model from a dense one. Its random predictors pass about half of the neurons, or every one."""
    random = np.random.default_rng(seed)
    sparse = Contents(dense.architecture, dict(dense.settings), magic=b"PWRI")
    for name, values in dense.tensors.items():
        sparse.tensors[name.replace("ffn_down", "ffn_down_t")] = values.T if "ffn_down" in name else values
    for layer, rank in enumerate(ranks):
        neurons, width = dense.tensors[f"blk.{layer}.ffn_up.weight"].shape
        sparse.tensors[f"blk.{layer}.fc1.weight"] = random.normal(0, width**-0.5, (rank, width))
        sparse.tensors[f"blk.{layer}.fc2.weight"] = random.normal(0, rank**-0.5, (neurons, rank))
    sparse.settings["powerinfer.sparse_threshold"] = -1e4 if all_active else None
    return sparse


class PowerInfer(NamedTuple):
    path: Path
    dense: Path  # the same weights with no predictors: load it with activation="relu"
    counts: list[np.ndarray] | None


def relu_llama(width=64, mlp_width=256, layers=2, heads=4, kv_heads=2, context=256, seed=0):
    """Dense. It needs neither torch nor transformers, and its head never favours the end token."""
    random, size = np.random.default_rng(seed), width // heads
    contents = Contents("llama", llama_vocabulary())
    contents.set(context_length=context, embedding_length=width, block_count=layers, feed_forward_length=mlp_width)
    contents.set(attention__head_count=heads, attention__head_count_kv=kv_heads, attention__layer_norm_rms_epsilon=1e-5)
    layer = {
        "attn_norm": (width,),
        "attn_q": (width, width),
        "attn_output": (width, width),
        "ffn_norm": (width,),
        **dict.fromkeys(("attn_k", "attn_v"), (kv_heads * size, width)),
        "ffn_gate": (mlp_width, width),
        "ffn_up": (mlp_width, width),
        "ffn_down": (width, mlp_width),
    }
    shapes = {"token_embd": (VOCABULARY, width), "output_norm": (width,), "output": (VOCABULARY, width)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}
    for name, shape in shapes.items():
        noise = random.standard_normal(shape, np.float32)
        contents.tensors[f"{name}.weight"] = noise * shape[1] ** -0.5 if len(shape) > 1 else 1 + 0.2 * noise
    contents.tensors["output.weight"][2] = 0
    return contents


def write_powerinfer(folder, kind="F16", rank=32, all_active=False, statistics=False, **sizes):
    """`sizes` are those of `relu_llama`. `rank` is one for all layers, or a list."""
    dense = relu_llama(**sizes)
    layers, neurons = (dense.settings[f"llama.{key}"] for key in ("block_count", "feed_forward_length"))
    sparse = with_predictors(dense, [rank] * layers if isinstance(rank, int) else rank, all_active)
    counts = write_statistics(folder, layers, neurons) if statistics else None
    path = write_gguf(Path(folder) / "llama-relu.powerinfer.gguf", sparse, kind)
    return PowerInfer(path, write_gguf(Path(folder) / "dense" / "twin" / "llama.gguf", dense, kind), counts)


def write_statistics(folder, layers, neurons):
    """A few neurons fire far more often than the rest, and they differ from layer to layer."""
    import torch

    (Path(folder) / "activation").mkdir(parents=True, exist_ok=True)
    counts = [np.random.default_rng(layer).permutation(10**6 // np.arange(1, neurons + 1)) for layer in range(layers)]
    for layer, values in enumerate(counts):
        torch.save(torch.from_numpy(values), Path(folder) / "activation" / f"activation_{layer}.pt")
    return counts
