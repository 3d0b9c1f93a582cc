"""A drop-in model beside transformers' own, with the same weights, in float32."""

from functools import cache

import pytest
import torch
import transformers

import unstall.hf
from tests.support.checkpoints import tiny
from unstall.model import runtime_of

TRANSFORMERS = tuple(map(int, transformers.__version__.split(".")[:2]))
BACKENDS = ["native", "torch"]
QUIET = pytest.mark.filterwarnings("ignore::UserWarning")


@cache
def pair(variant="llama", backend="native"):
    """Shared between tests, so leave both as they were."""
    return load(variant, backend=backend), tiny(variant).model


def load(variant="llama", **keywords):
    keywords = {"dtype": torch.float32, "device_map": "cpu", "threads": 1, **keywords}
    return unstall.hf.AutoModelForCausalLM.from_pretrained(tiny(variant).folder, **keywords)


def padded(prompts, pad, device="cpu"):
    width = max(map(len, prompts))
    return {
        "input_ids": torch.tensor([[pad] * (width - len(ids)) + ids for ids in prompts], device=device),
        "attention_mask": torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in prompts], device=device),
    }


def assert_same_output(ours, theirs):
    assert type(ours) is type(theirs)
    assert ours.sequences.tolist() == theirs.sequences.tolist()
    for name in ("sequences", "scores", "logits", "sequences_scores", "beam_indices"):
        torch.testing.assert_close(getattr(ours, name, None), getattr(theirs, name, None), atol=2e-4, rtol=1e-4)


def loop_of(model):
    return runtime_of(model.unstall_model).loop


def record_steps(model, monkeypatch):
    """The steps that the model's back end is given from now on."""
    backend, steps = loop_of(model).backend, []
    submit = backend.submit
    monkeypatch.setattr(backend, "submit", lambda step: steps.append(step) or submit(step))
    return steps


def assert_idle(model):
    scheduler = loop_of(model).scheduler
    assert not scheduler.sequences
    assert scheduler.cache.held_tokens == 0


def skip_what_transformers_has_changed(call):
    """Older releases counted padding as repeated text, left sampled beams unsorted, and gave a prefix function the
    number of the row and not of its prompt. The drop-in follows 5.27.
    """
    if TRANSFORMERS < (5, 27):
        penalised_padding = "repetition_penalty" in call and call["pad_token_id"] in call["input_ids"]
        sampled_beams = "num_beams" in call and "do_sample" in call
        copies = "do_sample" in call and call["num_return_sequences"] > 1
        if penalised_padding or sampled_beams or (copies and "prefix_allowed_tokens_fn" in call):
            pytest.skip("this release of transformers differs from today's here")
