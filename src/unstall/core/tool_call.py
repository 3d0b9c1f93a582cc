"""A model's call of a tool."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    id: str  # for the `tool_call_id` of the message that gives its result
    name: str
    arguments: dict[str, Any]
