"""Tokenizers, templates, end tokens and sampling settings, as a GGUF file holds them."""

import json

import pytest
import tokenizers
from tokenizers import pre_tokenizers

import unstall
from tests.support.checkpoints import checkpoint_of
from tests.support.gguf_files import Contents, llama_vocabulary, relu_llama, write_gguf
from tests.support.tokenizers import CORPUS, llama_piece_model, write_llama_pieces
from unstall.core.errors import ArgumentError, CheckpointError, UnstallWarning, UnsupportedError
from unstall.formats.gguf.splitting import RULES
from unstall.formats.tokenizer_files import read_tokenizer

AWKWARD = ["1234567", "it's...ok?!", "a  \n\n b", " Hello  big\tworld 🦙", "x=12+3; $5 café\r\n"]
CHAT = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module")
def falcon():
    """With the four stages of Falcon's tokenizer.json. It learns its merges without them, so they cross its cuts."""
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE())
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=330, initial_alphabet=alphabet, show_progress=False)
    pipeline.train_from_iterator(AWKWARD * 9, trainer)
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Punctuation("contiguous"),
            pre_tokenizers.ByteLevel(add_prefix_space=False),
            pre_tokenizers.Digits(),
            pre_tokenizers.Split(tokenizers.Regex("[0-9][0-9][0-9]"), "isolated"),
        ]
    )
    return pipeline


def write_byte_level_gguf(folder, pipeline, rule, architecture="falcon"):
    model = json.loads(pipeline.to_str())["model"]
    settings = {"model": "gpt2", "pre": rule, "tokens": sorted(model["vocab"], key=model["vocab"].get)}
    settings["merges"] = [" ".join(pair) for pair in model["merges"]]
    contents = Contents(architecture, {f"tokenizer.ggml.{key}": value for key, value in settings.items()})
    return write_gguf(folder / "vocabulary.gguf", contents)


def write_model(folder, **settings):
    contents = relu_llama()
    contents.settings |= {key.replace("__", "."): value for key, value in settings.items()}
    return write_gguf(folder / "model.gguf", contents)


def test_text_is_split_by_the_files_own_rule(falcon, tmp_path):
    expected = [falcon.encode(text).ids for text in AWKWARD]
    assert list(map(read_tokenizer(write_byte_level_gguf(tmp_path, falcon, "falcon")).encode, AWKWARD)) == expected
    other = read_tokenizer(write_byte_level_gguf(tmp_path, falcon, "gpt-2"))
    assert other.encode(AWKWARD[0]) != expected[0]


def test_smollm3_takes_a_whole_word_that_no_merge_leads_to(tmp_path):
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1, "c": 2, "ab": 3, "abc": 4}, [("a", "b")]))
    for architecture, ids in (("llama", [3, 2]), ("smollm3", [4])):
        path = write_byte_level_gguf(tmp_path / architecture, pipeline, "smaug-bpe", architecture)
        assert read_tokenizer(path).encode("abc") == ids


def test_an_absent_or_unknown_rule_is_never_a_silent_guess(falcon, tmp_path):
    with pytest.warns(UnstallWarning, match=r"tokenizer\.ggml\.pre.*'falcon'.*tokenizer="):
        tokenizer = read_tokenizer(write_byte_level_gguf(tmp_path, falcon, None))
    assert tokenizer.encode("1234567") == falcon.encode("1234567").ids
    with pytest.raises(UnsupportedError, match=r"'new-rule'.*tokenizer="):
        read_tokenizer(write_byte_level_gguf(tmp_path, falcon, "new-rule"))


@pytest.mark.parametrize(
    ("rule", "words"),
    [
        ("gpt-2", "It|'|S| 12345| helloWorld|!|\n"),
        ("smollm", "It|'|S| |1|2|3|4|5| helloWorld|!|\n"),
        ("falcon", "It|'|S| |123|45| helloWorld|!|\n"),
        ("llama-bpe", "It|'S| |123|45| helloWorld|!\n"),
        ("qwen2", "It|'S| |1|2|3|4|5| helloWorld|!\n"),
        ("qwen35", "It|'S| |1|2| हिन्दी|!\n"),
        ("lfm2", "It|'S| |123|45| ह|िन|्द|ी!\n"),
        ("tekken", "It|'S| |1|2|3|4|5| hello|World|!\n"),
        ("gpt-4o", "It'S| |123|45| hello|World|!\n"),
        ("glm4", "It|'S| |123|45| helloWorld|!\n"),
        ("minimax-m2", "It'S| |123|45| hello|World|!\n"),
        ("deepseek-coder", "It|'|S| |1|2|3|4|5| helloWorld|!|\n"),
        ("deepseek-llm", "It|'|S| |12345| helloWorld|!|\n"),
        ("deepseek-v3", "It|'S| |123|45| helloWorld|.py| |中文かな|!\n"),
        ("kimi-k2", "It'S| |123|45| hello|World|中文|かな|!\n|/"),
        ("viking", "It'S| |1|2|3|4|5| helloWorld|!\n"),
    ],
)
def test_where_each_rule_cuts(rule, words):
    pipeline, text = tokenizers.Tokenizer(tokenizers.models.BPE()), words.replace("|", "")
    RULES[rule].apply(pipeline)
    assert "|".join(text[start:stop] for _, (start, stop) in pipeline.pre_tokenizer.pre_tokenize_str(text)) == words


