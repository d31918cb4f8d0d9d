from pathlib import Path
from urllib.parse import urlsplit

import psutil
import pytest

from modelyard.backends.interfaces import UnreachableError, answers_as
from modelyard.backends.ssh.backend import SshDeployer, close_tunnels
from modelyard.backends.ssh.config import SshServingProfile
from modelyard.checkpoints.conversion import convert
from modelyard.core.reporting import SILENT
from tests.backends.contexts import publish_copy
from tests.backends.deployer_contract import LABEL, chat, deployment_of, replies_served
from tests.homes import PATIENCE

pytestmark = [pytest.mark.cluster, pytest.mark.xdist_group("ssh")]


@pytest.fixture
def deploy(sshd, context, tiny_llama):
    convert(tiny_llama, folder := context.home.folder("checkpoint"), "none")
    deployment, opened = deployment_of(LABEL, publish_copy(context, folder)), []

    def deploy(**fields):
        opened.append(deployer := SshDeployer(SshServingProfile(**sshd.profile(**fields)), context))
        return deployer, deployer.start(LABEL, deployment, PATIENCE, SILENT)

    yield deploy
    opened[0].stop(LABEL)
    assert not list(Path(sshd.profile()["folder"], context.id).rglob("*.gguf"))


def test_a_lost_or_closed_tunnel_is_opened_again_to_the_same_endpoint_at_the_same_url(deploy, sshd, context):
    deployer, url = deploy()
    chat(url)
    (address,) = Path(sshd.profile()["folder"], context.id).glob("endpoints/*/address")
    ports = {urlsplit(url).port, urlsplit(address.read_text()).port}
    listening = [each.laddr for each in psutil.net_connections() if each.status == psutil.CONN_LISTEN]
    assert sorted(each.ip for each in listening if each.port in ports) == ["127.0.0.1"] * 2

    with sshd.relay.outage(), pytest.raises(UnreachableError):
        deployer.probe(LABEL)
    assert deployer.probe(LABEL) == url

    close_tunnels(context.home, keep=[LABEL.submission])
    assert answers_as(url, LABEL)
    close_tunnels(context.home)
    assert not answers_as(url, LABEL)
    assert deployer.probe(LABEL) == url
    assert replies_served(url) == 1


def test_with_an_address_to_listen_on_no_tunnel_is_needed(deploy, sshd):
    _, url = deploy(listen="127.0.0.1")
    with sshd.relay.outage():
        assert chat(url)["model"] == LABEL.submission
