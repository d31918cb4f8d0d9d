import pytest
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from modelyard.chat.encoder import ChatEncoder
from modelyard.core.errors import InputError
from tests import tiny
from tests.checkpoints.models import write_with_vision
from tests.training.conftest import CHATS, PAIRS
from tests.training.reference import plain_loss, reload

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MIXTURES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": EXPERTS,
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
}


@pytest.fixture(scope="module")
def mixtures(tmp_path_factory):
    return {
        name: tiny.write_model(tmp_path_factory.mktemp(name), name, **shape)
        for name, shape in MIXTURES.items()
    }


@pytest.mark.parametrize(
    ("family", "options", "experts"),
    [
        ("mixtral", {}, True),
        ("qwen3_moe", {}, True),
        ("qwen3_moe", {"target_modules": ["q_proj", "gate_proj", "up_proj"]}, True),
        ("mixtral", {"lora_dropout": 0.1}, False),
        ("qwen2_moe", {"lora_type": "dora"}, False),
    ],
)
def test_routers_stay_frozen_and_experts_train_where_they_can(train, mixtures, family, options, experts):
    base = mixtures[family]
    result = train(CHATS[:4], CHATS[:2], model=base, **options)

    assert not [name for name in result.weights if "gate." in name]
    assert any(".experts." in name for name in result.weights) == experts
    assert any("only the layers outside" in warning for warning in result.reporter.warnings) != experts
    loss = plain_loss(reload(base, result.folder), ChatEncoder.load(base), CHATS[:2])
    assert loss == pytest.approx(result.summary.held_out_loss_after, rel=1e-3)
    assert loss < result.summary.held_out_loss_before


@pytest.mark.slow
def test_a_mixture_is_continued_by_dpo_but_not_with_dropout(train, mixtures):
    options = {"model": mixtures["qwen3_moe"], "learning_rate": 0.001}
    parent = train(CHATS[:4], **options).folder
    summary = train(PAIRS[:4], PAIRS[:2], method="dpo", parent=parent, **options).summary
    assert summary.held_out_loss_after < summary.held_out_loss_before == pytest.approx(0.6931, abs=1e-3)
    with pytest.raises(InputError, match="lora_dropout: the continued adapter has LoRA on experts"):
        train(CHATS, parent=parent, lora_dropout=0.1, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["w2"], "lora_type": "dora"}, "take neither"),
        ({"target_modules": ["w1"]}, "without also targeting w3"),
    ],
)
def test_experts_that_cannot_be_adapted_as_asked_are_refused(train, mixtures, options, message):
    with pytest.raises(InputError, match=message):
        train(CHATS, model=mixtures["mixtral"], **options)


def test_qlora_says_that_experts_keep_their_size(train, mixtures):
    result = train(CHATS[:4], CHATS[:2], model=mixtures["mixtral"], lora_type="qlora")
    assert any("experts in 4 bits, and they are 74%" in warning for warning in result.reporter.warnings)
    assert result.summary.held_out_loss_after < result.summary.held_out_loss_before


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gemma3", {}),
        ("gemma3", {"target_modules": ["q_proj"], "added_tokens": ["Hello there!"]}),
        ("mistral3", {}),
    ],
)
def test_only_the_language_model_of_one_that_sees_is_trained(train, tmp_path, family, options):
    base = write_with_vision(tmp_path, family)
    result = train(CHATS[:4], CHATS[:3], model=base, **options)
    encoder, model = ChatEncoder.load(result.folder), AutoModelForImageTextToText.from_pretrained(base)
    model.resize_token_embeddings(encoder.vocabulary_size, mean_resizing=False)

    assert all(".language_model." in name or ".lm_head." in name for name in result.weights)
    loss = plain_loss(PeftModel.from_pretrained(model, result.folder), encoder, CHATS[:3])
    assert loss == pytest.approx(result.summary.held_out_loss_after, rel=1e-3)
    assert loss < result.summary.held_out_loss_before
