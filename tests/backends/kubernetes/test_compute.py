"""States that a one-node cluster cannot be brought into."""

import pytest

from modelyard.backends.interfaces import UnreachableError
from modelyard.backends.kubernetes import compute as jobs
from modelyard.backends.kubernetes.api import Cluster
from modelyard.backends.kubernetes.config import KubernetesComputeProfile
from modelyard.core.errors import TransientError

MESSAGE = '{"__dagster_pipes_version": "0.1"}'


@pytest.fixture
def attach(context, monkeypatch):
    """Attaches to a Job whose pod is in each of the states in turn. None is an outage."""

    def attach(*states):
        remaining = list(states)

        def find(*_):
            status = remaining.pop(0) if len(remaining) > 1 else remaining[0]
            if status is None:
                raise UnreachableError("Could not reach the cluster")
            return [
                {"metadata": {"name": "pod"}, "spec": {"containers": [{"name": "worker"}]}, "status": status}
            ]

        monkeypatch.setattr(Cluster, "find", find)
        monkeypatch.setattr(Cluster, "get", lambda *_: {"spec": {}, "status": {}})
        monkeypatch.setattr(Cluster, "events", lambda *_: [])
        monkeypatch.setattr(Cluster, "log", lambda *_, **__: f"2030-01-01T00:00:00.1Z {MESSAGE}\n")
        monkeypatch.setattr(jobs, "POLL_SECONDS", 0)
        profile = KubernetesComputeProfile(kind="kubernetes", image="yard:1")
        return [line for line in jobs.KubernetesCompute(profile, context).attach("adapter-1") if line]

    return attach


def test_a_short_outage_is_waited_out_and_a_long_one_is_told(attach, monkeypatch):
    assert attach({"phase": "Running"}, None, None, {"phase": "Succeeded"}) == [MESSAGE]
    monkeypatch.setattr(jobs, "_OUTAGE_SECONDS", 0)
    with pytest.raises(UnreachableError):
        attach({"phase": "Running"}, None)


def test_an_eviction_is_named_and_worth_another_try(attach):
    with pytest.raises(TransientError, match="Evicted: low on ephemeral-storage"):
        attach({"phase": "Failed", "reason": "Evicted", "message": "low on ephemeral-storage"})
