"""Cascades and audits, from the first shadow to the hand-back, through a real gateway and the command line."""

import json
import re
import time

import pytest
from aiohttp import web

from modelyard.control.changes import apply_all
from modelyard.control.intake import submit
from modelyard.control.promotion import promotions
from modelyard.control.report import accuracy_measurements
from modelyard.control.retirement import underperformers
from modelyard.core.documents import Document
from modelyard.core.errors import ConflictError
from modelyard.core.reporting import SILENT
from modelyard.registry.records import Status
from modelyard.registry.submissions import update
from modelyard.serving.apis import chunks_of, completion_of
from tests.commands import run
from tests.gateway.rig import StandIn
from tests.homes import wait_until

SYSTEM = {"role": "system", "content": "Sort it."}
PARAMETERS = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
TOOLS = [{"type": "function", "function": {"name": "stock", "parameters": PARAMETERS}}]
PRICE_OF_A_REQUEST = (1000 * 2 + 10 * 10) / 1e6


def script(model, reply, cached=0):
    """Make a stand-in answer with `reply(text)`, which gives a text or a message, and its log probability."""

    async def answer(request, body):
        model.requests.append(body)
        said, logprob = reply(body["messages"][-1]["content"])
        completion = completion_of({"content": said} if isinstance(said, str) else said)
        completion["usage"] = {"prompt_tokens": 1000, "completion_tokens": 10}
        completion["usage"]["prompt_tokens_details"] = {"cached_tokens": cached}
        if body.get("logprobs"):
            completion["choices"][0]["logprobs"] = {"content": [{"token": "t", "logprob": logprob / 2}] * 2}
        if not body.get("stream"):
            return web.json_response(completion)
        events = [*[json.dumps(chunk) async for chunk in chunks_of(completion, True)], "[DONE]"]
        return web.Response(
            text="".join(f"data: {each}\n\n" for each in events), content_type="text/event-stream"
        )

    model._answer = answer


def knowing(levels):
    """A successor that is less sure at each level of difficulty, and wrong from `levels` on."""

    def reply(text):
        level = int(re.search(r"\d+", text)[0])
        return "right" if level < levels else "wrong", -(
            level + 1
        ) / 1e5  # crowded near 1, as a chat model's are

    return reply


class Desk:
    """The alias `bot`, with a hosted model behind it."""

    def __init__(self, rig):
        self.rig, self.sent = rig, 0
        self.hosted, self.cheap = (StandIn(name, rig._loop) for name in ("hosted", "cheap"))
        rig.endpoints |= {"hosted": self.hosted, "cheap": self.cheap}
        script(self.hosted, lambda text: ("right", 0))
        apis = {
            each.id: {
                "url": f"{each.url}/v1",
                "model": each.id,
                "price": {"input": 2 * rate, "output": 10 * rate, "cached_input": 0.2 * rate},
            }
            for each, rate in ((self.hosted, 1), (self.cheap, 0.1))
        }
        rig.configure(external=apis, gateway={"log_requests_days": 1})
        rig.yard.refresh_settings()
        self.deploy(external="hosted")
        run("promote", "bot-v1")
        rig.serve()

    def deploy(self, folder=None, **spec):
        [model] = submit(self.rig.yard, Document({"name": "bot", **spec}, "spec"), "test", folder=folder)
        self.rig.yard.statuses.move(model, Status.DEPLOYED, "test", "")

    def successor(self, reply, **takeover):
        model = self.rig.deploy("bot")
        script(model, reply)
        document = self.rig.yard.submissions.get(model.id).document | {"takeover": takeover or None}
        with self.rig.yard.database.write() as connection:
            update(connection, model.id, document=document)
        self.settle()
        return model

    def ask(self, text, system=SYSTEM, **fields):
        self.sent += 1
        messages = [system, {"role": "user", "content": f"{text}, case {self.sent}"}]
        return self.rig.chat("bot", messages, **fields).raise_for_status()

    def answerer(self, text, **fields):
        return self.ask(text, **fields).headers["x-modelyard-model"]

    def send(self, count, levels=range(10), **fields):
        """Send requests of each level in turn, let the sensor act, and return who answered."""
        answerers = [self.answerer(f"Level {levels[n % len(levels)]}", **fields) for n in range(count)]
        self.settle()
        return answerers

    def settle(self):
        gateway = self.rig.gateway
        wait_until(lambda: not any(waiting for _, waiting in gateway.comparisons._lanes.values()))
        wait_until(lambda: not gateway.ledger._unwritten_bytes)
        for _ in range(2):
            assert apply_all(promotions(self.rig.yard), SILENT) == []
        gateway.directory.expire()

    def report(self):
        return json.loads(run("report", "bot", "--json"))

    def history(self):
        return [(move["action"], move["submission"]) for move in json.loads(run("aliases", "bot", "--json"))]


