"""`unstall doctor`"""

import json
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from unstall.cli.flags import JsonFlag, LoadFlags
from unstall.cli.terminal import tell
from unstall.core.errors import ArgumentError, UnstallError

if TYPE_CHECKING:
    from unstall.doctor.report import Report


def doctor(
    loading: LoadFlags,
    transformers: Annotated[
        bool, Option("--transformers", help="Diagnose MODEL as transformers runs it, with unstall beside it.")
    ] = False,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="By default, 16 arbitrary tokens.")] = None,
    new_tokens: Annotated[int | None, Option("--max-new-tokens", "-n", help="By default, up to 48.")] = None,
    html: Annotated[Path | None, Option(help="Also write the report as one page.")] = None,
    trace: Annotated[Path | None, Option(help="Also write each op of each step, for Perfetto.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check this machine. With a model, measure its speed and say what it loses time to."""
    from rich.console import Console

    from unstall.doctor.machine import examine_machine
    from unstall.doctor.report import Report, lines_of

    for path in filter(None, (html, trace)):  # a slip must not cost a download
        if path.expanduser().is_dir() or not os.access(path.expanduser().parent, os.W_OK):
            raise ArgumentError(f"Cannot write {path}. Name a file in a folder that exists and that you may write to.")
    if loading.source or loading.model:
        report = _diagnose(loading, transformers, prompt, new_tokens, trace)
    elif transformers or trace or prompt or new_tokens or loading != LoadFlags():
        raise ArgumentError("Those flags need a model, as in: unstall doctor HuggingFaceTB/SmolLM2-135M-Instruct")
    else:
        report = Report(examine_machine())
    if as_json:
        print(json.dumps(report.to_dict()))
    else:
        Console(soft_wrap=True).print(lines_of(report))
    if html:
        report.save_html(html)


def _diagnose(
    loading: LoadFlags, transformers: bool, prompt: str | None, new_tokens: int | None, trace: Path | None
) -> "Report":
    from unstall.doctor.diagnosis import measure
    from unstall.doctor.machine import examine_machine
    from unstall.doctor.report import Report, write_file
    from unstall.doctor.runs import read_settings
    from unstall.doctor.trace import chrome_trace

    settings = read_settings({"max_new_tokens": new_tokens})
    if transformers:
        from unstall.cli import their_model

        their_model.check_installed(loading)
    machine = examine_machine()
    ours = None
    ids: Any = None
    try:
        # The two models take turns, as both may not fit.
        with replace(loading, prefix_cache=False, draft=loading.draft or "none").load() as model:
            if trace and model.placement.backend != "native":
                raise ArgumentError("--trace shows the ops of one CPU back end. Use --device cpu and no other devices.")
            ids = None if prompt is None else model.tokenize(prompt)
            ours, steps = measure(model, "command", ids, settings, machine)
    except UnstallError as error:
        if not transformers or trace or not their_model.may_still_run(error):
            raise
        tell(f"warning: unstall cannot run this model, so transformers is measured alone: {error}")
    if trace:
        write_file(trace, chrome_trace(loading.name, steps))
    if not transformers:
        return Report(machine, ours)
    try:
        theirs = their_model.load(loading)
    except ArgumentError as error:
        if ours is None:
            raise
        tell(f"warning: unstall is measured alone. {error}")
        return Report(machine, ours)
    ids = ids or (prompt and their_model.tokenize(loading, prompt))
    return Report(machine, measure(theirs, "transformers", ids, settings, machine)[0], beside=ours)
