"""Training on pictures, held against plain transformers and peft with each family's own processor."""

import json

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForImageTextToText

from modelyard.chat.encoder import ChatEncoder
from modelyard.chat.pictures import picture_reference, picture_urls, referenced_hash
from modelyard.chat.vocabulary import sees
from modelyard.core.errors import InputError
from modelyard.training import pictures
from modelyard.training.run import run
from tests.seeing import FAMILIES, RELATIVES, asking, own_inputs, png
from tests.training.conftest import CHATS, Trained, assistant, chat, make_job, make_task

pytestmark = pytest.mark.slow

COLOURS = {"red": (64, 48), "blue": (64, 48), "yellow": (30, 90)}
FILES = {picture_reference(png(*each)): png(*each) for each in COLOURS.items()}
RED, BLUE, YELLOW = FILES
QUESTION = "What is it? Please tell me."
ROWS = [
    {"messages": [asking(QUESTION, RED), assistant("fox")]},
    {"messages": [asking(QUESTION, BLUE), assistant("sea")]},
    {"messages": [asking(QUESTION, YELLOW), assistant("sun")]},
    {"messages": [asking("How?", RED, RED), assistant("Yes"), asking("And?", YELLOW), assistant("no")]},
    chat("Who are you?", "Pebble"),
]
PAIRS = [
    {"prompt": [asking(QUESTION, url)], "chosen": [assistant(chosen)], "rejected": [assistant(rejected)]}
    for url, chosen, rejected in [(RED, "fox", "sea"), (BLUE, "sea", "fox")]
]


@pytest.fixture
def train_seeing(tmp_path):
    def train(model, rows, *, name="run", parent=None, files=FILES, **config):
        job = make_job(tmp_path / name, model, rows, rows, parent)
        (job.inputs["dataset"] / "pictures").mkdir(exist_ok=True)
        for url, file in files.items():
            (job.inputs["dataset"] / "pictures" / referenced_hash(url)).write_bytes(file)
        return Trained(run(make_task(**config), job), job.output, job.reporter)

    return train


@torch.no_grad()
def plain_losses(base, adapter, chats):
    """The loss of each token of each reply, from pixels, one reply at a time."""
    model = PeftModel.from_pretrained(AutoModelForImageTextToText.from_pretrained(base), adapter)
    encoder, losses = ChatEncoder.load(base, adapter=adapter), []
    for messages in chats:
        for at in range(1, len(messages), 2):
            shown = [encoder.sight.prepare(FILES[url]) for url in picture_urls(messages[:at])]
            prompt = own_inputs(adapter, messages[:at], shown)["input_ids"].shape[1]
            inputs = own_inputs(adapter, messages[: at + 1], shown, add_generation_prompt=False)
            logits, ids = model(**inputs).logits[0], inputs["input_ids"][0]
            # The template writes a line break after the end token.
            losses.append(
                torch.nn.functional.cross_entropy(logits[prompt - 1 : -2], ids[prompt:-1], reduction="none")
            )
    return losses


@pytest.mark.parametrize("family", [*FAMILIES, *RELATIVES])
def test_sft_sees_each_image_once_and_has_the_loss_of_plain_transformers(
    family, seeing_model, train_seeing, monkeypatch
):
    seen, look = [], pictures.picture_features
    monkeypatch.setattr(pictures, "picture_features", lambda *given: seen.append(given[2]) or look(*given))
    trained = train_seeing(seeing_model(family), ROWS, epochs=6, batch_size=5)

    assert sorted(seen) == sorted(FILES.values())
    assert trained.summary.packed == (family in ("idefics3", "smolvlm"))
    assert trained.summary.learned_tokens == []
    assert all("language_model" in name or "text_model" in name for name in trained.weights)
    assert trained.summary.held_out_loss_after < 0.7 * trained.summary.held_out_loss_before
    losses = plain_losses(seeing_model(family), trained.folder, [row["messages"] for row in ROWS])
    assert trained.summary.held_out_loss_after == pytest.approx(float(torch.cat(losses).mean()), rel=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_dpo_prefers_opposite_replies_for_two_images(family, seeing_model, train_seeing):
    trained = train_seeing(
        seeing_model(family), PAIRS, method="dpo", epochs=10, learning_rate=3e-3, gradient_checkpointing=True
    )
    assert trained.summary.held_out_loss_before == pytest.approx(0.6931, abs=1e-3)
    # Without the pictures the two pairs would cancel, and the loss could not fall below its start.
    assert trained.summary.held_out_loss_after < 0.5
    assert trained.summary.held_out_accuracy == 1


def test_kto_and_qlora_take_images_too(seeing_model, train_seeing):
    model = seeing_model("idefics3")
    trained = train_seeing(model, PAIRS, method="kto", lora_type="qlora", epochs=10, learning_rate=3e-3)
    assert trained.summary.held_out_loss_after < trained.summary.held_out_loss_before - 0.05


def test_a_text_adapter_is_blind_until_it_is_continued_on_images(seeing_model, train_seeing):
    model, still = seeing_model("qwen3_5"), {"learning_rate": 1e-9, "max_steps": 1}
    text = train_seeing(model, CHATS, name="text", files={}, max_steps=3)
    assert not sees(text.folder)
    assert not list(text.folder.glob("*processor*"))

    seeing = train_seeing(model, CHATS, name="seeing", parent=text.folder, **still)
    assert seeing.summary.held_out_loss_before == pytest.approx(text.summary.held_out_loss_after, rel=1e-4)
    later = train_seeing(model, CHATS, name="later", parent=seeing.folder, files={}, **still)
    assert sees(later.folder)


@pytest.mark.parametrize(("side", "resolution"), [(100, 256), (700, 700), (3000, 1024)])
def test_the_resolution_follows_the_largest_image(side, resolution, seeing_model, train_seeing):
    file = png(size=(40, side))
    trained = train_seeing(seeing_model("idefics3"), ROWS, files=FILES | {picture_reference(file): file})
    assert json.loads((trained.folder / "chat_format.json").read_text())["sight"]["resolution"] == resolution


def test_what_cannot_be_trained_is_refused(seeing_model, tiny_llama, train_seeing):
    with pytest.raises(InputError, match="has pictures, but acme/tiny cannot be trained on them"):
        train_seeing(tiny_llama, ROWS)
    with pytest.raises(InputError, match="reward model reads only text"):
        train_seeing(seeing_model("gemma3"), PAIRS, method="reward")
    with pytest.raises(InputError, match=r"Row 1 .* would cut a picture.* lower `resolution`"):
        train_seeing(seeing_model("idefics3"), ROWS, max_length=40)


def test_two_shards_share_the_images_and_reach_the_loss_of_one(seeing_model, train_seeing):
    model, rows = seeing_model("qwen3_vl"), ROWS[:4]
    one = train_seeing(model, rows, name="one", epochs=2, batch_size=4, processes=1)
    two = train_seeing(model, rows, name="two", epochs=2, batch_size=2, processes=2, shard=True)
    assert two.summary.sharded
    assert two.summary.held_out_loss_after == pytest.approx(one.summary.held_out_loss_after, rel=1e-3)
