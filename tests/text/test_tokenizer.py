"""Each kind of vocabulary against transformers, or against SentencePiece where that is what the model's code calls."""

import json
import random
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
)
from unstall.core.errors import ArgumentError, CheckpointError
from unstall.formats.description import read_tokenizer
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
    "gpt2-class": ("llama", lambda f: write_byte_level(f, tokenizer_class="GPT2Tokenizer", add_prefix_space=True)),
    "class-overruled": ("gpt_bigcode", lambda f: write_byte_level(f, tokenizer_class="GPT2Tokenizer")),
    "class-from-the-model": ("gpt_neox", lambda f: write_byte_level(f, tokenizer_class=None)),
    "qwen": ("qwen2", lambda f: write_byte_level(f, additional_special_tokens=["<x>"])),
    "llama-class-on-bytes": ("llama", lambda f: write_byte_level(f, tokenizer_class="LlamaTokenizerFast")),
    "llama-json": ("llama", llama_json),
    "llama-json-legacy": ("llama", lambda f: llama_json(f, legacy=True)),
    "mistral-json": ("mistral", lambda f: llama_json(f, normalized=False)),
    "gemma-json": ("gemma2", lambda f: llama_json(f, **GEMMA)),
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
def test_real_tokenizers_match_transformers(name):
    import transformers

    from unstall.formats.description import tokenizer_folder

    ours, theirs = read_tokenizer(name), transformers.AutoTokenizer.from_pretrained(tokenizer_folder(name))
    for text in texts():
        assert ours.encode(text) == theirs.encode(text)
    rows = range(0, ours.size, 7)
    assert [ours.decode([i]) for i in rows] == [theirs.decode([i], skip_special_tokens=True) for i in rows]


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


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer.model", "vocab.json"])
@pytest.mark.parametrize("content", [b"", b"{}", b"\xff\x00junk", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_damaged_vocabulary(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CheckpointError, match=r"cannot be read|UTF-8|merges\.txt|Git LFS"):
        read_tokenizer(tmp_path)
