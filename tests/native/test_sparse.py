"""The sparse ops: against NumPy and the dense kernels, what they read, and the same bits in any step."""

from dataclasses import replace

import numpy as np
import pytest

from tests.native import probes
from tests.native.probes import error, logits, open_model, open_ops, outputs
from tests.native.test_gguf_blocks import FACTORS, FileMatrix
from tests.native.test_matrices import DTYPES, normal, survives_rounding
from tests.support import reference
from tests.support.opening import open_whole
from tests.support.reference import ReferenceBackend
from tests.support.specs import LAYER, PREDICTED_SPECS, SPECS, random_weights
from unstall.backends.native import preparing
from unstall.backends.native.packing import pack_weights
from unstall.backends.traits import NATIVE
from unstall.core.errors import UnsupportedError
from unstall.ir.encodings import BY_NEURON, FLOAT32, INT4, INT6, Q8_0, ROTATED8
from unstall.ir.operands import Buffer, Matrix, Vector, WeightedNorm
from unstall.ir.ops import Embed, Linear, SparseDown, SparseUp
from unstall.ir.step import Limits
from unstall.passes.lower import lower
from unstall.placement.settings import BackendSettings
from unstall.quant.calibration import calibrate

CODED = [ROTATED8, INT4, *BY_NEURON]
each_encoding = pytest.mark.parametrize("encoding", [*DTYPES, *CODED], ids=lambda encoding: encoding.name)
pytestmark = [pytest.mark.usefixtures("kernels"), pytest.mark.filterwarnings("ignore:Running on the portable")]
TOKENS = np.random.default_rng(0).integers(0, 203, 60)


def make_weight(encoding, rows, columns):
    """A source, and the values that it has once packed. GGUF's rows grow to whole blocks."""
    if encoding in FACTORS:
        file = FileMatrix.random(encoding, rows, columns + -columns % encoding.span)
        return file, file.values()
    values = normal(rows, columns)
    if encoding in DTYPES:
        return values, values.astype(DTYPES[encoding]).astype(np.float32)
    return values, np.concatenate([stored(values[i : i + 128], encoding) for i in range(0, rows, 128)])


def stored(values, encoding):
    """As the panels of a layer's matrix hold them."""
    op = Embed(Buffer("rows", values.shape[1]), Matrix("layers.0.up", *values.shape, encoding), "position")
    return outputs(open_ops([op], {"embedding": values, "layers.0.up": values}), [len(values)])


def scattered(rows, neurons, share=0.3):
    return normal(rows, neurons) * (np.random.default_rng(neurons).random((rows, neurons)) < share)


def feed(name, out, rows):
    return Embed(out, Matrix(name, len(rows), out.width, FLOAT32), "position")


def up(inputs, selector, weight, encoding, chunks, threads=2, values=(), **options):
    source, chooser, out = Buffer("source", weight.shape[1]), *(Buffer(n, weight.shape[0]) for n in ("chooser", "out"))
    op = SparseUp(out, source, chooser, Matrix("weight", *weight.shape, encoding, by_neuron=True), **options)
    ops = [feed("embedding", source, inputs), feed("selector", chooser, inputs), feed("selector", out, inputs), op]
    values = {"embedding": inputs, "selector": selector, "weight": weight, **dict(values)}
    return outputs(open_ops(ops, values, threads=threads), chunks)


def down(inputs, weight, encoding, chunks, threads=2, values=(), **options):
    """The output starts as ones."""
    source, out = Buffer("source", weight.shape[0]), Buffer("out", weight.shape[1])
    op = SparseDown(out, source, Matrix("weight", *weight.shape, encoding, by_neuron=True), **options)
    values = {
        "embedding": inputs,
        "ones": np.ones((len(inputs), out.width), np.float32),
        "weight": weight,
        **dict(values),
    }
    ops = [feed("embedding", source, inputs), feed("ones", out, inputs), op]
    return outputs(open_ops(ops, values, threads=threads), chunks)


