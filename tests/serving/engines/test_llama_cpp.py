"""When a greedy or seeded request costs a second pass through the real engine."""

import asyncio
from dataclasses import replace

import pytest

from modelyard.serving.config import Bundle, GenerationConfig
from modelyard.serving.engines.inner_server import InnerServer
from modelyard.serving.engines.interface import Capacity, EngineRequest
from modelyard.serving.engines.llama_cpp import LlamaCppEngine

LONG = list(range(100, 200))  # from 64 tokens on, llama.cpp reads a prompt with another attention kernel
GREEDY = EngineRequest(LONG, 1, 4, GenerationConfig(temperature=0), seed=0, ignore_eos=True, top_logprobs=1)


@pytest.fixture
def sent(monkeypatch):
    bodies, events = [], InnerServer.events
    monkeypatch.setattr(InnerServer, "events", lambda *call: bodies.append(call[-1]) or events(*call))
    return bodies


@pytest.fixture
def ask(checkpoint):
    """Sends requests at the same moment, and returns each one's log probabilities."""
    bundle = Bundle(model="tiny", checkpoint=str(checkpoint))
    engine = LlamaCppEngine(bundle, checkpoint / "model.gguf", Capacity(4, 1024), ())

    async def one(request):
        return [token.logprob async for piece in engine.generate(request) for token in piece.logprobs]

    async def together(requests):
        return await asyncio.gather(*map(one, requests))

    with asyncio.Runner() as runner:
        try:
            runner.run(engine.start())
            yield lambda *requests: runner.run(together(requests))
        finally:
            runner.run(engine.close())


@pytest.mark.parametrize("sampling", [GenerationConfig(temperature=0), GenerationConfig(seed=1)])
def test_a_repeat_is_sent_once_and_rounds_as_the_first_did(ask, sent, sampling):
    request = replace(GREEDY, sampling=sampling)
    first = ask(request)
    assert len(sent) == 2
    assert [ask(request), ask(request)] == [first, first]
    assert len(sent) == 4


def test_a_request_beside_others_is_sent_once(ask, sent):
    ask(*(replace(GREEDY, prompt=LONG[start:]) for start in range(4)))
    assert sorted(body["n_predict"] for body in sent) == [1, 4, 4, 4, 4]
    sent.clear()
    ask(replace(GREEDY, prompt=LONG[9:]))
    assert len(sent) == 2, "idle again"


def test_without_the_cache_a_request_is_sent_once_and_earlier_prompts_do_not_matter(ask, sent):
    short = replace(GREEDY, prompt=LONG[:20], cache_prompt=False)
    first = ask(short)
    ask(replace(short, prompt=LONG))
    assert (ask(short), len(sent)) == (first, 3)
