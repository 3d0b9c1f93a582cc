"""Which rows of which tensor each of a program's weights is. It needs only the header, and checks every shape.

GGUF names a tensor by its job and has undone most families' quirks, so one map serves them all. A family's
`GgufForm` has the rest.
"""

from dataclasses import replace
from typing import Literal

from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.core.frozen import frozen
from unstall.families.config import MAX_SIZE, is_number
from unstall.families.gguf_settings import ROTARY_TENSORS
from unstall.formats.gguf.config import family_of, is_sparse
from unstall.formats.gguf.mixtures import MIXTURE_NAMES, Holder, holders
from unstall.formats.gguf.parts import Gguf
from unstall.formats.gguf.projections import places
from unstall.ir.spec import (
    Attention,
    DeltaNet,
    GatedMlp,
    LatentAttention,
    LayerSpec,
    Mamba2,
    Mixer,
    Mixture,
    ModelSpec,
    Predictor,
    ShortConvolution,
)
from unstall.passes.lower import weight_shapes

_NAMES = {
    "embedding": "token_embd",
    "positions": "position_embd",
    "final_norm": "output_norm",
    "head": "output",
    "attention_norm": "attn_norm",
    "query_norm": "attn_q_norm",
    "key_norm": "attn_k_norm",
    "out": "attn_output",
    "attention_out_norm": "post_attention_norm",
    "mlp_norm": "ffn_norm",
    "gate": "ffn_gate",
    "up": "ffn_up",
    "down": "ffn_down",
    "down_t": "ffn_down_t",
    "predictor_in": "fc1",
    "predictor_out": "fc2",
    "mlp_out_norm": "post_ffw_norm",
    "gated_norm": "ssm_norm",
}
_OF_RECURRENCES = {"taps": "ssm_conv1d", "out": "ssm_out"}
_BY_MIXER: dict[type, dict[str, str]] = {
    LatentAttention: {
        "latent": "attn_kv_a_mqa",
        "latent_norm": "attn_kv_a_norm",
        "query_latent": "attn_q_a",
        "query_norm": "attn_q_a_norm",
    },
    ShortConvolution: {"taps": "shortconv.conv", "out": "shortconv.out_proj"},
    DeltaNet: _OF_RECURRENCES,
    Mamba2: _OF_RECURRENCES,
}
_WHOLE_NAMES = {"decay_rates": "ssm_a", "step_bias": "ssm_dt.bias", "skip": "ssm_d"}  # nothing is added to these
_OF_DRAFT_HEADS = {"token_norm": "enorm", "hidden_norm": "hnorm", "final_norm": "shared_head_norm"}


@frozen
class RowRun:
    tensor: str
    rows: range
    paired: int = 0  # the head size, where the file has each head's two halves interleaved
    strips: tuple[int, int] | None = None  # it takes so many rows of every so many. `rows` counts those that it takes
    transposed: bool = False  # these rows are columns of the weight
    part: str = ""  # its letter, in a mixer's projection
    flattened: Literal["by rows", "by columns"] | None = None  # where the file has a matrix for a vector
    row_shape: tuple[int, ...] | None = None  # where rows do not lie along the first axis alone, as experts' do not
    scale: float = 1.0  # multiplies the file's values
    columns: range | None = None  # where it takes only some


def fit(model: Gguf, spec: ModelSpec, block: int | None = None) -> ModelSpec:
    """With what only the tensors say: which biases there are, whether the head is its own, and the predictors.

    All the layers of a draft head are in one `block`.
    """
    head = replace(spec.head, tied="output.weight" not in model.tensors, bias="output.bias" in model.tensors)
    layers = tuple(_fit_layer(model, block or index, layer) for index, layer in enumerate(spec.layers))
    return replace(spec, layers=layers, head=head)


def _fit_mixer(model: Gguf, index: int, mixer: Mixer | None) -> Mixer | None:
    def biased(*names: str) -> bool:
        return any(f"blk.{index}.{name}.bias" in model.tensors for name in names)

    match mixer:
        case None | LatentAttention():
            return mixer
        case Attention():
            return replace(mixer, qkv_bias=biased("attn_q", "attn_qkv"), out_bias=biased("attn_output"))
        case ShortConvolution():
            return replace(mixer, bias=biased("shortconv.in_proj"))
        case Mamba2():
            return replace(mixer, bias=biased("ssm_in"), convolution_bias=biased("ssm_conv1d"))
        case DeltaNet():
            orders_differ = 1 < mixer.key_heads < mixer.value_heads
            return replace(mixer, tiled=family_of(model)[1].tiled_heads and orders_differ)


