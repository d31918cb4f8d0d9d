import os
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from modelyard.backends.interfaces import UnreachableError
from modelyard.backends.ssh.backend import SshCompute
from modelyard.backends.ssh.config import SshComputeProfile
from modelyard.core.errors import CancelledError, InputError
from modelyard.core.processes import Process
from modelyard.core.reporting import Reporter
from modelyard.stages.step import PipesLink, Step
from modelyard.stages.workers import build_in_worker
from modelyard.store.sources.remote import PinnedSource
from tests.backends.compute_contract import PIPES, broken_work, messages_of, payloads
from tests.backends.contexts import publish_copy
from tests.backends.local.stand_ins import puppet_work, with_puppets
from tests.homes import wait_until
from tests.store.sources.conftest import hub as hub

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("ssh")]


class Recorder(Reporter):
    def __init__(self):
        self.lines, self.transfers = [], []

    def info(self, message):
        self.lines.append(message)

    warn = info

    def progress(self, activity, done, total, **figures):
        if activity.startswith(("Sending", "Fetching")) and done == total:
            self.transfers.append(activity.split()[1])


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def connect(sshd, context, tmp_path):
    def connect(**fields):
        fields = {"environment": with_puppets(tmp_path), "abandon_seconds": 120} | fields
        return SshCompute(SshComputeProfile(**sshd.profile(**fields)), context)

    return connect


def test_code_and_inputs_are_sent_only_when_they_have_changed(connect, sshd, context, tmp_path):
    data, node = context.home.folder("data"), tmp_path / "node"
    for name in ("a.bin", "b.bin"):
        (data / name).write_bytes(os.urandom(3_000_000))
    compute, inputs = connect(folder=str(node)), {"dataset": publish_copy(context, data)}

    def start():
        compute.start(broken_work(inputs=inputs), PIPES, recorder := Recorder())
        return recorder

    sshd.relay.drop_after_bytes = 5_000_000
    first = start()
    assert ["Sent this version" in line for line in first.lines] == [True, False]
    assert "was lost" in first.lines[1]
    assert first.transfers.count("dataset/a.bin") == 1

    carried, second = sshd.relay.carried, start()
    assert (second.lines, second.transfers) == ([], [])
    assert sshd.relay.carried - carried < 100_000

    (copy,) = node.rglob("b.bin")
    copy.write_bytes(bytes(3_000_000))
    assert start().transfers == ["dataset/b.bin"]
    assert copy.read_bytes() == (data / "b.bin").read_bytes()


def test_after_a_dropped_connection_no_message_is_lost_or_repeated(connect, sshd, context):
    compute = connect()
    compute.start(work := puppet_work(), PIPES)
    messages = messages_of(compute, work.key)
    facts = next(payloads(messages, "facts"))
    with sshd.relay.outage():
        assert "was lost" in next(messages)["params"]["message"]
        Path(facts["folder"], "finish").touch()
    finishing, outcome = messages
    assert finishing["params"]["message"] == "finishing"
    assert outcome["params"]["payload"]["outcome"]["summary"] == {"pid": facts["pids"][0]}

    sshd.relay.drop_after_bytes = 3_500_000  # within the second file
    manifest = compute.publish(work.key, {}, recorder := Recorder())
    assert recorder.transfers == ["deep/second.bin", "first.bin"]
    assert "was lost" in recorder.lines[0]
    for name in recorder.transfers:
        assert context.folders.store.read(manifest, name) == name.encode() * 200_000


def test_a_worker_that_nobody_watches_ends_itself(connect, sshd, context):
    compute = connect(abandon_seconds=0.5)
    compute.start(work := puppet_work(), PIPES)
    (record,) = Path(sshd.profile()["folder"], context.id).glob("jobs/*/process.json")
    try:
        wait_until(lambda: not Process.read(record).is_running())
        assert "No run watched" in compute.diagnostics(work.key)
    finally:
        Process.read(record).stop(grace_seconds=0)


class Stage:
    """Builds one puppet's artifact as the pipeline does, with no reconnecting."""

    def __init__(self, yard):
        self.yard, self.work, self.facts = yard, puppet_work(), None

    def build(self, once_running=lambda: None):
        def deliver(message):
            for self.facts in payloads([message], "facts"):
                once_running()

        submission = SimpleNamespace(document={"name": "bot", "base_model": "org/base", "compute": "box"})
        step = Step(self.yard, submission, Reporter(), lambda: nullcontext(PipesLink(PIPES, deliver)))
        return build_in_worker(step, self.work)


@pytest.fixture
def stage(installation, sshd, tmp_path):
    profile = sshd.profile(environment=with_puppets(tmp_path), reconnect_seconds=0)
    profile |= {"scratch": str(tmp_path / "fast"), "pass_variables": ["TRACKER_API_KEY", "UNSET"]}
    installation.configure({"compute": {"profiles": {"box": profile}}})
    yield (stage := Stage(installation.yard))
    installation.yard.compute("box").discard(stage.work.key)


def test_a_try_that_lost_its_node_leaves_the_worker_for_the_next(stage, sshd):
    with pytest.raises(UnreachableError):
        stage.build(once_running=sshd.relay.drop)
    worker, folder = stage.facts["pids"][0], Path(stage.facts["folder"])
    assert not has_ended(worker)
    (folder / "finish").touch()
    wait_until(lambda: has_ended(worker))
    assert stage.build().summary == {"pid": worker}
    assert not folder.exists()


def test_a_job_has_its_own_folder_and_cancelling_ends_its_whole_tree(stage, tmp_path, monkeypatch):
    monkeypatch.setenv("TRACKER_API_KEY", "it's $(private)")

    def cancel():
        assert not any(map(has_ended, stage.facts["pids"]))
        raise CancelledError

    with pytest.raises(CancelledError):
        stage.build(once_running=cancel)
    wait_until(lambda: all(map(has_ended, stage.facts["pids"])))
    assert Path(stage.facts["folder"]).relative_to(tmp_path / "fast").name == stage.work.key
    assert stage.facts["environment"]["TRACKER_API_KEY"] == "it's $(private)"


def test_a_model_that_may_not_be_read_is_refused_before_the_queue(stage, hub, monkeypatch):
    hub.files, hub.faults = {"model.safetensors": b"weights"}, {"model.safetensors": 403}
    pinned = PinnedSource(address="acme/gated", revision=hub.commit, files={"model.safetensors": {}})
    stage.work = puppet_work(base_model=pinned)
    monkeypatch.setattr(stage.yard.leases, "hold", lambda *_: pytest.fail("it queued"))
    with pytest.raises(InputError, match="HF_TOKEN"):
        stage.build()
