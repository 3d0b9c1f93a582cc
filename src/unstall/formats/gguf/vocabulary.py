"""What a GGUF file says about text: its tokenizer, chat templates, end tokens and sampling settings."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, normalizers

from unstall.core.errors import CheckpointError, UnsupportedError, warn
from unstall.formats.gguf.parts import Gguf
from unstall.formats.gguf.splitting import RULES, SplitRule
from unstall.text.chat import ChatTemplates
from unstall.text.pipeline import PipelineCodec, merges_of
from unstall.text.tokenizer import Framing, Tokenizer

MAX_ADDED_TOKENS = 2**17

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # kinds of token
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "seperator": "sep", "mask": "mask"}
_PIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}  # SentencePiece's defaults
# A file has room for one EOS, so like llama.cpp we know the other tokens that end a turn by their text.
_END_MARKERS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|end|>", "<|endoftext|>", "<end_of_turn>"),
    *("<turn|>", "<|tool_response>", "<EOT>", "<|EOT|>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),
)
_HARMONY_ENDS = {"<|return|>", "<|call|>"}  # beside these, <|end|> ends only one of a turn's messages
_END_TAGS = ("</s>", "<eos>")  # in some vocabularies these are plain text
_USUAL_RULES = {
    "falcon": "falcon",
    "starcoder": "starcoder",
    "starcoder2": "starcoder",
    "mpt": "mpt",
    "gptneox": "mpt",
    "qwen2": "qwen2",
    "qwen3": "qwen2",
    "qwen3vl": "qwen2",
    "mistral3": "tekken",
    "olmo2": "dbrx",
    "muse-glimmer": "llama4",
    "qwen35": "qwen35",
    "gpt-oss": "gpt-4o",
}
_SAMPLING = {"temp": "temperature", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p"}
_OTHER_TOKENIZER = "Name the original model with tokenizer= (--tokenizer)."


def read_vocabulary(model: Gguf, templates: Mapping[str, str] | None = None) -> Tokenizer | None:
    """`templates` overrule the file's."""
    sort, tokens = _setting(model, "model", str), _listed(model, "tokens", str)
    if sort in (None, "none", "no_vocab") or not tokens:
        return None
    if sort not in ("llama", "gpt2", "gemma4"):
        raise UnsupportedError(f"{model.name} has a tokenizer of the unsupported type {sort!r:.80}. {_OTHER_TOKENIZER}")
    roles = {f"{role}_token": index for key, role in _ROLES.items() if (index := _token_id(model, key)) is not None}
    ends = end_ids(model)
    tokens = _without_filler(tokens, max([0, *roles.values(), *ends]) + 1)
    kinds = _listed(model, "token_type", int, len(tokens)) or [_NORMAL] * len(tokens)
    ids = dict(zip(tokens, range(len(tokens)), strict=True))
    if len(ids) < len(tokens):  # the library wants every id to have a text of its own; the last keeps the real one
        tokens = [token if ids[token] == index else f"[REPEATED_{index}]" for index, token in enumerate(tokens)]
        ids = dict(zip(tokens, range(len(tokens)), strict=True))
    rule = _rule(model, ids) if sort == "gpt2" else None
    try:
        pipeline = _byte_level(model, ids, rule) if rule else _pieces(model, tokens, ids, sort == "gemma4")
    except CheckpointError:
        raise
    except BaseException as error:  # the library raises bare `Exception`s, and a Rust panic is not even that
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise CheckpointError(f"The tokenizer in {model.name} is damaged ({error}). {_OTHER_TOKENIZER}") from error
    special = {index for index, kind in enumerate(kinds) if kind in (_UNKNOWN, _CONTROL)}
    special |= {*ends, *(index for role, index in roles.items() if role == "bos_token")}
    whole = sorted(special | {index for index, kind in enumerate(kinds) if kind == _USER_DEFINED})
    if len(whole) > MAX_ADDED_TOKENS:
        raise CheckpointError(f"{model.name} has {len(whole):,} added tokens; the limit is {MAX_ADDED_TOKENS:,}.")
    # Phi-3's markers swallow the white space after them, which no file records.
    strips = model.settings.get("general.architecture") == "phi3" and not rule
    spared = ("<unk>", "<s>", "<|endoftext|>")
    pipeline.add_tokens(
        [
            AddedToken(tokens[i], normalized=False, special=i in special, rstrip=strips and tokens[i] not in spared)
            for i in whole
        ]
    )

    def framing(role: str, default: bool) -> tuple[int, ...]:
        if (sort, role) == ("gemma4", "bos_token") and role in roles:  # the first files wrongly say that it has none
            return (roles[role],)
        return (roles[role],) if role in roles and _setting(model, f"add_{role}", bool, default) else ()

    return Tokenizer(
        PipelineCodec(pipeline),
        Framing(framing("bos_token", rule.adds_bos if rule else True), framing("eos_token", False)),
        {role: tokens[index] for role, index in roles.items()},
        ChatTemplates(model.name, templates or _templates(model)),
    )


def token_settings(model: Gguf) -> dict[str, Any]:
    """The ids, as a transformers config has them."""
    ends = end_ids(model)
    eos = ends if len(ends) > 1 else ends[0] if ends else None
    return {"bos_token_id": _token_id(model, "bos"), "eos_token_id": eos, "pad_token_id": _token_id(model, "padding")}


def sampling_settings(model: Gguf) -> dict[str, Any]:
    """As a generation config has them. Converters leave out `do_sample`, so any setting of a draw implies it."""
    keys = {**_SAMPLING, "penalty_repeat": "repetition_penalty"}
    settings = {
        name: value
        for key, name in keys.items()
        if (value := model.settings.get(f"general.sampling.{key}")) is not None
    }
    if settings.keys() & _SAMPLING.values() and settings.get("temperature") != 0:
        settings["do_sample"] = True
    if suppressed := _listed(model, "suppress_tokens", int):
        settings["suppress_tokens"] = suppressed
    return settings


