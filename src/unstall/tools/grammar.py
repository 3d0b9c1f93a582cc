"""The grammar of a whole turn: reasoning, then text, then calls."""

from collections.abc import Mapping

from unstall.tools.arguments_grammar import arguments_grammar
from unstall.tools.lark import ANYTHING, Lark
from unstall.tools.marks import NAME
from unstall.tools.offer import Choice, Entry, Offer, Place

# Between the parts of a turn. Given unlimited white space, a model at a loss writes nothing else.
_SPACE = r"/[ \n]{0,4}/"


def turn_grammar(offer: Offer, token_of: Mapping[str, int], answer: str | None = None) -> str:
    """`answer` is a whole grammar, for the text. `token_of` has the id of each mark."""
    return _TurnGrammar(offer, Lark(token_of), answer).write()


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
        opened, closed = (
            f"{lark.then(_SPACE, reasoning.opener)} {rest}",
            f"{lark.then(_SPACE, reasoning.closer)} {body}",
        )
        return lark.grammar(lark.rule("turn", opened, closed, self._body(gap="")))

    def _body(self, gap: str) -> str:
        """`gap` is the template's white space before it."""
        lark, offer = self._lark, self._offer
        opener = "" if offer.start is Place.TEXT else offer.format.text_opener
        alternatives = []
        if not self._must_call:
            alternatives += self._free_text(opener) if self._answer is None else [self._given_answer(gap, opener)]
        if self._may_call and (self._must_call or opener or self._answer is not None):
            first = (offer.start is Place.TEXT and offer.calls.after_text) or offer.calls.first
            has_space = offer.format.reasoning or first != first.lstrip()
            alternatives.append(f"{_SPACE if has_space else ''} {self._calls(first.lstrip())}")
        return lark.rule("body", *alternatives)

    def _given_answer(self, gap: str, opener: str) -> str:
        lark, closer = self._lark, self._offer.format.text_closer
        answer = lark.rule("answer", f"%lark {{\n{self._answer}\n}}")
        lead = f"{_SPACE} {lark.exactly(opener)}" if opener else lark.exactly(gap)
        return f"{lead} {answer} {lark.exactly(closer)}"

    def _free_text(self, opener: str) -> list[str]:
        lark, offer = self._lark, self._offer
        at_start = () if offer.start is Place.TEXT else offer.entries_at_start
        if self._may_call:
            texts = [ANYTHING, *(self._entered(ANYTHING, entry) for entry in offer.entries_in_text)]
            texts += [self._entered(r"/\s*/", entry) for entry in at_start]
        else:
            texts = [lark.without(*([entry.trigger for entry in kind] for kind in (offer.entries_in_text, at_start)))]
        if offer.format.text_closer:
            texts.append(f"{texts[0]} {lark.exactly(offer.format.text_closer)}")
        return [f"{_SPACE} {lark.exactly(opener)} {lark.rule('text', *texts)}"] if opener else texts

    def _entered(self, text: str, entry: Entry) -> str:
        trigger = self._lark.then(text, entry.trigger)
        if entry.name is None:
            return f"{trigger} {self._calls(entry.opener[len(entry.trigger) :])}"
        return f"{trigger} {self._call(entry.name, self._offer.calls.head[1:])} {self._after_call()}"

    def _calls(self, opener: str) -> str:
        return f"{self._any_call(opener)} {self._after_call()}"

    def _after_call(self) -> str:
        calls = self._offer.calls
        more = f"{self._any_call(calls.next)}*" if calls.next and self._offer.parallel else ""
        return self._lark.rule("after_call", f"{more} {self._lark.exactly(calls.closer)}".strip())

    def _any_call(self, opener: str) -> str:
        return self._lark.rule("call", *(self._call(name, opener + self._offer.calls.head) for name in self._arguments))

    def _call(self, name: str, lead: str) -> str:
        exactly = self._lark.exactly
        return f"{exactly(lead.replace(NAME, name))} {self._arguments[name]} {exactly(self._offer.calls.tail)}"
