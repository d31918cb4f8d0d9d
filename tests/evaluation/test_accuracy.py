import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.control.measuring import measure
from modelyard.core.errors import InputError, ModelyardError
from modelyard.evaluation.agreement import agrees
from modelyard.evaluation.comparison import compare, evaluation_report, measure_accuracy
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import read_prompts
from modelyard.evaluation.replies import Answer, Replies, fingerprint, predict
from modelyard.evaluation.scorers import load_scorer
from tests.records import deployed, record_stage

USER, REPLY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CALL = {
    "role": "assistant",
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}],
}
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(st.dictionaries(st.text(), values))
def test_json_agrees_however_it_is_written_but_not_with_a_field_more(fields):
    assert agrees(json.dumps(fields), json.dumps(fields, indent=2, sort_keys=True, ensure_ascii=False))
    assert not agrees(json.dumps(fields), json.dumps(fields | {"".join(fields) + "!": 1}))


def test_true_is_not_one_and_case_counts():
    assert [agrees(*pair) for pair in (("[1]", "[true]"), ("Yes", "yes"), ("Yes", " Yes\n"))] == [
        False,
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("row", "reference"),
    [
        ({"messages": [USER, REPLY]}, "A"),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, "A"),
        ({"instruction": "Q", "output": "A"}, "A"),
        ({"prompt": "Q", "completion": {"a": 1}}, '{"a": 1}'),
        ({"prompt": [USER], "chosen": [REPLY], "rejected": []}, "A"),
        ({"input": {"messages": [USER]}, "preferred_output": [REPLY]}, "A"),
        (
            {
                "contents": [
                    {"role": "user", "parts": [{"text": "Q"}]},
                    {"role": "model", "parts": [{"text": "A"}]},
                ]
            },
            "A",
        ),
        ({"messages": [USER, CALL]}, '{"name": "f", "arguments": {"x": 1}}'),
        ({"prompt": "Q"}, None),
    ],
)
def test_a_rows_own_reply_is_its_reference(write_rows, row, reference):
    [prompt] = read_prompts(write_rows(row))
    assert (prompt.messages, prompt.reference) == ([USER], reference)


def test_half_wrong_is_said_by_field_and_fails_a_minimum_although_it_beats_the_baseline(write_rows):
    expected = json.dumps({"kind": "bill", "who": {"age": 3}})
    prompts = read_prompts(
        write_rows(*[{"prompt": "Q", "output": expected}] * 3, {"prompt": "R", "contains": "x"})
    )
    texts = [expected, expected.replace("3", "4"), "Sorry", "x"]
    ours, worse, better = (
        Replies(model="m", prompt_set=fingerprint(prompts), answers=[Answer(replies=[text]) for text in side])
        for side in (texts, ["No"] * 4, [expected] * 3 + ["x"])
    )
    found = measure_accuracy(prompts, ours)

    def passes(baseline, **rule):
        config = EvaluationConfig(prompts="p", **rule)
        comparison = compare(ours, baseline, prompts, load_scorer("assertions", prompts), config)
        return evaluation_report(prompts, ours, baseline, comparison, config, {}).passed

    assert (found.accuracy, found.fields) == (0.5, {"kind": 2 / 3, "who.age": 1 / 3})
    assert [(each.expected, each.reply) for each in found.failures] == [
        (expected, text) for text in texts[1:3]
    ]
    verdicts = [
        passes(worse, **rule)
        for rule in (
            {},
            {"min_accuracy": 0.5},
            {"min_accuracy": 0.6},
            {"min_accuracy": 0.5, "pass_on": "lower_bound"},
        )
    ]
    assert verdicts == [True, True, False, False]
    assert (passes(better, min_accuracy=0.5), passes(better, min_accuracy=0.5, min_win_rate=0.5)) == (
        True,
        False,
    )


def test_any_model_is_measured_against_any_other_with_no_new_version(yard, scripted, write_rows, monkeypatch):
    servers = {"a-v1": scripted(lambda _: "A", "a-v1"), "b-v1": scripted(lambda _: "B", "b-v1")}
    for name in "ab":
        record_stage(yard, deployed(yard, name), "reward_model")
    monkeypatch.setattr("modelyard.installation.models.ensure_running", lambda _, id, *__: servers[id].url)

    report = measure(
        yard,
        "a-v1",
        write_rows(*({"prompt": str(n), "expected": text} for n, text in enumerate("AAAB"))),
        "b-v1",
    )

    assert (report["accuracy"], report["baseline_accuracy"], report["win_rate"]) == (0.75, 0.25, 0.75)
    assert report["failures"] == [
        {"id": "4", "prompt": "3", "expected": "B", "reply": "A", "differences": [], "nearest": []}
    ]
    assert len(yard.submissions.find()) == 2
    with pytest.raises(InputError, match="Add a column named expected"):
        measure(yard, "a-v1", write_rows({"prompt": "Q"}))


def test_predict_keeps_the_order_continues_after_a_fault_and_writes_no_formula(
    scripted, write_rows, tmp_path
):
    server = scripted(lambda body: 404 if (text := body["messages"][0]["content"]) == "7" else f"={text}")
    file, target = (
        write_rows(*({"prompt": str(number)} for number in range(8))),
        server.model,
    )
    with pytest.raises(ModelyardError, match="404"):
        predict(target, file, tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()

    server.answer, server.bodies = lambda body: f"={body['messages'][0]['content']}", []
    predict(target, file, tmp_path / "out.csv")

    assert len(server.bodies) <= 4
    assert (tmp_path / "out.csv").read_text("utf-8-sig").split() == [
        "prompt,reply",
        *(f"{n},'={n}" for n in range(8)),
    ]
    assert not (tmp_path / "out.csv.partial").exists()
