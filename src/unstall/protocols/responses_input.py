"""The tools and the items of history in a request to /v1/responses."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from unstall.core.json_text import parse_json
from unstall.protocols.body import MAX_DEPTH, Fields, Items, ProvidersTool, by_type, must_be, text_as_list, wrong
from unstall.protocols.conversation import Conversation, function_tool
from unstall.protocols.openai import role_of

# A custom tool takes free text. The model sees a function with this one argument.
CUSTOM_ARGUMENT = "input"


class FunctionTool(Fields):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def for_model(self, shown_name: str) -> dict[str, Any]:
        return function_tool(shown_name, self.description, self.parameters, self.strict)


class CustomFormat(Fields):
    definition: str = ""  # a grammar


class CustomTool(Fields):
    name: str
    description: str = ""
    format: CustomFormat = CustomFormat()

    def for_model(self, shown_name: str) -> dict[str, Any]:
        text = {"type": "string"}
        if self.format.definition:
            text["description"] = f"Text that follows this grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: text}, "required": [CUSTOM_ARGUMENT]}
        return function_tool(shown_name, self.description, parameters | {"additionalProperties": False}, strict=False)


_CLIENT_TOOLS: dict[str, type[Fields]] = {"function": FunctionTool, "custom": CustomTool}
ClientTool = FunctionTool | CustomTool


class Namespace(Fields):
    name: str
    tools: Items[Annotated[ClientTool, by_type(_CLIENT_TOOLS)]]


class HostedTool(ProvidersTool):
    function_shape = '{"type": "function", "name": ..., "parameters": ...}'


Tool = Annotated[
    ClientTool | Namespace | HostedTool, by_type({**_CLIENT_TOOLS, "namespace": Namespace}, other=HostedTool)
]


class Offered(NamedTuple):
    """A tool that the model may call."""

    namespace: str
    tool: ClientTool


class Named(Fields):
    name: str = ""  # a hosted tool has none
    namespace: str = ""


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[Named]


class Mode(Fields):
    type: Literal["auto", "required", "none"]


_CHOICES = {"function": Named, "custom": Named, "allowed_tools": AllowedTools}
Choice = Annotated[
    Mode | Named | AllowedTools,
    by_type({**dict.fromkeys(("auto", "required", "none"), Mode), **_CHOICES}),
    BeforeValidator(lambda given: {"type": given} if isinstance(given, str) else given),
]


class Text(Fields):
    text: str


class Refusal(Fields):
    text: str = Field(alias="refusal")


_PARTS = {**dict.fromkeys(("input_text", "output_text", "text"), Text), "refusal": Refusal}
Content = Annotated[
    Items[Annotated[Text | Refusal, by_type(_PARTS)]], text_as_list, must_be("a string or a list of text parts")
]


class MessageItem(Fields):
    role: Annotated[str, role_of("system", "developer", "user", "assistant")]
    content: Content

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_text(self.role, _joined(self.content))


class ReasoningItem(Fields):
    content: Items[Text] = Field(default_factory=list)
    summary: Items[Text] = Field(default_factory=list)

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_reasoning(_joined(self.content or self.summary))


def _parsed(arguments: Any) -> Any:
    return parse_json("arguments", arguments or "{}", MAX_DEPTH) if isinstance(arguments, str) else arguments


class FunctionCallItem(Fields):
    call_id: str
    name: str
    namespace: str = ""
    arguments: Annotated[dict[str, Any], BeforeValidator(_parsed), must_be("the text of a JSON object")]

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_call(self.call_id, flat_name(self.namespace, self.name), self.arguments)


class CustomCallItem(Fields):
    call_id: str
    name: str
    namespace: str = ""
    input: str

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_call(self.call_id, flat_name(self.namespace, self.name), {CUSTOM_ARGUMENT: self.input})


class OutputItem(Fields):
    call_id: str
    output: Content

    def add_to(self, conversation: Conversation) -> None:
        conversation.add_result(self.call_id, _joined(self.output))


class AddedTools(Fields):
    tools: Items[Tool]

    def add_to(self, conversation: Conversation) -> None:
        """Chat templates take tools apart from the messages."""


class Reference(Fields):
    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, given: Any) -> Any:
        raise wrong("refers to a stored item, and this server stores nothing. Set store to false, and send it whole.")


_ITEMS: dict[str, type[Fields]] = {
    "message": MessageItem,
    "reasoning": ReasoningItem,
    "function_call": FunctionCallItem,
    "function_call_output": OutputItem,
    "custom_tool_call": CustomCallItem,
    "custom_tool_call_output": OutputItem,
    "additional_tools": AddedTools,
    "item_reference": Reference,
}
Item = Annotated[
    MessageItem | ReasoningItem | FunctionCallItem | CustomCallItem | OutputItem | AddedTools,
    by_type(_ITEMS, default="message"),
]
Input = Annotated[
    Items[Item],
    Field(min_length=1),
    BeforeValidator(lambda given: [{"role": "user", "content": given}] if isinstance(given, str) else given),
    must_be("a string or a list of one or more items"),
]


def _joined(parts: list[Text] | list[Text | Refusal]) -> str:
    return "\n".join(part.text for part in parts)


def flat_name(namespace: str, name: str) -> str:
    """Chat templates know no namespaces."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
