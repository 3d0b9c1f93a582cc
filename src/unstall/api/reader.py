"""Turns one sequence's events into text. It runs on the caller's thread, outside the loop."""

from unstall.api.prompts import Generation
from unstall.core.results import Chunk, Completion, FinishReason, Timings, TokenLogprobs
from unstall.engine.sequence import Event, Sequence
from unstall.text import TextStream


class Reader:
    def __init__(self, sequence: Sequence, generation: Generation) -> None:
        self.sequence = sequence
        self.finish_reason: FinishReason | None = None
        self.prompt_logprobs: list[TokenLogprobs] = []  # with `score_prompt`, for each token but the first
        self.reasoning_tokens = 0
        self.stop_string: str | None = None  # the one that ended the text
        self._unscored = len(sequence.request.prompt) - 1 if sequence.request.score_prompt else 0
        self._answer = generation.answer
        tokenizer = generation.tokenizer
        self._text = TextStream(tokenizer, sequence.request.prompt, generation.stop) if tokenizer else None
        self._pieces: list[str] = []
        self._token_ids: list[int] = []
        self._logprobs: list[TokenLogprobs] = []
        self._new_tokens = 0
        self._first_time = self._last_time = 0.0

    @property
    def has_begun(self) -> bool:
        """Whether there is a new token yet."""
        return self._new_tokens > 0

    def read(self, event: Event) -> None:
        assert event.drawn
        token, logprobs = event.drawn.token, event.drawn.logprobs
        if self._unscored:
            assert logprobs
            self.prompt_logprobs.append(TokenLogprobs.packed(token, *logprobs))
            self._unscored -= 1
            return
        self._first_time, self._last_time = self._first_time or event.time, event.time
        self._token_ids.append(token)
        self._new_tokens += 1
        if logprobs:
            self._logprobs.append(TokenLogprobs.packed(token, *logprobs))
        self.finish_reason = event.finish_reason
        piece = ""
        if self._text:
            if event.finish_reason != "stop":
                piece = self._text.push(token)
            if event.finish_reason and not self._text.stopped:
                piece += self._text.finish()
            if self._text.stopped:
                self.finish_reason, self.stop_string = "stop", self._text.stop_string
        self._pieces.append(piece)

    def chunk(self) -> Chunk:
        """What has been read since the last chunk, which the reader then forgets."""
        timings = self._timings() if self.finish_reason else None
        chunk = Chunk("".join(self._pieces), self._token_ids, self._logprobs or None, self.finish_reason, timings)
        self._pieces, self._token_ids, self._logprobs = [], [], []
        return chunk

    def completion(self) -> Completion:
        assert self.finish_reason
        text = "".join(self._pieces)
        is_whole = self.finish_reason == "stop" and self.stop_string is None
        return Completion(
            text,
            self._token_ids,
            self.finish_reason,
            self._logprobs or None,
            self._timings(),
            parsed=self._answer.parse(text) if self._answer and is_whole else None,
            message={"role": "assistant", "content": text},
        )

    def _timings(self) -> Timings:
        sequence = self.sequence
        return Timings(
            len(sequence.request.prompt),
            sequence.cached_tokens,
            self._new_tokens,
            self._first_time - sequence.arrived,
            self._last_time - sequence.arrived,
            sequence.drafted_tokens,
            sequence.accepted_tokens,
        )
