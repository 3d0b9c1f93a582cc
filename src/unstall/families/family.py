"""What a family's file declares, and helpers for rewriting the keys of old configs."""

from collections.abc import Callable, Mapping
from dataclasses import field

from unstall.core.frozen import frozen
from unstall.families.config import Config, Values
from unstall.families.draft_heads import DraftHeadForm
from unstall.families.gguf_settings import GgufSettings
from unstall.families.weight_map import Architecture

_OF_THE_WHOLE_MODEL = (
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("dtype", "tie_word_embeddings", "quantization_config", "quantization"),
)


@frozen
class GgufForm:
    """How one value of a GGUF file's `general.architecture` is read.

    GGUF names a tensor by its job and has undone most quirks, so `formats/gguf/layout.py` has one weight map for all
    families. The fields after `config` say where this one departs from it.
    """

    name: str
    config: Callable[[GgufSettings], Values]  # the transformers config that the converter read, as far as it is kept
    tensors: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # for a weight: the first that the file has
    weightless: tuple[str, ...] = ()  # norms outside the layers that have no tensor
    paired_rope: bool = False  # it rotates neighbouring elements of a head, where programs rotate the two halves
    fused_gate_up: bool = False  # ffn_up has the gate's rows, and then its own
    gated_queries: bool = False  # attn_q has, for each head in turn, its query and its gate
    tiled_heads: bool = False  # a DeltaNet's value heads are reordered, as `DeltaNet.tiled` describes
    position_offset: int = 0  # rows of the position table before the first position's
    relu_up: bool = False  # a ReLU follows the up projection too. Only PowerInfer's sparse MLP has that


@frozen
class Family:
    model_type: str  # as in config.json
    class_name: str  # of transformers' model
    read: Callable[[Config], Architecture]
    modernise: Callable[[Values], None] | None = None  # rewrites old keys in place, and changes nothing a second time
    old_types: tuple[str, ...] = ()  # other values of `model_type`, which `modernise` still sees
    multimodal_types: tuple[str, ...] = ()  # of checkpoints whose `text_config` is this family's. Only that part runs
    towers: tuple[str, ...] = ()  # the modules beside the text model, such as an image encoder. They are never read
    has_experts: bool = False  # or may have. Any other family's config is refused if it counts some
    old_class_names: tuple[str, ...] = ()
    activation_key: str | None = "hidden_act"  # None: no key changes it
    tokenizer_class: str | None = None  # what transformers' AutoTokenizer falls back on. None: its generic class
    overrules_tokenizer: bool = False  # it takes that class whatever the checkpoint declares
    gguf: tuple[GgufForm, ...] = ()
    draft_head: DraftHeadForm | None = None


def rename(values: Values, **new_names: str) -> None:
    """Today's key wins when both are set, and a null counts as unset."""
    for old, new in new_names.items():
        value = values.pop(old, None)
        if value is not None and values.get(new) is None:
            values[new] = value


def text_model_config(multimodal: Values, family: Family) -> Values:
    """The inner config, with those settings of the outer one that hold for the whole model."""
    inner = multimodal.get("text_config")
    values = dict(inner) if isinstance(inner, dict) else {}
    modernise_common_keys(values)
    outer = {key: multimodal[key] for key in _OF_THE_WHOLE_MODEL if multimodal.get(key) is not None}
    return {**values, **outer, "model_type": family.model_type, "architectures": [family.class_name]}


def modernise_common_keys(values: Values) -> None:
    for key in ("auto_map", "custom_pipelines"):  # these name code of the checkpoint's own, which is never run
        values.pop(key, None)
    rename(values, torch_dtype="dtype")
    if values.get("dtype") is not None:
        values["dtype"] = str(values["dtype"]).removeprefix("torch.")
