import json

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.gateway.access import RateLimits
from modelyard.registry.keys import Key, Role
from modelyard.serving.api_errors import ApiError
from tests.gateway.rig import HELLO
from tests.gateway.test_keys import keys_command
from tests.homes import wait_until


@given(st.integers(1, 4), st.lists(st.integers(0, 40), max_size=40))
def test_a_key_gets_exactly_its_limit_in_any_minute_and_is_told_when_to_return(limit, pauses):
    now, admitted = 0, []
    limits, key = RateLimits(lambda: now), Key("app", Role.CHAT, "", 0, None, limit)
    for pause in pauses:
        now += pause
        recent = [at for at in admitted if at > now - 60]
        if len(recent) < limit:
            limits.admit(key)
            admitted.append(now)
        else:
            with pytest.raises(ApiError) as refused:
                limits.admit(key)
            assert refused.value.headers == {"Retry-After": str(recent[0] + 60 - now)}


def test_a_key_over_its_rate_limit_gets_429_and_holds_up_no_other(rig, monkeypatch):
    def ask(key):
        return rig.openai.with_options(api_key=key).chat.completions.create(model=bot.id, messages=HELLO)

    monkeypatch.setattr("modelyard.gateway.access.RateLimits", lambda: RateLimits(lambda: 0))
    bot = rig.deploy("bot")
    app, other = (
        keys_command("create", name, "--requests-per-minute", "2").strip() for name in ("app", "other")
    )
    rig.serve()
    ask(app), ask(app), ask(other)
    with pytest.raises(openai.RateLimitError, match="limit of 2 a minute") as refused:
        ask(app)
    assert (refused.value.response.headers["retry-after"], len(bot.requests)) == ("60", 3)
    keys_command("limit", "app", "0")
    assert [key["requests_per_minute"] for key in json.loads(keys_command("list", "--json"))] == [None, 2]
    wait_until(lambda: rig.http.get("/v1/models", headers={"authorization": f"Bearer {app}"}).is_success)


def test_a_setting_bounds_the_work_of_one_request(rig):
    bot, _ = rig.deploy("bot", "a"), rig.deploy("rival", "a")
    rig.serve(max_request_tokens=1024)
    for fields, status in [
        ({"prompt": ["a"] * 64, "n": 16, "max_tokens": 2000}, 400),
        ({"prompt": ["a"] * 4, "n": 4, "max_tokens": 64}, 200),
        ({"prompt": ["a"] * 4, "best_of": 4, "max_completion_tokens": 65}, 400),
        ({"prompt": [1, 2, 3], "n": 2}, 200),  # one prompt of tokens, at the model's own limit of 512
        ({"prompt": "a", "n": 3}, 400),
    ]:
        assert rig.http.post("/v1/completions", json={"model": bot.id, **fields}).status_code == status, (
            fields
        )
    assert len(bot.requests) == 2
    battle = rig.http.post("/api/v1/battles", json={"arena": "a", "messages": HELLO, "max_tokens": 1025})
    assert "over the limit of 1,024 in gateway.max_request_tokens" in battle.json()["error"]["message"]
