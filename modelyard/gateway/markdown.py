"""Parses a reply's Markdown into a tree of elements, from which the page builds its nodes.

The page is never sent HTML, so nothing that a model writes can become markup. HTML in a reply stays text, and a
picture becomes a link to it, since loading it would tell its host what the model chose to put in the address.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.token import Token

from modelyard.evaluation.agreement import json_or_text

MAX_CHARACTERS = 50_000
Node = str | list[Any]
"""Text, or an element as `[tag, attributes, *children]`."""

_MAX_DEPTH = 40
_MAX_CELLS = 50_000
_WEB_ADDRESS = re.compile(r"https?://|mailto:", re.IGNORECASE)


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_WEB_ADDRESS.match(url))


# A voter should see all that a model wrote, which includes HTML's entities and the definitions of reference links.
_parser = _Parser("js-default").disable(["entity", "reference"])


def parse_markdown(text: str) -> list[Node]:
    """JSON is shown as code. Text that would make an enormous table or a very deep tree is shown as it is."""
    if not isinstance(json_or_text(text), str):
        return [["pre", {}, ["code", {}, text.strip()]]]
    as_it_is: list[Node] = [["p", {"class": "verbatim"}, text]]
    # Short rows are filled up with empty cells, so a few kilobytes can ask for millions of them.
    lines = text.splitlines()
    if len(lines) * max((line.count("|") for line in lines), default=0) > _MAX_CELLS:
        return as_it_is
    open_elements: list[list[Any]] = [[]]
    for token in _flattened(_parser.parse(text)):
        if token.nesting == 1:
            open_elements[-1].append(element := [token.tag, token.attrs])
            open_elements.append(element)
        elif token.nesting == -1:
            open_elements.pop()
        else:
            open_elements[-1].append(_leaf(token))
        if len(open_elements) > _MAX_DEPTH:
            return as_it_is
    return open_elements[0]


def _flattened(tokens: Sequence[Token]) -> Iterator[Token]:
    for token in tokens:
        if token.type == "inline":
            yield from token.children or ()
        elif not token.hidden:  # as are the paragraphs of a tight list
            yield token


def _leaf(token: Token) -> Node:
    match token.type:
        case "fence" | "code_block":
            return ["pre", {}, ["code", {}, token.content.removesuffix("\n")]]
        case "code_inline":
            return ["code", {}, token.content]
        case "softbreak" | "hardbreak" | "hr":  # in a chat, a line's end is meant as one
            return [token.tag, {}]
        case "image":
            return ["a", {"href": token.attrs["src"]}, token.content or token.attrs["src"]]
    return token.content
