"""`unstall batch`"""

import json
import os
import signal
import sys
from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Option

from unstall.cli.flags import GenerateFlags, LoadFlags
from unstall.cli.terminal import tell

# Of the flags for loading, those that change what a model answers.
_TELLING = ("quantize", "dtype", "adapter", "tokenizer", "chat_template", "revision", "activation")


def batch(
    loading: LoadFlags,
    generating: GenerateFlags,
    requests: Annotated[str, Option("--input", "-i", help="JSON lines; - is standard input.", show_default=False)],
    output: Annotated[
        str, Option("--output", "-o", help="Made, or added to. - is standard output.", show_default=False)
    ],
    retry_errors: Annotated[bool, Option("--retry-errors", help="Redo the lines whose results are errors.")] = False,
    split_reasoning: Annotated[bool, Option("--split-reasoning", help="Give reasoning apart from the text.")] = False,
    progress: Annotated[
        bool | None, Option(help="By default, for a long job on a terminal.", show_default=False)
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the summary as JSON too.")] = False,
) -> None:
    """Answer a file of requests. Run again, it does only what is missing.

    A line is one of an OpenAI batch file, or has just "prompt" or "messages". The flags for generating hold for the \
lines that do not say otherwise.
    """
    from unstall.batch.job import open_job

    name = loading.name
    defaults = generating.options() | {"ignore_eos": generating.ignore_eos or None}
    defaults["split_reasoning"] = split_reasoning or None
    settings: dict[str, Any] = {flag: getattr(loading, flag) for flag in _TELLING}
    settings["model"] = os.path.basename(os.path.abspath(name))  # a folder may be named in many ways
    with open_job(requests, output, settings | defaults, retry_errors) as job:
        if job.summary.missing:
            with loading.load() as model:
                tell(replace(model.placement, notes=()))  # each note has been a warning
                # As a scheduler or a container stops a job.
                before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
                try:
                    job.run(model, name, defaults, progress)
                except BaseException:
                    tell(job.summary)
                    raise
                finally:
                    signal.signal(signal.SIGTERM, before)
    tell(job.summary)
    if as_json:
        print(json.dumps(asdict(job.summary)))
