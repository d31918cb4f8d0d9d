from hypothesis import given
from hypothesis import strategies as st

from modelyard.chat.encoder import Example, fit_together


def fit_example(example, limit):
    return fit_together([example], limit)[0]


def example(prompt, reply):
    return Example(list(range(prompt + reply)), [False] * prompt + [True] * reply)


@given(st.lists(st.booleans(), max_size=60), st.integers(2, 40))
def test_a_row_keeps_a_label_with_a_token_before_it(flags, limit):
    trained = [False, *flags, True]
    fitted = fit_example(Example(list(range(len(trained))), trained), limit)
    assert len(fitted.ids) <= limit
    assert fitted.ids == sorted(set(fitted.ids))
    assert fitted.trained == [trained[id] for id in fitted.ids]
    assert (fitted.trained[0], fitted.trained[-1]) == (False, True)


@given(st.integers(1, 60), st.integers(1, 60), st.integers(1, 60), st.integers(2, 40))
def test_a_pair_keeps_one_prompt_and_both_replies(prompt, chosen, rejected, limit):
    first, second = fit_together([example(prompt, chosen), example(prompt, rejected)], limit)
    assert first.ids[: first.trained.index(True) + 1] == second.ids[: second.trained.index(True) + 1]
    assert max(len(first.ids), len(second.ids)) <= limit


def test_the_reply_is_cut_before_the_prompt_is():
    assert fit_example(example(12, 30), 16) == example(12, 4)


def test_a_long_prompt_loses_its_middle():
    assert fit_example(example(100, 2), 10).ids == [0, 1, 94, 95, 96, 97, 98, 99, 100, 101]
