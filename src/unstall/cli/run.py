"""`unstall run`"""

import json
import sys
from dataclasses import asdict, replace
from typing import Annotated

from typer import Option

from unstall.cli.flags import GenerateFlags, JsonFlag, LoadFlags
from unstall.cli.terminal import show, tell
from unstall.core.errors import ArgumentError


def run(
    loading: LoadFlags,
    generating: GenerateFlags,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="By default, standard input.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Continue a prompt. Text goes to standard output, progress and timings to standard error."""
    options = generating.options()
    if prompt is None:
        prompt = _read_prompt()
    with loading.load() as model:
        chunks = model.stream(prompt, **options)  # first, so that a refusal is all that is printed
        tell(replace(model.placement, notes=()))  # each note has been a warning
        if as_json:
            print(json.dumps(asdict(model.generate(prompt, **options))))
        else:
            tell(show(chunks)[1].timings)


def _read_prompt() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise ArgumentError('Give a prompt with -p "TEXT", or pipe one in. To converse, use unstall chat.')
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"The prompt on standard input is not UTF-8 ({error}). Save it as UTF-8.") from None
    # The newline that ends a file, or that `echo` adds, is not meant as part of the prompt.
    return text.replace("\r\n", "\n").removesuffix("\n")
