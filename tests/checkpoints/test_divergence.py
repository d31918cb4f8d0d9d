import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import log_softmax

from modelyard.checkpoints.gate import COMPARED_TOKENS, REPORTED_TOKENS, kl_divergence, same_top_token


def top(log_probabilities, count):
    return {int(token): float(log_probabilities[token]) for token in np.argsort(-log_probabilities)[:count]}


@given(st.integers(0, 1000), st.floats(0, 0.7))
def test_the_top_tokens_give_nearly_the_whole_divergence(seed, noise):
    random = np.random.default_rng(seed)
    logits = 4 * random.normal(size=5000)
    p, q = log_softmax(logits), log_softmax(logits + noise * random.normal(size=5000))
    exact = np.exp(p) @ (p - q)
    estimate = kl_divergence(top(p, COMPARED_TOKENS), top(q, REPORTED_TOKENS))
    assert 0.7 * exact - 1e-9 <= estimate <= exact + 1e-9


def test_an_engine_that_is_sure_of_nothing_is_far_from_a_sure_reference():
    sure, flat = log_softmax(np.arange(5000.0)), log_softmax(-1e-6 * np.arange(5000.0))
    assert kl_divergence(top(sure, 100), top(flat, 160)) == pytest.approx(
        np.exp(sure) @ (sure - flat), rel=0.01
    )


def test_an_engine_that_reports_nothing_fails():
    assert kl_divergence({1: -0.1}, {}) > 10
    assert not same_top_token({1: -0.1}, {})
