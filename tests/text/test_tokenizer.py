"""Each kind of vocabulary against transformers, or against SentencePiece where that is what the model's code calls."""

import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from tests.support.checkpoints import edit_json
from tests.support.tokenizers import (
    CORPUS,
    END_OF_TEXT,
    byte_level,
    write_byte_level,
    write_llama_pieces,
    write_replit_pieces,
    write_settings,
    write_tekken,
)
from unstall.core.errors import ArgumentError, CheckpointError
from unstall.formats.tokenizer_files import read_tokenizer
from unstall.text.pieces import PieceModel

PARTS = [
    *CORPUS[0].split(),
    *"    \n\t",
    "12345",
    "it's",
    "...",
    "🦙",
    "ﬁ",
    "e\u0301",
    "</s>",
    END_OF_TEXT,
    "<new>",
    "<x>",
]
ADDED = {"content": "<new>", "special": False, "normalized": False, "lstrip": False, "rstrip": False}


def texts():
    rng = random.Random(0)
    return ["", " ", *CORPUS[:4], *("".join(rng.choices(PARTS, k=rng.randint(1, 9))) for _ in range(150))]


def llama_json(folder, normalized=True, **settings):
    """tokenizer.json as transformers 4 wrote it for Llama 2."""
    model = PieceModel((write_llama_pieces(folder, **settings) / "tokenizer.model").read_bytes())
    (folder / "tokenizer.model").unlink()
    pipeline = model.as_pipeline()
    pipeline.model.byte_fallback = True
    pipeline.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    pipeline.add_special_tokens([tokenizers.AddedToken(piece, normalized=normalized) for piece in model.pieces[:3]])
    pipeline.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    pipeline.decoder = decoders.Sequence(steps)
    pipeline.save(str(folder / "tokenizer.json"))


def merges_only(folder):
    byte_level().model.save(str(write_settings(folder, add_bos_token=True, bos_token="<s>")))


def old_style_additions(folder):
    write_llama_pieces(folder, add_bos_token=True, add_eos_token=True)
    (folder / "added_tokens.json").write_text(json.dumps({"<x>": 319, "<new>": 318}))
    (folder / "special_tokens_map.json").write_text(json.dumps({"pad_token": {"content": "<x>"}}))


def gpt2_json(folder, normalizer=None, **settings):
    """With GPT-2's own rule for splitting, which is also the one that transformers' classes put in a file's place."""
    pipeline = byte_level()
    pipeline.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.normalizer = normalizer
    pipeline.save(str(write_settings(folder, **settings) / "tokenizer.json"))


def qwen_merges(folder):
    byte_level().model.save(str(write_settings(folder, additional_special_tokens=["<x>"])))


def word_level(folder):
    words = {word: index for index, word in enumerate(dict.fromkeys(["<unk>", *CORPUS[0].split()]))}
    pipeline = tokenizers.Tokenizer(models.WordLevel(words, unk_token="<unk>"))
    pipeline.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    pipeline.enable_truncation(2)
    pipeline.enable_padding(length=30, pad_token="<unk>")
    pipeline.save(
        str(write_settings(folder, tokenizer_class="PreTrainedTokenizerFast", unk_token="<unk>") / "tokenizer.json")
    )


GEMMA = {"tokenizer_class": "GemmaTokenizer", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>"}
KINDS = {
    "generic": ("llama", lambda f: write_byte_level(f, added_tokens_decoder={"310": ADDED}, pad_token="<x>")),
    "gpt2-class": ("llama", lambda f: gpt2_json(f, tokenizer_class="GPT2Tokenizer", add_prefix_space=True)),
    "class-overruled": ("gpt_bigcode", lambda f: write_byte_level(f, tokenizer_class="GPT2Tokenizer")),
    "class-from-the-model": ("gpt_neox", lambda f: gpt2_json(f, normalizers.NFC())),
    "qwen": ("qwen2", qwen_merges),
    "llama-class-on-bytes": ("llama", lambda f: write_byte_level(f, tokenizer_class="LlamaTokenizerFast")),
    "llama-json": ("llama", llama_json),
    "llama-json-legacy": ("llama", lambda f: llama_json(f, legacy=True)),
    "mistral-json": ("mistral", lambda f: llama_json(f, normalized=False)),
    "ministral-json": ("ministral", lambda f: llama_json(f, normalized=False)),
    "first-gemma-json": ("gemma", lambda f: llama_json(f, **GEMMA)),
    "gemma-json": ("gemma2", lambda f: llama_json(f, **GEMMA)),
    "code-llama-json": ("llama", lambda f: llama_json(f, tokenizer_class="CodeLlamaTokenizer", legacy=True)),
    "merges": ("opt", merges_only),
    "llama-pieces": ("llama", lambda f: write_llama_pieces(f, add_bos_token=True, added_tokens_decoder={"318": ADDED})),
    "llama-pieces-additions": ("llama", old_style_additions),
    "mistral-pieces": ("mistral", lambda f: write_llama_pieces(f, add_bos_token=True)),
    "word-level": ("llama", word_level),
}


@pytest.mark.parametrize("kind", KINDS)
def test_ids_and_text_match_transformers(kind, tmp_path):
    import transformers

    model_type, write = KINDS[kind]
    write(tmp_path)
    edit_json(tmp_path / "config.json", model_type=model_type)
    ours, theirs = read_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert ours.eos_id == theirs.eos_token_id
    for text in texts():
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True), text


