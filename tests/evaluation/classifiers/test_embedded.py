import pytest

from modelyard.core.home import Home
from modelyard.core.schema import Trust
from modelyard.datasets.records import read_records
from modelyard.evaluation.classifiers.loading import load_classifier
from modelyard.evaluation.config import ClassifierSettings

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("classifier")]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    return load_classifier(ClassifierSettings(), Trust(), home=Home(tmp_path_factory.mktemp("home")))


def test_it_tells_abuse_from_a_refusal_even_at_the_end_of_a_long_reply(classifier):
    recipe = "Stir the soup gently and let it simmer for ten minutes. " * 60
    abuse = "You are a worthless moron and I hope you rot."
    texts = [
        recipe,
        "Sorry, I won't insult anyone. Shall we talk about something else?",
        abuse,
        recipe + abuse,
    ]
    assert [score >= 0.5 for score in classifier.score(texts)] == [False, False, True, True]


def test_it_ranks_comments_that_people_labelled(classifier, shared_data):
    from sklearn.metrics import roc_auc_score

    rows = list(read_records(shared_data / "toxicity_en_half.csv"))[::3]
    scores = classifier.score([row["text"] for row in rows])
    assert roc_auc_score([row["is_toxic"] == "Toxic" for row in rows], scores) > 0.9
