"""Quantising mixtures of experts, on both back ends."""

from dataclasses import replace

import numpy as np
import pytest

import unstall
from tests.support.checkpoints import checkpoint_of, some_ids, tiny
from tests.support.opening import open_whole, whole_partition
from tests.support.quantised import with_large_inputs
from tests.support.specs import MIXTURE_SPECS, make_step, random_weights
from unstall.backends.native import preparing
from unstall.backends.opening import backend_settings
from unstall.backends.torch import placing
from unstall.ir.encodings import FLOAT32, INT4, Blocks
from unstall.ir.spec import GatedMlp, Mixture, Router
from unstall.load_options import LoadOptions
from unstall.placement.settings import BackendSettings
from unstall.quant import calibration

BACKENDS = {"native": preparing, "torch": placing}
FLOATS = BackendSettings("float32", 256, dtype="float32", threads=1, cache_tokens=256)
QUANTISED = replace(FLOATS, quantize="int4")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_experts_are_quantised_and_routers_are_not(backend, quantize):
    partition = whole_partition(backend, MIXTURE_SPECS["gated-shared-expert"], replace(FLOATS, quantize=quantize))
    encodings = {matrix.name.removeprefix("layers.0."): matrix.encoding for matrix in partition.program.matrices}
    assert encodings["router"] == encodings["shared_gate"] == FLOAT32
    for name in ("expert_gate", "expert_up", "expert_down", "down"):
        assert isinstance(encodings[name], Blocks) and encodings[name].label == quantize


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_experts_importance_is_that_of_its_own_tokens_in_transformers(backend, monkeypatch):
    import torch

    made, seen, measured = tiny("qwen3-moe"), [], {}
    experts, sequences = made.model.model.layers[0].mlp.experts, (tuple(some_ids(150)), (7,))
    hook = experts.register_forward_pre_hook(lambda _, inputs: seen.append(inputs))
    for ids in sequences:
        made.model(torch.tensor([ids]))
    hook.remove()
    inputs, chosen, _ = map(torch.cat, zip(*seen, strict=True))

    monkeypatch.setattr(calibration, "PRIOR_TOKENS", 1e-6)
    monkeypatch.setattr(BACKENDS[backend], "calibrate", lambda *given: measured.update(calibration.calibrate(*given)))
    checkpoint = checkpoint_of(made.folder)
    settings = backend_settings(checkpoint, LoadOptions(dtype="float32"))
    open_whole(backend, checkpoint.spec, checkpoint.open_weights(), settings, calibration=sequences).close()
    for expert, gate_up in enumerate(experts.gate_up_proj):
        own = inputs[(chosen == expert).any(1)]
        gate, up = (own @ gate_up.T).chunk(2, 1)
        for part, rows in (("gate", own), ("up", own), ("down", torch.nn.functional.silu(gate) * up)):
            np.testing.assert_allclose(measured[f"layers.0.expert_{part}"][expert], rows.square().mean(0), rtol=0.03)


@pytest.mark.parametrize("backend", BACKENDS)
def test_experts_that_calibration_rarely_or_never_meets_are_still_fitted_well(backend):
    """Of 32 experts, the short text leaves most unmet, and gives the rest a token or two."""
    spec = MIXTURE_SPECS["softmax-experts"]
    layer = replace(spec.layers[0], mixer=None, mlp=Mixture(32, GatedMlp(64, "silu"), Router("softmax", 2, 0.0)))
    spec = replace(spec, layers=(layer,))
    weights, step = with_large_inputs(random_weights(spec)), make_step((list(range(64)), 0, range(4)))
    weights["layers.0.expert_down"].array[:] *= 8  # so that the experts' error outweighs the head's

    def logits(settings, *text):
        drawn = open_whole(backend, spec, weights, settings, calibration=text).submit(step).result()
        return np.array([each.logits.tolist() for each in drawn])

    def error(*text):
        """Without the worst tokens, whose quantised embeddings may choose other experts."""
        return np.sort(np.linalg.norm(logits(QUANTISED, *text) - logits(FLOATS), axis=1))[:-8].mean()

    short = tuple(range(100, 112))
    unfitted, rare, ample = error(), error(short), error(tuple(range(100, spec.vocabulary)))
    assert rare < 0.85 * unfitted and rare < 1.15 * ample


@pytest.mark.parametrize("own_columns", [False, True])
def test_one_token_does_not_mislead_an_expert(own_columns):
    """Its codes' error is weighed by the inputs' true variances, which it shares with its layer or are all alike."""
    import torch

    from unstall.backends.torch.quantize import quantize

    random, visits = np.random.default_rng(0), np.array([1, 200, 200])
    variances = np.ones(256) if own_columns else random.lognormal(0, 2, 256)
    squares = np.stack([variances * random.chisquare(count, 256) for count in visits])
    rows = torch.from_numpy(random.standard_normal((64, 256), np.float32))

    def error(importance):
        codes = quantize(rows, INT4, torch.tensor(importance, dtype=torch.float32))
        return ((codes.unpack().decode() - rows.numpy()) ** 2 @ variances).mean()

    shrunk = error(calibration.expert_means(squares, visits, own_columns)[0])
    assert shrunk < 1.03 * error(variances) and shrunk < 0.9 * error(squares[0])


def test_a_second_load_maps_the_same_codes_and_calibrates_nothing(monkeypatch, tmp_path):
    def logits(threads):
        with unstall.load(tiny("qwen2-moe").folder, quantize="int4", device="cpu", threads=threads) as model:
            return model.logits(some_ids(8))

    monkeypatch.setenv("UNSTALL_CACHE", str(tmp_path))
    monkeypatch.setenv("UNSTALL_CACHE_LIMIT", "0")
    uncached = logits(3)
    monkeypatch.delenv("UNSTALL_CACHE_LIMIT")
    first = logits(1)
    monkeypatch.delattr(preparing, "pack_weights")
    np.testing.assert_array_equal(first, uncached)
    np.testing.assert_array_equal(logits(1), first)
