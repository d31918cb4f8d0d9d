import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.ratings import coverage
from modelyard.arena import ratings
from modelyard.arena.intervals import rate
from modelyard.arena.ratings import Results

EVEN = [("a", "b", 500, 500, 0), ("b", "c", 500, 500, 0), ("a", "c", 500, 500, 0)]
_COUNT = st.sampled_from([0, 1, 3, 100, 1_000_000])
TALLIES = st.lists(
    st.builds(
        lambda names, *counts: (*names[:2], *counts), st.permutations("abcdef"), _COUNT, _COUNT, _COUNT
    ).filter(lambda row: any(row[2:])),
    max_size=8,
)


def rated(tallies, *others):
    results = Results.of(tallies, others)
    found = rate(results)
    return dict(zip(results.names, zip(found.low, found.rating, found.high, strict=True), strict=True))


def test_two_models_match_the_textbook():
    found = rated([("a", "b", 7500, 2500, 0)])
    low, rating, high = found["a"]
    assert rating - found["b"][1] == pytest.approx(400 * math.log10(3), abs=0.05)
    assert rating + found["b"][1] == pytest.approx(2000, abs=0.05)
    assert high - low == pytest.approx(1.96 * 400 / math.log(10) / math.sqrt(10_000 * 0.75 * 0.25), rel=0.01)


def test_a_tie_is_half_a_win_and_varies_less():
    tied, decisive = rated([("a", "b", 500, 0, 500)])["a"], rated([("a", "b", 750, 250, 0)])["a"]
    assert tied[1] == pytest.approx(decisive[1])
    assert (tied[2] - tied[0]) / (decisive[2] - decisive[0]) == pytest.approx(math.sqrt(1 / 3), rel=0.03)


def test_the_unbeaten_the_winless_and_the_untried_get_honest_intervals():
    found = rated([*EVEN, ("top", "a", 100, 0, 0), ("flop", "a", 0, 100, 0), ("lucky", "a", 1, 0, 0)], "new")
    assert found["top"][0] > found["a"][2] + 300
    assert found["top"][2] - found["top"][1] > 1000
    assert found["flop"][2] < found["a"][0] - 300
    assert found["lucky"][0] < found["a"][0]
    assert found["new"][1] == 1000
    assert found["new"][0] < found["flop"][1] < found["top"][1] < found["new"][2]
    assert found["a"][2] - found["a"][0] < 30, "they must not blur the well-known models"


def test_a_group_that_no_vote_links_to_the_rest_is_not_placed():
    low, _, high = rated([*EVEN, ("x", "y", 500, 500, 0)])["x"]
    assert high - low > 1000


@given(TALLIES)
def test_any_votes_give_finite_ratings_at_the_optimum(tallies):
    for low, rating, high in rated(tallies, "a").values():
        assert -math.inf < low < rating < high < math.inf
    likelihood = ratings.Likelihood(Results.of(tallies, "a"), 0.25)
    strengths = ratings.fit(likelihood)
    assert np.abs(likelihood.slope(strengths, strengths)).max() < 1e-3


def test_the_sparse_solver_agrees_with_the_dense_one(monkeypatch):
    chain = [(str(place), str(place + 1), 3 + place % 5, place % 7, 1) for place in range(300)]
    likelihood = ratings.Likelihood(Results.of(chain), 0.25)
    dense = ratings.fit(likelihood)
    monkeypatch.setattr(ratings, "_LARGEST_DENSE_SYSTEM", 0)
    assert ratings.fit(likelihood) == pytest.approx(dense, abs=1e-4)


def test_intervals_hold_the_truth_about_95_times_in_100():
    assert 0.93 < coverage(models=8, votes=400, runs=150) < 0.97