@pytest.fixture
def desk(rig, monkeypatch):
    monkeypatch.setattr("modelyard.gateway.ledger._FLUSH_SECONDS", 0.02)
    # On a busy machine, the gateway would take a slow read for an outage, and route by what it last knew.
    monkeypatch.setattr("modelyard.gateway.routing._READ_TIMEOUT_SECONDS", 60)
    desk = Desk(rig)
    monkeypatch.setitem(vars(rig.yard.settings.automation), "sensor_seconds", 0)  # review calls at once
    return desk


def test_a_cascade_answers_what_it_is_sure_of_saves_money_and_hands_back_when_it_drifts(desk, rig):
    small = desk.successor(knowing(6), min_agreement=0.8, cascade=True, audit=0.25)
    assert set(desk.send(40)) == {"bot-v1"}

    paid_before = len(desk.hosted.requests)
    assert desk.send(100) == ([small.id] * 6 + ["bot-v1"] * 4) * 10
    report, paid = desk.report(), len(desk.hosted.requests)
    assert 5 < report["audits"] == paid - paid_before - 40 < 30
    assert [report[name] for name in ("state", "requests", "local_share", "agreement")] == [
        "cascade",
        100,
        0.6,
        1,
    ]
    assert report["agreement_low"] > 0.8
    assert (report["cost"], report["saved"]) == pytest.approx(
        (paid * PRICE_OF_A_REQUEST, (140 - paid) * PRICE_OF_A_REQUEST)
    )
    assert sum(period["saved"] for period in report["series"]) == pytest.approx(report["saved"])
    assert {period["agreement"] for period in report["series"]} == {1}
    assert report["curve"][-1]["agreement"] < 0.7
    assert rig.http.get("/api/v1/aliases/bot/report").json()["saved"] == report["saved"]
    assert rig.http.get("/api/v1/aliases/bot/curve.png").content.startswith(b"\x89PNG")
    assert "local share: 0.600" in run("report", "bot")
    assert len(run("dataset", "convert", "requests://bot").splitlines()) == paid  # audits are trained on too
    with pytest.raises(ConflictError, match="answers what bot-v2 is not sure of"):
        rig.yard.statuses.move(rig.yard.submissions.get("bot-v1"), Status.INACTIVE, "test", "")

    script(small, lambda text: knowing(2)(text))
    desk.send(160, levels=range(2, 6))
    report = desk.report()
    assert desk.history()[-2:] == [("rollback", "bot-v1"), ("shadow", small.id)]
    assert "handed back" in report["alarm"]
    assert [report["disagreements"][0][name] for name in ("incumbent", "shadow")] == ["right", "wrong"]
    assert set(desk.send(40)) == {"bot-v1"}
    assert desk.send(10) == [small.id] * 2 + ["bot-v1"] * 8
    assert desk.report()["alarm"] is None


def test_deferred_requests_widen_the_share_up_to_everything(desk):
    small = desk.successor(knowing(10), min_agreement=0.8, cascade=True)
    desk.send(30, levels=range(5))
    assert desk.send(10) == [small.id] * 5 + ["bot-v1"] * 5
    assert set(desk.send(10)) == {small.id}
    assert desk.history()[-2:] == [("promote", small.id), ("widen", small.id)]


