import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.gateway.markdown import MAX_CHARACTERS, parse_markdown

TAGS = {"p", "br", "hr", "pre", "code", "a", "em", "strong", "s", "ul", "ol", "li", "blockquote"}
TAGS |= {"table", "thead", "tbody", "tr", "th", "td", *(f"h{level}" for level in range(1, 7))}
PIECES = [
    "<img src=x>",
    "<script>",
    "![",
    "[",
    "](",
    ")",
    "javascript:x",
    "data:image/png;x",
    "http://a/",
    "<",
    ">",
]
PIECES += [
    "\n",
    "\n\n",
    "- ",
    "1. ",
    "# ",
    "**",
    "`",
    "```",
    "|",
    "|-|",
    "&#106;",
    " ",
    "a",
    "![a](http://a/)",
]


def elements(nodes):
    for tag, attributes, *children in (node for node in nodes if isinstance(node, list)):
        yield tag, attributes
        yield from elements(children)


@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join))
def test_any_text_gives_only_harmless_elements_and_links_to_the_web(text):
    for tag, attributes in elements(parse_markdown(text)):
        assert tag in TAGS
        assert attributes.keys() <= {"href", "title", "start", "style", "class"}
        assert attributes.get("href", "http://").startswith("http://")


def test_json_is_shown_as_code_with_its_escapes():
    text = json.dumps({"path": "C:\\_a_\\*", "note": "**as it is**"}, indent=4)
    assert parse_markdown(text) == [["pre", {}, ["code", {}, text]]]


def test_a_fence_that_is_still_open_runs_to_the_end():
    assert parse_markdown("```py\n# one\n\n  two") == [["pre", {}, ["code", {}, "# one\n\n  two"]]]


@pytest.mark.parametrize(
    "text",
    ["> " * 200 + "a", "*" * 2000 + "a" + "*" * 2000, "|a" * 250 + "\n" + "|-" * 250 + "\na" * 250],
    ids=["quotes", "emphasis", "table"],
)
def test_what_would_be_too_deep_or_too_large_is_shown_as_it_is(text):
    assert parse_markdown(text) == [["p", {"class": "verbatim"}, text]]


def test_the_gateway_refuses_to_parse_more_than_its_limit(rig):
    post = rig.serve().http.post
    sizes = (MAX_CHARACTERS, MAX_CHARACTERS + 1)
    assert [post("/api/v1/markdown", json={"text": "a" * size}).status_code for size in sizes] == [200, 400]
