import random
from collections import Counter

import pytest

from modelyard.arena.ratings import Standing, Standings, choose_pairs
from modelyard.core.errors import ConflictError


def drawn(standings, ids):
    return Counter(choose_pairs(standings, ids, random.Random(0), 3000))


def test_every_pair_of_unknown_models_is_as_likely_in_either_order():
    counts = drawn(Standings(), "abc")
    assert set(counts) == {(a, b) for a in "abc" for b in "abc" if a != b}
    assert all(430 < count < 570 for count in counts.values())


def test_a_little_known_model_is_in_most_battles():
    standings = Standings.from_tallies([("a", "b", 99, 99, 0), ("b", "c", 99, 99, 0)], "abc")
    assert sum(count for pair, count in drawn(standings, "abcn").items() if "n" in pair) > 2700


def test_close_models_meet_more_often_than_distant_ones():
    standings = Standings({"a": Standing(1000, 20), "b": Standing(1000, 20), "far": Standing(1600, 20)})
    counts = drawn(standings, ["a", "b", "far"])
    assert counts["a", "b"] > 5 * counts["a", "far"] > 0


def test_one_model_cannot_battle():
    assert set(choose_pairs(Standings(), ["a", "b"], random.Random(0), 1)[0]) == {"a", "b"}
    with pytest.raises(ConflictError, match="needs two"):
        choose_pairs(Standings(), ["a"], random.Random(0), 1)
