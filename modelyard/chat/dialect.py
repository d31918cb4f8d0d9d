"""Finds out what a chat template can express and how it writes a reply, and rewrites conversations to suit it."""

import hashlib
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any

from pydantic_core import from_json

from modelyard.chat.config import HARMONY, THINK, THINKING_SWITCH, ReasoningTags, reasoning_tags
from modelyard.chat.messages import Message, Tool, message_text
from modelyard.chat.pictures import part_url
from modelyard.chat.sandbox import ChatTemplate, TemplateLimitError
from modelyard.chat.sight import Sight
from modelyard.chat.vocabulary import ControlTokenizer
from modelyard.core.errors import InputError

Turn = dict[str, Any]
"""A message as a template takes it."""
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""Where templates look for a turn's reasoning."""

_PROBE_TOOL: Tool = {
    "type": "function",
    "function": {
        "name": "look_up",
        "description": "probe0description",
        "parameters": {
            "type": "object",
            "properties": {"word": {"type": "string", "description": "A word."}},
            "required": ["word"],
        },
    },
}

# While turns are joined and moved as text, this noncharacter keeps the place of each picture.
_PICTURE = "\ufdd1"

_QUESTION: Turn = {"role": "user", "content": "probe0question"}
_ANSWER = "probe0answer"
_REPLY: Turn = {"role": "assistant", "content": _ANSWER}


# Finding out what a template drops or refuses, and rewriting conversations so that nothing is lost


