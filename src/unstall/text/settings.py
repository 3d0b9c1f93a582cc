"""What the files beside a vocabulary say about it: special tokens, added tokens and chat templates."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken

from unstall.core.errors import ArgumentError
from unstall.files.folder import Files, read_json, read_text

_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_MORE_TEMPLATES = "additional_chat_templates/"


def read_settings(files: Files) -> dict[str, Any]:
    """tokenizer_config.json, with the two older files that its `added_tokens_decoder` replaced folded in."""
    settings = files.json("tokenizer_config.json") or {}
    if "added_tokens_decoder" not in settings:
        settings.update(files.json("special_tokens_map.json") or {})
        settings["added_token_ids"] = files.json("added_tokens.json") or {}
    return settings


def named_tokens(settings: Mapping[str, Any]) -> dict[str, AddedToken]:
    """By role. An empty string, as early Llama conversions have, names nothing."""
    extra = settings.get("extra_special_tokens")
    given = {**settings, **extra} if isinstance(extra, dict) else settings
    return {role: _token(value) for role, value in given.items() if role.endswith("_token") and _text(value)}


def extra_tokens(settings: Mapping[str, Any]) -> list[AddedToken]:
    listed = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    return [_token(value) for value in listed if _text(value)] if isinstance(listed, list) else []


def numbered_tokens(settings: Mapping[str, Any]) -> dict[int, AddedToken]:
    special = {token.content for token in (*named_tokens(settings).values(), *extra_tokens(settings))}
    tokens = {
        int(index): AddedToken(text, special=text in special, normalized=text not in special)
        for text, index in settings.get("added_token_ids", {}).items()
        if text
    }
    for index, value in (settings.get("added_tokens_decoder") or {}).items():
        if _text(value):
            tokens[int(index)] = _token(value, special=value["content"] in special)
    return dict(sorted(tokens.items()))


def chat_templates(files: Files, settings: Mapping[str, Any]) -> dict[str, str]:
    names = {"default": "chat_template.jinja"} if "chat_template.jinja" in files.names() else {}
    names |= {Path(name).stem: name for name in files.names() if name.startswith(_MORE_TEMPLATES)}
    if names:
        return dict(zip(names, map(read_text, files.fetch(list(names.values()))), strict=True))
    return _by_name(settings.get("chat_template") or (files.json("chat_template.json") or {}).get("chat_template"))


def given_template(template: str | os.PathLike[str]) -> dict[str, str]:
    """The user's own: the template's text, or a file that holds it."""
    from unstall.text.sandbox import compile_template

    if not isinstance(template, str | os.PathLike):
        raise ArgumentError(f"chat_template must be a Jinja template or a file, not {type(template).__name__}.")
    path = Path(os.path.expanduser(template))
    if isinstance(template, str) and ("{{" in template or "{%" in template):
        sources = {"default": template}
    elif not os.path.isfile(path):
        raise ArgumentError(f"chat_template {str(template)!r:.200} is neither a file nor a Jinja template.")
    elif path.suffix.lower() != ".json":
        sources = {"default": read_text(path)}
    elif not (sources := _by_name(read_json(path).get("chat_template"))):
        raise ArgumentError(f"{path} has no chat_template in it.")
    for source in sources.values():
        compile_template(source)  # a mistake shows now, not after the weights have loaded
    return sources


def _by_name(saved: Any) -> dict[str, str]:
    if isinstance(saved, list):
        saved = {entry.get("name"): entry.get("template") for entry in saved if isinstance(entry, dict)}
    named = saved if isinstance(saved, dict) else {"default": saved}
    return {name: source for name, source in named.items() if source and isinstance(source, str)}


def _text(value: Any) -> str | None:
    text = value.get("content") if isinstance(value, dict) else value
    return text if isinstance(text, str) else None


def _token(value: str | dict[str, Any], special: bool = True) -> AddedToken:
    flags = {flag: bool(value[flag]) for flag in _TOKEN_FLAGS if flag in value} if isinstance(value, dict) else {}
    return AddedToken(_text(value), **{**flags, "special": special or flags.get("special", False)})
