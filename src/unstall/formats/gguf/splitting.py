"""The rules by which byte-level vocabularies split text into words. A GGUF file gives only a rule's name."""

import tokenizers
from tokenizers import normalizers, pre_tokenizers

from unstall.core.frozen import frozen

_ENDINGS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CLAUSES = r" ?[^(\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
_MARKS = r"[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]"
_HAN_AND_KANA = r"[\u4e00-\u9fa5\u3040-\u30ff]+"
_DEEPSEEK_WORDS = r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES
_CASED = (  # DeepSeek lists the letters that have a case, but for these
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2d\ua790-\ua7ff\uab30-\uab6f"
    r"\x{10570}-\x{105bc}\x{16e40}-\x{16e7f}\x{1d400}-\x{1dfff}]]"
)


def _by_letters(digits: int, letters: str = r"\p{L}") -> str:
    return rf"{_ENDINGS}|{_LEAD}[{letters}]+|\p{{N}}{{1,{digits}}}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _by_case(digits: int, ending: str = "", after_marks: str = r"\r\n/") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|\p{{N}}{{1,{digits}}}| ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*|{_SPACES}"


def _with_han_apart(pattern: str) -> str:
    for letters in (_UPPER, _LOWER):
        pattern = pattern.replace(letters, rf"[{letters}&&\P{{Han}}]")
    return rf"\p{{Han}}+|{pattern}"


@frozen
class SplitRule:
    patterns: tuple[str, ...]  # each cuts up what the one before left
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # for files that do not say
    composes: bool = False  # NFC

    def apply(self, pipeline: tokenizers.Tokenizer) -> None:
        steps = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in self.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        pipeline.pre_tokenizer = pre_tokenizers.Sequence([*steps, to_bytes])
        pipeline.normalizer = normalizers.NFC() if self.composes else None


_NAMED = {
    "gpt-2 phi-2 gigachat a.x-4.0 mellum jais trillion granite-docling exaone4": SplitRule((_GPT2,)),
    "mpt olmo": SplitRule((_GPT2,), composes=True),
    "starcoder smollm refact command-r codeshell exaone minerva-7b mellum2": SplitRule((r"\p{N}", _GPT2)),
    "falcon": SplitRule((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0 lfm2": SplitRule((_by_letters(3),), whole_words=True, adds_bos=True),
    "dbrx smaug-bpe": SplitRule((_by_letters(3),)),
    "glm4": SplitRule((_by_letters(3),), whole_words=True),
    "qwen2 deepseek-r1-qwen": SplitRule((_by_letters(1),), composes=True),
    "qwen35": SplitRule((_by_letters(1, r"\p{L}\p{M}"),), composes=True),
    "stablelm2 megrez kormo": SplitRule((_by_letters(1),)),
    "tekken pixtral": SplitRule((_by_case(1),), whole_words=True, adds_bos=True),
    "gpt-4o llama4 kanana2": SplitRule((_by_case(3, f"{_ENDINGS}?"),)),
    "minimax-m2": SplitRule((_by_case(3, f"{_ENDINGS}?"),), composes=True),
    "deepseek-coder": SplitRule((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _ASIAN, r"\p{N}")),
    "deepseek-llm": SplitRule((r"[\r\n]", rf"\s?{_CASED}+", rf"\s?{_MARKS}+", r"\s+\z", _ASIAN, r"\p{N}+")),
    "deepseek-v3": SplitRule((r"\p{N}{1,3}", _HAN_AND_KANA, _DEEPSEEK_WORDS)),
    "kimi-k2": SplitRule((_with_han_apart(_by_case(3, f"{_ENDINGS}?", r"\r\n")),), whole_words=True),
    "poro-chat bloom gpt3-finnish": SplitRule((_CLAUSES,)),
    "viking": SplitRule((_CLAUSES, r"\p{N}")),
}
RULES = {name: rule for names, rule in _NAMED.items() for name in names.split()}