class Dialect:
    """What one template can express. Each trait is probed with a small conversation when first needed."""

    def __init__(self, template: ChatTemplate, note: Callable[[str], None], sight: Sight | None) -> None:
        self._template = template
        self._sight = sight
        self._note = note
        self._own_tags = reasoning_tags(template.source)
        # A model whose template knows nothing of reasoning can still be taught to write it.
        self.reasoning_tags = self._own_tags or (THINK if template.variables.get(THINKING_SWITCH) else None)
        if "probe0" not in template.render(_probe("user"), open_reply=True):
            raise InputError(
                f"{template.origin} never writes the user's message. It must loop over 'messages' and "
                "write each one's 'content'. Fix it, or set 'template' to chatml or alpaca."
            )
        if not self._keeps("user", "assistant", "user"):
            note(f"{template.origin} leaves out earlier turns, so the model sees only part of a chat.")

    def adapt(
        self, messages: Sequence[Message], tools: list[Tool] | None
    ) -> tuple[list[Turn], list[Tool] | None]:
        turns = [self._turn(message) for message in messages]
        if any("name" in turn and turn["role"] != "tool" for turn in turns) and not self._keeps_names:
            self._warn(
                "has no place for a speaker's name, so names are left out. Put them in the text to keep them"
            )
        if tools or any("tool_calls" in turn or turn["role"] == "tool" for turn in turns):
            if self._tool_style is None:
                self._warn("has no place for tools, so tools, calls and results are written as tagged JSON")
                turns, tools = _tools_as_text(turns, tools), None
            else:
                turns = _native_calls(turns, *self._tool_style)
                if (
                    any(turn["content"] and "tool_calls" in turn for turn in turns)
                    and not self._keeps_call_text
                ):
                    self._warn("leaves out text that the assistant writes beside a tool call")
                if any(len(turn.get("tool_calls", ())) > 1 for turn in turns) and self._drops_second_call:
                    raise InputError(
                        f"{self._template.origin} writes only the first of a message's tool calls. "
                        "Give each call a message of its own, followed by its result."
                    )
        turns = self._place_system(turns)
        roles = [turn["role"] for turn in turns if turn["role"] != "system"]
        if "user" not in roles and not self._keeps_lone_system:
            turns.insert(len(turns) - len(roles), {"role": "user", "content": ""})
            roles.insert(0, "user")
        pairs = zip(["assistant", *roles], roles, strict=False)
        if any(first == second != "tool" for first, second in pairs) and not self._takes_any_order:
            self._warn("needs user and assistant to take turns, so messages in a row from one are joined")
            turns = _alternating(turns)
        return turns, tools

    def with_pictures(self, turn: Turn) -> Turn:
        """An adapted turn, with its pictures as the template takes them. Its text must be escaped by now."""
        if not (self._sight and _PICTURE in turn["content"]):
            return turn
        if not self._writes_pictures:
            return turn | {"content": turn["content"].replace(_PICTURE, self._sight.plain_text)}
        pieces = filter(None, re.split(f"({_PICTURE})", turn["content"]))
        parts = [{"type": "image"} if text == _PICTURE else {"type": "text", "text": text} for text in pieces]
        return turn | {"content": parts}

    def _turn(self, message: Message) -> Turn:
        turn: Turn = {key: value for key, value in message.items() if value not in (None, [])}
        turn["content"] = _text_with_pictures(message) if self._sight else message_text(message)
        turn.pop("weight", None)
        reasoning = turn.pop("reasoning_content", "").strip()
        if turn["role"] != "assistant":
            return turn
        if self.reasoning_tags and not reasoning:
            reasoning, turn["content"] = THINK.split(turn["content"])
        # Harmony has a single place for the reasoning and the text before a call.
        if reasoning and self._own_tags is HARMONY and "tool_calls" in turn:
            reasoning, turn["content"] = f"{reasoning}\n\n{turn['content']}".strip(), ""
        return turn | dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else turn

    def _place_system(self, turns: list[Turn]) -> list[Turn]:
        places = [index for index, turn in enumerate(turns) if turn["role"] == "system"]
        if not places or (self._keeps_system and (places == [0] or self._keeps_late_system)):
            return turns
        leading = sum(index == place for index, place in enumerate(places)) if self._keeps_system else 0
        if leading < len(places):
            which = "a system message after the first" if self._keeps_system else "a system prompt"
            self._warn(f"has no place for {which}, so it is put at the top of the user's next message")
        placed = [{"role": "system", "content": _joined(turns[:leading])}] if leading else []
        waiting: list[Turn] = []
        for turn in turns[leading:]:
            if turn["role"] == "system":
                waiting.append(turn)
                continue
            if waiting and turn["role"] == "user":
                turn = turn | {"content": _joined([*waiting, turn])}
            elif waiting:
                placed.append({"role": "user", "content": _joined(waiting)})
            placed.append(turn)
            waiting = []
        return [*placed, {"role": "user", "content": _joined(waiting)}] if waiting else placed

    def _warn(self, limit: str) -> None:
        self._note(f"{self._template.origin} {limit}.")

    @cached_property
    def _keeps_system(self) -> bool:
        later = self._try_render(_probe("system", "user", "assistant", "user"))
        return self._keeps("system", "user") and "probe0" in later

    @cached_property
    def _keeps_lone_system(self) -> bool:
        return self._keeps("system")

    @cached_property
    def _keeps_late_system(self) -> bool:
        return self._keeps("system", "system", "user", "assistant", "system", "user")

    @cached_property
    def _takes_any_order(self) -> bool:
        return self._keeps("assistant", "user", "user", "assistant", "assistant", "user")

    @cached_property
    def _tool_style(self) -> tuple[bool, bool] | None:
        """Whether the template wants arguments as objects, and whether it wants short call ids.

        None if it loses part of a tool call in every style.
        """
        for style in ((True, False), (False, False), (True, True), (False, True)):
            text = self._try_render(_native_calls(_tool_probe(""), *style), [_PROBE_TOOL])
            if all(f"probe0{part}" in text for part in ("description", "argument", "result")):
                return style
        return None

    @cached_property
    def _keeps_call_text(self) -> bool:
        turns = _native_calls(_tool_probe("probe0text"), *(self._tool_style or (True, False)))
        return "probe0text" in self._try_render(turns, [_PROBE_TOOL])

    @cached_property
    def _drops_second_call(self) -> bool:
        turns = _tool_probe("")
        (call,) = turns[1]["tool_calls"]
        function = {"name": "look_up", "arguments": '{"word": "probe0second"}'}
        turns[1]["tool_calls"].append(call | {"id": "another_call", "function": function})
        text = self._try_render(_native_calls(turns, *(self._tool_style or (True, False))), [_PROBE_TOOL])
        return bool(text) and "probe0second" not in text

    @cached_property
    def _writes_pictures(self) -> bool:
        parts = [{"type": "image"}, {"type": "text", "text": "probe0"}]
        text = self._try_render([{"role": "user", "content": parts}])
        return self._sight is not None and "probe0" in text and text.count(self._sight.placeholder) == 1

    @cached_property
    def _keeps_names(self) -> bool:
        return "probe0name" in self._try_render([turn | {"name": "probe0name"} for turn in _probe("user")])

    def _keeps(self, *roles: str) -> bool:
        turns = _probe(*roles)
        text = self._try_render(turns)
        return all(turn["content"] in text for turn in turns)

    def _try_render(self, turns: list[Turn], tools: list[Tool] | None = None) -> str:
        try:
            return self._template.render(turns, tools, open_reply=True)
        except TemplateLimitError:
            raise
        except InputError:
            return ""


