"""Building a `Tokenizer` from a checkpoint's files."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken

from unstall.core.errors import CheckpointError, UnstallError
from unstall.files.folder import Files, read_bytes, read_json, read_text
from unstall.text.chat import ChatTemplates
from unstall.text.pipeline import (
    PipelineCodec,
    adjust_byte_level_rules,
    apply_byte_level_rules,
    apply_metaspace_rules,
    is_byte_level,
)
from unstall.text.settings import chat_templates, extra_tokens, named_tokens, numbered_tokens, read_settings
from unstall.text.tekken import NAMED_TOKENS, tekken_pipeline
from unstall.text.tokenizer import Codec, Framing, Infilling, Tokenizer

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.model",
    "vocab.json",
    "tekken.json",
)
COMPANION_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)

_END_OF_TEXT = dict.fromkeys(("unk_token", "bos_token", "eos_token"), "<|endoftext|>")
_QWEN_TOKENS = dict.fromkeys(("unk_token", "eos_token", "pad_token"), "<|endoftext|>")
# By style, which is a transformers class's name in lower case, without "Tokenizer".
_DEFAULT_TOKENS = {
    "gpt2": _END_OF_TEXT,
    "gptneox": {**_END_OF_TEXT, "pad_token": "<|padding|>"},
    "qwen2": _QWEN_TOKENS,
    "qwen3_5": _QWEN_TOKENS,
    "llama": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "codellama": {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
    "gemma": {f"{role}_token": f"<{role}>" for role in ("unk", "bos", "eos", "pad", "mask")},
}
_BYTE_LEVEL, _METASPACE = ("gpt2", "gptneox", "qwen2", "qwen3_5"), ("llama", "codellama", "gemma")
_INFILLING_TOKENS = {
    "prefix_token": "▁<PRE>",
    "middle_token": "▁<MID>",
    "suffix_token": "▁<SUF>",
    "eot_token": "▁<EOT>",
    "fill_token": "<FILL_ME>",
}

_Built = tuple[Codec, Framing, dict[str, AddedToken]]


def read_tokenizer(
    files: Files,
    choose_class: Callable[[str | None], str | None],
    templates: Mapping[str, str] | None = None,
    vocabulary: str | None = None,
) -> Tokenizer | None:
    """`choose_class` is given the class that the files declare. `templates` and `vocabulary` overrule the files."""
    vocabulary = vocabulary or files.first(VOCABULARY_FILES)
    if vocabulary is None:
        return None
    # The vocabulary is fetched last, because a cached one is the sign that the files beside it are cached too.
    settings = read_settings(files)
    saved_templates = chat_templates(files, settings)
    (path,) = files.fetch([vocabulary])
    style = str(choose_class(settings.get("tokenizer_class"))).lower().removesuffix("fast").removesuffix("tokenizer")
    if style == "codellama":
        settings = _INFILLING_TOKENS | settings
    try:
        if path.name.lower().endswith("tekken.json"):
            built = _from_tekken(path, settings)
        elif vocabulary == "vocab.json":
            built = _from_merges(path, files.fetch(["merges.txt"])[0], style, settings)
        elif path.suffix.lower() == ".json":
            built = _from_json(path, style, settings)
        else:
            built = _from_pieces(path, style, settings)
    except UnstallError:
        raise
    except BaseException as error:  # the libraries raise bare `Exception`s, and a Rust panic is not even that
        if isinstance(error, KeyboardInterrupt | SystemExit):
            raise
        raise CheckpointError(
            f"The tokenizer in {path} or the settings beside it cannot be read ({error}). "
            "Download them again, or name another with tokenizer=."
        ) from error
    codec, framing, named = built
    if style == "codellama":
        framing = replace(framing, infilling=_infilling(codec, named))
    listed = settings.get("chat_control_tokens")
    control_tokens = tuple(map(str, listed)) if isinstance(listed, list) else None
    sanitises = bool(settings.get("sanitize_control_tokens"))
    chat = ChatTemplates(files.name, templates or saved_templates, sanitises, control_tokens)
    return Tokenizer(codec, framing, {role: token.content for role, token in named.items()}, chat)


def _from_json(path: Path, style: str, settings: Mapping[str, Any]) -> _Built:
    pipeline = tokenizers.Tokenizer.from_str(read_text(path))
    # A class's rules would garble a vocabulary of another kind, so there the file's own stand.
    if isinstance(pipeline.model, tokenizers.models.BPE):
        pipeline.model.dropout = None
        if style in _BYTE_LEVEL and is_byte_level(pipeline):
            adjust_byte_level_rules(pipeline, style, settings)
        elif style in _METASPACE and not is_byte_level(pipeline) and pipeline.token_to_id("▁") is not None:
            apply_metaspace_rules(pipeline, style, settings)
    codec, named = _completed(pipeline, _known_defaults(pipeline, style), settings)
    return codec, codec.framing(), named


def _from_tekken(path: Path, settings: Mapping[str, Any]) -> _Built:
    codec, named = _completed(tekken_pipeline(read_json(path)), NAMED_TOKENS, settings)
    return codec, _framing(codec, named, settings, adds_bos=True), named


def _from_merges(vocabulary: Path, merges: Path, style: str, settings: Mapping[str, Any]) -> _Built:
    lines = [line for line in read_text(merges).split("\n") if line.strip() and not line.startswith("#version")]
    model = tokenizers.models.BPE(read_json(vocabulary), [(left, right) for left, right in map(str.split, lines)])
    pipeline, style = tokenizers.Tokenizer(model), style if style in _BYTE_LEVEL else "gpt2"
    apply_byte_level_rules(pipeline, style, settings)
    codec, named = _completed(pipeline, _known_defaults(pipeline, style), settings)
    return codec, _framing(codec, named, settings, adds_bos=False), named


def _from_pieces(path: Path, style: str, settings: Mapping[str, Any]) -> _Built:
    from unstall.text.pieces import PieceCodec, PieceModel

    model = PieceModel(read_bytes(path))
    codec: Codec
    if style in _METASPACE and model.is_bpe:
        pipeline = model.as_pipeline()
        apply_metaspace_rules(pipeline, style, settings)
        pipeline.add_tokens(list(model.markers(user_defined=True).values()))
        codec, named = _completed(pipeline, model.named(), settings)
    else:
        named = _named(model.named(), settings)
        added = model.markers(user_defined=False) | numbered_tokens(settings)
        known = {token.content for token in added.values()}
        for token in (*named.values(), *extra_tokens(settings)):
            if token.content not in known:
                known.add(token.content)
                spare = max(len(model.pieces), max(added) + 1)
                added[model.pieces.index(token.content) if token.content in model.pieces else spare] = token
        codec = PieceCodec(model, added)
    # Early conversions do not say whether to add a BOS, and their models were all trained with one.
    return codec, _framing(codec, named, settings, adds_bos=style in _METASPACE or model.is_bpe), named


def _known_defaults(pipeline: tokenizers.Tokenizer, style: str) -> dict[str, str]:
    defaults = _DEFAULT_TOKENS.get(style, {})
    return {role: text for role, text in defaults.items() if pipeline.token_to_id(text) is not None}


def _named(defaults: Mapping[str, str], settings: Mapping[str, Any]) -> dict[str, AddedToken]:
    """A null takes a role's default away."""
    kept = {
        role: AddedToken(text, special=True) for role, text in defaults.items() if settings.get(role, "") is not None
    }
    return kept | named_tokens(settings)