def test_a_flood_of_deferred_requests_does_not_pass_for_a_fair_sample(desk):
    """Half of the hard requests are wrong, so all of them would take the alias under its minimum."""
    small = desk.successor(knowing(5), min_agreement=0.8, cascade=True, audit=0.01)
    desk.send(20, levels=[0])
    script(small, lambda text: ("wrong" if desk.sent % 4 == 0 else "right", -1))
    assert set(desk.send(60, levels=[9])) == {"bot-v1"}
    assert desk.report()["compared"] == 80
    assert desk.report()["agreement_low"] < 0.83  # what 20 requests prove, and not 80


def test_each_api_and_each_stream_gets_one_models_reply_and_the_hosted_model_the_untouched_request(desk, rig):
    small = desk.successor(knowing(5))
    run("promote", small.id, "--cascade", "0.8")
    desk.settle()
    desk.send(40)
    for level, model in ((0, small.id), (9, "bot-v1")):
        whole, stream = desk.ask(f"Level {level}"), desk.ask(f"Level {level}", stream=True)
        assert whole.json()["choices"][0].get("logprobs") is None
        assert ("right" in stream.text, "wrong" in stream.text, 'logprob"' in stream.text) == (
            True,
            False,
            False,
        )
        assert {each.headers["x-modelyard-model"] for each in (whole, stream)} == {model}
    assert not any("logprobs" in request for request in desk.hosted.requests)
    response = rig.openai.responses.create(model="bot", instructions="Sort it.", input="Level 0")
    body = {
        "model": "bot",
        "system": "Sort it.",
        "messages": [{"role": "user", "content": "Level 0"}],
        "max_tokens": 9,
    }
    assert (response.model, rig.http.post("/v1/messages", json=body).json()["model"]) == (small.id, small.id)

    assert desk.answerer("Level 0", system={"role": "system", "content": "Translate it."}) == "bot-v1"
    assert desk.answerer("Level 0", tools=TOOLS) == desk.answerer("Level 0", n=2) == "bot-v1"
    desk.settle()
    assert "not proven on" in desk.report()["alarm"]

    run("promote", small.id)
    desk.settle()
    assert (desk.answerer("Level 9"), desk.report()["state"]) == (small.id, "took over")


@pytest.mark.parametrize("cascade", [True, False])
def test_a_call_that_misses_its_tool_goes_to_the_incumbent_though_the_tool_is_not_strict(desk, cascade):
    def calling(name, arguments):
        call = {"id": "1", "type": "function", "function": {"name": name, "arguments": arguments}}
        return lambda text: ({"tool_calls": [call]}, 0)

    script(desk.hosted, calling("stock", '{"sku": "A1"}'))
    small = desk.successor(calling("stock", '{"sku": "A1"}'), min_agreement=0.6, cascade=cascade)
    desk.send(12, tools=TOOLS)
    assert desk.answerer("Level 0", tools=TOOLS, stream=True) == small.id
    for wrong in (calling("stocks", '{"sku": "A1"}'), calling("stock", '{"sku": 1}')):
        script(small, wrong)
        assert {desk.answerer("Level 0", tools=TOOLS, stream=each) for each in (True, False)} == {"bot-v1"}


def test_a_takeover_won_on_near_copies_of_one_question_is_handed_back_on_other_traffic(desk):
    small = desk.successor(knowing(1), min_agreement=0.9, audit=0.5)
    desk.send(45, levels=[0])
    assert set(desk.send(40, levels=range(1, 10))) == {small.id}
    report = desk.report()
    assert (report["state"], desk.answerer("Level 0")) == ("handed back", "bot-v1")
    assert "audits disagreed with bot-v1" in report["alarm"]
    assert desk.history()[-1] == ("rollback", "bot-v1")


