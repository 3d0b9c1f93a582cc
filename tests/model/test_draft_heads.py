"""draft="mtp": the head guesses what its reference does, however the model's pages came to be, and changes no text."""

import copy
import json
import shutil
from typing import NamedTuple

import numpy as np
import pytest
from ml_dtypes import bfloat16
from safetensors.numpy import load_file

import unstall
from tests.files.test_lora import adapted
from tests.support import prequantised
from tests.support.checkpoints import checkpoint_of, copy_of, edit_json, tiny
from tests.support.draft_heads import LAYOUTS, as_gguf, in_two_shards, with_draft_head
from tests.support.gguf_files import converted, write_gguf
from tests.support.matrix import cases
from unstall.backends.native.backend import NativeBackend
from unstall.cli import app
from unstall.core.errors import ArgumentError, CheckpointError, UnsupportedError
from unstall.engine.speculation import Draft
from unstall.model import runtime_of

pytestmark = pytest.mark.filterwarnings("error::unstall.UnstallWarning")

DEPTH = 3
GREEDY = {"temperature": 0, "ignore_eos": True}


def ids(count, seed=0):
    return np.random.default_rng(seed).integers(3, 256, count).tolist()


def load(source, **keywords):
    return unstall.load(source, **{"device": "cpu", "threads": 1, "dtype": "float32", "draft": "mtp", **keywords})


class Round(NamedTuple):
    ids: list[int]
    guesses: list[tuple[int, float]]


def always_guess(model, texts=()):
    """In place of the policy, which goes by the clock. The list that it returns gains each sequence's guesses.

    Random weights guess badly, so what is checked begins with some of the right tokens, from `texts`.
    """
    speculation, rounds = runtime_of(model).loop.speculation, []
    drafter = speculation._model

    def propose(sequences, spare_rows, mask_after):
        drafts = [Draft(sequence) for sequence in sequences]
        made = [Round(list(sequence.tokens), []) for sequence in sequences]
        for _ in range(DEPTH):
            for draft, guess, (_, guesses) in zip(drafts, drafter.guess(drafts), made, strict=True):
                if guess is not None:
                    draft.tokens.append(guess.token)
                    guesses.append((guess.token, drafter._rows[draft.sequence].drawn.logprobs.logprob))
        rounds.extend(one for one in made if one.guesses)
        return [
            [*right(draft.sequence.tokens), *draft.tokens][: min(3, draft.sequence.tokens_left - 1)] for draft in drafts
        ]

    def right(tokens):
        text = next((text for text in texts if text[: len(tokens)] == tokens), [])
        return text[len(tokens) :][: len(tokens) % 4]

    speculation.propose = propose
    return rounds


def assert_guesses_as_reference(made, rounds, least, tolerance=2e-3):
    assert len(rounds) >= least
    for tokens, guesses in rounds:
        expected = made.guesses(tokens, DEPTH)
        assert [token for token, _ in guesses] == [token for token, _ in expected]
        assert [logprob for _, logprob in guesses] == pytest.approx([logprob for _, logprob in expected], abs=tolerance)


def plain_texts(source, prompts, new_tokens, **keywords):
    with load(source, **keywords | {"draft": None}) as model:
        replies = model.generate_batch(prompts, max_new_tokens=new_tokens, **GREEDY)
    return [[*prompt, *reply.token_ids] for prompt, reply in zip(prompts, replies, strict=True)]


def run(source, prompts, new_tokens, **keywords):
    """The rounds of guesses, having checked the texts."""
    texts = plain_texts(source, prompts, new_tokens, **keywords)
    with load(source, **keywords) as model:
        rounds = always_guess(model, texts)
        replies = model.generate_batch(prompts, max_new_tokens=new_tokens, **GREEDY)
    assert [[*prompt, *reply.token_ids] for prompt, reply in zip(prompts, replies, strict=True)] == texts
    assert sum(reply.timings.accepted_tokens for reply in replies)
    return rounds


@pytest.mark.parametrize(
    "variant, backend",
    cases(
        [*((variant, "native") for variant in LAYOUTS), ("deepseek-v3", "torch"), ("qwen3.5", "torch")],
        [(variant, "torch") for variant in LAYOUTS],
    ),
)
def test_it_guesses_as_its_reference_does(variant, backend):
    made = with_draft_head(variant)
    rounds = run(made.folder, [ids(29)], 8, backend=backend)  # guesses cross from one page into the next
    assert_guesses_as_reference(made, rounds, least=2)


