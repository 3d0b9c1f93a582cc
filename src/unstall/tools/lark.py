"""Writing a grammar in llguidance's dialect of Lark.

Its lexer is greedy and never goes back. So alternatives that begin alike are written out whole, each as one literal,
and free text before a marker is a lazy lexeme, which ends as soon as it can.
"""

import json
import re
from collections.abc import Iterable, Mapping
from itertools import count

from unstall.core.errors import ArgumentError
from unstall.tools.marks import CALL_ID, ID_PATTERN, INDEX, SPECIAL

MAX_GRAMMAR_CHARACTERS = 2**21
ANYTHING = "/(?s:.*)/"
ANY_SPACE = r"/[ \t\r\n]*/"
SLOT_PATTERNS = {CALL_ID: ID_PATTERN, INDEX: "[0-9]{1,4}"}

_MARK = re.compile(f"({SPECIAL.pattern}|{CALL_ID}|{INDEX})")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def regex(pattern: str) -> str:
    """Digits and letters are ASCII's, as they are in a JSON schema."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


class Lark:
    """Methods return an expression, and define whatever rules it needs."""

    def __init__(self, token_of: Mapping[str, int]) -> None:
        self._token_of = token_of
        self._names: dict[tuple[str, str, str], str] = {}
        self._lines: list[str] = []
        self._numbers = count()
        self._characters = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def fresh(self, kind: str) -> str:
        """A name for a rule that is yet to be defined."""
        return f"{kind}_{next(self._numbers)}"

    def define(self, head: str, alternatives: Iterable[str]) -> None:
        self._lines.append(f"{head}: " + "\n    | ".join(text or '""' for text in alternatives))
        self._characters += len(self._lines[-1])
        if self._characters > MAX_GRAMMAR_CHARACTERS:
            raise ArgumentError(
                f"With each $ref written out, the schemas are past the limit of {MAX_GRAMMAR_CHARACTERS:,} "
                "characters. Offer fewer tools, or simpler ones.",
                parameter="tools",
            )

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

    def joined(self, before: str, terminal: str, after: str) -> str:
        """`terminal` between two marked texts, in one lexeme with the plain text next to it."""
        end, start = _MARK.split(before)[-1], _MARK.split(after)[0]
        lexeme = self.rule("JOINED", f"{self.exactly(end)} {terminal} {self.exactly(start)}")
        return f"{self.exactly(before.removesuffix(end))} {lexeme} {self.exactly(after.removeprefix(start))}"

    def then(self, text: str, marker: str) -> str:
        """`text`, a terminal, up to the first `marker`, and the marker."""
        if _MARK.search(marker):
            return self.joined("", text, marker)
        return self.rule("until", f"{text} {literal(marker)}", options="[lazy]")

    def without(self, markers: Iterable[str], at_start: Iterable[str] = ()) -> str:
        """A terminal for text that has none of these. No text has a special token."""
        banned = [f"{ANYTHING} {literal(marker)}" for marker in markers if not _MARK.search(marker)]
        banned += [f"{ANY_SPACE} {literal(marker)}" for marker in at_start if not _MARK.search(marker)]
        return self.rule("TEXT", " & ".join([ANYTHING, *(f"~({start} {ANYTHING})" for start in banned)]))

    def json(self, schema: Mapping[str, object]) -> str:
        return self.rule("json", f"%json {json.dumps(schema)}")

    def _mark(self, mark: str) -> str:
        return regex(SLOT_PATTERNS[mark]) if mark in SLOT_PATTERNS else f"<[{self._token_of[mark]}]>"
