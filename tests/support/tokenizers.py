"""Tiny tokenizers of each kind, written into a checkpoint's folder. Each has about 300 entries."""

import base64
import io
import json
from functools import cache

import sentencepiece
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

CORPUS = [
    "Hello big world, hello big wide world. Once upon a time there was a llama.",
    "def f():\n    return  1\n",
    "The quick brown fox jumps over the lazy dog 1234567890 times; it's...ok?!",
    "END of the story: A llama or a vicuna? user assistant system",
] * 20
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
END_OF_TEXT = "<|endoftext|>"


@cache
def _piece_model(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        remove_extra_whitespaces=False,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


def llama_piece_model():
    model = _piece_model(model_type="bpe", vocab_size=318, byte_fallback=True, normalization_rule_name="identity")
    return sentencepiece.SentencePieceProcessor(model_proto=model)


def write_settings(folder, **settings):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def write_llama_pieces(folder, **settings):
    """Only tokenizer.model: BPE with byte fallback. unk 0, BOS 1, EOS 2, and byte b is 3 + b."""
    write_settings(folder, **{"tokenizer_class": "LlamaTokenizer", **settings})
    (folder / "tokenizer.model").write_bytes(llama_piece_model().serialized_model_proto())
    return folder


def write_replit_pieces(folder):
    """Only spiece.model: Unigram with no byte fallback and no leading space. unk 0, EOS 1, pad 2, and no BOS."""
    write_settings(
        folder,
        tokenizer_class="ReplitLMTokenizer",
        auto_map={"AutoTokenizer": ["replit_lm_tokenizer.ReplitLMTokenizer", None]},
        bos_token=None,
        eos_token=END_OF_TEXT,
        pad_token="<|pad|>",
        unk_token="<|unk|>",
        padding_side="right",
    )
    ids = {"unk_id": 0, "eos_id": 1, "pad_id": 2, "bos_id": -1}
    names = {"unk_piece": "<|unk|>", "eos_piece": END_OF_TEXT, "pad_piece": "<|pad|>"}
    options = {"add_dummy_prefix": False, "normalization_rule_name": "nfkc", "user_defined_symbols": "\n"}
    (folder / "spiece.model").write_bytes(_piece_model(model_type="unigram", vocab_size=300, **ids, **names, **options))
    return folder


def byte_level(special=(END_OF_TEXT,)):
    """The special tokens come first. Digits are split one by one, as StarCoder's and SmolLM's are."""
    pipeline = tokenizers.Tokenizer(models.BPE())
    pipeline.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    pipeline.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=310, special_tokens=list(special), initial_alphabet=alphabet, show_progress=False
    )
    pipeline.train_from_iterator(CORPUS, trainer)
    return pipeline


def write_byte_level(folder, special=(END_OF_TEXT,), **settings):
    """tokenizer.json, with <|endoftext|> as the EOS."""
    write_settings(folder, **{"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END_OF_TEXT, **settings})
    byte_level(special).save(str(folder / "tokenizer.json"))
    return folder


def write_tekken(folder, special=("<unk>", "<s>", "</s>", "[INST]", "<pad>")):
    """Only tekken.json, with 24 control tokens, of which early files (`special=None`) list none."""
    pieces = [bytes([byte]) for byte in range(256)]
    pieces += [b"ll", b"He", b"llo", b"Hello", b" w", b"or", b"lo", b" wor", b"ld", b"  ", b"big", b"unused"]
    content = {
        "config": {
            "pattern": r" ?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",
            "default_vocab_size": 24 + len(pieces) - 1,
            "default_num_special_tokens": 24,
        },
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(piece).decode()} for rank, piece in enumerate(pieces)],
    }
    if special:
        content["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in enumerate(special)]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tekken.json").write_text(json.dumps(content))
    return folder
