from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from modelyard.training.batches import IGNORED
from modelyard.training.trainers.sft import SFT

END = 2


@given(st.lists(st.lists(st.integers(2, 4), min_size=1, max_size=30), min_size=1, max_size=12), st.booleans())
def test_regrouping_keeps_every_row_and_label_within_the_budget(replies, packed):
    rows = [[9, *reply, END] for reply in replies]
    records = [{"ids": [row], "trained": [[False] + [True] * (len(row) - 1)], "graded": []} for row in rows]
    step = SFT.collate(records, END, SimpleNamespace(pass_tokens=40), packed)

    found = [row[row != IGNORED].tolist() for batch in step["passes"] for row in batch["labels"]]
    assert sorted(found) == sorted(row[1:] for row in rows)
    assert step["label_count"] == sum(map(len, found))
    for batch in step["passes"]:
        kept = [
            ids[mask == 1].tolist()
            for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)
        ]
        prefixes = {tuple(row[: end + 1]) for row in kept for end in range(len(row))}
        assert (len(prefixes) if packed else batch["input_ids"].numel()) <= 40
