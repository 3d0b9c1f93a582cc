"""`generate_each`: from a user's items to completions, as they finish."""

from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from typing import Any

from unstall.api.feeding import Task, feed
from unstall.api.options import Options
from unstall.api.prompts import Prompter
from unstall.api.runtime import Runtime
from unstall.core import checks
from unstall.core.errors import UnstallError
from unstall.core.progress import JobBar
from unstall.core.results import Completion

Result = tuple[int, Completion | UnstallError]


def generate_each(
    runtime: Runtime, items: Iterator[Any], given: dict[str, Any], bar: JobBar
) -> Generator[Result, None, None]:
    """What is wrong with the whole call is refused here, and not at the first result."""
    runtime.engine.check_usable()
    shared = runtime.prompter.options(given)
    return _results(runtime, _prepared(runtime.prompter, items, given, shared), bar)


def _results(
    runtime: Runtime, items: Iterator[tuple[int, list[Task] | UnstallError]], bar: JobBar
) -> Generator[Result, None, None]:
    with bar, closing(feed(runtime, items)) as rounds:
        for finished, new_tokens in rounds:
            bar.advance(len(finished), new_tokens)
            if finished:
                with bar.out_of_the_way():
                    for index, outcome in finished:
                        yield index, outcome if isinstance(outcome, UnstallError) else outcome[0].completion()


def _prepared(
    prompter: Prompter, items: Iterator[Any], given: dict[str, Any], shared: Options
) -> Iterator[tuple[int, list[Task] | UnstallError]]:
    for index, item in enumerate(items):
        yield index, _prepare(prompter, item, given, shared)


def _prepare(prompter: Prompter, item: Any, given: dict[str, Any], shared: Options) -> list[Task] | UnstallError:
    try:
        prompt, own = _prompt_and_options(item)
        options = prompter.options({**given, **own}) if own else shared
        return [Task.of(generation) for generation in prompter.prepare(prompt, options)]
    except UnstallError as error:
        return error.with_traceback(None)  # whoever keeps it should not keep the model too


def _prompt_and_options(item: Any) -> tuple[Any, Mapping[str, Any] | None]:
    match item:
        case [Mapping(), _]:  # a chat of two messages
            return item, None
        case [prompt, Mapping() as own]:
            if not all(isinstance(name, str) for name in own):
                raise checks.refuse("An item's options", own, "a dict from options' names to values")
            return prompt, own
        case [prompt, None]:
            return prompt, None
    return item, None
