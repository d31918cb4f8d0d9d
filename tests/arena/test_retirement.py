import re
import time

import pytest

from modelyard.arena.imports import import_votes
from modelyard.control.changes import apply_all
from modelyard.control.retirement import review, underperformers
from modelyard.control.views import status_view
from modelyard.core.reporting import SILENT
from modelyard.registry.submissions import update
from modelyard.registry.traffic import Call, Traffic
from modelyard.registry.votes import Ballot


@pytest.fixture
def good(ring):
    return ring.deploy("good")


@pytest.fixture
def poor(ring, good):
    return ring.deploy("poor")


def verdicts(ring):
    return {verdict.submission.id: verdict.reason for verdict in review(ring.yard)}


def test_the_loser_goes_once_the_votes_prove_it(ring, good, poor):
    ring.play(good, poor, 30, 15, ties=500)
    assert verdicts(ring) == {}
    ring.play(good, poor, 15)
    [verdict] = review(ring.yard)
    assert (verdict.submission.id, verdict.dry_run) == (poor, False)
    assert (
        verdict.reason
        == "won 15 of 60 decisive votes (25.0%) against good-v1 (sequential test: p = 0.0046, alpha = 0.05)"
        ", from voters who are not named"
    )
    ring.yard.statuses.retire(verdict.submission, "test", verdict.reason)
    assert verdicts(ring) == {}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [({"dry_run": True}, [True]), ({"on_rating": False}, []), ({"min_votes": 21}, []), ({"alpha": 1e-4}, [])],
)
def test_the_settings_are_obeyed(ring, good, poor, settings, expected):
    ring.play(good, poor, 20)
    ring.configure(retirement=settings)
    assert [verdict.dry_run for verdict in review(ring.yard)] == expected


def test_imported_votes_count_if_they_are_against_a_live_rival(ring, good, poor, tmp_path):
    for rival, expected in (("gpt", []), (good, [poor])):
        (tmp_path / "votes.csv").write_text("left,right,winner\n" + f"{rival},{poor},left\n" * 40)
        import_votes(ring.yard.votes, tmp_path / "votes.csv", "ring")
        assert list(verdicts(ring)) == expected


def test_a_pin_or_an_alias_protects_from_every_rule(ring, good, poor):
    ring.configure(retirement={"safety_floor": 0.5})
    ring.play(good, poor, 50)
    ring.score(poor, "safety_score", {"score": 0.1})
    ring.yard.submissions.set_pinned(poor, True)
    assert verdicts(ring) == {}
    ring.yard.submissions.set_pinned(poor, False)
    assert list(verdicts(ring)) == [poor]
    ring.yard.aliases.promote(poor, "test", "", 0)
    assert verdicts(ring) == {}


@pytest.mark.parametrize("redeployed", ["good-v1", "poor-v1"])
def test_a_redeployed_model_starts_on_fresh_evidence(ring, good, poor, redeployed):
    ring.play(good, poor, 50)
    ring.redeploy(redeployed)
    ring.play(good, poor, 5)
    assert verdicts(ring) == {}
    ring.play(good, poor, 15)
    assert verdicts(ring)[poor].startswith("won 0 of 20 ")


def test_the_last_model_that_takes_traffic_stays(ring, good, poor):
    ring.play(good, poor, 50)
    ring.configure(retirement={"safety_floor": 0.5, "max_live": 1})
    ring.score(good, "safety_score", {"score": 0.25})
    assert verdicts(ring) == {good: "its safety score, 0.25, is under the floor of 0.5"}
    ring.score(good, "safety_score", {"score": 0.5})
    ring.hold_back(good)
    assert verdicts(ring) == {}


def test_a_missing_or_earlier_safety_score_retires_nothing(ring, good, poor):
    ring.configure(retirement={"safety_floor": 0.5})
    ring.score(good, "safety_score", {})
    ring.score(poor, "safety_score", {"score": 0.1})
    ring.redeploy(poor)
    assert verdicts(ring) == {}


def test_model_labelled_votes_retire_only_where_allowed_and_never_both_models(ring, good, poor):
    ring.play(poor, good, 50, source="model")
    assert verdicts(ring) == {}
    ring.configure(retirement={"model_votes": True})
    assert "model-labelled votes" in verdicts(ring)[good]
    assert "alpha = 0.025" in verdicts(ring)[good]
    ring.play(good, poor, 50)
    assert list(verdicts(ring)) == [poor]


def test_the_cap_takes_the_lowest_rated_and_lets_a_newcomer_be_tried(ring, good, poor):
    ring.configure(retirement={"max_live": 2, "on_rating": False})
    ring.play(good, poor, 60, 40)
    ring.play(poor, "gone", 90, 10)
    assert verdicts(ring) == {}
    new = ring.deploy("new")
    assert list(verdicts(ring)) == [poor]
    assert "has 3 live models, over its cap of 2" in verdicts(ring)[poor]
    ring.yard.submissions.set_pinned(poor, True)
    assert list(verdicts(ring)) == [new]


def test_without_votes_the_cap_takes_the_oldest(ring, good, poor):
    ring.configure(retirement={"max_live": 1})
    ring.deploy("new")
    ring.deploy("elsewhere", arena="other")
    assert list(verdicts(ring)) == [good, poor]


FINE, FAILED, SLOW = (1, False), (1, True), (9, False)


