"""A record's values by feature: prompt, completion, label and so on."""

import json
import re
from collections.abc import Mapping
from typing import Any

from modelyard.chat.messages import Message, Role, Tool
from modelyard.datasets.content import MEDIA_KEY, refuse_media
from modelyard.datasets.record import BadRecordError, Extras, LeftOutError
from modelyard.datasets.tools import tools_of
from modelyard.datasets.turns import (
    UNFINISHED,
    add_reasoning,
    history_of,
    messages_of,
    open_transcript_of,
    reply_in,
    transcript_of,
    turns_of,
)
from modelyard.datasets.values import as_json, is_blank, looks_like_list, parsed, text_of, with_input

_REQUEST_IN_A_CELL = re.compile(r"""\s*\{.*?["'](messages|contents)["']\s*:\s*\[\s*\{""", re.DOTALL)
_MESSAGE_KEYS = {
    "role",
    "from",
    "speaker",
    "author",
    "assistant",
    "content",
    "parts",
    "tool_calls",
    "function_call",
}
_PART_TYPES = ("text", "output_text", "function_call", "tool_call", "tool_use")
_TEXT_KEYS = {"text", "value", "output"}


class Features:
    """Reads a record's features, and remembers which columns it has read."""

    def __init__(self, fields: Mapping[str, Any], columns: Mapping[str, str], extras: Extras) -> None:
        self._fields, self.columns, self.extras = fields, columns, extras
        self._read = {"id"}
        self._after_transcript = self._is_request = False

    def get(self, feature: str) -> Any:
        if feature not in self.columns:
            return None
        self._read.add(self.columns[feature])
        return self._fields[self.columns[feature]]

    def unused(self) -> dict[str, Any]:
        """The columns that have a value, and have not been read so far."""
        return {
            key: value for key, value in self._fields.items() if key not in self._read and not is_blank(value)
        }

    def what(self, feature: str) -> str:
        return repr(self.columns.get(feature, feature))

    def need(self, feature: str) -> Any:
        if feature not in self.columns:
            has = ", ".join(list(self._fields)[:20])[:200] or "nothing"
            raise BadRecordError(f"it has no {feature}, only: {has}. Add it, or name it under `columns`.")
        if is_blank(value := self.get(feature)):
            raise BadRecordError(f"{self.what(feature)} is empty. Fill it in or remove the row.")
        return value

    def turns(self, feature: str, role: Role) -> list[Message]:
        value = self.need(feature)
        if self._after_transcript and role == "assistant" and isinstance(value, str):
            value = value.removeprefix(" ")  # it belongs to the "Assistant:" that ends the prompt
        return turns_of(value, role, self.what(feature), self.extras)

    def exchange(self) -> tuple[list[Message], list[Message]]:
        """The context and the one reply of a chat's record."""
        context, value, what = self.context(), self.need("completion"), self.what("completion")
        if self._is_request and isinstance(body := parsed(value), dict) and _is_error(body):
            raise LeftOutError(UNFINISHED)
        if reply_in(value):
            # Each earlier reply is logged with its own request, and would be trained again at every later turn.
            context = [{**turn, "weight": 0} if turn["role"] == "assistant" else turn for turn in context]
        elif isinstance(value, list | dict) and (text := self._as_text(value)):
            return context, turns_of(text, "assistant", what, self.extras)
        return context, self.turns("completion", "assistant")

    def _as_text(self, value: list[Any] | dict[str, Any]) -> str | None:
        """The text of a reply that is a list or an object, unless it holds messages."""
        items, column = value if isinstance(value, list) else [value], self.columns["completion"][:40]
        if all(isinstance(item, str) for item in items):
            if len(set(items)) > 1:
                raise BadRecordError(
                    f"{column!r} lists several texts, which could be right answers or a ranking. To train on "
                    f"the first, set `columns: {{completion: {column}.0}}`. If the best is first and the others "
                    "are worse, set `layout: ranked`. If the list itself is the reply, store it as JSON text."
                )
            return str(items[0])
        keys = {key.lower() for item in items if isinstance(item, dict) for key in item}
        if keys & _MESSAGE_KEYS or any(
            isinstance(item, dict) and item.get("type") in _PART_TYPES for item in items
        ):
            return None
        if not keys & _TEXT_KEYS:
            return as_json(value)
        if len(keys) > 1:
            raise BadRecordError(
                f"{column!r} could be a reply in JSON, or hold one under {min(keys & _TEXT_KEYS)!r}. Store it "
                "as JSON text, or name the key's dotted path under `columns`."
            )
        return None

    def reply(self, feature: str) -> list[Message]:
        is_whole = "prompt" not in self.columns or self._after_transcript
        return (is_whole and transcript_of(self.get(feature))) or self.turns(feature, "assistant")

    def context(self) -> list[Message]:
        """The turns that come before the reply."""
        if not is_blank(self.get("messages")):
            messages = messages_of(self.get("messages"), self.what("messages"), self.extras)
        elif is_blank(self.get("history")):
            messages = self._prompt()
        else:
            messages = history_of(self.get("history"), self.what("history"), self.extras) + self._prompt()
        if is_blank(self.get("system")):
            return messages
        system = self.turns("system", "system")
        if system and isinstance(self.get("system"), dict):  # Vertex ignores the role of a system instruction
            system[0]["role"] = "system"
        if not messages or messages[0]["role"] != "system":
            return system + messages
        if system and messages[:1] != system:
            raise BadRecordError(f"it has two system prompts: {self.what('system')} and a turn. Keep one.")
        return messages

    def with_reasoning(self, turns: list[Message]) -> list[Message]:
        """Give the last reply the reasoning from a column of its own, if that is text."""
        column = self.columns.get("reasoning")
        if column and isinstance(self._fields[column], str) and turns and turns[-1]["role"] == "assistant":
            turns[-1] = add_reasoning(turns[-1], self.get("reasoning"))
        return turns

    def tools(self) -> list[Tool]:
        """The tools of the record's own column, and then those that its turns define."""
        tools = [] if is_blank(self.get("tools")) else tools_of(self.get("tools"), self.what("tools"))
        if not self.extras.tools:
            return tools
        return list({json.dumps(tool, sort_keys=True): tool for tool in tools + self.extras.tools}.values())

    def refuse_media(self) -> None:
        """Refuse a record with media. One address that no text refers to is only another column."""
        for key, value in self.unused().items():
            if (media := MEDIA_KEY.fullmatch(key)) and value and value != "[]":
                is_address = isinstance(value, str) and not looks_like_list(value)
                if not is_address or f"<{media[1]}>" in str(self._fields):
                    raise refuse_media(key)

    def _prompt(self) -> list[Message]:
        prompt, extra, what = self.get("prompt"), self.get("input"), self.what("prompt")
        if request := _request_in(prompt):  # a log, or OpenAI's preference files
            self._is_request = True
            self.extras.tools += tools_of(
                request.pop("tools", None) or request.pop("functions", None), "its tools"
            )
            system = request.pop("system", None) or request.pop("systemInstruction", None)
            turns = messages_of(
                request.pop("messages", None) or request.pop("contents", None), what, self.extras
            )
            self.extras.ignore(request)
            return messages_of([{"role": "system", "content": system}], what, self.extras) + turns
        if not is_blank(extra):
            return [
                {
                    "role": "user",
                    "content": with_input(text_of(prompt, what), text_of(extra, self.what("input"))),
                }
            ]
        if transcript := open_transcript_of(prompt):
            self._after_transcript = True
            return transcript
        return [] if is_blank(prompt) else turns_of(prompt, "user", what, self.extras)


def _request_in(prompt: Any) -> dict[str, Any] | None:
    """A copy of the body of a chat request, if that is what the prompt holds."""
    if isinstance(prompt, dict):
        return dict(prompt) if "messages" in prompt or "contents" in prompt else None
    if isinstance(prompt, str) and _REQUEST_IN_A_CELL.match(prompt):
        match body := parsed(prompt):
            case {"messages": [{"role": _}, *_]} | {"contents": [{"parts": _}, *_]}:
                return dict(body)
    return None


def _is_error(body: dict[str, Any]) -> bool:
    return isinstance(body.get("error"), dict) and "message" in body["error"]
