"""Chat templates: where they come from, what they may do, and what happens when they fail."""

import json

import pytest

from tests.support.tokenizers import CHAT_TEMPLATE, write_byte_level, write_llama_pieces
from unstall.core.errors import ArgumentError
from unstall.description import read_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
DIALECT = """
{% for message in messages %}
    {% if loop.index > 2 %}{% break %}{% endif %}
    {% generation %}{{ message | tojson }}{% endgeneration %}

{% endfor %}
{{ strftime_now("%Y") | length }} {{ tools is none }} {{ enable_thinking }}{{ eos_token }}
"""


def prompt(folder, chat_template=None, messages=HELLO, **options):
    tokenizer = read_tokenizer(folder, chat_template=chat_template)
    return tokenizer.decode(tokenizer.encode_chat(messages, **options))


@pytest.mark.parametrize(
    ("template", "options"),
    [(CHAT_TEMPLATE, {}), (CHAT_TEMPLATE, {"continue_final_message": True}), (DIALECT, {"enable_thinking": False})],
)
def test_ids_match_transformers(template, options, tmp_path):
    import transformers

    write_llama_pieces(tmp_path, chat_template=template, add_bos_token=True)
    messages = [*HELLO, {"role": "assistant", "content": "<é>"}, *HELLO]
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path).apply_chat_template(
        messages, add_generation_prompt="continue_final_message" not in options, return_dict=False, **options
    )
    assert read_tokenizer(tmp_path).encode_chat(messages, **options) == expected


def test_one_bos(tmp_path):
    assert read_tokenizer(write_llama_pieces(tmp_path, chat_template=CHAT_TEMPLATE)).encode_chat(HELLO).count(1) == 1


def test_which_template_wins(tmp_path):
    write_byte_level(
        tmp_path, chat_template=[{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]
    )
    assert (prompt(tmp_path), prompt(tmp_path, tools=[{}])) == ("a", "b")
    (tmp_path / "chat_template.jinja").write_bytes(b"\xef\xbb\xbfc\r\nd\r\n")
    assert prompt(tmp_path) == "c\nd"
    assert prompt(tmp_path, "{{ 'e' }}") == "e"
    (tmp_path / "mine.txt").write_text("f")
    (tmp_path / "mine.json").write_text(json.dumps({"chat_template": "g"}))
    assert (prompt(tmp_path, tmp_path / "mine.txt"), prompt(tmp_path, str(tmp_path / "mine.json"))) == ("f", "g")


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (None, HELLO, "has no chat template.*chat_template="),
        ("missing.jinja", HELLO, "neither a file nor"),
        ("{% for %}", HELLO, "not valid Jinja at line 1"),
        ("{{ raise_exception('Roles must alternate') }}", HELLO, "Roles must alternate"),
        ("{{ messages[0].content + 1 }}", HELLO, "rejected these messages"),
        ("{{ messages.__class__.__mro__ }}", HELLO, "unsafe"),
        ("{{ messages.clear() }}", HELLO, "unsafe"),
        (CHAT_TEMPLATE, [], "one or more messages"),
        (CHAT_TEMPLATE, ["Hello"], "Message 0 must be a dict"),
        (CHAT_TEMPLATE, [{"role": "user"}], "'content'"),
        (CHAT_TEMPLATE, [{"role": "user", "content": "\udc80"}], "surrogate"),
    ],
)
def test_errors(template, messages, message, tmp_path):
    with pytest.raises(ArgumentError, match=message):
        prompt(write_byte_level(tmp_path), template, messages)


def test_any_name_can_be_a_template_variable(tmp_path):
    tokenizer = read_tokenizer(write_byte_level(tmp_path, chat_template=CHAT_TEMPLATE))
    assert tokenizer.encode_chat(HELLO, self=1, messages=[], source=2) == tokenizer.encode_chat(HELLO)
