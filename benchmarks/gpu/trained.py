"""Trained weights, in any encoding, against transformers in float32 on the same values."""

import json
from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle, islice
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer

from benchmarks.cpu.quality import texts
from benchmarks.gpu.jobs import Row, Setting
from benchmarks.gpu.rounding import IMPORTED, CodedMatrix, rounded
from unstall.api.loading import start
from unstall.engine.sequence import Request
from unstall.formats.memory import MemoryCheckpoint
from unstall.ir.weights import ArraySource
from unstall.load_options import LoadOptions
from unstall.model import runtime_of

_PARTS = {"q": "q", "k": "k", "v": "v", "o": "out", "gate": "gate", "up": "up", "down": "down"}  # theirs, and ours
_READ_TOKENS = 1024  # the first of the text, for each of which logits are compared. Also the reference's longest step


def text_ids(setting: Setting, count: int) -> list[int]:
    """Prose, code, and then Python's own manual."""
    text = "\n\n".join([*texts().values(), *(" ".join(topics[name].split()) for name in sorted(topics))])
    ids = Tokenizer.from_file(str(setting.trained / "tokenizer.json")).encode(text[: 8 * count]).ids
    return list(islice(cycle(ids), count))


def compare(setting: Setting, weights: str, kv_cache: str, context: int | None = None) -> Iterator[Row]:
    """Reading gives logits for every token, in short steps. A reply follows a prompt that was read in long ones."""
    new = setting.sizes.new // 2
    prompt = text_ids(setting, (context or setting.sizes.long_prompt + new) - new)
    config = _config_for(setting, len(prompt) + new)
    checkpoint, values = _checkpoint(setting, config, weights)
    keywords = {"quantize": weights} if weights in ("int8", "int4") else {}
    keywords |= {"dtype": "float16" if weights == "float16" else "bfloat16", "kv_cache": kv_cache}
    options = LoadOptions.checked(**setting.loading, **keywords, cache_tokens=len(prompt) + new + 64)
    # These few steps need a fraction of the kernels, and compile them as they go.
    with patch("unstall.backends.torch.toolchain.compile_kernels"), start(checkpoint, options) as model:
        held = {name for part in model.placement.parts for name in part.encoding.split("+")}
        if (IMPORTED[weights].label if weights in IMPORTED else weights) not in held:
            raise RuntimeError(f"The model was loaded as {held}, and not as {weights}.")
        read = torch.from_numpy(model.logits(prompt[:_READ_TOKENS]))
        with runtime_of(model).submission(every_token=True) as submission:
            submission.start([Request(prompt, new, keep_logits=True)])
            drawn = [event.drawn for events in submission.bursts() for event in events]
        replied = torch.stack([each.logits.cpu() for each in drawn])

    ids = [*prompt, *(each.token for each in drawn[:-1])]
    their_read, their_replied = _reference(setting, config, values, ids, new)
    following = torch.tensor(ids[1 : len(read) + 1])
    their_read = their_read[: len(read)]
    ours, theirs = (torch.nn.functional.cross_entropy(rows, following).exp().item() for rows in (read, their_read))
    yield {
        "table": "Trained weights, against transformers in float32",
        "Tokens": len(ids) + 1,
        "Perplexity": ours,
        "Theirs": theirs,
        "Perplexity's difference": abs(ours / theirs - 1),
        "KL, reading": _divergence(their_read, read),
        "KL, replying": _divergence(their_replied, replied),
    }


def _config_for(setting: Setting, context: int) -> dict[str, Any]:
    """Past its own context, a model needs slower rotations to make sense."""
    config = json.loads((setting.trained / "config.json").read_text())
    stretch = max(1, context / config["max_position_embeddings"])
    rope = config.get("rope_parameters", config)
    rope["rope_theta"] *= stretch**2
    return config | {"max_position_embeddings": max(context, config["max_position_embeddings"])}


def _checkpoint(setting: Setting, config: dict[str, Any], weights: str) -> tuple[MemoryCheckpoint, dict[str, Any]]:
    """With the values that it stands for. A matrix whose rows are not whole blocks of the encoding stays in floats."""
    values = {name: tensor.float() for name, tensor in load_file(setting.trained / "model.safetensors").items()}
    sources: dict[str, Any] = {name: ArraySource(tensor.numpy()) for name, tensor in values.items()}
    stored, encoding = {}, IMPORTED.get(weights)
    for name, tensor in values.items():
        if encoding and name.endswith("_proj.weight") and tensor.shape[1] % encoding.column_multiple == 0:
            codes = rounded(tensor.numpy(), encoding)
            sources[name], values[name] = CodedMatrix(codes, len(tensor)), torch.from_numpy(codes.decode())
            _, _, layer, _, part, _ = name.split(".")
            stored[f"layers.{layer}.{_PARTS[part.removesuffix('_proj')]}"] = encoding
    return replace(MemoryCheckpoint.from_state_dict("trained", config, sources), stored=stored), values


def _reference(
    setting: Setting, config: dict[str, Any], values: dict[str, Any], ids: list[int], last: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits of the first tokens and of the last. All of a long text at once would not fit."""
    from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

    with torch.device(setting.device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.float32).eval()
    head = {"lm_head.weight": values["model.embed_tokens.weight"]}  # unless it has its own
    model.load_state_dict(head | values)
    cache, logits = DynamicCache(), []
    with torch.no_grad():
        for part in torch.tensor([ids], device=setting.device).split(_READ_TOKENS, 1):
            logits.append(model(part, past_key_values=cache, logits_to_keep=last if logits else 0).logits[0].cpu())
    return logits[0], torch.cat(logits[-2:])[-last:]


def _divergence(reference: torch.Tensor, logits: torch.Tensor) -> float:
    p, q = reference.log_softmax(1), logits.log_softmax(1)
    return (p.exp() * (p - q)).sum(1).mean().item()
