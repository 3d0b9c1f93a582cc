"""The grammar of a whole turn: reasoning, then text, then calls."""

import re
from collections.abc import Callable, Mapping

from unstall.tools.arguments_grammar import arguments_grammar
from unstall.tools.lark import ANY_SPACE, ANYTHING, Lark
from unstall.tools.marks import NAME
from unstall.tools.offer import Choice, Entry, Offer, Place

# Between the parts of a turn. Given unlimited white space, a model at a loss writes nothing else.
_SPACE = r"/[ \n]{0,4}/"


def turn_grammar(offer: Offer, token_of: Mapping[str, int], answer: str | None = None) -> str:
    """`answer` is a whole grammar, for the text. `token_of` has the id of each mark."""
    return _TurnGrammar(offer, Lark(token_of), answer).write()


def call_grammar(offer: Offer, token_of: Mapping[str, int]) -> str:
    """Of any one call."""
    return _TurnGrammar(offer, Lark(token_of), None).one_call()


class _TurnGrammar:
    def __init__(self, offer: Offer, lark: Lark, answer: str | None) -> None:
        self._offer, self._lark, self._answer = offer, lark, answer
        self._may_call = bool(offer.schemas) and offer.choice is not Choice.NONE
        self._must_call = self._may_call and offer.choice is Choice.REQUIRED
        self._arguments = {
            name: arguments_grammar(lark, schema, offer.calls.arguments)
            for name, schema in offer.schemas.items()
            if self._may_call
        }

    def write(self) -> str:
        lark, start, reasoning = self._lark, self._offer.start, self._offer.format.reasoning
        if reasoning is None or start not in (Place.START, Place.REASONING):
            return lark.grammar(self._body(gap=""))
        body = self._body(reasoning.after_closer)
        ends = [f"{lark.then(ANYTHING, reasoning.closer)} {body}"]
        ends += [self._entered(ANYTHING, entry) for entry in self._offer.entries_in_reasoning]
        rest = lark.rule("reasoning", *ends)
        if start is Place.REASONING:
            return lark.grammar(rest)
        # Where text is free, any white space may come first. Its markers must still be seen, as the parser sees them.
        space = _SPACE if self._must_call or self._answer is not None else ANY_SPACE
        opened, closed = lark.then(space, reasoning.opener), lark.then(space, reasoning.closer)
        return lark.grammar(lark.rule("turn", f"{opened} {rest}", f"{closed} {body}", self._body(gap="")))

    def one_call(self) -> str:
        calls = self._offer.calls
        leads = [*calls.first_leads, *([calls.next + calls.head] if calls.next else [])]
        return self._lark.grammar(self._lark.rule("call", *(self._any_call(lead) for lead in leads)))

    def _body(self, gap: str) -> str:
        """`gap` is the template's white space before it."""
        lark, offer = self._lark, self._offer
        opener = "" if offer.start is Place.TEXT else offer.format.text_opener
        alternatives = []
        if not self._must_call:
            alternatives += self._free_text(opener) if self._answer is None else [self._given_answer(gap, opener)]
        if self._may_call and (self._must_call or opener or self._answer is not None):
            alternatives += self._calls_without_text()
        body, channels = lark.rule("body", *alternatives), offer.format.channels
        if channels and opener and self._may_call and not self._must_call and self._answer is None:
            preamble = f"{self._spaced(channels.preamble)} {lark.then(ANYTHING, channels.between)}"
            return lark.rule("body", body, f"{preamble} {body}")
        return body

    def _calls_without_text(self) -> list[str]:
        offer, calls = self._offer, self._offer.calls
        after_text = calls.after_text if offer.start is Place.TEXT else None
        leads = [after_text.lstrip() + calls.head] if after_text else calls.first_leads
        has_space = offer.format.reasoning or after_text or calls.first != calls.first.lstrip()
        spell = self._spaced if has_space else self._lark.exactly
        if not (self._must_call or offer.format.text_opener or after_text):  # so an answer could come here instead
            if not leads[0].startswith("{"):
                return [self._entered(_SPACE, entry) for entry in offer.entries_beside_answer]
            spell = self._as_json_lexemes
        return [f"{self._any_call(lead, spell)} {self._after_call(lead in calls.other_leads)}" for lead in leads]

    def _spaced(self, marked: str) -> str:
        return self._lark.joined("", _SPACE, marked)

    def _as_json_lexemes(self, marked: str) -> str:
        """Or the lexer, which never goes back, would take the start of an answer in JSON for the start of a call."""
        return " ".join(map(self._lark.exactly, re.findall(r'"[^"]*"|.', marked, re.DOTALL)))

    def _given_answer(self, gap: str, opener: str) -> str:
        lark, closer = self._lark, self._offer.format.text_closer
        answer = lark.rule("answer", f"%lark {{\n{self._answer}\n}}")
        lead = self._spaced(opener) if opener else lark.exactly(gap)
        return f"{lead} {answer} {lark.exactly(closer)}"

    def _free_text(self, opener: str) -> list[str]:
        lark, offer = self._lark, self._offer
        at_start = () if offer.start is Place.TEXT else offer.entries_at_start
        if self._may_call:
            texts = [ANYTHING, *(self._entered(ANYTHING, entry) for entry in offer.entries_in_text)]
            texts += [self._entered(ANY_SPACE, entry) for entry in at_start]
        else:
            texts = [lark.without(*([entry.trigger for entry in kind] for kind in (offer.entries_in_text, at_start)))]
        if offer.format.text_closer:
            texts.append(f"{texts[0]} {lark.exactly(offer.format.text_closer)}")
        return [f"{self._spaced(opener)} {lark.rule('text', *texts)}"] if opener else texts

    def _entered(self, text: str, entry: Entry) -> str:
        lark, lead = self._lark, entry.opener + self._offer.calls.head
        if entry.name is None:
            call = self._any_call(lead.removeprefix(entry.trigger))
        else:
            call = self._call(entry.name, lark.exactly(lead.replace(NAME, entry.name).removeprefix(entry.trigger)))
        return f"{lark.then(text, entry.trigger)} {call} {self._after_call()}"

    def _after_call(self, is_only: bool = False) -> str:
        calls = self._offer.calls
        is_only = is_only or not self._offer.parallel
        more = f"{self._any_call(calls.next + calls.head)}*" if calls.next and not is_only else ""
        return self._lark.rule("after_call", f"{more} {self._lark.exactly(calls.closer)}".strip())

    def _any_call(self, lead: str, spell: Callable[[str], str] | None = None) -> str:
        spell = spell or self._lark.exactly
        return self._lark.rule("call", *(self._call(name, spell(lead.replace(NAME, name))) for name in self._arguments))

    def _call(self, name: str, lead: str) -> str:
        return f"{lead} {self._arguments[name]} {self._lark.exactly(self._offer.calls.tail)}"
