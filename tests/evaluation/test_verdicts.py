"""Test sets and minimums through the command line, against a scripted API. The files in `cases` are model-written."""

import json
from pathlib import Path

import pytest

from modelyard.control.intake import inheritance
from modelyard.core.documents import overlay
from modelyard.evaluation.config import EvaluationConfig
from tests.orchestration.cli.test_arena import modelyard  # noqa: F401
from tests.records import deployed, record_stage

CASES = Path(__file__).with_name("cases")
STOCK = [{"type": "function", "function": {"name": "stock"}}]
FRUIT = {"question": "Which is a fruit?", "choices": ["leek", "pear", "kale"]}
CALL_AS_TEXT = '{"name": "stock", "arguments": {"sku": "A1"}}'


def calling(*calls, content=None):
    functions = [
        {"type": "function", "function": {"name": name, "arguments": given}} for name, given in calls
    ]
    return {"role": "assistant", "content": content, "tool_calls": functions}


A1, B2 = ("stock", '{"sku": "A1"}'), ("stock", '{"sku": "B2"}')
SCRIPT = {
    "calls-swapped": calling(B2, A1),
    "no-arguments": calling(("clock", "")),
    "text-and-call": calling(A1, content="Checking."),
    "think-inline": {"content": "<think>Money is involved.</think>\n\nbilling"},
    "in-parts": {"content": [{"type": "thinking", "thinking": []}, {"type": "text", "text": "billing"}]},
    "B. pear": {"content": "B. pear"},
}


def hosted(body):
    """It says what follows `say:`, and otherwise `billing`. Like many APIs, it takes no temperature."""
    said, limit = body["messages"][-1]["content"], body.get("max_tokens") or 10**6
    message, needs = next((SCRIPT[word] for word in SCRIPT if word in said), {"content": "billing"}), 1
    if "temperature" in body and body["model"] == "fixed-v1":
        return 400
    if "say:" in said and body["model"] != "mute":
        message = {"content": said.partition("say:")[2].strip()}
    elif "thinking" in said:
        message, needs = message if limit > 600 else {"content": ""}, 601
    elif "long-answer" in said:
        message, needs = {"content": " ".join((["step"] * 299 + ["DONE"])[:limit])}, 300
    reply = {"index": 0, "finish_reason": "stop" if limit >= needs else "length"}
    if body.get("stream"):
        return f"data: {json.dumps({'choices': [reply | {'delta': message}]})}\n\ndata: [DONE]\n\n".encode()
    return {"choices": [reply | {"message": message}]}


@pytest.fixture
def evaluate(yard, scripted, modelyard, write_rows, monkeypatch):  # noqa: F811
    urls = {}
    monkeypatch.setattr("modelyard.installation.models.ensure_running", lambda _, id, *__: urls[id])

    def serve(name, **spec):
        model = deployed(yard, name, **spec)
        record_stage(yard, model, "reward_model")
        record_stage(yard, model, "endpoint", generation={"temperature": 0.7, "max_output_tokens": 512})
        urls[model.id] = scripted(hosted, model.id).url
        return model.id

    def run(given, against=None, code=0, **spec):
        file = CASES / given if isinstance(given, str) else write_rows(*given)
        flags = ["--against", serve(against)] if against else []
        printed = modelyard(
            "evaluation", serve("hosted", **spec), "--prompts", file, *flags, "--json", code=code
        )
        return json.loads(printed.out)

    return run


@pytest.mark.parametrize(
    ("given", "correct", "checked", "unused"),
    [
        ("response_beside_expected.csv", 1, 1, ["response"]),
        ("expected_output.csv", 1, 1, ["actual_output"]),
        ("ideal.jsonl", 1, 1, []),
        ("text_label.csv", 1, 3, []),
        ("choices.csv", 1, 1, []),
        ("several_right_answers.jsonl", 1, 1, []),
        ("calls_in_another_order.jsonl", 1, 1, []),
        ("no_arguments.jsonl", 1, 1, []),
        ("text_then_call.jsonl", 1, 1, []),
        ("equals_object.jsonl", 1, 1, []),
        ("thinking_api.jsonl", 4, 4, []),
        ([{"prompt": "say: a", "expected": "a"}, {"prompt": "say: b", "response": "b"}], 1, 1, ["response"]),
        ([{"question": "say: a", "answer": "b", "ground_truth": "a"}], 1, 1, ["answer"]),
        ([{"prompt": "say: a", "completion": "a", "label": good} for good in (True, False)], 1, 1, ["label"]),
        ([{"prompt": "say: b", "equals": ["a", "b"]}, {"prompt": "say: c", "ideal": '["a", "b"]'}], 1, 2, []),
        ([{"prompt": 'say: ["a","b"]', "expected": ["a", "b"]}], 1, 1, []),
        ([{"prompt": "say: [1]", "expected": "[2]", "valid_json": True}], 0, 1, []),
        ([{"text": "Charged twice", "intent": "billing"}], 1, 1, []),
        ([{"inputs": {"question": "say: a"}, "outputs": {"answer": "a"}}], 1, 1, []),
        ([{"prompt": "in-parts", "expected": "billing"}], 1, 1, []),
        ([{"prompt": f"say: {CALL_AS_TEXT}", "expected": calling(A1), "tools": STOCK}], 0, 1, []),
        ([FRUIT | {"answer": answer} for answer in ("pear", "kale")], 1, 2, []),
        ([FRUIT | {"answer": answer} for answer in (2, 2, 3)], 2, 3, []),
        ([{"question": "Which?", "A": "leek", "B": "pear", "C": "kale", "answer": "b"}], 1, 1, []),
    ],
    ids=lambda value: str(value)[:50],
)
def test_a_test_set_is_read_and_graded_as_its_author_meant(evaluate, given, correct, checked, unused):
    report = evaluate(given)
    assert (report["correct"], report["checked"]) == (correct, checked)
    assert report.get("unused_columns", []) == unused
    assert all(name in report["reason"] for name in unused)


