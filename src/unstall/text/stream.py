"""`TextStream`: tokens in, and out the text that can no longer change."""

import codecs
from collections.abc import Sequence

from unstall.text.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_HIDDEN = "\ud800"  # decoding never gives a surrogate


class StopStrings:
    """Lets text through up to the first of them, and holds back what may turn out to begin one."""

    def __init__(self, texts: Sequence[str]) -> None:
        self.texts = [text for text in texts if text]
        self.matched: str | None = None
        self._held = ""
        self._shown = ""  # `_held` with the hidden characters masked

    def push(self, text: str, hidden: bool = False) -> str:
        """`hidden` text counts towards a match, but is never given out."""
        if not self.texts:
            return "" if hidden else text
        held = self._held = self._held + text
        self._shown += _HIDDEN * len(text) if hidden else text
        # The match that ends first wins, so that the result does not depend on where the tokens divide.
        matches = [(start + len(stop), start, stop) for stop in self.texts if (start := held.find(stop)) >= 0]
        if matches:
            _, start, self.matched = min(matches)
            text = self._release(start)
            self._held = self._shown = ""
            return text
        safe = len(held)
        for stop in self.texts:
            start = held.find(stop[0], max(0, len(held) - len(stop)), safe)
            while start >= 0 and not stop.startswith(held[start:]):
                start = held.find(stop[0], start + 1, safe)
            if start >= 0:
                safe = start
        return self._release(safe)

    def finish(self) -> str:
        return self._release(len(self._held))

    def _release(self, length: int) -> str:
        text = self._shown[:length]
        self._held, self._shown = self._held[length:], self._shown[length:]
        return text.replace(_HIDDEN, "")


class TextStream:
    """Holds back part of a character, and any text that may turn out to begin a stop string.

    A special token is never shown. It counts towards a stop string that spells it out in full.
    """

    def __init__(self, tokenizer: Tokenizer, prompt_ids: Sequence[int], stop: Sequence[str] = ()) -> None:
        self._tokenizer = tokenizer
        self._stops = StopStrings(stop)
        self._decoder = _Utf8Decoder("replace")
        tail = self._prompt_tail(prompt_ids)
        self._drops_space = tokenizer.pads_with_space and not tail
        self._decoder.decode(tail)  # the prompt may end inside a character

    @property
    def stop_string(self) -> str | None:
        """The one that has matched."""
        return self._stops.matched

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, token_id: int) -> str:
        if self.stopped:
            return ""
        content = self._tokenizer.token_bytes(token_id)
        if token_id in self._tokenizer.special_ids:
            marker = content.decode(errors="replace")
            return self._stops.push(marker, hidden=True) if any(marker in stop for stop in self._stops.texts) else ""
        if self._drops_space and content:
            content, self._drops_space = content.removeprefix(b" "), False
        return self._stops.push(self._decoder.decode(content))

    def finish(self) -> str:
        """The text still held. A character that was cut short is left out."""
        return self._stops.finish()

    def _prompt_tail(self, prompt_ids: Sequence[int]) -> bytes:
        tail = b""
        for token_id in reversed(prompt_ids):
            if token_id not in self._tokenizer.special_ids:
                tail = self._tokenizer.token_bytes(token_id) + tail
                if len(tail) >= 3:
                    break
        return tail