def test_a_next_generation_is_held_to_the_hosted_model_and_must_prove_a_larger_share(desk, rig):
    terms = {"min_agreement": 0.8, "cascade": True, "audit": 0.5}
    first = desk.successor(knowing(4), **terms)
    desk.send(40)
    script(first, lambda text: ("wrong", -1e-5) if "Level 0" in text else knowing(4)(text))

    desk.successor(knowing(4), **terms)
    desk.send(40)
    report = desk.report()
    assert (report["model"], report["next"]["state"], report["next"]["agreed"]) == (first.id, "shadowing", 16)

    third = desk.successor(knowing(7), **terms)
    desk.send(40)
    assert desk.send(10) == [third.id] * 7 + ["bot-v1"] * 3
    run("rollback", "bot")
    desk.settle()
    assert desk.send(10) == [first.id] * 4 + ["bot-v1"] * 6


def test_a_cheaper_hosted_successor_is_paid_for_and_both_models_are_measured_on_corrections(desk, rig):
    script(desk.cheap, knowing(5))
    desk.deploy(external="cheap", takeover={"min_agreement": 0.8, "cascade": True, "audit": 0})
    desk.settle()
    desk.send(40)
    assert desk.send(20).count("bot-v2") == 10
    assert desk.report()["saved"] == pytest.approx((10 - 60 * 0.1) * PRICE_OF_A_REQUEST)

    assert list(accuracy_measurements(rig.yard)) == []
    for examples, levels in ((2, (9, 8)), (4, (0, 1))):
        ids = [desk.ask(f"Level {level}").headers["x-modelyard-reply-id"] for level in levels]
        desk.settle()
        for id in ids:
            run("correct", id, "wrong")
        assert apply_all(accuracy_measurements(rig.yard), SILENT) == []
        assert desk.report()["accuracy"] == [
            {"on": "corrections", "examples": examples, "successor": 2 / examples, "incumbent": 0}
        ]
        assert list(accuracy_measurements(rig.yard)) == []


def test_deferred_requests_go_to_the_incumbent_beside_a_canary_and_raise_no_alarm(desk):
    desk.successor(knowing(5), min_agreement=0.8, cascade=True, audit=0)
    desk.send(40)
    assert set(desk.send(3, levels=[9])) == {"bot-v1"}
    alarm = desk.report()["alarm"]

    run("promote", desk.successor(knowing(0)).id, "--canary", "0.01")
    desk.settle()
    assert (alarm, set(desk.send(3, levels=[9]))) == (None, {"bot-v1"})


def test_audits_that_fail_raise_an_alarm_and_deferred_requests_alone_widen_nothing(desk):
    small = desk.successor(knowing(10), min_agreement=0.8, cascade=True, audit=1)
    desk.send(30, levels=range(5))
    answer = desk.hosted._answer

    async def refuse_whole_replies(request, body):
        return await answer(request, body) if body.get("stream") else web.json_response({}, status=400)

    desk.hosted._answer = refuse_whole_replies
    assert set(desk.send(10, levels=[0], stream=True)) == {small.id}
    assert set(desk.send(5, levels=[9], stream=True)) == {"bot-v1"}
    assert desk.history()[-1] == ("promote", small.id)
    assert "audits got no reply from bot-v1" in desk.report()["alarm"]

    desk.hosted._answer = answer
    desk.send(1)
    assert desk.report()["alarm"] is None


def test_the_report_still_has_the_share_and_the_saving_once_the_fallback_is_gone(desk):
    desk.successor(knowing(10), min_agreement=0.6, audit=0)
    desk.send(12)
    run("deactivate", "bot-v1")
    desk.settle()
    desk.send(5)
    report = desk.report()
    assert [report[name] for name in ("incumbent", "requests", "local_share")] == ["bot-v1", 5, 1]
    assert report["saved"] == pytest.approx(5 * PRICE_OF_A_REQUEST)

    run("delete", "bot-v1", "--yes")
    assert [desk.report()[name] for name in ("cost", "saved")] == [report["cost"], report["saved"]]


