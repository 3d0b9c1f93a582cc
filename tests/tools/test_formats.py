"""Each shape of format is found by probing, and a reply in it is allowed, read back and rendered again."""

import json
from unittest import mock

import pytest

import unstall
from benchmarks import tool_templates as script
from tests.support.gguf_files import relu_llama, write_gguf
from tests.support.scripts import saying
from tests.support.tool_templates import ASKS_FOR_LIST, END, OPENS_REASONING, TEMPLATES, WITHOUT_TOOLS, tokenizer_with
from tests.tools.talking import ASK, calls_of, reply_saying, spelling, tool, written
from unstall.core.errors import UnstallWarning
from unstall.tools import ToolUse, TurnFormat, definitions, history

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("error")]

TOOLS = [tool(text="string", rows="array", record="object")]
CALL = ("write", {"rows": ["it's", [2, None]], "text": 'Łódź\n"', "record": {"two words": {"a": ["b"]}, "on": True}})


@pytest.mark.parametrize("shape", TEMPLATES)
def test_the_next_prompt_begins_with_the_reply_as_it_was_generated(model_with, shape):
    model = model_with(shape)
    reply = reply_saying(model, written(model, TOOLS, CALL, reasoning_content="Let me see."), tools=TOOLS)
    assert calls_of(reply) == [CALL]
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Done."}
    before = model.tokenize(ASK, tools=TOOLS) + reply.token_ids
    assert model.tokenize([*ASK, reply.message, result], tools=TOOLS)[: len(before)] == before


@pytest.mark.parametrize("shape", TEMPLATES)
def test_text_stays_text(model_with, shape):
    model, text = model_with(shape), '{"a": 1} is < [b], to=c\n'
    reply = reply_saying(model, written(model, TOOLS, content=text), tools=TOOLS)
    assert (reply.text, reply.tool_calls, reply.finish_reason) == (text, [], "stop")


@pytest.mark.parametrize("shape", TEMPLATES)
@pytest.mark.parametrize("answer", ['{"name": "Ann"}', '{"age": 3}'])
def test_an_answer_in_json_and_a_call_are_told_apart(model_with, shape, answer):
    model, options = model_with(shape), {"tools": TOOLS, "json_schema": {"type": "object"}}
    assert reply_saying(model, written(model, TOOLS, content=answer), **options).text == answer
    assert calls_of(reply_saying(model, written(model, TOOLS, CALL), **options)) == [CALL]


def test_an_answer_that_looks_like_a_call_but_breaks_its_schema_is_text(model_with):
    text = '{"name": "write", "parameters": {"text": 5}}'
    reply = reply_saying(model_with("no opener"), text, tools=TOOLS, json_schema={"type": "object"})
    assert (reply.text, reply.tool_calls) == (text, [])


def test_a_recipient_may_be_named_after_the_channel(model_with):
    reasoning = "<|lane|>analysis<|says|>Hm.<|more|><|turn|>assistant"
    text = reasoning + '<|lane|>commentary to=functions.write json<|says|>{"text": "a"}'
    reply = reply_saying(model_with("channels"), text, tools=TOOLS)
    assert (reply.reasoning, calls_of(reply)) == ("Hm.", [("write", {"text": "a"})])


def test_a_template_that_escapes_its_own_strings_is_followed(model_with):
    model = model_with(TEMPLATES["python"].replace("'{{ value }}'", "{{ value | tojson }}"))
    assert calls_of(reply_saying(model, written(model, TOOLS, CALL), tools=TOOLS)) == [CALL]


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (WITHOUT_TOOLS, "has no place for tools"),
        ("{{ tools | tojson }}" + WITHOUT_TOOLS, "does not write tool calls out"),
        (TEMPLATES["tagged"].replace("value if value", "value | trim if value"), "cannot be read back unchanged"),
    ],
    ids=["no tools", "no calls", "loses white space"],
)
def test_a_format_that_cannot_be_followed_warns_and_the_fixed_one_is_taught(model_with, template, cause):
    model, text = model_with(template), '<tool_call>[{"name": "write", "arguments": {"text": " a"}}]</tool_call>'
    with pytest.warns(UnstallWarning, match=cause):
        reply, prompt = reply_saying(model, text, tools=TOOLS), spelling(model, model.tokenize(ASK, tools=TOOLS))
    assert calls_of(reply) == [("write", {"text": " a"})] and "<tool_call>[" in prompt and '"rows"' in prompt


def test_a_template_that_only_asks_for_a_list_of_calls_is_followed(model_with):
    model, text = (
        model_with(ASKS_FOR_LIST),
        "<|calls|>" + json.dumps([{"name": "write", "arguments": {"text": "a"}}] * 2),
    )
    reply = reply_saying(model, text, tools=TOOLS)
    assert (reply.text, calls_of(reply)) == ("", [("write", {"text": "a"})] * 2)
    results = [{"role": "tool", "tool_call_id": call.id, "content": "Done."} for call in reply.tool_calls]
    before = model.tokenize(ASK, tools=TOOLS) + reply.token_ids
    assert model.tokenize([*ASK, reply.message, *results], tools=TOOLS)[: len(before)] == before


