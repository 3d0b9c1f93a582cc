"""The `unstall` command: arguments and printing."""

import os
import sys
import warnings
from typing import Annotated

import typer

import unstall
from unstall.cli.batch import batch
from unstall.cli.bench import bench
from unstall.cli.cache import cache
from unstall.cli.chat import chat
from unstall.cli.completion import with_completion
from unstall.cli.doctor import doctor
from unstall.cli.flags import with_flag_groups
from unstall.cli.plan import plan
from unstall.cli.run import run
from unstall.cli.serve import serve
from unstall.cli.terminal import tell, use_utf8_on_windows
from unstall.core.errors import UnstallError

app = typer.Typer(
    help="Run language models at the hardware's limit.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run, chat, batch, serve, plan, doctor, bench, cache):
    app.command()(with_completion(with_flag_groups(command)))


def _show_version(asked: bool) -> None:
    if asked:
        print("unstall", unstall.__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def main() -> None:
    use_utf8_on_windows()
    warnings.showwarning = lambda message, *details, **more: tell(f"warning: {message}")
    if {"-ngl", "--n-gpu-layers", "--gpu-layers"} & set(sys.argv[2:]):
        sys.exit("error: unstall works out how many layers fit on the GPU. To leave it room, use --vram-budget GIB.")
    try:
        app(prog_name="unstall")
    except UnstallError as error:
        tell(f"error: {error}")
        sys.exit(1)
    except OSError as error:  # such as a full disk under standard output
        if not isinstance(error, BrokenPipeError):
            tell(f"error: {error}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's last flush complains too
        sys.exit(1)
