import pytest

from modelyard.serving.config import GenerationConfig
from tests.serving.running import QUESTION, running
from tests.serving.test_reward import rescore

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("best-of")]


@pytest.fixture(scope="module")
def ranking(checkpoint, reward_model, tmp_path_factory):
    fields = {"reward_model": str(reward_model), "generation": GenerationConfig(best_of=4, temperature=1)}
    with running(tmp_path_factory.mktemp("ranking"), checkpoint, **fields) as endpoint:
        yield endpoint


def ranked(endpoint, reward_model, count, seed):
    candidates = endpoint.texts(n=count, seed=seed)
    assert len(set(candidates)) == count
    scores = dict(zip(candidates, rescore(reward_model, QUESTION, candidates), strict=True))
    return sorted(candidates, key=scores.get, reverse=True)


@pytest.mark.parametrize("seed", [0, 100, 200, 300])
def test_the_reply_is_the_one_that_an_independent_rescoring_ranks_first(ranking, reward_model, seed):
    assert ranking.texts(seed=seed) == ranked(ranking, reward_model, 4, seed)[:1]


def test_a_request_can_ask_for_the_best_two_of_sixteen(ranking, reward_model):
    assert ranking.texts(seed=7, best_of=16, n=2) == ranked(ranking, reward_model, 16, 7)[:2]


def test_a_stream_carries_only_the_winner(ranking):
    chunks = ranking.openai.chat.completions.create(
        model="pebble", messages=QUESTION, max_tokens=8, seed=100, stream=True
    )
    assert ["".join(chunk.choices[0].delta.content or "" for chunk in chunks)] == ranking.texts(seed=100)


def test_usage_counts_the_prompt_once_and_every_sampled_reply(ranking, encoder):
    usage = ranking.chat(ignore_eos=True).json()["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(encoder.prompt(QUESTION)), 4 * 8)
    for fields in ({"best_of": 1}, {"temperature": 0}):
        assert ranking.chat(ignore_eos=True, **fields).json()["usage"]["completion_tokens"] == 8


def test_completions_are_ranked_too(ranking, reward_model):
    candidates = [choice["text"] for choice in ranking.complete("The", n=4, seed=3).json()["choices"]]
    scores = rescore(reward_model, [{"role": "user", "content": "The"}], candidates)
    assert (
        ranking.complete("The", seed=3).json()["choices"][0]["text"] == candidates[scores.index(max(scores))]
    )
