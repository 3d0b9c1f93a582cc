"""Scripted replies, through the public API."""

from tests.support.scripts import saying
from tests.support.tool_templates import END
from unstall.model import runtime_of

ASK = [{"role": "user", "content": "Hello"}]


def tool(name="write", required=(), **properties):
    """A property is a schema, or the name of a type."""
    schemas = {key: {"type": value} if isinstance(value, str) else value for key, value in properties.items()}
    parameters = {"type": "object", "properties": schemas, "required": list(required)}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def written(model, tools, *calls, **fields):
    """The turn that the model's own template writes for these (name, arguments)."""
    listed = [{"id": f"call{index:05}", "name": name, "arguments": given} for index, (name, given) in enumerate(calls)]
    chat = [*ASK, {"role": "assistant", "tool_calls": listed, **fields}]
    whole = model.tokenize(chat, tools=tools, chat_template_kwargs={"add_generation_prompt": False})
    return spelling(model, whole[len(model.tokenize(ASK, tools=tools)) :]).removesuffix(END)


def spelling(model, tokens):
    return b"".join(map(runtime_of(model).prompter.tokenizer.token_bytes, tokens)).decode(errors="replace")


def reply_saying(model, text, messages=ASK, **options):
    """The grammar must allow all of `text`, and streaming must give the same reply."""
    options.setdefault("max_new_tokens", len(text.encode()) + 1)
    with saying(model, text):
        reply, chunks = model.generate(messages, **options), list(model.stream(messages, **options))
    said = spelling(model, reply.token_ids)
    assert text.startswith(said) if reply.finish_reason == "length" else said.removesuffix(END) == text
    assert "".join(chunk.text for chunk in chunks) == reply.text
    assert "".join(chunk.reasoning for chunk in chunks) == (reply.reasoning or "")
    assert calls_of(*chunks) == calls_of(reply)
    return reply


def calls_of(*replies):
    return [(call.name, call.arguments) for reply in replies for call in reply.tool_calls]
