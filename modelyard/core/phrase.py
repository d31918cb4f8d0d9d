"""Finds and erases a phrase in what people wrote, however it is escaped and whatever structure surrounds it."""

import ast
import html
import json
import re
import unicodedata
import warnings
from bisect import bisect_right
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from modelyard.core.errors import InputError

_ERASED = "[forgotten]"
_MIN_CHARACTERS = 4
_CHUNK_BYTES, _OVERLAP_BYTES = 1 << 23, 1 << 16
_MAX_DECODINGS = 8

_Decoder = tuple[re.Pattern[str], Callable[[str], str]]
_DECODERS: list[_Decoder] = [
    (
        re.compile(r'\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[0-9a-fA-F]{4}|u[0-9a-fA-F]{4}|["\\/bfnrt])'),
        lambda escape: json.loads(f'"{escape}"'),
    ),
    (re.compile(r"\\x[0-9a-fA-F]{2}|\\'"), lambda escape: ast.literal_eval(f'"{escape}"')),
    (re.compile(r"(?:%[0-9a-fA-F]{2})+"), unquote),
    (re.compile(r"&(?:[a-zA-Z]{2,32}|#[xX]?[0-9a-fA-F]{1,7});"), html.unescape),
    # A query string writes a space as "+". This comes last, so that a "+" is first searched for as it is.
    (re.compile(r"[?&][\w.-]{1,64}=[^\s&]+"), lambda parameter: parameter.replace("+", " ")),
]
# Phones and word processors add invisible characters, and replace the apostrophe and the hyphen that a person types.
_AS_TYPED = {
    **dict.fromkeys("\u00ad\u200b\u200c\u200d\u200e\u200f\u2060\ufeff", ""),
    **dict.fromkeys("\u2018\u2019\u02bc", "'"),
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2014\u2015\u2212", "-"),
}
_PADDING = re.compile(rb"\0\0+")
_FOLDABLE = re.compile(r"[A-Z]+|[^\0-\x7f]")
# A space may have become a line break, and a word may be hyphenated. A quoted email puts ">" before each line.
_SPACE, _BREAK = r"\s[\s>]*", r"(?:[-=]?[ \t]*\r?\n[\s>]*)?"

_KIND_FIELDS = ("role", "from", "speaker", "author", "type", "tool_choice")
_KINDS = {
    *("system", "developer", "user", "human", "prompter", "assistant", "gpt", "chatgpt", "chatbot", "model"),
    *("tool", "function", "observation", "function_call", "function_response", "tool_call", "tool_response"),
    *("tool_use", "tool_result", "message", "text", "input_text", "output_text", "image_url", "thinking"),
    *("auto", "none", "required"),
}
_SCHEMA_FIELDS = ("tools", "functions", "tool_choice", "response_format")
_SCHEMA_KEYWORDS = ("type", "name", "required", "format", "$ref")
_CALL_FIELDS = {"function", "arguments", "tool_call_id", "call_id"}
_FIELD_NAME = re.compile(r"[^\W\d][\w-]*|[a-z][a-z\d _-]*|\$\w+")
_PICTURE = re.compile(
    r"picture:[0-9a-f]{64}|(?:;base64,|(?<![\w+/])(?:iVBORw0KGg|/9j/|UklGR|R0lGOD))(?:[A-Za-z0-9+/=]|\\/){20,}+"
)
_MARKUP = re.compile(r"^(?:Human|User|Assistant):|</?(?:think|tools|tool_call|tool_response)>", re.MULTILINE)