@each_encoding
@pytest.mark.parametrize(("neurons", "columns"), [(1, 1), (83, 50), (530, 600), (20, 1024)])
def test_products(encoding, neurons, columns):
    weight, values = make_weight(encoding, neurons, columns)
    chunks, inputs, selector = [1, 2, 3, 14], survives_rounding(20, values.shape[1]), scattered(20, neurons)
    inputs[:, 16::32] = inputs[:, :-16:32]  # Q6_K rounds in sixteens
    selector[0, 0], selector[1] = 1, 0
    wanted = selector * (inputs.astype(float) @ values.T)
    assert error(up(inputs, selector, weight, encoding, chunks), wanted) < {ROTATED8: 0.01, Q8_0: 1e-4}.get(
        encoding, 5e-6
    )
    assert error(down(selector, weight, encoding, chunks), selector.astype(float) @ values) < 1e-6


@each_encoding
def test_no_value_changes(encoding):
    weight, values = make_weight(encoding, 19, 768)
    if encoding in FACTORS:
        weight.set_factors(6e-8, (0, 0))
        weight.set_factors(65504, (1, 1))
        values = weight.values()
    got = down(np.eye(19, dtype=np.float32), weight, encoding, [1, 18])
    np.testing.assert_allclose(got, values, rtol=0, atol=2e-6 if encoding in (ROTATED8, INT4) else 0)


def test_one_huge_weight_spoils_only_its_own_block():
    """Trained models have a few, in the rows of the neurons whose activations are huge too."""
    weight = normal(4, 512)
    weight[:, 5] = 60
    got = down(np.eye(4, dtype=np.float32), weight, ROTATED8, [4])
    assert np.abs(got - weight)[:, 32:].max() < 0.04


@each_encoding
def test_same_bits(encoding):
    weight, values = make_weight(encoding, 1100, 530)
    inputs, selector = normal(30, values.shape[1]), scattered(30, 1100, 0.1)

    def run(chunks, threads):
        return up(inputs, selector, weight, encoding, chunks, threads), down(
            selector, weight, encoding, chunks, threads
        )

    for got, wanted in zip(run([1, 2, 12, 15], 5), run([30], 1), strict=True):
        assert got.tobytes() == wanted.tobytes()


@each_encoding
def test_a_neuron_that_is_ruled_out_is_not_read(encoding, monkeypatch):
    """Its bytes are made NaN in every float, scale and factor. Only the one token that wants it may see that."""
    weight, values = make_weight(encoding, 70, 600)
    inputs, selector, poisoned = normal(32, values.shape[1]), scattered(32, 70, 0.6), np.arange(70) % 3 != 1
    selector[:, poisoned], chunks, victims = 0, [1, 1, 5, 25], [1, 4, 20]
    selector[victims, 33] = 1

    def run():
        return up(inputs, selector, weight, encoding, chunks), down(selector, weight, encoding, chunks)

    def pack_and_poison(*arguments):
        packed = pack_weights(*arguments)
        packed["weight"].reshape(70, -1)[poisoned] = 0xFF
        return packed

    clean = run()
    monkeypatch.setattr(probes, "pack_weights", pack_and_poison)
    wanted_up, wanted_down = clean
    wanted_up[victims, 33] = wanted_down[victims] = np.nan
    for got, wanted in zip(run(), clean, strict=True):
        np.testing.assert_array_equal(got, wanted)


def unpadded_bytes(encoding, columns):
    if encoding in DTYPES:
        return columns * np.dtype(DTYPES[encoding]).itemsize
    scales = columns // encoding.group if encoding.group else 0
    factors = 2 * columns // encoding.span if encoding.span else 4
    return columns * encoding.bits // 8 + (scales + factors) * (2 if encoding.minimum else 1)


@each_encoding
def test_rows_are_padded_by_little(encoding):
    for columns in (64, 256, 768, 4096, 4544, 5120):
        if columns % (getattr(encoding, "span", None) or 1) == 0:
            matrix = Matrix("weight", 11, columns, encoding, by_neuron=True)
            assert NATIVE.weight_bytes(matrix) == pytest.approx(11 * unpadded_bytes(encoding, columns), rel=0.05)


