import re

from hypothesis import example, given
from hypothesis import strategies as st

from modelyard.backends.interfaces import Label
from modelyard.backends.kubernetes.config import LONGEST_KSERVE_NAMESPACE, SUBJECT, Names

model_names = st.from_regex(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}", fullmatch=True)


@given(
    model_names, st.integers(1, LONGEST_KSERVE_NAMESPACE), st.sampled_from(["job", "deployment", "kserve"])
)
@example("7" + "_" * 63, LONGEST_KSERVE_NAMESPACE, "kserve")
@example("a" * 64, 1, "kserve")
def test_any_model_gets_valid_names_that_lead_back_to_it(model, namespace_length, form):
    label = Label(f"{model}-v12", 3, "profile")
    metadata = Names("0123456789ab", form, "n" * namespace_length).metadata(str(label))
    assert re.fullmatch("[a-z]([-a-z0-9]{0,46}[a-z0-9])?", metadata["name"])
    assert form != "kserve" or len(metadata["name"]) + namespace_length <= 52
    assert all(
        re.fullmatch("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", each) for each in metadata["labels"].values()
    )
    assert Label.parse(metadata["annotations"][SUBJECT]) == label


def test_subjects_that_look_alike_get_different_names():
    subjects = ["Bot.a", "bot.a", "bot_a", "bot-a", "x" * 64 + "-v1", "x" * 64 + "-v10"]
    names = [
        Names(home, form, "n" * LONGEST_KSERVE_NAMESPACE).of(subject)
        for home in ("0" * 12, "1" * 12)
        for form in ("deployment", "kserve")
        for subject in subjects
    ]
    assert len(set(names)) == len(names)
