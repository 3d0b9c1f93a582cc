"""Small chat templates, one for each shape of tool call, and a tokenizer that has their special tokens."""

import re

from tests.support.tokenizers import byte_level
from unstall.text.chat import ChatTemplates
from unstall.text.pipeline import PipelineCodec
from unstall.text.tokenizer import Framing, Tokenizer

END = "<|end|>"
SPECIAL = (END, "<|turn|>", "<|calls|>", "<|/calls|>", "<|args|>", "<|lane|>", "<|says|>", "<|more|>", "<|q|>")

_CALLS = "{% for call in message.tool_calls %}{% set name, arguments = call.function.name, call.function.arguments %}"
_PAIRS = "{% for key, value in arguments.items() %}"
_COMMA = "{{ '' if loop.last else ', ' }}"
_THINKS = "{% if message.reasoning_content %}<think>\n{{ message.reasoning_content }}\n</think>\n\n{% endif %}"


def _template(assistant, before="", header="<|turn|>assistant\n", prompt=""):
    text = (
        f"{before}{{% if tools %}}<|turn|>tools\n{{{{ tools | tojson }}}}{END}{{% endif %}}"
        "{% for message in messages %}{% if message.role == 'assistant' %}"
        f"{header}{assistant}{END}"
        f"{{% else %}}<|turn|>{{{{ message.role }}}}\n{{{{ message.content }}}}{END}{{% endif %}}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{header}{prompt}{{% endif %}}"
    )
    return re.sub("%}\n", "%}\n\n", text)  # Jinja drops the first line break after a block


_JSON = (
    _THINKS + "{{ message.content }}" + _CALLS + "{% if message.content or not loop.first %}\n{% endif %}"
    '<tool_call>\n{"name": "{{ name }}", "arguments": {{ arguments | tojson }}}\n</tool_call>{% endfor %}'
)
_QUOTED_VALUE = (
    "{% macro show(value) %}{% if value is string %}<|q|>{{ value }}<|q|>"
    "{% elif value is mapping %}{{ '{' }}{% for key, item in value.items() %}{{ key }}:{{ show(item) }}"
    "{{ '' if loop.last else ',' }}{% endfor %}}"
    "{% elif value is sequence %}[{% for item in value %}{{ show(item) }}{{ '' if loop.last else ',' }}{% endfor %}]"
    "{% else %}{{ value | tojson }}{% endif %}{% endmacro %}"
)

TEMPLATES = {
    "json": _template(_JSON),
    "list": _template(
        "{{ message.content }}{% if message.tool_calls %}<|calls|>[" + _CALLS
        + "{{ {'name': name, 'arguments': arguments, 'id': call.id} | tojson }}" + _COMMA + "{% endfor %}]{% endif %}"
    ),
    "tagged": _template(
        _THINKS + "{{ message.content }}" + _CALLS + "{% if message.content or not loop.first %}\n{% endif %}"
        "<tool_call>\n<function={{ name }}>\n" + _PAIRS + "<parameter={{ key }}>\n"
        "{{ value if value is string else value | tojson }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
        "{% endfor %}"
    ),
    "channels": _template(
        "{% if message.thinking %}<|lane|>analysis<|says|>{{ message.thinking }}<|more|><|turn|>assistant{% endif %}"
        "{% if message.tool_calls %}{% set call = message.tool_calls[0].function %}"
        " to=functions.{{ call.name }}<|lane|>commentary<|says|>{{ call.arguments | tojson }}"
        "{% else %}<|lane|>final<|says|>{{ message.content }}{% endif %}",
        header="<|turn|>assistant",
    ),
    "python": _template(
        "{{ message.content }}{% if message.tool_calls %}<|calls|>[" + _CALLS + "{{ name }}(" + _PAIRS
        + "{{ key }}={% if value is string %}'{{ value }}'{% else %}{{ value }}{% endif %}" + _COMMA + "{% endfor %})"
        + _COMMA + "{% endfor %}]<|/calls|>{% endif %}"
    ),
    "no opener": _template(
        "{% if message.tool_calls %}{% set call = message.tool_calls[0].function %}"
        "{{ {'name': call.name, 'parameters': call.arguments} | tojson }}{% else %}{{ message.content }}{% endif %}"
    ),
    "quoted": _template(
        "{{ message.content }}" + _CALLS + "<|calls|>call:{{ name }}{{ show(arguments) }}<|/calls|>{% endfor %}",
        before=_QUOTED_VALUE,
    ),
}  # fmt: skip
OPENS_REASONING = _template(_JSON, prompt="<think>\n")
CLOSES_REASONING = _template(_JSON, prompt="<think>\n\n</think>\n\n")
WITHOUT_TOOLS = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
# As Granite 3's, which never writes a call.
ASKS_FOR_LIST = (
    "{% if tools %}<|turn|>tools\nRespond with <|calls|> followed by a JSON list of these: {{ tools | tojson }}<|end|>"
    "{% endif %}" + WITHOUT_TOOLS
)


def names_only(shape):
    """For a short prompt, however large the tools."""
    return TEMPLATES[shape].replace("tools | tojson", "tools | map(attribute='function.name') | join(' ')")


def tokenizer_with(template):
    codec = PipelineCodec(byte_level(SPECIAL))
    return Tokenizer(codec, Framing(), {"eos_token": END}, ChatTemplates("tiny", {"default": template}))
