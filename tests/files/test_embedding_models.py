"""Checkpoints that were made to embed, laid out as the published ones are."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import unstall
from tests.support import hub
from tests.support.checkpoints import copy_of, edit_json, some_ids, tiny
from tests.support.embeddings import add_modules, assert_same_vectors, oracle_states, unit, write_headless
from tests.support.gguf_files import gguf_model, write_gguf
from tests.support.tokenizers import write_byte_level
from unstall.core.errors import CheckpointError, UnsupportedError

pytestmark = pytest.mark.filterwarnings("error::unstall.core.errors.UnstallWarning")
TEXT, END = "the llama ran", 0


def load(source, **keywords):
    return unstall.load(source, device="cpu", dtype="float32", threads=1, **keywords)


def states(ids, variant="mistral"):
    return oracle_states(tiny(variant).model, ids)


@pytest.mark.parametrize("variant", ["mistral", "phi"])
def test_a_model_with_no_head_embeds_and_refuses_to_generate(variant, tmp_path):
    from unstall.hf import AutoModelForCausalLM

    with load(write_headless(tmp_path, variant)) as model:
        assert_same_vectors(model.embed([TEXT]), unit(states(model.tokenize(TEXT), variant)[-1:]))
        for call in (model.generate, model.stream, model.logits):
            with pytest.raises(UnsupportedError, match=r"no head.*Use embed"):
                call([5])
    with pytest.raises(UnsupportedError, match="no head"):
        AutoModelForCausalLM.from_pretrained(tmp_path)
    with pytest.raises(unstall.UnstallError, match=r"draft model .* is an embedding model"):
        load(tiny("llama").folder, draft=tmp_path)


def test_a_missing_head_is_damage_unless_the_class_or_the_modules_say_otherwise(tmp_path):
    edit_json(write_headless(tmp_path, "qwen3") / "config.json", architectures=["Qwen3ForCausalLM"])
    with pytest.raises(CheckpointError, match="no tensor lm_head"):
        load(tmp_path)
    with load(add_modules(tmp_path, "Normalize", pooling_mode_lasttoken=True)) as model:
        assert_same_vectors(model.embed([[5, 6]]), unit(states([5, 6], "qwen3")[-1:]))


def test_the_end_token_that_the_tokenizers_config_asks_for_is_pooled_even_after_a_cut(tmp_path):
    add_modules(write_headless(tmp_path, add_eos_token=True), "Normalize", pooling_mode_lasttoken=True)
    edit_json(tmp_path / "sentence_bert_config.json", max_seq_length=40, do_lower_case=True)
    with load(tmp_path) as model:
        ids, long = model.tokenize(TEXT), model.tokenize(TEXT * 30)
        assert END not in ids
        assert np.array_equal(model.embed([TEXT.upper()]), model.embed([[*ids, END]]))
        assert np.array_equal(model.embed([TEXT * 30], truncate=True), model.embed([[*long[:39], END]]))
        with pytest.raises(ValueError, match=r"embeds up to 40\. Split it, or set truncate to embed its start\.$"):
            model.embed([TEXT * 30])


@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("mean", [{"pooling_mode_mean_tokens": True}, {"pooling_mode": "mean"}, {}])
def test_prompts_and_a_mean_that_is_not_normalised(tmp_path, include_prompt, mean):
    add_modules(write_headless(tmp_path), include_prompt=include_prompt, **mean)
    prompts = {"query": "Query:", "document": None}
    edit_json(tmp_path / "config_sentence_transformers.json", prompts=prompts, default_prompt_name="query")
    with load(tmp_path) as model:
        skipped = 0 if include_prompt else len(model.tokenize("Query:"))
        expected = states(model.tokenize(f"Query:{TEXT}"))[skipped:].mean(0, keepdims=True)
        assert_same_vectors(model.embed([TEXT]), expected)
        assert_same_vectors(model.embed([TEXT], normalize=True, prompt_name="query"), unit(expected))
        plain = states(model.tokenize(TEXT))
        assert_same_vectors(model.embed([TEXT], prompt_name="document"), plain.mean(0, keepdims=True))
        assert_same_vectors(model.embed([TEXT], "last", prompt=""), plain[-1:])
        with pytest.raises(ValueError, match="one of 'query', 'document'"):
            model.embed([TEXT], prompt_name="passage")


def test_a_model_that_was_saved_to_embed_messages_uses_its_chat_template(tmp_path):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}{{ '>' if add_generation_prompt }}"
    write_headless(tmp_path, chat_template=template, model_max_length=60)
    add_modules(tmp_path, package="sentence_transformers.base.modules", pooling_mode="lasttoken")
    edit_json(tmp_path / "sentence_bert_config.json", modality_config={"text": {}, "message": {}})
    with load(tmp_path) as model:
        expected = model.embed([model.tokenize(f"system:Find;user:{TEXT};")])
        assert np.array_equal(model.embed([TEXT], prompt="Find"), expected)
        cut = model.tokenize(f"user:{TEXT * 30}")[:59] + model.tokenize(";")
        assert np.array_equal(model.embed([TEXT * 30], truncate=True), model.embed([cut]))


def with_dense(folder, **settings):
    add_modules(write_headless(folder), "Dense", "Dropout", "Dense", "Normalize", pooling_mode_lasttoken=True)
    first, bias, second = (
        np.random.default_rng(0).normal(0, 0.2, shape).astype(np.float32) for shape in ((20, 48), 20, (12, 20))
    )
    for name in ("2_Dense", "4_Dense"):
        (folder / name).mkdir()
    save_file({"linear.weight": first, "linear.bias": bias}, folder / "2_Dense/model.safetensors")
    edit_json(folder / "2_Dense/config.json", **{"out_features": 20, **settings})
    save_file({"linear.weight": second}, folder / "4_Dense/model.safetensors")
    identity = "torch.nn.modules.linear.Identity"
    edit_json(folder / "4_Dense/config.json", out_features=12, bias=False, activation_function=identity)
    return np.tanh(states([5, 6])[-1:] @ first.T + bias) @ second.T


def test_dense_modules_come_from_the_hub_with_the_model(tmp_path, monkeypatch):
    expected = with_dense(tmp_path / "model")
    edit_json(tmp_path / "model/config_sentence_transformers.json", truncate_dim=8)
    with hub.serving(tmp_path / "model", tmp_path / "cache", monkeypatch):
        load(hub.NAME).close()
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
        with load(hub.NAME) as model:
            assert_same_vectors(model.embed([[5, 6]]), unit(expected[:, :8]))
            assert_same_vectors(model.embed([[5, 6]], normalize=False, dimensions=12), expected)


def edit_module(folder, index, **changes):
    modules = json.loads((folder / "modules.json").read_text())
    modules[index] |= changes
    (folder / "modules.json").write_text(json.dumps(modules))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda at: edit_json(at / "1_Pooling/config.json", pooling_mode="weightedmean"), "pools by 'weightedmean'"),
        (lambda at: edit_json(at / "1_Pooling/config.json", pooling_mode_max_tokens=True), "'max and lasttoken'"),
        (lambda at: edit_json(at / "config.json", auto_map={"AutoModel": "own.Model"}), "code of its own"),
        (lambda at: edit_module(at, 0, type="custom_st.Transformer"), "modules 'custom_st.Transformer', Pooling"),
        (lambda at: edit_module(at, 1, type="sentence_transformers.LogitScore"), "Transformer, LogitScore"),
        (lambda at: edit_module(at, 1, path="../1_Pooling"), "no folder of the checkpoint"),
        (lambda at: edit_module(at, 1, path=None), "no type or no path"),
        (lambda at: (at / "modules.json").write_text("{}"), "not a list"),
        (lambda at: (at / "1_Pooling/config.json").unlink(), "missing .1_Pooling/config.json"),
        (lambda at: edit_json(at / "sentence_bert_config.json", max_seq_length="long"), "max_seq_length is 'long'"),
        (lambda at: edit_json(at / "config_sentence_transformers.json", default_prompt_name=[]), "default_prompt_name"),
    ],
)
def test_files_that_cannot_be_followed_stop_embedding_but_not_generating(tmp_path, change, words):
    change(add_modules(write_byte_level(copy_of("llama", tmp_path)), pooling_mode_lasttoken=True))
    with load(tmp_path) as model:
        assert model.generate([5], max_new_tokens=1).token_ids
        with pytest.raises(unstall.UnstallError, match=words):
            model.embed([TEXT])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"activation_function": "own.Tanh"}, "sets activation_function"),
        ({"use_residual": True}, "sets use_residual"),
        ({"out_features": 21}, r"no linear.weight of shape \(21, 48\)"),
    ],
)
def test_so_does_such_a_dense_module(tmp_path, settings, words):
    with_dense(tmp_path, **settings)
    with load(tmp_path) as model, pytest.raises(unstall.UnstallError, match=words):
        model.embed([TEXT])


@pytest.mark.parametrize(
    "changes",
    [{"is_causal": False}, {"use_bidirectional_attention": True}, {"architectures": ["Qwen2BidirectionalModel"]}],
)
def test_bidirectional_models_are_refused_at_load(tmp_path, changes):
    with pytest.raises(UnsupportedError, match=r"is (a )?bidirectional"):
        load(copy_of("qwen2", tmp_path, **changes))


@pytest.mark.parametrize(("number", "pooling"), [(1, "mean"), (3, "last")])
def test_a_gguf_file_names_its_pooling(tmp_path, number, pooling):
    contents, ids = gguf_model("qwen3").set(pooling_type=number), some_ids()
    contents.settings["tokenizer.ggml.add_eos_token"] = True
    del contents.tensors["output.weight"]
    hidden = states(ids, "qwen3")
    with load(write_gguf(tmp_path / "model.gguf", contents)) as model:
        assert_same_vectors(model.embed([ids])[0], unit(hidden.mean(0) if pooling == "mean" else hidden[-1]))
        assert model.tokenize(TEXT)[-1] == 2
        assert np.array_equal(model.embed([TEXT]), model.embed([model.tokenize(TEXT)]))
        with pytest.raises(UnsupportedError, match="no head"):
            model.generate(ids)
