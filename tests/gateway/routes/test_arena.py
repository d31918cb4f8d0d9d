import pytest

from modelyard.registry.keys import Keys, Role
from modelyard.registry.tables import battles, thumbs, votes
from tests.gateway.rig import HELLO
from tests.homes import wait_until


def vote(rig, battle, winner="a", **fields):
    return rig.http.post(f"/api/v1/battles/{battle['id']}/vote", json={"winner": winner, **fields})


def thumb(rig, id, **fields):
    return rig.http.post(f"/api/v1/replies/{id}/thumb", json=fields)


@pytest.fixture
def rivals(rig):
    good, poor = rig.deploy("pebble", "a"), rig.deploy("gravel", "a")
    good.text, poor.text = "Well said.", "Badly said."
    return good, poor


def test_a_battle_is_blind_until_the_vote_and_the_votes_rank_the_models(rig, rivals):
    good, poor = rivals
    rig.serve()
    sides = []
    for _ in range(12):
        response = rig.battle("a")
        battle = response.json()
        sides.append("a" if battle["a"]["content"] == good.text else "b")
        liked = thumb(rig, battle[sides[-1]]["id"], up=True)
        assert liked.status_code == 409
        seen = f"{response.headers} {response.text} {liked.headers} {liked.text}"
        assert "pebble" not in seen
        assert "gravel" not in seen
        receipt = vote(rig, battle, sides[-1]).json()
        assert (receipt[f"model_{sides[-1]}"], receipt["counted"]) == (good.id, True)
        assert thumb(rig, battle[sides[-1]]["id"], up=True).is_success
    assert set(sides) == {"a", "b"}
    first, second = rig.http.get("/api/v1/leaderboard", params={"arena": "a"}).json()
    assert (first["id"], first["wins"], first["thumbs_up"], second["id"]) == (good.id, 12, 12, poor.id)
    assert rig.http.get("/api/v1/leaderboard?source=model").json()[0]["battles"] == 0
    assert rig.http.get("/api/v1/arenas").json() == [{"name": "a", "models": [poor.id, good.id]}]


def test_a_repeated_vote_counts_once_and_bad_ones_are_refused(rig, rivals):
    battle = rig.serve().battle("a").json()
    refused = vote(rig, battle, "both")
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "winner")
    assert vote(rig, {"id": "0" * 32}).status_code == 404
    assert vote(rig, battle, "tie").json()["counted"]
    repeats = [vote(rig, battle, winner).json() for winner in ("tie", "b")]
    assert [(r["winner"], r["counted"], r["repeat"]) for r in repeats] == [
        ("tie", True, True),
        ("tie", False, True),
    ]
    assert len(rig.rows(votes)) == 1
    assert rig.battle("b").status_code == 404
    assert "valid JSON" in rig.http.post("/api/v1/battles", content=b"\xff{").text
    lone_surrogate = b'{"arena": "a", "messages": [{"role": "user", "content": "\\ud800"}]}'
    sent = rig.http.post(
        "/api/v1/battles", content=lone_surrogate, headers={"content-type": "application/json"}
    )
    assert sent.status_code == 400


@pytest.mark.parametrize(("identity", "expected"), [("claimed", [1, 0, 1]), ("caller", [1, 0, 0])])
def test_one_voters_weight_is_capped(rig, rivals, identity, expected):
    rig.configure(arenas={"a": {"voter_cap": 1}})
    key = Keys(rig.yard.database).create("team", Role.CHAT)
    rig.serve(voter_identity=identity).http.headers["authorization"] = f"Bearer {key}"
    receipts = [vote(rig, rig.battle("a").json(), voter=voter).json() for voter in ("ann", "ann", "bo")]
    assert [receipt["counted"] for receipt in receipts] == expected
    assert not any(receipt["repeat"] for receipt in receipts)


def test_a_third_model_stands_in_for_one_that_fails(rig, rivals):
    broken = rig.deploy("broken", "a", mode=500)
    rig.serve()
    for _ in range(8):
        receipt = vote(rig, rig.battle("a").json()).json()
        assert {receipt["model_a"], receipt["model_b"]} == {rival.id for rival in rivals}
    rivals[0].mode = 500
    assert rig.battle("a").status_code == 502
    assert len(rig.rows(battles)) == 8
    assert rig.traffic(broken)[1] > 1


