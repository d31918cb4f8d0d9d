"""Turns the request log into a dataset of chats: picks the replies worth learning from, and parses corrections."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic_core import from_json

from modelyard.arena.preferences import as_line
from modelyard.core.errors import InputError
from modelyard.core.schema import suggest
from modelyard.evaluation.agreement import same_reply
from modelyard.registry import pictures
from modelyard.registry.database import Database
from modelyard.registry.records import Promotion
from modelyard.registry.request_log import Entry, Exchange
from modelyard.serving.api_requests import Demands

Json = dict[str, Any]
_CALL_FORM = 'Write a call as {"name": "TOOL", "arguments": {...}}, and several as a list of these.'


def incumbents(history: Sequence[Promotion], specs: Mapping[str, Json]) -> set[str]:
    """The versions of an alias whose replies are worth learning from. `specs` lacks those that were deleted.

    They are the promoted versions, without those that a rollback rejected and without successors. A successor
    only imitates an earlier version, so where its replies differ from that one's they are its own mistakes.
    """
    shadows = {step.submission for step in history if step.action == "shadow"}
    promoted = list(dict.fromkeys(step.submission for step in history if step.action == "promote"))
    successors: set[str] = set()
    for place, id in enumerate(promoted[1:], start=1):
        spec = specs.get(id)
        has_teacher = any(
            each in successors or not _is_tuned(specs.get(each, {})) for each in promoted[:place]
        )
        if (
            spec is None
            or id in shadows
            or spec.get("takeover")
            or "requests://" in str(spec.get("dataset"))
            or (_is_tuned(spec) and has_teacher)
        ):
            successors.add(id)
    standing: list[str] = []
    for step in history:
        if step.action == "rollback" and step.submission in standing:
            del standing[standing.index(step.submission) + 1 :]
        elif step.action in ("promote", "rollback") and step.submission not in standing:
            standing.append(step.submission)
    return set(standing) - successors


def export_chats(
    database: Database, entries: Iterable[Entry], path: Path, imitators: Collection[str] = ()
) -> Counter[str]:
    """Write the chats that are worth learning from as JSON Lines. Returns how many were left out, by reason.

    Of the `imitators`, only corrected replies are taken. Pictures are written beside the file.
    """
    left_out: Counter[str] = Counter()
    with path.open("w", encoding="utf-8", errors="replace") as file:
        for entry in entries:
            try:
                chat = _chat(entry.exchange.request, _reply(entry, imitators))
                if not pictures.copy_to(database, chat["messages"], path.parent):
                    raise _UnusableError("the log does not have the request's picture")
                # This is not trained on. It lets `forget` find the models that learned from one user's requests.
                file.write(as_line(chat | {"user_id": user} if (user := entry.exchange.user) else chat))
            except _UnusableError as reason:
                left_out[str(reason)] += 1
    return left_out


def corrected_reply(exchange: Exchange, text: str) -> Json:
    """Parse a correction into an assistant's message. Raises InputError if the request would not allow that reply."""
    demands, was_call = Demands.of(exchange.request), "tool_calls" in exchange.reply
    calls = _calls_in(text)
    if calls and demands.parameters:
        if exchange.request.get("tool_choice") == "none":
            raise InputError("The correction calls a tool, but the request has `tool_choice: none`.")
        for call in calls:
            if (name := call["function"]["name"]) not in demands.parameters:
                hint = suggest(name, list(demands.parameters))
                raise InputError(
                    f"The correction calls {name!r:.80}, which the request did not offer. {hint}"
                )
        message: Json = {"role": "assistant", "content": "", "tool_calls": calls}
    elif calls and demands.schema is None and not exchange.reply["content"]:
        # With the request log off, a thumb stores only the chat's text: no tools, and an empty reply for a call.
        raise InputError("The correction calls a tool, but no tools are stored with this request.")
    elif demands.schema is None and _attempts_a_call(text, demands.parameters, was_call=was_call):
        raise InputError(f"The correction cannot be read as a call. {_CALL_FORM}")
    else:
        message = {"role": "assistant", "content": text}
    # A label must fit its tool's parameters even where the request did not ask for `strict`.
    if problem := replace(demands, strict=frozenset(demands.parameters)).problem(message):
        hint = f" {_CALL_FORM}" if demands.must_call and not calls else ""
        raise InputError(f"The correction does not fit its request. {problem}{hint}")
    return message


class _UnusableError(Exception):
    """Why an entry gives no row."""


