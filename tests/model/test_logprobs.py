"""Log-probabilities are held compactly, and behave as the plain dataclasses that they appear to be."""

import copy
import dataclasses
import json
import pickle
import tracemalloc

import pytest

from unstall.core.results import TokenLogprobs


@pytest.mark.parametrize(
    "use",
    [
        repr,
        copy.deepcopy,
        dataclasses.astuple,
        lambda entry: entry,
        lambda entry: json.dumps(dataclasses.asdict(entry)),
        lambda entry: pickle.loads(pickle.dumps(entry)),
        lambda entry: dataclasses.replace(entry, token_id=1),
        lambda entry: list(entry.top_items()),
        lambda entry: (entry.top.pop(9), entry.top, list(entry.top_items())),
        lambda entry: hasattr(entry, "other"),
        lambda entry: [name for name in dir(entry) if not name.startswith("_")],
    ],
)
def test_a_packed_entry_behaves_as_a_plain_one(use):
    top = {9: -0.5, 70_000: -1.25, 3: float("-inf")}
    assert use(TokenLogprobs.packed(3, -2.0, top)) == use(TokenLogprobs(3, -2.0, top))


def test_a_batch_never_holds_its_entries_as_dicts(model):
    options = {"max_new_tokens": 100, "ignore_eos": True, "temperature": 1}
    peaks = []
    for logprobs in (None, 20):
        tracemalloc.start()
        try:
            replies = model.generate_batch([[5]] * 32, logprobs=logprobs, **options)
            peaks.append(tracemalloc.get_traced_memory()[1])
        finally:
            tracemalloc.stop()
    assert len(replies[0].logprobs[0].top) == 20
    assert (peaks[1] - peaks[0]) / 3200 < 900  # bytes a token, where a dict of 20 takes about 1,400
