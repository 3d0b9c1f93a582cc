"""How a matrix's values are stored. Each back end repacks an encoding for its own kernels."""

from collections.abc import Mapping
from dataclasses import field
from typing import Literal

from unstall.core.frozen import frozen
from unstall.ir.stores import StoreEncoding

FloatName = Literal["float32", "bfloat16", "float16"]
Quantize = Literal["int8", "int4"]
# What a weight is for. "embedding" and "head" include the projections that lead in and out.
# "rates" are the few rows that say how fast a recurrence learns and forgets.
# An "expert" is one that a "router" chooses; a shared expert is an "mlp".
Role = Literal["embedding", "positions", "mixer", "rates", "mlp", "router", "expert", "predictor", "head"]


@frozen
class Floats:
    name: FloatName

    @property
    def label(self) -> str:
        return self.name


@frozen
class Blocks:
    """Integer codes under two levels of scales, along a row.

        with a minimum:  value = factor x scale x code + minimum_factor x minimum
        without:         value = factor x scale x (code - 2 ** (bits - 1))
        with a table:    value = factor x scale x table[code]

    `span` columns share the factors, and `group` columns share an 8-bit scale and minimum. The factors of a whole row
    are float32. Those of a shorter span are float16 or powers of two, and a row is then whole spans.
    """

    name: str
    bits: Literal[4, 5, 6, 8]
    group: int | None  # None: every scale is 1
    minimum: bool = False
    span: int | None = None  # None: the whole row
    imported: bool = False  # no quantiser makes it, so its codes can only come from a file
    variant_of: str = ""  # the name that users know it by
    table: tuple[float, ...] | None = None  # what each code stands for
    powers_of_two: bool = False  # a span's factor is one, and takes a byte

    @property
    def label(self) -> str:
        return self.variant_of or self.name


Encoding = Floats | Blocks

FLOAT32 = Floats("float32")
BFLOAT16 = Floats("bfloat16")
FLOAT16 = Floats("float16")
INT8 = Blocks("int8", 8, group=None)
# Each group of columns, and of inputs, is mixed by a Hadamard rotation, so that the inputs can be rounded to bytes too.
ROTATED8 = Blocks("rotated8", 8, group=32, variant_of="int8")
INT6 = Blocks("int6", 6, group=32)
INT4 = Blocks("int4", 4, group=32, minimum=True)
Q4_0 = Blocks("q4_0", 4, group=None, span=32, imported=True)
Q5_0 = Blocks("q5_0", 5, group=None, span=32, imported=True)
Q8_0 = Blocks("q8_0", 8, group=None, span=32, imported=True)
Q4_K = Blocks("q4_k", 4, group=32, minimum=True, span=256, imported=True)
Q5_K = Blocks("q5_k", 5, group=32, minimum=True, span=256, imported=True)
Q6_K = Blocks("q6_k", 6, group=16, span=256, imported=True)
E2M1 = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))  # 4-bit floats
MXFP4 = Blocks("mxfp4", 4, group=None, span=32, imported=True, table=E2M1, powers_of_two=True)


@frozen
class Precision:
    """The one place where a matrix's encoding is chosen. Vectors are always float32."""

    layers: Encoding
    head: Encoding  # also the embedding's: the first and last matrices suffer most from few bits
    positions: Floats
    # What the file has, by weight name. The three parts of `layers.N.qkv` go by `layers.N.q`, `.k` and `.v`. A gate
    # must have the encoding of its `up`.
    stored: Mapping[str, Encoding] = field(default_factory=dict, hash=False)
    keeps_floats: bool = False  # the file's own stay in their type
    keeps_blocks: bool = True  # the file's own stay, where floats are wanted
    cache: StoreEncoding = "operand"  # of keys and values
    skips_zeros: bool = False  # a ReLU MLP with no predictor is lowered to the sparse ops too
    rows_on_demand: bool = False  # the layers' embeddings, which outweigh the rest of a model, stay in the checkpoint

    def encoding_of(self, name: str, role: Role) -> Encoding:
        if role == "router":
            return FLOAT32  # rounding would change the choice
        by_role: dict[Role, Encoding] = {"embedding": self.head, "positions": self.positions, "head": self.head}
        if isinstance(self.layers, Blocks) and self.layers.bits < 8:
            by_role["rates"] = self.positions  # floats: an error in them compounds from token to token
        wanted, stored = by_role.get(role, self.layers), self.stored.get(name)
        if stored is None:
            return wanted
        if isinstance(stored, Floats):
            stays = self.keeps_floats
        elif isinstance(wanted, Blocks):
            stays = stored.bits <= wanted.bits  # more bits would not bring back what the file has lost
        else:
            stays = self.keeps_blocks
        return stored if stays else wanted
