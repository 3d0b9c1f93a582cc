"""The format for a model whose template has none that can be followed: Hermes's, taught by a system prompt.

Calls and results reach the template as the text of ordinary messages.
"""

import json
from collections.abc import Sequence

from unstall.text.messages import Message
from unstall.tools.definitions import Tool
from unstall.tools.format import CallFormat, JsonArguments
from unstall.tools.marks import NAME, Marks

# It does not name the tags round results, or small models put them round their own answers.
_PROMPT = """You can call functions. These are the ones that you have:
<tools>{tools}</tools>

To call one or more, reply in exactly this form:
<tool_call>[{{"name": "function_name", "arguments": {{"argument": "value"}}}}]</tool_call>
You will then be given their results. Once you have what you need, answer the user in plain words."""

# Agent frameworks teach this opening, ReAct's, in their own system prompts. A small model that must call, and is forced
# from it into ours, loses its place in their loop and repeats its last call.
_ACTION_LEAD = 'Action:\n{\n  "name": "' + NAME + '",\n  "arguments": '


def call_format(marks: Marks) -> CallFormat:
    first, closer = marks.mark('<tool_call>[{"name": "') + NAME, marks.mark("]</tool_call>")
    return CallFormat(
        first, first, ', {"name": "' + NAME, '", "arguments": ', JsonArguments(), "}", closer, (_ACTION_LEAD,)
    )


def as_plain_messages(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    plain: list[Message] = []
    follows_result = False
    for message in messages:
        is_result = message["role"] == "tool"
        text = f"<tool_response>\n{message['content']}\n</tool_response>" if is_result else message["content"]
        if follows_result and message["role"] in ("tool", "user"):  # many templates want the roles to alternate
            plain[-1]["content"] += "\n" + text
        elif is_result:
            plain.append({"role": "user", "content": text})
        else:
            kept = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(kept | {"content": _with_calls(text, message.get("tool_calls", []))})
        follows_result = is_result
    if tools:
        prompt = _PROMPT.format(tools=json.dumps([tool.definition() for tool in tools], ensure_ascii=False))
        if plain[0]["role"] == "system":
            plain[0]["content"] += "\n\n" + prompt
        else:
            plain.insert(0, {"role": "system", "content": prompt})
    return plain


def _with_calls(text: str, calls: Sequence[Message]) -> str:
    if not calls:
        return text
    written = json.dumps([call["function"] for call in calls], ensure_ascii=False)
    return (text + "\n" if text else "") + f"<tool_call>{written}</tool_call>"
