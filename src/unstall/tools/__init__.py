"""Tool calls and reasoning, in whatever format a model's chat template writes them.

The template is probed once for its `Format`. From that come a grammar, which lets the model write only valid calls,
and a parser, which reads them back.
"""

from unstall.core.tool_call import ToolCall
from unstall.tools.budget import ReasoningBudget
from unstall.tools.definitions import Tool, ToolUse, read_tool_use, read_tools
from unstall.tools.history import assistant_message
from unstall.tools.parser import ReplyParser
from unstall.tools.splitter import Delta
from unstall.tools.turn import Turn, TurnFormat

__all__ = [
    "Delta",
    "ReasoningBudget",
    "ReplyParser",
    "Tool",
    "ToolCall",
    "ToolUse",
    "Turn",
    "TurnFormat",
    "assistant_message",
    "read_tool_use",
    "read_tools",
]
