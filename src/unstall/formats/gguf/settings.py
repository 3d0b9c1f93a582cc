"""Typed access to the settings of a GGUF file's architecture, and the rotary scaling that they add up to."""

from typing import Any, NoReturn

import numpy as np

from unstall.core.errors import CheckpointError
from unstall.families.config import MAX_CONTEXT, MAX_HEADS, Config
from unstall.formats.gguf.parts import Gguf
from unstall.ir.spec import MAX_HEAD_SIZE

Values = dict[str, Any]

ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_WITHOUT_EFFECT = {"vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "expert_used_count"}
ORIGINAL = "original_max_position_embeddings"


class GgufSettings(Config):
    """Those under the architecture's own prefix. It notes which were read, so that none is ignored in silence."""

    def __init__(self, model: Gguf, architecture: str) -> None:
        prefix = f"{architecture}."
        own = {key.removeprefix(prefix): value for key, value in model.settings.items() if key.startswith(prefix)}
        super().__init__(model.name, own, prefix=prefix)
        self.model, self.unread = model, set(own) - _WITHOUT_EFFECT
        self.width = self.count("embedding_length")
        self.layers = self.layer_count("block_count")
        self.query_heads = self.count("attention.head_count", most=MAX_HEADS)
        self.kv_heads = self.count("attention.head_count_kv", self.query_heads, MAX_HEADS)
        self.head_size = self.count("attention.key_length", max(1, self.width // self.query_heads))
        self.mlp_width = self.count("feed_forward_length")
        self.context = self.count("context_length", most=MAX_CONTEXT)

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return super().get(key, default)

    def refuse(self, key: str, advice: str = "Run this file with llama.cpp.") -> NoReturn:
        super().refuse(key, advice)

    def insist(self, key: str, *allowed: Any) -> None:
        if self.get(key, allowed[0]) not in allowed:
            self.refuse(key)

    def has(self, tensor: str) -> bool:
        return tensor in self.model.tensors


def rope_parameters(s: GgufSettings) -> Values:
    size = s.count("rope.dimension_count", s.head_size, MAX_HEAD_SIZE)
    rope: Values = {"rope_type": "default", "rope_theta": s.number("rope.freq_base", 10000.0)}
    if size != s.head_size:
        share = size / s.head_size
        rope["partial_rotary_factor"] = share if int(s.head_size * share) == size else (size + 0.5) / s.head_size
    kind = s.choice("rope.scaling.type", "linear", {name: name for name in ("none", "linear", "yarn", "longrope")})
    factor = s.optional_number("rope.scaling.factor") or s.optional_number("rope.scale_linear") or 1.0
    original = s.count("rope.scaling.original_context_length", s.context, MAX_CONTEXT, least=0) or s.context
    gain = s.number("rope.scaling.attn_factor", 1.0)
    always, short, long = (_divisors(s, name, size // 2) for name in ROTARY_TENSORS)
    if kind == "yarn":
        if always or short or long or gain != 1:
            s.refuse("rope.scaling.type", "It cannot combine YaRN with other rotary factors.")
        s.insist("rope.scaling.yarn_ext_factor", 1)
        s.insist("rope.scaling.yarn_log_multiplier", 0)
        # Not yarn_attn_factor, which the converter fills from either of two unlike settings. llama.cpp ignores it.
        keys = ("beta_fast", "beta_slow", "truncate")
        tuning = {key: value for key in keys if (value := s.get(f"rope.scaling.yarn_{key}")) is not None}
        return {**rope, "rope_type": "yarn", "factor": factor, ORIGINAL: original, **tuning}
    factor = factor if kind == "linear" else 1.0
    if not (always or short or long or gain != 1):
        return rope if factor == 1 else {**rope, "rope_type": "linear", "factor": factor}
    # Llama 3's scaling comes as a divisor for each frequency, which only LongRoPE's settings can say.
    if always or not (short or long):
        short = long = always or [1.0] * (size // 2)
        original = s.context
    divisors = {"short_factor": [factor * x for x in short], "long_factor": [factor * x for x in long]}
    stretch = {"factor": s.context / original, "attention_factor": gain, ORIGINAL: original}
    return {**rope, "rope_type": "longrope", **divisors, **stretch}


def _divisors(s: GgufSettings, tensor: str, count: int) -> list[float]:
    if (extent := s.model.tensors.get(tensor)) is None:
        return []
    if extent.shape != (count,) or extent.kind.block_values > 1 or extent.kind.encoding is None:
        raise CheckpointError(f"In {s.name}, {tensor} is not a list of {count} floats. Convert or download it again.")
    return s.model.values(tensor).astype(np.float32).tolist()