def test_pieces_give_sentencepieces_ids_and_the_text_back(tmp_path):
    tokenizer = read_tokenizer(write_model(tmp_path))
    for text in (*AWKWARD, *CORPUS[:4]):
        assert tokenizer.encode(text) == [1, *llama_piece_model().encode(text)]
        assert tokenizer.decode(tokenizer.encode(text)) == text
    bare = write_model(tmp_path, tokenizer__ggml__add_space_prefix=False, tokenizer__ggml__add_bos_token=False)
    assert read_tokenizer(bare).encode(" Hello") == llama_piece_model().encode("Hello")


def test_spare_rows_have_no_text_so_the_original_can_draft(folder, tmp_path):
    with unstall.load(write_model(tmp_path), device="cpu", draft=folder) as model:
        assert model.detokenize([318, 319]) == ""


def test_a_prompt_has_exactly_one_bos(tmp_path):
    with unstall.load(write_model(tmp_path), device="cpu") as model:
        for prompt in (CHAT, "Hello", "<s>Hello"):
            ids = list(model.tokenize(prompt))
            assert ids[0] == 1 and ids.count(1) == 1
        assert list(model.tokenize([5, 6])) == [5, 6]


def test_end_tokens_are_known_by_id_and_by_text_and_a_pad_token_stays_text(tmp_path):
    tokens = [*llama_vocabulary()["tokenizer.ggml.tokens"][:-1], "<|eot_id|>"]
    ids = {"tokenizer__ggml__eom_token_id": 318, "tokenizer__ggml__padding_token_id": 300}
    checkpoint = checkpoint_of(write_model(tmp_path, tokenizer__ggml__tokens=tokens, **ids))
    assert checkpoint.end_tokens == (2, 318, 319)
    assert checkpoint.tokenizer.encode("<|eot_id|>") == [1, 319]
    assert checkpoint.tokenizer.special_ids == {0, 1, 2, 318, 319}


@pytest.mark.parametrize(("kind", "ends"), [(3, (318, 2)), (1, (318,))])
def test_a_closing_tag_ends_a_text_only_as_a_control_token(kind, ends, tmp_path):
    kinds = llama_vocabulary()["tokenizer.ggml.token_type"]
    kinds[2] = kind
    path = write_model(tmp_path, tokenizer__ggml__token_type=kinds, tokenizer__ggml__eos_token_id=318)
    assert checkpoint_of(path).end_tokens == ends


def test_sampling_settings_are_the_defaults(tmp_path):
    assert "do_sample" not in checkpoint_of(write_model(tmp_path)).generation
    path = write_model(tmp_path, general__sampling__temp=0.6, general__sampling__top_k=20)
    with unstall.load(path, device="cpu") as model:
        drawn = [
            model.generate("Hello", max_new_tokens=12, seed=0, **options).token_ids
            for options in ({}, {"temperature": 0.6, "top_k": 20}, {"temperature": 0})
        ]
    assert drawn[0] == drawn[1] != drawn[2]


def test_the_tokenizer_and_the_template_can_be_overruled(tmp_path):
    path = write_model(tmp_path, tokenizer__ggml__model="rwkv")
    with pytest.raises(UnsupportedError, match=r"'rwkv'.*tokenizer="):
        checkpoint_of(path)
    assert checkpoint_of(path, tokenizer=write_llama_pieces(tmp_path / "other")).tokenizer.size == 318
    tokenizer = checkpoint_of(write_model(tmp_path), chat_template="{{ messages[0].content }}!").tokenizer
    assert tokenizer.decode(tokenizer.encode_chat(CHAT)) == "Hello!"
    path = write_model(tmp_path, tokenizer__ggml__model="none")
    assert checkpoint_of(path).tokenizer is None
    with pytest.raises(ArgumentError, match="no tokenizer"):
        checkpoint_of(path, chat_template="{{ 1 }}")


def test_a_named_template_is_kept(tmp_path):
    tokenizer = read_tokenizer(write_model(tmp_path, tokenizer__chat_template__tool_use="tools"))
    assert tokenizer.decode(tokenizer.encode_chat(CHAT, tools=[{}])) == "tools"


@pytest.mark.parametrize(
    ("key", "value"), [("tokens", [1, 2]), ("scores", [0.5]), ("token_type", "x"), ("bos_token_id", 1.5)]
)
def test_a_vocabulary_of_the_wrong_shape_is_refused_by_key(key, value, tmp_path):
    with pytest.raises(CheckpointError, match=rf"tokenizer\.ggml\.{key}"):
        checkpoint_of(write_model(tmp_path, **{f"tokenizer__ggml__{key}": value}))
