"""One run of a job. All that can refuse it comes before the model is loaded."""

import hashlib
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from typing import Any

from unstall.api.feeding import Task, feed
from unstall.batch.answering import Answer, Answerer, Respond
from unstall.batch.ledger import Ledger, open_ledger
from unstall.batch.lines import Input, Line, open_input
from unstall.batch.order import by_prefix
from unstall.batch.output import Output, check_differs, open_output
from unstall.batch.summary import Summary
from unstall.core.errors import ArgumentError, UnstallError
from unstall.core.progress import JobBar
from unstall.model import Model, runtime_of

Prepared = tuple[tuple[Line, Respond | None], list[Task] | UnstallError]


class Job:
    def __init__(self, source: Input, ledger: Ledger, output: Output) -> None:
        self.summary = Summary(ledger.total, output.earlier.results, errors=output.earlier.errors)
        self._source, self._ledger, self._output = source, ledger, output

    def run(self, model: Model, name: str, defaults: Mapping[str, Any], progress: bool | None) -> None:
        """Do the missing lines. However this ends, `summary` says how far it came."""
        runtime, summary = runtime_of(model), self.summary
        answerer = Answerer(runtime, name, defaults)
        items = (_prepare(answerer, line) for line in by_prefix(self._missing()))
        start = time.perf_counter()
        try:
            with JobBar(progress, summary.lines, summary.earlier) as bar, closing(feed(runtime, items)) as rounds:
                for finished, new_tokens in rounds:
                    for (line, respond), outcome in finished:
                        self._write(line, _answer(respond, outcome))
                    bar.advance(len(finished), new_tokens)
        finally:
            summary.seconds = time.perf_counter() - start

    def _write(self, line: Line, answer: Answer | UnstallError) -> None:
        if isinstance(answer, UnstallError):
            self.summary.count_error(self._output.write_error(line, answer))
        else:
            self._output.write_reply(line, answer.body)
            self.summary.count(answer)

    def _missing(self) -> Iterator[Line]:
        """Lines that have been added since the ids were checked wait for the next run."""
        unseen = self._ledger.total
        for line in islice(self._source.lines(), self._ledger.total):
            is_done = self._ledger.is_done(line.key)
            if is_done is None:
                break
            unseen -= 1
            if not is_done:
                yield line
        if unseen:
            raise ArgumentError(f"{self._source.name} changed while the job was reading it. Run the job again.")


@contextmanager
def open_job(source: str, output: str, settings: Mapping[str, Any], retry_errors: bool) -> Iterator[Job]:
    """`settings` are those that change results. If earlier runs had others, there is a warning."""
    check_differs(output, source)
    given = {name: value for name, value in settings.items() if value is not None}
    digest = hashlib.sha256(json.dumps(given, sort_keys=True).encode()).hexdigest()[:8]
    with open_input(source) as lines, open_ledger() as ledger:
        ledger.enter(lines.name, lines.lines())
        with open_output(output, ledger, digest, retry_errors) as results:
            yield Job(lines, ledger, results)


def _prepare(answerer: Answerer, line: Line) -> Prepared:
    try:
        tasks, respond = answerer.prepare(line)
    except UnstallError as error:
        return (line, None), error
    return (line, respond), tasks


def _answer(respond: Respond, outcome: list[Any] | UnstallError) -> Answer | UnstallError:
    try:
        return outcome if isinstance(outcome, UnstallError) else respond(outcome)
    except UnstallError as error:  # an embedding overflowed
        return error
