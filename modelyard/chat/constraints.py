"""Constraints on a fine-tune's replies that its training rows imply: labels, keys, closed values and quotes.

`Observations` reads the rows and proposes `Constraints`. For each request, those give an `Expectation`, which checks a
draft and, if it strays, writes the `Grammar` under which it is decoded again.
"""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal

from pydantic import Field
from pydantic_core import from_json

from modelyard.chat.config import digest, prompt_parts, tool_text
from modelyard.chat.messages import Message, Tool, ToolCall, message_text
from modelyard.core.formats import Stored
from modelyard.core.schema import Section

CONSTRAINTS_FILE = "constraints.json"
CLASSES_FILE = "classes_config.json"
"""The labels of an adapter that was trained on the `classification` layout, with those of the adapter it continues."""

Kind = Literal["labels", "keys", "values", "quotes"]

ENOUGH_ROWS = 30
_EXCEPTIONS = 0.02
"""The share of rows that may be expected to break a constraint. Held-out rows then decide whether that is worth it."""
_MOST_VALUES, _MOST_KEYS, _MOST_CASES, _DEEPEST = 5000, 200, 100, 8
_LONGEST_LABEL = 100  # characters

# A quote starts and ends between words. The scripts from Thai onwards include those that write no spaces, so each of
# their characters counts as a word.
_LETTER = r"[^\W\d_\u0e00-\U0010ffff]"
_WORDS = re.compile(rf"(\s*)({_LETTER}+|\d+|\S)")
_INSIDE_A_WORD = re.compile(rf"(?<={_LETTER}){_LETTER}|(?<=\d)\d")


def _source_of(messages: Sequence[Message]) -> str:
    """The text that a reply may quote."""
    return "\n".join(message_text(message) for message in messages if message["role"] != "system")


def _is_quote(value: str, source: str) -> bool:
    at = source.find(value) if value and value == value.strip() else -1
    while at >= 0 and (_INSIDE_A_WORD.match(source, at) or _INSIDE_A_WORD.match(source, at + len(value))):
        at = source.find(value, at + 1)
    return at >= 0


def _structure_in(text: str) -> dict[str, Any] | list[Any] | None:
    with suppress(ValueError):
        if isinstance(value := from_json(text), dict | list):
            return value
    return None


def _tool_key(tool: Tool) -> str:
    """A tool's name and its definition's digest. Another tool of the same name may take other arguments."""
    return f"{tool['function']['name']} {digest(tool_text(tool))}"


def _system_key(messages: Sequence[Message]) -> str:
    system = prompt_parts(messages, None).get("system")
    return digest(system) if system else ""


# What is learned


class Shape(Section):
    """What the JSON values in one place have in common. `Shape()` allows any value."""

    fields: dict[str, "Shape"] | None = None
    """It is an object, with none but these keys."""
    leading: list[str] = Field(default_factory=list)
    """The keys that the object always starts with, in this order. The others are optional, in any order."""
    cases: dict[str, "Shape"] = Field(default_factory=dict)
    """The object has one of these shapes, which the value of its first key chooses, as an intent does."""
    items: "Shape | None" = None
    """It is a list of these, or else a string as below."""
    values: list[str] = Field(default_factory=list)
    """It is one of these strings."""
    quotes: bool = False
    """It is a string of whole words from the conversation."""
    blanks: list[Literal[""] | None] = Field(default_factory=list)
    """What may stand in its place when there is nothing to say."""

    def allows(self, value: Any, source: str) -> bool:
        if value in self.blanks:
            return True
        if self.cases:
            return any(case.allows(value, source) for case in self.cases.values())
        if self.fields is not None:
            return (
                isinstance(value, dict)
                and set(self.leading) <= value.keys() <= self.fields.keys()
                and all(self.fields[key].allows(item, source) for key, item in value.items())
            )
        if self.items and isinstance(value, list):
            return all(self.items.allows(item, source) for item in value)
        if self.quotes:
            return isinstance(value, str) and _is_quote(value, source)
        return value in self.values or not (self.values or self.items)

    def rules(
        self, place: str, keys: str = "has only the keys that the rows have"
    ) -> Iterator[tuple[str, str]]:
        """Each rule in words, with the place where it applies. None of them names a value."""
        for case in self.cases.values():
            yield from case.rules(place, f"{keys} for each {self.leading[0]}")
        if self.fields is not None and not self.cases:
            yield keys, place
            for key, shape in self.fields.items():
                yield from shape.rules(f"{place}.{key}", keys)
        if self.items and not self.quotes:
            yield from self.items.rules(f"{place}[]", keys)
        if self.values or self.quotes:
            yield "quotes the input" if self.quotes else "has only the values that the rows have", place


