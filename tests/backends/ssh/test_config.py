import pytest

from modelyard.core.errors import InputError
from modelyard.core.schema import parse
from modelyard.installation.settings import Settings


def settings(block, **fields):
    profile = {"kind": "ssh", "host": "me@node"} | fields
    return parse(Settings, {block: {"profiles": {"box": profile}}}, "modelyard.yaml")


@pytest.mark.parametrize("host", ["node", "me@node.example", "me@corp.example@10.0.0.2", "::1"])
def test_a_host_is_written_as_ssh_takes_it(host):
    assert settings("compute", host=host).compute.profile("box").host == host


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("host", "-v"),
        ("host", "me@-v"),
        ("host", "two words"),
        ("container", "--help"),
        ("pass_variables", ["A=b"]),
        ("listen", "0.0.0.0"),
        ("listen", "everywhere"),
    ],
)
def test_a_wrong_value_is_refused_by_its_place(field, value):
    with pytest.raises(InputError, match=rf"modelyard.yaml: serving.profiles.box.{field}"):
        settings("serving", **{field: value})


def with_hosts(*hosts, **fields):
    profile = {"kind": "ssh", "hosts": list(hosts)} | fields
    return parse(Settings, {"compute": {"profiles": {"box": profile}}}, "modelyard.yaml").compute.profile(
        "box"
    )


def test_hosts_share_the_other_fields_and_a_private_address_need_not_be_repeated():
    profile = with_hosts(
        "me@10.0.0.1", {"host": "gpu-2", "port": 2200, "address": "fd00::2"}, port=2022, gpus=8
    )
    assert [host.address for host in profile.hosts] == ["10.0.0.1", "fd00::2"]
    machines = [(each.host, each.port, each.gpus) for each in profile.machines()]
    assert machines == [("me@10.0.0.1", 2022, 8), ("gpu-2", 2200, 8)]


@pytest.mark.parametrize(
    ("hosts", "fields", "message"),
    [
        (["gpu-1"], {}, r"box.hosts.*needs the IP address.*host: gpu-1, address:"),
        (["me@8.8.8.8"], {}, "belongs on a private network"),
        (["0.0.0.0"], {}, "every network"),
        ([{"host": "gpu-1", "address": "eth0"}], {}, "address: 'eth0'"),
        (["10.0.0.1", "10.0.0.1"], {}, "10.0.0.1 twice"),
        (["10.0.0.1"], {"host": "gpu-1"}, "either `host`"),
        ([], {}, "either `host`"),
    ],
)
def test_hosts_that_could_not_train_safely_are_refused(hosts, fields, message):
    with pytest.raises(InputError, match=message):
        with_hosts(*hosts, **fields)


def test_a_job_cannot_have_more_machines_than_the_profile_names():
    with pytest.raises(
        InputError, match=r"training.nodes is 2, .* 'box' has only one host. List 2 under its `hosts`"
    ):
        settings("compute").compute.check_nodes("box", 2)
    pair = with_hosts("10.0.0.1", "10.0.0.2")
    assert pair.refusal_of(2) is None
    assert "only 2 hosts" in pair.refusal_of(3)
