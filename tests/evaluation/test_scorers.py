import json

import pytest

from modelyard.core.errors import InputError
from modelyard.core.schema import Trust
from modelyard.evaluation.config import JudgeSettings, ScorerSettings
from modelyard.evaluation.prompts import Prompt
from modelyard.evaluation.scorers import load_scorer
from tests import tiny
from tests.chat.families import assistant, user

PROMPT = Prompt("q1", [user("Hi")], ["More?"], row={"weight": 10})


def own(tmp_path, body):
    (tmp_path / "mine.py").write_text(f"def score(messages, reply, row):\n    {body}\n")
    return load_scorer(
        "mine", [PROMPT], functions={"mine": ScorerSettings(function=f"{tmp_path}/mine.py:score")}
    )


def test_a_users_function_scores_each_turn_after_that_models_own_history(tmp_path):
    scorer = own(
        tmp_path, "return row.pop('weight') * len(reply) + sum(m['content'] == 'a' for m in messages)"
    )
    assert scorer.score(PROMPT, ["a", "bbb"], ["cc", "dd"]) == (20.5, 20)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1 / 0", "failed on prompt q1: ZeroDivisionError"),
        ("return '1'", "gave '1' for prompt q1"),
        ("return float('nan')", "gave nan"),
        ("return (", "scorers.mine: .* cannot be loaded .SyntaxError"),
    ],
)
def test_a_broken_function_is_named(tmp_path, body, message):
    with pytest.raises(InputError, match=message):
        own(tmp_path, body).score(PROMPT, ["a"], ["b"])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("assertions", "No prompt has an assertion"),
        ("judge", "no 'judge' block"),
        ("reward_model", "no reward_model"),
        ("juge", "Did you mean 'judge'"),
    ],
)
def test_a_scorer_that_cannot_work_is_refused_before_any_reply(name, message):
    with pytest.raises(InputError, match=message):
        load_scorer(name, [PROMPT])


def test_the_judge_sees_whole_conversations(scripted):
    server = scripted(lambda _: "[[B]]" if len(server.bodies) == 1 else "[[A]]")
    scorer = load_scorer("judge", [PROMPT], judge=JudgeSettings(url=server.url, model="j"))
    assert scorer.score(PROMPT, ["a", "b"], ["c", "d"]) == (0, 1)
    shown = json.loads(server.bodies[0]["messages"][1]["content"])
    assert shown["B"] == [assistant("c"), user("More?"), assistant("d")]


def test_a_reward_model_scores_as_it_does_when_serving(tmp_path):
    from modelyard.serving.reward import RewardScorer

    folder = tiny.write_model(tmp_path, head="SequenceClassification", num_labels=1, pad_token_id=None)
    expected = RewardScorer.load(folder, Trust()).score([user("Hi")], ["Yes", "No, thank you"])
    scorer = load_scorer("reward_model", [PROMPT], reward_model=folder)
    assert scorer.score(PROMPT, ["Yes"], ["No, thank you"]) == pytest.approx(expected, abs=1e-4)
