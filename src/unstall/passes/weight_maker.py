"""Makes a program's weights, and the ops that do no more than apply them."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import groupby

from unstall.core.frozen import frozen
from unstall.ir.encodings import Blocks, Encoding, Precision, Role
from unstall.ir.operands import Buffer, Dimension, Matrix, Split, Vector, WeightedNorm
from unstall.ir.ops import Convolve, Linear, Op
from unstall.ir.spec import GatedMlp, Mlp, Norm
from unstall.ir.stores import RecentInputs


@frozen
class WeightMaker:
    """Makes the weights of one role in one layer. How each is split follows from the buffers that it joins."""

    precision: Precision
    role: Role
    layer: int | None = None

    def name(self, short: str) -> str:
        return short if self.layer is None else f"layers.{self.layer}.{short}"

    def matrix(self, short: str, rows: int, columns: int, split: Split | None = None) -> Matrix:
        encoding = self.precision.encoding_of(self.name(short), self.role)
        return Matrix(self.name(short), rows, columns, encoding, role=self.role, layer=self.layer, split=split)

    def vector(self, short: str, size: int, split: Split | None = None) -> Vector:
        return Vector(self.name(short), size, role=self.role, layer=self.layer, split=split)

    def norm(self, short: str, norm: Norm, size: int) -> WeightedNorm:
        bias = self.vector(f"{short}.bias", size) if norm.bias else None
        return WeightedNorm(norm, self.vector(short, size), bias)

    def linear(
        self, short: str, out: Buffer, source: Buffer, bias: bool = False, norm: WeightedNorm | None = None
    ) -> Linear:
        by_rows = Split("rows", out.split) if out.split else None
        by_columns = Split("columns", source.split) if source.split else None
        weight = self.matrix(short, out.width, source.width, by_rows or by_columns)
        return Linear(out, source, weight, self.vector(f"{short}.bias", out.width, by_rows) if bias else None, norm)

    def projection(
        self,
        widths: Mapping[str, int],
        dimensions: Mapping[str, Dimension],
        source: Buffer,
        bias: bool,
        norm: WeightedNorm | None,
    ) -> tuple[Buffer, list[Op]]:
        """Parts side by side, each named by a letter. It is one matmul, unless their encodings differ."""

        def encoding_of(part: str) -> Encoding:
            role: Role = "rates" if dimensions[part] == "value_heads" else self.role
            return self.precision.encoding_of(self.name(part), role)

        def kind_of(part: str) -> tuple[Encoding, str]:
            encoding = encoding_of(part)
            return encoding, part if isinstance(encoding, Blocks) and encoding.permuted else ""  # each has its order

        def buffer_of(parts: str) -> Buffer:
            return Buffer(parts, sum(widths[part] for part in parts), split=tuple(dimensions[part] for part in parts))

        whole, first_column = buffer_of("".join(widths)), 0
        ops: list[Op] = []
        for (encoding, _), parts in groupby(widths, kind_of):
            run = buffer_of("".join(parts))
            op = self.linear(run.name, run, source, bias, norm)
            ops.append(replace(op, out=whole, weight=replace(op.weight, encoding=encoding), first_column=first_column))
            first_column += run.width
        return whole, ops

    def convolution(
        self, source: Buffer, channels: int, split: tuple[Dimension, ...], taps: int, bias: bool
    ) -> Convolve:
        assert self.layer is not None
        return Convolve(
            Buffer("convolved", channels, split=split),
            source,
            RecentInputs(self.layer, taps - 1, channels),
            self.vector("taps", taps * channels, Split("rows", split * taps)),
            self.vector("taps.bias", channels, Split("rows", split)) if bias else None,
        )

    def mlp(self, mlp: Mlp, out: Buffer, source: Buffer, norm: WeightedNorm | None = None) -> tuple[Linear, Linear]:
        """The two matmuls that add its result to `out`."""
        up = self.linear("up", neurons("hidden", mlp.width), source, mlp.bias, norm)
        if isinstance(mlp, GatedMlp):
            gate = self.linear("gate", up.out, source, mlp.bias)
            up = replace(up, gate=gate.weight, gate_bias=gate.bias)
        down = self.linear("down", out, up.out, mlp.bias)
        return replace(up, activation=mlp.activation), replace(down, accumulate=True)


def neurons(name: str, width: int) -> Buffer:
    return Buffer(name, width, split=("neurons",))
