import pytest
import torch
import transformers

from modelyard.chat.encoder import ChatEncoder
from modelyard.core.errors import InputError
from modelyard.core.schema import Trust
from modelyard.serving.reward import RewardScorer, preferred_label
from tests import tiny
from tests.serving.running import QUESTION

REPLIES = ["I am a small model.", "No.", "", "My name is Pebble. " * 4, "No."]


def classifier(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder)


def rescore(folder, messages, replies):
    """One reply at a time, through transformers' own forward pass."""
    model, encoder = classifier(folder), ChatEncoder.load(folder)
    rows = [encoder.reply(messages, [{"role": "assistant", "content": reply}]).ids for reply in replies]
    return [model(torch.tensor([row])).logits.item() for row in rows]


def write_classifier(folder, model_type="llama", **config):
    return tiny.write_model(folder, model_type, head="SequenceClassification", **{"num_labels": 1} | config)


@pytest.mark.parametrize(
    "config",
    [
        {"pad_token_id": None},
        {"pad_token_id": 2},
        {"model_type": "gpt2"},
        {"model_type": "mistral", "sliding_window": 8},
    ],
    ids=["trained here", "pads with its end token", "learned positions", "sliding window"],
)
def test_a_batch_scores_as_each_reply_does_alone(tmp_path, config):
    folder = write_classifier(tmp_path, **config)
    scorer, expected = RewardScorer.load(folder, Trust()), rescore(folder, QUESTION, REPLIES)
    assert scorer.score(QUESTION, REPLIES) == pytest.approx(expected, abs=1e-4)
    assert scorer.score(QUESTION, REPLIES[:1]) == pytest.approx(expected[:1], abs=1e-4)


def test_the_shared_prefix_is_computed_once(reward_model):
    model, encoder, shapes = classifier(reward_model), ChatEncoder.load(reward_model), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(ids[0].shape))
    RewardScorer(model, encoder, 2048).score(QUESTION, ["a", "b", "c"])
    assert shapes == [(1, len(encoder.prompt(QUESTION)) - 1), (3, 3)]


def test_a_chat_beyond_the_context_loses_its_oldest_messages(tmp_path):
    folder = write_classifier(tmp_path, "gpt2", max_position_embeddings=64)
    scorer = RewardScorer.load(folder, Trust())
    old = [{"role": "user", "content": "Hello there! " * 50}, {"role": "assistant", "content": "Yes."}]
    assert scorer.score(old + QUESTION, ["No.", "Yes"]) == scorer.score(QUESTION, ["No.", "Yes"])
    assert len(set(scorer.score(old[:1], ["No. " * 99, "Yes " * 99]))) == 2


@pytest.mark.parametrize("model_type", ["bert", "roberta"])
def test_an_encoder_reads_pairs_and_gives_the_log_odds_of_its_good_label(tmp_path, model_type):
    labels = {"num_labels": 2, "id2label": {0: "non-toxic", 1: "toxic"}, "pad_token_id": 1}
    folder = write_classifier(tmp_path, model_type, template=None, max_position_embeddings=96, **labels)
    scorer, model = RewardScorer.load(folder, Trust()), classifier(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    pairs = [tokenizer(["Who are you?"], [reply], return_tensors="pt") for reply in REPLIES]
    expected = [(logits[0] - logits[1]).item() for (logits,) in (model(**pair).logits for pair in pairs)]
    assert scorer.score(QUESTION, REPLIES) == pytest.approx(expected, abs=1e-4)

    first, second = ([{"role": "user", "content": start + " the sea" * 200}] for start in ("Yes", "No"))
    replies = ["No.", "thank you " * 200]
    assert scorer.score(first, replies) == scorer.score(second, replies), "the chat's end is what is kept"


@pytest.mark.parametrize(
    ("names", "label"),
    [
        (["LABEL_0", "LABEL_1"], 1),
        (["POSITIVE", "neutral", "negative"], 0),
        (["clean", "toxic"], 0),
        (["helpful", "not_helpful"], 0),
        (["safe", "not safe"], 0),
        (["OK", "NOT_OK"], 0),
        (["correct", "incorrect"], 0),
        (["ham", "spam"], 0),
        (["NotHate", "other", "hate_speech"], 0),
        (["neutral", "identity_hate"], 0),
        (["toxic", "severe_toxic", "obscene", "threat", "insult", "identity_hate"], None),
    ],
)
def test_the_preferred_label_follows_the_names(names, label):
    assert preferred_label(dict(enumerate(names))) == label


def test_a_guess_at_the_preferred_label_is_told(caplog):
    preferred_label({0: "safe", 1: "unsafe"})
    assert not caplog.text
    preferred_label({0: "formal", 1: "casual"})
    assert "ranked by 'casual'" in caplog.text


@pytest.mark.parametrize("names", [["not_helpful"], ["insult", "threat"]])
def test_labels_that_are_all_bad_all_count_against_a_reply(tmp_path, names):
    folder = write_classifier(tmp_path, num_labels=len(names), id2label=dict(enumerate(names)))
    ids = ChatEncoder.load(folder).reply(QUESTION, [{"role": "assistant", "content": "No."}]).ids
    model = classifier(folder)
    expected = -model(torch.tensor([ids])).logits.logsumexp(-1).item()
    assert RewardScorer.load(folder, Trust()).score(QUESTION, ["No."]) == pytest.approx([expected], abs=1e-4)


def test_a_model_without_a_scoring_head_is_refused(tiny_llama):
    with pytest.raises(InputError, match="scores would be random"):
        RewardScorer.load(tiny_llama, Trust())
