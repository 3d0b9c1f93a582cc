"""Tiny checkpoints with the files and quirks of well-known old ones.

Each writer fills a folder and returns transformers' model with the same weights and the right token ids.
Any code that the originals ship is present too, and fails loudly if it is run.
"""

import json

from tests.support.checkpoints import VOCABULARY, random_model
from tests.support.tokenizers import END_OF_TEXT, write_byte_level, write_llama_pieces, write_replit_pieces

FALCON_SPECIAL = (">>TITLE<<", ">>ABSTRACT<<", ">>INTRODUCTION<<", *(f">>PART{n}<<" for n in range(8)), END_OF_TEXT)


def write_bin(folder, state, shards=1):
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    if shards == 1:
        torch.save(state, folder / "pytorch_model.bin")
        return
    homes = {name: f"pytorch_model-{i % shards + 1:05}-of-{shards:05}.bin" for i, name in enumerate(state)}
    for shard in set(homes.values()):
        torch.save({name: state[name] for name in state if homes[name] == shard}, folder / shard)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))


def _write_configs(folder, config, generation):
    (folder / "config.json").write_text(json.dumps({"vocab_size": VOCABULARY, **config}))
    (folder / "generation_config.json").write_text(json.dumps({"_from_model_config": True, **generation}))
    for target in config.get("auto_map", {}).values():
        (folder / f"{target.partition('.')[0]}.py").write_text("raise SystemExit('the checkpoint\\'s code was run')\n")


def _stored_as(model, dtype):
    """The state dict in `dtype`. The float32 model is rounded to match."""
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype).float()
    return {name: tensor.to(dtype) for name, tensor in model.state_dict().items()}


def write_early_llama(folder, **changes):
    """As decapoda-research/llama-7b-hf: float16 shards, old spellings, wrong ids and empty special tokens."""
    import torch

    model = random_model("llama-relu", **{"hidden_act": "silu", "bos_token_id": 1, "eos_token_id": 2, **changes})
    state = _stored_as(model, torch.float16)
    state |= {f"model.layers.{layer}.self_attn.rotary_emb.inv_freq": torch.ones(6) for layer in range(2)}
    write_bin(folder, state, shards=3)
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": -1}
    kept = (
        "hidden_act",
        "hidden_size",
        "intermediate_size",
        "num_attention_heads",
        "num_hidden_layers",
        "rms_norm_eps",
    )
    config = {"architectures": ["LLaMAForCausalLM"], "model_type": "llama", "torch_dtype": "float16", **ids}
    config |= {"max_sequence_length": model.config.max_position_embeddings}
    _write_configs(folder, config | {key: getattr(model.config, key) for key in kept}, ids)
    write_llama_pieces(folder, tokenizer_class="LLaMATokenizer", bos_token="", eos_token="", unk_token="")
    (folder / "special_tokens_map.json").write_text("{}")
    return model


def write_launch_falcon(folder, size="40b"):
    """As Falcon-40B (`RefinedWeb`) or 7B (`RefinedWebModel`) in May 2023: ids 1 and 2, though the end token is 11."""
    import torch

    model = random_model(f"falcon-{size}", bos_token_id=11, eos_token_id=11, max_position_embeddings=2048)
    write_bin(folder, _stored_as(model, torch.bfloat16), shards=2)
    ids = {"bos_token_id": 1, "eos_token_id": 2}
    config = {
        "alibi": False,
        "architectures": ["RWForCausalLM"],
        "auto_map": {"AutoConfig": "configuration_RW.RWConfig", "AutoModelForCausalLM": "modelling_RW.RWForCausalLM"},
        "bias": False,
        "hidden_size": model.config.hidden_size,
        "layer_norm_epsilon": 1e-5,
        "n_head": model.config.num_attention_heads,
        "n_layer": 2,
        "parallel_attn": True,
        "torch_dtype": "bfloat16",
    }
    kinds = {
        "40b": {"model_type": "RefinedWeb", "n_head_kv": 2},
        "7b": {"model_type": "RefinedWebModel", "multi_query": True},
    }
    _write_configs(folder, config | kinds[size] | ids, ids)
    write_byte_level(folder, FALCON_SPECIAL, model_max_length=2048)
    return model


def write_replit(folder, early=False):
    """As replit-code-v1-3b: float32, head size 80, no caching, and a Unigram spiece.model. Early ones name no EOS."""
    model = random_model("mpt", eos_token_id=1)
    state = {name: tensor for name, tensor in model.state_dict().items() if name != "lm_head.weight"}
    config = {"d_model": 160, "n_heads": 2, "n_layers": 2, "max_seq_len": 256, "no_bias": True, "logit_scale": None}
    config |= {"emb_pdrop": 0, "resid_pdrop": 0, "init_device": "cpu", "torch_dtype": "float32", "use_cache": False}
    attention = {"alibi": True, "alibi_bias_max": 8, "attn_impl": "triton", "attn_pdrop": 0, "prefix_lm": False}
    if early:
        for new, old in (("norm_", "ln_"), ("ffn.up_proj", "mlp.mlp_up"), ("ffn.down_proj", "mlp.mlp_down")):
            state = {name.replace(new, old): tensor for name, tensor in state.items()}
        config |= {"model_type": "replit_lm", "architectures": ["ReplitLM"], "mlp_ratio": 4, **attention}
        config |= {"attn_clip_qkv": None, "attn_qk_ln": False, "low_precision_layernorm": True}
        config["auto_map"] = {"AutoModelForCausalLM": "replit_lm.ReplitLM"}
    else:
        config |= {"model_type": "mpt", "architectures": ["MPTForCausalLM"], "expansion_ratio": 4}
        config |= {"attn_config": {**attention, "clip_qkv": None, "qk_ln": False}, "learned_pos_emb": True}
        config["auto_map"] = {"AutoModelForCausalLM": "modeling_mpt.MPTForCausalLM"}
    write_bin(folder, state)
    _write_configs(folder, config, {"use_cache": False} if early else {"use_cache": False, "eos_token_id": 1})
    write_replit_pieces(folder)
    return model


def write_starcoder(folder):
    """As bigcode/starcoder: float32 shards, leftover keys, fill-in-the-middle markers and no pad token."""
    ids = {"bos_token_id": 0, "eos_token_id": 0}
    model = random_model("starcoder", **ids)
    write_bin(folder, model.state_dict(), shards=2)
    config = {"model_type": "gpt_bigcode", "architectures": ["GPTBigCodeForCausalLM"], "torch_dtype": "float32"}
    config |= {"n_embd": 48, "n_layer": 2, "n_head": 4, "n_positions": 256, "n_inner": None, "multi_query": True}
    config |= {"inference_runner": 0, "max_batch_size": None, "max_sequence_length": None, "summary_type": "cls_index"}
    _write_configs(folder, config | ids, ids)
    special = (END_OF_TEXT, "<fim_prefix>", "<fim_middle>", "<fim_suffix>")
    write_byte_level(folder, special, tokenizer_class="GPT2Tokenizer", bos_token=END_OF_TEXT, unk_token=END_OF_TEXT)
    return model
