"""Drafts from a checkpoint's own draft head, which repeats each of its model's steps.

The head's row at a position reads the model's hidden state there and the token after it. Its KV cache has a page for
each of the model's, and it runs on the page tables and the copies of the step that it repeats. So it needs no
scheduler, and whatever shares, keeps or takes away a page does the same for the head.

Where a prompt leaves the prefix cache at the very token that differs, the last cached row was made with the other
text's token. That one key can make guesses a little worse, which costs less than computing a page or a snapshot again.
"""

from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from unstall.backends.protocol import Backend
from unstall.core.errors import warn
from unstall.core.sizes import divide_up
from unstall.engine.batch import Batch, draw_for
from unstall.engine.draft_model import guess_of
from unstall.engine.sequence import Sequence
from unstall.engine.speculation import Draft, Guess
from unstall.ir.sampling import NO_TOKEN
from unstall.ir.step import NO_PAGE, Draw, Drawn, Limits, Step, Tap

_OWN_PAGES = 2  # of a sequence's guesses, which are fewer than a page holds but may begin at the end of one

Copies = list[tuple[int, int]]


@dataclass(slots=True)
class _Rows:
    """The last that the head has run for a sequence, or those that it runs next."""

    sequence: Sequence
    start: int
    tokens: list[int]
    hidden: np.ndarray
    table: list[int]
    guesses: list[int] = field(default_factory=list)  # the tokens that the head has read past the sequence's own
    drawn: Drawn | None = None  # what follows those

    @property
    def stop(self) -> int:
        return self.start + len(self.tokens)


class HeadDrafter:
    def __init__(self, backend: Backend, own_layers: int, model: Limits, model_layers: int) -> None:
        self.depth: int | None = model_layers
        self._backend, self._own_depth = backend, own_layers
        self._page_size = backend.limits.page_size
        self._pieces = model.page_size // self._page_size
        # The pages for guesses come before the model's, as memory is taken from the lowest ids up.
        self._spare = backend.limits.pages - model.pages * self._pieces
        self._spare_taken = 0
        self._rows: dict[Sequence, _Rows] = {}  # of the model's last step
        self._due: Copies | None = None  # its copies, until it has been repeated

    def observe(self, batch: Batch, drawn: list[Drawn]) -> None:
        """The step is repeated only with the first guess or before the next step, so that one run does for both."""
        self._catch_up(to_guess=False)
        step, states = batch.step.in_smaller_pages(self._pieces), drawn[-1].hidden
        assert states is not None
        tables = np.where(step.page_tables == NO_PAGE, NO_PAGE, step.page_tables + self._spare).tolist()
        self._rows, self._spare_taken = {}, 0
        for (segment, _, draws), first, table in zip(batch.entries, step.starts.tolist(), tables, strict=False):
            sequence, start = segment.sequence, segment.start
            tokens = sequence.tokens[start + 1 : segment.stop + len(segment.drafts) + 1]
            if start + len(tokens) < segment.stop:  # its caller has yet to choose the next token, or wants none
                likeliest = drawn[draws.start].token if draws else NO_TOKEN
                tokens.append(sequence.tokens[-1] if likeliest == NO_TOKEN else likeliest)
            self._rows[sequence] = _Rows(sequence, start, tokens, states[0][first : first + len(tokens)], table)
        self._due = [(source + self._spare, target + self._spare) for source, target in step.copies]

    def guess(self, drafts: list[Draft]) -> list[Guess | None]:
        self._catch_up(to_guess=True)
        copies: Copies = []
        if further := [rows for draft in drafts if (rows := self._go_on(draft, copies))]:
            self._run(further, copies, further)
        return [self._read(draft) for draft in drafts]

    def restart(self) -> None:
        self._rows, self._due = {}, None

    def release_memory(self) -> None:
        self.restart()
        self._backend.shrink()

    def close(self) -> None:
        self._backend.close()

    def _catch_up(self, to_guess: bool) -> None:
        if self._due is not None:
            copies, self._due, every = self._due, None, list(self._rows.values())
            self._run(every, copies, [rows for rows in every if to_guess and _can_guess(rows)])

    def _go_on(self, draft: Draft, copies: Copies) -> _Rows | None:
        """One more row, if the draft is one token longer than what the head has read."""
        last = self._rows.get(draft.sequence)
        if last is None or last.drawn is None or not draft.tokens or draft.tokens[:-1] != last.guesses:
            return None
        table = last.table
        if not last.guesses:  # the model's pages may be shared, and it has not yet taken those that come next
            if self._spare_taken + _OWN_PAGES > self._spare:
                return None
            own = range(self._spare_taken, self._spare_taken + _OWN_PAGES)
            index, filled = divmod(last.stop, self._page_size)
            if filled:
                copies.append((table[index], own[0]))
            table, self._spare_taken = [*table[:index], *own], own.stop
        rows = _Rows(draft.sequence, last.stop, draft.tokens[-1:], last.hidden, table, list(draft.tokens))
        self._rows[draft.sequence] = rows
        return rows

    def _run(self, every: list[_Rows], copies: Copies, guessing: list[_Rows]) -> None:
        """Leaves each of `guessing` with its draw, and with the head's own hidden state for a further guess."""
        try:
            results = self._backend.submit(self._step(every, copies, guessing)).result()
        except Exception as error:
            warn(f"The draft head failed, so there are fewer drafts and they may be worse: {error}")
            return
        for rows, drawn, tapped in zip(guessing, results, results[len(guessing) :], strict=False):
            assert tapped.hidden is not None
            rows.drawn, rows.hidden = drawn, tapped.hidden[0]

    def _step(self, every: list[_Rows], copies: Copies, guessing: list[_Rows]) -> Step:
        starts = [0, *accumulate(len(rows.tokens) for rows in every)]
        pages = [divide_up(rows.stop, self._page_size) for rows in every]
        tables = np.full((len(every), max(pages)), NO_PAGE, np.int32)
        for table, rows, count in zip(tables, every, pages, strict=True):
            table[:count] = rows.table[:count]
        places = {rows.sequence: index for index, rows in enumerate(every)}
        draws = tuple(_draw(rows, starts[places[rows.sequence] + 1] - 1, places[rows.sequence]) for rows in guessing)
        return Step(
            np.array([token for rows in every for token in rows.tokens], np.int32),
            np.array([position for rows in every for position in range(rows.start, rows.stop)], np.int32),
            np.array(starts, np.int32),
            tables,
            draws,
            tuple(copies),
            taps=tuple(Tap(range(draw.row, draw.row + 1), (self._own_depth,)) for draw in draws),
            hidden=np.concatenate([rows.hidden for rows in every]),
        )

    def _read(self, draft: Draft) -> Guess | None:
        rows = self._rows.get(draft.sequence)
        if rows is None or rows.drawn is None or rows.guesses != draft.tokens or rows.drawn.token == NO_TOKEN:
            return None
        return guess_of(rows.drawn)


def _can_guess(rows: _Rows) -> bool:
    sequence = rows.sequence
    is_decoding = sequence.new_tokens > 0 and rows.stop == len(sequence.tokens) - 1
    return is_decoding and not (sequence.ended or sequence.request.steered)


def _draw(rows: _Rows, row: int, index: int) -> Draw:
    """With the noise of the model's draw for the same token, so that the two often agree."""
    draw = draw_for(rows.sequence.request, row, index, rows.stop, None)
    # The head's history begins with the second token.
    return draw._replace(prompt_length=draw.prompt_length - 1, logprobs=0, keep_logits=False, keep_scores=False)
