import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.takeover import CONFIDENCES, audits_until_hand_back, play_cascade, requests_until_takeover
from modelyard.arena.agreement import Outcome, Tally, is_proven, lower_bound, rounded


def test_a_model_at_the_minimum_rarely_takes_over_however_often_it_is_looked_at():
    assert (requests_until_takeover(0.9, 0.9, trials=1000, most=1000) > 0).mean() <= 0.05
    assert (requests_until_takeover(0.97, 0.9, trials=1000, most=1000) > 0).all()


@given(st.integers(0, 5000), st.integers(0, 5000))
def test_the_bound_is_under_the_observed_rate_and_is_what_the_test_proves(agreed, disagreed):
    bound = lower_bound(agreed, disagreed, 0.05)
    assert bound <= agreed / max(1, agreed + disagreed)
    assert not bound or is_proven(agreed, disagreed, bound, 0.05)
    assert not is_proven(agreed, disagreed, bound + 1e-6, 0.05)


@pytest.mark.parametrize("confidence", CONFIDENCES)
def test_a_cascade_earns_most_of_its_share_and_then_more_without_breaking_its_promise(confidence):
    played = np.array([play_cascade(seed, confidence, 0.9, 8000, 0.2, 100) for seed in range(20)])
    _, first, last, _ = np.median(played, axis=0)
    assert 0.65 < first < last - 0.02 < 0.794  # the share at which the true agreement is 90%
    assert (played[:, 3] < 0.9).sum() <= 1


@pytest.mark.parametrize("minimum", [0.9, 0.95])
def test_the_detector_spares_a_successor_at_its_minimum_and_soon_catches_a_worse_one(minimum):
    assert (audits_until_hand_back(minimum, minimum, 60, 10_000) > 0).mean() <= 0.05
    tripled = audits_until_hand_back(1 - 3 * (1 - minimum), minimum, 60, 2000)
    assert tripled.all()
    assert np.median(tripled) <= 250
    assert audits_until_hand_back(0, minimum, 1, 20).all()


def test_the_room_under_the_minimum_is_not_spent_on_replies_that_are_known_to_be_wrong():
    wrong = [Outcome(n / 1000, False) for n in range(500)]
    assert Tally.of(wrong).proven(0.9, 0.05) is None
    assert Tally.of([*wrong, *[Outcome(0.75, True)] * 500]).proven(0.9, 0.05) == 0.75


@given(st.floats(0, 1), st.floats(0, 1))
def test_rounding_keeps_the_order_of_confidences(one, other):
    assert rounded(min(one, other)) <= rounded(max(one, other)) <= max(one, other) + 1e-15