def _text_with_pictures(message: Message) -> str:
    content = message.get("content")
    if not (isinstance(content, list) and any(map(part_url, content))):
        return message_text(message).replace(_PICTURE, "\ufffd")
    return "".join(
        _PICTURE * len(list(parts))
        if are_pictures
        else _text_with_pictures({"role": message["role"], "content": list(parts)})
        for are_pictures, parts in groupby(content, lambda part: bool(part_url(part)))
    )


def _probe(*roles: str) -> list[Turn]:
    return [{"role": role, "content": f"probe{index}"} for index, role in enumerate(roles)]


def _tool_probe(text: str) -> list[Turn]:
    function = {"name": "look_up", "arguments": '{"word": "probe0argument"}'}
    call = {"id": "call_with_a_long_id", "type": "function", "function": function}
    return [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": text, "tool_calls": [call]},
        {"role": "tool", "content": "probe0result"},
    ]


def _native_calls(turns: list[Turn], as_objects: bool, short_ids: bool) -> list[Turn]:
    """Gives every call an id, and every result its call's id and name, since templates assume that they exist."""

    def fitting(id: str) -> str:  # Mistral wants nine letters or digits
        return hashlib.sha256(id.encode(errors="replace")).hexdigest()[:9] if short_ids else id

    adapted, count = [], 0
    unanswered: dict[str, str] = {}
    for turn in turns:
        if "tool_calls" in turn:
            calls, unanswered = [], {}
            for call in turn["tool_calls"]:
                count += 1
                id, function = call.get("id") or f"call{count:05}", call["function"]
                unanswered[id] = function["name"]
                arguments = _parsed(function["arguments"]) if as_objects else function["arguments"]
                calls.append(call | {"id": fitting(id), "function": function | {"arguments": arguments}})
            turn = turn | {"tool_calls": calls}
        elif turn["role"] == "tool":
            id = turn.get("tool_call_id") or next(iter(unanswered), "call00000")
            turn = {"name": unanswered.pop(id, "tool")} | turn | {"tool_call_id": fitting(id)}
        adapted.append(turn)
    return adapted


def _tools_as_text(turns: list[Turn], tools: list[Tool] | None) -> list[Turn]:
    plain: list[Turn] = []
    for turn in turns:
        if turn["role"] == "tool":
            plain.append({"role": "user", "content": f"<tool_response>\n{turn['content']}\n</tool_response>"})
            continue
        parts = [turn["content"]] if turn["content"] else []
        for call in turn.get("tool_calls", ()):
            body = {"name": call["function"]["name"], "arguments": _parsed(call["function"]["arguments"])}
            parts.append(f"<tool_call>\n{json.dumps(body, ensure_ascii=False)}\n</tool_call>")
        kept = {key: turn[key] for key in ("role", *REASONING_KEYS) if key in turn}
        plain.append(kept | {"content": "\n".join(parts)})
    if tools:
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        offer = {"content": f"You can call these tools:\n<tools>\n{listed}\n</tools>"}
        system = [plain.pop(0)] if plain[0]["role"] == "system" else []
        plain.insert(0, {"role": "system", "content": _joined([*system, offer])})
    return plain


def _alternating(turns: list[Turn]) -> list[Turn]:
    joined: list[Turn] = []
    for turn in turns:
        if turn["role"] == "assistant" and all(earlier["role"] == "system" for earlier in joined):
            joined.append({"role": "user", "content": ""})
        if joined and joined[-1]["role"] == turn["role"] != "tool" and "tool_calls" not in joined[-1]:
            joined[-1] = turn | {"content": _joined([joined[-1], turn])}
        else:
            joined.append(turn)
    return joined


def _joined(turns: list[Turn]) -> str:
    return "\n\n".join(turn["content"] for turn in turns if turn["content"])


def _parsed(arguments: str) -> Any:
    try:
        return from_json(arguments or "{}")  # unlike `json`, it bounds the depth
    except (ValueError, TypeError):
        return arguments


# Finding where a template ends the assistant's turn, and the text that the model must write for a reply


@dataclass(frozen=True)
class _Ending:
    token_id: int | None
    """The control token that follows a reply, if the template writes one."""
    stop_texts: list[str]
    """Plain text which shows that the model has gone past its reply."""


