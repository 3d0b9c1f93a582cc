"""A new op cannot be forgotten in silence: each back end runs every op, or refuses it by name at load."""

from dataclasses import dataclass, replace
from typing import get_args

import numpy as np
import pytest

from tests.native.probes import error, feed, logits, open_ops
from tests.support.opening import open_whole, whole_partition
from tests.support.reference import ReferenceBackend
from tests.support.specs import HYBRID_SPECS, MIXTURE_SPECS, PREDICTED_SPECS, SHARING_SPEC, SPECS, random_weights
from unstall.backends.native import serialize
from unstall.backends.native.trial import NativeTrial
from unstall.backends.partitions import open_partition
from unstall.backends.torch.plain import PlainOps
from unstall.backends.torch.trial import TorchTrial
from unstall.core.errors import UnsupportedError
from unstall.ir import ops
from unstall.ir.encodings import FLOAT32, INT4, Blocks, Precision
from unstall.ir.operands import Buffer, Matrix
from unstall.ir.program import layer_inputs_of, stream_of
from unstall.ir.stores import BaseStore
from unstall.passes.lower import lower, lower_layer
from unstall.placement.settings import BackendSettings
from unstall.quant.supply import WeightSupply

EVERY_OP = {kind for kind in vars(ops).values() if isinstance(kind, type) and ops.BaseOp in kind.__mro__[1:]}
MATMULS = {kind for kind in EVERY_OP if kind.kind == "matmul"}
EVERY_SPEC = SPECS | PREDICTED_SPECS | HYBRID_SPECS | MIXTURE_SPECS | {"shared-keys": SHARING_SPEC}
PRECISION = Precision(FLOAT32, FLOAT32, FLOAT32)
SETTINGS = BackendSettings("float32", 64, dtype="float32", threads=1, cache_tokens=64)


@dataclass(frozen=True)
class Unheard(ops.BaseOp):
    kind = "matmul"

    source: Buffer
    experts: tuple[Matrix, ...] = ()


class Forgotten(BaseStore):
    pass


def spec_with(kind):
    users = [spec for spec in EVERY_SPEC.values() if kind in map(type, lower(spec, PRECISION).ops)]
    assert users, f"No spec in tests/support/specs.py is lowered to {kind.__name__}, so nothing tests it."
    return users[0]


def test_the_union_and_the_torch_tables_have_every_op():
    assert set(get_args(ops.Op)) == set(PlainOps.RUNNERS) == EVERY_OP
    assert {*get_args(ops.Matmul), ops.Experts} == MATMULS
    assert {kind.kind for kind in EVERY_OP} <= set(get_args(ops.Kind))
    pytest.importorskip("triton")
    from unstall.backends.torch.kernels import TritonOps

    assert set(TritonOps.RUNNERS) == EVERY_OP


@pytest.mark.parametrize("kind", sorted(EVERY_OP, key=str), ids=lambda kind: kind.__name__)
def test_the_reference_and_both_back_ends_agree_on_a_model_with_this_op(kind):
    spec, prompt = spec_with(kind), ([1, 2, 3], 0, [0])
    weights = random_weights(spec)
    wanted = logits(ReferenceBackend(spec, weights), prompt)
    for backend in ("native", "torch"):
        assert error(logits(open_whole(backend, spec, weights, SETTINGS), prompt), wanted) < 1e-4


