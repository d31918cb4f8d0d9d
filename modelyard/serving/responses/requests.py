"""Rewrites the body of a request for a response as that of a chat."""

from typing import Any

from modelyard.chat.messages import join_parts
from modelyard.serving.api_errors import ApiError
from modelyard.serving.transport import Json

_STATEFUL = ("previous_response_id", "conversation", "background", "prompt")
_REWRITTEN = {
    *("input", "instructions", "tools", "tool_choice", "text", "include", "max_output_tokens"),
    *("stream_options", "reasoning", "truncation", "max_tool_calls", *_STATEFUL),
}


def as_chat(body: Json) -> Json:
    """Fields that both APIs share are passed on, so the chat's own rules refuse what is wrong with them."""
    for name in filter(body.get, _STATEFUL):
        message = f"'{name}' needs stored state, and none is kept. Send the whole conversation in 'input'."
        raise ApiError(400, message, param=name, code="unsupported_parameter")
    system = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    chat = {
        "messages": system + _messages(body.get("input")),
        "tools": [_nested(tool, "function", "tools") for tool in _listed(body, "tools")] or None,
        "tool_choice": _nested(body.get("tool_choice"), "function", "tool_choice"),
        "response_format": _response_format(body.get("text")),
        "max_tokens": body.get("max_output_tokens"),
        "logprobs": "message.output_text.logprobs" in _listed(body, "include") or None,
        "stream_options": {"include_usage": True} if body.get("stream") else None,
    }
    shared = {name: value for name, value in body.items() if name not in _REWRITTEN}
    return shared | {name: value for name, value in chat.items() if value is not None}


def _messages(items: Any) -> list[Json]:
    messages: list[Json] = []

    def reply(lacking: str) -> Json:
        """The assistant's message that the next item adds to: its reasoning, text and calls come as items."""
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(lacking):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for place, item in enumerate(items if isinstance(items, list) else [{"role": "user", "content": items}]):
        match item:
            case {"type": "function_call", "call_id": id, "name": name, "arguments": arguments}:
                call = {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
                reply("").setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": id, "content": _text(output)})
            case {"type": "reasoning"}:
                reply("content")["reasoning_content"] = _text(
                    item.get("content") or item.get("summary") or ""
                )
            case {"role": "assistant", "content": content}:
                reply("content")["content"] = _text(content)
            case {"role": role, "content": content}:
                messages.append({"role": role, "content": _text(content)})
            case _:
                raise _refusal("input", f"item {place} is no message, function call, output or reasoning.")
    return messages


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        texts = [part.get("text", part.get("refusal")) for part in content]
        if all(isinstance(text, str) for text in texts):
            return join_parts(texts)
    raise _refusal("input", "must be text, or a list of items whose content is text.")


def _response_format(text: Any) -> Any:
    match text:
        case {"format": {"type": "json_schema"} as given}:
            return _nested(given, "json_schema", "text")
        case {"format": given}:
            return given
    return None


def _nested(value: Any, kind: str, field: str) -> Any:
    """Chats have `{"type": KIND, KIND: {...}}` where responses have it all in one object."""
    if not isinstance(value, dict):
        return value
    if value.get("type") != kind:
        raise _refusal(field, f"only the type '{kind}' is supported, got {value.get('type')!r:.40}.")
    return {
        "type": kind,
        kind: {name: part for name, part in value.items() if name != "type" and part is not None},
    }


def _listed(body: Json, field: str) -> list[Any]:
    if not isinstance(value := body.get(field) or [], list):
        raise _refusal(field, "must be a list.")
    return value


def _refusal(field: str, problem: str) -> ApiError:
    return ApiError(400, f"{field}: {problem}", param=field, code="invalid_parameter")
