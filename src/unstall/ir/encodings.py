"""How a matrix's values are stored. Each back end repacks an encoding for its own kernels."""

from collections.abc import Mapping
from dataclasses import field
from typing import Literal

from unstall.core.frozen import frozen
from unstall.ir.stores import StoreEncoding

FloatName = Literal["float32", "bfloat16", "float16"]
Quantize = Literal["lossless", "int8", "int4"]
# What a weight is for. "embedding" and "head" include the projections that lead in and out.
# "rates" are the few rows that say how fast a recurrence learns and forgets.
# An "expert" is one that a "router" chooses; a shared expert is an "mlp".
Role = Literal["embedding", "positions", "mixer", "rates", "mlp", "router", "expert", "predictor", "head"]


@frozen
class Floats:
    name: FloatName
    lossless: bool = False  # the same values in about 12 bits, in each matrix that turns out to compress
    known_as: str = ""  # by users, if not by its name

    @property
    def label(self) -> str:
        return self.known_as or self.name


@frozen
class Blocks:
    """Integer codes under two levels of scales, along a row.

        with a minimum:     value = factor x scale x code + minimum_factor x minimum
        with a zero point:  value = factor x (code - zero)
        with a table:       value = factor x scale x table[code]
        with none:          value = factor x scale x (code - 2 ** (bits - 1))

    `span` columns share the factors and the zero, and `group` columns share an 8-bit scale and minimum. The factors of
    a whole row are float32. Those of a shorter span are float16 or powers of two, and a row is then whole spans,
    unless they are `float32_factors`.
    """

    name: str
    bits: Literal[2, 3, 4, 5, 6, 8]
    group: int | None  # None: every scale and minimum is 1
    minimum: bool = False
    span: int | None = None  # None: the whole row
    imported: bool = False  # no quantiser makes it, so its codes can only come from a file
    variant_of: str = ""  # the name that users know it by
    table: tuple[float, ...] | None = field(default=None, hash=False, repr=False)  # what each code stands for
    powers_of_two: bool = False  # a span's factor is one, and takes a byte
    float32_factors: bool = False  # a span's factor is one, and a row's last span may be short
    zero_point: bool = False
    e4m3_scales: bool = False  # a scale's byte is an 8-bit float, and not negative
    permuted: bool = False  # the columns are held in an order of their own, in which a back end gathers the inputs

    @property
    def column_multiple(self) -> int:
        """A row has a multiple of this many columns."""
        return 1 if self.span is None or self.float32_factors else self.span

    @property
    def label(self) -> str:
        return self.variant_of or self.name


Encoding = Floats | Blocks

FLOAT32 = Floats("float32")
BFLOAT16 = Floats("bfloat16")
FLOAT16 = Floats("float16")
LOSSLESS = Floats("bfloat16", lossless=True, known_as="lossless")
LOSSLESS_UNASKED = Floats("bfloat16", lossless=True)  # a program that did not ask for it is still told "bfloat16"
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
BY_NEURON = (Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K)  # the imported encodings whose rows every back end can read singly
Q4_1 = Blocks("q4_1", 4, group=None, minimum=True, span=32, imported=True)
Q5_1 = Blocks("q5_1", 5, group=None, minimum=True, span=32, imported=True)
Q2_K = Blocks("q2_k", 2, group=16, minimum=True, span=256, imported=True)
Q3_K = Blocks("q3_k", 3, group=16, span=256, imported=True)
IQ4 = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
IQ4_NL = Blocks("iq4_nl", 4, group=None, span=32, imported=True, table=IQ4)
IQ4_XS = Blocks("iq4_xs", 4, group=32, span=256, imported=True, table=IQ4)

# What quantised safetensors files hold.
INT8_ROWS = Blocks("int8_rows", 8, group=None, imported=True)
NVFP4 = Blocks("nvfp4", 4, group=16, imported=True, table=E2M1, e4m3_scales=True)
# 8-bit floats. Codes 127 and 255, which are NaN in a file, are 480 and -480 here, so an importer must look for them.
E4M3 = tuple(
    sign * (code % 8 + 8 * (code > 7)) * 2.0 ** (max(code // 8, 1) - 10) for sign in (1, -1) for code in range(128)
)
NF4 = (  # quantiles of the normal distribution
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635),
    *(-0.18477343022823334, -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725),
    *(0.24611230194568634, 0.33791524171829224, 0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
SPANS = (32, 64, 128)  # of float32 factors. A file's longer groups repeat theirs


def integers(bits: Literal[4, 8], span: int, zero_point: bool = False, permuted: bool = False) -> Blocks:
    """Float32 holds a scale of any of the three float types exactly."""
    name = f"{'u' if zero_point else ''}int{bits}_g{span}"
    return Blocks(
        name, bits, None, span=span, imported=True, float32_factors=True, zero_point=zero_point, permuted=permuted
    )


def fp8(span: int = 128) -> Blocks:
    return Blocks(f"fp8_g{span}", 8, None, span=span, imported=True, table=E4M3, float32_factors=True)


def nf4(span: int = 64) -> Blocks:
    return Blocks(f"nf4_g{span}", 4, None, span=span, imported=True, table=NF4, float32_factors=True)


# All that those three make, but for the permuted.
FLOAT_SCALED = tuple(
    encoding
    for span in SPANS
    for encoding in (
        *(integers(4, span), integers(4, span, True), integers(8, span), integers(8, span, True)),
        *(fp8(span), nf4(span)),
    )
)


def lacks_sparse_kernels(encoding: Encoding | None) -> bool:
    return isinstance(encoding, Blocks) and encoding.imported and encoding not in BY_NEURON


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
    bfloat16: Floats = BFLOAT16  # how matrices of that type are held

    def encoding_of(self, name: str, role: Role) -> Encoding:
        chosen = self._chosen(name, role)
        return self.bfloat16 if chosen == BFLOAT16 else chosen

    def _chosen(self, name: str, role: Role) -> Encoding:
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
