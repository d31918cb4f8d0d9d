"""Converts one record into training rows.

`Features` reads the record's prompt, replies and labels from its columns, and `rows_of` arranges them as the
layout requires.
"""

import itertools
import json
import math
import os
import re
from collections.abc import Mapping
from typing import Any

from modelyard.chat.messages import Message, Role, Tool, message_text
from modelyard.chat.pictures import PLACEHOLDER
from modelyard.datasets.config import Layout
from modelyard.datasets.content import MEDIA_KEY, is_picture_name, media_error, tools_of
from modelyard.datasets.layouts import BAD_LABELS, GOOD_LABELS
from modelyard.datasets.records import column_key
from modelyard.datasets.rows import ChatRow, Row
from modelyard.datasets.services import ranked_replies
from modelyard.datasets.turns import (
    UNFINISHED,
    add_reasoning,
    history_of,
    is_trained,
    messages_of,
    open_transcript_of,
    reply_in,
    transcript_of,
    turns_of,
    with_native_calls,
)
from modelyard.datasets.values import (
    BadRecordError,
    Extras,
    LeftOutError,
    as_json,
    is_blank,
    looks_like_list,
    parsed,
    structured,
    text_of,
    with_input,
)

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

_MAX_RANKED_REPLIES = 32
_TIES = re.compile(r"tie.*|draw|equal|same|both.*|neither")
_SCORE_SIGNS = {"score": 1, "overall_score": 1, "rating": 1, "reward": 1, "rank": -1}
_SAME_REPLIES = "its chosen and rejected replies are the same. Change or remove one."
_Ranking = list[tuple[float, list[Message]]]


class Features:
    """Reads a record's values by feature (prompt, completion, label and so on), and tracks which columns it used."""

    def __init__(
        self,
        fields: Mapping[str, Any],
        columns: Mapping[str, str],
        extras: Extras,
        has_pictures: bool = False,
    ) -> None:
        self._fields, self.columns, self.extras = fields, columns, extras
        self._has_pictures = has_pictures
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
        """The name of a feature's column, quoted for an error message."""
        return repr(self.columns.get(feature, feature))

    def need(self, feature: str) -> Any:
        """A feature's value. Raises if the column is missing or empty."""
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
        """Attach the record's reasoning column to the last reply, if that column holds text."""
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
        """Refuse a record with media. A single address that no text refers to counts as an ordinary unused column."""
        for key, value in self.unused().items():
            if is_picture_name(value) and not self._has_pictures and PLACEHOLDER in str(self._fields):
                raise BadRecordError(
                    f"it has {PLACEHOLDER} but no `images`. Name their column: `columns: {{images: {key[:40]}}}`."
                )
            if (media := MEDIA_KEY.fullmatch(key)) and value and value != "[]":
                is_address = isinstance(value, str) and not looks_like_list(value)
                if not is_address or f"<{media[1]}>" in str(self._fields):
                    raise media_error(key)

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


# Building the rows


def rows_of(layout: Layout, record: Features) -> list[Row]:
    """Convert a record to one row, or to a pair for every two ranked replies. A tie gives no row."""
    rows: list[Any]
    match layout:
        case "text":
            return [{"text": text_of(record.need("text"), record.what("text"))}]
        case "openai" | "sharegpt":
            record.need("messages")
            messages = record.context()
            if messages and messages[-1]["role"] != "assistant" and "completion" in record.columns:
                messages = _continued(*record.exchange())
            rows = [{"messages": record.with_reasoning(messages)}]
        case "classification":
            rows = [{"messages": _classified(record)}]
        case "chosen_rejected":
            rows = [_pair(*_chosen_and_rejected(record))]
            if rows[0] is None:
                raise BadRecordError(_SAME_REPLIES)
        case "ranked":
            rows = _pairs(record.context(), _ranking(record))
        case "message_tree":
            if not isinstance(root := record.need("prompt"), dict):
                raise BadRecordError(f"{record.what('prompt')} should be a message with its 'replies'.")
            rows = [pair for context, ranking in ranked_replies(root) for pair in _pairs(context, ranking)]
        case "comparison":
            rows = _compared(record)
        case "labelled":
            rows = [_labelled(record)]
        case _:
            if is_blank(record.get("input")):
                record.need("prompt")
            messages = _continued(*record.exchange())
            rows = [{"messages": record.with_reasoning(messages)}]
    tools = record.tools()
    return [_with_tools(row, tools) for row in rows if row]


def prompt_of(record: Features) -> ChatRow | None:
    """A record's chat, if that waits for the assistant's reply."""
    messages, tools = with_native_calls(record.context(), record.tools())
    roles = [turn["role"] for turn in messages]
    if "user" not in roles or roles[-1] == "assistant":
        return None
    record.refuse_media()
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def _with_tools(row: Any, tools: list[Tool]) -> Any:
    for side, turns in row.items():
        if side != "label" and (tools or any("<tool" in message_text(turn) for turn in turns)):
            row[side], tools = with_native_calls(turns, tools)
    if "messages" in row:
        _check_answered(row["messages"])
    elif "chosen" in row and row["chosen"] == row["rejected"]:
        raise BadRecordError(_SAME_REPLIES)
    return row | {"tools": tools} if tools else row


