"""Converts conversations, in the many forms that datasets store them in, to messages."""

import re
from collections.abc import Mapping
from typing import Any

from modelyard.chat.messages import (
    Message,
    Role,
    Tool,
    ended_by_itself,
    is_empty_system,
    join_parts,
    message_text,
)
from modelyard.datasets.content import (
    MEDIA_KEY,
    PICTURE_COLUMNS,
    Content,
    addresses_of,
    are_calls,
    content_of,
    is_picture_part,
    media_error,
    reasoning_of,
    result_of,
    take_loss_flags,
    tool_calls_of,
    tools_of,
)
from modelyard.datasets.values import (
    BadRecordError,
    Extras,
    LeftOutError,
    is_blank,
    parsed,
    structured,
    text_of,
)

UNFINISHED = "their logged reply failed, or did not end by itself."
_CALL_ROLES = ("function_call", "tool_call")
_ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(
        ("assistant", "gpt", "chatgpt", "bot", "chatbot", "model", "ai", "bing", "bard"), "assistant"
    ),
    **dict.fromkeys(_CALL_ROLES, "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython"), "tool"),
    **dict.fromkeys(("function_response", "tool_response", "function_call_output"), "tool"),
}
_ROLE_KEYS = ("role", "from", "speaker", "author", "type")
_CONTENT_KEYS = ("content", "value", "text", "parts", "output")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MESSAGES_IN_A_CELL = re.compile(
    r"""\s*\[?\s*\{\s*(?=["'](role|from|content|value)["'])"""
    r""".*?["'](role|from)["']\s*:\s*["'](system|user|human|assistant|gpt)["']""",
    re.DOTALL,
)
_TRANSCRIPT_TURN = re.compile(r"(?:^\s*|\n\n)(Human|Assistant): ?")
_PROMPT_TURN = re.compile(r"(?:^\s*|(?<!\n)\n+)(Human|User|Assistant): ?")
_TAGGED = {
    tag: re.compile(rf"<{tag}>((?:(?!</?{tag}>).)*+)</{tag}>", re.DOTALL)
    for tag in ("tools", "tool_call", "tool_response")
}
_RESPONSE_IN_A_CELL = re.compile(r"""\s*\{.*?["'](choices|candidates|stop_reason|object)["']""", re.DOTALL)
_JSON_OR_LABEL = re.compile(
    r"(?s:(?:```json\s*)?[\[{].*[\]}](?:\s*```)?)"
    r"|\S{1,60}+(?: \S{1,60}+){0,4}(?<![.!?\u3002\uff01\uff1f])|\w{1,30}\."
)


def is_message(fields: Mapping[str, Any]) -> bool:
    """Whether a record is a single turn of a conversation."""
    return any(str(fields.get(key)).strip().lower() in _ROLES for key in ("role", "from", "speaker"))


def is_trained(turn: Message) -> bool:
    return turn["role"] == "assistant" and "weight" not in turn


def is_exact(reply: Message) -> bool:
    """Whether a reply is a tool call, JSON or a label, meaning a few words that are not a sentence."""
    return "tool_calls" in reply or bool(_JSON_OR_LABEL.fullmatch(message_text(reply).strip()))


def turns_of(value: Any, role: Role, what: str, extras: Extras | None = None) -> list[Message]:
    """Read a prompt or a reply, given as text, as one message or as several."""
    if role == "assistant":
        value = reply_in(value) or value
    if isinstance(value, str) and _MESSAGES_IN_A_CELL.match(value):
        value = structured(value, what)
    if isinstance(value, list) and value and all(map(_is_part, value)):
        value = {"content": value}
    if isinstance(value, dict):
        return messages_of([value if "from" in value else {"role": role, **value}], what, extras)
    if isinstance(value, list):
        return messages_of(value, what, extras)
    if is_blank(value):
        raise BadRecordError(f"{what} is empty. Fill it in or remove the row.")
    return [_with_reasoning({"role": role, "content": text_of(value, what)}, [])]