@pytest.mark.parametrize("encoding", CODED, ids=lambda encoding: encoding.name)
def test_extreme_codes_do_not_saturate(encoding):
    signs = np.float32([np.resize(signs, 512) for signs in ([1], [-1], [1, 1, -1, -1], [-1] + [1] * 31)])
    weight, limit = signs, 0.01 if encoding == ROTATED8 else 1e-5
    if encoding in FACTORS:
        weight = FileMatrix.random(encoding, 4, 512)
        weight.blocks[:] = np.uint8([0, 0xFF, 0x80, 0x7F])[:, None, None]
        weight.set_factors(1)
    values = weight.values() if encoding in FACTORS else stored(signs, encoding)
    assert error(up(signs, np.ones((4, 4), np.float32), weight, encoding, [4]), signs.astype(float) @ values.T) < limit


@pytest.mark.parametrize(("relu", "threshold"), [(True, None), (False, 0.0), (True, -0.5), (False, 0.25)])
def test_everything_fused(relu, threshold):
    values = {"weight": normal(45, 75), "norm": normal(75), "shift": normal(75, seed=1), "bias": normal(45)}
    inputs, selector = normal(16, 75) + 3, scattered(16, 45, 0.8)
    selector[:, 3] = 0.25
    norm = WeightedNorm(LAYER, Vector("norm", 75), Vector("shift", 75))
    options = {"bias": Vector("bias", 45), "norm": norm, "relu": relu, "threshold": threshold}
    op = SparseUp(None, None, None, Matrix("weight", 45, 75, FLOAT32), **options)
    got = up(inputs, selector, values["weight"], FLOAT32, [1, 15], values=values, **options)
    assert error(got, reference.sparse_up(inputs.astype(float), selector, op, values)) < 1e-6
    got = down(got, values["weight"], FLOAT32, [1, 15], values=values, bias=norm.bias, accumulate=True), got
    assert error(got[0], 1 + got[1].astype(float) @ values["weight"] + values["shift"]) < 1e-6


def test_nan_is_neither_hidden_nor_spread():
    inputs, selector, weight = normal(16, 40), np.ones((16, 20), np.float32), normal(20, 40)
    inputs[[0, 5], 7] = selector[[1, 9], 3] = np.nan
    wanted = np.isnan(selector) | np.isnan(inputs).any(1, keepdims=True)
    np.testing.assert_array_equal(np.isnan(up(inputs, selector, weight, INT4, [2, 14], relu=True)), wanted)
    np.testing.assert_array_equal(np.isnan(down(selector, weight, INT4, [2, 14])).T, [np.isnan(selector[:, 3])] * 40)


def test_buffers_of_one_name_share_memory_and_what_is_left_there_does_no_harm():
    inputs, weight = scattered(16, 21), normal(21, 30)
    wide, narrow, out = Buffer("hidden", 200), Buffer("hidden", 21), Buffer("out", 30)
    ops = [
        feed("damage", wide, inputs),
        Linear(narrow, Buffer("source", 21), Matrix("identity", 21, 21, FLOAT32)),
        SparseDown(out, narrow, Matrix("weight", 21, 30, FLOAT32, by_neuron=True)),
    ]
    values = {"embedding": inputs, "damage": np.full((16, 200), np.nan, np.float32), "weight": weight}
    values["identity"] = np.eye(21, dtype=np.float32)
    backend = open_ops([feed("embedding", ops[1].source, inputs), *ops], values)
    assert error(outputs(backend, [1, 15]), inputs @ weight) < 1e-6
    with pytest.raises(UnsupportedError, match="does not suit it"):
        open_ops([ops[0], Linear(narrow, wide, Matrix("w", 21, 200, FLOAT32))], values | {"w": normal(21, 200)})


