"""Every field of transformers' config classes is followed, refused, or known to leave a text's logits alone."""

import dataclasses
import re

import pytest

from tests.support.checkpoints import VARIANTS, tiny
from unstall.families import architecture_of, modernise
from unstall.families.config import Config
from unstall.hf.versions import IS_VERSION_4, PreTrainedConfig

pytestmark = pytest.mark.skipif(IS_VERSION_4, reason="its config classes declare no fields")

# For training, for other heads than the language model's, or for generating.
WITHOUT_EFFECT = re.compile(r".*(dropout|pdrop|layerdrop|_token_id)|initializer_range|use_cache|summary_.*")
OF_ROUTERS = {"output_router_logits", "router_aux_loss_coef", "router_jitter_noise"}  # the drop-in refuses the first
OWN_WITHOUT_EFFECT = {
    "llama": {"pretraining_tp"},
    "qwen3": {"sliding_window", "layer_types", "max_window_layers"},  # read once use_sliding_window is set
    "qwen3_moe": {"sliding_window"},
    "glm4_moe": {"num_mtp_layers"},  # read as num_nextn_predict_layers, which it is saved as
    # Every head has its own key, and the size of its rotated part overwrites head_dim.
    "deepseek_v2": {"pretraining_tp", "num_key_value_heads", "head_dim"},
    "deepseek_v3": {"pretraining_tp", "num_key_value_heads", "num_mtp_layers"},
    "glm4_moe_lite": {"pretraining_tp", "num_key_value_heads"},
    "mistral4": {"pretraining_tp", "num_key_value_heads"},
    "nemotron_h": {
        *("chunk_size", "use_mamba_kernels", "mamba_ssm_cache_dtype", "residual_in_fp32", "moe_shared_expert_overlap"),
        *("time_step_min", "time_step_max", "time_step_floor", "rescale_prenorm_residual"),  # for initialising
        *("num_nextn_predict_layers", "mtp_layers_block_type", "num_logits_to_keep"),
        *("expand", "mamba_proj_bias"),  # the sizes of the heads, and use_bias, decide these
    },
    "granitemoehybrid": {"mamba_chunk_size"},
    "lfm2": {"full_attn_idxs"},  # read where there are no layer_types
    "gpt_neox": {"is_decoder"},
    "gpt2": {"reorder_and_upcast_attn"},  # the softmax is always in float32, as for the next two
    "gpt_bigcode": {"scale_attention_softmax_in_fp32", "attention_softmax_in_fp32"},
    "mpt": {"init_device", "embedding_fraction", "learned_pos_emb"},  # the last is read where there is no ALiBi
    "opt": {"init_std"},
}


def test_no_field_is_ignored(monkeypatch):
    asked, get = set(), Config.get
    monkeypatch.setattr(Config, "get", lambda self, key, *default: asked.add(key) or get(self, key, *default))
    common, ignored = {field.name for field in dataclasses.fields(PreTrainedConfig)}, {}
    for variant in VARIANTS:
        config = tiny(variant).model.config
        values = modernise(variant, config.to_dict())
        asked.clear()
        architecture_of(variant, values)
        fields = {field.name for field in dataclasses.fields(config.get_text_config())} - common
        renamed = config.get_text_config().to_dict().keys() - values.keys()
        unread = {name for name in fields - asked - renamed - OF_ROUTERS if not WITHOUT_EFFECT.fullmatch(name)}
        # One setting may matter only beside another, so it is enough that some variant of the family reads it.
        ignored[values["model_type"]] = unread & ignored.get(values["model_type"], unread)
    assert {family: names for family, names in ignored.items() if names} == OWN_WITHOUT_EFFECT