def _completed(
    pipeline: tokenizers.Tokenizer, defaults: Mapping[str, str], settings: Mapping[str, Any]
) -> tuple[PipelineCodec, dict[str, AddedToken]]:
    """Add the tokens that only the settings list."""
    named, numbered = _named(defaults, settings), numbered_tokens(settings)
    tokens = {token.content: token for token in (*pipeline.get_added_tokens_decoder().values(), *numbered.values())}
    for token in (*named.values(), *extra_tokens(settings)):
        tokens.setdefault(token.content, token)
    for token in named.values():
        tokens[token.content].special = True
    pipeline.add_tokens(list(tokens.values()))
    pipeline.encode_special_tokens = bool(settings.get("split_special_tokens"))
    return PipelineCodec(pipeline), named


def _infilling(codec: Codec, named: Mapping[str, AddedToken]) -> Infilling | None:
    """None where the settings take a token away, as those of the models that cannot fill gaps do."""
    roles = ("prefix_token", "suffix_token", "middle_token")
    ids = [token for role in roles if role in named and (token := codec.token_id(named[role].content)) is not None]
    return Infilling(named["fill_token"].content, *ids) if "fill_token" in named and len(ids) == len(roles) else None


def _framing(codec: Codec, named: Mapping[str, AddedToken], settings: Mapping[str, Any], adds_bos: bool) -> Framing:
    def ids(role: str, default: bool) -> tuple[int, ...]:
        token = codec.token_id(named[role].content) if role in named and settings.get(f"add_{role}", default) else None
        return () if token is None else (token,)

    return Framing(ids("bos_token", adds_bos), ids("eos_token", False))
