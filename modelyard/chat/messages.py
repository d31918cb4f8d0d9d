"""Conversations, in OpenAI's shape."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NotRequired, TypedDict

Role = Literal["system", "user", "assistant", "tool"]
Tool = dict[str, Any]
"""`{"type": "function", "function": {"name", "description", "parameters"}}`"""

_NORMAL_FINISH_REASONS = (
    *("stop", "tool_calls", "function_call", "end_turn"),
    *("stop_sequence", "tool_use", "eos", "completed", "eos_token"),
)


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


class PictureUrl(TypedDict):
    url: str
    """A `data:` URL on the wire, and `picture:SHA256` in anything that is stored."""


class PicturePart(TypedDict):
    type: Literal["image_url"]
    image_url: PictureUrl


Part = TextPart | PicturePart
"""A part of a message's content. Its `type` says which kind of part it is."""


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
    """A message's text or refusal, without its reasoning, its tool calls or parts that are not text.

    It also accepts a message that has not been validated, such as a caller's or a hosted model's.
    """
    content = message.get("content") or message.get("refusal")
    if isinstance(content, list):
        parts = (part for part in content if isinstance(part, dict) and part.get("type") == "text")
        return join_parts(part["text"] for part in parts if isinstance(part.get("text"), str))
    return content if isinstance(content, str) else ""


def ended_by_itself(finish_reason: object) -> bool:
    """Whether the model ended its reply, rather than a limit, a filter or an error. Some APIs give no reason."""
    return not finish_reason or str(finish_reason).lower() in _NORMAL_FINISH_REASONS


def join_parts(texts: Iterable[str]) -> str:
    """Join the text parts of a message's content, in the same way for datasets and requests."""
    return "\n".join(texts)


def is_empty_system(message: Mapping[str, Any]) -> bool:
    """Whether a message is a blank system prompt, which datasets and requests both drop."""
    return message.get("role") in ("system", "developer") and not message_text(message).strip()
