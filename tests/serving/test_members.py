"""Several adapters on one real engine."""

import itertools
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from modelyard.chat.encoder import ChatEncoder
from modelyard.checkpoints.conversion import convert
from modelyard.serving.config import Bundle
from tests import tiny
from tests.checkpoints.models import write_adapter
from tests.homes import wait_until
from tests.programs import VLLM_ON_A_CPU, installed, vllm
from tests.serving.running import QUESTION, running
from tests.sharing import steady_traffic, write_member

ENGINES = [
    pytest.param(name, marks=[pytest.mark.xdist_group(f"members-{name}"), *marks])
    for name, marks in {
        "llama.cpp": [pytest.mark.slow],
        "llama-server": [pytest.mark.cluster],
        "vllm": [pytest.mark.cluster],
    }.items()
]
# More prompts than slots, so that llama.cpp would save some and restore them for another adapter.
PROMPTS = [random.Random(seed).choices(range(3, tiny.VOCABULARY), k=120) for seed in range(6)]


class Group:
    def __init__(self, folder, engine):
        self.folder, self.engine, self.models = folder, engine, {}
        self.base = tiny.write_model(folder / "base", head_dim=32)
        convert(self.base, folder / "shared", "none", engine=engine)
        for name in "abcd":
            self.models[name] = write_adapter(folder / f"peft-{name}", self.base, target_modules="all-linear")
            write_member(folder / f'{name}, "odd"', folder / "shared", self.base, folder / f"peft-{name}")

    def member(self, name, **fields):
        return Bundle(model=name, checkpoint=f'{name}, "odd"', **fields)

    def change(self, *members):
        """Returns whether the change was taken."""
        bundle = Bundle.read(self.folder / "bundle.json").model_copy(update={"members": list(members)})
        bundle.write(self.folder / "bundle.json")
        wait_until(lambda: bundle.revision in self.endpoint.http.get("/health").json().values())
        return self.endpoint.http.get("/health").json()["revision"] == bundle.revision

    def post(self, name, route, **body):
        return self.endpoint.http.post(f"/members/{name}.1/v1/{route}", json=body)


@pytest.fixture(scope="module", params=ENGINES)
def started(request, tmp_path_factory):
    programs = vllm() if request.param == "vllm" else {}
    if request.param == "llama-server":
        programs = {"llama_server": installed("bin/llama-server")}
    group = Group(tmp_path_factory.mktemp("group"), "vllm" if request.param == "vllm" else "llama.cpp")
    settings = {"members": [group.member("a")], "programs": programs, "slots": 4}
    with running(group.folder, group.folder / "shared", VLLM_ON_A_CPU, **settings) as group.endpoint:
        yield group


@pytest.fixture
def group(started):
    assert started.change(*map(started.member, "abc"))
    return started


def test_interleaved_requests_that_share_prompts_each_get_what_their_adapter_gives_cold(group):
    letter = ChatEncoder.load(group.base).tokenizer.token_to_id("a")
    cases = list(itertools.product("abc", [*PROMPTS, PROMPTS[0] + [7, 8]]))

    def served(case):
        name, prompt = case
        fields = {
            "max_tokens": 1,
            "logprobs": 1,
            "logit_bias": {letter: 100},
            "n": 1 if prompt in PROMPTS else 2,
        }
        answer = group.post(name, "completions", prompt=prompt, **fields).raise_for_status()
        return answer.json()["choices"][-1]["logprobs"]["token_logprobs"][0]

    def cold(name, prompt):
        with torch.no_grad():
            logits = group.models[name](torch.tensor([prompt])).logits
        return logits[0, -1].log_softmax(-1)[letter].item()

    asked = random.Random(1).choices(cases, k=120)
    with ThreadPoolExecutor(3) as pool:
        found = list(pool.map(served, asked))
    expected = {repr(case): cold(*case) for case in cases}
    assert found == pytest.approx([expected[repr(case)] for case in asked], abs=0.08)


def test_a_stream_outlasts_the_coming_and_going_of_others_and_its_own_leaving(group):
    request = {"messages": QUESTION, "max_tokens": 400, "ignore_eos": True, "stream": True}
    wide = group.member("d", generation={"max_input_tokens": 64})
    with (
        steady_traffic(f"{group.endpoint.url}/members/b.1"),
        group.endpoint.http.stream("POST", "/members/a.1/v1/chat/completions", json=request) as response,
    ):
        lines = filter(None, response.iter_lines())
        next(lines)
        assert group.change(group.member("b"), wide)
        *_, last, done = lines
    assert (json.loads(last.removeprefix("data: "))["choices"][0]["finish_reason"], done) == (
        "length",
        "data: [DONE]",
    )
    assert [group.post(name, "completions", prompt="Hi", max_tokens=1).status_code for name in "abd"] == [
        404,
        200,
        200,
    ]
    wait_until(lambda: len(psutil.Process(group.endpoint.process.pid).children()) == 1)


def test_each_member_keeps_its_own_settings_and_metrics(group):
    assert group.change(group.member("a", generation={"max_output_tokens": 3}), group.member("b"))
    metrics = lambda name: group.endpoint.http.get(f"/members/{name}.1/metrics").text  # noqa: E731
    others = [line for line in metrics("b").splitlines() if "tokens_total" in line]

    answer = group.post("a", "chat/completions", messages=QUESTION, ignore_eos=True).json()

    assert (answer["model"], answer["usage"]["completion_tokens"]) == ("a", 3)
    assert "modelyard_completion_tokens_total 3.0" in metrics("a")
    assert [line for line in metrics("b").splitlines() if "tokens_total" in line] == others
    assert group.post("a", "responses", input="Hi").json()["model"] == "a"


def test_a_member_that_cannot_load_is_refused_and_harms_no_other(group):
    broken = write_member(
        group.folder / 'e, "odd"', group.folder / "shared", group.base, group.folder / "peft-a"
    )
    (broken / "tokenizer.json").write_text("{")
    with steady_traffic(f"{group.endpoint.url}/members/a.1"):
        assert not group.change(group.member("a"), group.member("e"))
    assert re.search(r"ERROR .*tokenizer", group.endpoint.log.read_text())
