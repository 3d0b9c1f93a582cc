"""A model at its worst: one that writes anything at all that a turn's grammar allows."""

import dataclasses

import numpy as np

from unstall.api.grammars import Grammars
from unstall.tools.marks import SLOT

NODE = {"type": "object", "properties": {"name": {"type": "string"}, "next": {"$ref": "#/$defs/node"}}}
SCHEMAS = {
    "nothing": {"type": "object", "properties": {}},
    "anything": {"type": "object"},
    "get": {
        "type": "object",
        "properties": {
            "id": {"type": "integer", "minimum": 1, "maximum": 50},
            "ids": {"type": "array", "items": {"type": "string", "maxLength": 3}, "minItems": 1, "maxItems": 3},
            "unit": {"enum": ["C", "F", "it's", 3, None]},
            "note": {"type": ["string", "null"]},
        },
        "required": ["unit", "id"],
        "additionalProperties": False,
    },
    "get_more": {
        "type": "object",
        "properties": {
            "code": {"type": "string", "pattern": "^[A-Z]{2}\\d$"},
            "day": {"type": "string", "format": "date"},
            "either": {"anyOf": [{"type": "string", "minLength": 2, "maxLength": 4}, {"type": "boolean"}]},
            "short": {"type": "string", "enum": ["a", "bb"], "minLength": 2},
        },
        "required": ["code"],
        "additionalProperties": {"type": "number"},
    },
    "files.tree": {
        "type": "object",
        "properties": {
            "root": {"$ref": "#/$defs/node"},
            "pair": {"type": "array", "prefixItems": [{"type": "string"}, {"const": 1}], "items": False},
            "sizes": {"type": "object", "additionalProperties": {"type": "integer"}},
            "free": {},
        },
        "$defs": {"node": NODE | {"required": ["name"]}},
    },
}
TOOLS = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]


def _texts(value):
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts(item)]
    return SLOT.split(value) if isinstance(value, str) else []


class Walker:
    """It often tries one of the format's markers, in its place or not, as single tokens would seldom make one."""

    def __init__(self, tokenizer, formats):
        self._tokenizer = tokenizer
        self._grammars = Grammars(tokenizer, tokenizer.size, frozenset())
        texts = [*_texts(formats.format), *SCHEMAS, *'"""}}]],: \n1', "null", "é", "\\"]
        self._phrases = [tokenizer.encode(formats.marks.spell(text)) for text in texts if text]

    def reply(self, turn, random, most=400):
        """The tokens, and whether they reach an end token."""
        matcher = self._grammars.matcher("tools", turn.grammar, turn.end_tokens)
        tokens = []
        while len(tokens) < most:
            mask = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            assert not matcher.is_error(), (matcher.get_error(), self.spell(tokens))
            allowed = [token for token in np.flatnonzero(mask).tolist() if token not in turn.end_tokens]
            if matcher.is_accepting() and (not allowed or random.random() < 0.1):
                return tokens, True
            phrase = random.choice(self._phrases)
            if random.random() < 0.1 or phrase[0] not in allowed or not turn.end_tokens.isdisjoint(phrase):
                phrase = [random.choice(allowed)]
            phrase = phrase[: matcher.validate_tokens(phrase)]
            matcher.consume_tokens(phrase)
            tokens += phrase
        return tokens, False

    def spell(self, tokens):
        return b"".join(map(self._tokenizer.token_bytes, tokens)).decode(errors="replace")
