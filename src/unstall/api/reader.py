"""Turns one sequence's events into text, reasoning and calls. It runs on the caller's thread, outside the loop."""

from unstall.api.prompts import Generation
from unstall.core.results import Chunk, Completion, FinishReason, Timings, TokenLogprobs
from unstall.engine.sequence import Event, Sequence
from unstall.tools import Delta, ReplyParser, ToolCall, assistant_message


class Reader:
    def __init__(self, sequence: Sequence, generation: Generation) -> None:
        self.sequence = sequence
        self.finish_reason: FinishReason | None = None
        self.prompt_logprobs: list[TokenLogprobs] = []  # with `score_prompt`, for each token but the first
        self.reasoning_tokens = 0
        self.stop_string: str | None = None  # the one that ended the text
        self._unscored = len(sequence.request.prompt) - 1 if sequence.request.score_prompt else 0
        self._answer = generation.answer
        self._parser = generation.turn.parser(generation.stop) if generation.turn else None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: list[ToolCall] = []
        self._has_called = False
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
        if self._parser:
            self._parse(self._parser, token)

    def chunk(self) -> Chunk:
        """What has been read since the last chunk, which the reader then forgets."""
        chunk = Chunk(
            "".join(self._text),
            self._token_ids,
            self._logprobs or None,
            self.finish_reason,
            self._timings() if self.finish_reason else None,
            "".join(self._reasoning),
            self._calls,
        )
        self._text, self._reasoning, self._calls, self._token_ids, self._logprobs = [], [], [], [], []
        return chunk

    def completion(self) -> Completion:
        assert self.finish_reason
        text, reasoning = "".join(self._text), "".join(self._reasoning) or None
        is_whole = self.finish_reason == "stop" and self.stop_string is None
        return Completion(
            text,
            self._token_ids,
            self.finish_reason,
            self._logprobs or None,
            self._timings(),
            self._calls,
            reasoning,
            self._answer.parse(text) if self._answer and is_whole else None,
            assistant_message(text, reasoning, self._calls),
        )

    def _parse(self, parser: ReplyParser, token: int) -> None:
        if self.finish_reason != "stop":  # an end token is no part of the reply
            self._keep(parser.push(token))
        if self.finish_reason and not parser.stopped:
            self._keep(parser.finish())
        self.reasoning_tokens = parser.reasoning_tokens
        if parser.stopped:
            self.finish_reason, self.stop_string = "stop", parser.stop_string
        if self.finish_reason == "stop" and self._has_called:
            self.finish_reason = "tool_calls"

    def _keep(self, delta: Delta) -> None:
        if delta.text:
            self._text.append(delta.text)
        if delta.reasoning:
            self._reasoning.append(delta.reasoning)
        if delta.tool_calls:
            self._calls += delta.tool_calls
            self._has_called = True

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
