"""Conversations, in OpenAI's shape with plain text for content."""

from collections.abc import Iterable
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


def join_parts(texts: Iterable[str]) -> str:
    """Content that comes in parts, in a dataset or in a request."""
    return "\n".join(texts)


def is_empty_system(role: str, content: str | None) -> bool:
    """Such a message is dropped, from a dataset and from a request."""
    return role in ("system", "developer") and not (content or "").strip()
