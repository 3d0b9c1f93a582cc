"""`unstall chat`"""

import sys
from contextlib import closing, suppress
from typing import Annotated

from typer import Option

from unstall.cli.flags import GenerateFlags, LoadFlags
from unstall.cli.terminal import show, tell
from unstall.core.errors import ArgumentError


def chat(
    loading: LoadFlags,
    generating: GenerateFlags,
    system: Annotated[str | None, Option(help="The system message.")] = None,
) -> None:
    """Converse, through the model's chat template."""
    options = generating.options()
    opening = [{"role": "system", "content": system}] if system else []
    with loading.load() as model:
        # A missing template or a bad option is better known before anyone has typed.
        model.stream([*opening, {"role": "user", "content": "Hello"}], **options).close()
        tell(model.placement)
        tell("Ctrl-C drops a reply, /clear starts again, and /exit or Ctrl-D leaves.")
        messages = opening
        while (line := _read_line()) != "/exit":
            if line == "/clear":
                messages = opening
            elif line:
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    with closing(model.stream(asked, **options)) as chunks:
                        reply, last = show(chunks)
                    messages = [*asked, {"role": "assistant", "content": reply}]
                    tell(last.timings)
                except KeyboardInterrupt:
                    tell("That exchange is dropped.")
                except ArgumentError as error:
                    tell(f"error: {error} /clear starts again.")


def _read_line() -> str:
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` its editing keys)
    try:
        return input("> " if sys.stdin.isatty() else "").removeprefix("\ufeff").strip()
    except KeyboardInterrupt:  # one press too many must not lose the conversation
        if not sys.stdin.isatty():
            raise
        tell("\n/exit or Ctrl-D leaves.")
        return ""
    except EOFError:
        return "/exit"
    except UnicodeDecodeError as error:
        raise ArgumentError(f"The input is not {error.encoding} text ({error.reason}). Save it as that.") from None
