"""`training.nodes` over two hosts."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from modelyard.backends.ssh.backend import SshCompute
from modelyard.backends.ssh.config import SshComputeProfile
from modelyard.control import doctor
from modelyard.core.errors import InputError, TransientError
from tests.backends.compute_contract import PIPES, messages_of, payloads
from tests.backends.local.stand_ins import puppet_work, with_puppets
from tests.cluster.ssh.hosts import two_hosts
from tests.homes import wait_until, write_chats
from tests.records import configure

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("ssh")]
WORKER, RANK = "modelyard.backends.worker", "modelyard.training.ranks"


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with two_hosts(tmp_path_factory.mktemp("hosts")) as hosts:
        yield hosts


@pytest.fixture
def connect(hosts, context, tmp_path):
    def connect(**fields):
        profile = hosts.profile(environment=with_puppets(tmp_path), **fields)
        return SshCompute(SshComputeProfile(**profile), context)

    return connect


def test_sharded_training_spans_two_hosts_is_cancelled_and_resumes_after_one_lost_its_power(
    installation, hosts
):
    first, second = hosts
    profile = hosts.profile(reconnect_seconds=0)
    installation.configure({"compute": {"default": "pair", "profiles": {"pair": profile}}})
    training = {"nodes": 2, "shard": True, "max_steps": 1_000_000, "checkpoint_seconds": 0}
    spec = installation.spec(dataset=write_chats(installation.folder / "chats.jsonl"), training=training)

    def wait_for_steps(command):
        def step():
            assert command.poll() is None, command.communicate()
            progress = next((each.progress for each in installation.yard.submissions.find("pending")), None)
            return progress["done"] if progress and progress["activity"] == "training" else 0

        began = wait_until(step)
        wait_until(lambda: step() > began + 2)

    submitting = installation.start("submit", spec, "--until", "adapter")
    wait_for_steps(submitting)
    for host in hosts:
        assert len(host.processes(RANK)) == 1
        assert host.listens_on() == {host.address}

    installation.run("cancel", "tiny-v1")
    installation.finish(submitting, expect=1)
    assert installation.json("status", "tiny-v1")["status"] == "cancelled"
    assert first.processes() == second.processes() == []

    submitting = installation.start("retry", "tiny-v1")
    wait_for_steps(submitting)
    second.switch_off()
    try:
        assert f"{second.name} cannot be reached" in installation.finish(submitting, expect=1).stderr
        assert first.processes() == []
    finally:
        second.switch_on()

    retrying = installation.start("retry", "tiny-v1")
    wait_for_steps(retrying)
    installation.run("stop", "tiny-v1")
    installation.finish(retrying)
    adapter = installation.yard.store.find(installation.yard.journal.stages("tiny-v1")["adapter"].key)
    assert "adapter_model.safetensors" in adapter.files
    assert (adapter.summary["processes"], adapter.summary["sharded"]) == (2, True)
    assert 2 <= adapter.summary["resumed_from_step"] < adapter.summary["steps"]
    assert installation.run("logs", "tiny-v1").stdout.count("Resuming after step") == 2
    assert first.processes() == second.processes() == []
    assert list(Path(profile["folder"]).glob(f"{installation.yard.id}*/jobs/*")) == []


def test_a_new_run_attaches_to_the_workers_and_names_the_host_whose_worker_died(connect, hosts):
    work = replace(puppet_work(), nodes=2)
    connect().start(work, PIPES)
    workers = [host.processes(WORKER) for host in hosts]
    (compute := connect()).start(work, PIPES)
    assert [host.processes(WORKER) for host in hosts] == workers

    messages = messages_of(compute, work.key)
    assert next(payloads(messages, "facts"))["environment"]["MODELYARD_NODE_RANK"] == "0"
    workers[1][0].kill()
    with pytest.raises(TransientError, match=f"^On {hosts[1].name}: The worker ended without a result"):
        list(messages)
    connect().discard(work.key)  # as `gc` does, which does not know how many hosts the job had
    assert [host.processes() for host in hosts] == [[], []]


def test_the_doctor_finds_an_address_that_a_host_lacks(yard, hosts):
    wrong = [{"host": host.name, "address": hosts[0].address} for host in hosts]
    refusal = f"On {hosts[1].name}: {hosts[0].address} is not an address of this machine"
    configure(yard, {"compute": {"profiles": {"pair": hosts.profile(hosts=wrong)}}})
    with pytest.raises(InputError, match=re.escape(refusal)):
        doctor._compute(yard, "pair")
    assert hosts[0].processes() == []


def test_hosts_that_cannot_reach_each_other_say_so_instead_of_waiting(connect, hosts):
    hosts[1].network.run("ip link set fabric down")
    try:
        with pytest.raises(
            TransientError, match=f"On {hosts[1].name}: .*{hosts[0].address}, cannot be reached"
        ):
            connect().start(replace(puppet_work(), nodes=2), PIPES)
    finally:
        hosts[1].network.run("ip link set fabric up")
