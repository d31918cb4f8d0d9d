import errno
import os
import shutil
import socket
import subprocess

import pytest

from modelyard.control import actions
from modelyard.core.processes import Process
from tests.homes import Installation
from tests.records import deployed, pending, status_of, store_artifact

pytestmark = pytest.mark.slow

FOLDERS = ("services/code", "services/gateway", "endpoints/bot-v1.1.live", "runners/1")


@pytest.fixture
def start():
    """Starts a sleeper in the place of each kind of process that a home has."""
    started = []

    def start(home):
        for folder in (home / name for name in FOLDERS):
            folder.mkdir(parents=True)
            (folder / "ids").write_text("bot-v1")
            started.append(Process.start(["sleep", "600"], folder / "process.json", folder / "log"))
        return started

    yield start
    for process in started:
        process.stop(0)


@pytest.fixture
def small_disk(home_path):
    home_path.mkdir()
    if (
        os.geteuid()
        or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", home_path]).returncode
    ):
        pytest.skip("a full disk is NOT TESTED: this user cannot mount a small file system")
    yield
    subprocess.run(["umount", "--lazy", home_path], check=True)


def fill(folder):
    with (
        (folder / "filler").open("ab", buffering=0) as file,
        pytest.raises(OSError, match=os.strerror(errno.ENOSPC)),
    ):
        file.writelines([bytes(4096)] * 4096)


def test_down_in_a_copy_leaves_the_original_running_and_down_in_a_moved_home_stops_it(
    installation, start, tmp_path
):
    deployed(installation.yard)
    installation.yard.database.close()
    processes = start(installation.path)

    Installation(shutil.copytree(installation.path, tmp_path / "copy"), None).run("down")
    assert all(process.is_running() for process in processes)
    Installation(installation.path.rename(tmp_path / "moved"), None).run("down")
    assert not any(process.is_running() for process in processes)


def test_down_works_while_the_registry_is_away_and_its_runs_are_requeued_later(installation, start):
    submission = pending(installation.yard)
    installation.yard.submissions.claim(submission, "a-run")
    processes = start(installation.path)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        installation.configure(
            {"registry": {"url": f"postgresql://me@127.0.0.1:{closed.getsockname()[1]}/yard"}}
        )
        (installation.path / "registry.db").rename(installation.path / "aside")
        assert "Check that the server runs" in installation.run("down").stderr
    assert not any(process.is_running() for process in processes)

    (installation.path / "aside").rename(installation.path / "registry.db")
    installation.configure({})
    status = installation.json("status", submission.id)
    assert (status["status"], status["run_id"]) == ("pending", None)


def test_on_a_full_disk_the_cause_is_named_and_down_gc_and_teardown_work(small_disk, installation, start):
    yard = installation.yard
    live, gone = deployed(yard), deployed(yard)
    for model in (live, gone):
        store_artifact(yard, f"quantized_checkpoint-{model.version}", holder=model)
    actions.teardown(yard, gone.id, "test", wait=False)
    yard.database.close()
    processes = start(installation.path)

    fill(installation.path)
    assert "The disk is full" in installation.run("status", expect=1).stderr
    installation.run("down")
    assert not any(process.is_running() for process in processes)
    fill(installation.path)
    assert installation.json("gc")["artifacts"] == 1
    fill(installation.path)
    installation.run("teardown", live.id)
    (installation.path / "filler").unlink()
    assert (status_of(yard, live), yard.store.all_keys()) == ("torndown", [])