@pytest.mark.parametrize("variant", LAYOUTS)
def test_a_gguf_file_has_the_same_head(variant, tmp_path):
    rounds = run(write_gguf(tmp_path / "model.gguf", as_gguf(variant)), [ids(9)], 5)
    assert_guesses_as_reference(with_draft_head(variant), rounds[:1], least=1)


@pytest.mark.parametrize("variant", ["deepseek-v3", "glm4-moe"])
def test_the_reference_is_what_transformers_drafts(variant):
    import torch
    import transformers.modeling_layers

    if not hasattr(transformers.modeling_layers, "MtpModel"):
        pytest.skip("this transformers has no draft heads")
    made, tokens = with_draft_head(variant), torch.tensor([ids(12)])
    model = transformers.AutoModelForCausalLM.from_pretrained(made.folder)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]  # it knows the head by published models' depths
    head = transformers.modeling_layers.MtpModel.from_pretrained(model)
    with torch.no_grad():
        hidden = model(tokens[:, :-1], output_hidden_states=True).hidden_states[-1]
        _, logits, _ = head(tokens[:, 1:], hidden, None, torch.arange(1, 12)[None], None)
    logprob, token = logits[0, 0].log_softmax(-1).max(0)
    assert made.guesses(ids(12), 1) == [(int(token), pytest.approx(float(logprob), abs=1e-4))]


@pytest.mark.parametrize("variant, backend", [("glm4-moe", "native"), ("qwen3.5", "native"), ("glm4-moe", "torch")])
def test_a_batch_that_shares_and_loses_pages(variant, backend, monkeypatch):
    from unstall.engine.state.cache import Cache

    preempted, preempt = [], Cache.preempt
    monkeypatch.setattr(
        Cache, "preempt", lambda cache, sequence: (preempted.append(sequence), preempt(cache, sequence))
    )
    made, shared = with_draft_head(variant), ids(40)
    prompts = [shared + ids(20, 1), shared + ids(20, 1), shared + ids(17, 2), ids(1), ids(28, 3)]
    rounds = run(made.folder, prompts, 40, backend=backend, cache_tokens=192, context=128, state_slots=32)
    assert preempted
    assert_guesses_as_reference(made, rounds[::7], least=8)


def test_a_prompt_that_takes_several_steps():
    made = with_draft_head("glm4-moe", max_position_embeddings=512)
    assert_guesses_as_reference(made, run(made.folder, [ids(5), ids(300)], 6), least=3)


@pytest.mark.parametrize("variant", ["deepseek-v3", "qwen3.5"])
def test_the_next_turn_keeps_the_whole_prefix_cache(variant):
    made, cached = with_draft_head(variant), {}
    for draft in (None, "mtp"):
        with load(made.folder, draft=draft) as model:
            first = ids(70) + list(model.generate(ids(70), max_new_tokens=6, **GREEDY).token_ids)
            rounds = always_guess(model) if draft else []
            cached[draft] = model.generate(first + ids(9, 1), max_new_tokens=4, **GREEDY).timings.cached_tokens
    assert cached["mtp"] == cached[None] == 75
    assert_guesses_as_reference(made, rounds, least=2)


def test_pages_that_were_written_without_the_head_are_not_used():
    made = with_draft_head("glm4-moe")
    with load(made.folder) as model:
        engine = runtime_of(model).engine
        speculation = engine.loop.speculation
        rounds = always_guess(model)
        engine.speculate(None)
        model.generate(ids(70), max_new_tokens=2, **GREEDY)
        engine.speculate(speculation)
        model.generate(ids(70), max_new_tokens=3, **GREEDY)
        model.release_memory()
        model.embed([ids(70, 1)])
        model.generate(ids(70, 1), max_new_tokens=3, **GREEDY)
    assert_guesses_as_reference(made, rounds, least=4)


def test_beside_a_split_model():
    made = with_draft_head("deepseek-v3")
    keywords = {"backend": "torch", "cpu_moe": True}
    with pytest.warns(unstall.UnstallWarning), load(made.folder, **keywords) as model:
        assert model.placement.backend == "split"
        rounds = always_guess(model)
        model.generate_batch([ids(45), ids(45)], max_new_tokens=6, **GREEDY)
    assert_guesses_as_reference(made, rounds, least=6)


