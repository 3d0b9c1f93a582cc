"""Typed access to a GGUF file's settings, and the parts of a transformers config that many families make of them."""

import math
from collections.abc import Mapping
from typing import Any, NoReturn, Protocol

from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.families.config import MAX_CONTEXT, MAX_HEADS, ORIGINAL_CONTEXT, Config, Values, is_number
from unstall.ir.spec import MAX_HEAD_SIZE

ROTARY_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")
_SCALING_TYPES = {name: name for name in ("none", "linear", "yarn", "longrope")}
_GATING_FUNCTIONS = {"softmax": 1, "sigmoid": 2}
_WITHOUT_EFFECT = {"vocab_size", "tensor_data_layout", "rope.scaling.finetuned", "expert_used_count"}


class _Tensor(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...


class GgufFile(Protocol):
    name: str
    settings: dict[str, Any]

    @property
    def tensors(self) -> Mapping[str, _Tensor]: ...

    def floats(self, tensor: str, count: int) -> list[float]: ...


class GgufSettings(Config):
    """Those under the architecture's own prefix. It notes which were read, so that none is ignored in silence."""

    def __init__(self, model: GgufFile, architecture: str) -> None:
        prefix = f"{architecture}."
        own = {key.removeprefix(prefix): value for key, value in model.settings.items() if key.startswith(prefix)}
        super().__init__(model.name, own, prefix=prefix)
        self.model, self.unread = model, set(own) - _WITHOUT_EFFECT
        self.width = self.count("embedding_length")
        self.layers = self.layer_count("block_count")
        self.query_heads = self.count("attention.head_count", most=MAX_HEADS)
        self.head_size = self.count("attention.key_length", max(1, self.width // self.query_heads))
        self.context = self.count("context_length", most=MAX_CONTEXT)
        self.unread -= {"attention.head_count_kv", "feed_forward_length"}  # the tensors' shapes hold a file to these

    @property
    def kv_heads(self) -> int:
        key = "attention.head_count_kv"
        if isinstance(self.get(key), list) and len(counts := set(self.by_layer(key))) == 1:
            return self.with_values({key: counts.pop()}).count(key, most=MAX_HEADS)
        return self.count(key, self.query_heads, MAX_HEADS)

    @property
    def mlp_width(self) -> int:
        """A model with no dense MLP may give only its experts'."""
        return self.count("feed_forward_length", self.values.get("expert_feed_forward_length"))

    @property
    def expert_width(self) -> int:
        given = self.count("expert_feed_forward_length", 0, least=0)
        return given or self.mlp_width // self.count("expert_used_count")

    @property
    def own_layers(self) -> int:
        """Without those that only draft tokens."""
        return self.layers - self.count("nextn_predict_layers", 0, self.layers - 1, least=0)

    def by_layer(self, key: str) -> list[int]:
        """A count that the file gives once, or for each layer."""
        given = self.get(key)
        if not isinstance(given, list):
            return [self.count(key)] * self.layers
        if len(given) != self.layers:
            self.reject(key, f"a number, or a list of {self.layers}")
        return [self.with_values({key: each}).count(key, least=0) for each in given]

    def get(self, key: str, default: Any = None) -> Any:
        self.unread.discard(key)
        return super().get(key, default)

    def flags(self, key: str) -> list[bool]:
        """One for each layer."""
        given = self.get(key)
        if not isinstance(given, list) or len(given) != self.layers or any(each not in (0, 1) for each in given):
            self.reject(key, f"a list of {self.layers}, each true or false")
        return list(map(bool, given))

    def refuse(self, key: str, advice: str = "Run this file with llama.cpp.") -> NoReturn:
        super().refuse(key, advice)

    def insist(self, key: str, *allowed: Any) -> None:
        if self.get(key, allowed[0]) not in allowed:
            self.refuse(key)

    def has(self, tensor: str) -> bool:
        return tensor in self.model.tensors

    def window(self, default: int = 0) -> int | None:
        return self.count("attention.sliding_window", default, MAX_CONTEXT, least=0) or None

    def rms_epsilon(self) -> float:
        return self.number("attention.layer_norm_rms_epsilon")

    def layer_norm_epsilon(self) -> float:
        return self.number("attention.layer_norm_epsilon")

    def size_keys(self) -> Values:
        return {
            "hidden_size": self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.query_heads,
            "max_position_embeddings": self.context,
        }

    def window_keys(self, window: int | None, period: int) -> Values:
        slides = self.get("attention.sliding_window_pattern")
        if not isinstance(slides, list):
            period = self.count("attention.sliding_window_pattern", period)
            slides = [(layer + 1) % period != 0 for layer in range(self.layers)]
        kinds = ["sliding_attention" if window and sliding else "full_attention" for sliding in slides]
        return {"sliding_window": window or self.context, "layer_types": kinds}

    def rope_keys(self) -> Values:
        """Those of `size_keys`, with the MLP's width and RoPE."""
        return {**self.size_keys(), "intermediate_size": self.mlp_width, "rope_parameters": rope_parameters(self)}

    def llama_keys(self) -> Values:
        """Those of `rope_keys`, with grouped heads and an RMS norm."""
        heads = {"num_key_value_heads": self.kv_heads, "head_dim": self.head_size}
        return {**self.rope_keys(), **heads, "rms_norm_eps": self.rms_epsilon()}

    def expert_keys(self, count_key: str, scores: str = "softmax") -> Values:
        """`count_key` is the family's for the number of experts, and `scores` the function of its router."""
        self.insist("expert_gating_func", _GATING_FUNCTIONS[scores], 0)
        return {count_key: self.count("expert_count"), "num_experts_per_tok": self.count("expert_used_count")}

    def grouped_expert_keys(self, scores: str = "sigmoid") -> Values:
        """In DeepSeek's words."""
        return {
            **self.expert_keys("n_routed_experts", scores),
            "moe_intermediate_size": self.expert_width,
            "n_shared_experts": self.count("expert_shared_count", 0, least=0),
            "first_k_dense_replace": self.count("leading_dense_block_count", 0, least=0),
            "n_group": self.count("expert_group_count", 1, least=0) or 1,
            "topk_group": self.count("expert_group_used_count", 1, least=0) or 1,
            "routed_scaling_factor": self.optional_number("expert_weights_scale") or 1.0,
            "norm_topk_prob": self.flag("expert_weights_norm"),
        }


def rope_parameters(settings: GgufSettings) -> Values:
    size = settings.count("rope.dimension_count", settings.head_size, MAX_HEAD_SIZE)
    rope: Values = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base", 10000.0)}
    if size != settings.head_size:
        rope["partial_rotary_factor"] = share_of(size, settings.head_size)
    return {**rope, **_rope_scaling(settings, pairs=size // 2)}


def share_of(part: int, whole: int) -> float:
    """Its reader multiplies it by `whole` and rounds down, which must give `part` again."""
    share = part / whole
    return share if int(whole * share) == part else (part + 0.5) / whole


def turning_share(settings: GgufSettings) -> float:
    """Of a proportional rotation. The file has a divisor for each frequency: 1 for those that turn, then a huge one."""
    if not settings.has("rope_freqs.weight"):
        raise CheckpointError(f"{settings.name} has no tensor rope_freqs.weight. Convert or download it again.")
    divisors = settings.model.floats("rope_freqs.weight", settings.head_size // 2)
    turning = divisors.count(1.0)
    if not turning or any(divisor < 1e20 for divisor in divisors[turning:]):
        raise UnsupportedError(
            f"In {settings.name}, rope_freqs.weight scales the rotation in a way that unstall does not support for "
            "this architecture. Run this file with llama.cpp."
        )
    return share_of(turning, len(divisors))


def _rope_scaling(settings: GgufSettings, pairs: int) -> Values:
    kind = settings.choice("rope.scaling.type", "linear", _SCALING_TYPES)
    factor = settings.optional_number("rope.scaling.factor") or settings.optional_number("rope.scale_linear") or 1.0
    original = settings.count("rope.scaling.original_context_length", 0, MAX_CONTEXT, least=0) or settings.context
    gain = settings.number("rope.scaling.attn_factor", 1.0)
    # Divisors for each frequency: for any context, or for a short and a long one.
    always, short, long = (settings.model.floats(name, pairs) if settings.has(name) else [] for name in ROTARY_TENSORS)
    if kind == "yarn" and _is_yarns_gain(gain, factor):  # OLMo 3's files spell it out, and it must not count twice
        gain = 1.0
    has_own_factors = bool(always or short or long) or gain != 1

    if kind == "yarn":
        if has_own_factors:
            settings.refuse("rope.scaling.type", "It cannot combine YaRN with other rotary factors.")
        return {"rope_type": "yarn", "factor": factor, ORIGINAL_CONTEXT: original, **_yarn_tuning(settings, factor)}
    if kind != "linear":
        factor = 1.0
    if not has_own_factors:
        return {} if factor == 1 else {"rope_type": "linear", "factor": factor}
    # Llama 3's scaling comes as a divisor for each frequency, which only LongRoPE's settings can say.
    if always or not (short or long):
        short = long = always or [1.0] * pairs
        original = settings.context
    return {
        "rope_type": "longrope",
        "short_factor": [factor * divisor for divisor in short],
        "long_factor": [factor * divisor for divisor in long],
        "factor": settings.context / original,
        "attention_factor": gain,
        ORIGINAL_CONTEXT: original,
    }


def _is_yarns_gain(gain: Any, factor: float) -> bool:
    return is_number(gain) and math.isclose(gain, 1 + 0.1 * math.log(factor), rel_tol=1e-6)


def _yarn_tuning(settings: GgufSettings, factor: float) -> Values:
    settings.insist("rope.scaling.yarn_ext_factor", 1)
    # Not yarn_attn_factor, which the converter fills from either of two unlike settings. llama.cpp ignores it.
    # So it is left unread, for a warning, unless it only repeats the default.
    if _is_yarns_gain(settings.values.get("rope.scaling.yarn_attn_factor"), factor):
        settings.get("rope.scaling.yarn_attn_factor")
    given = {key: settings.get(f"rope.scaling.yarn_{key}") for key in ("beta_fast", "beta_slow", "truncate")}
    return {key: value for key, value in given.items() if value is not None}