def reply_in(value: Any) -> Any:
    """The reply in the logged body of an API's response, or None if the value is no such body."""
    if isinstance(value, str) and _RESPONSE_IN_A_CELL.match(value):
        value = parsed(value)
    if not isinstance(value, dict):
        return None
    match value:
        case {"choices": [{"message": dict(reply)} as choice, *_]}:  # OpenAI's chat completions
            end = choice.get("finish_reason")
        case {"object": "text_completion", "choices": [{"text": str(reply)} as choice, *_]}:
            end = choice.get("finish_reason")
        case {"object": "response", "output": list(reply)}:  # OpenAI's Responses API
            end = value.get("status")
        case {"stop_reason": end, "content": content}:  # Anthropic
            reply = {"content": content}
        case {"candidates": [{"content": dict(reply)} as choice, *_]}:  # Gemini
            end = choice.get("finishReason")
        case _:
            return None
    if not ended_by_itself(end):
        raise LeftOutError(UNFINISHED)
    return reply


def transcript_of(value: object) -> list[Message] | None:
    """Read a conversation that is one text of `Human: ...` and `Assistant: ...` paragraphs."""
    turns = _paragraphs(value, _TRANSCRIPT_TURN)
    return messages_of(turns, "the transcript") if turns else None


def open_transcript_of(value: object) -> list[Message] | None:
    """Read a prompt that is a transcript, and leaves the next turn to the assistant."""
    turns = _paragraphs(value, _PROMPT_TURN)
    if len(turns) < 2 or turns[0]["role"] == "Assistant":
        return None
    if turns[-1]["role"] == "Assistant" and turns.pop()["content"].strip():
        return None  # a finished chat, which the prompt may only be quoting
    return messages_of(turns, "the transcript")


