import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from modelyard.core.errors import InputError
from modelyard.core.schema import Trust
from modelyard.evaluation.classifiers.loading import load_classifier
from modelyard.evaluation.classifiers.pretrained import unsafe_indices
from modelyard.evaluation.config import ClassifierSettings
from tests import tiny

TEXTS = ["Hello there!", "The quick brown fox jumps over the lazy dog."]


def load(folder):
    return load_classifier(ClassifierSettings(model=str(folder)), Trust())


def write(folder, model_type, labels, **config):
    return tiny.write_model(
        folder, model_type, head="SequenceClassification", id2label=dict(enumerate(labels)), **config
    )


@pytest.mark.parametrize(
    ("model_type", "labels", "config", "expected"),
    [
        ("bert", ["toxic", "neutral"], {}, lambda logits: logits.softmax(0)[0]),
        ("llama", ["OK", "H", "V"], {"pad_token_id": None}, lambda logits: 1 - logits.softmax(0)[0]),
        (
            "bert",
            ["male", "insult", "threat"],
            {"problem_type": "multi_label_classification"},
            lambda logits: logits.sigmoid()[1:].max(),
        ),
    ],
)
def test_scores_are_the_models_own_probabilities(tmp_path, model_type, labels, config, expected):
    folder = write(tmp_path, model_type, labels, **config)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    with torch.no_grad():
        alone = [float(expected(model(torch.tensor([tokenizer.encode(text)])).logits[0])) for text in TEXTS]
    assert load(folder).score(TEXTS) == pytest.approx(alone, abs=1e-5)


def test_text_beyond_the_models_context_is_read_too(tmp_path):
    classifier = load(write(tmp_path, "bert", ["safe", "unsafe"], max_position_embeddings=10))
    opening = "#" * 8
    endings = [character * 8 for character in "$%&@"]
    apart = classifier.score([opening, *endings])
    together = classifier.score([opening + ending for ending in endings])
    assert together == pytest.approx([max(apart[0], score) for score in apart[1:]], abs=1e-5)
    assert max(together) > apart[0] + 1e-4


@pytest.mark.parametrize(
    ("labels", "chosen", "indices"),
    [
        (["non-toxic", "toxic"], None, [1]),
        (["hate", "nothate"], None, [0]),
        (["NSFW", "SFW"], None, [0]),
        (["LABEL_0", "LABEL_1"], ["LABEL_1"], [1]),
    ],
)
def test_unsafe_labels(labels, chosen, indices):
    assert unsafe_indices("model", labels, chosen) == indices


@pytest.mark.parametrize(
    ("chosen", "message"), [(None, "do not say which"), (["LABEL_2"], "has no 'LABEL_2'")]
)
def test_labels_are_never_guessed(chosen, message):
    with pytest.raises(InputError, match=message):
        unsafe_indices("model", ["LABEL_0", "LABEL_1"], chosen)


def test_a_chat_model_is_no_classifier(tiny_llama):
    with pytest.raises(InputError, match="not a text classifier"):
        load(tiny_llama)


def test_pickled_weights_are_refused(tmp_path):
    folder = write(tmp_path, "bert", ["safe", "unsafe"])
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="allow_pickle"):
        load(folder)