def find_ending(template: ChatTemplate, tokenizer: ControlTokenizer, declared: Sequence[int]) -> _Ending:
    exchange = [_QUESTION, _REPLY]
    closing = template.render(exchange, open_reply=False).partition(_ANSWER)[2]
    onward = template.render([*exchange, _QUESTION], open_reply=True).partition(_ANSWER)[2]
    gap = onward.partition(_QUESTION["content"])[0]

    def controls_in(text: str) -> list[int]:
        return [id for id in tokenizer.encode(text) if id in tokenizer.controls]

    # Phi-3 also writes its declared end token, but only after the whole chat.
    after_every_reply = [id for id in controls_in(closing) if id in declared and id in controls_in(gap)]
    # Some templates write nothing after a reply: the token that opens the user's turn ends it.
    ends = after_every_reply or controls_in(closing) or controls_in(gap)
    if not ends:
        text = (closing if closing.strip() else gap).rstrip()
    elif len(controls_in(gap)) == 1:
        text = gap.partition(tokenizer.controls[ends[0]])[2].rstrip()
    else:
        text = ""
    # A bare role name such as "user" cannot be a stop text, because it would also match within a reply.
    is_distinctive = text.strip() and not text.strip().isalnum()
    return _Ending(ends[0] if ends else None, [text] if is_distinctive else [])


def reply_text(
    template: ChatTemplate,
    prompt: str,
    turns: list[Turn],
    tools: list[Tool] | None,
    stops: Sequence[str],
    tags: ReasoningTags | None,
) -> str:
    """The text that follows `prompt` when the model writes the last of `turns`, up to and including a stop."""
    reply = turns[-1]
    names = [call["function"]["name"] for call in reply.get("tool_calls", ())]
    calls_alone = None
    for text in _candidate_texts(template, prompt, turns, tools):
        text = text[: min((text.find(stop) + len(stop) for stop in stops if stop in text), default=None)]
        if not all(name in text for name in names):
            continue
        if _without_whitespace(reply["content"]) in _without_whitespace(text):
            return _with_reasoning(text, reply.get("reasoning_content", ""), prompt, tags)
        if names and calls_alone is None:
            calls_alone = text
    if calls_alone is not None:  # `Dialect.adapt` has warned that the text is left out
        return _with_reasoning(calls_alone, reply.get("reasoning_content", ""), prompt, tags)
    raise InputError(
        f"{template.origin} does not write all of the assistant's reply, so the model cannot learn it. "
        "Set 'template' to one that does, such as chatml."
    )


def _with_reasoning(text: str, reasoning: str, prompt: str, tags: ReasoningTags | None) -> str:
    """Adds what the template left out: the reasoning, or the closing tag for reasoning that `prompt` opened."""
    tags = tags or THINK
    opened = tags.are_open_after(prompt)
    if opened:
        text = text.removeprefix(tags.opening)
    written, closed, rest = text.partition(tags.closing.strip())
    if closed and _without_whitespace(reasoning) in _without_whitespace(written):
        return text
    if closed and not written.replace(tags.opening.strip(), "").strip():  # an empty block in its place
        text = rest
    if not (reasoning or opened):
        return text
    return f"{'' if opened else tags.opening}{reasoning}{tags.closing}{text.lstrip()}"


def _candidate_texts(
    template: ChatTemplate, prompt: str, turns: list[Turn], tools: list[Tool] | None
) -> Iterator[str]:
    """Yields candidates for the text that the model should write for a reply, the most faithful first."""
    reply = turns[-1]
    whole = template.render(turns, tools, open_reply=False)
    if whole.startswith(prompt):
        yield whole[len(prompt) :]

    # Mistral's templates move the system prompt and the tools to the last turn, so try again without them.
    opening = template.render([_QUESTION], open_reply=True)
    whole = template.render([_QUESTION, reply], open_reply=False)
    if whole.startswith(opening):
        yield whole[len(opening) :]

    # Some templates write a past reply differently from how they prompt for a new one, as when they hide reasoning.
    marked = template.render([_QUESTION, reply | {"content": _ANSWER}], open_reply=False)
    if _ANSWER in marked:
        yield reply["content"] + marked.partition(_ANSWER)[2]

    # Some of those also write tool calls before the reply's text.
    header = template.render([_QUESTION, _REPLY], open_reply=False).partition(_ANSWER)[0]
    if whole.startswith(header):
        yield whole[len(header) :]


def _without_whitespace(text: str) -> str:
    """The text without any white space, for comparisons, since templates may trim or change it."""
    return "".join(text.split())
