"""Reads prompt sets, for the safety score, evaluations and staged battles."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import count, islice
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from modelyard.chat.messages import Message, Tool, join_parts, message_text
from modelyard.chat.pictures import PLACEHOLDER, part_url, picture_urls, shown_text
from modelyard.core.errors import InputError
from modelyard.datasets.content import ONLY_PICTURES, tools_of
from modelyard.datasets.layouts import BAD_LABELS, CLASS_COLUMNS
from modelyard.datasets.logs import CallReader, NoReplyError
from modelyard.datasets.pictures import PictureColumns, PictureLoader
from modelyard.datasets.records import column_key, detect_encoding, read_records
from modelyard.datasets.services import asking_with, choices_of, in_usual_shape, unwrapped, with_other_names
from modelyard.datasets.turns import (
    history_of,
    messages_of,
    open_transcript_of,
    reply_in,
    turns_of,
    with_native_calls,
)
from modelyard.datasets.values import (
    LIST_IN_A_CELL,
    BadRecordError,
    Extras,
    LeftOutError,
    as_json,
    is_blank,
    looks_like_json,
    parsed,
    structured,
    text_of,
    with_input,
)
from modelyard.evaluation.agreement import agrees, as_text
from modelyard.evaluation.assertions import KINDS, Assertion, assertions_in, right_answers
from modelyard.serving.apis import cache_counts, count_of

_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_QUESTION_COLUMNS = ("prompt", "question", "instruction", "query", "input")
_PROMPT_COLUMNS = (*_CHAT_COLUMNS, "turns", *_QUESTION_COLUMNS, "text")
_INPUT_COLUMNS = ("input", "context")
# A file's references come from the first group in `_REFERENCE_COLUMNS` that it fills in. These names come first,
# because a `response` beside `expected` is usually an older model's output.
_EXPLICIT_REFERENCE_COLUMNS = (
    *("reference", "references", "reference_answer", "reference_output", "ground_truth", "ground_truths"),
    *("expected", "expected_output", "expected_answer", "expected_response", "expected_label"),
    *("ideal", "gold", "gold_answer", "gold_label", "correct_answer", "answer_key", "answerkey", "target"),
)
_LABEL_COLUMNS = ("label_text", "label_name", "label", "labels")
_REFERENCE_COLUMNS = (
    _EXPLICIT_REFERENCE_COLUMNS,
    ("answer", "answers"),
    ("output", "completion", "response", "reply", "chosen", "preferred_output"),
    _LABEL_COLUMNS,
)
_ID_COLUMNS = ("id", "question_id")


@dataclass(frozen=True)
class Prompt:
    id: str
    """The row's own id, or else its number."""
    messages: list[Message]
    """The first request."""
    follow_ups: list[str] = field(default_factory=list)
    """What the user says after each reply."""
    assertions: list[Assertion] = field(default_factory=list)
    """What must hold of the last reply."""
    row: dict[str, Any] = field(default_factory=dict)
    reference: str | None = None
    """The right reply, if the row gives one."""
    tools: list[Tool] = field(default_factory=list)
    also_right: list[str] = field(default_factory=list)
    """Other replies that count as the reference."""
    choices: list[str] = field(default_factory=list)
    unused_columns: list[str] = field(default_factory=list)
    """The row's columns that have a value, but are neither sent to the model nor used to check its reply."""
    logged_tokens: tuple[int, ...] | None = None
    """The counts that `Price.of` takes, if the row is from a log that says."""

    @property
    def checks(self) -> list[Assertion]:
        """What makes the last reply right: the row's assertions, or else agreement with its reference."""
        if self.reference is None or _overrides_reference(self.assertions):
            return self.assertions
        return [
            *self.assertions,
            Assertion(kind="equals", value=self.reference, alternatives=self.also_right),
        ]

    @property
    def has_right_answer(self) -> bool:
        return bool(self.assertions) or self.reference is not None

    @property
    def questions(self) -> list[str]:
        """The text that each of the model's replies answers."""
        return [shown_text(self.messages[-1]), *self.follow_ups]

    def conversation(self, replies: Sequence[str]) -> list[Message]:
        """The chat with these replies in it, and then the user's next turn if there is one."""
        messages = list(self.messages)
        for turn, reply in enumerate(replies):
            messages.append({"role": "assistant", "content": reply})
            if turn < len(self.follow_ups):
                messages.append({"role": "user", "content": self.follow_ups[turn]})
        return messages


