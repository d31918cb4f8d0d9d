import json

from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from modelyard.chat.constraints import ENOUGH_ROWS, Constraints, Observations, Shape
from tests.serving.running import tool


def asking(text, system=None):
    return [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": text}]


def proposed(rows, system=None, tools=()):
    """The fullest proposal. A row is a text, and its reply as a message, a text or a JSON value."""
    observations = Observations()
    for text, reply in rows:
        content = reply if isinstance(reply, str) else json.dumps(reply)
        message = reply if "tool_calls" in reply else {"content": content}
        observations.add(asking(text, system), {"role": "assistant", "content": "", **message}, tools)
    return [None, *(constraints for _, constraints in observations.proposals())][-1]


def orders(count):
    for number in range(count):
        city, kind = ("Oslo", "Rome")[number % 2], ("buy", "sell")[number // 2 % 2]
        yield f"{number % 3} to {city}", {"kind": kind, f"{kind}_in": city, "count": number % 3, "note": None}


def test_a_constraint_needs_enough_rows():
    assert proposed(orders(ENOUGH_ROWS - 1)) is None
    assert proposed((f"Row {n}", f"Reply {n}") for n in range(200)) is None
    assert proposed((f"Row {n}", {f"key {n}": 1}) for n in range(200)) is None


def test_keys_follow_the_case_and_neither_numbers_nor_quoted_values_are_closed():
    expected = proposed(orders(200)).expect(asking("12 to São Paulo"), [])

    def accepts(**fields):
        return expected.accepts_answer(json.dumps({"kind": "buy", **fields, "count": 12, "note": "Any"}))

    assert accepts(buy_in="São Paulo")
    assert not any([accepts(buy_in="Oslo"), accepts(buy_in="São Pa"), accepts(sell_in="Paulo"), accepts()])
    assert not accepts(kind="rent", buy_in="Paulo")
    assert not expected.accepts_answer('{"kind": "buy", "buy_in": ')
    assert all(map(expected.accepts_answer, ["I cannot help with that.", '{"capital": "Brasília"}']))


def test_a_request_with_another_system_prompt_or_other_tools_is_left_alone():
    parameters = {"properties": {"way": {"enum": ["up", "down"]}, "speed": {"type": "number"}}}
    tools = [tool("go", parameters)]

    def call(**arguments):
        return {"type": "function", "function": {"name": "go", "arguments": json.dumps(arguments)}}

    learned = proposed([("Climb", {"tool_calls": [call(way="up")]})] * 50, "Drive.", tools)
    expected = learned.expect(asking("Sink", "Drive."), tools)
    assert expected.accepts_call(call(way="down", speed=2))  # the tool declares them, though no row has them
    assert not expected.accepts_call(call(way="up", colour="red"))
    assert learned.expect(asking("Sink", "Write a poem."), tools) is None
    assert learned.expect(asking("Sink", "Drive."), [tool("go", {"properties": {}})]) is None


def test_a_near_miss_of_a_label_is_corrected_but_prose_is_not():
    expected = proposed([("Card", "lost_card"), ("Fee", "fees")] * 20).expect(asking("Hm"), [])
    replies = ["fees", "stolen_card", "I am sorry, but that is not about banking."]
    assert list(map(expected.accepts_answer, replies)) == [True, False, True]


def test_the_grammar_ends_a_loop_of_repeated_keys():
    expected = Constraints(answer=Shape(fields={"a": Shape(), "b": Shape()})).expect(asking("Hm"), [])
    matcher = LLMatcher(LLTokenizer("byte"), expected.grammar().lark(), log_level=0)
    assert matcher.consume_tokens(list(b'{"b": 1, "a": 1'))
    assert not matcher.consume_tokens(list(b', "a": 1' * 2))


def test_the_grammar_takes_as_many_labels_and_values_as_can_be_learned():
    names = [f"code {number}" for number in range(5000)]
    for learned, reply in (
        (Constraints(labels=names), "code {}"),
        (Constraints(answer=Shape(fields={"a": Shape(values=names, blanks=[None])})), '{{"a": "code {}"}}'),
    ):
        grammar = learned.expect(asking("Hm"), []).grammar().lark()
        for number in (4, 4999, 5000):
            matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
            is_allowed = matcher.consume_tokens(list(reply.format(number).encode()))
            assert (is_allowed and matcher.is_accepting()) == (number < 5000)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.text('ab1 \n"\\é字😀', max_size=8), st.integers(0, 8), st.integers(0, 8), st.booleans())
def test_the_grammar_allows_exactly_the_quotes_that_a_draft_may_have(text, start, length, escapes):
    shape = Shape(fields={"said": Shape(quotes=True)})
    expected = Constraints(answer=shape, escapes=escapes).expect(asking(f"{text} b"), [])
    reply = json.dumps({"said": text[start : start + length]}, ensure_ascii=escapes)
    matcher = LLMatcher(LLTokenizer("byte"), expected.grammar().lark(), log_level=0)
    assert not matcher.is_error()
    is_allowed = matcher.consume_tokens(list(reply.encode())) and matcher.is_accepting()
    assert is_allowed == expected.accepts_answer(reply)
