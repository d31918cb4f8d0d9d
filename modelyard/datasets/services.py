"""Rewrites the records that particular services and trainers export, so that they have the usual column names.

It also reads multiple-choice questions and OpenAssistant's message trees.
"""

import itertools
import re
import string
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from modelyard.chat.messages import Message
from modelyard.datasets.turns import messages_of
from modelyard.datasets.values import (
    MAX_NESTING,
    BadRecordError,
    Extras,
    RawRecord,
    is_blank,
    looks_like_list,
    parsed,
    structured,
    text_of,
    with_input,
)

_Fields = dict[str, Any]
_SYSTEM_NAMES = {"systeminstruction": "system", "system_instruction": "system"}
# These apply only if no layout fits otherwise: in a record with `output`, `summary` is just another column.
_OTHER_NAMES = {
    **dict.fromkeys(("contents", "thread", "prompt_messages"), "messages"),
    **dict.fromkeys(("input_text", "text_input", "message_1", "article", "request"), "input"),
    **dict.fromkeys(("sentence", "utterance", "review", "tweet"), "text"),
    **dict.fromkeys(("output_text", "message_2", "generation", "revision", "solution", "summary"), "output"),
    "answerkey": "answer",
    "chosen_messages": "chosen",
    "rejected_messages": "rejected",
    "candidate_0": "response_0",
    "candidate_1": "response_1",
}
_ONE_HOT = {"winner_model_a": "a", "winner_model_b": "b", "winner_tie": "tie"}
_SERVICE_COLUMNS = frozenset(
    (*_SYSTEM_NAMES, *_ONE_HOT, "toolconfig", "messages", "segments", "labels", "article", "answers")
)
_ENVELOPES = ("inputs", "outputs", "data")
_QUESTIONS = ("question", "prompt", "query", "instruction", "input")
_ANSWERS = ("answer", "answerkey", "label", "correct_answer", "expected", "reference", "output")

_FLAT_COLUMNS = {"message_tree_id", "message_id", "role", "text"}
_PARENT_NOT_ABOVE = "a message's parent is not above it. Keep each tree's rows together, with parents first."


def unwrapped(fields: _Fields, keep: Collection[str] = ()) -> _Fields:
    """Turn what LangSmith, Langfuse and Label Studio nest into columns, except within the columns in `keep`."""
    if "expectedoutput" in fields and not keep:  # an item of a Langfuse dataset
        is_nested = (
            isinstance(inner := parsed(fields.get("input")), dict) and not {"role", "messages"} & inner.keys()
        )
        fields = _renamed(
            fields, {"expectedoutput": "expected_output", "input": "inputs" if is_nested else "input"}
        )
    for key in _ENVELOPES:
        if key in fields and key not in keep and isinstance(inner := parsed(fields[key]), dict):
            lifted = {name.strip().lower(): value for name, value in inner.items()}
            if key != "data" or any(name.startswith("annotations") for name in fields):
                fields = lifted | _without(fields, key)
    if "annotations" not in keep and _lists_objects(fields.get("annotations"), "result"):
        return _without(fields, "annotations") | _annotated(fields["annotations"])
    return fields


def _annotated(annotations: list[_Fields]) -> _Fields:
    """Read Label Studio's annotations. A single field becomes the label or reply, and several keep their names."""
    found: dict[str, tuple[str, Any]] = {}
    for annotation in (each for each in annotations if not each.get("was_cancelled")):
        for result in annotation["result"] if isinstance(annotation["result"], list) else []:
            match result:
                case {"from_name": str(name), "value": {"choices": list(given)}}:
                    entry = ("label", given)
                case {"from_name": str(name), "value": {"text": list(given)}}:
                    entry = ("answer", given)
                case _:
                    continue
            if found.setdefault(name.lower(), entry) != entry:
                raise BadRecordError(f"its annotations disagree on {name[:40]!r}. Keep the right one.")
    return dict(found.values()) if len(found) == 1 else {name: given for name, (_, given) in found.items()}


def choices_of(fields: _Fields) -> tuple[list[str], list[str]]:
    """The texts of a question's choices and the columns that hold them, or two empty lists."""
    choices, columns = _choices(fields)
    return list(choices.values()), columns


