import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.arena.config import ArenaSettings
from modelyard.arena.ratings import Standing, Standings, standings, traffic_shares


def shares(ring, *ids, **settings):
    return list(
        traffic_shares(standings(ring.yard.database, "ring"), ids, ArenaSettings(**settings)).values()
    )


def test_a_newcomer_starts_small_and_then_follows_its_rating(ring):
    old, new = ring.deploy("z"), ring.deploy("a")
    assert shares(ring, new, old) == pytest.approx([0.1, 0.9])
    assert shares(ring, new, old, newcomer_share=1) == pytest.approx([0.5, 0.5])
    ring.play(new, old, 3, 1)
    assert 0.1 < shares(ring, new, old)[0] < 0.4
    ring.play(new, old, 297, 99)
    assert shares(ring, new, old)[0] == pytest.approx(0.74, abs=0.01)
    assert shares(ring, new, old, "deployed-just-now")[2] == pytest.approx(0.1)


def test_the_hopeless_keep_a_little_and_a_model_votes_move_nothing(ring):
    good, poor = ring.deploy("good"), ring.deploy("poor")
    ring.play(good, poor, 5000)
    ring.play(poor, good, 50_000, source="model")
    assert shares(ring, good, poor)[1] == pytest.approx(0.025, abs=0.002)


def test_votes_against_models_that_are_gone_still_count(ring):
    good, poor = ring.deploy("good"), ring.deploy("poor")
    ring.play(good, "a-gone", 80, 20)
    ring.play(poor, "a-gone", 20, 80)
    assert shares(ring, good, poor)[0] > 0.85


def test_a_blend_goes_by_id_or_name(ring):
    ids = ("a-v1", "a-v2", "a-v3", "b-v1")
    assert shares(ring, *ids, weights={"a": 1, "a-v3": 3, "gone": 9}) == [0.125, 0.125, 0.75, 0]
    assert shares(ring, "b-v1", weights={"a": 1}) == [1]
    assert shares(ring) == []


@given(
    st.dictionaries(
        st.sampled_from("abcd"), st.builds(Standing, st.floats(-1e6, 1e6), battles=st.integers(0, 99))
    ),
    st.lists(st.sampled_from("abcde"), min_size=1, unique=True),
    st.floats(0.001, 1),
)
def test_shares_are_positive_and_sum_to_one(models, ids, newcomer_share):
    found = traffic_shares(Standings(models), ids, ArenaSettings(newcomer_share=newcomer_share))
    assert list(found) == ids
    assert min(found.values()) > 0
    assert sum(found.values()) == pytest.approx(1)
