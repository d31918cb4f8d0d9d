"""Conversations, in OpenAI's shape with plain text for content."""

from typing import Any, Literal, NotRequired, TypedDict

Role = Literal["system", "user", "assistant", "tool"]
Tool = dict[str, Any]
"""`{"type": "function", "function": {"name", "description", "parameters"}}`"""


class FunctionCall(TypedDict):
    name: str
    arguments: str
    """JSON text."""


class ToolCall(TypedDict):
    id: NotRequired[str]
    type: Literal["function"]
    function: FunctionCall


class Message(TypedDict):
    role: Role
    content: str
    name: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]
