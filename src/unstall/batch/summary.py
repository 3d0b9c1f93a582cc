"""What a job tells its user when it ends."""

from dataclasses import dataclass

from unstall.batch.answering import Answer


@dataclass
class Summary:
    lines: int = 0
    earlier: int = 0  # lines that earlier runs did
    written: int = 0  # and this one
    errors: int = 0  # among both. All that follows is of this run
    first_error: str | None = None
    cut_short: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    seconds: float = 0.0  # without the load

    @property
    def missing(self) -> int:
        return self.lines - self.earlier - self.written

    def count(self, answer: Answer) -> None:
        self.written += 1
        self.cut_short += answer.is_cut_short
        self.prompt_tokens += answer.prompt_tokens
        self.cached_tokens += answer.cached_tokens
        self.new_tokens += answer.new_tokens

    def count_error(self, message: str) -> None:
        self.written += 1
        self.errors += 1
        self.first_error = self.first_error or message

    def __str__(self) -> str:
        earlier = f", {self.earlier:,} by earlier runs" if self.earlier else ""
        lines = [f"{self.earlier + self.written:,} of {self.lines:,} lines are done{earlier}. Errors: {self.errors:,}."]
        if self.prompt_tokens:
            kind, tokens = ("new", self.new_tokens) if self.new_tokens else ("prompt", self.prompt_tokens)
            lines.append(
                f"{self.prompt_tokens:,} prompt tokens ({self.cached_tokens:,} cached) and {self.new_tokens:,} new in "
                f"{self.seconds:,.1f} s: {tokens / self.seconds:,.1f} {kind} tokens/s."
            )
        if self.cut_short:
            lines.append(f"Cut short by max_tokens or the context: {self.cut_short:,}.")
        if self.first_error:
            lines.append(f"The first error was at {self.first_error[0].lower()}{self.first_error[1:]}")
        if self.errors:
            lines.append("To redo the errors, mend those lines or add --retry-errors, and run it again.")
        if self.missing:
            lines.append(f"Run the same command again to do the other {self.missing:,}.")
        return "\n".join(lines)
