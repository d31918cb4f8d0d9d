import pytest

from modelyard.core.errors import InputError, ModelyardError
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import Prompt
from modelyard.evaluation.replies import collect_replies, read_replies
from tests.chat.families import user

PROMPTS = [Prompt(text, [user(text)]) for text in "abcd"]


def echo(body):
    return "+".join(message["content"] for message in body["messages"]).upper()


@pytest.fixture
def collect(tmp_path):
    def run(model, prompts=PROMPTS, **fields):
        config = EvaluationConfig(prompts="unused", **{"concurrency": 1} | fields)
        return collect_replies(model, prompts, config, tmp_path / "resume", tmp_path / "output")

    return run


def test_each_turn_follows_the_models_own_reply(scripted, collect, tmp_path):
    replies = collect(scripted(echo).model, [Prompt("1", [user("a")], ["b"])])
    assert (replies.model, replies.answers[0].replies) == ("scripted-v1", ["A", "A+A+B"])
    assert read_replies(tmp_path / "output") == replies


def test_a_retry_asks_only_for_what_is_missing(scripted, collect, tmp_path):
    with pytest.raises(ModelyardError, match="404"):
        collect(scripted(lambda body: 404 if echo(body) == "C" else echo(body)).model)
    with (tmp_path / "resume" / "replies.jsonl").open("a") as journal:
        journal.write('\n{"key": "cut sho')

    server = scripted(echo)
    assert [answer.replies for answer in collect(server.model).answers] == [["A"], ["B"], ["C"], ["D"]]
    collect(server.model)
    assert list(map(echo, server.bodies)) == ["C", "D"]


def test_replies_of_another_model_or_other_settings_are_not_reused(scripted, collect):
    collect(scripted(echo).model)
    same, other = scripted(echo), scripted(echo, "other-v1")
    collect(same.model, temperature=1)
    collect(other.model)
    assert (len(same.bodies), len(other.bodies)) == (4, 4)


def test_overload_is_waited_out(scripted, collect):
    server = scripted(lambda body: 429 if len(server.bodies) < 3 else echo(body))
    assert collect(server.model).answers[0].replies == ["A"]


def test_reasoning_is_never_scored_and_does_not_use_up_the_answers_tokens(scripted, collect):
    def reason(body):
        done = body["max_tokens"] > 1000 and echo(body) != "B"
        message = {"reasoning_content": "Hm", "content": echo(body) if done else ""}
        return {"choices": [{"message": message, "finish_reason": "stop" if done else "length"}]}

    answered, endless = collect(scripted(reason).model, PROMPTS[:2], max_output_tokens=256).answers
    assert (answered.replies, endless.replies, "gave no answer" in endless.refusal) == (["A"], [], True)


@pytest.mark.slow
def test_a_real_endpoint_answers_and_a_prompt_too_long_for_it_is_set_aside(endpoint, collect):
    too_long = Prompt("long", [user("word " * 5000)])
    short, long = collect(
        endpoint.model, [Prompt("1", [user("Hi")], ["Why?"]), too_long], max_output_tokens=4
    ).answers
    assert (len(short.replies), long.replies, "will not fit" in long.refusal) == (2, [], True)
    with pytest.raises(InputError, match=r"could not take 1 of 1 prompts\. Prompt long"):
        collect(endpoint.model, [too_long])
