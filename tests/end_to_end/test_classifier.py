"""A text encoder as `base_model`, from a log of a hosted model's requests to the same callers' answers."""

import json
import math
import re
from contextlib import nullcontext

import httpx
import pytest
import yaml
from openai import BadRequestError

from assets import pipeline
from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT
from modelyard.registry.records import StageRecord
from modelyard.stages.step import Step
from modelyard.stages.workers import NO_RUN
from tests import commands, tiny
from tests.end_to_end.looking import client
from tests.labelled import INSTRUCTIONS, WORDS, labelled

TOOLS = [{"type": "function", "function": {"name": "reset", "parameters": {"type": "object"}}}]


def asking(text):
    return [
        {"role": "system", "content": INSTRUCTIONS},
        {"role": "user", "content": f"Is this about a refund, a refund or a refund? {text}\nAnswer in JSON."},
    ]


def hosted_reply(topic, number):
    if topic == "account":
        call = {"type": "function", "function": {"name": "reset", "arguments": '{"what": "password"}'}}
        return {"role": "assistant", "tool_calls": [call]}
    respelt = json.dumps({"urgent": False, "topic": topic}, indent=1)
    return {
        "role": "assistant",
        "content": json.dumps({"topic": topic, "urgent": False}) if number % 4 else respelt,
    }


@pytest.fixture
def encoder(tmp_path):
    return tiny.write_encoder(tmp_path / "encoder", [*WORDS, *(f"w{number}" for number in range(80))])


@pytest.mark.slow
def test_a_classifier_answers_the_callers_of_the_model_that_it_replaces(
    installation, encoder, tmp_path, monkeypatch
):
    rows = (
        {"messages": [*asking(text), hosted_reply(topic, number)], "tools": TOOLS}
        for number, (text, topic) in enumerate(labelled(120))
    )
    (log := tmp_path / "log.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (prompts := tmp_path / "prompts.jsonl").write_text("".join(log.read_text().splitlines(True)[:6]))
    spec = {"name": "tiny", "base_model": str(encoder), "dataset": log.name, "profile": {"concurrency": [1]}}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec | {"evaluation": {"prompts": prompts.name}}))
    status = installation.json("submit", tmp_path / "spec.yaml")
    assert (status["figures"]["held_out_accuracy"], status["figures"]["quantization"]) == (1, "q8")
    yard = installation.yard
    step = Step(yard, yard.submissions.get("tiny-v1"), SILENT, lambda: nullcontext(NO_RUN))
    assert pipeline.safety_score.work(step).key is None
    assert pipeline.evaluation.work(step).summary["accuracy"] == 1
    assert pipeline.profile.work(step).summary["output_tokens"] == 1

    with client(status["url"]) as openai:

        def ask(text, **options):
            return openai.chat.completions.create(model="tiny", messages=asking(text), **options)

        answer = ask(
            "parcel courier today", temperature=1.5, max_tokens=1, n=2, logprobs=True, top_logprobs=5
        )
        delivery = '{"topic": "delivery", "urgent": false}'
        assert [(each.message.content, each.finish_reason) for each in answer.choices] == [
            (delivery, "stop")
        ] * 2
        (token,) = answer.choices[0].logprobs.content
        assert (token.token, token.logprob) == (delivery, token.top_logprobs[0].logprob)
        assert sum(math.exp(each.logprob) for each in token.top_logprobs) == pytest.approx(1)
        assert 0.6 < math.exp(token.logprob) < 0.999  # twelve held-out rows cannot justify certainty
        assert answer.usage.prompt_tokens == 5  # neither the instructions nor the template is read

        assert (
            "".join(c.choices[0].delta.content or "" for c in ask("parcel parcel", stream=True)) == delivery
        )
        assert openai.responses.create(model="tiny", input="courier tracking").output_text == delivery
        assert ask("courier parcel " * 50_000).choices[0].message.content == delivery

        (choice,) = ask("password login", tools=TOOLS).choices
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "reset")
        assert json.loads(call.function.arguments) == {"what": "password"}
        assert ask("parcel", tools=TOOLS, tool_choice="required").choices[0].message.tool_calls
        assert ask("password login", tools=TOOLS, tool_choice="none").choices[0].message.content

        def only(topic):
            schema = {"type": "object", "properties": {"topic": {"const": topic}}}
            format = {"type": "json_schema", "json_schema": {"name": "topic", "schema": schema}}
            return ask("parcel courier", response_format=format, logprobs=True).choices[0]

        assert json.loads(only("billing").message.content)["topic"] == "billing"
        assert math.exp(only("billing").logprobs.content[0].logprob) < 0.3
        with pytest.raises(BadRequestError, match="none of its 3 labels"):
            only("weather")
    predicted = httpx.post(f"{status['url']}/v1/models/tiny:predict", json={"instances": ["parcel courier"]})
    assert predicted.json() == {"predictions": [delivery]}

    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    for format in ("adapter", "onnx", "merged"):
        commands.run("export", "tiny-v1", folder := tmp_path / format, "--format", format)
        assert "Rule 3" not in (folder / "classifier_config.json").read_text()
    for format in ("adapter", "onnx"):
        monkeypatch.chdir(tmp_path / format)
        (example,) = re.findall(r"```python\n(.*?)```", (tmp_path / format / "README.md").read_text(), re.S)
        exec(example.replace("The text to classify.", "parcel courier today"), names := {})
        scores = [float(logit) for logit in names["logits"]]
        assert names["label"] == delivery
        assert math.exp(max(scores)) / sum(map(math.exp, scores)) == pytest.approx(
            math.exp(token.logprob), abs=0.02
        )
    assert "merged, onnx, adapter" in commands.run(
        "export", "tiny-v1", tmp_path / "g", "--format", "gguf", expect=2
    )


