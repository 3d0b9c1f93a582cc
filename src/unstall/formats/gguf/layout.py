"""Which rows of which tensor each of a program's weights is. It needs only the header, and checks every shape.

GGUF names a tensor by its job and has undone most families' quirks, so one map serves them all. A family's
`GgufForm` has the rest.
"""

from dataclasses import dataclass, replace

from unstall.core.errors import CheckpointError, UnsupportedError
from unstall.families.config import MAX_SIZE, is_number
from unstall.families.gguf_settings import ROTARY_TENSORS
from unstall.formats.gguf.config import family_of, is_sparse
from unstall.formats.gguf.parts import Gguf
from unstall.ir.spec import Attention, GatedMlp, LayerSpec, ModelSpec, Predictor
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
}


@dataclass(frozen=True)
class RowRun:
    tensor: str
    rows: range
    paired: int = 0  # the head size, where the file has each head's two halves interleaved


def fit(model: Gguf, spec: ModelSpec) -> ModelSpec:
    """With what only the tensors say: which biases there are, whether the head is its own, and the predictors."""
    head = replace(spec.head, tied="output.weight" not in model.tensors, bias="output.bias" in model.tensors)
    return replace(spec, layers=tuple(_fit_layer(model, *each) for each in enumerate(spec.layers)), head=head)


def _fit_layer(model: Gguf, index: int, layer: LayerSpec) -> LayerSpec:
    def biased(*names: str) -> bool:
        return any(f"blk.{index}.{name}.bias" in model.tensors for name in names)

    attention = replace(layer.mixer, qkv_bias=biased("attn_q", "attn_qkv"), out_bias=biased("attn_output"))
    mlp = replace(layer.mlp, bias=biased("ffn_up"))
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
    return replace(layer, mixer=attention, mlp=mlp)


def lay_out(model: Gguf, spec: ModelSpec) -> dict[str, list[RowRun]]:
    """For each name of `weight_shapes`. A projection has a run for each of its parts, and any other weight one."""
    shapes = {name: shape for name, shape in weight_shapes(spec).items() if name not in family_of(model)[1].weightless}
    layout = {name: _runs(model, spec, name, shape) for name, shape in shapes.items()}
    used = {run.tensor for runs in layout.values() for run in runs} | set(ROTARY_TENSORS)
    for index, layer in enumerate(spec.layers):
        if isinstance(layer.mixer, Attention) and layer.mixer.shares is not None:  # a file may have these all the same
            used |= {f"blk.{index}.attn_{part}.weight" for part in ("k", "v", "k_norm")}
    if strays := sorted(name for name in model.tensors if name not in used and "attn_rot_embd" not in name):
        raise UnsupportedError(
            f"{model.name} has tensors that unstall has no use for in a {family_of(model)[1].name} model, such as "
            f"{strays[0]!r:.80}, so its results would be wrong. Run this file with llama.cpp."
        )
    return layout


def _runs(model: Gguf, spec: ModelSpec, name: str, shape: tuple[int, ...]) -> list[RowRun]:
    weight, suffix = (name.removesuffix(".bias"), "bias") if name.endswith(".bias") else (name, "weight")
    *place, part = weight.split(".")
    prefix = f"blk.{place[1]}." if place else ""
    rows, form = shape[0], family_of(model)[1]

    def has(tensor: str) -> bool:
        return f"{prefix}{tensor}.weight" in model.tensors

    def run(tensor: str, start: int = 0, count: int = rows, height: int = rows, paired: int = 0) -> RowRun:
        tensor = f"{prefix}{tensor}.{suffix}"
        _check_shape(model, tensor, (height, *shape[1:]))
        return RowRun(tensor, range(start, start + count), paired)

    if part == "positions":
        return [run("position_embd", form.position_offset, height=rows + form.position_offset)]
    if not place:
        return [run(form.tensors[part][0] if part in form.tensors else _NAMES.get(part, part))]
    layer = spec.layers[int(place[1])]
    if part in ("qkvg", "qkv", "qk", "q"):
        runs, start = [], 0
        for letter, count in layer.mixer.parts.items():
            paired = layer.mixer.head_size if form.paired_rope and letter in "qk" else 0
            if letter == "g":
                runs.append(run("attn_gate", 0, count, count))
            elif has("attn_qkv"):
                runs.append(run("attn_qkv", start, count, rows - layer.mixer.parts.get("g", 0), paired))
            else:
                runs.append(run(f"attn_{letter}", 0, count, count, paired))
            start += count
        return runs
    if part in ("gate", "up") and form.fused_gate_up:
        return [run("ffn_up", rows if part == "up" else 0, height=2 * rows)]
    if choices := form.tensors.get(part):
        return [run(next(filter(has, choices), choices[-1]))]
    return [run("ffn_down_t" if part == "down" and layer.mlp.predictor else _NAMES[part])]


def _check_shape(model: Gguf, tensor: str, shape: tuple[int, ...]) -> None:
    if (extent := model.tensors.get(tensor)) is None:
        raise CheckpointError(f"{model.name} has no tensor {tensor}. Convert or download it again.")
    if extent.shape != shape:
        raise CheckpointError(
            f"In {model.name}, {tensor} has shape {extent.shape}, but the settings call for {shape}. "
            "Convert or download it again."
        )
    if len(shape) == 1 and extent.kind.block_values > 1:
        raise UnsupportedError(f"In {model.name}, the vector {tensor} is quantised ({extent.kind.name}).")
