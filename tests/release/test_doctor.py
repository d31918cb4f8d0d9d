import sys
from types import SimpleNamespace

import pytest

from modelyard.backends.kubernetes import api
from modelyard.checkpoints.config import LLAMA_VARIABLE
from modelyard.control import doctor
from modelyard.core.errors import InputError, TransientError
from modelyard.core.home import Home
from modelyard.installation.yard import Yard
from tests.records import configure
from tests.release.conftest import record


def by_part(findings):
    return {finding["part"]: (finding["verdict"], finding["detail"]) for finding in findings}


@pytest.mark.slow
def test_each_part_is_tried_and_a_broken_one_holds_up_no_other(installation):
    (installation.folder / "file").touch()
    odd = {"kind": "local", "scratch": str(installation.folder / "file")}
    installation.configure({"compute": {"profiles": {"odd": odd}}})
    record(installation.yard, "deployed", name="dead")
    waiting = record(installation.yard, name="waiting")

    found = by_part(installation.json("doctor", expect=1))

    assert [found[part][0] for part in ("settings", "registry", "store")] == ["ok"] * 3
    assert float(found["compute local"][1].partition(" TFLOP/s")[0]) > 0
    assert found["compute odd"][0] == "failed"
    assert odd["scratch"] in found["compute odd"][1]
    assert found["serving local"] == ("warning", "Not answering: dead-v1. `modelyard up` starts them again.")
    assert found["services"][0] == "warning"
    assert waiting.id in found["services"][1]
    assert installation.yard.store.all_keys() == installation.yard.compute("local").all_keys() == []


def test_a_worker_gets_as_long_as_the_settings_say(installation):
    installation.configure({"compute": {"stall_seconds": 0.001}})
    with pytest.raises(TransientError, match=r"no progress for 0\.001 s"):
        doctor._compute(installation.yard, "local")


@pytest.mark.parametrize(
    ("kind", "store", "fix"),
    [("kubernetes", {}, "Set store.url"), ("kserve", {"url": "s3://bucket/yard"}, "Install KServe")],
)
def test_a_cluster_that_answers_but_could_not_serve_is_named(installation, monkeypatch, kind, store, fix):
    def without_kserve(_, method, kind, *arguments, **query):
        if kind == "InferenceService":
            raise api._explain(404, "404 page not found")
        return '{"items": []}'

    monkeypatch.setattr(api.Cluster, "_request", without_kserve)
    profiles = {"pods": {"kind": kind, "image": "yard:1"}}
    installation.configure({"store": store, "serving": {"profiles": profiles}})
    with pytest.raises(InputError, match=fix):
        doctor._serving(installation.yard, "pods")


@pytest.mark.parametrize(
    ("has_avx512", "profile", "is_advised"),
    [
        (True, {"kind": "local"}, True),
        (False, {"kind": "local"}, False),
        (True, {"kind": "local", "llama_server": sys.executable}, False),
        (True, {"kind": "ssh", "host": "box"}, False),
    ],
)
def test_a_native_llama_server_is_advised_where_it_is_faster(
    yard, monkeypatch, has_avx512, profile, is_advised
):
    configure(yard, {"serving": {"profiles": {"there": profile}}})
    monkeypatch.delenv(LLAMA_VARIABLE, raising=False)
    monkeypatch.setattr(doctor, "has_avx512", lambda: has_avx512)
    monkeypatch.setattr(yard, "deployer", lambda _: SimpleNamespace(check=lambda: None, review=lambda _: []))
    assert ("serving.llama_server" in doctor._serving(yard, "there")) == is_advised


def test_a_llama_server_that_is_not_there_is_named(yard):
    configure(yard, {"serving": {"llama_server": "/nowhere/llama-server"}})
    with pytest.raises(InputError, match="/nowhere/llama-server is not a program"):
        doctor._serving(yard, "local")


def test_wrong_settings_are_the_only_finding(installation):
    installation.configure({"compute": {"default": "gpu"}})
    printed = installation.run("doctor", expect=2).stdout
    assert printed.startswith("failed   settings")
    assert "modelyard.yaml: compute.default: The settings have no compute profile 'gpu'" in printed
    assert len(printed.splitlines()) == 1


def test_a_damaged_registry_is_named(home_path):
    Yard().database.close()
    (home_path / "registry.db").write_bytes(b"not a database" * 100)
    *_, last = doctor.examine(Home(home_path), {})
    assert (last.part, last.verdict) == ("registry", "failed")
    assert "registry.db" in last.detail


def test_a_judge_without_its_key_is_a_warning(installation, monkeypatch):
    monkeypatch.delenv("JUDGE_KEY", raising=False)
    judge = {"url": "http://127.0.0.1:1/v1", "model": "judge", "api_key_variable": "JUDGE_KEY"}
    installation.configure({"judge": judge})
    finding = next(doctor.examine(Home(installation.path), {}))
    assert finding.verdict == "warning"
    assert "JUDGE_KEY is not set" in finding.detail