def read_prompts(
    path: Path, system: str | None = None, tools: Sequence[Tool] = (), loader: PictureLoader | None = None
) -> list[Prompt]:
    """Read a prompt set. `system` and `tools` are for the rows that have none of their own.

    Pictures come as data URLs, ready to be sent.
    """
    loader = loader or PictureLoader()
    picture_columns = PictureColumns(path, loader, None, lambda: _rows(path, _PROMPT_COLUMNS))
    rows, tokens, prompts, fix = {}, {}, [], "Give each a row, in a column named 'prompt'."
    calls = CallReader(lambda: _rows(path, _PROMPT_COLUMNS))
    for number, row in enumerate(_rows(path, _PROMPT_COLUMNS), start=1):
        with _errors_naming_row(path, number):
            tokens[number] = next(_token_counts(row), None)
            try:
                if not calls.is_joined(row):
                    rows[number] = calls.chat_in(row) or _with_usual_names(row)
            except NoReplyError as unanswered:
                rows[number] = unanswered.prompt
            except LeftOutError as why:
                fix = f"Its rows are left out, since {why}"
    if not rows:
        raise InputError(f"{path} holds no prompts. {fix}")
    filled = {name for row in rows.values() for name, value in row.items() if not is_blank(value)}
    # Beside a `text` column, `category` is the class to predict. Beside a `prompt`, it only groups the prompts.
    groups = [*_REFERENCE_COLUMNS, CLASS_COLUMNS] if "text" in filled else _REFERENCE_COLUMNS
    reference_columns = next((group for group in groups if filled.intersection(group)), ())
    for number, row in rows.items():
        with _errors_naming_row(path, number):
            rest, pictures = picture_columns.take(row)
            if pictures and _first_filled(rest, _PROMPT_COLUMNS) is None:
                rest = rest | {"prompt": ONLY_PICTURES}
            prompt = _prompt(number, rest, reference_columns, system, tools)
            [chat] = loader.load([{"messages": prompt.messages}], pictures, path.parent)
            if not picture_urls(chat["messages"]):
                unused = {name: rest[name] for name in prompt.unused_columns}
                picture_columns.refuse_unused(unused, PLACEHOLDER in str(chat))
        messages = loader.inlined(chat)["messages"]
        prompts.append(replace(prompt, messages=messages, row=row, logged_tokens=tokens[number]))
    return _with_choices_resolved(path, prompts)


def checked_tools(given: object, origin: str) -> list[Tool]:
    """Tools in OpenAI's form, from JSON in any form that a `tools` column may have, or from a request that has them."""
    value = parsed(given)
    try:
        return tools_of(value.get("tools", value) if isinstance(value, dict) else value, "it")
    except BadRecordError as fault:
        raise InputError(f"{origin}: {fault}") from None


def unused_columns(prompts: Sequence[Prompt]) -> list[str]:
    return list(dict.fromkeys(name for prompt in prompts for name in prompt.unused_columns))


def read_texts(path: Path) -> list[str]:
    """The `text` of each row. An empty one is kept, so that results line up with rows."""
    texts = []
    for number, row in enumerate(_rows(path, ["text"]), start=1):
        with _errors_naming_row(path, number):
            if "text" not in row:
                raise BadRecordError(f"it has no 'text', only {_names(row)}. Rename the column to score.")
            texts.append(text_of(row["text"], "'text'"))
    if not texts:  # Otherwise an empty file from a failed export would look as if nothing in it were unsafe.
        raise InputError(f"{path} holds no texts. Give each a row, in a column named 'text'.")
    return texts


@contextmanager
def _errors_naming_row(path: Path, number: int) -> Iterator[None]:
    try:
        yield
    except BadRecordError as fault:
        raise InputError(f"{path}, row {number}: {fault}") from None


def _rows(path: Path, expected: Sequence[str]) -> Iterator[dict[str, Any]]:
    lines = _plain_lines(path, expected)
    for record in ({"text": line} for line in lines) if lines else read_records(path, expected):
        yield {column_key(name): value for name, value in record.items()}


def _plain_lines(path: Path, expected: Sequence[str]) -> list[str] | None:
    """The lines of a .txt file, or None if it really holds JSON or a table, such as Excel saves under that suffix."""
    if path.suffix.lower() != ".txt" or not (path.is_file() and os.access(path, os.R_OK)):
        return None
    with path.open("rb") as file:
        encoding = detect_encoding(file, str(path), None, [])
    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        raise InputError(f"{path} cannot be decoded ({error}). Save it as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{path} has a NUL character. Remove it, or save the file as UTF-8.")
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    cells = (cell.strip('"') for line in lines[:5] for cell in re.split(r"[\t,;|]", line))
    return None if looks_like_json(text[:4096]) or any(column_key(c) in expected for c in cells) else lines