def history_of(value: Any, what: str, extras: Extras | None = None) -> list[Message]:
    history = structured(value, what)
    if isinstance(history, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        return [
            message
            for question, answer in history
            for message in (
                *turns_of(question, "user", what, extras),
                *turns_of(answer, "assistant", what, extras),
            )
        ]
    return messages_of(history, what, extras)


def messages_of(value: Any, what: str, extras: Extras | None = None) -> list[Message]:
    turns = structured(value, what)
    if not isinstance(turns, list):
        raise BadRecordError(f"{what} should be a list of turns, but is {str(turns)[:60]}.")
    if not turns:
        raise BadRecordError(f"{what} is empty. Fill it in or remove the row.")
    messages = []
    for number, turn in enumerate(turns, start=1):
        try:
            messages += _messages_of_turn(turn, extras or Extras())
        except BadRecordError as fault:
            raise BadRecordError(f"turn {number} of {what}: {fault}") from None
    return _with_calls_joined(messages)


def with_native_calls(messages: list[Message], tools: list[Tool]) -> tuple[list[Message], list[Tool]]:
    """Convert tools, calls and results that are written in tags or as JSON text into structured ones.

    The model's chat template writes these in its own way. If they were left as text, they would be trained
    twice, or in a form that the endpoint does not recognize as a call.
    """
    native: list[Message] = []
    for turn in messages:
        text = message_text(turn)
        if turn["role"] == "system" and "<tools>" in text:
            text, listed = _take_tagged(text, "tools")
            known = [tool["function"]["name"] for tool in tools]
            tagged = tools_of([tool for block in listed for tool in _listed_tools(block)], "its <tools>")
            tools = tools + [tool for tool in tagged if tool["function"]["name"] not in known]
            native += [{**turn, "content": text}] if text else []
        elif turn["role"] == "assistant" and tools:
            text, calls = _take_tagged(text, "tool_call")
            if not calls and are_calls(parsed(text), tools):
                text, calls = "", [text]
            if calls and "tool_calls" not in turn:
                turn = {
                    **turn,
                    "tool_calls": [call for each in calls for call in tool_calls_of(each, Extras())],
                }
            native.append({**turn, "content": text})
        elif (turn["role"] == "tool" or tools) and (results := _tagged_results(text)):
            native += [{**turn, "role": "tool", "content": result} for result in results]
        else:
            native.append(turn)
    return _with_calls_joined(native), tools


def _take_tagged(text: str, tag: str) -> tuple[str, list[str]]:
    """Split a text into what lies outside the tag's blocks of JSON, and those blocks."""
    blocks = []

    def take(block: re.Match[str]) -> str:
        if not block[1].lstrip().startswith(("{", "[")):  # an instruction that only mentions the tag
            return block[0]
        blocks.append(block[1].strip())
        return ""

    rest = _TAGGED[tag].sub(take, text)
    return rest.strip() if blocks else text, blocks


def _listed_tools(block: str) -> list[Any]:
    """The tools in a block, which holds a list of them or one on each line."""
    listed = parsed(block)
    if isinstance(listed, str):
        return [line for line in listed.split("\n") if line.strip()]
    return listed if isinstance(listed, list) else [listed]


def _tagged_results(text: str) -> list[str]:
    """The results in a turn that has nothing but <tool_response> blocks."""
    pieces = _TAGGED["tool_response"].split(text)
    return [] if "".join(pieces[::2]).strip() else [piece.strip() for piece in pieces[1::2]]


def _with_calls_joined(messages: list[Message]) -> list[Message]:
    """Merge a call into the assistant's turn before it. As two turns, they would teach the model to stop early."""
    joined = messages[:1]
    for turn in messages[1:]:
        last = joined[-1]
        if "tool_calls" not in turn or any(
            last.get(key) != turn.get(key) for key in ("role", "weight", "name")
        ):
            joined.append(turn)
            continue
        both: Message = {**last, "tool_calls": last.get("tool_calls", []) + turn["tool_calls"]}
        for key in ("content", "reasoning_content"):
            if text := join_parts(str(each[key]) for each in (last, turn) if each.get(key)):
                both[key] = text
        joined[-1] = both
    return joined


def add_reasoning(turn: Message, reasoning: Any) -> Message:
    """Attach reasoning that comes from a separate column to a reply."""
    return _with_reasoning(turn, [reasoning_of(reasoning), turn.get("reasoning_content", "")])


def _is_part(value: object) -> bool:
    if isinstance(value, dict) and is_picture_part(value):
        return True
    if not isinstance(value, dict) or "text" not in value:
        return False
    return value.keys() <= {"text", "type"} or (value.get("type") == "text" and not is_message(value))


def _paragraphs(value: object, start: re.Pattern[str]) -> list[dict[str, str]]:
    if not isinstance(value, str) or not start.match(value):
        return []
    pieces = start.split(value)[1:]
    return [{"role": role, "content": text} for role, text in zip(pieces[::2], pieces[1::2], strict=True)]


def _messages_of_turn(turn: object, extras: Extras) -> list[Message]:
    if not isinstance(turn, dict):
        raise BadRecordError(f"it should have a role and content, but is {str(turn)[:60]!r}.")
    role, text = turn.get("role"), turn.get("content")
    if len(turn) == 2 and role in ("user", "assistant") and isinstance(text, str) and not is_blank(text):
        return [_with_reasoning({"role": role, "content": text}, [])]  # a fast path for the most common turn
    # Each key is taken out as it is read, so that those left over can be reported.
    fields = {key.strip().lower(): value for key, value in turn.items() if value is not None}
    if "assistant" in fields and not fields.get("role") and not fields.get("from"):
        return _exchange(fields, extras)
    speaker = str(_take(fields, _ROLE_KEYS) or "").strip().lower()
    if not speaker and "parts" in fields:  # Vertex's default
        speaker = "user"
    if speaker not in _ROLES:
        found = f"the role {speaker[:40]!r} is not known" if speaker else "it has no role"
        raise BadRecordError(f"{found}. Use system, user, assistant or tool.")
    role, flags = _ROLES[speaker], take_loss_flags(fields)
    content = _take_content(fields, speaker, extras)
    if content.calls and role != "assistant":
        raise BadRecordError(f"a {role} turn cannot call a tool.")
    if content.pictures and role != "user":
        raise media_error("image")

    message: Message = {"role": role, "content": content.joined()}
    if name := _take(fields, ("name",)):
        message["name"] = text_of(name, "its name")
    if call_id := _take(fields, ("tool_call_id", "call_id")):
        message["tool_call_id"] = text_of(call_id, "its tool_call_id")
    if content.calls:
        message["tool_calls"] = content.calls
    if role == "assistant":
        content.reasoning += [reasoning_of(fields.pop(key)) for key in _REASONING_KEYS if key in fields]
        message = _with_reasoning(message, content.reasoning)
        if not all(flags) or not _is_trained_throughout(content.trained, extras):
            message["weight"] = 0
    elif any(flags) or any(content.trained) or any(content.reasoning):
        extras.notes.add(
            f"a {role} turn is marked for training or has reasoning. Only the assistant's turns are trained."
        )
    if tools := _take(fields, ("tools", "functions")):
        extras.tools += tools_of(tools, "its tools")
    extras.ignore(fields)

    if content.calls or not is_blank(message["content"]):
        return [*content.results, message]
    if content.results or is_empty_system(message):
        return content.results
    if role != "tool":
        raise BadRecordError(f"the {role} says nothing. Fill it in or remove the turn.")
    return [message]


def _exchange(fields: dict[str, Any], extras: Extras) -> list[Message]:
    """Read a question and its answer that share one object, whose other keys are about the answer."""
    turns = [
        {"role": "system", "content": fields.pop("system", None)},
        {"role": "user", "content": _take(fields, ("user", "human"))},
    ]
    reply = fields.pop("assistant")
    return messages_of([*turns, fields | {"role": "assistant", "content": reply}], "the pair", extras)


def _take(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Remove and return the first of these keys' values that is not empty."""
    return next((fields.pop(key) for key in keys if fields.get(key) not in (None, "", [], {})), None)


def _take_content(fields: dict[str, Any], speaker: str, extras: Extras) -> Content:
    pictures = addresses_of(_take(fields, PICTURE_COLUMNS))  # as Ollama writes them
    if media := [key for key, value in fields.items() if value and MEDIA_KEY.fullmatch(key)]:
        raise media_error(media[0])
    value = next((fields.pop(key) for key in _CONTENT_KEYS if key in fields), None)
    if speaker in _CALL_ROLES:
        reasoning, call = _split_reasoning(value) if isinstance(value, str) else ("", value)
        if call is None:  # the call's fields are in the turn itself
            call = {key: fields.pop(key) for key in ("name", "arguments", "call_id") if key in fields}
        content = Content(reasoning=[reasoning], calls=tool_calls_of(call, extras))
    elif _ROLES[speaker] == "tool" and not _holds_results(value):
        content = Content([result_of(value, extras)])
    else:
        content = content_of(value, extras)
    content.pictures[:0] = ((0, address) for address in pictures)
    if calls := _take(fields, ("tool_calls", "toolcalls", "tool_call", "function_call")):
        content.calls += tool_calls_of(calls, extras)
    if isinstance(spans := fields.get("train_detail"), list) and all(
        isinstance(span, dict) for span in spans
    ):
        content.trained += [
            flag for span in fields.pop("train_detail") for flag in take_loss_flags(dict(span))
        ]
    return content


def _holds_results(value: object) -> bool:
    results = {"functionResponse", "function_response", "toolResult"}
    return isinstance(value, list) and any(isinstance(part, dict) and results & part.keys() for part in value)


def _is_trained_throughout(flags: list[bool], extras: Extras) -> bool:
    if any(flags) and not all(flags):
        extras.notes.add("only some of a turn is marked for training, so all of that turn is context only.")
    return all(flags)


def _with_reasoning(turn: Message, given: list[str]) -> Message:
    """Move an assistant's reasoning, from `given` and from a leading <think> block, to `reasoning_content`."""
    if turn["role"] != "assistant" or not (given or "<think>" in message_text(turn)):
        return turn
    inline, reply = _split_reasoning(message_text(turn))
    if is_blank(reply) and "tool_calls" not in turn:
        inline, reply = "", message_text(turn)  # the turn has nothing but the <think> block
    turn["content"] = reply
    if pieces := dict.fromkeys(piece.strip() for piece in (*given, inline) if piece.strip()):
        turn["reasoning_content"] = join_parts(pieces)
    return turn


def _split_reasoning(text: str) -> tuple[str, str]:
    opening, closed, reply = text.lstrip().partition("</think>")
    if closed and opening.startswith("<think>"):
        return opening.removeprefix("<think>"), re.sub(r"^(\s*\n| +)", "", reply)
    return "", text