def asking_with(question: str, choices: Iterable[str]) -> str:
    """Ask a multiple-choice question, in the same words for training and for a test set."""
    return f"{_with_listed(question, choices)}\n\nAnswer with only the letter of the right choice."


def with_choices(fields: _Fields, question: str | None = None, answer: str | None = None) -> _Fields:
    """Put a question's choices below it. An answer that names one of them becomes its letter."""
    choices, columns = _choices(fields)
    if not choices or "solution" in fields:
        return fields
    question = question or next((key for key in _QUESTIONS if key in fields), "")
    answer = answer or next((key for key in _ANSWERS if key in fields), "")
    if not isinstance(asked := fields.get(question), str) or is_blank(asked):
        return fields
    if (place := _choice_index(fields.get(answer), choices)) is None:
        return _without(fields, *columns) | {question: _with_listed(asked, choices.values())}
    changes = {question: asking_with(asked, choices.values()), answer: string.ascii_uppercase[place]}
    return _without(fields, *columns) | changes


def _with_listed(question: str, choices: Iterable[str]) -> str:
    lines = (f"{letter}. {text}" for letter, text in zip(string.ascii_uppercase, choices, strict=False))
    return with_input(question, "\n".join(lines))


def _choices(fields: _Fields) -> tuple[dict[str, str], list[str]]:
    """Each choice's text by the label that the file gives it, and the columns that hold them."""
    if "choices" in fields or "options" in fields:
        columns = ["choices" if "choices" in fields else "options"]
        choices = _lettered(parsed(fields[columns[0]]))
    elif "c" in fields:
        columns = list(itertools.takewhile(fields.__contains__, string.ascii_lowercase))
        choices = _lettered({key.upper(): fields[key] for key in columns if not is_blank(fields[key])})
    else:
        return {}, []
    return (choices, columns) if 2 <= len(choices) <= len(string.ascii_uppercase) else ({}, [])


def _choice_index(answer: Any, choices: dict[str, str]) -> int | None:
    """Which choice an answer names, by its label, its text or its index."""
    given, texts = str(answer).strip(), list(choices.values())
    if given in choices:
        return list(choices).index(given)
    places = {texts.index(given)} if given in texts else set()
    if not re.fullmatch("[0-9]{1,2}", given):
        return min(places, default=None)
    if int(given) < len(texts):
        places = {int(given)} if isinstance(answer, int) else places | {int(given)}
    if len(places) != 1:
        raise BadRecordError(
            f"its answer {given} does not name exactly one choice, by its text or counting from 0. Write each "
            "row's answer as a letter."
        )
    return places.pop()


def _lettered(choices: Any) -> dict[str, str]:
    match choices:
        case {"label": list(letters), "text": list(texts)} if len(letters) == len(texts):
            pairs = list(zip(map(str, letters), texts, strict=True))
        case dict() if all(len(key) == 1 for key in choices):
            pairs = list(choices.items())
        case list() if len(choices) <= len(string.ascii_uppercase):
            pairs = list(zip(string.ascii_uppercase, choices, strict=False))
        case _:
            return {}
    if any(isinstance(text, list | dict) for _, text in pairs):
        return {}
    return {letter: text_of(text, "a choice") for letter, text in pairs}


def in_usual_shape(fields: _Fields, extras: Extras) -> _Fields:
    """Rewrite a record that is recognizably in one service's format. Any other is returned unchanged."""
    if _SERVICE_COLUMNS.isdisjoint(fields):
        return fields
    fields = _renamed(fields, _SYSTEM_NAMES)
    if isinstance(config := fields.get("toolconfig"), dict) and "tools" in config and "tools" not in fields:
        extras.ignore(config | {"tools": None})
        fields = _without(fields, "toolconfig") | {"tools": config["tools"]}
    if "question" in fields and "context" not in fields and "input" not in fields:
        fields = _renamed(fields, {"article": "context"})
    if isinstance(turns := fields.get("messages"), list) and turns and isinstance(turns[-1], dict):
        return _conversation(fields, turns)
    if fields.keys() >= {*_ONE_HOT, "prompt", "response_a", "response_b"}:
        return _arena_battle(fields)
    if fields.keys() >= {"prompt", "completions", "labels"}:
        return _steps(fields, extras)
    if _lists_objects(fields.get("segments"), "label"):
        return _segments(fields, extras)
    if _lists_objects(fields.get("answers"), "rank"):
        return _renamed(fields, {"answers": "responses"})
    return fields


