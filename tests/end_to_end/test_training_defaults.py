"""What default settings train on, seen through the command line."""

import json

import httpx
import pytest

from modelyard.chat.encoder import ChatEncoder
from tests import tiny
from tests.chat.families import TEMPLATES
from tests.end_to_end.looking import log_of

pytestmark = pytest.mark.slow
ONE_STEP = {"max_steps": 1}


def write_rows(path, lengths, **reply):
    """Each '#' is one token."""
    chats = (
        [
            {"role": "user", "content": f"{row} {'#' * length}"},
            {"role": "assistant", "content": "Yes.", **reply},
        ]
        for row, length in enumerate(lengths)
    )
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    return path


def summary(installation, id, stage):
    return installation.yard.journal.stages(id)[stage].summary


def test_long_rows_are_trained_whole_and_cut_only_if_the_spec_asks(installation, tmp_path):
    fitting = write_rows(tmp_path / "fitting.jsonl", [700] * 4)
    installation.submit("--until", "adapter", dataset=fitting, held_out=0, training=ONE_STEP)
    assert summary(installation, "tiny-v1", "adapter")["truncated_examples"] == 0

    spec = {"dataset": write_rows(tmp_path / "long.jsonl", [10, 10, 10, 2500]), "held_out": 0}
    refused = installation.submit("--until", "adapter", **spec, training=ONE_STEP, expect=2)
    longest = summary(installation, "tiny-v2", "dataset")["lengths"]["percentiles"]["max"]
    assert "1 of 4 examples are longer than the 2,048 tokens" in refused["reason"]
    assert f"at least {longest:,}" in refused["reason"]

    installation.submit("--until", "adapter", **spec, training=ONE_STEP | {"max_length": 64})
    installation.submit("--until", "adapter", **spec, training=ONE_STEP, skip_bad_rows=True)
    trained = [summary(installation, id, "adapter") for id in ("tiny-v3", "tiny-v4")]
    assert [(each["examples"], each["truncated_examples"]) for each in trained] == [(4, 1), (3, 0)]
    assert "are left out" in log_of(installation, "tiny-v4")


def test_rows_that_share_a_prompt_are_held_out_together(installation, tmp_path):
    rows = tmp_path / "rows.csv"
    pairs = (
        f"{ask} {number},Answer {turn}"
        for number in range(20)
        for turn, ask in enumerate(("Ask", "ask", "ASK "))
    )
    rows.write_text("\n".join(["question,answer", *pairs]))
    installation.submit("--until", "adapter", dataset=rows, held_out=0.25, training=ONE_STEP)

    yard = installation.yard
    folder = yard.store.open(yard.store.find(yard.journal.stages("tiny-v1")["dataset"].key))
    train, held_out = (
        {
            json.loads(line)["messages"][0]["content"].split()[-1]
            for line in (folder / name).read_text().splitlines()
        }
        for name in ("train.jsonl", "held_out.jsonl")
    )
    assert (len(train), len(held_out), train & held_out) == (15, 5, set())


def test_data_that_reasons_turns_thinking_on_for_training_and_serving(installation, tmp_path):
    model = tiny.write_model(tmp_path / "model", template=(TEMPLATES / "qwen3.jinja").read_text())
    rows = write_rows(tmp_path / "rows.jsonl", [1] * 4, reasoning_content="#" * 100)
    status = installation.submit(base_model=model, dataset=rows, held_out=0, training=ONE_STEP)
    assert summary(installation, "tiny-v1", "dataset")["lengths"]["mean"] > 100
    assert "Thinking is off" not in log_of(installation, "tiny-v1")

    # With thinking off, the prompt would end in an empty block of reasoning.
    question = [{"role": "user", "content": "Hi"}]
    reply = httpx.post(f"{status['url']}/v1/chat/completions", json={"messages": question}, timeout=600)
    assert reply.json()["usage"]["prompt_tokens"] < len(ChatEncoder.load(model).prompt(question))