def _fit_layer(model: Gguf, index: int, layer: LayerSpec) -> LayerSpec:
    layer = replace(layer, mixer=_fit_mixer(model, index, layer.mixer))
    if layer.mlp is None or isinstance(layer.mlp, Mixture):
        return layer
    mlp = replace(layer.mlp, bias=f"blk.{index}.ffn_up.bias" in model.tensors)
    if is_sparse(model):
        first = model.tensors.get(f"blk.{index}.fc1.weight")
        threshold = model.settings.get("powerinfer.sparse_threshold", 0.0)
        if first is None or not 0 < first.shape[0] <= MAX_SIZE or not is_number(threshold):
            raise CheckpointError(
                f"{model.name} is a PowerInfer file, but layer {index} has no predictor (fc1) or its threshold is "
                "not a number. Convert or download it again."
            )
        mlp = replace(mlp, activation="relu", predictor=Predictor(first.shape[0], float(threshold)))
        if isinstance(mlp, GatedMlp):
            mlp = replace(mlp, relu_up=family_of(model)[1].relu_up)
    return replace(layer, mlp=mlp)


def lay_out(model: Gguf, spec: ModelSpec) -> dict[str, list[RowRun]]:
    """For each name of `weight_shapes`. Most have one run; a projection has one for each part, and experts may too."""
    shapes = {name: shape for name, shape in weight_shapes(spec).items() if name not in family_of(model)[1].weightless}
    layout = {name: _runs(model, spec, name, shape) for name, shape in shapes.items()}
    used = {run.tensor for runs in layout.values() for run in runs} | set(ROTARY_TENSORS)
    used |= drafting_tensors(model, len(spec.layers))
    for index, layer in enumerate(spec.layers):
        if isinstance(layer.mixer, Attention) and layer.mixer.shares is not None:  # a file may have these all the same
            used |= {f"blk.{index}.attn_{part}.weight" for part in ("k", "v", "k_norm")}
        if f"blk.{index}.attn_kv_b.weight" in used:  # for a time, files had its two halves as well
            used |= {f"blk.{index}.attn_{part}_b.weight" for part in "kv"}
    if strays := sorted(name for name in model.tensors if name not in used and "attn_rot_embd" not in name):
        raise UnsupportedError(
            f"{model.name} has tensors that unstall has no use for in a {family_of(model)[1].name} model, such as "
            f"{strays[0]!r:.80}, so its results would be wrong. Run this file with llama.cpp."
        )
    return layout


def lay_out_draft_head(model: Gguf, spec: ModelSpec, block: int) -> dict[str, list[RowRun]]:
    def whole(tensor: str, *shape: int) -> RowRun:
        _check_shape(model, tensor, shape)
        return RowRun(tensor, range(shape[0]))

    width, prefix = spec.width, f"blk.{block}.nextn."
    in_layers = {name: shape for name, shape in weight_shapes(spec).items() if name.startswith("layers.")}
    join = whole(f"{prefix}eh_proj.weight", width, 2 * width)
    return {
        **{name: _runs(model, spec, name, shape, block) for name, shape in in_layers.items()},
        **{name: [whole(f"{prefix}{tensor}.weight", width)] for name, tensor in _OF_DRAFT_HEADS.items()},
        "token_join": [replace(join, columns=range(width))],
        "hidden_join": [replace(join, columns=range(width, 2 * width))],
    }


def drafting_tensors(model: Gguf, layers: int) -> set[str]:
    """A draft head's blocks follow the model's own, and change no logits."""
    if f"blk.{layers}.nextn.eh_proj.weight" not in model.tensors:
        return set()
    own = tuple(f"blk.{index}." for index in range(layers))
    return {name for name in model.tensors if name.startswith("blk.") and not name.startswith(own)}


