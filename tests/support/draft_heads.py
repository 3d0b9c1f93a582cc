"""Tiny checkpoints with a draft head under its published names, and the head's reference, in transformers' own layers.

made = with_draft_head("qwen3.5")
made.guesses(ids, 3)      # the head's likeliest token and its log-probability, three times over
"""

import re
import shutil
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import edit_json, resized, scratch
from tests.support.deepseek import converted_deepseek
from tests.support.gguf_files import converted
from tests.support.hybrid_files import converted_hybrid
from tests.support.nemotron import converted_nemotron


class Layout(NamedTuple):
    one_layer: dict[str, Any]  # makes a model whose layers are like the head's
    layers: tuple[str, str]  # how their names begin in such a model, and in the head
    names: tuple[str, str, str, str]  # of the embedding's norm, the hidden state's, the matrix and the final norm
    convert: Any
    settings: dict[str, Any]  # as in published models


def _after_two(convert, settings=None, **one_layer):
    names = tuple(f"model.layers.2.{name}" for name in ("enorm", "hnorm", "eh_proj", "shared_head.norm"))
    return Layout(
        {"num_hidden_layers": 1, **one_layer}, ("layers.0.", "model.layers.2."), names, convert, settings or {}
    )


_QWEN = Layout(
    {"num_hidden_layers": 1, "layer_types": ["full_attention"]},
    ("layers.", "mtp.layers."),
    ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm"),
    converted_hybrid,
    {},
)
LAYOUTS = {
    "deepseek-v3": _after_two(converted_deepseek, first_k_dense_replace=0),
    "glm4-moe": _after_two(converted, first_k_dense_replace=0),
    "glm4-moe-lite": _after_two(converted_deepseek, {"rope_interleave": True}, mlp_layer_types=["sparse"]),
    "qwen3-next": _QWEN._replace(settings={"decoder_sparse_step": 1}),
    "qwen3.5": _QWEN._replace(settings={"tie_word_embeddings": True}),
    "qwen3.5-moe": _QWEN,
    "nemotron-h-latent": Layout(
        {"hybrid_override_pattern": "*E"},
        ("layers.", "mtp.layers."),
        ("mtp.layers.0.enorm", "mtp.layers.0.hnorm", "mtp.layers.0.eh_proj", "mtp.layers.1.final_layernorm"),
        converted_nemotron,
        {"num_nextn_predict_layers": 1},
    ),
}


class WithDraftHead(NamedTuple):
    folder: Path
    model: Any
    head: Any  # a model of its own, of which only the layers and the final norm count
    token_norm: Any
    hidden_norm: Any
    join: Any

    @torch.no_grad()
    def guesses(self, ids, count):
        """As vLLM and SGLang draft: row i has the token after i, and the model's last hidden state at i."""
        ids, found = list(ids), []
        hidden = self.model.get_decoder()(input_ids=torch.tensor([ids[:-1]]), use_cache=False).last_hidden_state
        for _ in range(count):
            embedded = self.model.get_input_embeddings()(torch.tensor([ids[1:]]))
            joined = torch.cat([self.token_norm(embedded), self.hidden_norm(hidden)], -1) @ self.join.T
            last = self.head.get_decoder()(inputs_embeds=joined, use_cache=False).last_hidden_state[:, -1:]
            logprob, token = self.model.lm_head(last)[0, 0].log_softmax(-1).max(0)
            found.append((int(token), float(logprob)))
            ids, hidden = [*ids, int(token)], torch.cat([hidden, last], 1)
        return found


@cache
def with_draft_head(variant, **sizes):
    layout, folder = LAYOUTS[variant], scratch() / f"{variant} with a draft head {len(sizes) and hash(str(sizes))}"
    model = resized(variant, **layout.settings, **sizes)
    head = resized(variant, seed=1, **layout.settings | layout.one_layer, **sizes)
    width, generator = model.config.get_text_config().hidden_size, torch.Generator().manual_seed(2)
    final_norm = next(module for name, module in head.get_decoder().named_children() if name.startswith("norm"))
    norms = [type(final_norm)(width, eps=_epsilon(final_norm)).requires_grad_(False) for _ in range(2)]
    for norm in norms:
        norm.weight += 0.3 * torch.randn(width, generator=generator)
    join = torch.randn(width, 2 * width, generator=generator) * width**-0.5

    head.save_pretrained(folder)
    old, new = layout.layers
    own = load_file(folder / "model.safetensors").items()
    tensors = {new + name.partition(old)[2]: values for name, values in own if old in name and "visual" not in name}
    others = (norms[0].weight, norms[1].weight, join, final_norm.weight)
    tensors |= {f"{name}.weight": values.numpy() for name, values in zip(layout.names, others, strict=True)}
    model.save_pretrained(folder)
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")
    return WithDraftHead(folder, model, head, *norms, join)


def _epsilon(norm):
    return getattr(norm, "variance_epsilon", None) or norm.eps


def as_gguf(variant, **sizes):
    """As llama.cpp's converter lays it out: all of the head is one more block."""
    made, convert = with_draft_head(variant, **sizes), LAYOUTS[variant].convert
    contents, head = convert(made.model), convert(made.head).tensors
    block = contents.settings[f"{contents.architecture}.block_count"]
    for name, values in head.items():
        if name.startswith("blk."):
            name = name.replace("blk.1.attn_norm", "blk.1.post_attention_norm")
            contents.tensors[re.sub(r"\d+", str(block), name, count=1)] = values
    offset = variant.startswith("qwen")
    contents.tensors |= {
        f"blk.{block}.nextn.enorm.weight": made.token_norm.weight.numpy() + offset,
        f"blk.{block}.nextn.hnorm.weight": made.hidden_norm.weight.numpy() + offset,
        f"blk.{block}.nextn.eh_proj.weight": made.join.numpy(),
        f"blk.{block}.nextn.shared_head_norm.weight": head["output_norm.weight"],
    }
    for key, value in contents.settings.items():  # those for each layer
        if isinstance(value, list) and key.endswith(("recurrent_layers", "head_count_kv", "feed_forward_length")):
            contents.settings[key] = [*value, value[-1]]
    return contents.set(block_count=block + 1, nextn_predict_layers=1)


def in_two_shards(variant, folder):
    """A private copy, whose head is in mtp.safetensors."""
    shutil.copytree(with_draft_head(variant).folder, folder, dirs_exist_ok=True)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    of_head = ("mtp.", LAYOUTS[variant].layers[1])
    shards = {name: "mtp.safetensors" if name.startswith(of_head) else "own.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_file({name: np.array(tensors[name]) for name in tensors if shards[name] == shard}, folder / shard)
    edit_json(folder / "model.safetensors.index.json", weight_map=shards)
    return folder
