"""A model's call of a tool."""

from typing import Any

from unstall.core.frozen import frozen


@frozen
class ToolCall:
    id: str  # for the `tool_call_id` of the message that gives its result
    name: str
    arguments: dict[str, Any]
