import pytest

from modelyard.control.intake import submit
from modelyard.control.promotion import promotions
from modelyard.control.submitting import due_challengers
from modelyard.core.documents import Document
from modelyard.core.errors import InputError
from modelyard.installation.spec import spec_of
from modelyard.registry.records import Status


def proven(ring):
    due = (change.description for change in promotions(ring.yard))
    return dict(each.removeprefix("Promote ").split(": ", 1) for each in due if each.startswith("Promote "))


@pytest.fixture
def champion(ring):
    ring.configure(promote_challenger=True)
    return ring.yard.aliases.promote(ring.deploy("bot"), "test", "", 60).current


def test_a_challenger_is_proven_by_beating_the_promoted_version(ring, champion):
    challenger, rival, stranger = ring.deploy("bot"), ring.deploy("bot"), ring.deploy("stranger")
    ring.play(stranger, champion, 99)
    ring.play(challenger, stranger, 99)
    ring.play(challenger, champion, 8, 2)
    ring.play(challenger, champion, 99, source="model")
    assert proven(ring) == {}
    ring.play(challenger, champion, 40)
    ring.play(rival, champion, 15)
    assert list(proven(ring)) == [challenger]
    assert proven(ring)[challenger].startswith("won 48 of 50 decisive votes (96.0%) against bot-v1")
    ring.hold_back(challenger)
    assert list(proven(ring)) == [rival]
    ring.configure()
    assert proven(ring) == {}


def test_a_rollback_is_not_undone_until_a_redeployment_wins_anew(ring, champion):
    challenger = ring.deploy("bot")
    ring.play(challenger, champion, 50)
    ring.yard.aliases.promote(challenger, "test", "", 60)
    ring.yard.aliases.roll_back("bot", "test", "", 60)
    assert proven(ring) == {}
    ring.redeploy(challenger)
    assert proven(ring) == {}
    ring.play(challenger, champion, 50)
    assert list(proven(ring)) == [challenger]


def test_nothing_is_promoted_during_a_canary(ring, champion):
    ring.play(ring.deploy("bot"), champion, 50)
    ring.yard.aliases.start_canary(ring.deploy("bot"), 10, "test", "")
    assert proven(ring) == {}


def test_the_flywheel_trains_from_the_best_model_once_for_each_batch_of_votes(ring):
    training = {"learning_rate": 1e-3, "max_steps": 9, "max_length": 99}
    poor = ring.deploy("poor")
    good = ring.deploy(
        "good", dataset="hf://org/data", layout="alpaca", training=training, resubmit={"cron": "0 3 * * 1"}
    )
    ring.score(good, "adapter", {})

    def vote(times):
        for _ in range(times):
            ring.battle(poor, good, "b")

    vote(3)
    assert due_challengers(ring.yard) == []
    ring.configure(flywheel={"min_new_votes": 3, "training": {"beta": 0.5}})
    [(document, key)] = due_challengers(ring.yard)
    [challenger] = submit(ring.yard, Document(document, "the flywheel"), "test", request_key=key)
    spec = spec_of(challenger)
    assert (challenger.id, spec.arena, spec.dataset, spec.layout) == (
        "good-v2",
        "ring",
        "votes://ring",
        "auto",
    )
    assert (spec.training.method, spec.training.continue_from, spec.training.beta) == ("dpo", good, 0.5)
    assert (spec.training.learning_rate, spec.training.max_steps, spec.training.max_length) == (
        None,
        None,
        99,
    )
    assert spec.resubmit.cron is None

    vote(2)
    ring.configure(flywheel={"min_new_votes": 1})
    assert due_challengers(ring.yard) == [], "one at a time"
    ring.yard.statuses.move(challenger, Status.FAILED, "test", "")
    ring.configure(flywheel={"min_new_votes": 3})
    assert due_challengers(ring.yard) == []
    vote(1)
    [(_, next_key)] = due_challengers(ring.yard)
    assert next_key != key


def test_the_flywheel_refuses_another_method(ring):
    ring.configure(flywheel={"training": {"method": "sft"}})
    with pytest.raises(InputError, match="by DPO"):
        ring.yard.settings.arena("ring")
