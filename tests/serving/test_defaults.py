"""What a spec leaves to the data, the model and the memory."""

import json
import os
import subprocess

import httpx
import pytest

from modelyard.checkpoints.conversion import convert
from tests import tiny
from tests.homes import COMMAND, PATIENCE
from tests.serving.running import QUESTION, running

LONG_CHAT = [{"role": "user", "content": "7 " * 800}, {"role": "assistant", "content": "Yes"}] * 3 + QUESTION


def test_a_chat_is_whole_if_the_model_can_read_it_and_no_limit_was_asked_for(tmp_path):
    convert(tiny.write_model(tmp_path / "model", max_position_embeddings=6000), tmp_path / "out", "none")
    with running(tmp_path, tmp_path / "out") as endpoint:
        whole, limited = (endpoint.chat(LONG_CHAT, max_input_tokens=limit).json() for limit in (None, 2048))
    assert (whole["usage"]["prompt_tokens"] > 4800, whole.get("dropped_messages")) == (True, None)
    assert limited["dropped_messages"] == 4


@pytest.mark.slow
def test_a_model_that_learned_labels_is_served_and_exported_greedily_unless_asked_otherwise(installation):
    data = installation.folder / "labels.jsonl"
    rows = [{"prompt": f"Ticket {row}", "completion": ["billing", "login"][row % 2]} for row in range(12)]
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))

    def replies(submitted, **fields):
        body, key = {"messages": QUESTION, "n": 8, **fields}, installation.yard.endpoint_key
        url, headers = f"{submitted['url']}/v1/chat/completions", {"authorization": f"Bearer {key}"}
        answer = httpx.post(url, json=body, headers=headers, timeout=PATIENCE, trust_env=False)
        return {choice["message"]["content"] for choice in answer.json()["choices"]}

    greedy = installation.submit(dataset=data, training={"max_steps": 1})
    assert len(replies(greedy)) == 1 < len(replies(greedy, temperature=1))
    served = installation.yard.journal.stages("tiny-v1")["endpoint"].summary["generation"]
    assert (served["temperature"], served["max_input_tokens"]) == (0, 2039)

    for form in ("ollama", "merged"):
        installation.run("export", "tiny-v1", form, "--format", form)
    modelfile = (installation.folder / "ollama/Modelfile").read_text()
    assert "PARAMETER temperature 0.0\n" in modelfile
    assert "PARAMETER num_ctx 2047\n" in modelfile
    assert (
        json.loads((installation.folder / "merged/generation_config.json").read_text())["do_sample"] is False
    )

    asked = installation.submit(
        **{"from": "tiny-v1", "generation": {"temperature": 0.7, "max_input_tokens": 60}}
    )
    assert len(replies(asked)) > 1
    talk = subprocess.run(
        [COMMAND, "chat", "tiny-v2"],
        input="Who are you?\n" * 4,
        env=os.environ | installation.environment,
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert "oldest messages" in talk.stderr
