import time

import dagster as dg

from modelyard.control.runs import heartbeat, run_lease
from modelyard.core.home import Home
from modelyard.installation.yard import Yard
from modelyard.registry.tables import leases
from orchestration.dead_runs import close_interrupted_runs, end_dead_runs, requeue_submissions
from orchestration.instance import open_instance
from tests.records import pending


def test_the_runs_of_another_home_on_the_same_database_are_left_alone(yard, tmp_path):
    neighbour = Yard(Home(tmp_path / "neighbour"), yard.database)
    with open_instance(yard) as instance:
        ours, theirs = (
            instance.add_run(dg.DagsterRun("deploy", status=dg.DagsterRunStatus.STARTED)).run_id for _ in "ab"
        )
        for run_id in (ours, theirs):
            yard.submissions.claim(pending(yard), run_id)
        with heartbeat(yard, ours), heartbeat(neighbour, theirs):
            requeue_submissions(yard)
            close_interrupted_runs(yard, instance)
        assert [instance.get_run_by_id(each).is_finished for each in (ours, theirs)] == [True, False]
    assert [each.run_id for each in yard.submissions.find()] == [None, theirs]


def test_a_run_that_slept_with_its_laptop_is_not_taken_for_dead(yard, monkeypatch):
    for run_id in ("asleep", "killed"):
        yard.submissions.claim(pending(yard), run_id)
    now = time.time
    with yard.leases.hold(run_lease("asleep")):
        with yard.database.write() as connection:
            connection.execute(leases.update().values(expires_at=0))
        monkeypatch.setattr(time, "time", lambda: now() + 3600)
        end_dead_runs(yard)
    assert [each.status for each in yard.submissions.find()] == ["pending", "failed"]
