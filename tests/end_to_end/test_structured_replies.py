"""What the training rows say about a task: the prompt that `omit` can drop, and the constraints on replies."""

import json
import random

import openai
import pytest

from modelyard.chat.encoder import ChatEncoder
from tests.commands import run, run_json
from tests.serving.running import forced, tool

RULES = "You work for Tern Travel, and follow these rules. " + "Be brief and polite. " * 20
TOOLS = [
    tool("go", {"type": "object", "properties": {"to": {"type": "string"}}, "required": ["to"]}),
    tool("stay", {"type": "object", "properties": {}, "additionalProperties": False}),
]
PROSE = "Hello there! How are you today?"


def chat(text, system=RULES):
    return [{"role": "system", "content": system}, {"role": "user", "content": text}]


def write_rows(path, system=lambda row: RULES):
    """A tiny model learns the form of these replies in seconds, but never learns to copy the word."""
    rng, lines = random.Random(0), []
    for row in range(400):
        word = "".join(rng.choices("bcdfgkmpvz", k=5))
        call = {"type": "function", "function": {"name": "go", "arguments": json.dumps({"to": word})}}
        text, reply = [
            (f"{word}#", {"content": json.dumps({"do": "sing", "song": word})}),
            (f"{word}%", {"content": json.dumps({"do": "read", "book": word})}),
            (f"{word}>", {"content": "", "tool_calls": [call]}),
            (f"{word}?", {"content": PROSE}),
        ][row % 4]
        lines.append({"messages": [*chat(text, system(row)), {"role": "assistant", **reply}], "tools": TOOLS})
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def client_of(submitted):
    return openai.OpenAI(base_url=f"{submitted['url']}/v1", api_key="unused", max_retries=0)


def test_dataset_check_says_what_omit_would_save(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl")
    assert "`omit: [system, tools]`" in run("dataset", "check", rows)
    shared = run_json("dataset", "check", rows)["shared"]
    assert shared["characters"]["system"] == len(RULES.strip())
    assert 0.9 < sum(shared["characters"].values()) / shared["row_characters"] < 1

    differing = write_rows(tmp_path / "differing.jsonl", lambda row: RULES + "!" * (row == 399))
    assert "`omit: [tools]`" in run("dataset", "check", differing)


@pytest.mark.slow
def test_a_task_is_served_without_its_shared_prompt_and_within_its_constraints(installation, tmp_path):
    submitted = installation.submit(
        dataset=write_rows(tmp_path / "rows.jsonl"),
        omit=["system", "tools"],
        training={"max_steps": 150, "learning_rate": 0.01, "batch_size": 8, "train_embeddings": True},
        generation={"max_output_tokens": 100},
    )
    completions = client_of(submitted).chat.completions

    def ask(text, system=RULES, tools=TOOLS, **fields):
        return completions.create(model="tiny", messages=chat(text, system), tools=tools, **fields)

    def check_omit():
        base, (_, question) = ChatEncoder.load(installation.base_model), chat("zvpmk>")
        stages = installation.yard.journal.stages("tiny-v1")
        assert stages["dataset"].summary["lengths"]["percentiles"]["max"] < 100
        assert ask("zvpmk>").usage.prompt_tokens == len(base.prompt([question]))
        other = RULES + "Answer in French."
        assert ask("zvpmk>", other).usage.prompt_tokens == len(base.prompt(chat("zvpmk>", other)))
        assert ask("zvpmk>", tools=TOOLS[1:]).usage.prompt_tokens == len(base.prompt([question], TOOLS[1:]))
        (call,) = ask("zvpmk>", tool_choice=forced("stay")).choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("stay", {})

        run("export", "tiny-v1", tmp_path / "out", "--format", "adapter")
        assert "leave the system prompt and the tools out" in (tmp_path / "out/README.md").read_text()
        # Only the rows hold the text, so `forget` has nowhere else to look.
        assert not [path for path in (tmp_path / "out").iterdir() if b"Tern Travel" in path.read_bytes()]
        assert "Tern Travel" not in json.dumps([stage.summary for stage in stages.values()])

    def check_constraints():
        reply = ask("zvpmk#", logprobs=True).choices[0]
        assert json.loads(reply.message.content) == {"do": "sing", "song": "zvpmk"}
        assert "".join(token.token for token in reply.logprobs.content) == reply.message.content
        assert sum(token.logprob for token in reply.logprobs.content) < -3  # it was not what the model meant
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in ask("kkbdg%", stream=True))
        assert json.loads(streamed) == {"do": "read", "book": "kkbdg"}
        (call,) = ask("zvpmk>").choices[0].message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("go", {"to": "zvpmk"})

        assert ask("zvpmk?").choices[0].message.content == PROSE
        assert "zvpmk" not in ask("zvpmk#", response_format={"type": "text"}).choices[0].message.content
        parts = [each.choices[0].delta.content for each in ask("zvpmk?", tools=openai.omit, stream=True)]
        assert "".join(filter(None, parts)) == PROSE not in parts

        figures = run_json("status", "tiny-v1")["figures"]
        assert (figures["constraints"], figures["constrained_accuracy"] > 0.8) == ("keys, quotes", True)
        assert "`go.to`, `reply.book`, `reply.song` quotes the input" in run("card", "tiny-v1")

    check_omit()
    check_constraints()


@pytest.mark.slow
def test_a_chat_model_that_was_trained_on_classes_can_only_answer_with_one(installation, tmp_path):
    labels = ["billing", "billing_error", 'the "other" kind']
    rows = tmp_path / "rows.jsonl"
    rows.write_text(
        "".join(json.dumps({"text": f"Case {n}", "label": labels[n % 3]}) + "\n" for n in range(12))
    )
    submitted = installation.submit(
        dataset=rows, training={"max_steps": 1}, generation={"max_output_tokens": 99}
    )
    completions = client_of(submitted).chat.completions
    reply = completions.create(model="tiny", messages=chat("Tell me a story"), temperature=2, n=8, seed=0)
    assert {choice.message.content for choice in reply.choices} <= set(labels)
    assert reply.usage.completion_tokens < 8 * 30  # a draft stops where it strays
    free = completions.create(model="tiny", messages=chat("Hello"), response_format={"type": "text"})
    assert free.choices[0].message.content not in labels