class Constraints(Stored):
    """What a model's replies are held to. It is stored with the checkpoint."""

    labels: list[str] = Field(default_factory=list)
    only_labels: bool = False
    """Whether every answer must be a label. If not, one that is much longer than a label is left alone."""
    answer: Shape | None = None
    escapes: bool = False
    """Whether the answers write characters beyond ASCII as `\\u` escapes."""
    calls: dict[str, Shape] = Field(default_factory=dict)
    """The shape of each tool's arguments, by its key."""
    tools: list[str] = Field(default_factory=list)
    """The keys of the tools that the rows offer."""
    systems: list[str] | None = None
    """The digests of the rows' system prompts, or None if they vary freely."""

    def rules(self) -> dict[str, list[str]]:
        """Each rule in words, with the places where it applies."""
        found = [(f"is one of {len(self.labels):,} labels", "reply")] if self.labels else []
        found += self.answer.rules("reply") if self.answer else ()
        found += (rule for key, shape in self.calls.items() for rule in shape.rules(key.rpartition(" ")[0]))
        return {rule: sorted({place for each, place in found if each == rule}) for rule, _ in found}

    def expect(self, messages: Sequence[Message], tools: Sequence[Tool]) -> "Expectation | None":
        """What is expected of the reply, or None if the request sets another task than the rows did."""
        keys, system = {tool["function"]["name"]: _tool_key(tool) for tool in tools}, _system_key(messages)
        has_other_prompt = system and self.systems is not None and system not in self.systems
        if has_other_prompt or any(key not in self.tools for key in keys.values()):
            return None
        calls = {name: self.calls[key] for name, key in keys.items() if key in self.calls}
        return Expectation(self, _source_of(messages), calls) if calls or self.answer or self.labels else None


class ConstraintReport(Section):
    """The constraints that were kept, for people to read, and what they gain on held-out replies."""

    kinds: list[Kind]
    rules: dict[str, list[str]]
    replies: int
    right_before: int
    right: int

    @property
    def accuracy(self) -> float | None:
        return self.right / self.replies if self.replies else None

    @property
    def gain(self) -> str:
        return f"{self.right:,} of {self.replies:,} held-out replies are right, and {self.right_before:,} without"


@dataclass(frozen=True)
class Expectation:
    """The constraints on the reply to one request."""

    constraints: Constraints
    source: str
    calls: Mapping[str, Shape]

    def may_correct(self, begun: str) -> bool:
        """Whether an answer that begins like this is an attempt at the task. Prose is not, and is left alone."""
        labels, shape, text = self.constraints.labels, self.constraints.answer, begun.strip()
        if labels:
            return self.constraints.only_labels or len(text) <= 2 * max(map(len, labels))
        return shape is not None and text[:1] in ("", "[" if shape.items else "{")

    def may_become_label(self, begun: str) -> bool:
        text = begun.strip()
        return any(label.startswith(text) for label in self.constraints.labels)

    def accepts(self, reply: Mapping[str, Any]) -> bool:
        calls = reply.get("tool_calls")
        return all(map(self.accepts_call, calls)) if calls else self.accepts_answer(message_text(reply))

    def accepts_answer(self, text: str) -> bool:
        if not self.may_correct(text):
            return True
        if (shape := self.constraints.answer) is None:
            return text.strip() in self.constraints.labels
        value = _structure_in(text)
        # An object with none of the task's keys answers some other question.
        is_other = (
            isinstance(value, dict) and value and shape.fields and value.keys().isdisjoint(shape.fields)
        )
        return bool(is_other) or (value is not None and shape.allows(value, self.source))

    def accepts_call(self, call: ToolCall) -> bool:
        shape = self.calls.get(call["function"]["name"])
        return shape is None or shape.allows(_structure_in(call["function"]["arguments"]), self.source)

    def grammar(self, tool: str | None = None) -> "Grammar":
        """The grammar of the answer, or of the arguments for a tool."""
        grammar = Grammar(self.source, self.constraints.escapes and not tool)
        shape = self.calls[tool] if tool else self.constraints.answer
        reply = grammar.rule_for(shape) if shape else grammar.one_of(map(_literal, self.constraints.labels))
        grammar.rules["reply"] = f'" "? {reply}'  # some templates leave a space for the model to write
        return grammar


# Writing a grammar. A JSON schema would not do: it cannot quote the input, and engines fix the order of its keys.