@pytest.mark.any_set
def test_operands_that_do_not_fit_are_refused():
    source, chooser, out = Buffer("source", 64), Buffer("chooser", 20), Buffer("out", 20)
    good = SparseUp(out, source, chooser, Matrix("weight", 20, 64, FLOAT32, by_neuron=True))
    for op in (
        replace(good, selector=source),
        replace(good, selector=out),
        replace(good, selector=replace(chooser, rows="outputs")),
        replace(good, source=chooser),
        replace(good, weight=replace(good.weight, by_neuron=False)),
        replace(good, weight=replace(good.weight, encoding=INT6, by_neuron=False)),
        replace(good, threshold=float("nan")),
        SparseDown(out, source, good.weight),
    ):
        with pytest.raises(UnsupportedError, match="cannot run this model"):
            open_ops([op], {"embedding": normal(1, 1), "weight": normal(20, 64)})


def run_model(backend):
    logits(backend, (TOKENS[:20], 0, [3]), last_only=True)
    return np.concatenate([logits(backend, (TOKENS[20:35], 20, [3, 1])), logits(backend, (TOKENS[35:36], 35, [3, 1]))])


@pytest.mark.parametrize("name", PREDICTED_SPECS)
def test_predicted_models_match_the_reference(name):
    spec, weights = PREDICTED_SPECS[name], random_weights(PREDICTED_SPECS[name])
    wanted = run_model(ReferenceBackend(spec, weights, Limits(32, 8, 64, 64)))
    assert error(run_model(open_model(spec, weights)), wanted) < 2e-6


@pytest.mark.any_set
@pytest.mark.parametrize("name", ["predicted-gated", "predicted-plain-parallel"])
def test_every_neuron_predicted_active_gives_the_dense_model(name):
    def with_predictor(change):
        spec = PREDICTED_SPECS[name]
        mlp = replace(spec.layers[0].mlp, predictor=change(spec.layers[0].mlp.predictor))
        return replace(spec, layers=tuple(replace(layer, mlp=mlp) for layer in spec.layers))

    spec, dense = with_predictor(lambda old: replace(old, threshold=-1e30)), with_predictor(lambda old: None)
    weights = random_weights(spec)
    turned = {name[:-2]: replace(source, array=source.array.T) for name, source in weights.items() if "down_t" in name}
    wanted = run_model(ReferenceBackend(dense, weights | turned, Limits(32, 8, 64, 64)))
    for precision, limit in {"float32": 2e-6, "bfloat16": 0.015, "int8": 0.04, "int4": 0.25}.items():
        assert error(run_model(open_model(spec, weights, precision)), wanted) < limit, precision
    assert error(run_model(open_model(PREDICTED_SPECS[name], weights)), wanted) > 0.05


@pytest.mark.any_set
@pytest.mark.parametrize(
    ("name", "stored", "wanted"),
    [
        ("parallel-partial-rotary", {}, ["up", "down_t"]),
        ("post-norm-projected", {}, ["down_t"]),
        ("parallel-partial-rotary", {"layers.0.down": Q8_0}, ["up"]),
        ("grouped-rotary", {}, []),
    ],
)
def test_relu_models_skip_their_zeros_with_no_predictor(name, stored, wanted):
    program = lower(SPECS[name], NATIVE.precision(None, BackendSettings("float16", 512, stored=stored)))
    names = [op.weight.name for op in program.ops if isinstance(op, SparseUp | SparseDown)]
    assert [name for name in names if name.startswith("layers.0.")] == [f"layers.0.{name}" for name in wanted]


@pytest.mark.in_process  # the runner records no inputs
@pytest.mark.any_set
def test_calibration_weighs_the_inputs_of_sparse_products(monkeypatch):
    spec, seen = PREDICTED_SPECS["predicted-gated"], {}
    weights = random_weights(spec)
    weights["layers.1.mlp_norm"].array[7] = 30

    monkeypatch.setattr(preparing, "calibrate", lambda *given: seen.update(calibrate(*given)))
    settings = BackendSettings("float32", 512, "int4", cache_tokens=64)
    open_whole("native", spec, weights, settings, calibration=(tuple(TOKENS.tolist()),)).close()
    for name in ("layers.1.gate", "layers.1.up"):
        assert seen[name][7] > 100 * np.median(seen[name])
    assert [len(seen[f"layers.1.{name}"]) for name in ("predictor_in", "predictor_out")] == [64, 32]
    assert len(seen["embedding"]) == 64 and "layers.1.down_t" not in seen
