import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.canary import FAULTY, SOUND, simulate
from modelyard.arena.canary import review_canary
from modelyard.registry.traffic import Call


@pytest.mark.parametrize("shape", SOUND)
def test_a_sound_canary_is_not_undone(shape):
    assert [simulate(SOUND[shape], 600, 60, seed)[0] for seed in range(8)].count("undo") == 0


@pytest.mark.parametrize("shape", FAULTY)
def test_a_faulty_canary_goes(shape):
    assert simulate(FAULTY[shape], 10**6, 600, seed=0)[0] == "undo"


CALLS = st.builds(
    Call,
    st.sampled_from(["old", "new"]),
    st.just(0),
    st.floats(0, 1e5),
    st.booleans(),
    characters=st.none() | st.integers(0, 10**6),
    form=st.sampled_from([None, "kept", "broken", "json", "text", "empty"]),
)


@settings(max_examples=25)
@given(st.lists(CALLS, max_size=10), st.floats(0, 1), st.floats(1, 100))
def test_any_traffic_can_be_judged_under_any_limits(calls, max_extra_error_rate, max_latency_ratio):
    found = review_canary(calls * 15, [], "new", 0.1, max_extra_error_rate, max_latency_ratio, 0.05)
    assert found.requests == 15 * sum(
        call.submission == "new" and not (call.shared or call.replayed) for call in calls
    )
    assert found.suspicion or not found.fault
