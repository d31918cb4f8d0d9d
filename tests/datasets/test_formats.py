"""Each service's and trainer's own format, and what a turn may carry."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.prepare import prepare
from modelyard.datasets.rows import as_line
from modelyard.store.sources.datasets import data_files
from tests.datasets.formats import (
    BAD,
    BAD_TEXT,
    BRIEF,
    CHAT,
    FORMATS,
    GOOD,
    GOOD_TEXT,
    HULL,
    PAIR,
    Q_TEXT,
    REASONED,
    SCHEMA,
    TIDE,
    TOOLS,
    Q,
    call,
    corrected,
    tool,
)
from tests.datasets.samples import as_csv, as_jsonl, as_parquet, assistant, read, save, user

CASES = Path(__file__).with_name("cases")


def read_one(folder, record, **config):
    return read(save(folder, "a.jsonl", as_jsonl([record])), **config)


def lines_of(name):
    return [{"text": line} for line in (CASES / name).read_text().splitlines()]


MOON = TIDE | {"name": "moon", "parameters": SCHEMA | {"properties": {"day": {"type": "string"}}}}
RIGHT = {
    "bedrock.jsonl": [BRIEF],
    "gemini.jsonl": [BRIEF],
    "message-tree.jsonl": [PAIR],
    "parts-with-value.jsonl": [CHAT],
    "prose.txt": lines_of("prose.txt"),
    "prose-with-commas.txt": lines_of("prose-with-commas.txt"),
    "reasoning.jsonl": [
        {"messages": [user(question), assistant("42") | {"reasoning_content": reasoning}]}
        for question, reasoning in [
            ("What is 17 + 25?", "17 + 20 is 37, and 5 more is 42."),
            ("What is 6 x 7?", "Six sevens are 42."),
        ]
    ],
    "thumbs.json": [
        {"prompt": [Q], "completion": [assistant("Never.")], "label": False},
        {"prompt": [user("When is the lamp lit?")], "completion": [assistant("At dusk.")], "label": True},
    ],
    "tool-call-args.jsonl": [
        {"messages": [user("Tide?"), call(id="c1"), tool("noon", tool_call_id="c1"), assistant("Noon.")]}
    ],
    "tool-calls.parquet": [
        {"messages": [user("Tide at Hull?"), call()], "tools": TOOLS},
        {
            "messages": [user("Moon on Friday?"), call("moon", {"day": "Friday"})],
            "tools": [{"type": "function", "function": MOON}],
        },
    ],
    "transcript-prompt.jsonl": [PAIR | {"prompt": [user("Hi"), assistant("Hello."), Q]}],
    "weight-zero.jsonl": [corrected("Never.")],
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_file_gives_what_it_means(name):
    assert read(CASES / name)[1:] == (RIGHT[name], [])


def test_a_turn_is_context_only_however_that_is_marked():
    _, rows, [problem] = read(CASES / "do-not-train.jsonl")
    assert rows == [corrected("WRONG ANSWER")] * 4
    assert (problem.row, "'weight' is -1" in problem.message) == (5, True)


def test_a_row_whose_picture_is_missing_is_bad():
    _, rows, [problem] = read(CASES / "image.jsonl")
    assert (rows, "'lamp.jpg' is missing" in problem.message) == ([], True)


@pytest.mark.parametrize("name", FORMATS)
def test_a_documented_format_loads_with_nothing_left_over_and_converts_to_itself(tmp_path, name):
    record, row = FORMATS[name]
    reader, rows, problems = read_one(tmp_path, record)
    assert (rows, problems, reader.notes) == ([row], [], [])
    assert read(save(tmp_path, "b.jsonl", as_line(row)))[1] == [row]


SPANS = [
    {"begin_offset": 0, "end_offset": 1, "train": False},
    {"begin_offset": 2, "end_offset": 7, "train": True},
]
NOTED = [
    ({"messages": [Q | {"mood": "calm", "id": 7}, GOOD]}, CHAT, "keys inside its turns are not used: mood."),
    ({"messages": [Q, GOOD | {"text": "Other"}]}, CHAT, "not used: text."),
    (
        {"messages": [Q, assistant([{"type": "text", "text": GOOD_TEXT, "lang": "en"}])]},
        CHAT,
        "not used: lang.",
    ),
    (
        {"messages": [Q, {"role": "assistant", "tool_call": {"name": "tide", "params": HULL}}]},
        {"messages": [Q, call(arguments={})]},
        "not used: params.",
    ),
    (CHAT | {"response": "Other"}, CHAT, "columns are not used: response."),
    (CHAT | {"up": 17, "rating": 1, "image": "lamp.jpg"}, CHAT, "columns are not used: up, rating, image."),
    ({"messages": [Q | {"train": True}, GOOD]}, CHAT, "Only the assistant's turns are trained"),
    (
        {"messages": [Q, BAD | {"train_detail": SPANS}, Q, GOOD]},
        {"messages": [Q, BAD | {"weight": 0}, Q, GOOD]},
        "all of that turn is context only",
    ),
    (
        {"chosen": f"{Q_TEXT} {GOOD_TEXT}", "rejected": f"{Q_TEXT} {BAD_TEXT}"},
        PAIR,
        "both replies start with",
    ),
    (
        {"prompt": Q_TEXT, "completions": ["Look.", "Never."], "labels": [True, False]},
        {"prompt": [Q], "completion": [assistant("Look.\nNever.")], "label": False},
        "only if every step is",
    ),
    (
        {
            "segments": [
                {"label": False, "text": Q_TEXT},
                {"label": True, "text": "At "},
                {"label": True, "text": "noon."},
            ]
        },
        CHAT,
        "get the chat template",
    ),
]


@pytest.mark.parametrize(("record", "row", "note"), NOTED)
def test_what_is_not_trained_as_written_is_noted(tmp_path, record, row, note):
    reader, rows, _ = read_one(tmp_path, record)
    assert rows == [row]
    assert [note in each for each in reader.notes] == [True]


def test_a_column_that_first_appears_far_into_a_file_is_noted(tmp_path):
    reader, _, _ = read(save(tmp_path, "a.jsonl", as_jsonl([CHAT] * 60 + [CHAT | {"sytem": "Be brief."}])))
    assert reader.notes == ["a.jsonl: these columns are not used: sytem."]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": [Q, GOOD | {"loss_weight": 0.5}]}, "either trained or context only"),
        ({"messages": [Q, GOOD | {"masked": True}]}, "every reply is context only"),
        (PAIR | {"chosen": [GOOD | {"train": "no"}]}, "every reply is context only"),
        ({"messages": [Q | {"images": ["aGk="]}, GOOD]}, "'aGk=' is missing"),
        ({"messages": [user([{"image": {"format": "png"}}]), GOOD]}, "has no path, URL or bytes"),
        ({"contents": [{"role": "user", "parts": [{"fileData": {"fileUri": "a"}}]}, GOOD]}, "'fileData'"),
        ({"instruction": "<audio>Who?", "output": "Ann", "audio": "a.wav"}, "'audio', but"),
        ({"frage": "When?", "chosen": "At noon.", "rejected": "At dusk."}, "no prompt"),
    ],
)
def test_what_cannot_be_trained_is_a_bad_row(tmp_path, record, message):
    _, rows, [problem] = read_one(tmp_path, record)
    assert (rows, message in problem.message) == ([], True)


def test_the_arenas_table_gives_the_winners_conversation(tmp_path):
    def battle(winner, prompts, a, b):
        cells = {"prompt": prompts, "response_a": a, "response_b": b}
        one_hot = {f"winner_{side}": int(side == winner) for side in ("model_a", "model_b", "tie")}
        return {key: json.dumps(value) for key, value in cells.items()} | one_hot

    battles = [
        battle("model_b", [Q_TEXT], [BAD_TEXT], [GOOD_TEXT]),
        battle("tie", [Q_TEXT], [BAD_TEXT], [GOOD_TEXT]),
        battle("model_a", ["Hi", Q_TEXT], ["Hello.", GOOD_TEXT], ["Hello.", BAD_TEXT]),
        battle("model_a", [Q_TEXT], [GOOD_TEXT], [None]),
    ]
    _, rows, [problem] = read(save(tmp_path, "a.csv", as_csv(battles)))
    assert rows == [PAIR, PAIR | {"prompt": [user("Hi"), assistant("Hello."), Q]}]
    assert (problem.row, "says nothing" in problem.message) == (4, True)


def message(id, turn, rank=None, deleted=False):
    role = turn["role"].replace("user", "prompter")
    ids = {"message_tree_id": id[0], "message_id": id, "parent_id": id[:-1] or None}
    return ids | {"role": role, "text": turn["content"], "rank": rank, "deleted": deleted}


MESSAGES = [
    message("a", user("Hi")),
    message("a1", assistant("Go away."), 1),
    message("a2", assistant("Hello."), 0),
    message("a21", Q),
    message("a211", BAD, 1),
    message("a212", GOOD, 0),
    message("a2121", user("Thanks.")),
    message("a213", assistant("Spam"), 2, deleted=True),
    message("b", Q),
    message("b1", GOOD),
]


@pytest.mark.parametrize("write", [as_jsonl, as_csv, as_parquet])
def test_a_row_for_each_message_of_a_tree_gives_its_pairs_or_its_best_thread(tmp_path, write):
    path, greeting = save(tmp_path, "messages", write(MESSAGES)), [user("Hi"), assistant("Hello.")]
    reader, rows, _ = read(path)
    first = {"prompt": greeting[:1], "chosen": greeting[1:], "rejected": [assistant("Go away.")]}
    assert rows == [first, PAIR | {"prompt": [*greeting, Q]}]
    assert "1 rows give no pair" in reader.notes[0]
    assert read(path, layout="openai")[1] == [{"messages": [*greeting, Q, GOOD]}, CHAT]


def test_a_tree_whose_messages_are_scattered_is_a_bad_row(tmp_path):
    _, _, [problem] = read(
        save(tmp_path, "a.jsonl", as_jsonl([*MESSAGES[:3], *MESSAGES[8:], *MESSAGES[3:8]]))
    )
    assert "Keep each tree's rows together" in problem.message


@pytest.mark.parametrize(
    "text",
    ["Content\nFog comes.", 'Hello, human\n"Who, me?" he said', "\tIndented\n\tand again", "One line"],
)
def test_prose_is_not_taken_for_a_table(tmp_path, text):
    rows = [{"text": line} for line in text.split("\n")]
    assert read(save(tmp_path, "a.txt", text + "\n\n"))[1] == rows
    assert read(save(tmp_path, "book", text), layout="text")[1] == rows


def test_a_table_named_txt_is_still_a_table(tmp_path):
    assert read(save(tmp_path, "a.txt", f"Title\nprompt\tcompletion\n{Q_TEXT}\t{GOOD_TEXT}\n"))[1] == [CHAT]
    for content in ("text\nFog\n", "id,text\n1,Fog\n"):
        assert read(save(tmp_path, "a.txt", content))[1] == [{"text": "Fog"}]
    with pytest.raises(InputError, match="'frage', 'antwort'"):
        read(save(tmp_path, "a.txt", "Frage\tAntwort\na\tb\n"))


def test_lines_above_the_header_of_one_column_are_noted(tmp_path):
    reader, _, _ = read(save(tmp_path, "a.csv", (CASES / "prose.txt").read_text()))
    assert "line 3 is taken for the header" in reader.notes[0]


def test_a_folders_text_files_are_data_only_where_it_has_no_other(tmp_path):
    book, _ = (save(tmp_path, name, "Fog") for name in ("book.txt", "README.txt"))
    assert data_files(tmp_path) == [book]
    chats = save(tmp_path, "chats.jsonl", as_jsonl([CHAT]))
    assert data_files(tmp_path) == [chats]


def test_the_summary_counts_rows_whose_trained_turns_reason(tmp_path):
    masked = {"messages": [Q, BAD | {"reasoning_content": "Guess.", "weight": 0}, Q, GOOD]}
    inline = {"messages": [Q, assistant("<think>Look.</think>Noon.")]}
    files = {"a": save(tmp_path, "a", as_jsonl([masked, CHAT, REASONED, inline]))}
    summary = prepare(files, DatasetConfig(held_out=0), tmp_path / "out", SILENT)
    assert (summary.reasoning_rows, summary.preview[0]["reply"]) == (2, GOOD_TEXT)


def with_each_value_replaced(value, other):
    yield other
    if isinstance(value, dict):
        for key, item in value.items():
            yield {name: kept for name, kept in value.items() if name != key}
            yield from (value | {key: changed} for changed in with_each_value_replaced(item, other))
    elif isinstance(value, list):
        for at, item in enumerate(value):
            yield from (
                [*value[:at], changed, *value[at + 1 :]] for changed in with_each_value_replaced(item, other)
            )


TREE = json.loads((CASES / "message-tree.jsonl").read_text())
RECORDS = [
    *(record for record, _ in FORMATS.values()),
    *(record for record, _, _ in NOTED),
    TREE,
]
keys = st.sampled_from(
    ["role", "content", "type", "text", "parts", "name", "function", "weight", "replies", "json"]
)
anything = st.recursive(
    st.sampled_from(
        [None, True, 0, -1.5, 10**400, "", "user", "tool_call", "[]", "[1", "{}", "<think></think>", Q]
    ),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=4,
)


@settings(max_examples=40)
@given(st.sampled_from(RECORDS), anything)
def test_any_value_in_any_place_gives_rows_or_a_problem(tmp_path_factory, record, other):
    folder, changed = tmp_path_factory.getbasetemp(), list(with_each_value_replaced(record, other))
    reader, rows, _ = read(save(folder, "a.jsonl", as_jsonl([record] * 50 + changed)))
    assert reader.records == 50 + len(changed)
    if rows:  # whatever comes out is a good row in its turn
        assert read(save(folder, "b.jsonl", b"".join(sorted(set(map(as_line, rows))))))[2] == []
