"""What is particular to Nemotron-H's checkpoints. `test_parity.py` has its logits."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from tests.support.checkpoints import (
    assert_same_logits,
    checkpoint_of,
    copy_of,
    oracle_logits,
    reference_logits,
    some_ids,
    tiny,
)
from tests.support.gguf_files import write_gguf
from tests.support.nemotron import converted_nemotron
from unstall.core.errors import UnstallError

pytestmark = pytest.mark.filterwarnings("error::unstall.UnstallWarning")


def assert_gives_logits_of(variant, source):
    ids = some_ids(8)
    assert_same_logits(reference_logits(checkpoint_of(source), ids), oracle_logits(tiny(variant).model, ids))


@pytest.mark.parametrize("endless", [float("inf"), 1e308])
def test_the_published_form_of_the_config_and_of_the_tensors(endless, tmp_path):
    published = {
        "layers_block_type": ...,
        "hybrid_override_pattern": "ME*E",
        "head_dim": ...,
        "attention_head_dim": 16,
        "time_step_limit": [0.0, endless],
        "rope_theta": 10000,
        "num_nextn_predict_layers": 1,
    }
    path = copy_of("nemotron-h-latent", tmp_path, **published) / "model.safetensors"
    tensors = load_file(path)
    assert "backbone.layers.1.mixer.experts.0.up_proj.weight" in tensors
    save_file({**tensors, "mtp.layers.0.eh_proj.weight": np.ones((48, 96), np.float32)}, path)
    assert_gives_logits_of("nemotron-h-latent", tmp_path)


def test_a_dense_gguf_file_gives_the_logits_of_its_original(tmp_path):
    contents = converted_nemotron(tiny("nemotron-h").model)
    assert_gives_logits_of("nemotron-h", write_gguf(tmp_path / "model.gguf", contents))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layers_block_type": ...}, "layers_block_type is missing.*hybrid_override_pattern"),
        ({"layers_block_type": ..., "hybrid_override_pattern": "MG"}, "layers_block_type.*supported types"),
        ({"layers_block_type": [["moe"]]}, "supported types"),
        ({"attention_bias": True}, "attention_bias"),
        ({"sliding_window": 4}, "sliding_window"),
        ({"time_step_limit": [0.001, 0.1]}, "time_step_limit"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"n_shared_experts": 2}, "n_shared_experts"),
        ({"n_groups": 3}, "mamba_num_heads.*3 groups"),
    ],
)
def test_refusals(changes, message, tmp_path):
    with pytest.raises(UnstallError, match=message):
        checkpoint_of(copy_of("nemotron-h-latent", tmp_path, **changes))
