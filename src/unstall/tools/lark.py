"""Writing a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never goes back. So alternatives that begin alike are written out whole, each as one literal,
and free text before a marker is a lazy lexeme, which ends as soon as it can.
"""

import json
import re
from collections.abc import Iterable, Mapping

from unstall.tools.history import ID_PATTERN
from unstall.tools.marks import CALL_ID, INDEX, SPECIAL

ANYTHING = "/(?s:.*)/"
SLOT_PATTERNS = {CALL_ID: ID_PATTERN, INDEX: "[0-9]{1,4}"}

_MARK = re.compile(f"({SPECIAL.pattern}|{CALL_ID}|{INDEX})")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    unescaped_slash = r"(?<!\\)((?:\\\\)*)/"
    return "/" + re.sub(unescaped_slash, r"\1\\/", pattern).replace("\n", "\\n").replace("\r", "\\r") + "/"


class Lark:
    """Methods return an expression, and define whatever rules it needs."""

    def __init__(self, token_of: Mapping[str, int]) -> None:
        self._token_of = token_of
        self._names: dict[tuple[str, str, str], str] = {}
        self._lines: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def fresh(self, kind: str) -> str:
        """A name for a rule that is to be defined next."""
        return f"{kind}_{len(self._lines)}"

    def define(self, head: str, alternatives: Iterable[str]) -> None:
        self._lines.append(f"{head}: " + "\n    | ".join(text or '""' for text in alternatives))

    def rule(self, kind: str, *alternatives: str, options: str = "") -> str:
        """A name in capitals makes it one lexeme."""
        key = (kind, options, "\n".join(alternatives))
        if key not in self._names:
            self._names[key] = self.fresh(kind)
            self.define(self._names[key] + options, dict.fromkeys(alternatives))
        return self._names[key]

    def exactly(self, marked: str) -> str:
        parts = _MARK.split(marked)
        return " ".join(self._mark(part) if index % 2 else literal(part) for index, part in enumerate(parts) if part)

    def then(self, text: str, marker: str) -> str:
        """`text`, a terminal, up to the first `marker`, and the marker."""
        lead = _MARK.split(marker)[0]
        if lead == marker:
            return self.rule("until", f"{text} {literal(lead)}", options="[lazy]")
        before = self.rule("BEFORE", f"{text} {literal(lead)}") if lead else text
        return f"{before} {self.exactly(marker[len(lead) :])}"

    def without(self, markers: Iterable[str], at_start: Iterable[str] = ()) -> str:
        """A terminal for text that has none of these. No text has a special token."""
        banned = [f"{ANYTHING} {literal(marker)}" for marker in markers if not _MARK.search(marker)]
        banned += [rf"/\s*/ {literal(marker)}" for marker in at_start if not _MARK.search(marker)]
        return self.rule("TEXT", " & ".join([ANYTHING, *(f"~({start} {ANYTHING})" for start in banned)]))

    def json(self, schema: Mapping[str, object]) -> str:
        return self.rule("json", f"%json {json.dumps(schema)}")

    def _mark(self, mark: str) -> str:
        return regex(SLOT_PATTERNS[mark]) if mark in SLOT_PATTERNS else f"<[{self._token_of[mark]}]>"
