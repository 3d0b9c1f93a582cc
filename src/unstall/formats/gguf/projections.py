"""Which tensors hold the parts of a mixer's projection. Converters of different ages merge different parts."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from unstall.families.family import GgufForm
from unstall.ir.spec import Attention, DeltaNet, Mamba2, ShortConvolution

# A tensor and the parts that it holds, one under another. The first tensor that the file has for a part is the one.
_TENSORS: dict[type, dict[str, str]] = {
    Attention: {"attn_qkv": "qkv", "attn_q": "q", "attn_k": "k", "attn_v": "v", "attn_gate": "g"},
    ShortConvolution: {"shortconv.in_proj": "bcx"},
    DeltaNet: {
        "ssm_in": "qkvz",
        "ssm_ba": "ba",
        "attn_qkv_gate": "qkvz",
        "attn_qkv": "qkv",
        "attn_gate": "z",
        "ssm_beta_alpha": "ba",
        "ssm_beta": "b",
        "ssm_alpha": "a",
    },
    Mamba2: {"ssm_in": "zvkqa"},
}

_BY_KEY_HEAD = ("ssm_in", "ssm_ba")  # Qwen3-Next's, which have a share of each part for each key head in turn


class Place(NamedTuple):
    part: str
    tensor: str
    height: int  # of the tensor
    start: int
    strips: tuple[int, int] | None = None  # as in `RowRun`


def places(
    mixer: Attention | ShortConvolution | DeltaNet | Mamba2, form: GgufForm, has: Callable[[str], bool]
) -> Iterator[Place]:
    """One for each of the mixer's parts, in order."""
    heights, tensors = mixer.parts, _TENSORS[type(mixer)]
    size = mixer.head_size if isinstance(mixer, Attention) and form.gated_queries else 0
    stored = {**heights, "q": 2 * heights["q"]} if size else heights
    if isinstance(mixer, Attention):  # a merged tensor has keys and values even where the layer reads another's
        stored = {"k": mixer.kv_width, "v": mixer.kv_width, **stored}
    for part in heights:
        holder = "q" if size and part == "g" else part
        choices = [tensor for tensor, parts in tensors.items() if holder in parts]
        tensor = next(filter(has, choices), choices[-1])
        rows = [stored.get(each, 0) for each in tensors[tensor]]
        start = sum(rows[: tensors[tensor].index(holder)])
        if isinstance(mixer, DeltaNet) and tensor in _BY_KEY_HEAD:
            heads = mixer.key_heads
            yield Place(part, tensor, sum(rows), start // heads, (heights[part] // heads, sum(rows) // heads))
        elif size and holder == "q":  # each head's gate follows its query
            yield Place(part, tensor, sum(rows), start + size * (part == "g"), (size, 2 * size))
        else:
            yield Place(part, tensor, sum(rows), start)