def test_a_thumb_copies_no_text_from_the_request_log_if_the_setting_forbids_it(rig, rivals):
    id = rig.serve(keep_text=False, log_requests_days=1).chat("a").json()["id"]
    wait_until(lambda: rig.yard.requests.get(id))
    stored = rig.http.post(f"/api/v1/replies/{id}/thumb", json={"up": True}).json()
    assert stored["text_stored"] is False


@pytest.mark.parametrize("keep_text", [True, False])
def test_text_is_stored_only_if_the_setting_says_so_and_only_for_what_is_rated(rig, rivals, keep_text):
    good, _ = rivals
    rig.serve(keep_text=keep_text).chat("a", [{"role": "user", "content": "Unrated secret"}])
    vote(rig, rig.battle("a").json())
    id = list(rig.openai.chat.completions.create(model=good.id, messages=HELLO, stream=True))[-1].id
    thumb(rig, id, up=True)
    thumb(rig, id, up=False, comment="Too short.")
    rig.stop()
    (stored,) = rig.rows(thumbs)
    assert (stored.model, stored.arena, stored.up, stored.comment) == (good.id, "a", False, "Too short.")
    assert (stored.messages, stored.reply) == ((HELLO, good.text) if keep_text else (None, None))
    on_disk = b"".join(file.read_bytes() for file in rig.yard.home.root.glob("registry.db*"))
    assert (b"Badly said" in on_disk, b"Unrated secret" in on_disk) == (keep_text, False)


def test_the_same_thumb_again_keeps_its_comment_and_the_opposite_one_does_not(rig, rivals):
    id = rig.serve().chat("a").json()["id"]
    thumb(rig, id, up=False, comment="Too short.")
    for up, comment in ((False, "Too short."), (True, None)):
        thumb(rig, id, up=up)
        assert [row.comment for row in rig.rows(thumbs)] == [comment]


def test_a_reply_can_get_a_thumb_after_a_restart(rig, rivals):
    reply = rig.serve().chat("a").json()
    rig.serve()
    assert thumb(rig, "chatcmpl-invented", up=True).status_code == 404
    assert thumb(rig, reply["id"], up=False, comment="Too long.").json()["text_stored"] is False
    [given] = rig.http.get(f"/api/v1/models/{reply['model']}/thumbs").json()
    assert (given["reply_id"], given["up"], given["comment"]) == (reply["id"], False, "Too long.")


def test_a_restart_costs_a_thumb_no_text_that_was_stored(rig, rivals):
    good, _ = rivals
    id, battle = rig.serve().chat(good.id).json()["id"], rig.battle("a").json()
    assert thumb(rig, id, up=False).json()["text_stored"]
    rig.serve()
    vote(rig, battle)
    assert thumb(rig, id, up=False, comment="Too short.").json()["text_stored"]
    assert thumb(rig, battle["b"]["id"], up=True).json()["text_stored"]
    assert {row.reply_id: (row.messages, row.reply, row.comment) for row in rig.rows(thumbs)} == {
        id: (HELLO, good.text, "Too short."),
        battle["b"]["id"]: (HELLO, battle["b"]["content"], None),
    }


def test_voters_see_no_reasoning_and_none_is_stored(rig, rivals):
    for rival in rivals:
        rival.reasoning = "Private thoughts"
    earlier = {"role": "assistant", "content": "Hi", "reasoning_content": "Private thoughts"}
    asked = {"messages": [*HELLO, earlier, *HELLO], "chat_template_kwargs": {"enable_thinking": True}}
    response = rig.serve().http.post("/api/v1/battles", json={"arena": "a", **asked}).raise_for_status()
    vote(rig, response.json())
    chunks = list(rig.openai.chat.completions.create(model="a", messages=asked["messages"], stream=True))
    assert thumb(rig, chunks[0].id, up=True).json()["text_stored"]
    assert [rival.requests[0]["chat_template_kwargs"] for rival in rivals] == [{"enable_thinking": True}] * 2
    assert "Private" not in f"{response.text} {rig.rows(battles)} {rig.rows(thumbs)}"
