import json

import pytest

from modelyard.backends import team as teams
from modelyard.backends.team import Team, member_environment
from modelyard.core.errors import InputError, TransientError


def outcome(**fields):
    return json.dumps({"__dagster_pipes_version": "0.1", "params": {"payload": {"outcome": fields}}})


def test_only_the_first_worker_is_relayed_and_its_result_outlasts_the_others():
    team = Team(["a", "b", "c"])
    assert not team.hear(1, outcome(summary={}))
    team.note_end(1, lambda: pytest.fail("it left an outcome"))
    assert not team.is_over()
    assert team.hear(0, outcome(summary={}))
    team.note_end(2, lambda: "Killed.")
    team.note_end(0, lambda: pytest.fail("it left an outcome"))
    assert team.is_over()


def test_a_cause_that_arrives_after_its_effects_still_decides(monkeypatch):
    monkeypatch.setattr(teams, "_GATHERING_SECONDS", 3600)
    team = Team(["a", "b", "c"])
    for rank in (0, 1):
        assert not team.hear(rank, outcome(fault="transient", message="Connection closed by peer."))
        assert not team.is_over()
    team.hear(2, outcome(fault="input", message="It does not fit."))
    with pytest.raises(InputError, match=r"^On c: It does not fit.\nOn a, b: Connection closed by peer.$"):
        team.is_over()


def test_workers_that_only_wait_for_a_failed_one_are_not_waited_for(monkeypatch):
    monkeypatch.setattr(teams, "_GATHERING_SECONDS", 0)
    team = Team(["a", "b"])
    team.note_end(1, lambda: "Killed.")
    with pytest.raises(TransientError, match=r"^On b: Killed.$"):
        team.is_over()


def test_an_ipv6_address_is_set_apart_from_its_port():
    assert member_environment(1, "fd00::2", "fd00::1", 4000)["MODELYARD_RENDEZVOUS"] == "[fd00::1]:4000"
