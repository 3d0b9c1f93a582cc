"""transformers' hidden states, and checkpoints with sentence-transformers' files."""

import json

import numpy as np

from tests.support.checkpoints import edit_json, tiny
from tests.support.tokenizers import write_byte_level


def oracle_states(model, ids):
    import torch

    with torch.no_grad():
        return model.base_model(input_ids=torch.tensor([list(ids)]), use_cache=False).last_hidden_state[0].numpy()


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def assert_same_vectors(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5 * np.ptp(expected), strict=False)
    assert actual.shape == np.shape(expected)


def write_headless(folder, variant="mistral", **tokenizer_settings):
    """As `AutoModel` saves it: no head, and no `model.` before the tensors' names. Token 0 ends a text."""
    tiny(variant).model.base_model.save_pretrained(folder)
    return write_byte_level(folder, **tokenizer_settings)


def add_modules(folder, *after_pooling, package="sentence_transformers.models", **pooling):
    kinds = ("Transformer", "Pooling", *after_pooling)
    modules = [
        {"idx": index, "name": str(index), "path": f"{index}_{kind}" if index else "", "type": f"{package}.{kind}"}
        for index, kind in enumerate(kinds)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    edit_json(folder / "1_Pooling/config.json", word_embedding_dimension=48, **pooling)
    return folder
