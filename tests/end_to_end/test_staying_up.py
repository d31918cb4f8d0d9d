"""The gateway of `up --detach` through kills and upgrades, while a client keeps asking."""

import threading
from contextlib import contextmanager

import httpx
import pytest

from modelyard.registry.records import Status
from modelyard.registry.statuses import Draft
from tests.gateway.rig import HELLO, Rig, StandIn
from tests.homes import wait_until

pytestmark = pytest.mark.slow


@contextmanager
def steady_callers(url):
    """Collects the outcomes of one client that keeps its connection, and of one that makes a new one each time."""
    outcomes, done = [], threading.Event()

    def call(headers):
        with httpx.Client(base_url=url, headers=headers, timeout=300, trust_env=False) as client:
            while not done.wait(0.05):
                try:
                    answer = client.post(
                        "/v1/chat/completions", json={"model": "quick-v1", "messages": HELLO}
                    )
                    outcomes.append(answer.status_code)
                except httpx.TransportError as error:
                    outcomes.append(type(error).__name__)

    callers = [threading.Thread(target=call, args=[each]) for each in ({}, {"Connection": "close"})]
    for caller in callers:
        caller.start()
    try:
        yield outcomes
    finally:
        done.set()
        for caller in callers:
            caller.join()


def test_no_connection_is_refused_through_a_kill_and_an_upgrade(installation):
    def gateways():
        return installation.processes("modelyard.gateway")

    def kill(module):
        [victim] = installation.processes(module)
        victim.kill()
        wait_until(lambda: victim not in installation.processes(module))

    (installation.yard.home.folder("services", "gateway") / "port").write_text("0")
    with Rig(installation.path) as rig:
        providers = {name: StandIn(name, rig._loop) for name in ("quick", "slow")}
        rig.endpoints |= providers
        external = {name: {"url": f"{each.url}/v1", "model": name} for name, each in providers.items()}
        rig.configure(external=external)
        for name in providers:
            document = {"name": name, "external": name, "profile": {"enabled": False}}
            [model] = rig.yard.statuses.create([Draft(document, {})], "test")
            rig.yard.statuses.move(model, Status.DEPLOYED, "test", "")
        addresses = installation.up()
        rig._connect(addresses["gateway"])
        rig.chat("quick-v1").raise_for_status()

        with steady_callers(rig.url) as outcomes:
            kill("modelyard.gateway")
            seen = len(outcomes)
            wait_until(lambda: 200 in outcomes[seen + 2 :])
        assert "ConnectError" not in outcomes
        assert len([each for each in outcomes if each != 200]) <= 2  # the requests that were open

        slow = providers["slow"]
        slow.text = "A whole sentence."
        slow.flowing.clear()
        stream = rig.openai.chat.completions.create(model="slow-v1", messages=HELLO, stream=True)
        before = {each.pid for each in installation.processes()}
        [old] = gateways()
        with steady_callers(rig.url) as outcomes:
            kill("orchestration.services")  # then the socket has to come from the gateway
            assert installation.json("restart") == addresses
            assert {each.pid for each in installation.processes()} & before == {old.pid}
            slow.flowing.set()
            assert "".join(chunk.choices[0].delta.content for chunk in stream) == slow.text
            wait_until(lambda: old not in gateways())
        assert set(outcomes) == {200}

        rig.configure(gateway={"port": "none"})
        kill("modelyard.gateway")
        with pytest.raises((httpx.ReadError, httpx.RemoteProtocolError)):
            rig.chat("quick-v1")
        assert "gateway.port" in (installation.path / "services/supervisor/service.log").read_text()
        rig.configure(external=external)
        kill("orchestration.webserver")
        wait_until(lambda: installation.processes("orchestration.webserver") and gateways())
        assert rig.chat("quick-v1").status_code == 200

        installation.run("down")
        assert installation.processes() == []
        with pytest.raises(httpx.ConnectError):
            httpx.get(rig.url, trust_env=False)
