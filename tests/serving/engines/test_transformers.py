import asyncio
from contextlib import aclosing

import pytest
import torch

from modelyard.core.errors import TransientError
from modelyard.core.schema import Trust
from modelyard.serving.config import GenerationConfig
from modelyard.serving.engines.interface import Capacity, EngineRequest
from modelyard.serving.engines.transformers import TransformersEngine
from tests import tiny


def ask(prompt, replies=1, max_tokens=6):
    return EngineRequest(prompt, replies, max_tokens, GenerationConfig(), seed=0)


def with_engine(folder, scenario):
    async def run():
        engine = TransformersEngine(folder, Capacity(8, 8192), 1, Trust())
        await engine.start()
        try:
            return await asyncio.wait_for(scenario(engine), 120)
        finally:
            await engine.close()

    return asyncio.run(run())


async def texts(engine, request):
    replies = [""] * request.replies
    async for piece in engine.generate(request):
        replies[piece.index] += piece.text
    return replies


@pytest.fixture
def batches():
    """The shape of the ids in each forward pass."""
    shapes = []

    def record(module, inputs):
        if isinstance(module, torch.nn.Embedding):
            shapes.append(tuple(inputs[0].shape))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        yield shapes


def test_prompts_are_read_once_and_all_replies_decoded_together(tiny_llama, batches):
    requests = [ask([40] * 10, replies=3), ask([50] * 4)]
    with_engine(tiny_llama, lambda engine: asyncio.gather(*(texts(engine, each) for each in requests)))
    assert batches == [(2, 9), *[(4, 1)] * 6]


def test_a_newcomer_joins_a_long_reply_and_a_hang_up_ends_it(tiny_llama, batches):
    async def scenario(engine):
        async with aclosing(engine.generate(ask([40], max_tokens=2000))) as long_reply:
            await anext(long_reply)
            await texts(engine, ask([50]))
        await texts(engine, ask([60]))

    with_engine(tiny_llama, scenario)
    assert (2, 1) in batches
    assert batches[-1] == (1, 1)
    assert len(batches) < 2000


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "gpt2", "max_position_embeddings": 32},
        {"model_type": "gpt_neox"},
        {"model_type": "mamba"},
    ],
)
def test_other_architectures_answer_alike_alone_and_in_a_batch(tmp_path, config):
    requests = [ask([40] * 25, replies=2), ask([50, 60], max_tokens=25), ask([70] * 5, replies=2)]

    async def scenario(engine):
        together = await asyncio.gather(*(texts(engine, each) for each in requests))
        assert together == [await texts(engine, each) for each in requests]
        assert together[0][:1] == await texts(engine, ask([40] * 25))

    with_engine(tiny.write_model(tmp_path, **config), scenario)


def test_one_failure_is_survived_and_three_in_a_row_are_death(tiny_llama):
    async def scenario(engine):
        for fails in (True, False, True, True, True):
            (outcome,) = await asyncio.gather(
                texts(engine, ask([9999 if fails else 9])), return_exceptions=True
            )
            assert isinstance(outcome, TransientError) == fails
        return await engine.died()

    assert "3 times in a row" in with_engine(tiny_llama, scenario)
