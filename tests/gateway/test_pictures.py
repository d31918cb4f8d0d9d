"""Pictures through a real gateway: the log, training on it, trials, battles, expiry and `forget`."""

import json
import time

import pytest
from aiohttp import web

from modelyard.chat.pictures import (
    open_picture,
    picture_part,
    picture_reference,
    picture_urls,
    read_data_url,
)
from modelyard.control.forgetting import find_traces, forget, obstacles
from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.core.phrase import Phrase
from modelyard.core.reporting import SILENT
from modelyard.evaluation.config import JudgeSettings
from modelyard.evaluation.scorers import Judge
from modelyard.registry.tables import pictures, shadow_calls
from modelyard.serving.api_requests import PICTURES_NOT_SUPPORTED
from modelyard.stages.adapter import prepare_data
from modelyard.stages.step import Step
from orchestration.connection.local import Local
from tests.commands import run, run_json
from tests.control.test_forgetting import build
from tests.datasets.samples import as_csv, as_jsonl, as_parquet, save, user
from tests.gateway.test_cascade import SYSTEM, desk, script  # noqa: F401
from tests.orchestration.test_pictures import prepared
from tests.pictures import drawn, sent, stored, text, web_server
from tests.records import record_stage

RED, DARK = drawn(255), drawn(90)


def showing(picture, words="Total?"):
    return [user([sent(picture), text(words)])]


def shade_in(content):
    return open_picture(read_data_url(picture_urls([user(content)])[0])).getpixel((0, 0))[0]


def kept(rig):
    return {row.data for row in rig.rows(pictures)}


def enter(rig, folder=None, **spec):
    document = Document({"name": "student", "base_model": "org/base", "held_out": 0, **spec}, "spec")
    return submit(rig.yard, document, "test", folder=folder)[0]


def test_the_log_keeps_each_picture_once_to_show_and_to_train_on_until_it_expires(rig, monkeypatch):
    bot = rig.deploy("bot")
    rig.serve(log_requests_days=1)
    ids = [rig.chat(bot.id, showing(each)).json()["id"] for each in (RED, RED, DARK)]
    assert rig.chat(bot.id, [user([stored(RED)])]).status_code == 400
    asked = [user([{"type": "input_image", "image_url": sent(RED)["image_url"]["url"]}])]
    response = rig.http.post("/v1/responses", json={"model": bot.id, "input": asked}).json()
    rig.serve()  # which writes the log, and forgets what was in memory

    assert (len(rig.rows(pictures)), kept(rig)) == (2, {RED, DARK})
    assert run_json("requests")[1]["messages"] == [user([stored(DARK), text("Total?")])]
    assert "<image>" in run("requests")
    shown = rig.http.get(f"/api/v1/pictures/{picture_reference(DARK).removeprefix('picture:')}")
    assert open_picture(shown.content).getpixel((0, 0)) == (90, 0, 0)
    continued = {"model": bot.id, "input": "And?", "previous_response_id": response["id"]}
    rig.http.post("/v1/responses", json=continued).raise_for_status()
    assert bot.requests[-1]["messages"][0]["content"] == [sent(RED)]
    student = enter(rig, dataset=f"requests://{bot.id}")
    record_stage(rig.yard, student, "base_model", architecture="smolvlm", files=["preprocessor_config.json"])
    assert prepared(rig.yard, student.id)[1] == [sent(RED), sent(RED), sent(DARK), sent(RED)]

    run("correct", ids[0], "Twelve.")
    later = time.time() + 2 * 86_400
    monkeypatch.setattr(time, "time", lambda: later)
    rig.yard.requests.expire(None)
    assert kept(rig) == {RED}
    rig.yard.requests.withdraw(ids[0], 1)
    assert kept(rig) == set()
    assert rig.http.get(shown.url.path).status_code == 404