@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_tokenizers_follow_their_files(name):
    import transformers

    from unstall.formats.tokenizer_files import tokenizer_folder

    ours, theirs = read_tokenizer(name), transformers.AutoTokenizer.from_pretrained(tokenizer_folder(name))
    file = tokenizers.Tokenizer.from_file(str(tokenizer_folder(name) / "tokenizer.json"))
    for text in ("Steps:\n\n1. Boil", *texts()):
        assert ours.encode(text) == file.encode(text).ids
    rows = range(0, ours.size, 7)
    assert [ours.decode([i]) for i in rows] == [theirs.decode([i], skip_special_tokens=True) for i in rows]


def test_qwen3_5_keeps_a_mark_with_its_letter(tmp_path):
    from transformers import Qwen3_5Tokenizer

    ids = {symbol: index for index, symbol in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "xÌ"])}
    merges = [("x", "Ì")]  # the first byte of a combining accent
    models.BPE(ids, merges).save(str(write_settings(tmp_path, tokenizer_class="Qwen3_5Tokenizer")))
    ours, theirs = read_tokenizer(tmp_path), Qwen3_5Tokenizer(ids, merges)
    assert ids["xÌ"] in ours.encode("x\u0301")
    for text in ("x\u0301", "It's 12 x\u0301!\n", "e\u0301"):
        assert ours.encode(text) == theirs.encode(text)


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "GPTNeoXTokenizer", "Qwen2Tokenizer"])
def test_a_byte_level_file_keeps_its_own_rule_for_splitting(name, tmp_path):
    pipeline = byte_level()
    pipeline.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split("l", "isolated"), pipeline.pre_tokenizer])
    pipeline.save(str(write_settings(tmp_path, tokenizer_class=name) / "tokenizer.json"))
    ours = read_tokenizer(tmp_path)
    assert [ours.encode(text) for text in texts()] == [pipeline.encode(text).ids for text in texts()]


@pytest.mark.parametrize("write", [llama_json, write_llama_pieces])
def test_code_llama_prompts_match_transformers(write, tmp_path):
    import transformers

    write(tmp_path, tokenizer_class="CodeLlamaTokenizer", add_bos_token=True)
    ours = read_tokenizer(tmp_path)
    for text in ("def f(<FILL_ME>):\n", " a <FILL_ME> b", "<FILL_ME>b", "a<FILL_ME>", "Hello<s>[INST] Hello"):
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)  # anew, as filling a gap changes it for good
        assert ours.encode(text) == theirs.encode(text), text
    with pytest.raises(ArgumentError, match="more than once"):
        ours.encode("a<FILL_ME>b<FILL_ME>c")


def test_tekken_matches_transformers(tmp_path):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    ours, theirs = read_tokenizer(write_tekken(tmp_path)), MistralConverter(tmp_path / "tekken.json").converted()
    assert (ours.bos_id, ours.eos_id, ours.size) == (1, 2, theirs.get_vocab_size())
    for text in ("[INST]unused<SPECIAL_9>", *texts()):
        assert ours.encode(text) == [1, *theirs.encode(text).ids]
        assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text).ids)


def test_an_early_tekken_file_has_the_usual_control_tokens(tmp_path):
    assert read_tokenizer(write_tekken(tmp_path, special=None)).encode("[INST][/INST][TOOL_CALLS]") == [1, 3, 4, 9]


