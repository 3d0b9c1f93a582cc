"""`unstall chat`"""

import re
import sys
from contextlib import closing, suppress
from typing import Annotated, Any

from typer import Option

import unstall
from unstall.cli.flags import GenerateFlags, LoadFlags
from unstall.cli.terminal import explain_silence, read_piped, show, tell
from unstall.core.errors import ArgumentError

Messages = list[dict[str, str]]

# Only a word alone is a command: a path, or Qwen's "/no_think" before a question, is meant for the model.
_COMMAND = re.compile(r"/(\w+|\?)")
_ALIASES = {"/?": "/help", "/quit": "/exit", "/bye": "/exit", "/reset": "/clear", "/new": "/clear"}
_END_KEY = "Ctrl-Z" if sys.platform == "win32" else "Ctrl-D"
_HELP = f"""\
/clear   start again
/undo    forget the last exchange
/exit    leave; so does {_END_KEY}
/help    show this list
//word   send /word to the model
Ctrl-C   drop the reply that is being written"""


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
        tell(f"Ctrl-C drops a reply, /exit or {_END_KEY} leaves, and /help lists the commands.")
        history: Messages = []
        while True:
            line = _read_line()
            match _command_in(line):
                case "/exit":
                    return
                case "/help":
                    tell(_HELP)
                case "/clear":
                    history = []
                case "/undo":
                    history = history[:-2]
                case str():
                    tell(f"There is no command {line}. /help lists them, and /{line} sends it to the model.")
                case None if line:
                    is_escaped = line.startswith("//") and _command_in(line[1:])
                    history += _exchange(model, opening + history, line[1:] if is_escaped else line, options)


def _command_in(line: str) -> str | None:
    if not _COMMAND.fullmatch(line):
        return None
    return _ALIASES.get(line.lower(), line.lower())


def _exchange(model: "unstall.Model", earlier: Messages, text: str, options: dict[str, Any]) -> Messages:
    """The question and its answer, or nothing if it was dropped or refused."""
    question = {"role": "user", "content": text}
    try:
        with closing(model.stream([*earlier, question], **options)) as chunks:
            reply, last = show(chunks)
    except KeyboardInterrupt:
        tell("That exchange is dropped.")
        return []
    except ArgumentError as error:
        tell(f"error: {error} /clear starts again.")
        return []
    tell(last.timings)
    if not reply.strip():
        tell(explain_silence(last.finish_reason, bool(options["stop"])))
    return [question, {"role": "assistant", "content": reply}]


def _read_line() -> str:
    try:
        if sys.stdin.isatty():
            with suppress(ImportError):
                import readline  # noqa: F401  (importing it gives `input` its editing keys)
            line = input("> ")
        else:
            line = read_piped(sys.stdin.buffer.readline).decode() or "/exit"
        return line.removeprefix("\ufeff").strip()
    except KeyboardInterrupt:  # one press too many must not lose the conversation
        if not sys.stdin.isatty():
            raise
        tell(f"\n/exit or {_END_KEY} leaves.")
        return ""
    except EOFError:
        return "/exit"
    except UnicodeDecodeError as error:
        raise ArgumentError(f"The input is not {error.encoding} text ({error.reason}). Save it as that.") from None