@pytest.mark.parametrize(
    ("lead", "options"), [("", {}), ("Sure.", {}), ("", {"tool_choice": "required"}), ("", {"json_schema": {}})]
)
def test_the_marker_that_it_asks_for_may_come_without_its_bars(model_with, lead, options):
    text = lead + '<calls>[{"name": "write", "arguments": {"text": "a"}}, {"name": "write", "arguments": {}}]'
    reply = reply_saying(model_with(ASKS_FOR_LIST), text, tools=TOOLS, **options)
    assert (reply.text, calls_of(reply)) == (lead, [("write", {"text": "a"}), ("write", {})])


def test_a_required_call_in_the_fixed_format_may_open_as_one_action(model_with):
    text = 'Action:\n{\n  "name": "write",\n  "arguments": {"text": "a"}}, {"name": "write", "arguments": {}}'
    model = model_with(WITHOUT_TOOLS)
    with pytest.warns(UnstallWarning, match="no place for tools"), saying(model, text):
        reply = model.generate(ASK, tools=TOOLS, tool_choice="required")
    assert (reply.text, calls_of(reply), reply.finish_reason) == ("", [("write", {"text": "a"})], "tool_calls")


def test_calls_are_spread_over_turns_where_a_template_writes_only_one(model_with):
    model = model_with("no opener")
    calls = [{"id": key, "name": "write", "arguments": {"text": f"ask {key}"}} for key in "ab"]
    results = [{"role": "tool", "tool_call_id": key, "content": f"got {key}"} for key in "ab"]
    prompt = spelling(model, model.tokenize([*ASK, {"role": "assistant", "tool_calls": calls}, *results], tools=TOOLS))
    assert prompt.index("ask a") < prompt.index("got a") < prompt.index("ask b") < prompt.index("got b")


def test_a_late_system_message_that_the_template_refuses_joins_the_users(model_with):
    refusal = "{% if 'system' in messages[1:] | map(attribute='role') | list %}{{ raise_exception('Late') }}{% endif %}"
    model = model_with(refusal + TEMPLATES["json"])
    chat = [*ASK, {"role": "assistant", "content": "Hi"}, {"role": "system", "content": "Be brief."}, *ASK]
    assert "user\nBe brief.\n\nHello" in spelling(model, model.tokenize(chat, tools=TOOLS))


@pytest.mark.parametrize(
    ("begun", "said", "expected"),
    [("<think>\nLet me", "see.\n</think>\n\nNo.", ("see.", "No.")), ("I say", " no.", (None, " no."))],
)
def test_a_begun_reply_goes_on_from_where_it_stands(model_with, begun, said, expected):
    chat = [{"role": "user", "content": "What is <think>?"}, {"role": "assistant", "content": begun}]
    options = {"tools": TOOLS, "chat_template_kwargs": {"continue_final_message": True}}
    reply = reply_saying(model_with(OPENS_REASONING), said, chat, **options)
    assert (reply.reasoning, reply.text) == expected


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("template", "line"),
    [
        ("tagged", "the template's own, tagged: <tool_call> <function=NAME"),
        (WITHOUT_TOOLS, "a fixed format, as the template has no place for tools"),
    ],
    ids=["own", "fixed"],
)
def test_the_doctor_says_which_format_was_found(model_with, template, line):
    report = unstall.diagnose(model_with(template), max_new_tokens=8)
    assert f"Tool calls: {line}" in str(report) and report.to_dict()["model"]["tool_format"] == line


def test_the_script_counts_the_templates_of_a_folder(tmp_path, capsys):
    lossy = TEMPLATES["tagged"].replace("value if value", "value | trim if value")
    for name, source in {"good": TEMPLATES["json"], "lossy": lossy, "plain": WITHOUT_TOOLS}.items():
        (tmp_path / f"{name}.jinja").write_text(source)
    script.main([str(tmp_path)])
    assert "1 of the 2 templates" in capsys.readouterr().out


def test_a_gguf_files_own_template_is_probed(tmp_path):
    """Its vocabulary is SentencePiece's, which spells a space and most characters differently."""
    contents = relu_llama(context=2048)
    template = TEMPLATES["tagged"].replace(END, "</s>").replace("<|turn|>", "<s>")
    contents.settings["tokenizer.chat_template"] = template
    text = "So.\n<tool_call>\n<function=write>\n<parameter=text>\n Łódź\n</parameter>\n</function>\n</tool_call>"
    path = write_gguf(tmp_path / "model.gguf", contents)
    with unstall.load(path, device="cpu", threads=1) as model, saying(model, text):
        reply = model.generate(ASK, tools=TOOLS, max_new_tokens=200)
    assert (reply.text, calls_of(reply)) == ("So.", [("write", {"text": " Łódź"})])