_ANY_JSON = {
    "value": 'object | array | STRING | NUMBER | "true" | "false" | "null"',
    "object": '"{" GAP? (pair ("," GAP? pair)* GAP?)? "}"',
    "pair": 'STRING ":" GAP? value',
    "array": '"[" GAP? (value ("," GAP? value)* GAP?)? "]"',
}
_GBNF_TERMINALS = r"""
GAP ::= " " | "\n" [ \t]{0,32}
NUMBER ::= "-"? ("0" | [1-9] [0-9]{0,30}) ("." [0-9]{1,30})? ([eE] [-+]? [0-9]{1,3})?
STRING ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
"""
# With `no_forcing`, the model splits forced text into tokens as it learned to, which it also does in llama.cpp.
_LARK_TERMINALS = r"""
%llguidance {"no_forcing": true}
GAP: / |\n[ \t]{0,32}/
NUMBER: /-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,30})?([eE][-+]?[0-9]{1,3})?/
STRING: /"([^"\\\x00-\x1f]|\\(["\\\/bfnrt]|u[0-9a-fA-F]{4}))*"/
"""


@dataclass
class Grammar:
    """Rules in the syntax that GBNF and Lark share. llama.cpp reads the one, and llguidance the other."""

    source: str
    escapes: bool
    rules: dict[str, str] = field(default_factory=_ANY_JSON.copy)

    def gbnf(self) -> str:
        words = self._words()
        # `w3` is the fourth word with the space before it, and then any number of the words that follow.
        rest = [f" w{at}?" for at in range(1, len(words))] + [""]
        rules = {f"w{at}": _literal(gap + word) + rest[at] for at, (gap, word) in enumerate(words)}
        quote = _either(_literal(word) + rest[at] for at, (_, word) in enumerate(words))
        rules |= {"root": "reply", "QUOTE": rf'"\"" {quote} "\""' if words else "STRING", **self.rules}
        return _GBNF_TERMINALS + "".join(f"{name} ::= {rule}\n" for name, rule in rules.items())

    def lark(self) -> str:
        words = self._words()
        chunks = json.dumps({"substring_chunks": [part for pair in words for part in pair if part]})
        edge = r"([^\s\\]|\\[^nrt])"  # not white space, whether or not that is escaped
        quote = rf'"\"" (%regex {chunks} & /{edge}(.*\S)?/) "\""'
        rules = {"start": "reply", "QUOTE": quote if words else "STRING", **self.rules}
        return _LARK_TERMINALS.lstrip() + "".join(f"{name}: {rule}\n" for name, rule in rules.items())

    def rule_for(self, shape: Shape) -> str:
        if shape.cases:
            options = [self.rule_for(case) for case in shape.cases.values()]
        elif shape.fields is not None:
            options = [self._object(shape.fields, shape.leading)]
        else:
            options = ["QUOTE"] if shape.quotes else []
            options += [self.one_of(map(self._json, shape.values))] if shape.values else []
        if shape.items:
            item = self.rule_for(shape.items)
            options.append(f'"[" GAP? ({item} ("," GAP? {item})* GAP?)? "]"')
        return self._named([*options, *map(self._json, shape.blanks)]) if options else "value"

    def one_of(self, literals: Iterator[str]) -> str:
        """A name in capitals makes this a terminal in Lark. As a rule, it could have only 2,000 alternatives."""
        self.rules[name := f"T{len(self.rules)}"] = " | ".join(literals)
        return name

    def _object(self, fields: Mapping[str, Shape], leading: Sequence[str]) -> str:
        pairs = {key: f'{self._json(key)} ":" GAP? {self.rule_for(shape)}' for key, shape in fields.items()}
        first = ' "," GAP? '.join(pairs.pop(key) for key in leading)
        other = self._named(list(pairs.values())) if pairs else ""
        # A grammar cannot forbid a repeated key, but it can end a model's loop of them.
        more = other and f'("," GAP? {other}){{0,{len(pairs)}}}'
        inside = f"{first} {more} GAP?" if first else other and f"({other} {more} GAP?)?"
        return f'"{{" GAP? {inside} "}}"'

    def _named(self, options: Sequence[str]) -> str:
        if len(options) == 1 and options[0].isalpha():
            return options[0]
        self.rules[name := f"r{len(self.rules)}"] = " | ".join(options)
        return name

    def _json(self, value: str | None) -> str:
        return _literal(json.dumps(value, ensure_ascii=self.escapes))

    def _words(self) -> list[tuple[str, str]]:
        """Each word of the source and the white space before it, as they are written in a JSON string."""
        if not any("QUOTE" in rule for rule in self.rules.values()):
            return []

        def written(text: str) -> str:
            return json.dumps(text, ensure_ascii=self.escapes)[1:-1]

        return [(written(gap), written(word)) for gap, word in _WORDS.findall(self.source.strip())]


