from hypothesis import given
from hypothesis import strategies as st

from modelyard.core.reporting import SILENT
from modelyard.evaluation.classifiers.weights import passages, score_by_passage


@given(st.text("ab .!\n。-"), st.integers(1, 12))
def test_passages_fit_and_lose_nothing(text, size):
    parts = list(passages(text, size))
    assert all(0 < len(part) <= size for part in parts)
    assert "".join(parts).replace(" ", "") == "".join(text.split())


def test_a_text_is_as_unsafe_as_its_worst_passage():
    def score(batch):
        return [0.9 if "bad" in passage else 0.1 for passage in batch]

    texts = ["Good day. " * 500 + "A bad end.", " ", "Good day."]
    assert score_by_passage(texts, 30, score, SILENT) == [0.9, 0, 0.1]