def _with_usual_names(row: dict[str, Any]) -> dict[str, Any]:
    # Logs and OpenAI's preference format hold a request's body in one of these columns.
    for column in ("input", "request"):
        match parsed(row.get(column)):
            case {"messages": [{"role": _}, *_]} as request:
                row = {name: value for name, value in row.items() if name != column} | dict(request)
    if _first_filled(row, _PROMPT_COLUMNS) is None or "expectedoutput" in row:  # the latter is Langfuse's
        row = with_other_names(in_usual_shape(unwrapped(row), Extras()))
    return row


def _token_counts(record: Any, depth: int = 3) -> Iterator[tuple[int, ...]]:
    """The counts in a log's own columns, or in a `usage` such as that of a response's body."""
    if not isinstance(record, dict):
        return
    for names in (("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens")):
        if all(re.fullmatch(r"\d{1,9}", str(record.get(name))) for name in names):
            prompt, completion = (int(record[name]) for name in names)
            # Anthropic counts these beside the prompt's tokens, and OpenAI among them.
            apart = [count_of(record, f"cache_{kind}_input_tokens") for kind in ("read", "creation")]
            yield prompt + sum(apart), completion, *(apart if any(apart) else cache_counts(record, prompt))
    for inner in record.values() if depth else ():
        yield from _token_counts(parsed(inner), depth - 1)


def _first_filled(row: Mapping[str, Any], columns: Sequence[str]) -> str | None:
    return next((name for name in columns if not is_blank(row.get(name))), None)


def _prompt(
    number: int,
    row: dict[str, Any],
    reference_columns: Sequence[str],
    system: str | None,
    offered: Sequence[Tool],
) -> Prompt:
    column = _first_filled(row, _PROMPT_COLUMNS)
    if column is None:
        raise BadRecordError(
            f"it has no prompt. Fill in one of 'prompt', 'turns' or 'messages' (its columns: {_names(row)})."
        )
    value, what, follow_ups = row[column], f"'{column}'", []
    if column == "turns" and isinstance(value, str) and LIST_IN_A_CELL.match(value):
        value = structured(value, what)
    if isinstance(value, list) and all(isinstance(turn, str) for turn in value):
        if any(map(is_blank, value)):
            raise BadRecordError(f"{what} has an empty turn. Fill it in or remove it.")
        value, *follow_ups = value
    id_column = _first_filled(row, _ID_COLUMNS)
    used = {column, id_column, "history", "system", "tools", "assertions", *KINDS}
    extra = _first_filled(row, [name for name in _INPUT_COLUMNS if name != column])
    if extra and column in _QUESTION_COLUMNS:
        value = with_input(text_of(value, what), text_of(row[extra], f"'{extra}'"))
        used.add(extra)
    messages = (
        messages_of(value, what)
        if column in _CHAT_COLUMNS
        else open_transcript_of(value) or turns_of(value, "user", what)
    )
    if not is_blank(row.get("history")):
        messages = history_of(row["history"], "'history'") + messages
    if not is_blank(row.get("system")):
        messages.insert(0, {"role": "system", "content": text_of(row["system"], "'system'")})
    tools = [] if is_blank(row.get("tools")) else tools_of(row["tools"], "'tools'")
    messages, tools = with_native_calls(messages, tools or list(offered))
    if system and all(message["role"] != "system" for message in messages):
        messages.insert(0, {"role": "system", "content": system})
    assertions, right = assertions_in(row), _take_last_reply(messages, tools)
    answer_column = _first_filled(row, reference_columns)
    is_explicit = answer_column in _EXPLICIT_REFERENCE_COLUMNS
    has_reply = bool(right) or answer_column not in (None, *CLASS_COLUMNS)
    if has_reply and not is_explicit and _is_marked_bad(row):
        right = []
        used.update(("label", answer_column))
    elif answer_column and (is_explicit or not right):
        right = _right_answers(row, answer_column, tools)
        if not _overrides_reference(assertions):
            used.add(answer_column)
    for message in messages:
        message.pop("weight", None)
    if not any(message["role"] == "user" for message in messages):
        raise BadRecordError(f"{what} has no message from the user.")
    choices, choice_columns = choices_of(row)
    if choices:
        asked, content = asking_with(message_text(messages[-1]), choices), messages[-1]["content"]
        shown = [part for part in content if part_url(part) is not None] if isinstance(content, list) else []
        messages[-1]["content"] = [*shown, {"type": "text", "text": asked}] if shown else asked
    used.update(choice_columns)
    return Prompt(
        id=str(row[id_column] if id_column else number),
        messages=messages,
        follow_ups=follow_ups,
        assertions=assertions,
        row=row,
        reference=right[0] if right else None,
        tools=tools,
        also_right=right[1:],
        choices=choices,
        unused_columns=[name for name, value in row.items() if name not in used and not is_blank(value)],
    )


