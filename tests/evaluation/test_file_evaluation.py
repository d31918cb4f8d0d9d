"""`evaluation --prompts`, through the command line and against scripted APIs."""

import json
import math
from contextlib import suppress

import pytest

from modelyard.core.errors import ModelyardError
from modelyard.datasets.rows import TRAIN_FILE
from tests.orchestration.cli.test_arena import modelyard  # noqa: F401
from tests.records import configure, deployed, record_stage

pytestmark = pytest.mark.slow

TOOLS = [{"name": name, "parameters": {"type": "object"}} for name in ("weather", "clock")]


def said(body):
    """It replies with what follows `say:`, and is as sure as the number before that."""
    before, _, reply = body["messages"][-1]["content"].partition("say:")
    choice = {"message": {"content": reply}}
    if body.get("tools") and reply.startswith("{"):
        call = json.loads(reply)
        function = {"name": call["name"], "arguments": json.dumps(call["arguments"])}
        choice = {"message": {"content": "", "tool_calls": [{"type": "function", "function": function}]}}
    with suppress(ValueError):
        if body.get("logprobs"):
            choice["logprobs"] = {"content": [{"token": "x", "logprob": math.log(float(before)) / 2}] * 2}
    return {"choices": [choice]}


@pytest.fixture
def serve(yard, scripted, monkeypatch):
    servers = {}
    monkeypatch.setattr("modelyard.installation.models.ensure_running", lambda _, id, *__: servers[id].url)

    def start(name, answer=said):
        model = deployed(yard, name)
        record_stage(yard, model, "reward_model")
        servers[model.id] = scripted(answer, model.id)
        return servers[model.id]

    return start


def test_it_shows_progress_resumes_is_kept_and_is_compared(yard, serve, modelyard, write_rows):  # noqa: F811
    server = serve("a", lambda body: 404 if body["messages"][0]["content"].startswith("n19") else said(body))
    serve("b", lambda _: "yes")
    file = write_rows(
        *({"prompt": f"n{n} say:{'no' if n < 5 else 'yes'}", "expected": "yes"} for n in range(20))
    )
    modelyard("evaluation", "a-v1", "--prompts", file, code=ModelyardError.exit_code)
    modelyard("gc")
    server.answer, server.bodies = said, []

    resumed = modelyard("evaluation", "a-v1", "--prompts", file)

    assert 1 <= len(server.bodies) <= 4
    assert "collecting replies 20/20" in resumed.err
    server.bodies = []
    assert "--again asks it anew" in modelyard("evaluation", "a-v1", "--prompts", file).err
    assert not server.bodies
    server.answer = lambda _: "no"
    assert "0 of 20" in modelyard("evaluation", "a-v1", "--prompts", file, "--again").out
    modelyard("evaluation", "b-v1", "--prompts", file)
    modelyard("gc")
    compared = json.loads(modelyard("compare", "a-v1", "b-v1", "--json").out)
    assert compared["figures"] == {"accuracy on rows.jsonl": [0, 1]}
    assert list(map(len, compared["failures"])) == [20, 0]
    assert "20 of 20" in modelyard("evaluation", "b-v1").out

    # The same name with other rows is another test, and must not share a row with the first.
    modelyard("evaluation", "b-v1", "--prompts", write_rows({"prompt": "Q", "expected": "no"}))
    figures = json.loads(modelyard("compare", "a-v1", "b-v1", "--json").out)["figures"]
    assert list(figures.values()) == [[0, 1], [None, 0]]


def test_forget_and_gc_reach_what_was_kept(yard, serve, modelyard, write_rows):  # noqa: F811
    serve("a")
    for reply in ("ann@example.com", "nobody"):
        modelyard(
            "evaluation", "a-v1", "--prompts", file := write_rows({"prompt": f"say:{reply}", "expected": "x"})
        )
    file.unlink()

    def kinds():
        return sorted(key.rpartition("-")[0] for key in yard.store.all_keys())

    assert kinds() == ["file_replies"] * 2 + ["file_report"] * 2
    modelyard("forget", "ann@example.com", "--yes")
    assert kinds() == ["file_replies", "file_report"]
    modelyard("teardown", "a-v1")
    modelyard("gc")
    assert kinds() == ["file_report"]


def test_system_and_tools_fill_the_rows_that_lack_them(serve, modelyard, write_rows, tmp_path):  # noqa: F811
    def call(name, **arguments):
        return json.dumps({"name": name, "arguments": arguments})

    server = serve("a")
    (tmp_path / "tools.json").write_text(json.dumps(TOOLS))
    (tmp_path / "system.txt").write_text("Be brief.\n")
    file = write_rows(
        {
            "prompt": f"say:{call('weather', city='Oslo')}",
            "expected": call("weather", city="Oslo"),
            "system": "Mine.",
        },
        {"prompt": f"say:{call('clock')}", "expected": call("weather", city="Rome")},
        {"prompt": f"say:{call('clock')}", "expected": call("clock")},
    )
    options = ["--tools", tmp_path / "tools.json", "--system", tmp_path / "system.txt"]

    report = json.loads(modelyard("evaluation", "a-v1", "--prompts", file, *options, "--json").out)

    assert sorted(body["messages"][0]["content"] for body in server.bodies) == [
        "Be brief.",
        "Be brief.",
        "Mine.",
    ]
    assert all([tool["function"] for tool in body["tools"]] == TOOLS for body in server.bodies)
    assert [(each["name"], each["wrong"], each["checked"]) for each in report["by_tool"]] == [
        ("weather", 1, 2),
        ("clock", 0, 1),
    ]
    assert report["confusions"] == [{"of": "tool", "expected": "weather", "reply": "clock", "count": 1}]
    assert (
        "sistem.txt"
        in modelyard("evaluation", "a-v1", "--prompts", file, "--system", "sistem.txt", code=2).err
    )