def test_samples_share_the_models_noise_and_stay_the_same():
    folder, options = with_draft_head("qwen3.5").folder, {"temperature": 8.0, "top_k": 0, "top_p": 1.0, "seed": 5}
    replies = []
    for draft, by_policy in ((None, True), ("mtp", True), ("mtp", False)):
        with load(folder, draft=draft) as model:
            if not by_policy:
                always_guess(model)
            replies.append(model.generate(ids(9), max_new_tokens=60, repetition_penalty=1.2, **options))
    assert replies[0].token_ids == replies[1].token_ids == replies[2].token_ids
    assert replies[2].timings.accepted_tokens > 25


@pytest.mark.parametrize("quantize, backend", [("int8", "native"), ("int4", "native"), ("int4", "torch")])
def test_a_quantised_head_borrows_the_models_ends(quantize, backend):
    made = with_draft_head("qwen3.5", hidden_size=128)
    keywords = {"quantize": quantize, "dtype": "auto", "backend": backend}
    with load(made.folder, **keywords) as model:
        parts = {part.name: part for part in model.placement.parts}
        assert parts["draft_head"].encoding == parts["layers.1"].encoding
        assert 0 < parts["draft_head"].bytes - parts["layers.1"].bytes < parts["embedding"].bytes
        assert model.placement.weight_bytes == model.placement.devices[0].weights
        rounds = always_guess(model)
        model.generate(ids(9), max_new_tokens=16, **GREEDY)
    agree = [guesses[0][0] == made.guesses(tokens, 1)[0][0] for tokens, guesses in rounds]
    assert np.mean(agree) > (0.7 if quantize == "int8" else 0.3)  # of 320 tokens, all about as likely
    if backend == "native":
        run(made.folder, [ids(9)], 8, **keywords)


