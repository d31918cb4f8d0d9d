"""Recognises a conversation by its own text, so that clients need not name it.

A first turn cannot be routed by a hash of its text, or everyone who says "Hi" would meet one model. So each
reply leaves marks, and the next turn, which quotes that reply, gives the same marks again.
"""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from modelyard.chat.messages import Message, message_text

MAX_MESSAGES = 4096


def chat_of(request: Mapping[str, Any]) -> list[Message]:
    """The messages of a request. A prompt to complete counts as the user's."""
    if isinstance(request.get("prompt"), str):
        return [{"role": "user", "content": request["prompt"]}]
    return plain_messages(request.get("messages"))


def plain_messages(messages: object) -> list[Message]:
    """A request's messages with text for content. Whatever is malformed is the endpoint's to refuse."""
    if not isinstance(messages, list) or len(messages) > MAX_MESSAGES:
        return []
    return [_plain(message) for message in messages if isinstance(message, dict)]


def marks_left(scope: str, messages: Sequence[Message], reply: str) -> list[str]:
    """The marks of a reply, surest first: hashes of the whole chat, its last exchange, and the chat before it.

    The second is for a client that trims history or changes its system prompt, and the third for one that
    edits or cuts the reply.
    """
    said = [(message["role"], message_text(message).strip()) for message in messages]
    history, reply = _digest(scope, said), reply.strip()
    return [_digest(history, reply), _digest(scope, said[-1:], reply), history]


def marks_quoted(scope: str, messages: Sequence[Message]) -> list[str]:
    """The marks that the last reply in `messages` left, if it came from here. A first turn has none."""
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "assistant":
            return marks_left(scope, messages[:index], message_text(messages[index]))
    return []


def _plain(message: dict[str, Any]) -> Message:
    role: Any = message.get("role")
    return {"role": "system" if role == "developer" else role, "content": message_text(message)}


def _digest(*parts: object) -> str:
    return hashlib.blake2b(to_json(parts), digest_size=12).hexdigest()
