import csv
import math

import pytest

from modelyard.arena.imports import import_votes
from modelyard.arena.leaderboard import leaderboard
from modelyard.checkpoints.config import Checkpoint
from modelyard.core.errors import NotFoundError
from modelyard.evaluation.reports import ProfileReport
from modelyard.registry.votes import arenas


def test_ratings_match_the_published_ones(ring, shared_data):
    import_votes(ring.yard.votes, shared_data / "llmfao.csv", "llmfao")
    ratings = {row.id: row.rating for row in leaderboard(ring.yard.database, "llmfao")}
    with (shared_data / "llmfao-golden.csv").open() as file:
        golden = [row for row in csv.DictReader(file) if row["algorithm"] == "bradley_terry"]
    offsets = [ratings[row["item"]] - 400 * math.log10(float(row["score"])) for row in golden]
    assert len(offsets) == len(ratings) == 59
    assert max(offsets) - min(offsets) < 1


def test_a_row_joins_votes_thumbs_scores_and_status(ring):
    good = ring.deploy("good")
    ring.play(good, "outsider", 6, 2, 2)
    ring.yard.votes.thumb("reply", good, "ring", True, None, "ann")
    profile = ProfileReport(
        input_tokens=1, output_tokens=1, target_seconds=1, throughput_at_target=2.5, levels=[], reason=""
    )
    ring.score(good, "profile", profile.model_dump())
    ring.score(good, "safety_score", {"score": 0.9})
    ring.score(
        good, "quantized_checkpoint", {"checkpoint": Checkpoint.model_construct(size_bytes=7).model_dump()}
    )
    first, second = ring.yard.leaderboard("ring")
    assert (first.id, first.rank, first.status, first.thumbs_up, first.thumbs_down) == (
        good,
        1,
        "deployed",
        1,
        0,
    )
    assert (first.battles, first.wins, first.losses, first.ties, first.win_ratio) == (10, 6, 2, 2, 0.7)
    assert (first.safety, first.throughput, first.size_bytes) == (0.9, 2.5, 7)
    assert (second.id, second.rank, second.status, second.safety) == ("outsider", 2, None, None)


def test_without_an_arena_every_arena_and_deployed_model_is_listed(ring):
    assert leaderboard(ring.yard.database) == []
    loner, new, retired = ring.deploy("loner", arena=None), ring.deploy("new"), ring.deploy("retired")
    ring.score(loner, "profile", {})
    ring.deactivate(ring.deploy("never-voted-on"))
    ring.play("x", retired, 5)
    ring.deactivate(retired)
    ring.play("y", "x", 1, arena="other")
    assert arenas(ring.yard.database) == ["other", "ring"]
    assert [(row.arena, row.id, row.rank) for row in leaderboard(ring.yard.database)] == [
        ("other", "y", 1),
        ("other", "x", 2),
        ("ring", "x", 1),
        ("ring", retired, 2),
        ("ring", new, None),
        (None, loner, None),
    ]
    with pytest.raises(NotFoundError, match="Did you mean 'ring'"):
        leaderboard(ring.yard.database, "rign")


def test_model_labelled_votes_have_their_own_leaderboard(ring):
    ring.play("x", "y", 3)
    ring.play("y", "x", 9, source="model")
    assert [(row.id, row.battles) for row in leaderboard(ring.yard.database, "ring")] == [("x", 3), ("y", 3)]
    assert [(row.id, row.battles) for row in leaderboard(ring.yard.database, source="model")] == [
        ("y", 9),
        ("x", 9),
    ]
