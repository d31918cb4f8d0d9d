import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from modelyard.evaluation.reports import percentile, share_interval


@given(st.lists(st.floats(0, 100), min_size=1), st.integers(0, 100))
def test_percentiles_are_numpys(values, rank):
    assert percentile(values, rank) == pytest.approx(np.percentile(values, rank))


@given(st.integers(0, 50), st.integers(0, 50))
def test_the_interval_is_scipys(wins, losses):
    if count := wins + losses:
        expected = binomtest(wins, count).proportion_ci(method="wilson")
        assert share_interval(wins / count, count) == pytest.approx(tuple(expected))