def _classified(record: Features) -> list[Message]:
    context = record.context()
    if "text" in record.columns or not context:
        is_instruction = context and context[-1]["role"] == "user" and isinstance(context[-1]["content"], str)
        instruction = message_text(context.pop()) if is_instruction else ""
        text = text_of(record.need("text"), record.what("text"))
        context.append({"role": "user", "content": with_input(instruction, text)})
    label, what = record.need("label"), record.what("label")
    if isinstance(label, list) and len(label) > 1:
        raise BadRecordError(
            f"{what} lists several labels. Join them into one text, as the model should reply."
        )
    [label] = label if isinstance(label, list) else [label]
    return context + turns_of(text_of(label, what), "assistant", what)


def _continued(context: list[Message], reply: list[Message]) -> list[Message]:
    """Join a context and its reply. The reply may be a whole conversation, which repeats the prompt."""
    if not context or context[-1] not in reply or reply[0]["role"] == "assistant":
        return context + reply
    if reply[: len(context)] == context:
        return reply
    if reply[0] == context[-1]:
        return context + reply[1:]
    return [turn for turn in context[:1] if turn["role"] == "system" != reply[0]["role"]] + reply


def _check_answered(messages: list[Message]) -> None:
    roles = [message["role"] for message in messages]
    if "user" not in roles:
        raise BadRecordError("the user never speaks. Add a prompt or remove the row.")
    if "assistant" not in roles[roles.index("user") :]:
        raise BadRecordError(
            "the assistant never replies, so there is nothing to learn. Add a reply, or a `teacher`."
        )
    _check_trained(messages[roles.index("user") :])


def _check_trained(turns: list[Message]) -> None:
    if not any(map(is_trained, turns)):
        raise BadRecordError(
            "every reply is context only, so there is nothing to learn. Give one a weight of 1."
        )


def _chosen_and_rejected(record: Features) -> tuple[list[Message], list[Message], list[Message]]:
    context, sides = record.context(), [record.reply("chosen"), record.reply("rejected")]
    # TRL's implicit prompt is the start that two texts share. Any other column might be the real prompt.
    if not context and not record.unused() and all(len(side) == 1 for side in sides):
        texts = [message_text(side[0]) for side in sides]
        prompt = re.sub(r"(?<!\S)\S*\Z", "", os.path.commonprefix(texts))  # noqa: RUF071
        if prompt.strip() and all(text[len(prompt) :].strip() for text in texts):
            record.extras.notes.add(
                "there is no prompt, so the words that both replies start with are taken for it."
            )
            context = [{"role": "user", "content": prompt.strip()}]
            sides = [
                [{**side[0], "content": text[len(prompt) :]}] for side, text in zip(sides, texts, strict=True)
            ]
    return context, sides[0], sides[1]


def _pair(context: list[Message], chosen: list[Message], rejected: list[Message]) -> Row | None:
    if chosen == rejected:
        return None
    if chosen and (chosen[0]["role"] != "assistant" or not context):
        # Each side is a whole conversation, and the prompt is what they share.
        shared = 0
        while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
            shared += 1
        system = [turn for turn in context[:1] if turn["role"] == "system" != chosen[0]["role"]]
        context, chosen, rejected = system + chosen[:shared], chosen[shared:], rejected[shared:]
    elif context[-len(chosen) :] == chosen:
        context = context[: -len(chosen)]
    _check_exchange(context, chosen)
    _check_exchange(context, rejected)
    return {"prompt": context, "chosen": chosen, "rejected": rejected}


def _check_exchange(prompt: list[Message], reply: list[Message]) -> None:
    if not reply or reply[0]["role"] != "assistant":
        raise BadRecordError("a reply must start with the assistant, after a prompt that both replies share.")
    if not any(turn["role"] == "user" for turn in prompt):
        raise BadRecordError("it has no prompt. Add one, or name its column under `columns`.")
    if prompt[-1]["role"] == "assistant":
        raise BadRecordError("its prompt already ends with the assistant's reply. End it with the user.")
    _check_trained(reply)


