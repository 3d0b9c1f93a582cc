"""The newer dense families at a second size, over more than one step, and quantised."""

import numpy as np
import pytest

import unstall
from tests.support.checkpoints import assert_same_logits, oracle_logits, resized, some_ids, tiny
from tests.support.matrix import cases
from tests.support.tokenizers import write_llama_pieces

DENSE = cases(
    ["mistral3", "muse-glimmer", "gemma4"], ["gemma4-unified", "granite", "qwen3-vl", "smollm3", "olmo2", "olmo3"]
)
SIZES = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3, "max_position_embeddings": 1024}


@pytest.mark.parametrize("variant", DENSE)
def test_a_prompt_longer_than_a_step_and_its_reply_match_transformers(variant, tmp_path):
    model, ids = resized(variant, **SIZES), some_ids(560)
    model.save_pretrained(tmp_path)
    for backend in ("native", "torch"):
        with unstall.load(tmp_path, dtype="float32", backend=backend, device="cpu", threads=1) as loaded:
            reply = list(loaded.generate(ids, max_new_tokens=4, temperature=0).token_ids)
            expected = oracle_logits(model, ids + reply)
            assert reply == expected[len(ids) - 1 : -1].argmax(1).tolist()
            assert_same_logits(loaded.logits(ids + reply), expected)


@pytest.mark.parametrize("variant", ["granite", "muse-glimmer", "olmo3"])
@pytest.mark.parametrize(("quantize", "tolerance"), [("int8", 0.1), ("int4", 0.6)])
def test_quantised_weights_stay_near(variant, quantize, tolerance, tmp_path):
    model, ids = tiny(variant).model, some_ids()
    model.save_pretrained(tmp_path)
    write_llama_pieces(tmp_path)  # for the calibration's text
    expected = oracle_logits(model, ids)
    with unstall.load(tmp_path, quantize=quantize, device="cpu", threads=1) as loaded:
        assert np.linalg.norm(loaded.logits(ids) - expected) < tolerance * np.linalg.norm(expected)
