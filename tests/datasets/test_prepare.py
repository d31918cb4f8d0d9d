import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.prepare import prepare
from modelyard.datasets.reading import check
from modelyard.datasets.rows import read_rows
from tests.datasets.samples import as_csv, as_jsonl, assistant, save, user


def numbered(count):
    return [{"prompt": f"Q{number}", "completion": "A"} for number in range(count)]


def prepared(folder, records, **config):
    files = {"chats.jsonl": save(folder, "upload", as_jsonl(records))}
    summary = prepare(files, DatasetConfig(**config), folder / "out", SILENT)
    train, held_out = (list(read_rows(folder / "out" / name)) for name in ("train.jsonl", "held_out.jsonl"))
    assert (len(train), len(held_out)) == (summary.train_rows, summary.held_out_rows)
    return summary, train, held_out


@pytest.mark.parametrize(
    ("rows", "config", "held_out"),
    [
        (1, {}, 0),
        (2, {}, 1),
        (60, {}, 6),
        (60, {"held_out": 0}, 0),
        (60, {"held_out": 0.5}, 30),
        (6000, {}, 500),
    ],
)
def test_how_much_is_held_out(tmp_path, rows, config, held_out):
    summary, _, _ = prepared(tmp_path, numbered(rows), **config)
    assert (summary.rows, summary.train_rows, summary.held_out_rows) == (rows, rows - held_out, held_out)


def test_the_split_follows_the_seed_and_not_the_order(tmp_path):
    held_out = prepared(tmp_path, numbered(100))[2]
    assert prepared(tmp_path, numbered(100)[::-1])[2] == held_out[::-1]
    assert prepared(tmp_path, numbered(100), split_seed=1)[2] != held_out


rankings = st.lists(st.sampled_from("abcd"), min_size=2, max_size=4, unique=True)


@given(st.lists(st.tuples(st.sampled_from("PQR"), rankings), min_size=1, max_size=12), st.integers(0, 9))
def test_one_records_pairs_and_duplicates_stay_on_one_side(tmp_path_factory, ranked, seed):
    records = [{"prompt": prompt, "responses": replies} for prompt, replies in ranked]
    _, train, held_out = prepared(tmp_path_factory.getbasetemp(), records, held_out=0.5, split_seed=seed)
    train, held_out = (
        {"".join(turns[0]["content"] for turns in row.values()) for row in side} for side in (train, held_out)
    )
    assert train
    assert held_out or len({prompt for prompt, _ in ranked}) == 1
    assert not train & held_out
    for prompt, replies in ranked:
        pairs = {prompt + better + worse for at, better in enumerate(replies) for worse in replies[at + 1 :]}
        assert pairs <= train or pairs <= held_out


def test_duplicates_are_counted(tmp_path):
    summary, _, _ = prepared(tmp_path, numbered(20) * 3)
    assert (summary.duplicates, summary.leaks, summary.held_out_rows) == (40, 0, 6)


def chat(*texts):
    return {"messages": [(assistant if at % 2 else user)(text) for at, text in enumerate(texts)]}


SHARING = {
    "case and spacing": lambda q, n: {"prompt": [f"{q} is", f" {q.upper()}\n is"][n % 2], "output": f"A{n}"},
    "preferences": lambda q, n: {"prompt": q, "chosen": f"A{n}", "rejected": "No"},
    "thumbs": lambda q, n: {"prompt": q, "completion": f"A{n}", "label": n % 2},
    "a chat logged at each turn": lambda q, n: chat(q, "A", *["And?", "B"] * n),
    "chats that all open alike": lambda q, n: chat("Hi", "Hello.", q, "A", *["And?", "B"] * n),
    "the question in the system prompt": lambda q, n: {"system": q, "prompt": "Go", "output": f"A{n}"},
}


@pytest.mark.parametrize("name", SHARING)
def test_rows_that_share_a_prompt_stay_on_one_side(tmp_path, name):
    records = [SHARING[name](f"topic{topic}", n) for n in range(3) for topic in range(20)]
    summary, *sides = prepared(tmp_path, records)
    train, held_out = (set(re.findall(r"topic\d+", str(side).lower())) for side in sides)
    assert (len(train), len(held_out), summary.held_out_rows, summary.leaks) == (18, 2, 6, 0)