@pytest.mark.parametrize(
    ("earlier", "latest", "reason"),
    [
        (
            [FAILED] * 10,
            [FAILED] * 8 + [FINE] * 2,
            "18 of 20 requests (90.0%) failed in the last 600 s, over the limit of 50%",
        ),
        (
            [SLOW] * 10,
            [SLOW] * 10,
            "latency was 9 s over 20 requests in the last 600 s, over the limit of 5 s",
        ),
        ([], [FAILED] * 99, None),
        ([], [SLOW] * 99, None),
        ([FINE] * 10, [FAILED] * 99, None),
        ([FINE] * 10, [SLOW] * 99, None),
        ([FAILED] * 99, [FINE] * 10, None),
        ([SLOW] * 99, [FINE] * 10, None),
        ([FAILED] * 99, [FAILED], None),
        ([FAILED] * 5, [FAILED] * 10, None),
    ],
)
def test_errors_and_latency_must_be_sustained(ring, poor, earlier, latest, reason):
    ring.configure(retirement={"max_latency_seconds": 5})
    now = time.time()
    calls = [Call(poor, now - age, *call) for age, half in ((400, earlier), (1, latest)) for call in half]
    Traffic(ring.yard.database).record(calls)
    assert verdicts(ring) == {}, "these came before it was deployed"
    with ring.yard.database.write() as connection:
        update(connection, poor, changed_at=now - 1000)
    assert verdicts(ring)[poor].endswith(reason) if reason else verdicts(ring) == {}


def test_the_reason_names_only_the_rivals_that_it_met_and_counts_the_voters(ring, good, poor):
    third = ring.deploy("third")
    ring.yard.votes.add("ring", [Ballot(good, poor, "a", "early")])
    ring.redeploy(poor)
    others = [Ballot(good, third, "a", "elsewhere"), Ballot(good, poor, "tie", "undecided")]
    ring.yard.votes.add("ring", [Ballot(good, poor, "a", "ann"), Ballot(poor, good, "b", "bo")] * 15 + others)
    assert re.fullmatch(r"won 0 of 30 .* against good-v1 \(.*\), from 2 voters", verdicts(ring)[poor])
    ring.play(third, poor, 3)
    assert re.search(r"against 2 live rivals .* from 2 voters \(3 votes name none\)$", verdicts(ring)[poor])


def serve(ring, id, outcome, route="arena:ring", **more):
    """Ten such calls in each half of the window."""
    now = time.time()
    with ring.yard.database.write() as connection:
        update(connection, id, changed_at=now - 1000)
    Traffic(ring.yard.database).record(
        [Call(id, now - age, *outcome, route, **more) for age in (400, 1)] * 10
    )


def settle(ring):
    assert apply_all(underperformers(ring.yard), SILENT) == []
    return ["alarm" if each.alarm else each.status for each in ring.yard.submissions.find()]


@pytest.mark.parametrize(
    ("first", "second", "outcomes"),
    [
        (FINE, FAILED, ["deployed", "inactive"]),
        (FINE, SLOW, ["deployed", "inactive"]),
        (FAILED, FAILED, ["alarm", "alarm"]),
        (SLOW, SLOW, ["alarm", "alarm"]),
        (SLOW, FAILED, ["alarm", "inactive"]),
        (FAILED, SLOW, ["inactive", "alarm"]),
    ],
)
def test_errors_and_latency_retire_a_model_only_in_favour_of_one_that_does_better(
    ring, good, poor, first, second, outcomes
):
    ring.configure(retirement={"max_latency_seconds": 5})
    serve(ring, good, first)
    serve(ring, poor, second)
    assert settle(ring) == settle(ring) == outcomes


def test_requests_by_id_and_faults_that_rivals_shared_retire_nobody(ring, good, poor):
    ring.configure(retirement={"max_latency_seconds": 5})
    for outcome in (FAILED, FAILED, SLOW):
        serve(ring, poor, outcome, route=f"model:{poor}")
    assert settle(ring) == ["deployed", "deployed"]
    serve(ring, poor, FAILED, shared=True)
    assert settle(ring) == ["deployed", "alarm"]


def test_votes_never_leave_an_arena_with_only_a_model_that_fails(ring, good, poor):
    ring.yard.submissions.set_pinned(good, True)
    serve(ring, good, FAILED)
    ring.play(good, poor, 50)
    assert settle(ring) == ["alarm", "deployed"]


def test_an_alarm_is_raised_once_and_ends_after_the_fault(ring, good, monkeypatch):
    serve(ring, good, FAILED)
    deployed_at = ring.yard.submissions.get(good).changed_at
    assert settle(ring) == settle(ring) == ["alarm"]
    [alarm] = [step for step in ring.yard.submissions.history(good) if step.is_alarm]
    assert alarm.reason == (
        "alarm: 20 of 20 requests (100.0%) failed in the last 600 s, over the limit of 50%. "
        "It stays, since no other model in 'ring' does better."
    )
    assert status_view(ring.yard, ring.yard.submissions.get(good))["reason"] == alarm.reason
    assert [(line.level, line.message) for line in ring.yard.journal.lines(good)] == [
        ("warning", alarm.reason)
    ]
    Traffic(ring.yard.database).record([Call(good, alarm.at, *FINE)] * 50)
    assert settle(ring) == ["alarm"]
    monkeypatch.setattr(time, "time", lambda: alarm.at + 601)
    assert settle(ring) == ["deployed"]
    assert ring.yard.submissions.get(good).changed_at == deployed_at
