"""Where a later prompt is likely to part from this one. It needs no text, so it serves prompts of ids too."""

from unstall.core.frozen import frozen

_HEADER_TOKENS = 32  # what a template writes to open a reply is no longer
_LEAST_SYSTEM_TOKENS = 12  # an earlier control token belongs to the first message's own header
_QUESTION_TOKENS = 384  # a question about a long document is seldom longer
_WORTH_TOKENS = 64  # a less likely place must save this many more than the snapshot before it


@frozen
class ControlTokens:
    ends: frozenset[int] = frozenset()  # that close a message
    added: frozenset[int] = frozenset()  # all that a template can write whole, such as a role's and <think>

    def boundaries(self, prompt: list[int]) -> list[int]:
        """Positions that are worth a snapshot, the likeliest first."""
        controls = [at for at, token in enumerate(prompt) if at and (token in self.added or token in self.ends)]
        closed = [at + 1 for at in controls if prompt[at] in self.ends]
        # The first control token after the last message opens the reply. A second may open its reasoning, which
        # templates leave out of an old reply: the next turn then repeats this prompt only up to there.
        header = [at for at in controls if at >= max([len(prompt) - _HEADER_TOKENS, *closed[-1:]])]
        reply = header[1] if len(header) > 1 else len(prompt) - 1
        # Some templates close no message but the model's own.
        starts = (closed or [at for at in controls if _LEAST_SYSTEM_TOKENS <= at < reply])[:-1]
        likely = [reply, *starts[:1]]  # the second is for another chat with this system prompt
        if len(header) == 1:
            likely += header  # the reasoning may be opened in plain text
        last_message = starts[-1] if starts else 0
        if starts and last_message - starts[0] >= _WORTH_TOKENS:
            likely.append(last_message)
        if (question := len(prompt) - _QUESTION_TOKENS) - last_message >= _WORTH_TOKENS:
            likely.append(question)
        return [at for at in dict.fromkeys(likely) if at > 0]
