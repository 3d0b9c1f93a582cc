"""`ReplyParser`: tokens in, and out the reasoning, the text and the whole calls that can no longer change."""

from collections.abc import Sequence

from unstall.text.stream import StopStrings, TextStream
from unstall.text.tokenizer import Tokenizer
from unstall.tools.marks import SPECIAL, Marks
from unstall.tools.offer import Place
from unstall.tools.splitter import Delta, Splitter


class ReplyParser:
    """With nothing to split off, a reply is all text."""

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str]) -> None:
        self.reasoning_tokens = 0
        self._stream = TextStream(tokenizer, prompt_ids, stop)

    @property
    def stop_string(self) -> str | None:
        return self._stream.stop_string

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def in_reasoning(self) -> bool:
        return False

    def push(self, token_id: int) -> Delta:
        return Delta(self._stream.push(token_id))

    def finish(self) -> Delta:
        return Delta(self._stream.finish())


class SplittingParser(ReplyParser):
    """Stop strings apply only to the text."""

    def __init__(
        self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str], marks: Marks, splitter: Splitter
    ) -> None:
        super().__init__(tokenizer, prompt_ids, ())
        self._marks, self._splitter, self._stops = marks, splitter, StopStrings(stop)

    @property
    def stop_string(self) -> str | None:
        return self._stops.matched

    @property
    def in_reasoning(self) -> bool:
        return self._splitter.place is Place.REASONING

    def push(self, token_id: int) -> Delta:
        if self.stopped:
            return Delta()
        was_reasoning = self.in_reasoning
        delta = self._splitter.push(self._marks.of_token.get(token_id) or self._stream.push(token_id))
        self.reasoning_tokens += was_reasoning and self.in_reasoning
        return self._shown(delta, is_last=self._splitter.place is Place.CALLS)

    def finish(self) -> Delta:
        return Delta() if self.stopped else self._shown(self._splitter.finish(), is_last=True)

    def _shown(self, delta: Delta, is_last: bool) -> Delta:
        """`is_last` says that no more text can follow."""
        text = self._stops.push(SPECIAL.sub("", delta.text))
        if is_last:
            text += self._stops.finish()
        return Delta(text, SPECIAL.sub("", delta.reasoning), () if self.stopped else delta.tool_calls)
