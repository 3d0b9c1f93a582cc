"""PowerInfer's files: predictors, the transposed down projection, ReLU, and the statistics beside them."""

import pickle

import numpy as np
import pytest
import torch

import unstall
from tests.support.checkpoints import (
    assert_same_logits,
    checkpoint_of,
    oracle_logits,
    random_model,
    reference_logits,
    some_ids,
)
from tests.support.gguf_files import converted, relu_llama, with_predictors, write_gguf, write_powerinfer
from unstall.core.errors import ArgumentError, CheckpointError, UnstallWarning
from unstall.ir.spec import Predictor

RANKS = (8, 16)
# For each architecture: its model, the layers' path, and the modules that see the MLP's input and its neurons.
MODELS = {
    "llama": ("llama-relu", {}, "model.layers", "post_attention_layernorm", "mlp.down_proj"),
    "bamboo": ("llama-relu", {}, "model.layers", "post_attention_layernorm", "mlp.down_proj"),
    "falcon": ("falcon-40b", {"activation": "relu"}, "transformer.h", "ln_mlp", "mlp.dense_4h_to_h"),
    "opt": ("opt", {}, "model.decoder.layers", "final_layer_norm", "fc2"),
}


def silence_unpredicted(norm, down, first, second, threshold):
    seen = []
    norm.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    first, second = (torch.tensor(matrix, dtype=torch.float32) for matrix in (first, second))
    down.register_forward_pre_hook(lambda _, x: x[0] * ((seen.pop() @ first.T).relu() @ second.T >= threshold))


@pytest.mark.parametrize("architecture", MODELS)
def test_neurons_that_the_predictor_rules_out_count_as_zero(architecture, tmp_path):
    variant, changes, layers, norm, down = MODELS[architecture]
    model = random_model(variant, **changes)
    sparse = with_predictors(converted(model), RANKS)
    sparse.settings["powerinfer.sparse_threshold"] = 0.1
    if architecture == "bamboo":
        sparse.architecture = "bamboo"
        sparse.settings = {key.replace("llama.", "bamboo."): value for key, value in sparse.settings.items()}
    for index, layer in enumerate(model.get_submodule(layers)):
        predictor = (sparse.tensors[f"blk.{index}.{name}.weight"] for name in ("fc1", "fc2"))
        silence_unpredicted(layer.get_submodule(norm), layer.get_submodule(down), *predictor, 0.1)
        if architecture == "bamboo":
            layer.mlp.up_proj.register_forward_hook(lambda _, __, output: output.relu())
    checkpoint = checkpoint_of(write_gguf(tmp_path / "model.powerinfer.gguf", sparse))
    assert [layer.mlp.predictor for layer in checkpoint.spec.layers] == [Predictor(rank, 0.1) for rank in RANKS]
    assert_same_logits(reference_logits(checkpoint, some_ids()), oracle_logits(model, some_ids()))


def test_with_every_neuron_active_it_is_the_dense_model(tmp_path):
    made = write_powerinfer(tmp_path, all_active=True)
    sparse, dense = checkpoint_of(made.path), checkpoint_of(made.dense, activation="ReLU")
    assert_same_logits(reference_logits(sparse, some_ids()), reference_logits(dense, some_ids()))
    assert sparse.neuron_counts() is None
    with pytest.raises(ArgumentError, match="cannot be changed"):
        checkpoint_of(made.path, activation="silu")


@pytest.mark.parametrize(("kind", "quantize"), [("F16", "int4"), ("Q4_0", None)])
def test_a_narrow_model_keeps_its_predictors(kind, quantize, tmp_path):
    made, ids = write_powerinfer(tmp_path, kind), some_ids()
    with unstall.load(made.path, quantize=quantize, device="cpu") as model:
        logits = model.logits(ids)
    sparse, dense = (reference_logits(checkpoint_of(path, activation="relu"), ids) for path in (made.path, made.dense))
    assert np.abs(logits - sparse).mean() < 0.7 * np.abs(logits - dense).mean()


def test_a_changed_magic_does_not_bring_silu_back_and_a_missing_predictor_is_refused(tmp_path):
    sparse = with_predictors(relu_llama(), RANKS)
    sparse.magic = b"GGUF"
    assert checkpoint_of(write_gguf(tmp_path / "model.gguf", sparse)).spec.layers[0].mlp.activation == "relu"
    del sparse.tensors["blk.1.fc1.weight"]
    with pytest.raises(CheckpointError, match="layer 1 has no predictor"):
        checkpoint_of(write_gguf(tmp_path / "other.gguf", sparse))


@pytest.mark.filterwarnings("error::unstall.UnstallWarning")
@pytest.mark.parametrize(
    ("name", "title", "warns"),
    [("ReluLLaMA-7B/f16", "a", True), ("a", "ProSparse Llama", True), ("prelude-reluctant", "a", False)],
)
def test_a_dense_file_with_a_telling_name_gets_a_warning(name, title, warns, tmp_path):
    contents = relu_llama()
    contents.settings["general.name"] = title
    path = write_gguf(tmp_path / f"{name}.gguf", contents)
    if warns:
        with pytest.warns(UnstallWarning, match="activation='relu'"):
            checkpoint_of(path)
    assert checkpoint_of(path, activation="silu" if warns else None).spec.layers[0].mlp.activation == "silu"


def test_statistics_go_by_layer_number_in_any_type_and_format(tmp_path):
    made = write_powerinfer(tmp_path, layers=12, mlp_width=32, statistics=True)
    second = torch.from_numpy(made.counts[2])
    torch.save(second.float(), tmp_path / "activation" / "activation_2.pt", _use_new_zipfile_serialization=False)
    torch.save(torch.stack([second] * 2, 1).int()[:, 1], tmp_path / "activation" / "activation_3.pt")
    assert np.array_equal(
        checkpoint_of(made.path).neuron_counts(), [*made.counts[:3], made.counts[2], *made.counts[4:]]
    )


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.unlink(), "1 files for layers 0 to 0, and the model has layers 0 to 1"),
        (lambda path: torch.save(torch.ones(7), path), r"256 numbers, but holds a tensor of shape \(7,\)"),
        (lambda path: torch.save(torch.full((256,), torch.nan), path), "not counts"),
        (lambda path: path.write_bytes(path.read_bytes()[:500]), "truncated"),
        (lambda path: path.write_bytes(pickle.dumps(RunsCode(path.with_name("ran")))), "none of it was run"),
    ],
)
def test_statistics_that_do_not_fit_cost_a_warning(spoil, message, tmp_path):
    made = write_powerinfer(tmp_path, statistics=True)
    spoil(tmp_path / "activation" / "activation_1.pt")
    with pytest.warns(UnstallWarning, match=f"statistics.*not used.*{message}"):
        assert checkpoint_of(made.path).neuron_counts() is None
    assert not (tmp_path / "activation" / "ran").exists()
