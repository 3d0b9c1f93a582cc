"""Tiny random checkpoints of every family, written by transformers, whose model is then the oracle.

folder, model = tiny("falcon-40b")          # shared and cached: copy the folder before changing it
expected = oracle_logits(model, ids)
"""

import atexit
import copy
import json
import shutil
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

VOCABULARY = 320  # a few rows more than the tokenizers in tests.support.tokenizers have

_GPT = {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 256}
_PLAIN = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
_MULTI_HEAD = {**_PLAIN, "intermediate_size": 88}
_GROUPED = {**_MULTI_HEAD, "num_key_value_heads": 2}
_GEMMA = {**_GROUPED, "head_dim": 16, "query_pre_attn_scalar": 10, "sliding_window": 5}
_GEMMA3 = {
    **_GEMMA,
    "sliding_window_pattern": 2,
    "rope_theta": 500.0,
    "rope_local_base_freq": 50.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
_GEMMA4 = {
    **_GROUPED,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "sliding_window": 5,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
}
_GEMMA4_SMALL = {  # the form of E2B
    **_GEMMA4,
    "vocab_size_per_layer_input": VOCABULARY,
    "hidden_size_per_layer_input": 24,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
_QWEN3_5 = {
    **_GROUPED,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,  # with as many as value heads, GGUF's other order would not show
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_theta": 300.0, "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
}
_QWEN3_5_SIZES = {"linear_num_value_heads": 2, "linear_key_head_dim": 40, "linear_value_head_dim": 24}
_LFM = {**_GROUPED, "num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_LFM3 = {**_LFM, "layer_types": ["conv", "full_attention", "sliding_attention"], "head_dim": 16, "sliding_window": 5}
_MPT = {"d_model": 160, "n_heads": 2, "n_layers": 2, "max_seq_len": 256}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}
_QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_ORIGINAL = "original_max_position_embeddings"
_LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 9.0]}


def _rope(kind, **settings):
    return {**_GROUPED, "rope_parameters": {"rope_type": kind, "rope_theta": 300.0, **settings}}


def _multimodal(text_type, text, vision, **outer):
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    inner = {**text, **ids, "model_type": text_type, "vocab_size": VOCABULARY}
    return {"text_config": inner, "vision_config": vision, **outer}


_YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 32.0, _ORIGINAL: 8}
_MINISTRAL3 = {
    **_GROUPED,
    "head_dim": 16,
    "rope_parameters": {**_YARN, "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.5},
}
_PIXTRAL = {**_VISION, "model_type": "pixtral", "patch_size": 8}
_QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 48}
_MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}

_GRANITE_HYBRID = {
    **_GROUPED,
    **_MULTIPLIERS,
    "layer_types": ["mamba", "attention"],
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 64,
    "mamba_n_heads": 6,
    "mamba_d_state": 16,
    "mamba_chunk_size": 16,
}
_MAMBA_SIZES = {
    "mamba_n_heads": 4,
    "mamba_n_groups": 2,
    "mamba_d_state": 20,
    "mamba_d_conv": 3,
    "mamba_proj_bias": True,
}

_LOCAL_EXPERTS = {"intermediate_size": 40, "num_local_experts": 6, "num_experts_per_tok": 2}
_EXPERTS = {"moe_intermediate_size": 24, "num_experts": 8, "num_experts_per_tok": 3}
_SHARED_EXPERT = {**_EXPERTS, "shared_expert_intermediate_size": 40}
_GROUPS_OF_EXPERTS = {
    "moe_intermediate_size": 24,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.8,
}
_QWEN_TOWER = {**_QWEN_VISION, "patch_size": 2, "num_position_embeddings": 4}
_NEMOTRON = {
    **{key: value for key, value in _GROUPED.items() if key != "num_hidden_layers"},
    "head_dim": 16,
    "mamba_num_heads": 4,
    "mamba_head_dim": 16,
    "ssm_state_size": 16,
    "n_groups": 2,
    "chunk_size": 16,
}
_NEMOTRON_EXPERTS = {
    **_NEMOTRON,
    **_GROUPS_OF_EXPERTS,
    "n_shared_experts": 1,
    "moe_shared_expert_intermediate_size": 40,
}
_GEMMA4_EXPERTS = {  # the form of 26B-A4B
    **_GEMMA4,
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 24,
}
_LATENT = {
    **_GROUPED,
    **_GROUPS_OF_EXPERTS,
    "num_key_value_heads": _GROUPED["num_attention_heads"],
    "kv_lora_rank": 20,
    "q_lora_rank": 28,
    "qk_nope_head_dim": 14,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "rms_norm_eps": 1e-2,  # unlike the latents' own
}


