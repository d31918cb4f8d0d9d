from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from modelyard.control.promotion import promote, rollback
from modelyard.core.errors import TransientError
from modelyard.registry.records import Status
from modelyard.registry.votes import Ballot
from tests.gateway.rig import HELLO
from tests.homes import wait_until


def test_an_id_wins_over_an_alias_and_an_alias_over_an_arena_unless_a_prefix_says(rig):
    bot, rival, odd = rig.deploy("bot"), rig.deploy("rival", arena="bot"), rig.deploy("bot-v1")
    promote(rig.yard, bot.id, "test")
    promote(rig.yard, odd.id, "test")
    rig.serve()
    expected = {"bot-v1": bot, "alias:bot-v1": odd, "bot": bot, "arena:bot": rival, "model:rival-v1": rival}
    assert {name: rig.answerer(name)[0] for name in expected} == {n: e.id for n, e in expected.items()}
    listed = {model.id: model.kind for model in rig.openai.models.list()}
    assert listed == {
        **dict.fromkeys(["bot-v1", "bot-v1-v1", "rival-v1"], "model"),
        "bot": "alias",
        "alias:bot-v1": "alias",
        "arena:bot": "arena",
    }
    assert rig.openai.models.retrieve("arena:bot").kind == "arena"


def test_who_takes_which_traffic(rig):
    live, inactive = rig.deploy("live", "a"), rig.deploy("inactive", "a")
    unevaluated = rig.deploy("unevaluated", "a", awaiting=["evaluation"])
    unsafe = rig.deploy("unsafe", "a", awaiting=["safety_score"])
    rig.move(inactive, Status.INACTIVE)
    rig.serve()
    assert set(rig.answerers("a", 60)) == {live.id}
    assert rig.answerer(inactive.id)[0] == inactive.id
    assert rig.answerer(unevaluated.id)[0] == unevaluated.id
    with pytest.raises(openai.NotFoundError, match="waits for its safety score"):
        rig.answerer(unsafe.id)
    assert rig.battle("a").status_code == 409
    assert not unsafe.requests


def test_a_name_that_does_not_answer_is_explained(rig):
    rig.deploy("support")
    rig.create("young", arena="empty")
    rig.serve()
    for name, status, words in [
        ("suport-v1", 404, "Did you mean 'support-v1'?"),
        ("alias:support-v1", 404, "no alias"),
        ("young-v1", 404, "is pending"),
        ("empty", 503, "No model takes the traffic of arena:empty"),
        (None, 400, "`model` must name"),
        (["a"], 400, "`model` must name"),
    ]:
        response = rig.chat(name)
        assert response.status_code == status
        assert words in response.json()["error"]["message"]
    assert rig.http.post("/v1/chat/completions", content=b"{").json()["error"]["code"] == "invalid_json"


def test_a_newcomer_starts_small_and_its_share_follows_its_rating(rig):
    old, new = rig.deploy("old", "a"), rig.deploy("new", "a")
    rig.serve()
    assert 5 <= Counter(rig.answerers("a", 150))[new.id] <= 30
    rig.yard.votes.add("a", [Ballot(new.id, old.id, "a")] * 90 + [Ballot(new.id, old.id, "b")] * 10)
    wait_until(lambda: Counter(rig.answerers("a"))[new.id] >= 15)


def test_a_blend_fixes_the_shares_and_changes_without_a_restart(rig):
    x, y, z = (rig.deploy(name, "a") for name in "xyz")
    rig.configure(arenas={"a": {"weights": {x.id: 1, y.id: 3}}})
    counts = Counter(rig.serve().answerers("a", 160))
    assert counts.keys() == {x.id, y.id}
    assert 25 <= counts[x.id] <= 55
    rig.configure(arenas={"a": {"weights": {z.id: 1}}})
    wait_until(lambda: rig.answerers("a", 1) == [z.id])


def test_a_canary_gets_its_share_until_it_is_undone(rig):
    old, new = rig.deploy("bot"), rig.deploy("bot")
    promote(rig.yard, old.id, "test")
    promote(rig.yard, new.id, "test", canary=20)
    assert 15 <= Counter(rig.serve().answerers("bot", 150))[new.id] <= 45
    rollback(rig.yard, "bot", "test")
    wait_until(lambda: set(rig.answerers("bot", 30)) == {old.id})


def test_no_request_fails_while_an_alias_moves_and_an_open_stream_ends_where_it_began(rig):
    old, new = rig.deploy("bot"), rig.deploy("bot")
    promote(rig.yard, old.id, "test")
    rig.serve()
    old.text = "A whole sentence."
    old.flowing.clear()
    held = rig.openai.chat.completions.create(model="bot", messages=HELLO, stream=True)
    rig.http.post(f"/api/v1/models/{new.id}/promote").raise_for_status()
    assert rig.answerer("bot")[0] == new.id
    old.flowing.set()
    assert "".join(chunk.choices[0].delta.content for chunk in held) == old.text

    def answerers():
        return set(pool.map(lambda stream: rig.answerer("bot", stream=stream)[0], [True, False] * 4))

    with ThreadPoolExecutor(4) as pool:
        for version in [old, new] * 3:
            if version is old:
                rollback(rig.yard, "bot", "test")
            else:
                promote(rig.yard, new.id, "test")
            wait_until(lambda version=version: answerers() == {version.id})


def test_chats_go_on_while_the_registry_fails(rig, monkeypatch):
    def fail():
        raise TransientError("The disk is gone.")

    bot = rig.deploy("bot")
    rig.serve()
    with monkeypatch.context() as patch:
        patch.setattr(rig.yard.database, "read", fail)
        wait_until(lambda: rig.http.get("/health").status_code == 503)
        assert rig.answerer(bot.id)[0] == bot.id
    wait_until(lambda: rig.http.get("/health").json() == {"status": "ok"})
