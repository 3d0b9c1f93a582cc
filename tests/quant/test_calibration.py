from dataclasses import replace

import numpy as np
import pytest

from tests.support.checkpoints import VARIANTS, checkpoint_of, copy_of, some_ids, tiny
from tests.support.opening import open_whole
from tests.support.quantised import divergence
from tests.support.tokenizers import write_llama_pieces
from unstall.api import loading
from unstall.backends.native import preparing
from unstall.backends.opening import backend_settings
from unstall.core.errors import UnstallWarning
from unstall.formats.memory import MemoryCheckpoint
from unstall.ir.weights import ArraySource
from unstall.load_options import LoadOptions
from unstall.quant.calibration import MAX_LENGTH, MAX_TOKENS, calibration_ids

HELD_OUT = """\
The museum reopened in March after a long repair of its roof. Visitors can now climb the east tower, from \
which the whole valley is visible on a clear day, and the old kitchens have become a small restaurant. The curator \
says that the next task is the library, where damp has spoiled about a third of the maps. Those that survive show how \
the river has moved over three centuries, and why the first bridge stands today in the middle of a field.

def longest_run(values):
    best, length, previous = 0, 0, None
    for value in values:
        length = length + 1 if value == previous else 1
        best, previous = max(best, length), value
    return best
"""


@pytest.fixture(autouse=True)
def uncached(monkeypatch):
    monkeypatch.setenv("UNSTALL_CACHE_LIMIT", "0")


@pytest.fixture
def measured(monkeypatch):
    """The importance that each load finds."""
    found, measure = [], preparing.calibrate
    monkeypatch.setattr(preparing, "calibrate", lambda *given: found.append(measure(*given)) or found[-1])
    return found


def logits(checkpoint, ids=None, **keywords):
    with loading.start(checkpoint, LoadOptions(device="cpu", **keywords)) as model:
        return model.logits(ids or some_ids())


def changed(checkpoint, name, change):
    weights = dict(checkpoint.open_weights())
    values = weights[name].read(0, weights[name].shape[0]).astype(np.float32)
    weights[name] = ArraySource(change(values))
    return MemoryCheckpoint(checkpoint.name, checkpoint.spec, checkpoint.stored_dtype, weights)


def test_importance_is_the_mean_square_that_transformers_sees(measured):
    import torch

    made, seen = tiny("llama"), {}
    checkpoint, last = checkpoint_of(made.folder), made.model.model.layers[-1]
    modules = {
        "layers.1.qkv": last.self_attn.k_proj,
        "layers.1.out": last.self_attn.o_proj,
        "layers.1.gate": last.mlp.gate_proj,
        "layers.1.up": last.mlp.up_proj,
        "layers.1.down": last.mlp.down_proj,
        "head": made.model.lm_head,
    }
    sequences = (tuple(some_ids(40)), (7,), tuple(some_ids(3)))
    hooks = [
        module.register_forward_pre_hook(lambda _, inputs, name=name: seen.setdefault(name, []).append(inputs[0][0]))
        for name, module in modules.items()
    ]
    with torch.no_grad():
        for ids in sequences:
            made.model(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    settings = backend_settings(checkpoint, LoadOptions())
    open_whole("native", checkpoint.spec, checkpoint.open_weights(), settings, calibration=sequences).close()
    for name in modules:
        np.testing.assert_allclose(measured[0][name], torch.cat(seen[name]).square().mean(0), rtol=0.03, err_msg=name)


@pytest.mark.parametrize("variant", [name for name in VARIANTS if not name.startswith("llama-")])
def test_every_family_calibrates_with_no_tokenizer(variant, measured):
    checkpoint = checkpoint_of(tiny(variant).folder)
    assert np.isfinite(logits(checkpoint, quantize="int4")).all()
    wanted = {name for name, source in checkpoint.open_weights().items() if len(source.shape) == 2}
    wanted = {name for name in wanted if not name.endswith((".router", ".shared_gate"))}
    mlp = checkpoint.spec.layers[0].dense_mlp
    if mlp and mlp.activation == "relu":  # held by neuron, so each input has a row to itself
        wanted = {name for name in wanted if not name.endswith(".down")}
    wanted = {name.replace("qkvzba", "qkvz").replace("zvkqa", "zvkq") for name in wanted}  # the rates stay floats
    assert wanted - {"embedding", "positions", "layer_table"} <= set(measured[0])
    assert ("embedding" in measured[0]) == checkpoint.spec.head.tied


def test_codes_depend_on_neither_threads_nor_context(folder):
    first, *others = (
        logits(checkpoint_of(folder), [5, 9, 30], quantize="int4", **keywords)
        for keywords in ({"threads": 1}, {"threads": 3}, {"context": 4, "cache_tokens": 4})
    )
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize(("context", "vocabulary"), [(2, 320), (100_000, 320), (64, 100), (64, 1)])
def test_sequences_fit_the_model(folder, context, vocabulary):
    checkpoint = checkpoint_of(folder)
    spec = replace(checkpoint.spec, context=context, vocabulary=vocabulary)
    for tokenizer in (checkpoint.tokenizer, None):
        sequences = calibration_ids(spec, tokenizer)
        assert 0 < sum(map(len, sequences)) <= MAX_TOKENS
        assert all(0 < len(ids) <= min(context, MAX_LENGTH) and max(ids) < vocabulary for ids in sequences)


def test_a_model_with_very_few_positions_loads(tmp_path):
    short = write_llama_pieces(copy_of("llama", tmp_path, max_position_embeddings=8))
    assert np.isfinite(logits(checkpoint_of(short), [1, 5], quantize="int4")).all()


def test_an_overflow_is_reported_and_the_model_still_loads(folder):
    broken = changed(checkpoint_of(folder), "layers.1.mlp_norm", lambda values: values * 1e30)
    with pytest.warns(UnstallWarning, match="layers.1.up overflowed"):
        loading.start(broken, LoadOptions(device="cpu", quantize="int4")).close()


@pytest.mark.hub
def test_int4_stays_near_a_trained_model_on_both_back_ends():
    checkpoint = checkpoint_of("HuggingFaceTB/SmolLM2-135M-Instruct")
    ids = checkpoint.tokenizer.encode(HELD_OUT)
    exact = logits(checkpoint, ids, dtype="float32")
    native = divergence(exact, logits(checkpoint, ids, quantize="int4"))
    on_torch = divergence(exact, logits(checkpoint, ids, quantize="int4", backend="torch", dtype="float32"))
    assert max(native, on_torch) < 0.065  # nats a token; both are near 0.05
    assert on_torch < 1.15 * native