def _latent_yarn(gain, **more):
    rope = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 4.0, "original_max_position_embeddings": 8}
    return {"rope_parameters": {**rope, "mscale": gain, "mscale_all_dim": gain, **more}}


MIXTURES = {
    "deepseek-v2": (
        "deepseek_v2",
        {**_LATENT, **_latent_yarn(0.707), "q_lora_rank": None, "topk_method": "group_limited_greedy"},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        {**_LATENT, **_latent_yarn(1.0), "first_k_dense_replace": 1, "attention_bias": True},
    ),
    "glm4-moe-lite": ("glm4_moe_lite", {**_LATENT, "n_group": 1, "topk_group": 1, "rope_interleave": False}),
    "mistral4": (
        "mistral3",
        _multimodal(
            "mistral4", {**_LATENT, **_latent_yarn(1.0, llama_4_scaling_beta=0.5)}, _PIXTRAL, tie_word_embeddings=False
        ),
    ),
    "gemma4-moe": ("gemma4_text", _GEMMA4_EXPERTS),
    "nemotron-h-moe": ("nemotron_h", {**_NEMOTRON_EXPERTS, "hybrid_override_pattern": "EM*-E", "mlp_bias": True}),
    "nemotron-h-latent": (
        "nemotron_h",
        {**_NEMOTRON_EXPERTS, "hybrid_override_pattern": "ME*E", "moe_latent_size": 20},
    ),
    "granite-moe": ("granitemoe", {**_GROUPED, **_MULTIPLIERS, **_LOCAL_EXPERTS, "tie_word_embeddings": True}),
    "granite-hybrid-moe": ("granitemoehybrid", {**_GRANITE_HYBRID, **_LOCAL_EXPERTS}),
    "qwen2-moe": ("qwen2_moe", {**_GROUPED, **_SHARED_EXPERT, **_QWEN_WINDOW, "mlp_only_layers": [0]}),
    "qwen3-moe": ("qwen3_moe", {**_GROUPED, **_EXPERTS, "head_dim": 16, "norm_topk_prob": True}),
    "qwen3-vl-moe": (
        "qwen3_vl_moe",
        _multimodal(
            "qwen3_vl_moe_text",
            {**_rope("default", mrope_section=[2, 2, 2]), **_EXPERTS},
            {**_QWEN_TOWER, "deepstack_visual_indexes": [0]},
        ),
    ),
    "qwen3-next": (
        "qwen3_next",
        {**_QWEN3_5, **_SHARED_EXPERT, "decoder_sparse_step": 2, "rope_parameters": {"rope_theta": 300.0}},
    ),
    "qwen3.5-moe": ("qwen3_5_moe", _multimodal("qwen3_5_moe_text", {**_QWEN3_5, **_SHARED_EXPERT}, _QWEN_TOWER)),
    "mixtral": ("mixtral", {**_GROUPED, **_LOCAL_EXPERTS, "sliding_window": 5}),
    "olmoe": ("olmoe", {**_GROUPED, "num_experts": 8, "num_experts_per_tok": 3, "clip_qkv": 1.5}),
    "lfm2-moe": ("lfm2_moe", {**_LFM, **_EXPERTS, "num_dense_layers": 1, "routed_scaling_factor": 1.5}),
    "glm4-moe": (
        "glm4_moe",
        {**_GROUPED, **_GROUPS_OF_EXPERTS, "head_dim": 16, "use_qk_norm": True, "attention_bias": True},
    ),
    "gpt-oss": ("gpt_oss", {**_GROUPED, **_LOCAL_EXPERTS, "head_dim": 16, "sliding_window": 5}),
    "minimax-m2": ("minimax_m2", {**_GROUPED, **_LOCAL_EXPERTS, "head_dim": 16, "rotary_dim": 8}),
}