def _runs(model: Gguf, spec: ModelSpec, name: str, shape: tuple[int, ...], block: int | None = None) -> list[RowRun]:
    weight, suffix = (name.removesuffix(".bias"), "bias") if name.endswith(".bias") else (name, "weight")
    *place, part = weight.split(".")
    prefix = f"blk.{block or place[1]}." if place else ""
    rows, form = shape[0], family_of(model)[1]

    def has(tensor: str) -> bool:
        return f"{prefix}{tensor}.weight" in model.tensors

    def run(tensor: str, start: int = 0, count: int = rows, height: int = rows) -> RowRun:
        tensor = f"{prefix}{tensor}.{suffix}"
        _check_shape(model, tensor, (height, *shape[1:]))
        return RowRun(tensor, range(start, start + count))

    if choices := form.tensors.get(part):
        return [run(next(filter(has, choices), choices[-1]))]
    if part == "positions":
        return [run("position_embd", form.position_offset, height=rows + form.position_offset)]
    if not place:
        return [run(_NAMES.get(part, part))]
    layer = spec.layers[int(place[1])]
    mixer, names = layer.mixer, _NAMES | _BY_MIXER.get(type(layer.mixer), {})
    if isinstance(mixer, LatentAttention):
        names["q"] = "attn_q_b" if mixer.query_rank else "attn_q"
        if part in ("key_up", "value_up"):
            return _up_runs(model, mixer, prefix, of_keys=part == "key_up")
    elif mixer and part == "".join(mixer.parts):
        pairs = mixer.head_size if isinstance(mixer, Attention) and form.paired_rope else 0
        return [
            replace(
                run(at.tensor, at.start, mixer.parts[at.part], at.height),
                paired=pairs if at.part in "qk" else 0,
                strips=at.strips,
                part=at.part,
            )
            for at in places(mixer, form, has)
        ]
    if isinstance(layer.mlp, Mixture):
        names |= MIXTURE_NAMES
        if found := holders(model.tensors, prefix, part, suffix, layer.mlp.count, shape):
            return [_held_run(model, holder, (rows // len(found), *shape[1:])) for holder in found]
    if part in _WHOLE_NAMES or (part in ("taps", "gated_norm") and suffix == "weight"):
        return [_mixer_vector(model, mixer, part, prefix + (_WHOLE_NAMES.get(part) or f"{names[part]}.weight"), rows)]
    if part in ("gate", "up") and form.fused_gate_up:
        return [run("ffn_up", rows if part == "up" else 0, height=2 * rows)]
    return [run("ffn_down_t" if part == "down" and is_sparse(model) else names[part])]


def _held_run(model: Gguf, holder: Holder, shape: tuple[int, ...]) -> RowRun:
    _check_shape(model, holder.tensor, holder.shape, is_vector=len(shape) == 1)
    rows = range(holder.start, holder.start + shape[0])
    return RowRun(holder.tensor, rows, strips=holder.strips, row_shape=shape[1:], scale=holder.scale)


def _up_runs(model: Gguf, attention: LatentAttention, prefix: str, of_keys: bool) -> list[RowRun]:
    """Older files have one tensor, with each head's key rows and then its value rows."""
    heads, rank, keys, values = attention.heads, attention.rank, attention.unrotated_size, attention.value_size
    both, each = f"{prefix}attn_kv_b.weight", keys + values
    if both not in model.tensors:
        name, rows, columns = ("k", rank, keys) if of_keys else ("v", values, rank)
        holder = Holder(f"{prefix}attn_{name}_b.weight", (heads, rows, columns))
        return [_held_run(model, holder, (heads * rows, columns))]
    _check_shape(model, both, (heads * each, rank))
    if of_keys:
        return [RowRun(both, range(start, start + keys), transposed=True) for start in range(0, heads * each, each)]
    return [RowRun(both, range(keys, keys + heads * values), strips=(values, each))]


def _mixer_vector(model: Gguf, mixer: Mixer | None, part: str, tensor: str, size: int) -> RowRun:
    """llama.cpp keeps some of them as matrices."""
    assert mixer and not isinstance(mixer, Attention | LatentAttention)
    shape: tuple[int, ...] = (size,)
    if part == "taps":
        shape = (mixer.channels, mixer.taps)
    elif isinstance(mixer, Mamba2) and part != "step_bias":
        shape = (mixer.norm_groups, size // mixer.norm_groups) if part == "gated_norm" else (size, 1)
    _check_shape(model, tensor, shape)
    run = RowRun(tensor, range(shape[0]))
    return run if len(shape) == 1 else replace(run, flattened="by columns" if part == "taps" else "by rows")


def _check_shape(model: Gguf, tensor: str, shape: tuple[int, ...], is_vector: bool = False) -> None:
    if (extent := model.tensors.get(tensor)) is None:
        raise CheckpointError(f"{model.name} has no tensor {tensor}. Convert or download it again.")
    if extent.shape != shape:
        raise CheckpointError(
            f"In {model.name}, {tensor} has shape {extent.shape}, but the settings call for {shape}. "
            "Convert or download it again."
        )
    if (is_vector or len(shape) == 1) and extent.kind.block_values > 1:
        raise UnsupportedError(f"In {model.name}, the vector {tensor} is quantised ({extent.kind.name}).")