def with_other_names(fields: _Fields) -> _Fields:
    """Rename the columns that have a service's own names, in a record that fits no layout as it is."""
    if "solution" in fields and isinstance(choices := fields.get("choices"), list) and "input" not in fields:
        fields = _without(fields, "choices") | {
            "input": "\n".join(text_of(one, "a choice") for one in choices)
        }
    if "label" in fields and isinstance(fields.get("completion"), list):  # the whole conversation
        return _renamed(fields, {"completion": "messages"})
    match fields.get("answers"):
        case {"text": list(answers)}:  # SQuAD
            fields = {"answer": answers} | _without(fields, "answers")
        case str() | [str() | {"name": _}, *_]:  # texts, or xLAM's calls
            fields = _renamed(fields, {"answers": "answer"})
    return _renamed(fields, _OTHER_NAMES)


def _renamed(fields: _Fields, names: dict[str, str]) -> _Fields:
    for old, new in names.items():
        if old in fields and new not in fields:
            fields = {new if key == old else key: value for key, value in fields.items()}
    return fields


def _without(fields: _Fields, *keys: str) -> _Fields:
    return {key: value for key, value in fields.items() if key not in keys}


def _lists_objects(value: Any, key: str) -> bool:
    return (
        isinstance(value, list) and bool(value) and all(isinstance(one, dict) and key in one for one in value)
    )


def _conversation(fields: _Fields, turns: list[Any]) -> _Fields:
    last = turns[-1]
    if _lists_objects(last.get("candidates"), "preferenceLabel"):  # Bedrock's preferences
        replies = [
            _without(reply, "preferenceLabel") | {"score": int(reply["preferenceLabel"] == "preferred")}
            for reply in last["candidates"]
        ]
        return fields | {"messages": turns[:-1], "responses": replies}
    if (
        "rejected_response" in fields
        and last.get("role") == "assistant"
        and not any("chosen" in key for key in fields)
    ):
        return fields | {"messages": turns[:-1], "chosen": last}
    return _renamed(fields, {"context": "system"}) if "author" in last else fields  # Vertex's older chats


def _arena_battle(fields: _Fields) -> _Fields:
    """Read a row of the Chatbot Arena's tables, whose cells list a text for each turn."""
    winners = [side for key, side in _ONE_HOT.items() if str(fields[key]).lower() in ("1", "1.0", "true")]
    if len(winners) != 1:
        raise BadRecordError(f"exactly one of {', '.join(_ONE_HOT)} should be 1.")
    prompts, battle = (
        _texts(fields["prompt"]),
        _without(fields, *_ONE_HOT, "prompt", "response_a", "response_b"),
    )
    for side in "ab":
        replies = _texts(fields[f"response_{side}"])
        if len(replies) != len(prompts):
            raise BadRecordError(
                f"'response_{side}' should list a reply for each of the {len(prompts)} prompts."
            )
        battle[f"conversation_{side}"] = [
            {"user": prompt, "assistant": reply or ""} for prompt, reply in zip(prompts, replies, strict=True)
        ]
    return battle | {"winner": winners[0]}


def _texts(cell: Any) -> list[Any]:
    try:
        return list(structured(cell, "it")) if looks_like_list(cell) else [cell]
    except (BadRecordError, TypeError):  # text that only starts with a bracket
        return [cell]


def _steps(fields: _Fields, extras: Extras) -> _Fields:
    """Read TRL's stepwise supervision: the steps of one reply, with a label for each."""
    steps, labels = _texts(fields["completions"]), [str(label).lower() for label in _texts(fields["labels"])]
    if len(steps) != len(labels) or not set(labels) <= {"true", "false"}:
        return fields
    extras.notes.add("the steps of a reply are joined, and it counts as good only if every step is.")
    reply = "\n".join(text_of(step, "a step") for step in steps)
    return _without(fields, "completions", "labels") | {"completion": reply, "label": "false" not in labels}


