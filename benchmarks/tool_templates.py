"""Counts the chat templates in llama.cpp's source whose own format of tool calls unstall can follow.

    python -m benchmarks.tool_templates             # fetches them from GitHub
    python -m benchmarks.tool_templates FOLDER      # of .jinja files

A template comes without its tokenizer, so each is tried with two stand-ins: one in which everything that looks like a
control token is special, and one in which only the end tokens are. It must pass with both.
"""

import argparse
import json
import re
import tarfile
import urllib.request
from collections.abc import Iterable
from pathlib import Path

import tokenizers

from unstall.core.errors import UnstallError
from unstall.text import Tokenizer
from unstall.text.chat import ChatTemplates
from unstall.text.pipeline import PipelineCodec
from unstall.text.tokenizer import Framing
from unstall.tools import TurnFormat

COMMIT = "f5e6915c2"
_CONTROL = re.compile(r"<[|\uff5c][^<>\s]*>|<[^<>\s]*[|\uff5c]>|\[/?[A-Z_]{4,}\]|</?(?:tool_call|think)>")
_TAG = re.compile(r"\[e~\[|<[^<>\s]+>")
_ENDS_TURN = re.compile("end.of|eot|eos", re.IGNORECASE)
_NAMED = {"bos_token": "<s>", "eos_token": "</s>"}
# Those that end a turn with calls, in the models that have one for that.
_AFTER_CALLS = ("<|call|>", "<|eom_id|>", "<|observation|>", "<|tool_response>")


def fetch(commit: str) -> dict[str, str]:
    address = f"https://github.com/ggml-org/llama.cpp/archive/{commit}.tar.gz"
    sources = {}
    with urllib.request.urlopen(address, timeout=60) as reply, tarfile.open(fileobj=reply, mode="r|gz") as archive:
        for member in archive:
            if Path(member.name).match("models/templates/*.jinja") and (file := archive.extractfile(member)):
                sources[Path(member.name).stem] = file.read().decode()
    return sources


def stand_in(source: str, special: Iterable[str] = ()) -> Tokenizer:
    """A token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pipeline = tokenizers.Tokenizer(tokenizers.models.BPE({letter: row for row, letter in enumerate(alphabet)}, []))
    pipeline.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    pipeline.decoder = tokenizers.decoders.ByteLevel()
    pipeline.add_special_tokens(sorted({*_NAMED.values(), *special}))
    return Tokenizer(PipelineCodec(pipeline), Framing(), _NAMED, ChatTemplates("the model", {"default": source}))


def _render(source: str, answer: dict[str, object]) -> str:
    """Nothing, if the template refuses."""
    parameters = {"type": "object", "properties": {"word": {"type": "string", "description": "A word."}}}
    tools = [{"type": "function", "function": {"name": "lookup", "description": "DESCRIBED", "parameters": parameters}}]
    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "reasoning_content": "", **answer}]
    try:
        return stand_in(source).render_chat(chat, tools=tools, add_generation_prompt=False)
    except UnstallError:
        return ""


def has_tools(source: str) -> bool:
    """Whether it writes out both the tools and a call. This is judged apart from the probe that is being tested."""
    for arguments in ({"word": "ARGUED"}, json.dumps({"word": "ARGUED"})):
        call = {"id": "abcdefghi", "type": "function", "function": {"name": "lookup", "arguments": arguments}}
        text = _render(source, {"tool_calls": [call]})
        if "DESCRIBED" in text and "ARGUED" in text:
            return True
    return False


def turn_formats(source: str) -> list[TurnFormat]:
    tags = _TAG.findall(_render(source, {"content": "ANSWERED"}).partition("ANSWERED")[2])
    ends = {"</s>", *_AFTER_CALLS, *([tag for tag in tags if _ENDS_TURN.search(tag)][:1] or tags[-1:])}
    formats = []
    for special in (ends | set(_CONTROL.findall(source)), ends):
        tokenizer = stand_in(source, special)
        formats.append(TurnFormat(tokenizer, frozenset(tokenizer.encode(end)[0] for end in ends)))
    return formats


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--commit", default=COMMIT, help="or tag of llama.cpp's, to fetch the templates from")
    options = parser.parse_args(arguments)
    if options.folder:
        sources = {path.stem: path.read_text(encoding="utf-8") for path in options.folder.glob("*.jinja")}
    else:
        sources = fetch(options.commit)
    if not sources:
        parser.error("found no .jinja files")
    followed = with_tools = others_followed = 0
    for name, source in sorted(sources.items()):
        found = [each.format for each in turn_formats(source)]
        problem = next((each.problem for each in found if each.problem), None)
        counts = has_tools(source)
        with_tools += counts
        followed += counts and not problem
        others_followed += not counts and not problem
        print(f"{'*' if counts else ' '} {name:58} {f'fixed format: it {problem}' if problem else 'own format'}")
    print(f"\n{followed} of the {with_tools} templates that write out tools and calls (*) keep their own format.")
    print(f"So do {others_followed} of the other {len(sources) - with_tools}.")


if __name__ == "__main__":
    main()
