"""Models with recurrent layers, through the engine: the same results however they run, and prefixes that are reused."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch

import unstall
from tests.cli.test_plan import plan
from tests.engine.test_scheduler import EagerSpeculation
from tests.hf import pairs
from tests.support.checkpoints import assert_same_logits, reference_logits, tiny
from tests.support.specs import HYBRID_SPECS, make_step, random_weights, with_slots
from tests.support.tokenizers import END_OF_TEXT, write_byte_level
from unstall.api.loading import add_draft_model, start
from unstall.backends.devices import native_cpu
from unstall.backends.partitions import open_partition
from unstall.core.sizes import format_bytes
from unstall.engine.state.cache import Cache
from unstall.formats.memory import MemoryCheckpoint
from unstall.formats.tokenizer_files import read_tokenizer
from unstall.ir.spec import Attention, DeltaNet, Mamba2, ShortConvolution
from unstall.ir.step import NO_SLOT
from unstall.load_options import LoadOptions
from unstall.model import runtime_of
from unstall.passes.shard import head_rows, obstacle
from unstall.placement.planner import plan_shards
from unstall.placement.settings import BackendSettings
from unstall.quant.supply import WeightSupply

_LAYER, _ATTENDING, _ = HYBRID_SPECS["delta-net"].layers
SAMPLED = {"max_new_tokens": 60, "temperature": 0.5, "frequency_penalty": 0.1, "seed": 7, "logprobs": 2}
IDS = [random.Random(at).randrange(200) for at in range(300)]


def spec_of(*mixers):
    return replace(HYBRID_SPECS["delta-net"], vocabulary=320, layers=tuple(replace(_LAYER, mixer=m) for m in mixers))


SPECS = {
    **HYBRID_SPECS,
    "no-attention": spec_of(Mamba2(2, 4, 16, 16, 4, 1e-5, 2), ShortConvolution(64, 3)),
    "windowed": spec_of(ShortConvolution(64, 3), replace(_ATTENDING.mixer, window=8)),
}


class RandomCheckpoint(MemoryCheckpoint):
    def reopener(self):
        return partial(checkpoint_for, self.spec)


def checkpoint_for(spec):
    return RandomCheckpoint("hybrid", spec, "float32", random_weights(spec))


def load(checkpoint, **keywords):
    small = {"backend": "native", "device": "cpu", "threads": 1, "cache_tokens": 768, "draft": None}
    return start(checkpoint, LoadOptions.checked(**{**small, **keywords}))


def prompts(count):
    rng = random.Random(0)
    return [IDS[: rng.choice([0, 97, 150])] + [rng.randrange(3, 9)] * rng.randint(1, 20) for _ in range(count)]


def results(completions):
    return [(one.token_ids, one.logprobs) for one in completions]


@pytest.mark.filterwarnings("ignore:The draft model's KV cache is full")
@pytest.mark.parametrize(
    ("name", "draft", "quantize"),
    [
        ("delta-net", None, None),
        ("delta-net", "lookup", "int4"),
        ("mamba", "itself", "int8"),
        ("short-convolution", "itself", None),
        ("no-attention", "lookup", None),
        ("windowed", "lookup", None),
    ],
)
def test_native_gives_the_same_bits_alone_batched_drafted_preempted_cached_and_threaded(name, draft, quantize):
    checkpoint = checkpoint_for(SPECS[name])
    with load(checkpoint, prefix_cache=False, quantize=quantize) as plain:
        wanted = [plain.generate(prompt, **SAMPLED) for prompt in prompts(8)]
        logits = plain.logits(IDS)
    keywords = {"quantize": quantize, "threads": 2, "cache_tokens": 448, "state_slots": 40}
    with (
        patch("unstall.api.loading.Speculation", EagerSpeculation),
        patch.object(Cache, "preempt", autospec=True, side_effect=Cache.preempt) as preempt,
        load(checkpoint, **keywords, draft="lookup" if draft == "lookup" else None) as model,
    ):
        if draft == "itself":
            options = LoadOptions.checked(backend="native", **keywords)
            runtime_of(model).loop.speculate(add_draft_model(model, checkpoint, options))
        got = [model.generate(prompt, **SAMPLED) for prompt in prompts(8)[:4]]
        got += model.generate_batch(prompts(8), **SAMPLED)  # more than the cache holds
        assert np.array_equal(model.logits(IDS), logits)
    assert results(got) == results(wanted[:4] + wanted)
    assert preempt.called or draft == "itself"  # whose drafts all hold, so that the oldest sequence soon ends
    assert any(one.timings.cached_tokens >= 96 for one in got)
    assert any(one.timings.drafted_tokens for one in got) == (draft is not None)


# As Qwen's: a reply opens with its reasoning, and an old reply has none.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}"
)


@pytest.mark.parametrize("name", ["no-attention", "windowed"])
@pytest.mark.parametrize("as_ids", [False, True])
def test_a_next_turn_and_a_second_chat_reuse_their_prompts(name, as_ids, tmp_path):
    special = (END_OF_TEXT, "<|im_start|>", "<|im_end|>", "<think>")
    write_byte_level(tmp_path, special, eos_token="<|im_end|>", chat_template=TEMPLATE)
    checkpoint = checkpoint_for(SPECS[name])
    checkpoint.tokenizer = read_tokenizer(tmp_path)
    system = {"role": "system", "content": "You are terse, and you answer in French. " * 3}

    def turn(model, messages):
        return model.generate(model.tokenize(messages) if as_ids else messages, max_new_tokens=9, logprobs=1)

    with load(checkpoint) as model, load(checkpoint, prefix_cache=False) as plain:
        for messages in ([], [system]):
            before = 0
            for question in ("Hi", "Why?", "And then?"):
                messages.append({"role": "user", "content": question})
                reply = turn(model, messages)
                assert reply.timings.cached_tokens >= 0.85 * before
                assert results([reply]) == results([turn(plain, messages)])
                before = len(model.tokenize(messages))
                messages.append({"role": "assistant", "content": "Hmm.</think>Oui."})
        other = turn(model, [system, {"role": "user", "content": "Something else"}])
        assert other.timings.cached_tokens == model.tokenize([system]).index(checkpoint.tokenizer.eos_id) + 1


@pytest.mark.filterwarnings("ignore::unstall.UnstallWarning")
@pytest.mark.parametrize("layout", ["native", "torch", "split", "ranks"])
def test_each_layout_matches_the_reference(layout):
    checkpoint = checkpoint_for(SPECS["delta-net"])
    keywords = {"backend": "native" if layout in ("native", "ranks") else "torch", "dtype": "float32"}
    if layout == "split":
        with load(checkpoint, **keywords) as whole:
            keywords["vram_budget"] = f"{whole.placement.devices[0].total * 7 // 10}B"
    with load(checkpoint, **keywords, tensor_parallel=2 if layout == "ranks" else 1) as model:
        assert model.placement.backend == layout and all(device.state for device in model.placement.devices)
        assert f"up to {model.placement.state_slots} recurrent states" in str(model.placement)
        assert_same_logits(model.logits(IDS[:270]), reference_logits(checkpoint, IDS[:270]))
        batch = [*prompts(4), prompts(1)[0]]
        for prompt, completion in zip(batch, model.generate_batch(batch, max_new_tokens=8), strict=True):
            logits = reference_logits(checkpoint, [*prompt, *completion.token_ids[:-1]])
            assert logits[len(prompt) - 1 :].argmax(1).tolist() == completion.token_ids


class Threads:
    """A group of ranks with no processes."""

    def __init__(self, count):
        self.count, self.given = count, {}
        self.barrier, self.local = threading.Barrier(count, timeout=60), threading.local()

    def collect(self, collective, rows):
        self.given[self.local.rank] = np.array(rows(collective.source or collective.out))
        self.barrier.wait()
        if collective.kind != "gather":
            rows(collective.out)[:] = sum(self.given.values()) if collective.kind == "sum" else self.given[0]
        elif collective.out:
            for rank, part in self.given.items():
                rows(collective.out)[:, head_rows(collective.out.width, rank, self.count)] = part
        self.barrier.wait()


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.parametrize(
    "mixer",
    [
        DeltaNet(4, 8, 16, 16, 4, 1e-6),
        DeltaNet(4, 12, 16, 16, 4, 1e-6, tiled=True),
        DeltaNet(2, 8, 16, 16, 4, 1e-6, tiled=True),
        Mamba2(2, 8, 16, 16, 4, 1e-5, norm_groups=4, bias=True),
        ShortConvolution(64, 3, bias=True),
    ],
    ids=["delta-net", "tiled", "tiled-shared-keys", "mamba", "convolution"],
)
def test_ranks_each_carry_some_of_the_heads(mixer, ranks):
    checkpoint, group = checkpoint_for(spec_of(mixer, mixer)), Threads(ranks)
    assert obstacle(checkpoint.spec, {}, ranks) is None
    settings = BackendSettings("float32", 64, dtype="float32", threads=1, cache_tokens=64)
    partitions = plan_shards(checkpoint.spec, settings, [native_cpu(1)] * ranks).partitions
    steps = [
        with_slots(make_step((IDS[:9], 0, [0])), (NO_SLOT, 1)),
        with_slots(make_step((IDS[9:12], 9, [0])), (1, NO_SLOT)),
    ]

    def run(rank):
        group.local.rank = rank
        backend = open_partition(partitions[rank], WeightSupply(checkpoint.weights), group=group)
        return [drawn.logits for step in steps for drawn in backend.submit(step).result()]

    with ThreadPoolExecutor(ranks) as threads:
        first, *_ = threads.map(run, range(ranks))
    assert_same_logits(np.stack(first), reference_logits(checkpoint, IDS[:12]))


@pytest.mark.parametrize(
    ("mixer", "why"),
    [
        (Mamba2(1, 4, 16, 16, 4, 1e-5), "normalise more heads together"),
        (DeltaNet(3, 6, 16, 16, 4, 1e-6), "3 recurrent key heads do not divide"),
        (Attention(3, 1, 16, 0.25), "3 attention heads do not divide"),
    ],
)
def test_a_mixer_that_cannot_be_sharded_says_why(mixer, why):
    assert why in obstacle(spec_of(mixer), {}, 2)


@pytest.mark.parametrize("backend", pairs.BACKENDS)
def test_beams_match_transformers_and_compute_nothing_twice(backend, monkeypatch):
    ours, theirs = pairs.load("qwen3.5", backend=backend, state_slots=9), tiny("qwen3.5").model
    steps = pairs.record_steps(ours, monkeypatch)
    ids = torch.tensor([IDS[:40]])
    options = {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 10, "min_new_tokens": 10}
    assert ours.generate(ids, **options).tolist() == theirs.generate(ids, **options).tolist()
    assert sum(len(step.tokens) for step in steps) == 40 + 3 * 9


def test_plan_placement_and_the_doctor_state_one_budget():
    folder = tiny("qwen3.5").folder
    flags = ("--device", "cpu", "--cpu-bandwidth", "10", "--cache-tokens", "128", "--state-slots", "6")
    answer = plan(folder, *flags, "--json")
    with unstall.load(folder, device="cpu", threads=1, cache_tokens=128, state_slots=6) as model:
        placement, report = model.placement, unstall.diagnose(model, max_new_tokens=6)
    assert (answer["state_slots"], answer["snapshots"]) == (placement.state_slots, placement.snapshots) == (6, 3)
    assert answer["devices"][0]["state_bytes"] == placement.state_bytes > 0
    for text in (plan(folder, *flags), placement, report.to_dict()):
        assert f"6 recurrent states ({format_bytes(placement.state_bytes)})" in " ".join(str(text).split())
