"""Conversations, in OpenAI's shape."""

from collections.abc import Iterable, Mapping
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


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


Part = TextPart
"""A piece of a message's content. Each kind of part is told by its `type`."""


class Message(TypedDict):
    role: Role
    content: str | list[Part]
    """Read its text with `message_text`."""
    reasoning_content: NotRequired[str]
    """What the assistant thinks before it replies, without any tags."""
    weight: NotRequired[Literal[0]]
    """Marks an assistant turn as context only, which is not trained."""
    name: NotRequired[str]
    """The speaker's name, or in a tool's turn, the function's."""
    tool_calls: NotRequired[list[ToolCall]]
    tool_call_id: NotRequired[str]


def message_text(message: Mapping[str, Any]) -> str:
    """The text that a message says, or refuses with, but not its reasoning, its calls or parts of any other kind.

    It also takes a message that nothing has checked yet, such as a caller's or a hosted model's.
    """
    content = message.get("content") or message.get("refusal")
    if isinstance(content, list):
        parts = (part for part in content if isinstance(part, dict) and part.get("type") == "text")
        return join_parts(part["text"] for part in parts if isinstance(part.get("text"), str))
    return content if isinstance(content, str) else ""


def join_parts(texts: Iterable[str]) -> str:
    """Join the text parts of a message's content, alike for a dataset and for a request."""
    return "\n".join(texts)


def is_empty_system(message: Mapping[str, Any]) -> bool:
    """Whether a message is a blank system prompt, which datasets and requests both drop."""
    return message.get("role") in ("system", "developer") and not message_text(message).strip()
