import re

import pytest

from modelyard.core.errors import InputError
from modelyard.registry.keys import Keys, Role
from tests.homes import wait_until

CHAT_TAGS = {"OpenAI", "Arena"}


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def test_every_documented_route_asks_for_the_right_key(rig):
    keys = Keys(rig.yard.database)
    chat, admin = keys.create("voter", Role.CHAT), keys.create("ops", Role.ADMIN)
    paths = rig.serve().http.get("/openapi.json").json()["paths"]
    assert paths.pop("/health")
    assert len(paths) > 15
    for path, methods in paths.items():
        for method, operation in methods.items():
            url = re.sub(r"{\w+}", "x", path)
            nobody, guesser, voter, ops = (
                rig.http.request(method, url, headers=headers).status_code
                for headers in ({}, bearer(admin[:-1]), bearer(chat), bearer(admin))
            )
            assert (nobody, guesser) == (401, 401), path
            assert ops in (200, 400, 404), path
            assert voter == (ops if CHAT_TAGS & set(operation["tags"]) else 403), path
    assert all(rig.http.get(path).is_success for path in ("/", "/health", "/docs", "/static/main.js"))


def test_keys_take_effect_without_a_restart_and_revoking_the_last_does_not_open_the_gateway(rig):
    keys = Keys(rig.yard.database)
    assert rig.serve().http.get("/api/v1/models").is_success
    key = keys.create("ops", Role.ADMIN)
    wait_until(lambda: rig.http.get("/api/v1/models").status_code == 401)
    assert rig.http.get("/api/v1/models", headers=bearer(key)).is_success
    keys.revoke("ops")
    wait_until(lambda: rig.http.get("/api/v1/models", headers=bearer(key)).status_code == 401)
    assert rig.http.get("/api/v1/models").status_code == 401


def test_public_chat_opens_chatting_only(rig):
    Keys(rig.yard.database).create("ops", Role.ADMIN)
    bot = rig.deploy("bot")
    assert rig.serve(public_chat=True).chat(bot.id).is_success
    assert rig.http.get("/api/v1/models").status_code == 401


def test_beyond_loopback_it_needs_a_key_that_is_in_use(rig):
    keys = Keys(rig.yard.database)
    keys.create("old", Role.ADMIN)
    keys.revoke("old")
    with pytest.raises(InputError, match="modelyard keys create"):
        rig.serve(host="0.0.0.0")
    key = keys.create("new", Role.CHAT)
    assert (
        rig.serve(host="0.0.0.0")
        .http.get("/v1/models", headers=bearer(key) | {"host": "yard.test"})
        .is_success
    )


def test_other_origins_and_unknown_hosts_are_refused(rig):
    bot, key = rig.deploy("bot"), Keys(rig.yard.database).create("ops", Role.ADMIN)
    rig.serve(allowed_hosts=["yard.test"]).http.headers.update(bearer(key))
    path = f"/api/v1/models/{bot.id}/pin"
    for headers in ({"origin": "http://other.test"}, {"origin": "null"}, {"host": "other.test"}):
        assert rig.http.post(path, headers=headers).status_code == 403
    assert not rig.yard.submissions.get(bot.id).pinned
    assert rig.http.post(path, headers={"host": "yard.test", "origin": "https://yard.test"}).is_success
    assert "frame-ancestors 'none'" in rig.http.get("/").headers["content-security-policy"]


def test_bodies_and_uploads_each_have_a_limit(rig):
    bot = rig.deploy("bot")
    rig.serve(max_body_bytes=1024, max_upload_bytes=4096)
    assert rig.chat(bot.id, padding="x" * 2000).status_code == 413
    assert rig.http.post("/api/v1/battles", content=iter([b" " * 600] * 3)).status_code == 413
    rows = b'{"text": "Twenty-odd bytes"}\n'
    sent = [rig.http.post("/api/v1/datasets", files={"file": ("a.jsonl", rows * n)}) for n in (70, 200)]
    assert [response.status_code for response in sent] == [201, 413]
    assert not bot.requests


def test_without_keys_a_caller_that_came_through_a_proxy_is_not_local(rig):
    bot = rig.deploy("bot")
    rig.serve(allowed_hosts=["yard.test"], public_chat=True)
    for headers in (
        {"x-forwarded-for": "192.0.2.7"},
        {"x-forwarded-for": "127.0.0.1"},
        {"forwarded": "for=192.0.2.7"},
        {"x-real-ip": "192.0.2.7"},
        {"host": "yard.test"},
        {"host": "192.0.2.1:8800"},
    ):
        refused = rig.http.post(f"/api/v1/models/{bot.id}/pin", headers=headers)
        assert refused.status_code == 401, headers
        assert "proxy" in refused.json()["error"]["message"]
        assert (
            rig.http.get("/api/v1/session", headers=headers).json() != rig.http.get("/api/v1/session").json()
        )
    assert not rig.yard.submissions.get(bot.id).pinned
    assert rig.serve().http.get("/v1/models", headers={"forwarded": "for=192.0.2.7"}).status_code == 401
