"""Draft heads, which papers call MTP or NextN: a layer that guesses the token after the next.

It reads the model's last hidden state at one position, after the final norm, and the embedding of the token at the
next. Each gets a norm, and one matrix joins them, the embedding first. Then come the layer, a final norm of its own,
and the model's own head. Its result after that norm takes the hidden state's place for a further guess.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from unstall.core.frozen import frozen
from unstall.families.config import Config, Values
from unstall.families.weight_map import Adjusted, Architecture, Entry, Find, Shape
from unstall.ir.spec import Embedding
from unstall.ir.views import Columns
from unstall.ir.weights import Source


@frozen
class DraftHeadForm:
    """Where a family keeps its draft head. Of several, the first makes every guess."""

    layers: Values  # in place of the config's, so that the family reads the head's layers as if they were the model's
    join: str
    norms: Mapping[str, Entry]  # "token_norm", "hidden_norm" and "final_norm"
    tower: str | None = None  # the module that has its `layers`. None: it is one more of the model's own
    count_key: str = "num_nextn_predict_layers"
    usual_count: int = 1
    check: Callable[[Config], None] = lambda config: None

    def read(self, config: Config, read_model: Callable[[Config], Architecture]) -> Architecture:
        """Its only tower is the head itself."""
        self.check(config)
        tower = self.tower or f"layers.{config.layer_count()}"
        layers = read_model(config.with_values(self.layers))
        joins = {"token_join": _Half(self.join, 0), "hidden_join": _Half(self.join, 1)}
        return replace(
            layers,
            spec=replace(layers.spec, embedding=Embedding(joins=layers.spec.final_norm)),
            weights={**layers.weights, **self.norms, **joins},
            towers=(tower,),
            moved=("layers.", f"{tower}.layers.") if self.tower else ("layers.0.", f"{tower}."),
        )


@frozen
class _Half:
    """The left or the right half of a matrix's columns."""

    module: str
    index: int

    def build(self, find: Find, shape: Shape) -> Source:
        rows, columns = shape
        first = self.index * columns
        return Columns(find(self.module, (rows, 2 * columns)), range(first, first + columns))


# The layer also has copies of the embedding and the head, which are not read.
DEEPSEEK_HEAD = DraftHeadForm(
    {"num_hidden_layers": 1, "first_k_dense_replace": 0, "mlp_layer_types": ["sparse"]},
    "layers.0.eh_proj",
    {"token_norm": "layers.0.enorm", "hidden_norm": "layers.0.hnorm", "final_norm": "layers.0.shared_head.norm"},
)
QWEN_HEAD = DraftHeadForm(
    {"num_hidden_layers": 1, "layer_types": ["full_attention"], "decoder_sparse_step": 1, "mlp_only_layers": []},
    "mtp.fc",
    {
        "token_norm": Adjusted("mtp.pre_fc_norm_embedding", offset=1.0),
        "hidden_norm": Adjusted("mtp.pre_fc_norm_hidden", offset=1.0),
        "final_norm": Adjusted("mtp.norm", offset=1.0),
    },
    tower="mtp",
    count_key="mtp_num_hidden_layers",
)