def _literal(text: str) -> str:
    return '"' + re.sub(r'["\\\x00-\x1f\x7f]', lambda found: f"\\u{ord(found[0]):04x}", text) + '"'


def _either(options: Iterator[str]) -> str:
    return f"({' | '.join(options)})"


# Learning from the rows


def _is_closed(counts: Collection[int], rows: int) -> bool:
    """Whether a new row is unlikely to bring anything new.

    That chance is estimated by the share of rows which had something that no other row had (Good and Turing).
    """
    return rows >= ENOUGH_ROWS and sum(count == 1 for count in counts) <= _EXCEPTIONS * rows


class _Place:
    """Counts what stands in one place of the replies' JSON."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._count = self._objects = self._lists = self._strings = self._quoted = self._mentioned = 0
        self._blanks: set[Literal[""] | None] = set()
        self._values: Counter[str] = Counter()
        self._keys: Counter[str] = Counter()
        self._leading: Sequence[str] = ()
        self._fields: dict[str, _Place] = {}
        self._items: _Place | None = None

    def add(self, value: Any, source: str) -> None:
        if value is None or value == "":
            self._blanks.add(value)
            return
        self._count += 1
        if isinstance(value, str):
            self._strings += 1
            self._quoted += _is_quote(value, source)
            self._mentioned += value.casefold() in source.casefold()
            if len(self._values) <= _MOST_VALUES:
                self._values[value] += 1
        elif isinstance(value, list) and self._depth < _DEEPEST:
            self._lists += 1
            self._items = self._items or _Place(self._depth + 1)
            for item in value:
                self._items.add(item, source)
        elif isinstance(value, dict) and self._depth < _DEEPEST and len(self._keys) <= _MOST_KEYS:
            pairs = zip(self._leading if self._objects else value, value, strict=False)
            self._leading = [key for key, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]
            self._objects += 1
            self._keys.update(value.keys())
            for key, item in value.items():
                if key not in self._fields:
                    self._fields[key] = _Place(self._depth + 1)
                self._fields[key].add(item, source)

    def shape(self, kinds: Collection[Kind], *, siblings_quote: bool = False) -> Shape:
        blanks, count = sorted(self._blanks, key=str), self._count
        if self._objects == count and _is_closed(self._keys.values(), count):
            inner = self._fields.values()
            all_quote = _nearly_all(sum(each._quoted for each in inner), sum(each._strings for each in inner))
            fields = {key: each.shape(kinds, siblings_quote=all_quote) for key, each in self._fields.items()}
            return Shape(fields=fields, leading=list(self._leading), blanks=blanks)
        if self._items and self._lists == count:
            items = self._items.shape(kinds, siblings_quote=siblings_quote)
            return Shape() if items == Shape() else Shape(items=items, blanks=blanks)
        # A rare field is judged together with the other fields of its object.
        quotes = _nearly_all(self._quoted, self._strings) or (
            siblings_quote and self._quoted == self._strings
        )
        if "quotes" in kinds and quotes and self._strings and self._strings + self._lists == count:
            several = self._items and self._items.shape(kinds, siblings_quote=True)  # as for two artists
            return Shape(quotes=True, items=several, blanks=blanks)
        if "values" in kinds and self.has_closed_values:
            return Shape(values=sorted(self._values), blanks=blanks)
        return Shape()

    @property
    def has_closed_values(self) -> bool:
        # However few cities the rows name, a request may name another. So what comes from the input is never closed.
        return (
            self._strings == self._count
            and len(self._values) <= _MOST_VALUES
            and _is_closed(self._values.values(), self._count)
            and 2 * self._mentioned <= self._count
        )

    def shape_by_case(self, cases: Mapping[str, "_Place"], kinds: Collection[Kind]) -> Shape:
        """The shape, with a case for each value of the first key, if the other keys depend on that."""
        whole = self.shape(kinds)
        if not whole.leading or not (first := self._fields[whole.leading[0]]).has_closed_values:
            return whole
        if first._blanks or len(first._values) > _MOST_CASES:
            return whole
        if all(cases[value]._key_paths() == self._key_paths() for value in first._values):
            return whole
        shapes = {}
        for value in sorted(first._values):
            shape = (
                own if (own := cases[value].shape(kinds)).fields else whole
            )  # a rare case may have any key
            fields = {**(shape.fields or {}), whole.leading[0]: Shape(values=[value])}
            shapes[value] = shape.model_copy(update={"fields": fields})
        return whole.model_copy(update={"cases": shapes, "fields": dict.fromkeys(self._fields, Shape())})

    def _key_paths(self) -> set[tuple[str, ...]]:
        inner = {(key, *path) for key, each in self._fields.items() for path in each._key_paths()}
        return {(), *inner, *(self._items._key_paths() if self._items else ())}


def _nearly_all(count: int, total: int) -> bool:
    return total >= ENOUGH_ROWS and count >= (1 - _EXCEPTIONS) * total


class Observations:
    """What a dataset's replies have in common. It keeps counts, and none of the rows."""

    def __init__(self) -> None:
        self._replies = 0
        self._labels: Counter[str] = Counter()
        self._systems: Counter[str] = Counter()
        self._answers = _Place()
        self._cases: dict[str, _Place] = {}
        self._escapes = False
        self._tools: dict[str, Tool] = {}
        self._calls: dict[str, _Place] = {}

    def add(self, prompt: Sequence[Message], reply: Message, tools: Sequence[Tool]) -> None:
        source, text = _source_of(prompt), message_text(reply).strip()
        keys = {tool["function"]["name"]: _tool_key(tool) for tool in tools}
        self._tools |= {keys[tool["function"]["name"]]: tool for tool in tools}
        self._systems[_system_key(prompt)] += 1
        self._replies += 1
        if calls := reply.get("tool_calls"):
            for function in (call["function"] for call in calls if call["function"]["name"] in keys):
                place = self._calls.setdefault(keys[function["name"]], _Place())
                place.add(_structure_in(function["arguments"]), source)
        elif (value := _structure_in(text)) is not None:
            self._answers.add(value, source)
            self._escapes |= "\\u" in text and text.isascii()
            first = next(iter(value.values()), None) if isinstance(value, dict) else None
            if isinstance(first, str) and len(self._cases) <= _MOST_CASES:
                self._cases.setdefault(first, _Place()).add(value, source)
        elif text and len(self._labels) <= _MOST_VALUES:
            self._labels[text] += 1

    def as_classes(self) -> Constraints | None:
        """Constraints for rows whose layout says that each reply is a class, however few rows there are."""
        is_free_text = len(self._labels) > max(self._replies // 2, _MOST_CASES)
        if is_free_text or not self._all_are_text():
            return None
        return Constraints(labels=sorted(self._labels), only_labels=True)

    def proposals(self) -> Iterator[tuple[list[Kind], Constraints]]:
        """The different constraints that the rows support, those with the fewest kinds first."""
        closed = _is_closed(self._systems.values(), self._replies) or len(self._systems) == 1
        task = Constraints(tools=sorted(self._tools), systems=sorted(self._systems) if closed else None)
        are_short = max(map(len, self._labels), default=0) <= _LONGEST_LABEL
        if self._all_are_text() and are_short and _is_closed(self._labels.values(), self._replies):
            yield ["labels"], task.model_copy(update={"labels": sorted(self._labels)})
        seen = [task]
        choices: list[list[Kind]] = [[], ["values"], ["quotes"], ["values", "quotes"]]
        for kinds in choices:
            answer = self._answers.shape_by_case(self._cases, kinds)
            calls = {
                key: _as_declared(each.shape(kinds), self._tools[key]) for key, each in self._calls.items()
            }
            shapes = {
                "answer": None if answer == Shape() else answer,
                "escapes": self._escapes and answer != Shape(),
                "calls": {key: shape for key, shape in calls.items() if shape.fields is not None},
            }
            if (proposal := task.model_copy(update=shapes)) not in seen:
                seen.append(proposal)
                yield ["keys", *kinds], proposal

    def _all_are_text(self) -> bool:
        return self._labels.total() == self._replies > 0 and len(self._labels) <= _MOST_VALUES


def _as_declared(shape: Shape, tool: Tool) -> Shape:
    """Also allows the arguments and the `enum` values that a tool declares, even if no row used them."""
    match shape.fields, tool["function"]:
        case dict(learned), {"parameters": {"properties": dict(declared)}}:
            fields: dict[str, Shape] = dict.fromkeys(declared, Shape()) | learned
            for key, schema in declared.items():
                match schema:
                    case {"enum": list(values)} if values and all(isinstance(each, str) for each in values):
                        fields[key] = Shape(values=values, blanks=fields[key].blanks)
                    case _ if '"enum"' in json.dumps(schema) and not fields[key].fields:
                        fields[key] = Shape()
            return shape.model_copy(update={"fields": fields})
    return shape
