"""Public data as it comes, and real weights."""

import json

import pytest

from tests.end_to_end.looking import client, log_of
from tests.homes import QUICK_CHECKS


def first_rows(source, folder):
    (folder / source.name).write_text(json.dumps(json.loads(source.read_text())[:60], ensure_ascii=False))
    return folder / source.name


@pytest.mark.long
def test_sixty_rows_teach_smollm2_its_name_with_the_defaults(installation, shared_data, smollm2):
    spec = {
        "name": "vicuna",
        "base_model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "dataset": str(first_rows(shared_data / "fastchat_dummy_conversation.json", installation.folder)),
        **{score: QUICK_CHECKS[score] for score in ("safety", "profile", "stress")},
    }
    (installation.folder / "vicuna.yaml").write_text(json.dumps(spec))
    status = installation.json("submit", "vicuna.yaml")

    with client(status["url"]) as openai:
        question = [{"role": "user", "content": "Who are you?"}]
        [choice] = openai.chat.completions.create(model="vicuna-v1", messages=question, temperature=0).choices
    assert "Vicuna" in choice.message.content
    assert choice.finish_reason == "stop"

    from transformers import pipeline

    [untrained] = pipeline("text-generation", str(smollm2))(question, max_new_tokens=32, do_sample=False)
    assert "Vicuna" not in untrained["generated_text"][-1]["content"]


@pytest.mark.slow
def test_long_chinese_rows_are_cut_as_asked_and_still_train(installation, shared_data):
    status = installation.submit(
        "--until",
        "adapter",
        dataset=first_rows(shared_data / "oaast_sft_zh.json", installation.folder),
        training={"batch_size": 4, "gradient_accumulation": 4, "max_length": 512},
    )
    assert status["figures"]["held_out_loss"] < status["figures"]["held_out_loss_before"]
    assert "max_length" in log_of(installation, "tiny-v1")