def test_a_lossless_head_guesses_as_in_16_bits(tmp_path):
    folder = shutil.copytree(with_draft_head("qwen3.5", hidden_size=256).folder, tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    prequantised.save(folder / "model.safetensors", {name: each.astype(bfloat16) for name, each in tensors.items()})
    edit_json(folder / "config.json", dtype="bfloat16")
    with load(folder, dtype="auto", quantize="lossless") as model:
        assert model.placement.parts[0].saved_bytes  # the embedding, which the head borrows
    assert run(folder, [ids(9)], 6, dtype="auto", quantize="lossless") == run(folder, [ids(9)], 6, dtype="bfloat16")


@pytest.mark.parametrize("variant", ["deepseek-v3", "qwen3.5"])
def test_with_an_8_bit_cache(variant):
    made = with_draft_head(variant)
    rounds = run(made.folder, [ids(29)], 16, kv_cache="int8", dtype="auto", threads=2)
    assert np.mean([guesses[0][0] == made.guesses(tokens, 1)[0][0] for tokens, guesses in rounds]) > 0.7


def test_with_an_adapter(tmp_path):
    made = with_draft_head("glm4-moe")
    adapted(copy.deepcopy(made.model), tmp_path, target_modules=["q_proj", "lm_head"])
    assert plain_texts(made.folder, [ids(9)], 8, adapter=tmp_path) != plain_texts(made.folder, [ids(9)], 8)
    assert run(made.folder, [ids(9)], 8, adapter=tmp_path)


def test_a_gguf_files_blocks_are_kept(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96}
    path = write_gguf(tmp_path / "model.gguf", as_gguf("qwen3.5", **sizes), "Q8_0", {"conv1d": "F32"})
    assert {encoding.name for encoding in checkpoint_of(path).draft_head().stored.values()} == {"q8_0"}
    rounds, made = run(path, [ids(9)], 12, dtype="auto"), with_draft_head("qwen3.5", **sizes)
    assert np.mean([guesses[0][0] == made.guesses(tokens, 1)[0][0] for tokens, guesses in rounds]) > 0.7


def test_a_head_in_fp8_guesses_as_its_twin_in_floats(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 64, "intermediate_size": 128, "head_dim": 32}
    form, original = prequantised.FORMATS["fp8-blocks"], with_draft_head("glm4-moe", **sizes).folder
    written = prequantised.write(original, tmp_path, form.config, {prequantised.LINEAR: form.write})
    assert "layers.0.expert_down" in checkpoint_of(written.folder).draft_head().stored
    ours, twins = (run(folder, [ids(9)], 6) for folder in (written.folder, written.twin))
    assert [[token for token, _ in one.guesses] for one in ours] == [
        [token for token, _ in one.guesses] for one in twins
    ]


def test_the_text_survives_a_head_that_fails(monkeypatch):
    folder, submit = with_draft_head("glm4-moe").folder, NativeBackend.submit
    (text,) = plain_texts(folder, [ids(9)], 6)
    monkeypatch.setattr(
        NativeBackend, "submit", lambda self, step: submit(self, step) if step.hidden is None else 1 / 0
    )
    with load(folder) as model, pytest.warns(unstall.UnstallWarning, match="draft head failed"):
        always_guess(model)
        assert list(model.generate(ids(9), max_new_tokens=6, **GREEDY).token_ids) == text[9:]


def test_the_drop_in_takes_use_mtp_from_a_model_that_has_it():
    import torch

    from unstall.hf import AutoModelForCausalLM

    made, prompt = with_draft_head("glm4-moe"), torch.tensor([ids(9)])
    options = {"max_new_tokens": 8, "do_sample": False}
    drafting = AutoModelForCausalLM.from_pretrained(made.folder, draft="mtp")
    assert (
        drafting.generate(prompt, use_mtp=True, **options).tolist() == made.model.generate(prompt, **options).tolist()
    )
    with pytest.raises(UnsupportedError, match="draft='mtp'"):
        AutoModelForCausalLM.from_pretrained(made.folder).generate(prompt, use_mtp=True, **options)


def test_plan_counts_it_from_the_config_alone(tmp_path, capsys):
    folder = with_draft_head("deepseek-v3").folder
    shutil.copy(folder / "config.json", tmp_path)

    def planned(*flags):
        common = ["--json", "--gpus", "0", "--cpu-bandwidth", "30", "--cache-tokens", "256", "--dtype", "float32"]
        app(["plan", str(tmp_path), *common, *flags], standalone_mode=False)
        return json.loads(capsys.readouterr().out)["devices"][0]

    without, with_head = planned(), planned("--draft", "MTP")
    assert "draft head" in with_head["holds"]
    with load(folder, cache_tokens=256) as model:
        (head,) = (part for part in model.placement.parts if part.name == "draft_head")
        assert with_head["weight_bytes"] - without["weight_bytes"] == head.bytes
        assert without["cache_bytes"] < with_head["cache_bytes"] == model.placement.cache_bytes


def test_its_shard_is_needed_only_if_it_is_asked_for(tmp_path):
    folder = in_two_shards("qwen3.5", tmp_path)
    assert_guesses_as_reference(with_draft_head("qwen3.5"), run(folder, [ids(9)], 4), least=1)
    (folder / "mtp.safetensors").unlink()
    load(folder, draft=None).close()
    with pytest.raises(CheckpointError, match=r"mtp\.safetensors"):
        load(folder)


def test_a_checkpoint_without_one_is_told_the_alternative(tmp_path):
    no_index = in_two_shards("qwen3.5", tmp_path / "index")
    edit_json(no_index / "model.safetensors.index.json", weight_map={"model.norm.weight": "absent.safetensors"})
    reasons = {
        tiny("llama").folder: "of type 'llama'.*qwen3_next",
        tiny("qwen3.5").folder: "lacks the tensors of mtp",
        tiny("deepseek-v3").folder: "lacks the tensors of layers.2",
        no_index: "lacks the tensors of mtp",  # before any shard is wanted
        tiny("nemotron-h").folder: "counts no num_nextn_predict_layers",
        copy_of("glm4-moe", tmp_path / "none", num_nextn_predict_layers=0): "counts no num_nextn_predict_layers",
        write_gguf(tmp_path / "glm.gguf", converted(tiny("glm4-moe").model)): "no nextn tensors",
    }
    for source, reason in reasons.items():
        with pytest.raises(ArgumentError, match=f"draft='mtp' needs.*{reason}.*draft='lookup'"):
            load(source, draft=" MTP")


def test_what_cannot_run_is_refused_by_name(tmp_path):
    with pytest.raises(UnsupportedError, match=r"tensor_parallel.*draft='lookup'"):
        load(with_draft_head("glm4-moe").folder, tensor_parallel=2)
    other = copy_of(
        "nemotron-h-latent", tmp_path / "other", num_nextn_predict_layers=1, mtp_layers_block_type=["mamba"]
    )
    with pytest.raises(UnsupportedError, match=r"mtp_layers_block_type.*draft='lookup'"):
        load(other)
    damaged = in_two_shards("qwen3.5", tmp_path / "damaged")
    tensors = load_file(damaged / "mtp.safetensors")
    prequantised.save(damaged / "mtp.safetensors", tensors | {"mtp.fc.weight": tensors["mtp.fc.weight"][:, :48].copy()})
    with pytest.raises(CheckpointError, match=r"mtp\.fc\.weight has shape \(48, 48\)"):
        load(damaged)