@pytest.mark.parametrize("kind", sorted(MATMULS, key=str), ids=lambda kind: kind.__name__)
@pytest.mark.parametrize(("backend", "trial"), [("native", NativeTrial), ("torch", TorchTrial)])
def test_int4_calibrates_this_matmul(backend, trial, kind, monkeypatch):
    """If it fails on native alone, see `prepares_inputs` in csrc/program.h."""
    fitted, fit = set(), trial.fit

    def noting(self, matrix, importance):
        if importance is not None:
            fitted.add(matrix.name)
        fit(self, matrix, importance)

    monkeypatch.setattr(trial, "fit", noting)
    spec = spec_with(kind)
    partition = whole_partition(backend, spec, replace(SETTINGS, quantize="int4"))
    open_partition(partition, WeightSupply(random_weights(spec), calibration=((1, 2, 3),)))
    matrices = [matrix for op in partition.program.ops if type(op) is kind for matrix in op.matrices]
    wanted = {matrix.name for matrix in matrices if matrix.encoding == INT4}
    assert wanted
    if kind is not ops.SparseDown:  # a whole row meets one input, so there is nothing to fit
        assert wanted <= fitted


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("lacking", ["Unheard", "int5"])
def test_what_a_back_end_lacks_is_refused_by_name_at_load(backend, lacking):
    spec = SPECS["grouped-rotary"]
    partition = whole_partition(backend, spec, SETTINGS)
    first, *rest = partition.program.ops
    if lacking == "Unheard":
        changed = (first, Unheard(first.out, first.out, (first.table,)), *rest)
    else:
        changed = (replace(first, table=replace(first.table, encoding=Blocks("int5", 5, group=32))), *rest)
    with pytest.raises(UnsupportedError, match=lacking):
        open_partition(
            replace(partition, program=replace(partition.program, ops=changed)), WeightSupply(random_weights(spec))
        )


@pytest.mark.parametrize("backend", ["native", "torch"])
def test_so_is_a_store_both_by_the_plan_and_by_the_allocator(backend):
    spec = SPECS["grouped-rotary"]
    partition = whole_partition(backend, spec, SETTINGS)
    changed = tuple(op.with_stores(lambda store: Forgotten()) for op in partition.program.ops)
    partition = replace(partition, program=replace(partition.program, ops=changed))
    with pytest.raises(UnsupportedError, match="no store Forgotten"):
        partition.tokens_within(2**20)
    with pytest.raises(UnsupportedError, match="no store Forgotten"):
        open_partition(partition, WeightSupply(random_weights(spec)))


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda stores: stores[1][1].update(bits=4), "KeyValues has no field bits"),
        (lambda stores: stores[1][1].pop("kv_heads"), "KeyValues lacks its field kv_heads"),
        (lambda stores: stores[1][1].update(kv_heads=1), "store does not suit it"),
        (lambda stores: stores.pop(0), "lacks its history"),
    ],
)
def test_the_executor_checks_the_stores(change, complaint, monkeypatch):
    honest = serialize.SerializedProgram.__init__

    def careless(self, *arguments):
        honest(self, *arguments)
        change(self.stores)

    monkeypatch.setattr(serialize.SerializedProgram, "__init__", careless)
    spec = SPECS["grouped-rotary"]
    with pytest.raises(UnsupportedError, match=complaint):
        open_whole("native", spec, random_weights(spec), SETTINGS)


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda fields: fields.update(soft_cop=30), "Embed has no field soft_cop"),
        (lambda fields: fields.pop("scale"), "Embed lacks its field scale"),
        (lambda fields: fields.update({"index=word": fields.pop("index=position")}), "Embed lacks its field index"),
    ],
)
def test_the_executor_refuses_a_field_that_it_does_not_know_or_lacks(change, complaint, monkeypatch):
    honest = serialize.SerializedProgram.__init__

    def careless(self, *arguments):
        honest(self, *arguments)
        change(self.ops[0][1])

    monkeypatch.setattr(serialize.SerializedProgram, "__init__", careless)
    rows = np.ones((4, 8), np.float32)
    with pytest.raises(UnsupportedError, match=complaint):
        open_ops([feed(Buffer("rows", 8), rows)], {"embedding": rows})


def test_an_op_declares_the_weights_that_it_holds_in_a_tuple():
    experts = tuple(Matrix(f"expert {index}", 4, 8, FLOAT32) for index in range(3))
    op = Unheard(Buffer("out", 4), Buffer("source", 8), experts)
    assert op.weights == op.calibrated == experts and op.inputs == (op.source,)


@pytest.mark.parametrize("name", EVERY_SPEC)
def test_only_the_stream_passes_from_one_branch_to_another(name):
    spec = EVERY_SPEC[name]
    for index, layer in enumerate(spec.layers):
        for branch in lower_layer(layer, index, stream_of(spec), PRECISION):
            written = {stream_of(spec), *layer_inputs_of(layer)}
            for op in branch:
                assert set(op.inputs) <= written and (op.out in written or not op.accumulate)
                written.add(op.out)
            assert branch[-1].out == stream_of(spec)
