import pytest

from modelyard.core.errors import InputError
from modelyard.datasets.values import BadRecordError
from modelyard.evaluation import assertions
from modelyard.evaluation.assertions import assertions_in


@pytest.mark.parametrize(
    ("row", "good", "bad"),
    [
        ({"equals": 4}, " 4\n", "42"),
        ({"equals": 0}, "0", "1"),
        ({"contains": ["a.", "B"]}, "B a.", "b a."),
        ({"not_contains": "sorry"}, "Yes", "so sorry"),
        ({"regex": r"(?i)^yes\b"}, "YES!", "eyes"),
        ({"regex": r"(?V1)^\p{Lu}{2}(-[0-9a-f]{4}){8}.{0,60000}$"}, "AB" + "-00ff" * 8, "AB-00ff"),
        ({"valid_json": True}, ' {"a": [1]} ', "[NaN]"),
        ({"assertions": [{"valid_json": "yes"}, {"contains": "1"}]}, "[1]", "[" * 100_000 + "1"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_kinds(row, good, bad):
    assert [all(one.holds(reply) for one in assertions_in(row)) for reply in (good, bad)] == [True, False]


def test_a_regex_that_would_never_end_is_stopped(monkeypatch):
    monkeypatch.setattr(assertions, "_MAX_SECONDS", 0.05)
    with pytest.raises(InputError, match="Simplify it"):
        assertions_in({"regex": r"(a|aa)+$"})[0].holds("a" * 80 + "!")


@pytest.mark.parametrize(
    "pattern",
    [
        "(a{60000}){60000}",
        "a{4000000000}",
        "(?x) ( a{6 00} [)] ) {6 00,}",
        "(?=(?:b|(a{99}){99}){99}?)",
        "(a)?(?(1)(a{600}){600}|b)",
        "(" * 30 + "a" + ")+" * 30,
        r"(?fi)[\w\s]{20000}",
        "a" * 10_001,
    ],
    ids=lambda pattern: pattern[:20],
)
def test_a_regex_that_would_fill_the_memory_is_refused(pattern):
    with pytest.raises(BadRecordError, match=r"limit of 100?,000"):
        assertions_in({"regex": pattern})
