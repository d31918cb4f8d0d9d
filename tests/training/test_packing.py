import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from modelyard.training.packing import enable_packing
from tests import tiny

PREFIX = list(range(100, 120))
ROWS = [[*PREFIX, 5, 6, 7], [9, 8, 7, 6], [*PREFIX, 5, 6, 8, 9], PREFIX[:12], [*PREFIX, 4], [*PREFIX, 4]]


def hidden_states(model, rows):
    ids = pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=2)
    mask = pad_sequence([torch.ones(len(row), dtype=torch.long) for row in rows], batch_first=True)
    return model.base_model(input_ids=ids, attention_mask=mask, use_cache=False)[0][mask.bool()]


def one_by_one(model, rows):
    return torch.cat([hidden_states(model, [row]) for row in rows])


@pytest.fixture(scope="module")
def plain(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama)


@pytest.fixture(scope="module")
def packed(plain):
    model = copy.deepcopy(plain)
    assert enable_packing(model, 512)
    return model


tokens = st.lists(st.integers(3, 5), min_size=1, max_size=12)


@given(
    st.lists(
        st.builds(lambda size, tail: PREFIX[:size] + tail, st.integers(0, 20), tokens), min_size=1, max_size=6
    )
)
@torch.no_grad()
def test_packed_rows_do_not_see_each_other(plain, packed, rows):
    torch.testing.assert_close(hidden_states(packed, rows), one_by_one(plain, rows), atol=1e-4, rtol=1e-4)


def test_shared_prefixes_are_computed_once(packed):
    lengths = []
    hook = packed.model.layers[0].register_forward_pre_hook(
        lambda _, inputs: lengths.append(inputs[0].shape[:2])
    )
    hidden_states(packed, [[*range(3, 123), last] for last in range(8)])
    hook.remove()
    assert lengths == [(1, 128)]


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
@pytest.mark.parametrize("longest", [300, 1100])
def test_gradients_are_those_of_separate_rows(tiny_llama, dtype, error, longest):
    rows = [*ROWS, PREFIX + [3 + n * n % 300 for n in range(longest)]]
    models = [AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=one) for one in (dtype, torch.float32)]
    assert enable_packing(models[0], 2048)
    gradients = []
    for model, forward in zip(models, (hidden_states, one_by_one), strict=True):
        forward(model, rows)[:, :8].float().square().sum().backward()
        gradients.append(torch.cat([one.grad.float().flatten() for one in model.model.layers.parameters()]))
    assert (gradients[0] - gradients[1]).norm() / gradients[1].norm() < error


@pytest.mark.parametrize(
    ("model_type", "config", "packs"),
    [
        ("qwen2", {}, True),
        ("qwen3", {"head_dim": 16}, True),
        ("gemma3_text", {"head_dim": 16}, True),
        ("phi3", {}, True),
        ("gpt2", {}, True),
        ("mixtral", {"num_local_experts": 2}, True),
        ("mistral", {"sliding_window": 64}, True),
        ("mistral", {"sliding_window": 16}, False),
        ("gemma2", {"head_dim": 16}, False),
        ("bloom", {}, False),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, False),
    ],
)
@torch.no_grad()
def test_an_architecture_packs_exactly_or_is_left_alone(tmp_path, model_type, config, packs):
    model = AutoModelForCausalLM.from_pretrained(tiny.write_model(tmp_path, model_type, **config))
    expected = one_by_one(model, ROWS)
    assert enable_packing(model, 32) == packs
    torch.testing.assert_close(hidden_states(model, ROWS), expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_layer_that_mixes_tokens_unannounced_is_found(tiny_llama, dtype):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=dtype)
    model.model.embed_tokens.register_forward_hook(lambda _, __, states: states + 0.01 * states.cumsum(1))
    assert not enable_packing(model, 32)
    assert model.config._attn_implementation == "sdpa"
