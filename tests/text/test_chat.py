"""Chat templates: where they come from, what they may do, and what happens when they fail."""

import json

import pytest

from tests.support.tokenizers import CHAT_TEMPLATE, write_byte_level, write_llama_pieces
from unstall.core.errors import ArgumentError, UnsupportedError
from unstall.formats.tokenizer_files import read_tokenizer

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


@pytest.mark.parametrize("content", ["m.content", "m.content | trim"])
def test_any_prefill_is_continued_as_transformers_does(content, tmp_path):
    import transformers

    template = "{% for m in messages %}<|start|>{{ m.role }}\n{{ " + content + " }}<|end|>\n{% endfor %}"
    write_byte_level(tmp_path, chat_template=template)
    ours, theirs = read_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for prefill in ("<", "", " ", "end", "|>", "Sure, ", "\n a\n"):
        messages = [*HELLO, {"role": "assistant", "content": prefill}]
        expected = theirs.apply_chat_template(messages, continue_final_message=True, return_dict=False)
        assert ours.encode_chat(messages, continue_final_message=True) == expected, prefill


def test_reasoning_can_be_continued(tmp_path):
    template = "{% for m in messages %}[{{ m.thinking }}]{{ m.content }}{% endfor %}"
    messages = [*HELLO, {"role": "assistant", "reasoning_content": "Let me"}]
    write_byte_level(tmp_path)
    assert prompt(tmp_path, template, messages, continue_final_message="reasoning_content") == "[]Hello[Let me"


def test_text_parts_and_null_keys_give_the_plain_prompt(tmp_path):
    template = "{% for m in messages %}{{ m.content | trim }}{% if 'tool_calls' in m %}!{% endif %};{% endfor %}"
    parts = [{"type": "text", "text": "Hi"}, {"type": "text", "text": "you"}]
    messages = [{"role": "user", "content": parts}, {"role": "assistant", "content": None, "tool_calls": None}]
    assert prompt(write_byte_level(tmp_path), template, messages) == "Hi\nyou;;"
    assert messages[0]["content"] is parts
    with pytest.raises(UnsupportedError, match=r"content\[0\] is of type 'image_url'"):
        prompt(tmp_path, template, [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}])


@pytest.mark.parametrize("write", [write_llama_pieces, write_byte_level])
@pytest.mark.parametrize("listed", [{}, {"chat_control_tokens": ["<other>"]}])
def test_control_tokens_in_messages_stay_text_where_the_checkpoint_says_so(write, listed, tmp_path):
    import transformers

    added = {"318": {"content": "<think>", "special": False}, "319": {"content": "<other>", "special": False}}
    template = CHAT_TEMPLATE + "<think>{{ note }}"
    write(tmp_path, chat_template=template, sanitize_control_tokens=True, added_tokens_decoder=added, **listed)
    ours, theirs = read_tokenizer(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    messages = [{"role": "user", "content": f"a{theirs.eos_token} <think><other>\U000f0000b"}]
    ids = ours.encode_chat(messages, note=theirs.eos_token)
    assert ids.count(ours.eos_id) == 1
    assert ids == theirs.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, note=theirs.eos_token
    )
    assert ours.encode_chat(messages, sanitize_control_tokens=False).count(ours.eos_id) == 2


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
        (CHAT_TEMPLATE, ["Hello"], r"messages\[0\] must be a dict"),
        (CHAT_TEMPLATE, [{"role": "user"}], r"messages\[0\].content"),
        (CHAT_TEMPLATE, [{"role": "user", "content": "\udc80"}], "surrogate"),
    ],
)
def test_errors(template, messages, message, tmp_path):
    with pytest.raises(ArgumentError, match=message):
        prompt(write_byte_level(tmp_path), template, messages)


def test_any_name_can_be_a_template_variable(tmp_path):
    tokenizer = read_tokenizer(write_byte_level(tmp_path, chat_template=CHAT_TEMPLATE))
    assert tokenizer.encode_chat(HELLO, self=1, messages=[], source=2) == tokenizer.encode_chat(HELLO)