# name: (model_type, settings)
VARIANTS = {
    **MIXTURES,
    "llama": ("llama", _rope("default")),
    "llama-relu": ("llama", {**_MULTI_HEAD, "hidden_act": "relu"}),
    "llama-biased-tied": (
        "llama",
        {**_GROUPED, "head_dim": 22, "attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    ),
    "llama3": ("llama", _rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **{_ORIGINAL: 64})),
    "llama-linear": ("llama", _rope("linear", factor=4.0)),
    "llama-dynamic": ("llama", _rope("dynamic", factor=4.0)),
    "llama-yarn": ("llama", _rope("yarn", factor=4.0, **{_ORIGINAL: 64})),
    "llama-yarn-tuned": (
        "llama",
        _rope("yarn", factor=4.0, beta_fast=4.0, mscale=2.0, mscale_all_dim=0.5, truncate=False, **{_ORIGINAL: 64}),
    ),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 5}),
    "mistral-no-window": ("mistral", {**_GROUPED, "sliding_window": None, "head_dim": 16}),
    "ministral": (
        "ministral",
        {**_GROUPED, "head_dim": 16, "sliding_window": 5, "layer_types": ["full_attention", "sliding_attention"]},
    ),
    "qwen2": ("qwen2", {**_GROUPED, "sliding_window": 5, "tie_word_embeddings": True}),
    "qwen2-window": ("qwen2", {**_GROUPED, **_QWEN_WINDOW}),
    "qwen3": ("qwen3", {**_GROUPED, "head_dim": 16}),
    "qwen3-vl": (
        "qwen3_vl",
        _multimodal(
            "qwen3_vl_text",
            {**_rope("default", mrope_section=[4, 2, 2], mrope_interleaved=True), "head_dim": 16},
            {**_QWEN_VISION, "patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]},
        ),
    ),
    "granite": ("granite", {**_GROUPED, **_MULTIPLIERS, "attention_bias": True, "mlp_bias": True}),
    "granite-hybrid": ("granitemoehybrid", _GRANITE_HYBRID),
    "granite-hybrid-grouped": (
        "granitemoehybrid",
        {**_GRANITE_HYBRID, **_MAMBA_SIZES, "position_embedding_type": "rope", "tie_word_embeddings": True},
    ),
    "nemotron-h": ("nemotron_h", {**_NEMOTRON, "hybrid_override_pattern": "M-*-M", "use_bias": True}),
    "ministral3": ("ministral3", {**_MINISTRAL3, "sliding_window": 5}),
    "mistral3": ("mistral3", _multimodal("ministral3", _MINISTRAL3, _PIXTRAL)),
    "mistral3-small": (
        "mistral3",
        _multimodal("mistral", {**_GROUPED, "sliding_window": None}, _PIXTRAL, tie_word_embeddings=False),
    ),
    "muse-glimmer": (
        "muse_glimmer",
        _multimodal(
            "muse_glimmer_text",
            {**_GROUPED, "head_dim": 16, "sliding_window": 5, "final_logit_softcapping": 2.0, "post_norm_eps": 0.01},
            {**_VISION, "patch_size": 2},
            out_hidden_size=32,
            projector_hidden_size=8,
        ),
    ),
    "smollm3": ("smollm3", {**_GROUPED, "no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 5}),
    "olmo2": ("olmo2", _GROUPED),
    "olmo3": (
        "olmo3",
        {
            **_GROUPED,
            "sliding_window": 5,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
                "full_attention": _YARN,
            },
        },
    ),
    "qwen3.5": ("qwen3_5_text", _QWEN3_5),
    "qwen3.5-multimodal": (
        "qwen3_5",
        _multimodal(
            "qwen3_5_text",
            {**_QWEN3_5, **_QWEN3_5_SIZES, "attention_bias": True},
            {**_QWEN_VISION, "patch_size": 2, "num_position_embeddings": 4},
        ),
    ),
    "lfm2": ("lfm2", {**_LFM, "intermediate_size": 130, "block_multiple_of": 32}),
    "lfm2-biased": ("lfm2", {**_LFM, "conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
    "lfm3": ("lfm3", _LFM3),
    "lfm3-bare": ("lfm3", {**_LFM3, "use_sandwich_norm": False, "use_attention_gate": False, "attention_bias": True}),
    "phi": ("phi", _MULTI_HEAD),
    "phi-head-norms": ("phi", {**_GROUPED, "qk_layernorm": True}),
    "phi3": ("phi3", {**_GROUPED, "sliding_window": 5}),
    "phi3-longrope": ("phi3", {**_GROUPED, "partial_rotary_factor": 0.5, _ORIGINAL: 64, "rope_parameters": _LONGROPE}),
    "gemma": ("gemma", {**_GROUPED, "head_dim": 16}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", _GEMMA3),
    "gemma3-multimodal": (
        "gemma3",
        {
            "text_config": {**_GEMMA3, "vocab_size": VOCABULARY},
            "vision_config": {**_VISION, "patch_size": 8},
            "mm_tokens_per_image": 4,
        },
    ),
    "gemma4": ("gemma4_text", _GEMMA4_SMALL),
    "gemma4-multimodal": ("gemma4", {"text_config": {**_GEMMA4_SMALL, "vocab_size": VOCABULARY}}),
    "gemma4-unified": (
        "gemma4_unified_text",
        {**_GEMMA4, "global_head_dim": 512, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
    ),
    "gpt-neox": ("gpt_neox", {**_MULTI_HEAD, "rotary_pct": 0.5, "rotary_emb_base": 300}),
    "gpt-neox-sequential": (
        "gpt_neox",
        {**_MULTI_HEAD, "hidden_size": 64, "use_parallel_residual": False, "attention_bias": False},
    ),
    "starcoder2": ("starcoder2", {**_GROUPED, "sliding_window": 5}),
    "gpt2": ("gpt2", _GPT),
    "gpt2-scaled-by-layer": ("gpt2", {**_GPT, "scale_attn_by_inverse_layer_idx": True, "n_inner": 48}),
    "gpt2-unscaled": ("gpt2", {**_GPT, "scale_attn_weights": False, "tie_word_embeddings": False}),
    "starcoder": ("gpt_bigcode", _GPT),
    "starcoder-multi-head": ("gpt_bigcode", {**_GPT, "multi_query": False, "activation_function": "gelu"}),
    "mpt": ("mpt", _MPT),
    "mpt-clipped": (
        "mpt",
        {**_MPT, "d_model": 48, "n_heads": 6, "attn_config": {"clip_qkv": 1.0, "softmax_scale": 0.5}},
    ),
    "falcon-7b": ("falcon", {**_PLAIN, "hidden_size": 70, "num_attention_heads": 7}),
    "falcon-40b": ("falcon", {**_PLAIN, "new_decoder_architecture": True, "num_kv_heads": 2}),
    "falcon-11b": (
        "falcon",
        {**_PLAIN, "new_decoder_architecture": True, "num_kv_heads": 2, "num_ln_in_parallel_attn": 1},
    ),
    "falcon-alibi": (
        "falcon",
        {**_PLAIN, "num_attention_heads": 6, "alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    ),
    "opt": ("opt", {**_PLAIN, "ffn_dim": 88}),
    "opt-350m": ("opt", {**_PLAIN, "ffn_dim": 88, "word_embed_proj_dim": 24, "do_layer_norm_before": False}),
    "opt-bare": ("opt", {**_PLAIN, "ffn_dim": 88, "enable_bias": False, "layer_norm_elementwise_affine": False}),
}


class Tiny(NamedTuple):
    folder: Path
    model: Any


@cache
def scratch():
    folder = Path(tempfile.mkdtemp(prefix="unstall-tests-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _offsets_norms(kind):
    return kind.startswith(("gemma", "qwen3_5", "qwen3_next")) and not kind.startswith("gemma4")


def random_model(variant, seed=0, **changes):
    """Its weights are large enough for attention to be sharp and for caps and clips to act. No token ends a text."""
    import torch
    import transformers

    from unstall.hf.versions import config_keywords

    kind, settings = VARIANTS[variant]
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    values = copy.deepcopy({"model_type": kind, "vocab_size": VOCABULARY, **ids, **settings, **changes})
    config = transformers.AutoConfig.for_model(**config_keywords(values))
    auto = transformers.AutoModelForImageTextToText if "text_config" in values else transformers.AutoModelForCausalLM
    model = auto.from_config(config, attn_implementation="eager", dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith(("A_log", "dt_bias")):
            parameter.data = 0.5 * noise - 1.5  # a slow decay, so that old tokens still count
        elif name.endswith(("router.scale", "per_expert_scale")):
            parameter.data = (1 + 0.2 * noise) * (len(noise) ** 0.5 if name.endswith(".scale") else 1)
        elif name.endswith(("sinks", "_proj_bias")):  # gpt-oss's. These biases reach the limits of its SwiGLU
            parameter.data = noise * (4 if "gate_up" in name else 1)
        elif parameter.ndim == 3 and ".experts." not in name:  # a convolution's taps
            parameter.data = 0.5 * noise
        elif parameter.ndim > 1:
            parameter.data = noise * parameter.shape[-1 if parameter.ndim == 3 else 1] ** -0.5
        else:
            parameter.data = 0.2 * noise + (
                name.endswith("weight") and ("linear_attn" in name or not _offsets_norms(kind))
            )
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5, generator=generator)
        elif name.endswith(("e_score_correction_bias", "expert_bias")):
            buffer.normal_(0, 0.2, generator=generator)
    return model.eval().requires_grad_(False)


def resized(variant, **sizes):
    """`random_model`, with the changes made to the text model if it is multimodal."""
    inner = VARIANTS[variant][1].get("text_config")
    if "kv_lora_rank" in (inner or VARIANTS[variant][1]) and "num_attention_heads" in sizes:  # it has no groups
        sizes["num_key_value_heads"] = sizes["num_attention_heads"]
    return random_model(variant, **({"text_config": inner | sizes} if inner else sizes))


@cache
def tiny(variant):
    """Safetensors and a config, with no tokenizer."""
    model, folder = random_model(variant), scratch() / variant
    model.save_pretrained(folder)
    return Tiny(folder, model)


def copy_of(variant, folder, **changes):
    """A private copy of the folder, with these keys of its config changed."""
    shutil.copytree(tiny(variant).folder, folder, dirs_exist_ok=True)
    edit_json(Path(folder) / "config.json", **changes)
    return Path(folder)


def edit_json(path, **changes):
    """A value of `...` removes the key."""
    values = {**(json.loads(path.read_text()) if path.exists() else {}), **changes}
    path.write_text(json.dumps({key: value for key, value in values.items() if value is not ...}))


def oracle_logits(model, ids):
    import torch

    with torch.no_grad():
        return model(input_ids=torch.tensor([list(ids)]), use_cache=False).logits[0].numpy()


def some_ids(count=24):
    return np.random.default_rng(1).integers(3, 256, count).tolist()


def assert_same_logits(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 1e-4 * np.ptp(expected)


def checkpoint_of(source, **keywords):
    """Opened as `unstall.load` would with these keywords."""
    from unstall.formats.opening import open_checkpoint
    from unstall.load_options import LoadOptions

    return open_checkpoint(source, LoadOptions.checked(**keywords))


def reference_logits(checkpoint, ids):
    """Through the plain NumPy back end, which checks a checkpoint without any kernel."""
    from tests.support.reference import ReferenceBackend
    from tests.support.specs import make_step

    backend = ReferenceBackend(checkpoint.spec, checkpoint.open_weights())
    step = make_step((ids, 0, range(len(ids) // backend.limits.page_size + 1)))
    return np.stack([drawn.logits for drawn in backend.submit(step).result()])
