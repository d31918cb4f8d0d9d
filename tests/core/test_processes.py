import subprocess

import psutil

from modelyard.core.processes import Process
from tests.homes import wait_until


def test_stopping_ends_descendants_that_ignore_sigterm_or_left_the_group(tmp_path):
    script = (
        "trap '' TERM; python3 -c 'import os, time; os.setsid(); print(os.getpid()); time.sleep(60)' & wait"
    )
    Process.start(["sh", "-c", script], tmp_path / "process.json", tmp_path / "log")
    child = psutil.Process(int(wait_until((tmp_path / "log").read_text)))

    process = Process.recorded_in(tmp_path / "process.json")
    assert process.is_running()
    process.stop(grace_seconds=0.1)

    assert not process.is_running()
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 30)


def test_stopping_ends_a_descendant_whose_pid_an_earlier_process_had(tmp_path):
    script = "python3 -c 'import os, time; os.setsid(); print(os.getpid()); time.sleep(60)' & wait"
    process = Process.start(["sh", "-c", script], tmp_path / "process.json", tmp_path / "log")
    child = psutil.Process(int(wait_until((tmp_path / "log").read_text)))
    # psutil keeps the objects that it has listed. This one is made to look like that of the earlier process.
    next(each for each in psutil.process_iter() if each.pid == child.pid)._ident = (child.pid, 1.0)

    process.stop(grace_seconds=0.1)

    assert wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE, 30)


def test_a_process_that_has_since_taken_the_pid_is_never_signalled():
    with subprocess.Popen(["sleep", "60"], start_new_session=True) as bystander:
        try:
            before_the_restart = Process(pid=bystander.pid, started_at=1.0, mark="gone")
            assert not before_the_restart.is_running()
            before_the_restart.stop(grace_seconds=0)
            assert bystander.poll() is None
        finally:
            bystander.kill()