@pytest.mark.parametrize(
    ("usual", "fussy"),
    [
        ("{% if message.tool_calls %}", "{% if message.tool_calls and not message.content %}"),
        ("in messages %}", "in messages if message.role != 'system' or messages[-1].role == 'user' %}"),
    ],
    ids=["drops calls after text", "drops the system prompt after a result"],
)
def test_history_keeps_what_a_template_would_drop(model_with, usual, fussy):
    calling = {"role": "assistant", "content": "So.", "tool_calls": [{"name": "write", "arguments": {"text": "Oslo"}}]}
    chat = [{"role": "system", "content": "Be brief."}, *ASK, calling, {"role": "tool", "content": "Done."}]
    model = model_with(TEMPLATES["list"].replace(usual, fussy))
    prompt = spelling(model, model.tokenize(chat, tools=TOOLS))
    assert "Be brief." in prompt and "Oslo" in prompt


CALLING = {"role": "assistant", "tool_calls": [{"function": {"name": "write", "arguments": {"text": "Oslo"}}}]}
RESULT = {"role": "tool", "content": "Done."}


@pytest.mark.parametrize(
    ("writing", "schema", "shown"),
    [
        ("': ' + field.description", {"type": "string"}, "text: ;"),
        ("': ' + field.type if field.type is defined", {"type": ["string", "null"]}, "text;"),
        ("field.additionalProperties.type | default", {"type": "object"}, "text;"),
        ("field.description + field.default | default", {"type": "integer", "default": 1}, "text(default: 1);"),
        ("'description' in field", True, "textTrue;"),
    ],
    ids=["description", "two types", "object", "default", "anything"],
)
def test_a_schema_that_a_template_raises_on_is_reworded(model_with, writing, schema, shown):
    fields = "{% for key, field in each.function.parameters.properties.items() %}{{ key }}{{ " + writing + " }};"
    listing = "{% for each in tools %}{{ each.function.name }} " + fields + "{% endfor %}{% endfor %}"
    listing = listing.replace("{{ field.additional", "{{ '' if field.type != 'object' else field.additional")
    model = model_with(TEMPLATES["json"].replace("{{ tools | tojson }}", listing))
    assert shown in spelling(model, model.tokenize(ASK, tools=[tool(text=schema)]))


def test_past_calls_render_without_tools_where_the_template_needs_a_list(model_with):
    model = model_with("{% for each in tools %}{% endfor %}" + TEMPLATES["json"])
    assert '{"text": "Oslo"}' in spelling(model, model.tokenize([*ASK, CALLING, RESULT]))


def test_past_calls_take_the_template_for_tools_where_the_usual_one_drops_them():
    tokenizer = tokenizer_with(WITHOUT_TOOLS)
    tokenizer.templates.sources["tool_use"] = TEMPLATES["json"]
    chat, variables = TurnFormat(tokenizer, frozenset([0])).for_template([*ASK, CALLING, RESULT], ToolUse())
    assert '{"text": "Oslo"}' in tokenizer.render_chat(chat, **variables)


def test_calls_written_for_the_template_are_left_alone_when_tools_are_not_mentioned(model_with):
    model = model_with(TEMPLATES["tagged"].replace("{{ tools | tojson }}", ""))
    chat = [*ASK, CALLING, RESULT | {"tool_call_id": "its own"}]
    assert "<parameter=text>\nOslo" in spelling(model, model.tokenize(chat))
    with pytest.raises(unstall.UnstallError, match="its own"):
        model.tokenize(chat, tools=[])


def test_the_users_words_join_a_result_where_roles_must_alternate(model_with):
    check = "{% if message.role == 'user' and loop.previtem and loop.previtem.role in ('user', 'tool') %}"
    refusal = "{% for message in messages %}" + check + "{{ raise_exception('Alternate') }}{% endif %}{% endfor %}"
    model = model_with(refusal + TEMPLATES["json"])
    prompt = spelling(model, model.tokenize([*ASK, *ASK, CALLING, RESULT, *ASK], tools=TOOLS))
    assert "user\nHello\n\nHello" in prompt and "tool\nDone.\n\nHello" in prompt


@pytest.mark.parametrize("data", [22.5, {"sky": "grå"}, [{"type": "article", "title": "A"}], []])
def test_a_result_that_is_data_is_shown_as_json(model_with, data):
    model = model_with("json")
    prompt = spelling(model, model.tokenize([*ASK, CALLING, RESULT | {"content": data}], tools=TOOLS))
    assert f"tool\n{json.dumps(data, ensure_ascii=False)}{END}" in prompt


def test_very_many_calls_in_one_message_are_refused_with_few_of_them_read(model_with):
    chat = [*ASK, CALLING | {"tool_calls": CALLING["tool_calls"] * 100_000}]
    reading = mock.patch.object(history, "_read_call", wraps=history._read_call)
    with reading as read, pytest.raises(unstall.UnstallError, match="no room in the context"):
        model_with("json").generate(chat, tools=TOOLS)
    assert read.call_count < 4000


@pytest.mark.parametrize(("count", "cause"), [(100, "no room in the context"), (400, "for all tools together")])
def test_tools_that_cannot_fit_are_refused_before_any_is_compiled(model_with, monkeypatch, count, cause):
    monkeypatch.setattr(definitions, "enforceable", None)
    tools = [tool(f"t{number}", **{f"p{key}": "string" for key in range(100)}) for number in range(count)]
    with pytest.raises(unstall.UnstallError, match=cause):
        model_with("json").generate(ASK, tools=tools)