@pytest.mark.parametrize("prompts", [["Who?", "who? "], ["Who?", "Why?"] * 4])
def test_nothing_is_held_out_where_no_prompt_can_be_spared(tmp_path, prompts):
    records = [{"prompt": prompt, "completion": f"A{n}"} for n, prompt in enumerate(prompts)]
    summary, train, _ = prepared(tmp_path, records, max_held_out_rows=3)
    assert (len(train), "too few different prompts" in summary.notes[0]) == (len(prompts), True)


def test_the_summary_gives_the_share_of_replies_that_must_be_exact(tmp_path):
    replies = ["billing", '{"a": 1}', "It is on its way to you now.", "Sorry, I do not know."]
    assert prepared(tmp_path, [{"prompt": "Q", "output": reply} for reply in replies])[0].exact_share == 0.5
    assert prepared(tmp_path, [{"text": "Q", "label": reply} for reply in replies])[0].exact_share == 1


def test_bad_rows_stop_the_work_unless_skipped(tmp_path):
    records = [*numbered(3), {"prompt": "Q", "completion": ""}, {"prompt": "\0"}]
    with pytest.raises(InputError, match=r"(?s)2 of 5 rows.*skip_bad_rows.*chats.jsonl, row 4.*row 5"):
        prepared(tmp_path, records)
    summary, _, _ = prepared(tmp_path, records, skip_bad_rows=True)
    assert (summary.rows, summary.rejected, summary.train_rows + summary.held_out_rows) == (5, 2, 3)
    rejects = [json.loads(line) for line in (tmp_path / "out" / "rejects.jsonl").read_text().splitlines()]
    assert [(reject["row"], reject["record"]) for reject in rejects] == [(4, records[3]), (5, records[4])]
    with pytest.raises(InputError, match="No row"):
        prepared(tmp_path, records[3:], skip_bad_rows=True)


def test_files_of_one_kind_are_joined_and_of_two_kinds_refused(tmp_path):
    files = {
        "a.csv": save(tmp_path, "a", as_csv([{"instruction": "x" * 999, "output": "A"}])),
        "b.jsonl": save(tmp_path, "b", as_jsonl(numbered(1))),
    }
    summary = prepare(files, DatasetConfig(held_out=0), tmp_path / "out", SILENT)
    assert (summary.kind, summary.layout) == ("chat", "alpaca, prompt_completion")
    assert summary.preview == [
        {"prompt": "x" * 299 + "…", "reply": "A", "turns": "2"},
        {"prompt": "Q0", "reply": "A", "turns": "2"},
    ]
    files["c.csv"] = save(tmp_path, "c", "text\nOnce\n")
    with pytest.raises(InputError, match=r"c\.csv holds text rows, but a\.csv holds chat"):
        prepare(files, DatasetConfig(), tmp_path / "out", SILENT)


def test_a_check_can_stop_early(tmp_path):
    path = save(tmp_path, "a.jsonl", as_jsonl([*numbered(5), {}]))
    assert [
        (report.rows, report.bad_rows) for report in (check(path, DatasetConfig(), n) for n in (5, None))
    ] == [
        (5, 0),
        (6, 1),
    ]


@pytest.mark.parametrize(
    ("name", "layout", "rows"),
    [
        ("fastchat_dummy_conversation.json", "sharegpt", 500),
        ("oaast_sft_zh.json", "alpaca", 689),
        ("oaast_rm_zh.json", "ranked", 775),
        ("azure_stock_train_messages.jsonl", "openai", 96),
        ("llmbar_natural.json", "comparison", 100),
    ],
)
def test_public_files_load_whole(shared_data, tmp_path, name, layout, rows):
    summary = prepare({name: shared_data / name}, DatasetConfig(), tmp_path, SILENT)
    assert (summary.layout, summary.rows, summary.rejected) == (layout, rows, 0)
    assert summary.train_rows + summary.held_out_rows >= rows
