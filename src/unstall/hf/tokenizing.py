"""transformers' tokenizers, also for the old files that it misreads or that came with code of their own."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from unstall.core.errors import CheckpointError
from unstall.families import FAMILIES
from unstall.files.folder import Files
from unstall.formats.opening import read_config
from unstall.formats.tokenizer_files import read_tokenizer, tokenizer_folder
from unstall.hf.configs import make_config
from unstall.hf.keywords import take, take_hub, take_source
from unstall.hf.rejections import checked_by_transformers
from unstall.hf.versions import fast_tokenizer
from unstall.text import Tokenizer
from unstall.text.pipeline import PipelineCodec
from unstall.text.reading import VOCABULARY_FILES
from unstall.text.settings import given_template, numbered_tokens, read_settings

_CARRIED = ("model_max_length", "padding_side", "truncation_side", "clean_up_tokenization_spaces")


class AutoTokenizer:
    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, **keywords: Any) -> Any:
        """No code of the checkpoint's is run, whatever `trust_remote_code` says."""
        source, hub = take_source(pretrained_model_name_or_path, keywords), take_hub(keywords)
        take(keywords, ("trust_remote_code", "code_revision", "use_fast", "config"))
        try:
            values = read_config(source, hub=hub)
        except CheckpointError:  # a tokenizer needs no config, and any other trouble comes up again below
            values = {}
        if values and values.get("model_type") not in FAMILIES:
            return transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False, **hub, **keywords)
        if (folder := tokenizer_folder(source, hub=hub)) is None:
            with checked_by_transformers():
                return _wrap(read_tokenizer(source, hub=hub), Path(), {}, {"name_or_path": str(source), **keywords})
        files = Files(str(source), folder)
        settings = read_settings(files)
        vocabulary = Path(source).name if os.path.isfile(source) else str(files.first(VOCABULARY_FILES))
        tokenizer = None
        if vocabulary.endswith(".json") and not _has_blank_tokens(settings):
            config = make_config(values, str(source)) if values else None
            # It fails on a byte-order mark and on a class that needs the checkpoint's code. Our reader takes those,
            # and says what is wrong with a file that is really damaged.
            with suppress(Exception):
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    files.folder, config=config, trust_remote_code=False, **keywords
                )
        if tokenizer is None:
            keywords = {**{name: settings[name] for name in _CARRIED if settings.get(name) is not None}, **keywords}
            with checked_by_transformers():
                tokenizer = _wrap(read_tokenizer(source, hub=hub), files.folder / vocabulary, settings, keywords)
        tokenizer.name_or_path = str(source)
        return tokenizer


def template_text(template: Any) -> str | dict[str, str]:
    """From a template or its file, in the form that a transformers tokenizer keeps."""
    return _one_or_all(given_template(template))


def _one_or_all(templates: Any) -> Any:
    return templates["default"] if set(templates) == {"default"} else dict(templates) or None


def _has_blank_tokens(settings: dict[str, Any]) -> bool:
    tokens = (settings.get("bos_token"), settings.get("eos_token"))
    return any((token.get("content") if isinstance(token, dict) else token) == "" for token in tokens)


def _wrap(ours: Tokenizer, vocabulary: Path, settings: dict[str, Any], keywords: dict[str, Any]) -> Any:
    """A transformers tokenizer that gives the ids that `ours` does."""
    codec, framing = ours.codec, ours.framing
    keywords = {
        **ours.named,
        **{name: settings[name] for name in ("sanitize_control_tokens", "chat_control_tokens") if name in settings},
        "chat_template": _one_or_all(ours.templates.sources),
        "model_input_names": ["input_ids", "attention_mask"],
        **keywords,
    }
    if vocabulary.name != "tokenizer.json" or _has_blank_tokens(settings):  # else the file's post-processor adds them
        keywords = {"add_bos_token": bool(framing.before), "add_eos_token": bool(framing.after), **keywords}
    if isinstance(codec, PipelineCodec):
        pipeline = tokenizers.Tokenizer.from_str(codec.pipeline.to_str())
        return fast_tokenizer(pipeline, keywords)
    from unstall.hf.piece_tokenizer import PieceTokenizer

    return PieceTokenizer(vocab_file=str(vocabulary), added_tokens_decoder=numbered_tokens(settings), **keywords)