def _ranking(record: Features) -> _Ranking:
    what = record.what("completion")
    listed = structured(record.need("completion"), what)
    if not isinstance(listed, list) or len(listed) < 2:
        raise BadRecordError(f"{what} should list 2 to {_MAX_RANKED_REPLIES} replies, the best first.")
    key = next(
        (key for key in _SCORE_SIGNS if all(isinstance(reply, dict) and key in reply for reply in listed)),
        None,
    )
    if key is None or "scores" in record.columns or "ranks" in record.columns:
        scores = _scores(record, len(listed))
    else:
        scores = [_SCORE_SIGNS[key] * number for number in _numbers([reply[key] for reply in listed])]
        if not scores or not all(map(math.isfinite, scores)):
            raise BadRecordError(f"each reply in {what} should have a number for its {key!r}.")
        listed = [_scored_reply(reply | {key: None}, record) for reply in listed]
    replies = [turns_of(reply, "assistant", f"a reply in {what}", record.extras) for reply in listed]
    return list(zip(scores, replies, strict=True))


def _scored_reply(reply: dict[str, Any], record: Features) -> Any:
    """The reply in an object that also holds its score. That object may be a message itself."""
    for key in ("completion", "response", "answer", "output"):
        if key in reply:
            record.extras.ignore(reply | {key: None})
            return reply[key]
    return reply


def _pairs(context: list[Message], ranking: _Ranking) -> list[Row | None]:
    if len(ranking) > _MAX_RANKED_REPLIES:
        raise BadRecordError(f"it ranks more than the limit of {_MAX_RANKED_REPLIES} replies. Remove some.")
    ranking = sorted(ranking, key=lambda entry: -entry[0])
    # A reply that is listed twice keeps its better place. Otherwise it would both beat and lose to the replies
    # between the two.
    ranking = [entry for place, entry in enumerate(ranking) if all(entry[1] != e[1] for e in ranking[:place])]
    return [
        _pair(context, better, worse)
        for (high, better), (low, worse) in itertools.combinations(ranking, 2)
        if high > low
    ]


def _scores(record: Features, count: int) -> list[float]:
    """A score for each of the replies, where higher is better."""
    for feature, sign in (("scores", 1), ("ranks", -1)):
        if feature in record.columns:
            numbers = _numbers(record.need(feature))
            if len(numbers) != count or not all(map(math.isfinite, numbers)):
                raise BadRecordError(
                    f"{record.what(feature)} should list a number for each of the {count} replies."
                )
            return [sign * number for number in numbers]
    for column, value in record.unused().items():
        if looks_like_list(value) and len(_numbers(value)) == count:
            raise BadRecordError(
                f"{column[:40]!r} has a number for each reply, so they may not be listed best first. If higher "
                f"is better, set `columns: {{scores: {column[:40]}}}`; if lower is, rename it to `rank`; "
                "otherwise remove it."
            )
    record.extras.notes.add("the replies have no scores, so they are taken as ranked with the best first.")
    return [-place for place in range(count)]


def _numbers(value: Any) -> list[float]:
    """The numbers that `value` lists, or none if it holds anything else."""
    try:
        listed = structured(value, "it")
        return [float(number) for number in listed] if isinstance(listed, list) else []
    except (BadRecordError, TypeError, ValueError, OverflowError):
        return []


def _compared(record: Features) -> list[Row | None]:
    first, second = record.reply("reply_a"), record.reply("reply_b")
    winner = column_key(_normalized(record, "winner"))
    if _TIES.fullmatch(winner):
        return []
    a, b = column_key(record.columns["reply_a"]), column_key(record.columns["reply_b"])
    # A number counts only if a column's name ends in it: 1 is the first of 1 and 2, the second of 0 and 1.
    marks = (a[-1], b[-1]) if a[:-1] == b[:-1] else ("a", "b")
    mark = re.sub(r"^(model|output|response|reply|answer|completion)_?", "", winner)
    if winner in (a, "left", "first") or mark in (marks[0], "a"):
        return [_pair(record.context(), first, second)]
    if winner in (b, "right", "second") or mark in (marks[1], "b"):
        return [_pair(record.context(), second, first)]
    raise BadRecordError(
        f"{record.what('winner')} is {winner[:40]!r}, which does not say whether {a!r} or {b!r} is better. "
        f"Write {marks[0]}, {marks[1]} or tie."
    )


def _labelled(record: Features) -> Row:
    label = _normalized(record, "label").replace(" ", "_")
    if label not in GOOD_LABELS and label not in BAD_LABELS:
        raise BadRecordError(
            f"{record.what('label')} is {label[:40]!r}, which is neither good nor bad. Write true or false, "
            "or set `layout` (to alpaca or openai, say) to train on every reply and ignore this column."
        )
    prompt = record.context()
    if "completion" in record.columns or "messages" not in record.columns:
        completion = record.turns("completion", "assistant")
    else:
        prompt, completion = prompt[:-1], prompt[-1:]
    _check_exchange(prompt, completion)
    return {"prompt": prompt, "completion": record.with_reasoning(completion), "label": label in GOOD_LABELS}


def _normalized(record: Features, feature: str) -> str:
    word = text_of(record.need(feature), record.what(feature)).strip().lower()
    return re.sub(r"\.0*$", "", word)