def end_ids(model: Gguf) -> list[int]:
    named = [index for key in ("eos", "eot", "eom") if (index := _token_id(model, key)) is not None]
    tokens = _listed(model, "tokens", str)
    kinds = _listed(model, "token_type", int, len(tokens))
    markers = set(_END_MARKERS)
    if _setting(model, "model", str) == "gemma4":  # files whose EOS is <turn|> mark this one as plain text
        markers.add("<eos>")
    if _HARMONY_ENDS.issubset(tokens):
        markers = markers - {"<|end|>"} | _HARMONY_ENDS
    for marker in sorted({*markers, *_END_TAGS}.intersection(tokens)):
        index = tokens.index(marker)
        if marker in markers or (kinds and kinds[index] == _CONTROL):
            named.append(index)
    return list(dict.fromkeys(named))


def _without_filler(tokens: list[str], least: int) -> list[str]:
    """Converters make up a token for each spare row of the embedding. Those ids must decode to nothing."""
    count = len(tokens)
    while count > least and tokens[count - 1] == f"[PAD{count - 1}]":
        count -= 1
    return tokens[:count]


def _rule(model: Gguf, ids: Mapping[str, int]) -> SplitRule:
    name = _setting(model, "pre", str) or "default"
    if name == "default":
        usual = "llama-bpe" if "<|begin_of_text|>" in ids else "gpt-2"
        name = _USUAL_RULES.get(str(model.settings.get("general.architecture")), usual)
        warn(
            f"{model.name} does not say how its tokenizer splits text (tokenizer.ggml.pre), so the rule that is usual "
            f"for its architecture, {name!r}, is used. If that is wrong, the text will be worse. {_OTHER_TOKENIZER}"
        )
    if name not in RULES:
        raise UnsupportedError(
            f"{model.name} splits text by the rule {name!r:.80} (tokenizer.ggml.pre), which unstall does not know. "
            f"{_OTHER_TOKENIZER}"
        )
    if (model.settings.get("general.architecture"), name) == ("smollm3", "smaug-bpe"):
        return replace(RULES[name], whole_words=True)  # it has Llama 3's tokenizer, which the converter mistakes
    return RULES[name]


def _merges(model: Gguf) -> list[tuple[str, str]]:
    merges = [(left, right) for left, _, right in (merge.partition(" ") for merge in _listed(model, "merges", str))]
    if not merges:
        raise CheckpointError(f"The tokenizer in {model.name} has no merges. {_OTHER_TOKENIZER}")
    return merges


def _byte_level(model: Gguf, ids: dict[str, int], rule: SplitRule) -> tokenizers.Tokenizer:
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE(ids, _merges(model), ignore_merges=rule.whole_words))
    replace(rule, composes=_setting(model, "normalizer.nfc", bool, rule.composes)).apply(pipeline)
    pipeline.decoder = decoders.ByteLevel()
    return pipeline


def _merges_by_score(model: Gguf, tokens: list[str]) -> list[tuple[str, str]]:
    """Any two pieces merge, best score first."""
    scores = _listed(model, "scores", int | float, len(tokens)) or [0] * len(tokens)
    return merges_of([tokens[index] for index in sorted(range(len(tokens)), key=scores.__getitem__, reverse=True)])


def _pieces(model: Gguf, tokens: list[str], ids: dict[str, int], lists_merges: bool) -> tokenizers.Tokenizer:
    """As in llama.cpp, any leading space comes again after a special token."""
    merges = _merges(model) if lists_merges else _merges_by_score(model, tokens)
    unknown = tokens[_token_id(model, "unknown") or 0]
    pipeline = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    normalizing: list[normalizers.Normalizer] = [normalizers.Replace(" ", "▁")]
    decoding = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if _setting(model, "add_space_prefix", bool, not lists_merges):
        normalizing.insert(0, normalizers.Prepend("▁"))
        decoding.append(decoders.Strip(" ", left=1))
    pipeline.normalizer, pipeline.decoder = normalizers.Sequence(normalizing), decoders.Sequence(decoding)
    return pipeline


def _templates(model: Gguf) -> dict[str, str]:
    key = "tokenizer.chat_template"
    return {
        name.removeprefix(key).removeprefix(".") or "default": source
        for name, source in model.settings.items()
        if (name == key or name.startswith(f"{key}.")) and source and isinstance(source, str)
    }


def _token_id(model: Gguf, role: str) -> int | None:
    """None too for one outside the vocabulary, as converters write -1 for no token."""
    default = _PIECE_IDS.get(role) if _setting(model, "model", str) == "llama" else None
    index, tokens = _setting(model, f"{role}_token_id", int, default), _setting(model, "tokens", list)
    return index if index is not None and 0 <= index < (len(tokens) if tokens else 2**31) else None


def _setting(model: Gguf, key: str, sort: Any, default: Any = None) -> Any:
    value = model.settings.get(f"tokenizer.ggml.{key}", default)
    if value is not None and type(value) is not sort:
        raise _wrong(model, key, f"of type {sort.__name__}")
    return value


def _listed(model: Gguf, key: str, sort: Any, count: int | None = None) -> list[Any]:
    items = _setting(model, key, list, [])
    if items and (not isinstance(items[0], sort) or len(items) < (count or 0)):
        raise _wrong(model, key, "a list of the right type and length")
    return items[:count] if count else items


def _wrong(model: Gguf, key: str, expected: str) -> CheckpointError:
    return CheckpointError(f"In {model.name}, tokenizer.ggml.{key} is not {expected}. Convert or download it again.")