def test_an_answer_that_could_name_either_of_two_choices_is_refused(evaluate):
    report = evaluate([{"question": "1 + 1?", "choices": ["1", "2", "3"], "answer": 2}], code=2)
    assert "the letter of its choice" in report["error"]


def test_a_rival_is_asked_as_callers_ask_it(evaluate):
    report = evaluate("plain.csv", "fixed")
    assert (report["accuracy"], report["baseline_accuracy"], report["other_settings"]) == (1, 1, {})


def test_a_report_tells_of_its_own_settings_and_of_cut_replies(evaluate):
    block = {"prompts": "s3://data/prompts.jsonl", "temperature": 0, "max_output_tokens": 100}
    report = evaluate("cut_reply.jsonl", evaluation=block)
    assert "temperature 0, but callers get 0.7" in report["reason"]
    assert "max_output_tokens 100, but callers get 512" in report["reason"]
    assert (report["cut"], "1 of its 1 replies was cut" in report["reason"]) == (1, True)
    assert evaluate("thinking_api.jsonl", evaluation=block)["correct"] == 4


def test_every_row_with_a_right_answer_is_compared_and_ties_at_zero_pass_nothing(evaluate):
    report = evaluate(
        [{"prompt": "Hi", "expected": "Hello there"}, {"prompt": "Ho", "contains": "x"}], "rival"
    )
    assert (report["ties"], report["passed"]) == (2, False)


@pytest.mark.parametrize("hold_traffic", [False, True])
def test_the_rate_that_a_stored_spec_has_filled_in_binds_only_once_it_is_stated(hold_traffic):
    stored = {"prompts": "p", "hold_traffic": hold_traffic, "min_win_rate": 0.5}
    config = EvaluationConfig(**stored)
    assert (config.holds_traffic, config.requires_a_pass) == (hold_traffic, False)
    given = {"evaluation": {"min_win_rate": 0.6}}
    child = overlay(inheritance({"base_model": "org/base", "evaluation": stored}, given), given)
    assert EvaluationConfig(**child["evaluation"]).requires_a_pass


@pytest.mark.slow
def test_a_model_gets_no_traffic_while_it_is_under_the_win_rate_that_its_spec_states(installation, scripted):
    home, url = installation, f"{scripted(hosted).url}/v1"
    home.configure({"external": {name: {"url": url, "model": name} for name in ("mute", "big")}})
    block = {"prompts": str(CASES / "plain.csv"), "against": "promoted", "min_win_rate": 0.6}

    def submit(external, **fields):
        id = home.submit(name="bot", base_model=None, external=external, arena="chat", **fields)["id"]
        home.run("logs", id, "--follow")
        return id

    def takes_traffic(id):
        return home.yard.submissions.get(id).takes_traffic

    home.run("promote", submit("mute"))
    better, same = submit("big", evaluation=block), submit("mute", evaluation=block)
    assert (takes_traffic(better), takes_traffic(same)) == (True, False)
    for flags in ([], ["--canary", "10"], ["--shadow"]):
        assert "min_win_rate" in home.run("promote", same, *flags, expect=2).stderr
    blend = home.spec(name="mix", base_model=None, blend={same: 1})
    assert "min_win_rate" in home.run("submit", blend, expect=2).stderr

    long = {"prompts": str(CASES / "cut_reply.jsonl"), "min_accuracy": 0.9}
    home.run("promote", submit("big", evaluation=long, generation={"max_output_tokens": 1000}))
    home.run("promote", better, "--canary", "10")
    assert not home.json("evaluation", better, "--again")["passed"]
    assert (takes_traffic(better), home.yard.aliases.find("bot").canary) == (False, None)