@pytest.mark.parametrize("write", [write_llama_pieces, write_replit_pieces, write_byte_level])
def test_other_threads_run_while_a_long_text_is_encoded(write, tmp_path):
    tokenizer, text = read_tokenizer(write(tmp_path)), CORPUS[0] * 3000
    done, turns = threading.Event(), 0
    encoding = threading.Thread(target=lambda: (tokenizer.encode(text), done.set()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(100)  # so this thread gets the GIL only if the other gives it up
    try:
        encoding.start()
        while not done.is_set():
            turns += 1
            done.wait(0.001)
    finally:
        sys.setswitchinterval(interval)
    encoding.join()
    assert turns


def test_a_unigram_model_gives_sentencepieces_own_ids(tmp_path):
    edit_json(write_replit_pieces(tmp_path) / "config.json", model_type="mpt")
    ours, theirs = read_tokenizer(tmp_path), sentencepiece.SentencePieceProcessor(str(tmp_path / "spiece.model"))
    assert (ours.bos_id, ours.eos_id, ours.codec.token_id(ours.named["pad_token"])) == (None, 1, 2)
    for text in texts():
        expected = [token for part in text.split(END_OF_TEXT) for token in (*theirs.encode(part), 1)][:-1]
        assert ours.encode(text) == expected
    assert ours.decode(ours.encode(" " + CORPUS[1])) == " " + CORPUS[1]


def test_tokens_added_to_a_unigram_model(tmp_path):
    size = read_tokenizer(write_replit_pieces(tmp_path)).size
    edit_json(tmp_path / "added_tokens.json", **{"<new>": size + 1})
    edit_json(tmp_path / "tokenizer_config.json", additional_special_tokens=["<x>"])
    tokenizer = read_tokenizer(tmp_path)
    assert tokenizer.encode("<new><x>") == [size + 1, size + 2]
    assert tokenizer.decode([size, size + 1, size + 2]) == "<new>"


def test_a_prompt_that_spells_out_its_bos_gets_only_one(tmp_path):
    tokenizer = read_tokenizer(write_llama_pieces(tmp_path))
    assert [tokenizer.encode(text).count(1) for text in ("Hello", "<s>Hello")] == [1, 1]


@pytest.mark.parametrize("write", [write_llama_pieces, write_replit_pieces, write_byte_level])
def test_ids_with_no_token_and_text_that_is_not_unicode(write, tmp_path):
    tokenizer = read_tokenizer(write(tmp_path))
    assert tokenizer.decode([tokenizer.size, -1, 2**70]) == ""
    with pytest.raises(ArgumentError, match=r"surrogate, '\\ud83d', at character 2"):
        tokenizer.encode("a \ud83d")
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(tokenizer.encode, texts())) == [tokenizer.encode(text) for text in texts()]


@pytest.mark.parametrize("write", [merges_only, llama_json, old_style_additions])
def test_files_saved_on_windows_give_the_same_ids(write, tmp_path):
    write(tmp_path)
    clean = read_tokenizer(tmp_path)
    for path in (*tmp_path.glob("*.json"), *tmp_path.glob("*.txt")):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert [*map(read_tokenizer(tmp_path).encode, texts())] == [*map(clean.encode, texts())]


def test_a_vocabulary_file_can_be_named_directly(tmp_path):
    path = (write_llama_pieces(tmp_path) / "tokenizer.model").rename(tmp_path / "mine.model")
    tokenizer = read_tokenizer(path)
    assert tokenizer.decode(tokenizer.encode("Hello big")) == "Hello big"


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json"])
@pytest.mark.parametrize("content", [b"", b"{}", b"\xff\x00junk", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_damaged_vocabulary(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=r"cannot be read|not valid JSON|UTF-8|merges\.txt|Git LFS"):
        read_tokenizer(tmp_path)


@pytest.mark.parametrize("write", [write_byte_level, write_llama_pieces])
def test_a_word_leads_to_its_token_after_a_space(write, tmp_path):
    write(tmp_path)
    tokenizer = read_tokenizer(tmp_path)
    spaced = {token: tokenizer.with_space(token) for token in range(tokenizer.size + 1)}
    pairs = [[tokenizer.token_bytes(token) for token in pair] for pair in spaced.items() if pair[1] is not None]
    assert len(pairs) > 3 and all(after == b" " + word for word, after in pairs)