def test_a_model_that_cannot_see_learns_from_the_log_without_the_chats_that_have_pictures(rig):
    bot = rig.deploy("bot")
    rig.serve(log_requests_days=1)
    for messages in (showing(RED), [user("Hello")]):
        rig.chat(bot.id, messages).raise_for_status()
    rig.stop()

    def summary(architecture):
        student = enter(rig, dataset=f"requests://{bot.id}")
        files = ["preprocessor_config.json"]
        record_stage(rig.yard, student, "base_model", architecture=architecture, files=files)
        step = Step(rig.yard, student, SILENT)
        return prepare_data(step, step.weights_spec).summary

    seeing, blind = summary("smolvlm"), summary("llama")
    assert [(each["train_rows"], each["pictures"]) for each in (seeing, blind)] == [(2, 1), (1, 0)]
    assert "1 rows are left out, since they have pictures" in blind["notes"][0]


def test_a_request_has_a_url_fetched_only_from_an_allowed_host(rig):
    bot = rig.deploy("bot")
    with web_server({"/a": RED, "/page": b"<html>"}) as allowed, web_server({"/a": RED}) as other:
        rig.configure(pictures={"allowed_hosts": [allowed.host]})
        rig.serve()
        for server, passed_on in ((allowed, sent(RED)), (other, picture_part(f"http://{other.host}/a"))):
            rig.chat(bot.id, [user([picture_part(f"http://{server.host}/a")])]).raise_for_status()
            assert bot.requests[-1]["messages"] == [user([passed_on])]
        refused = rig.chat(bot.id, [user([picture_part(f"http://{allowed.host}/page")])])
        assert (refused.status_code, "/page is not a PNG" in refused.text, other.asked) == (400, True, [])


def test_a_vote_on_a_picture_can_be_trained_on_and_forget_takes_the_picture_with_the_text(rig):
    rig.deploy("one", "ring"), rig.deploy("two", "ring")
    rig.serve(log_requests_days=1)
    for messages in (showing(RED, "I am Zoë Quill."), [user([sent(DARK)])]):
        battle = rig.http.post("/api/v1/battles", json={"arena": "ring", "messages": messages}).json()
        rig.http.post(f"/api/v1/battles/{battle['id']}/vote", json={"winner": "a"}).raise_for_status()
        rig.http.post(f"/api/v1/replies/{battle['a']['id']}/thumb", json={"up": True}).raise_for_status()
    rig.chat("one-v1", showing(drawn(7), "Zoë Quill again")).raise_for_status()
    rig.stop()
    rows = map(json.loads, run("dataset", "convert", "votes://ring").splitlines())
    assert [row["prompt"][0]["content"][0] for row in rows] == [sent(RED), sent(DARK)]

    part_of_a_hash = picture_reference(DARK)[20:25]
    assert run_json("forget", part_of_a_hash, "--dry-run")["rows"] == 0
    assert "`forget` cannot read them" in run("forget", "Zoë Quill", "--dry-run")
    forget(rig.yard, Phrase("Zoë Quill"), "test", print, print)
    assert kept(rig) == {DARK}


@pytest.mark.slow
@pytest.mark.parametrize("write", [as_csv, as_parquet])
def test_forget_leaves_a_dataset_the_pictures_of_its_other_rows_and_no_others(rig, tmp_path, write):
    people = {"Zoë Quill": RED, "Ann Other": DARK, "Bob Third": drawn(7)}
    for name, picture in people.items():
        save(tmp_path, f"{name[0]}.png", picture)
    records = [
        {"q": "Who?", "a": name, "image": f"{name[0]}.png" if write is as_csv else {"bytes": picture}}
        for name, picture in people.items()
    ]
    save(tmp_path, "rows", write(records))
    old = enter(rig, tmp_path, dataset="rows")
    record_stage(rig.yard, old, "dataset", prepared(rig.yard, old.id)[0])
    id = build(rig.yard, old).id
    for name, left in (("Zoë Quill", [DARK, drawn(7)]), ("Bob Third", [DARK])):
        assert obstacles(rig.yard, find_traces(rig.yard, Phrase(name)), Phrase(name)) == []
        id = forget(rig.yard, Phrase(name), "test", lambda new: build(rig.yard, new), print)[id]
        assert prepared(rig.yard, id)[1] == list(map(sent, left))
        assert not any(
            people[name] in file.read_bytes() for file in rig.yard.home.root.rglob("*") if file.is_file()
        )