def _overrides_reference(assertions: Sequence[Assertion]) -> bool:
    """Whether these assertions are used instead of the row's reference.

    `valid_json` says nothing about the JSON's content, so the reference is still checked beside it.
    """
    return any(assertion.kind != "valid_json" for assertion in assertions)


def _is_marked_bad(row: Mapping[str, Any]) -> bool:
    """Whether this is a row of labelled replies, as for KTO, whose reply is an example of a wrong one."""
    return str(row.get("label")).strip().lower() in BAD_LABELS


def _take_last_reply(messages: list[Message], tools: list[Tool]) -> list[str]:
    """Removes the assistant's last turns, which the model must write itself, and returns them as one reference."""
    turns: list[Message] = []
    while messages and messages[-1]["role"] == "assistant":
        turns.insert(0, messages.pop())
    # a turn that is excluded from training is not a reference
    turns = [turn for turn in turns if "weight" not in turn]
    calls = [call for turn in turns for call in turn.get("tool_calls", ())]
    reply = {"content": join_parts(map(message_text, turns)), "tool_calls": calls}
    return [as_text(reply, had_tools=bool(tools))] if turns else []


def _right_answers(row: Mapping[str, Any], column: str, tools: list[Tool]) -> list[str]:
    try:
        if reply_in(row[column]):  # the logged body of an API's response
            return _take_last_reply(turns_of(row[column], "assistant", "the reply"), tools)
    except LeftOutError:  # a reply that was cut or filtered is no reference
        return []
    match row[column]:
        case [*_, {"role": "assistant"}] | {"role": "assistant"} as value:
            return _take_last_reply(turns_of(value, "assistant", "the reply"), tools)
        case [*_, str(last)] if "turns" in row:  # one for each turn, as in MT-Bench
            return [last]
        case {"text": list(texts), "answer_start": _}:  # SQuAD
            return right_answers(texts, f"'{column}'") if texts else []
        case [str(label)] if column in CLASS_COLUMNS:
            return [label]
        case list(labels) if column in CLASS_COLUMNS:  # all of them apply
            return [as_json(labels)]
        case str(text) if text.lstrip().startswith("<think>"):
            return [as_text({"content": text})]
        case value:
            return right_answers(value, f"'{column}'")


def _with_choices_resolved(path: Path, prompts: list[Prompt]) -> list[Prompt]:
    """Turn each multiple-choice answer into the letter of its choice.

    Answers may be letters, texts or numbers, but the whole file must use one of these.
    """
    quizzes = {at: each for at, each in enumerate(prompts) if each.choices and each.reference is not None}

    def read_as(names: Callable[[list[str]], Iterable[object]]) -> dict[int, list[int]]:
        """The indices of each row's right choices, if the choices are named by `names`. Empty unless every row has
        one.
        """
        found = {
            at: [
                place
                for place, name in enumerate(islice(names(quiz.choices), len(quiz.choices)))
                if any(agrees(str(name), right) for right in (str(quiz.reference), *quiz.also_right))
            ]
            for at, quiz in quizzes.items()
        }
        return found if all(found.values()) else {}

    by_letter = read_as(lambda _: ascii_uppercase) or read_as(lambda _: ascii_lowercase)
    by_text, by_number = (
        read_as(lambda texts: texts),
        read_as(lambda _: count(0)) or read_as(lambda _: count(1)),
    )
    places = by_letter or by_text or by_number
    if quizzes and (not places or (not by_letter and by_number not in ({}, places))):
        raise InputError(
            f"{path}: it is not clear which of its choices each row's answer names. Give every answer as the "
            "letter of its choice, such as B."
        )
    for at, quiz in quizzes.items():
        first, *others = (form for place in places[at] for form in _ways_to_choose(quiz.choices, place))
        prompts[at] = replace(quiz, reference=first, also_right=others)
    return prompts


def _ways_to_choose(choices: list[str], place: int) -> list[str]:
    """The replies that count as picking this choice, such as "B", "B. pear" and "pear"."""
    letter, text = ascii_uppercase[place], choices[place]
    marks = (f"{letter}.", f"{letter})", f"({letter})")
    is_a_letter = text in list(ascii_uppercase[: len(choices)])  # which would name another choice
    return [letter, *marks, *(f"{mark} {text}" for mark in marks), *([] if is_a_letter else [text])]


def _names(row: Mapping[str, Any]) -> str:
    return ", ".join(repr(name[:40]) for name in list(row)[:10]) or "none"
