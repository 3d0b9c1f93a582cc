"""`unstall run`"""

import json
import sys
from dataclasses import asdict, replace
from typing import Annotated, Any

from typer import Option

import unstall
from unstall.cli.flags import GenerateFlags, JsonFlag, LoadFlags
from unstall.cli.terminal import explain_silence, read_piped, show, tell
from unstall.core.errors import ArgumentError


def run(
    loading: LoadFlags,
    generating: GenerateFlags,
    prompt: Annotated[str | None, Option("--prompt", "-p", help="By default, standard input.")] = None,
    chat: Annotated[bool, Option("--chat", help="Send the prompt as a message, through the chat template.")] = False,
    system: Annotated[str | None, Option(help="The system message. Implies --chat.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Continue a prompt, or with --chat, answer it. Text goes to standard output, timings to standard error."""
    options = generating.options()
    chat = chat or system is not None
    if generating.chat_template_kwargs and not chat:
        tell("warning: --chat-template-kwargs has no effect on a plain prompt. Add --chat.")
    text = _read_prompt() if prompt is None else prompt
    opening = [{"role": "system", "content": system}] if system else []
    asked: Any = [*opening, {"role": "user", "content": text}] if chat else text
    with loading.load() as model:
        chunks = model.stream(asked, **options)  # first, so that a refusal is all that is printed
        tell(replace(model.placement, notes=()))  # each note has been a warning
        if as_json:
            completion = model.generate(asked, **options)
            print(json.dumps(asdict(completion)))
            reply, finish_reason = completion.text, completion.finish_reason
        else:
            reply, last = show(chunks)
            tell(last.timings)
            finish_reason = last.finish_reason or "length"
        if not reply.strip():
            cause = explain_silence(finish_reason, bool(generating.stop))
            if finish_reason == "stop" and not chat and _has_chat_template(model):
                cause += " The prompt was continued as plain text. To have this chat model answer it, add --chat."
            tell(cause)


def _has_chat_template(model: "unstall.Model") -> bool:
    from unstall.model import runtime_of

    tokenizer = runtime_of(model).prompter.tokenizer
    return tokenizer is not None and bool(tokenizer.templates.sources)


def _read_prompt() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        raise ArgumentError('Give a prompt with -p "TEXT", or pipe one in. To converse, use unstall chat.')
    try:
        text = read_piped(sys.stdin.buffer.read).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ArgumentError(f"The prompt on standard input is not UTF-8 ({error}). Save it as UTF-8.") from None
    # The newline that ends a file, or that `echo` adds, is not meant as part of the prompt.
    return text.replace("\r\n", "\n").removesuffix("\n")
