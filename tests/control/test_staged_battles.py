import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from modelyard.arena.leaderboard import leaderboard
from modelyard.control.staged_battles import stage_battles
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.schema import Trust
from tests import tiny

REPLIES = {"good-v1": "My name is Pebble.", "poor-v1": "fox dog sun"}


class Models(BaseHTTPRequestHandler):
    """Two endpoints with fixed replies, and a judge that knows the better one."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        said = request["messages"][-1]["content"]
        text = REPLIES.get(request["model"])
        if request["model"] == "judge":
            text = "[[A]]" if "Pebble" in str(json.loads(said)["A"]) else "[[B]]"
        self.send_response(400 if said == "refuse this" else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [{"message": {"content": text}}]}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), Models) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def stage(ring, url):
    ring.deploy("good", url=url)
    ring.deploy("poor", url=url)

    def stage(prompts, judge=True, **settings):
        (ring.yard.home.root / "prompts.csv").write_text("\n".join(["prompt", *prompts]))
        judge = {"url": url, "model": "judge"} if judge else None
        ring.configure(judge=judge, voter_cap=1, staged={"prompts": "prompts.csv", **settings})
        return stage_battles(ring.yard, "ring")

    return stage


def wins(ring, source="model"):
    return {row.id: row.wins for row in leaderboard(ring.yard.database, "ring", source=source)}


def test_a_judge_votes_once_on_each_prompt_and_apart_from_people(ring, stage):
    prompts = ["one", "two", "three", "four", "five", "one"]
    assert [stage(prompts, battles=3) for _ in range(3)] == [3, 2, 0]
    assert wins(ring) == {"good-v1": 5, "poor-v1": 0}
    assert wins(ring, "people") == {"good-v1": 0, "poor-v1": 0}
    ring.redeploy("poor-v1")
    assert stage(prompts) == 5


def test_a_real_reward_model_votes_for_the_reply_that_it_scores_higher(ring, stage):
    from modelyard.serving.reward import RewardScorer

    folder = tiny.write_model(ring.yard.home.folder("reward"), head="SequenceClassification", num_labels=1)
    scorer, prompts = RewardScorer.load(folder, Trust()), ["Who are you?", "Hello there!", "Yes"]
    scores = [scorer.score([{"role": "user", "content": text}], list(REPLIES.values())) for text in prompts]
    expected = sum(good > poor for good, poor in scores)
    assert stage(prompts, judge=False, reward_model="reward") == 3
    assert wins(ring) == {"good-v1": expected, "poor-v1": 3 - expected}


def test_a_failed_battle_is_no_vote_and_only_failures_are_an_error(ring, stage):
    assert stage(["one", "refuse this", "two"]) == 2
    with pytest.raises(ModelyardError, match="answered 400"):
        stage(["refuse this"])


def test_what_is_missing_is_named(stage):
    with pytest.raises(InputError, match="need a voter"):
        stage(["one"], judge=False)
    with pytest.raises(InputError, match="good-v1 has no reward model"):
        stage(["one"], reward_model="good-v1")


def test_nothing_is_staged_without_settings_or_a_rival(ring, stage):
    assert stage_battles(ring.yard, "ring") == 0
    ring.hold_back("poor-v1")
    assert stage(["one"]) == 0