def test_the_report_shows_where_the_mistakes_are(yard, serve, modelyard, write_rows):  # noqa: F811
    def reply(intent, **slots):
        return json.dumps({"intent": intent, "slots": slots})

    serve("a")
    folder, taught = yard.home.folder("drafts"), {"book a table": "book", "play Abba loudly": "play"}
    chats = ([{"role": "user", "content": q}, {"role": "assistant", "content": a}] for q, a in taught.items())
    (folder / TRAIN_FILE).write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    record_stage(
        yard, yard.submissions.get("a-v1"), "dataset", yard.store.publish("dataset-1", folder, {}).key
    )
    cases = [
        ("play Abba", reply("play", album="Abba"), reply("play", artist="Abba")),
        ("play Blur", reply("play", album="Blur"), reply("play", artist="Blur")),
        ("a table", reply("play"), reply("book")),
        ("for two", reply("book"), reply("book")),
    ]
    file = write_rows(*({"prompt": f"{text} say:{given}", "expected": right} for text, given, right in cases))

    report = json.loads(modelyard("evaluation", "a-v1", "--prompts", file, "--json").out)

    def counts(tallies):
        return [(each["name"], each["wrong"], each["checked"]) for each in report[tallies]]

    assert counts("by_class") == [("play", 2, 2), ("book", 1, 2)]
    assert counts("by_field")[:3] == [("slots.album", 2, 2), ("slots.artist", 2, 2), ("intent", 1, 4)]
    assert [list(each.values()) for each in report["confusions"]] == [
        ["field", "slots.artist", "slots.album", 2],
        ["intent", '"book"', '"play"', 1],
    ]
    assert report["failures"][0]["differences"] == [
        {"field": "slots.artist", "expected": '"Abba"', "reply": None},
        {"field": "slots.album", "expected": None, "reply": '"Abba"'},
    ]
    assert [each["nearest"][0]["label"] for each in report["failures"]] == ["play", "play", "book"]
    printed = modelyard("evaluation", "a-v1").out
    assert 'slots.artist: absent, expected "Abba"' in printed
    assert "play Abba loudly -> play" in printed


def test_old_logs_give_the_curve_of_a_cascade_and_its_saving(yard, serve, modelyard, write_rows):  # noqa: F811
    price = {"input": 2, "output": 10}
    configure(yard, {"external": {"big": {"url": "http://127.0.0.1:9", "model": "big", "price": price}}})
    deployed(yard, "a", base_model=None, external="big")
    serve("a")
    serve("b", lambda body: 400 if body.get("logprobs") else "yes")
    logged = [(0.95, "yes", 1000), (0.85, "yes", 3000), (0.65, "no", 1000), (0.35, "yes", 1000)]
    file = write_rows(
        *(
            {
                "request": {"messages": [{"role": "user", "content": f"{sure} say:{ours}"}]},
                "response": {
                    "choices": [{"message": {"role": "assistant", "content": "yes"}}],
                    "usage": {"prompt_tokens": n, "completion_tokens": 100},
                },
            }
            for sure, ours, n in logged
        )
    )

    curve = json.loads(modelyard("evaluation", "a-v2", "--prompts", file, "--json").out)["cascade"]

    assert (curve["priced_as"], curve["cost"], curve["tokens_estimated"]) == (
        "a-v1",
        pytest.approx(0.016),
        False,
    )
    assert [(each["share"], each["agreement"], round(each["saved"], 6)) for each in curve["points"]] == [
        (0.25, 1, 0.003),
        (0.5, 1, 0.01),
        (0.75, 0.75, 0.013),
        (1, 0.75, 0.016),
    ]
    assert "0.01 (62%)" in modelyard("evaluation", "a-v2").out
    usage = '"prompt_tokens_details": {"cached_tokens": 500}, "prompt_tokens"'
    file.write_text(file.read_text().replace('"prompt_tokens"', usage))
    for more, cost in (({}, None), ({"cached_input": 1}, pytest.approx(0.014))):
        api = {"url": "http://127.0.0.1:9", "model": "big", "price": price | more}
        configure(yard, {"external": {"big": api}})
        cached = json.loads(modelyard("evaluation", "a-v2", "--prompts", file, "--json").out)["cascade"]
        assert cached["cost"] == cost
    # A model that refuses log probabilities is still evaluated.
    without = json.loads(modelyard("evaluation", "b-v1", "--prompts", file, "--json").out)
    assert (without["accuracy"], without["cascade"]) == (1, None)
