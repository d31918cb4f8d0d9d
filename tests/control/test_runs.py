import time

from modelyard.control.runs import run_lease
from modelyard.control.service import Service
from modelyard.registry.records import Status
from tests.records import pending


def test_a_command_waits_a_moment_for_the_run_to_record_its_last_stage(yard, monkeypatch):
    service, submission, now = Service(yard, "ann"), pending(yard), time.time

    def ends():
        return service.progress([submission.id], 0).ended, not service.activity(submission.id).building

    yard.submissions.claim(submission, "run")
    assert ends() == (False, False)
    with yard.leases.hold(run_lease("run")):
        yard.statuses.move(submission, Status.DEPLOYED, "pipeline", "")
        assert ends() == (False, False)
        with monkeypatch.context() as later:  # a run may go on to the scores
            later.setattr(time, "time", lambda: now() + 11)
            assert ends() == (True, True)
    assert ends() == (True, True)