@pytest.mark.parametrize(
    ("lines", "spec", "message"),
    [
        (None, {}, "is a text encoder, which has no replies until it learns them"),
        (
            ["text,label", "a,b"],
            {"engine": "llama.cpp", "speculate": True},
            "`engine: llama.cpp`, `speculate`",
        ),
        (["text,label", "a,x", "b,x"], {}, "Every row has the same reply"),
        (["question,answer", *(f"q{n},a{n}" for n in range(9))], {}, "9 different replies in 9 rows"),
        (["text", "Only a text."], {}, "each row needs a text and its label"),
    ],
)
def test_what_an_encoder_cannot_learn_is_refused_before_training(
    yard, encoder, tmp_path, lines, spec, message
):
    (rows := tmp_path / "rows.csv").write_text("\n".join(lines or []))
    spec = {"name": "tiny", "base_model": str(encoder), "dataset": lines and rows.name} | spec
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))
    commands.run("submit", tmp_path / "spec.yaml", "--no-wait")
    step = Step(yard, yard.submissions.get("tiny-v1"), SILENT, lambda: nullcontext(NO_RUN))

    def prepare():
        model = pipeline.base_model.work(step)
        yard.journal.record(StageRecord("tiny-v1", "base_model", 1, model.key, 1, False, model.summary, 0))
        pipeline.dataset.work(step)

    with pytest.raises(InputError, match=message):
        prepare()


def test_init_starts_a_classifier_whose_rows_are_seen_to_be_a_closed_set(tmp_path):
    commands.run("init", tmp_path / "labels", "--classifier")
    spec = yaml.safe_load((tmp_path / "labels" / "model.yaml").read_text())
    said = commands.run("dataset", "check", tmp_path / "labels" / spec["dataset"])
    assert f"closed set of 5 labels. With `base_model: {spec['base_model']}`" in said

    rows = (f"Question {number},Answer {min(number, 30)}" for number in range(200))
    (open_ended := tmp_path / "answers.csv").write_text("\n".join(["question,answer", *rows]))
    assert "closed set" not in commands.run("dataset", "check", open_ended)
