"""Each step makes its own `Attempt`, as it does when it has a process to itself."""

import pytest

from modelyard.control import actions
from modelyard.control.runs import Attempt, DeclinedError, NotDueError
from modelyard.core.errors import CancelledError, ModelyardError
from modelyard.installation.stages import BUILD_STAGES
from modelyard.registry.records import Status
from tests.records import deployed, pending, record_stage, status_of


def begin(yard, run_id, by_hand=True):
    return Attempt.begin(yard, "bot-v1", run_id, set(BUILD_STAGES), by_hand=by_hand)


@pytest.mark.parametrize("error", [ModelyardError("broken"), CancelledError("terminated")])
def test_a_persons_next_run_continues_what_stopped_but_the_same_run_and_a_backfill_do_not(yard, error):
    submission = pending(yard)
    begin(yard, "first").fail(error)
    assert begin(yard, "first").number == begin(yard, "backfill", by_hand=False).number == 1
    assert begin(yard, "second").claimed().attempt == 2
    Attempt(yard, submission.id, "first", 1).fail(error)
    assert status_of(yard, submission) == "pending"


def test_a_run_keeps_off_a_newer_attempt(yard):
    pending(yard)
    old = begin(yard, "first")
    actions.cancel(yard, "bot-v1", "ann")
    with pytest.raises(NotDueError, match="newer attempt"):
        old.admits(actions.retry(yard, "bot-v1", "ann"), "adapter")


def test_a_backfill_over_a_failed_model_fails_where_the_model_did(yard):
    record_stage(yard, pending(yard), "dataset")
    begin(yard, "first").fail(ModelyardError("out of memory"))
    backfill, failed = begin(yard, "backfill", by_hand=False), yard.submissions.get("bot-v1")
    assert backfill.admits(failed, "dataset")
    backfill.stop_if_due(failed, "dataset", 0)
    with pytest.raises(DeclinedError, match="out of memory") as raised:
        backfill.admits(failed, "adapter")
    assert not isinstance(raised.value, CancelledError)


def test_no_run_revives_a_torn_down_model_or_deploys_one_that_was_only_to_be_trained(yard):
    gone = actions.teardown(yard, deployed(yard).id, "ann")
    with pytest.raises(NotDueError, match="redeploy"):
        begin(yard, "run").admits(gone, "base_model")
    trained = yard.statuses.move(pending(yard), Status.TRAINED, "test", "", until="adapter")
    attempt = Attempt(yard, trained.id, "run", 1)
    assert attempt.admits(trained, "adapter")
    with pytest.raises(NotDueError, match="stops at its adapter"):
        attempt.admits(trained, "quantized_checkpoint")
