"""gpt-oss's channels: what its models write, beyond what a template shows."""

import json

import pytest

import unstall
from tests.server.harness import CHAT, prompts_of, serving
from tests.server.tiny import ROWS, write_tiny_model
from tests.support.scripts import saying
from tests.support.tokenizers import byte_level
from tests.tools.talking import ASK, calls_of, spelling, tool
from unstall.cli.terminal import show
from unstall.server import create_app

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("error::unstall.core.errors.UnstallWarning")]

SPECIAL = ("<|return|>", "<|call|>", "<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>")
TEMPLATE = (
    "<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}{{ tools | tojson }}<|end|>"
    "{% for message in messages %}<|start|>{{ message.role }}"
    "{% if message.role != 'assistant' %}<|message|>{{ message.content }}<|end|>{% continue %}{% endif %}"
    "{% set thoughts = message.thinking or (message.tool_calls and message.content) %}"
    "{% if thoughts %}<|channel|>analysis<|message|>{{ thoughts }}<|end|><|start|>assistant{% endif %}"
    "{% if message.tool_calls %}{% set call = message.tool_calls[0].function %}"
    " to=functions.{{ call.name }}<|channel|>commentary json<|message|>{{ call.arguments | tojson }}<|call|>"
    "{% else %}<|channel|>final<|message|>{{ message.content }}{{ '<|return|>' if loop.last else '<|end|>' }}"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
TOOLS = [tool(text="string")]
NEXT = "<|end|><|start|>assistant"
THINKS = f"<|channel|>analysis<|message|>Hm.{NEXT}"
SAYS = f"<|channel|>commentary<|message|>I will.{NEXT}"
ANSWERS = "<|channel|>final<|message|>Yes.<|return|>"
CALLS = '<|channel|>commentary to=functions.write <|constrain|>json<|message|>{"text": "a"}<|call|>'
CALL = ("write", {"text": "a"})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, pipeline = write_tiny_model(tmp_path_factory.mktemp("channels"), context=4096), byte_level(SPECIAL)
    assert pipeline.get_vocab_size() <= ROWS
    pipeline.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": SPECIAL[0]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    ends = [pipeline.token_to_id(token) for token in SPECIAL[:2]]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    config = json.loads((folder / "config.json").read_text()) | {"bos_token_id": None, "eos_token_id": ends[0]}
    (folder / "config.json").write_text(json.dumps(config))
    with unstall.load(folder, device="cpu", threads=1, chat_template=TEMPLATE) as model:
        yield model


def reply_to(model, text, messages=ASK, **options):
    """The grammar must allow all of `text`, and streaming must give the same reply."""
    options["max_new_tokens"] = len(text)
    with saying(model, text):
        reply, chunks = model.generate(messages, **options), list(model.stream(messages, **options))
    assert spelling(model, reply.token_ids) == text
    assert "".join(chunk.text for chunk in chunks) == reply.text
    assert "".join(chunk.reasoning for chunk in chunks) == (reply.reasoning or "")
    assert calls_of(*chunks) == calls_of(reply)
    return reply


@pytest.mark.parametrize(
    ("text", "reasoning", "answer"),
    [
        (THINKS + ANSWERS, "Hm.", "Yes."),
        (ANSWERS, None, "Yes."),
        (THINKS + THINKS + ANSWERS, "Hm.\n\nHm.", "Yes."),
        (THINKS + SAYS + ANSWERS, "Hm.", "I will.\n\nYes."),
        (THINKS + "<|channel|>final <|constrain|>json<|message|>{}<|return|>", "Hm.", "{}"),
        (THINKS + " to=python<|channel|>analysis code<|message|>1 + 1<|call|>", "Hm.\n\n1 + 1", ""),
        (CALLS, '{"text": "a"}', ""),
    ],
    ids=["usual", "no reasoning", "reasons twice", "preamble", "typed", "built-in tool", "tool not offered"],
)
def test_a_chat_is_split_without_being_asked(model, text, reasoning, answer):
    reply = reply_to(model, text)
    assert (reply.reasoning, reply.text, reply.finish_reason) == (reasoning, answer, "stop")


def test_a_reply_stays_whole_when_asked_and_for_a_plain_prompt(model):
    whole = "analysisHm.assistantfinalYes."
    assert reply_to(model, THINKS + ANSWERS, split_reasoning=False).text == whole
    assert reply_to(model, THINKS + ANSWERS, "<|start|>assistant").text == whole


@pytest.mark.parametrize(
    ("text", "answer", "calls"),
    [
        (CALLS, "", [CALL]),
        (SAYS + CALLS, "I will.", [CALL]),
        (SAYS + ' to=functions.write<|channel|>commentary json<|message|>{"text": "a"}<|call|>', "I will.", [CALL]),
        (SAYS + ANSWERS, "I will.\n\nYes.", []),
        (ANSWERS, "Yes.", []),
    ],
    ids=["call", "preamble", "recipient first", "preamble and answer", "answer"],
)
def test_with_tools(model, text, answer, calls):
    reply = reply_to(model, THINKS + text, tools=TOOLS)
    assert (reply.reasoning, reply.text, calls_of(reply)) == ("Hm.", answer, calls)
    assert reply.finish_reason == ("tool_calls" if calls else "stop")


def test_a_call_goes_back_with_its_reasoning(model):
    reply = reply_to(model, THINKS + SAYS + CALLS, tools=TOOLS, tool_choice="auto")
    result = {"role": "tool", "tool_call_id": reply.tool_calls[0].id, "content": "Done."}
    prompt = spelling(model, model.tokenize([*ASK, reply.message, result], tools=TOOLS))
    assert THINKS + " to=functions.write" in prompt and prompt.endswith(NEXT)


def test_a_schema_binds_only_the_final_channel(model):
    reply = reply_to(model, THINKS + '<|channel|>final<|message|>{"a": 1}<|return|>', json_schema={"type": "object"})
    assert (reply.reasoning, reply.text) == ("Hm.", '{"a": 1}')


def test_a_row_with_no_token_is_not_taken_for_a_special_one(model):
    reply = model.generate(ASK, tools=TOOLS, logit_bias={ROWS - 1: 100}, max_new_tokens=4)
    assert ROWS - 1 not in reply.token_ids


def test_reasoning_that_was_cut_off_cannot_start_again(model):
    with saying(model, "<|channel|>analysis<|message|>" + NEXT + THINKS):
        reply = model.generate(ASK, max_reasoning_tokens=0, max_new_tokens=60)
    assert reply.reasoning is None and NEXT + "<|channel|>final<|message|>" in spelling(model, reply.token_ids)


def test_a_terminal_shows_the_reasoning_apart(model, capsys):
    with saying(model, THINKS + ANSWERS):
        show(model.stream(ASK))
    assert capsys.readouterr() == ("Yes.\n", "Hm.\n\n")


def test_the_server_splits_a_chat_and_passes_the_effort_on(model):
    with serving(create_app(model)) as server, server.openai() as client:
        create = client.chat.completions.create
        with saying(model, THINKS + ANSWERS):
            message = server.ask(CHAT, {"messages": ASK})[1]["choices"][0]["message"]
            assert (message["reasoning_content"], message["content"]) == ("Hm.", "Yes.")
            deltas = [chunk.choices[0].delta for chunk in create(model="any", messages=ASK, stream=True)]
            assert "".join(delta.content or "" for delta in deltas) == "Yes."
            assert "".join(getattr(delta, "reasoning_content", "") for delta in deltas) == "Hm."
        with saying(model, THINKS + CALLS), prompts_of(model) as prompts:
            (choice,) = create(model="any", messages=ASK, tools=TOOLS, reasoning_effort="high").choices
        assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("tool_calls", "write")
        assert "Reasoning: high" in prompts[0]
