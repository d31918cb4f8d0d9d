from modelyard.control import actions
from modelyard.control.changes import apply_all
from modelyard.control.retirement import expired_models, underperformers
from modelyard.core.reporting import SILENT
from modelyard.registry.votes import Ballot
from tests.records import configure, deployed, status_of


def outvoted(yard):
    winner, loser = deployed(yard, arena="ring"), deployed(yard, arena="ring")
    yard.votes.add("ring", [Ballot(winner.id, loser.id, "a")] * 30)
    return loser


def test_a_loser_is_deactivated_and_after_its_grace_period_torn_down_with_the_reason(yard):
    loser = outvoted(yard)
    apply_all(underperformers(yard), SILENT)
    apply_all(expired_models(yard), SILENT)
    assert status_of(yard, loser) == "inactive"

    configure(yard, {"automation": {"teardown_grace_seconds": 0}})
    apply_all(expired_models(yard), SILENT)
    assert status_of(yard, loser) == "torndown"
    assert "30" in yard.submissions.get(loser.id).reason


def test_a_dry_run_only_reports(yard):
    configure(yard, {"arena_defaults": {"retirement": {"dry_run": True}}})
    loser = outvoted(yard)
    [change] = underperformers(yard)
    apply_all([change], SILENT)
    assert (loser.id in change.description, status_of(yard, loser)) == (True, "deployed")


def test_a_pin_that_comes_after_the_verdict_still_holds(yard):
    loser = outvoted(yard)
    due = list(underperformers(yard))
    actions.pin(yard, loser.id, "ann")
    assert apply_all(due, SILENT) == []
    assert (len(due), status_of(yard, loser)) == (1, "deployed")


def test_a_pin_saves_a_model_that_waits_for_its_teardown(yard):
    model = actions.deactivate(yard, deployed(yard, grace_seconds=0).id, "ann")
    due = list(expired_models(yard))
    actions.pin(yard, model.id, "ann")
    assert apply_all(due, SILENT) == []
    assert (len(due), status_of(yard, model)) == (1, "inactive")