def _segments(fields: _Fields, extras: Extras) -> _Fields:
    """Read Axolotl's template-free text, in which each segment is trained or not."""
    runs = itertools.groupby(fields["segments"], key=lambda segment: bool(segment["label"]))
    turns = [
        {
            "role": "assistant" if trained else "user",
            "content": "".join(text_of(one.get("text"), "a segment") for one in run),
        }
        for trained, run in runs
    ]
    extras.notes.add(
        "the segments are read as a chat, with the trained ones as replies, and get the chat template."
    )
    return _without(fields, "segments") | {
        "messages": [turn for turn in turns if not is_blank(turn["content"])]
    }


# OpenAssistant's message trees, in which each message lists its replies and each reply has a rank


def is_tree(value: object) -> bool:
    return isinstance(value, dict) and "replies" in value


def with_trees_joined(records: Iterator[RawRecord]) -> Iterator[RawRecord]:
    """Join each run of records that are single messages of one tree. Other records pass through."""
    for tree, run in itertools.groupby(records, _tree_id):
        if tree is None:
            yield from run
        else:
            yield _joined(list(run))


def ranked_replies(
    root: _Fields, before: tuple[Message, ...] = ()
) -> Iterator[tuple[list[Message], list[tuple[float, list[Message]]]]]:
    """Yield each conversation that ends with the user, and its ranked replies with their scores."""
    context, replies = [*before, *_turn(root)], _replies(root)
    if context and context[-1]["role"] == "user":
        yield context, [(-rank, _turn(reply)) for reply in replies if (rank := _rank(reply)) is not None]
    for reply in replies:
        yield from ranked_replies(reply, tuple(context))


def best_thread(root: _Fields) -> list[Message]:
    """Follow the best-ranked reply at each turn, and return that conversation up to its last answer."""
    thread, node = _turn(root), root
    while replies := _replies(node):
        node = min(
            replies, key=lambda reply: ((rank := _rank(reply)) is None, rank or 0, not reply.get("replies"))
        )
        thread += _turn(node)
    return thread[:-1] if len(thread) > 1 and thread[-1]["role"] == "user" else thread


def _turn(node: _Fields) -> list[Message]:
    return messages_of(
        [{"role": node.get("role"), "content": node.get("text", node.get("content"))}], "the tree"
    )


def _replies(node: _Fields) -> list[_Fields]:
    """A message's replies, without those that were deleted or failed their review."""
    replies = node.get("replies") or []
    if not isinstance(replies, list) or not all(isinstance(reply, dict) for reply in replies):
        raise BadRecordError("'replies' should be a list of messages.")
    return [
        reply
        for reply in replies
        if str(reply.get("deleted")).lower() != "true" and str(reply.get("review_result")).lower() != "false"
    ]


def _rank(node: _Fields) -> float | None:
    try:
        return None if is_blank(node.get("rank")) else float(node["rank"])
    except (TypeError, ValueError, OverflowError):
        raise BadRecordError(
            f"a reply's rank is {str(node['rank'])[:40]!r}. Write a number, 0 for the best."
        ) from None


def _tree_id(record: RawRecord) -> str | None:
    is_message = (
        not record.fault and "message_tree_id" in record.value and record.value.keys() >= _FLAT_COLUMNS
    )
    return str(record.value["message_tree_id"]) if is_message else None


def _joined(messages: list[RawRecord]) -> RawRecord:
    root, *others = (record.value | {"replies": []} for record in messages)
    found, fault = {str(root["message_id"]): (root, 1)}, None
    for node in others:
        parent, depth = found.get(str(node.get("parent_id")), (None, 0))
        if parent is None or depth >= MAX_NESTING:
            fault = (
                f"its tree is deeper than the limit of {MAX_NESTING} messages. Cut it."
                if parent
                else _PARENT_NOT_ABOVE
            )
            break
        parent["replies"].append(node)
        found[str(node["message_id"])] = node, depth + 1
    return RawRecord(
        messages[0].line, {"prompt": root}, fault if is_blank(root.get("parent_id")) else _PARENT_NOT_ABOVE
    )
