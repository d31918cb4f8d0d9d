"""What tells an owner that production is failing: the alarm, the webhook and the gateway's metrics."""

import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from modelyard.registry.keys import Keys, Role
from modelyard.registry.statuses import raise_alarm
from orchestration.definitions import definitions
from tests.commands import run
from tests.gateway.rig import Rig
from tests.orchestration.test_sensors import webhook  # noqa: F401
from tests.records import deployed

pytestmark = pytest.mark.slow


@pytest.fixture
def rig(yard):
    with Rig(yard.home.root) as rig:
        yield rig


@pytest.fixture
def review(rig, tick, instance):
    def review():
        rig.serve()  # the gateway that stops writes its records
        for request in tick("deactivate_underperformers_sensor").run_requests:
            definitions.resolve_job_def(request.job_name).execute_in_process(instance=instance)
        return {each.id for each in rig.yard.submissions.find() if each.alarm}

    return review


@pytest.mark.parametrize("status", [500, 429])
def test_an_alias_whose_callers_get_errors_raises_one_alarm(rig, review, tick, webhook, monkeypatch, status):  # noqa: F811
    bot, picky = rig.deploy("bot", mode=status), rig.deploy("picky", mode=400)
    run("promote", bot.id), run("promote", picky.id)
    rig.serve()
    for count, alarms in [(4, set()), (36, {"bot-v1"}), (5, {"bot-v1"})]:
        assert not any(rig.chat(name).is_success for name in ["bot", "picky"] * count)
        assert review() == alarms
    tick("call_webhook")
    [body] = webhook.bodies
    assert "40 of the last 40 requests to the alias 'bot' failed" in body["text"]
    assert "alarm: 40 of" in run("status", "bot-v1")

    bot.mode, now = "ok", time.time
    monkeypatch.setattr(time, "time", lambda: now() + 700)
    assert review() == {"bot-v1"}
    rig.answerers("bot", 20)
    assert review() == set()


def test_a_version_is_not_blamed_for_the_one_that_it_replaced(rig, review):
    run("promote", rig.deploy("bot").id), run("promote", rig.deploy("bot", mode=429).id)
    rig.serve()
    assert not any(rig.chat("bot").is_success for _ in range(10))
    run("rollback", "bot")
    assert review() == set()


def test_the_webhook_fits_discord_and_mentions_nobody(yard, tick, webhook):  # noqa: F811
    reason = "@everyone <!channel> <@123> ``` [click](http://127.0.0.1) org/model@main " + "\N{FIRE}" * 3000
    raise_alarm(yard.database, deployed(yard), "test", reason)
    tick("call_webhook")
    [body] = webhook.bodies
    assert len(body["content"].encode("utf-16-le")) <= 2 * 2000
    assert body["allowed_mentions"] == {"parse": []}
    before, shown, after = body["content"].split("```")
    assert (before, after, "bot-v1 alarm" in shown, "org/model@main" in shown) == ("", "", True, True)
    assert "@everyone" not in body["content"] + body["text"]
    assert "<" not in body["text"]


def test_metrics_count_each_outcome_for_an_admin_and_hold_no_callers_text(rig):
    bot = rig.deploy("bot")
    run("promote", bot.id)
    rig.serve()
    rig.answerer("bot", stream=True), rig.answerer("bot")
    for bot.mode in (500, 400):
        rig.chat("bot", user="a-secret-user")
    rig.chat("a-secret-name")

    text = rig.http.get("/metrics").raise_for_status().text
    assert "secret" not in text
    samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]

    def values(name):
        return {
            (*each.labels.values(),): each.value
            for each in samples
            if each.name == f"modelyard_gateway_{name}"
        }

    assert values("requests_total") == {
        ("bot-v1", "answered", "alias:bot", "200"): 2,
        ("bot-v1", "failed", "alias:bot", "502"): 1,
        ("bot-v1", "refused", "alias:bot", "400"): 1,
    }
    assert (
        values("request_seconds_count") == values("first_byte_seconds_count") == {("bot-v1", "alias:bot"): 2}
    )
    assert values("open_requests") == {(): 0}

    keys = {role: Keys(rig.yard.database).create(role, role) for role in Role}
    rig.serve()
    asking = [{}, *({"Authorization": f"Bearer {keys[role]}"} for role in (Role.CHAT, Role.ADMIN))]
    assert [rig.http.get("/metrics", headers=each).status_code for each in asking] == [401, 403, 200]