def _reply(entry: Entry, imitators: Collection[str]) -> Json:
    exchange = entry.exchange
    if not exchange.is_answered and entry.correction is None:
        raise _UnusableError("the request failed, or its client left")
    if entry.correction is not None:
        try:
            corrected = corrected_reply(exchange, entry.correction)
        except InputError:  # a registry from an earlier release may hold corrections that were never checked
            raise _UnusableError("the correction does not fit the request's tools or format") from None
        if not same_reply(corrected, exchange.reply):
            return corrected
    if exchange.model in imitators:
        raise _UnusableError(f"an uncorrected reply of {exchange.model}, which is not an incumbent")
    if entry.proposal is not None:
        raise _UnusableError("a proposed correction waits for an admin")
    if entry.up is False:
        raise _UnusableError("the reply has a thumb down and no correction")
    is_whole = exchange.finished and exchange.is_answered
    if not is_whole or not (exchange.reply["content"].strip() or "tool_calls" in exchange.reply):
        raise _UnusableError("the reply is empty or was cut off")
    if Demands.of(exchange.request).problem(exchange.reply):
        raise _UnusableError("the reply does not fit the request's tools or format")
    return exchange.reply


def _chat(request: Json, reply: Json) -> Json:
    turns = request.get("messages")
    if (
        not isinstance(turns, list)
        or not all(map(_is_trainable, turns))
        or all(turn["role"] != "user" for turn in turns)
    ):
        raise _UnusableError(
            "the request is a plain completion, has more than text and pictures, or needs a provider's state"
        )
    if turns[-1]["role"] == "assistant":
        raise _UnusableError("the reply only continues one that the caller began")
    tools = request.get("tools")
    if isinstance(tools, list) and not all(map(_is_function, tools)):
        raise _UnusableError("the request offers a tool that is not a function")
    # Each earlier reply was logged with its own request, where it may have been corrected or rejected.
    context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns]
    return {"messages": [*context, reply], **({"tools": tools} if tools else {})}


def _is_function(tool: Any) -> bool:
    """A hosted model may also have been offered a custom tool, or one that its provider runs, such as a search."""
    return isinstance(tool, dict) and "function" in tool


def _is_trainable(turn: Any) -> bool:
    """Whether a turn can be trained on. A hosted model may have been sent sound or files."""
    if not isinstance(turn, dict) or "role" not in turn:
        return False
    parts = turn.get("content") if isinstance(turn.get("content"), list) else []
    kinds = ("text", "image_url") if turn["role"] == "user" else ("text",)
    return all(isinstance(part, dict) and part.get("type") in kinds for part in parts or [])


def _is_tuned(spec: Json) -> bool:
    """Whether a version is a fine-tune or a blend, as opposed to a hosted model, a function or a stock model."""
    continues = (spec.get("training") or {}).get("continue_from")
    return bool(continues or any(map(spec.get, ("dataset", "adapter", "blend"))))


def _calls_in(text: str) -> list[Json]:
    """Parse tool calls written as `modelyard requests` shows them, or in OpenAI's form. Other text gives none."""
    value: Any = None
    with suppress(ValueError):
        value = from_json(text, allow_inf_nan=False)
    if isinstance(value, dict):
        value = value.get("tool_calls", [value])
    calls = []
    for number, call in enumerate(value if isinstance(value, list) else ()):
        match call.get("function", call) if isinstance(call, dict) else None:
            case {"name": str(name), "arguments": arguments}:
                if not (arguments and isinstance(arguments, str)):
                    arguments = json.dumps(arguments or {}, ensure_ascii=False)
                function = {"name": name, "arguments": arguments}
                calls.append({"id": f"call{number:05}", "type": "function", "function": function})
            case _:
                return []
    return calls


def _attempts_a_call(text: str, tools: Iterable[str], *, was_call: bool) -> bool:
    """Whether a text is meant as a call. Any other text means that no tool should be called.

    That is `tool(...)`, or else JSON, a code block or a tag that either names a tool or replaces a call.
    """
    names, text = list(map(re.escape, tools)), text.lstrip()
    if re.match(r"\{|\[\s*[{\]]|```|<tool_call", text):
        return was_call or any(re.search(rf"""name["']\s*:\s*["']{name}["']""", text) for name in names)
    gap = r"\s*" if was_call else ""  # prose may begin "weather (in Oslo) is..."
    return any(re.match(rf"{name}{gap}[({{]", text) for name in names)