class Phrase:
    def __init__(self, text: str) -> None:
        if len(text.strip()) < _MIN_CHARACTERS or not (letters := " ".join(_folded(text).split())):
            raise InputError(
                f"The text needs {_MIN_CHARACTERS} characters or more, or it would match almost every row."
            )
        first, *rest = (_SPACE if letter == " " else re.escape(letter) for letter in letters)
        # A break inside a word counts only between word boundaries, or "the house\nRoom 4" would hold "user".
        broken = "".join(each if each == _SPACE else _BREAK + each for each in rest)
        self._pattern = re.compile(
            f"{first}(?:{''.join(rest)}|(?<![a-z0-9].){broken}(?![a-z0-9]))(?![\u0300-\u036f])"
        )

    def is_in(self, value: object, *, in_schema: bool = False) -> bool:
        """Whether the phrase occurs in a text, or in the parts of a record that a person wrote.

        Roles, field names, tool names and a schema's keywords are structure, so they do not count. Nor does a
        picture, whose bytes or hash spell any short phrase now and then.
        """
        if isinstance(value, dict):
            return any(
                (not _FIELD_NAME.fullmatch(str(name)) and self.is_spelled_in(str(name)))
                or (
                    not _is_structure(name, value, in_schema)
                    and self.is_in(inner, in_schema=in_schema or name in _SCHEMA_FIELDS)
                )
                for name, inner in value.items()
            )
        if isinstance(value, list | tuple):
            return any(self.is_in(item, in_schema=in_schema) for item in value)
        if value is None or isinstance(value, bool) or _is_picture_file(value):
            return False
        if not (
            self.is_spelled_in(text := str(value)) and self.is_spelled_in(text := _PICTURE.sub("", text))
        ):
            return False
        if (record := _parsed(text)) is not None:  # such as a tool's arguments, or a table's cell of messages
            return self.is_in(record, in_schema=in_schema)
        # A speaker's label or a tag is structure. It counts only in a longer phrase, such as "User: Ann".
        return self.is_spelled_in(
            _MARKUP.sub(lambda tag: "\0" if self.is_spelled_in(tag[0]) else tag[0], text)
        )

    def is_spelled_in(self, text: str) -> bool:
        """Whether the phrase occurs anywhere in a text, either as it is or once its escapes are decoded."""
        for _ in range(_MAX_DECODINGS):
            if self._pattern.search(_folded(text)):
                return True
            if (step := _decoded(text)) is None:
                break
            text = step.text
        return False

    def is_in_file(self, path: Path) -> bool:
        """Whether the phrase occurs anywhere in a file, including in its structure."""
        with path.open("rb") as file:
            tail = b""
            while chunk := file.read(_CHUNK_BYTES):
                # A database's pages are often mostly zeros, which take as long to search as text.
                if self.is_spelled_in(_PADDING.sub(b"\0", tail + chunk).decode(errors="replace")):
                    return True
                tail = chunk[-_OVERLAP_BYTES:]
        return False

    def erased_from(self, value: Any) -> Any:
        """The value with the phrase replaced. A bare id or path is kept, since something may refer to it."""
        if isinstance(value, dict):
            return {name: self.erased_from(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return list(map(self.erased_from, value))
        if isinstance(value, str) and not re.fullmatch(r"[\w./:-]*", value, re.ASCII) and self.is_in(value):
            for start, end in reversed(self._spans(value)):
                value = value[:start] + _ERASED + value[end:]
        return value

    def overwrite_in(self, path: Path) -> None:
        """Overwrite the phrase in a log with asterisks. The length must not change, as a process may be appending."""
        with path.open("r+b") as file:
            text, done = file.read().decode(errors="surrogateescape"), 0
            file.seek(0)
            for start, end in self._spans(text):
                file.seek(len(text[done:start].encode(errors="surrogateescape")), 1)
                file.write(b"*" * len(text[start:end].encode(errors="surrogateescape")))
                done = end

    def _spans(self, text: str, decodings: int = _MAX_DECODINGS) -> list[tuple[int, int]]:
        """The start and end of each occurrence of the phrase, in order and without overlaps."""
        folded = _Rewritten(text, _FOLDABLE, _folded)
        found = [folded.origin(*match.span()) for match in self._pattern.finditer(folded.text)]
        if decodings and (step := _decoded(text)):
            found += [step.origin(*span) for span in self._spans(step.text, decodings - 1)]
        spans: list[tuple[int, int]] = []
        for start, end in sorted(found):
            if spans and start < spans[-1][1]:
                start, end = spans[-1][0], max(end, spans.pop()[1])
            spans.append((start, end))
        return spans


class _Rewritten:
    """A text with each match of a pattern replaced. It can map its positions back to those of the original."""

    def __init__(self, original: str, pattern: re.Pattern[str], replacement: Callable[[str], str]) -> None:
        self._edits = [(0, 0, 0, 0)]  # each edit's start and end in this text, then in the original

        def replace(match: re.Match[str]) -> str:
            if len(new := replacement(match[0])) != len(match[0]):
                _, end, _, old_end = self._edits[-1]
                start = end + match.start() - old_end
                self._edits.append((start, start + len(new), *match.span()))
            return new

        self.text = pattern.sub(replace, original)

    def origin(self, start: int, end: int) -> tuple[int, int]:
        return self._character(start)[0], self._character(end - 1)[1]

    def _character(self, place: int) -> tuple[int, int]:
        _, end, old_start, old_end = self._edits[
            bisect_right(self._edits, place, key=lambda edit: edit[0]) - 1
        ]
        return (old_start, old_end) if place < end else (old_end + place - end, old_end + place - end + 1)


def _decoded(text: str) -> _Rewritten | None:
    """The text with one layer of escapes decoded, or None if it has none."""
    steps = (_Rewritten(text, *decoder) for decoder in _DECODERS if decoder[0].search(text))
    return next((step for step in steps if step.text != text), None)


def _folded(text: str) -> str:
    if text.isascii():
        return text.lower()
    text = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())
    for character, typed in _AS_TYPED.items():  # this is much quicker than `translate` or a pattern
        text = text.replace(character, typed)
    return text


def _parsed(text: str) -> dict[Any, Any] | list[Any] | None:
    """The record that a text holds as JSON, or in Python's notation as pandas writes it."""
    if text.lstrip().startswith(("{", "[")):
        for parse in (json.loads, ast.literal_eval):
            errors = (ValueError, SyntaxError, TypeError, MemoryError, RecursionError)
            with suppress(*errors), warnings.catch_warnings(action="ignore"):
                if isinstance(record := parse(text.strip()), dict | list):
                    return record
    return None


def _is_picture_file(value: object) -> bool:
    return isinstance(value, bytes) and value.startswith(
        (b"\x89PNG", b"\xff\xd8", b"RIFF", b"GIF8", b"II*", b"MM\0")
    )


def _is_structure(name: str, record: dict[str, Any], in_schema: bool) -> bool:
    """Whether a field is structure rather than something that a person wrote.

    Its name alone does not decide this: `from` may hold a role, or a customer's address.
    """
    value = record[name]
    if in_schema and name in _SCHEMA_KEYWORDS and not isinstance(value, dict):
        return True
    if not isinstance(value, str):
        return False
    if name in ("name", "id", "tool_call_id", "call_id"):
        return bool(_CALL_FIELDS & record.keys() and re.fullmatch(r"[\w.-]+", value))
    return name in _KIND_FIELDS and value.strip().lower() in _KINDS
