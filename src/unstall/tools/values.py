"""What may stand as the value of a keyed argument. The grammar and the parser both work from this."""

import re
from dataclasses import dataclass, field
from typing import Any

from unstall.tools.format import KeyedArguments, ValueMarkers
from unstall.tools.schemas import ANNOTATIONS, Schema, branches, standalone

PYTHON_WORDS = {"True": True, "False": False, "None": None}
ESCAPES = {"\\": "\\", "'": "'", '"': '"', "n": "\n", "t": "\t", "r": "\r"}

_DATE = (
    r"[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
    r"|([1-9][0-9](0[48]|[2468][048]|[13579][26])|2000)-02-29"
)
_TIME = r"([01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}
_ANYTHING = "(?s:.*)"
_RAW_KEYWORDS = frozenset(("type", "pattern", "format", "minLength", "maxLength"))
_OF_STRINGS = _RAW_KEYWORDS | {"enum", "const", "anyOf", "oneOf", "allOf", "$ref"}


@dataclass
class Values:
    """Those that one parameter may have between one pair of markers."""

    any_string: bool = False
    strings: list[str] = field(default_factory=list)
    patterns: list[list[str]] = field(default_factory=list)  # a string must match all of some list
    schemas: list[Schema] = field(default_factory=list)  # of what is written as JSON
    words: list[str] = field(default_factory=list)  # Python's, which many templates print for a JSON constant

    def json_schema(self, root: Schema) -> Schema:
        return standalone(self.schemas[0] if len(self.schemas) == 1 else {"anyOf": self.schemas}, root)


def values_of(schema: Any, root: Schema, style: KeyedArguments) -> dict[ValueMarkers, Values]:
    found: dict[ValueMarkers, Values] = {}
    for kind, branch in branches(schema, root):
        values = found.setdefault(style.markers[kind], Values())
        said = branch.keys() & _OF_STRINGS - {"type"}
        if kind != "string":
            values.schemas.append(branch)
            if ANNOTATIONS.issuperset(branch.keys() - {"type"}):
                values.words += {"boolean": ["True", "False"], "null": ["None"]}.get(kind, [])
        elif not said:
            values.any_string = True
        elif said in ({"enum"}, {"const"}) and _can_be_raw(listed := _listed(branch), style):
            values.strings += listed
        elif said <= _RAW_KEYWORDS and (patterns := _patterns(branch)):
            values.patterns.append(patterns)
        else:  # only llguidance's own rules for JSON can enforce it, so the model must put it in quotation marks
            values.schemas.append(branch)
    return found


def escaped(text: str, quote: str | None) -> str:
    if quote is None:
        return text
    return text.replace("\\", "\\\\").replace(quote, "\\" + quote).replace("\n", "\\n")


def unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda match: ESCAPES.get(match[1], match[0]), text)


def _listed(schema: Schema) -> list[str]:
    return [value for value in schema.get("enum", [schema.get("const")]) if isinstance(value, str)]


def _can_be_raw(strings: list[str], style: KeyedArguments) -> bool:
    return style.quote is not None or not any(style.string_end in text for text in strings)


def _patterns(schema: Schema) -> list[str] | None:
    patterns = []
    if "format" in schema:
        if schema["format"] not in _FORMATS:
            return None
        patterns.append(_FORMATS[schema["format"]])
    if "pattern" in schema:
        pattern = schema["pattern"]
        starts, ends = pattern.startswith("^"), pattern.endswith("$") and not pattern.endswith("\\$")
        inner = pattern[int(starts) : len(pattern) - int(ends)]
        if re.search(r"(?<!\[)\^|(?<!\\)\$|\\[bBAzZ]", inner):
            return None
        patterns.append(("" if starts else _ANYTHING) + f"({inner})" + ("" if ends else _ANYTHING))
    if "minLength" in schema or "maxLength" in schema:
        patterns.append(f"(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})")
    return patterns