def test_forgetting_a_user_erases_the_copies_that_a_thumb_and_a_disagreement_keep(desk, rig):
    desk.successor(knowing(0), min_agreement=0.8)
    for text, user in (("Level 1, my diagnosis", "cus_4711"), ("Level 1, my parcel", "cus_0815")):
        id = desk.ask(text, user=user).headers["x-modelyard-reply-id"]
        rig.http.post(f"/api/v1/replies/{id}/thumb", json={"up": True}).raise_for_status()
    desk.settle()

    run("forget", "cus_4711", "--yes")

    for shown in (run("requests", "--json"), run("report", "bot", "--json")):
        assert ("diagnosis" in shown, "parcel" in shown) == (False, True)


def test_the_saving_assumes_the_cache_that_callers_had_though_rare_audits_miss_it(desk):
    script(desk.hosted, lambda text: ("right", 0), cached=900)
    desk.successor(knowing(10), min_agreement=0.6, audit=1)
    desk.send(12)
    script(desk.hosted, lambda text: ("right", 0))
    desk.send(5)
    report, warm = desk.report(), (100 * 2 + 900 * 0.2 + 10 * 10) / 1e6
    assert (report["cost"], report["cost_without"]) == pytest.approx(
        (12 * warm + 5 * PRICE_OF_A_REQUEST, 17 * warm)
    )


@pytest.mark.parametrize(
    ("cascade", "fault"), [(False, 500), (False, 400), (True, 429), (True, "no log probabilities")]
)
def test_a_successor_that_keeps_failing_raises_an_alarm_though_its_fallback_answers(
    desk, rig, cascade, fault
):
    def alarm():
        assert apply_all(underperformers(rig.yard), SILENT) == []
        return desk.report()["alarm"]

    small = desk.successor(knowing(1), min_agreement=0.6, cascade=cascade, audit=0)
    desk.send(12, levels=[0])
    assert desk.answerer("Level 0") == small.id
    if cascade:
        assert set(desk.send(15, levels=[9])) == {"bot-v1"}
    assert alarm() is None

    del small._answer
    small.mode, count = fault, desk.sent + 1
    assert set(desk.send(count, levels=[0])) == {"bot-v1"}
    assert f"could not answer {count} of the last {desk.sent} requests" in alarm()
    assert desk.report()["cost"] == pytest.approx(len(desk.hosted.requests) * PRICE_OF_A_REQUEST)


def test_both_models_are_measured_alike_on_the_labelled_prompts_and_again_on_the_schedule(
    desk, rig, tmp_path, monkeypatch
):
    (tmp_path / "gold.csv").write_text(
        "prompt,expected\nLevel 0,right\nLevel 1,right\nLevel 2,right\nLevel 9,wrong"
    )
    script(desk.cheap, knowing(5))
    evaluation = {"prompts": "gold.csv", "against": "promoted", "temperature": 0, "max_output_tokens": 77}
    desk.deploy(tmp_path, external="cheap", takeover={"min_agreement": 0.8}, evaluation=evaluation)
    desk.settle()

    def measured():
        assert apply_all(accuracy_measurements(rig.yard), SILENT) == []
        return [tuple(each.values()) for each in desk.report()["accuracy"]]

    assert measured() == [("evaluation", 4, 1, 0.75)]
    for model in (desk.cheap, desk.hosted):
        assert [(each.get("temperature"), each.get("max_tokens")) for each in model.requests] == [(0, 77)] * 4

    script(desk.hosted, lambda text: ("wrong", 0))
    assert (measured(), len(desk.hosted.requests)) == ([("evaluation", 4, 1, 0.75)], 4)
    next_week = time.time() + 7 * 86_400
    monkeypatch.setattr(time, "time", lambda: next_week)
    assert measured() == [("evaluation", 4, 1, 0.25)]
    assert list(accuracy_measurements(rig.yard)) == []