def test_a_cascade_is_proven_on_pictures_which_are_not_copies_of_each_other(desk):  # noqa: F811
    def reads(content):
        return ("right", -0.001) if shade_in(content) < 200 else ("wrong", -2)

    successor = desk.successor(reads, min_agreement=0.8, cascade=True)

    def answerer(shade):
        return desk.rig.chat("bot", [SYSTEM, *showing(drawn(shade))]).headers["x-modelyard-model"]

    for shade in (255, 255, *range(60)):
        answerer(shade)
    desk.settle()
    assert desk.rig.yard.aliases.get("bot").current == successor.id
    calls = desk.rig.rows(shadow_calls)
    assert [call.novelty for call in calls].count("repeat") == 1
    assert [call.texts["messages"][1]["content"][0] for call in calls if call.texts] == [stored(RED)] * 2
    assert (answerer(100), answerer(250)) == (successor.id, "bot-v1")


def test_a_successor_that_cannot_see_is_not_blamed_for_pictures(desk):  # noqa: F811

    successor = desk.successor(lambda _: ("right", 0), min_agreement=0.6)
    answer = successor._answer

    async def blind(request, body):
        if picture_urls(body["messages"]):
            return web.json_response(
                {"error": {"message": "No.", "code": PICTURES_NOT_SUPPORTED}}, status=400
            )
        return await answer(request, body)

    successor._answer = blind
    desk.rig.chat("bot", showing(RED)).raise_for_status()
    desk.send(30)
    assert {call.agrees for call in desk.rig.rows(shadow_calls)} == {True}
    assert desk.answerer("Level 1") == successor.id
    assert desk.rig.chat("bot", showing(RED)).headers["x-modelyard-model"] == "bot-v1"
    assert "fell_back" not in desk.rig.http.get("/metrics").raise_for_status().text


def test_evaluation_predict_and_the_judge_are_shown_the_pictures(desk, tmp_path):  # noqa: F811
    script(desk.hosted, lambda content: (str(shade_in(content)), 0))
    rows = [{"prompt": "<image>Shade?", "images": [f"{shade}.png"], "expected": "90"} for shade in (90, 255)]
    save(tmp_path, "90.png", DARK), save(tmp_path, "255.png", RED)
    file = save(tmp_path, "test.jsonl", as_jsonl(rows))
    report = run_json("evaluation", "bot", "--prompts", file)
    assert (report["accuracy"], report["failures"][0]["prompt"]) == (0.5, "<image>\nShade?")
    run("predict", "bot", file, "--output", tmp_path / "out.jsonl")
    written = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert written == [rows[0] | {"reply": "90"}, rows[1] | {"reply": "255"}]
    save(tmp_path, "255.png", DARK)  # the stored replies were to another picture
    assert run_json("evaluation", "bot", "--prompts", file)["accuracy"] == 1

    script(desk.cheap, lambda content: ("[[tie]]", 0))
    Judge(JudgeSettings(url=f"{desk.cheap.url}/v1", model="m")).prefer(showing(RED), [user("a")], [user("b")])
    picture, material = desk.cheap.requests[0]["messages"][1]["content"]
    assert (picture, "base64" in material["text"]) == (sent(RED), False)


def test_an_upload_loses_the_pictures_of_its_forgotten_rows(rig, tmp_path):
    save(tmp_path, "zoe.png", RED), save(tmp_path, "ann.png", DARK)
    file = save(tmp_path, "rows.csv", "image,q,a\nzoe.png,Who?,Zoë\nann.png,Who?,Ann")
    address = Local(rig.yard).upload(file)
    forget(rig.yard, Phrase("zoe.png"), "test", print, print)
    assert prepared(rig.yard, enter(rig, dataset=address).id)[1] == [sent(DARK)]
    assert not any(RED in each.read_bytes() for each in rig.yard.home.root.rglob("*") if each.is_file())
