"""Files that could be read without an error and still train the wrong thing, through the command line."""

import json
import random
from pathlib import Path

import pytest
from typer.testing import CliRunner

from modelyard.core.errors import InputError
from orchestration.cli.app import build
from tests.datasets.samples import as_csv, as_jsonl, assistant, save, system, user

CASES = Path(__file__).with_name("cases")
APP = build()


def run(*arguments):
    return CliRunner().invoke(APP, list(map(str, arguments)))


def converted(path, *options):
    result = run("dataset", "convert", path, *options)
    assert result.exit_code == 0, (result.exception, result.stderr)
    return list(map(json.loads, result.stdout.splitlines()))


def checked(path, *options):
    return json.loads(run("dataset", "check", path, "--json", *options).stdout)


def refusal(*arguments):
    result = run(*arguments)
    assert isinstance(result.exception, InputError), result.output
    return f"{result.stderr}{result.exception}"


def chat(prompt, reply):
    return {"messages": [user(prompt), assistant(reply)]}


def calling(*skus, text="", **fields):
    functions = ({"name": "stock", "arguments": json.dumps({"sku": sku})} for sku in skus)
    return assistant(text) | {
        "tool_calls": [{**fields, "type": "function", "function": f} for f in functions]
    }


def result(text):
    return {"role": "tool", "content": text}


ASKED, BILLING = user("Is A1 in stock?"), chat("I was charged twice", "billing")
STOCK = {"name": "stock", "parameters": {"type": "object", "properties": {"sku": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": STOCK}]
DESCRIBED = {
    "name": "stock",
    "description": "Counts an item.",
    "parameters": {
        "type": "object",
        "properties": {"sku": {"description": "The item.", "type": "string"}},
        "required": ["sku"],
    },
}
LETTER = "\n\nAnswer with only the letter of the right choice."
RIGHT = {
    "text_label.csv": [BILLING, chat("My parcel is lost", "shipping"), chat("I cannot sign in", "login")],
    "split_column.jsonl": [chat(f"Question {n}", f"Answer {n}") for n in (0, 1)],
    "request_response_log.jsonl": [BILLING],
    "twice_encoded_arguments.jsonl": [{"messages": [ASKED, calling("A1", id="c1")], "tools": TOOLS}],
    "call_turns_in_a_row.jsonl": [
        {
            "messages": [
                *(user("Are A1 and B2 in stock?"), calling("A1", "B2")),
                *(result("3"), result("0"), assistant("Only A1.")),
            ],
            "tools": TOOLS,
        }
    ],
    "text_then_call.jsonl": [
        {
            "messages": [user("text-and-call: is A1 in stock?"), calling("A1", text="I will look.", id="c1")],
            "tools": TOOLS,
        }
    ],
    "tagged_calls.jsonl": [
        {
            "messages": [
                *(system("Call these when needed."), ASKED, calling("A1")),
                *(result('{"count": 3}'), assistant("Yes, three.")),
            ],
            "tools": TOOLS,
        }
    ],
    "xlam_rows.jsonl": [
        {"messages": [ASKED, calling("A1")], "tools": [{"type": "function", "function": DESCRIBED}]}
    ],
    "system_blocks.jsonl": [{"messages": [system("Be brief."), ASKED, assistant("Yes.")]}],
    "nested_inputs.jsonl": [BILLING],
    "annotation_export.json": [BILLING],
    "choices.csv": [chat("Which of these is a fruit?\n\nA. leek\nB. pear\nC. kale" + LETTER, "B")],
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_file_gives_what_it_means_and_converts_to_itself(tmp_path, name):
    assert converted(CASES / name) == RIGHT[name]
    assert converted(save(tmp_path, "again.jsonl", as_jsonl(RIGHT[name]))) == RIGHT[name]


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("nested_inputs.jsonl", ["prompt=inputs.question"]),
        ("nested_inputs.jsonl", ["prompt=Inputs.Question", "completion=outputs.answer"]),
        ("annotation_export.json", ["prompt=data.text"]),
        ("annotation_export.json", ["text=data.text", "label=annotations.0.result.0.value.choices"]),
        ("annotation_export.json", ["completion=annotations[0].result[0].value.choices[0]"]),
        ("xlam_rows.jsonl", ["prompt=query", "completion=answers"]),
        ("request_response_log.jsonl", ["prompt=input", "completion=output.choices.0.message.content"]),
        ("choices.csv", ["completion=answer"]),
    ],
)
def test_named_columns_reach_nested_keys_and_change_nothing_else(name, columns):
    assert converted(CASES / name, *(f"--column={column}" for column in columns)) == RIGHT[name]


def test_a_path_that_leads_nowhere_names_the_keys_that_are_there():
    message = refusal("dataset", "check", CASES / "nested_inputs.jsonl", "--column=prompt=inputs.qestion")
    assert "Did you mean 'inputs.question'" in message


def completion(message, finish_reason="stop"):
    return {"object": "chat.completion", "choices": [{"message": message, "finish_reason": finish_reason}]}


def annotated(*labels):
    results = ({"type": "choices", "from_name": "topic", "value": {"choices": [label]}} for label in labels)
    return {"data": {"text": "Q"}, "annotations": [{"result": [each]} for each in results]}


QA = chat("Q", "A")
CALL = {"name": "stock", "arguments": {"sku": "A1"}}
TAGGED = f"<tool_call>\n{json.dumps(CALL)}\n</tool_call>"


@pytest.mark.parametrize(
    ("record", "row"),
    [
        ({"text": "Q", "category": "A"}, QA),
        ({"Sentence": "Q", "Label": 0, "idx": 7}, chat("Q", "0")),
        ({"text": "Q", "label": 3, "label_text": "A"}, QA),
        ({"question": "Q", "intent": "A"}, QA),
        ({"text": "Q", "response": "A"}, QA),
        ({"text": "Q", "summary": "A"}, QA),
        ({"text": "Q", "url": "http://localhost/", "timestamp": "2024", "meta": {"a": 1}}, {"text": "Q"}),
        ({"question": "Q", "answers": ["A", "A"]}, QA),
        ({"question": "Q", "answers": {"text": ["A"], "answer_start": [0]}}, QA),
        ({"input": "Q", "ideal": "A"}, QA),
        ({"input": "Q", "output": {"value": 3, "unit": "kg"}}, None),
        ({"input": "Q", "output": {"city": "Hull"}}, chat("Q", '{"city": "Hull"}')),
        ({"input": "Q", "output": json.dumps(CALL)}, chat("Q", json.dumps(CALL))),
        (
            {"question": "Q", "A": "x", "B": "y", "C": "z", "answer": "C"},
            chat("Q\n\nA. x\nB. y\nC. z" + LETTER, "C"),
        ),
        ({"question": "Q", "options": ["x", "y"], "answer": "y"}, chat("Q\n\nA. x\nB. y" + LETTER, "B")),
        ({"question": "Q", "options": ["x", "y"], "answer": 2}, None),
        ({"question": "Q", "options": ["1", "2"], "answer": "1"}, None),
        (annotated("A", "A"), QA),
        (annotated("A", "B"), None),
        (
            {
                "request": {
                    "system": "S",
                    "messages": [user("Hi"), assistant("Hello."), ASKED],
                    "tools": TOOLS,
                },
                "response": completion(calling("A1"), "tool_calls"),
            },
            {
                "messages": [
                    system("S"),
                    user("Hi"),
                    assistant("Hello.") | {"weight": 0},
                    ASKED,
                    calling("A1"),
                ],
                "tools": TOOLS,
            },
        ),
        (
            {
                "messages": [
                    *(system(f"<tools>\n{json.dumps(TOOLS[0])}\n</tools>"), ASKED, assistant(TAGGED * 2)),
                    *(user("<tool_response>3</tool_response>\n" * 2), assistant("Yes.")),
                ]
            },
            {
                "messages": [ASKED, calling("A1", "A1"), result("3"), result("3"), assistant("Yes.")],
                "tools": TOOLS,
            },
        ),
        (
            {"prompt": [ASKED], "chosen": TAGGED, "rejected": "No.", "tools": TOOLS},
            {"prompt": [ASKED], "chosen": [calling("A1")], "rejected": [assistant("No.")], "tools": TOOLS},
        ),
        ({"messages": [ASKED, assistant("") | {"function_call": CALL | {"arguments": "[1]"}}]}, None),
    ],
)
def test_others_of_each_kind_are_read_rightly_or_are_bad(tmp_path, record, row):
    path = save(tmp_path, "a.jsonl", as_jsonl([record]))
    assert converted(path, "--skip-bad-rows") == ([row] if row else [])


@pytest.mark.parametrize(
    ("name", "rows"),
    [("banking77_train.csv", 10003), ("banking77_test.csv", 3080), ("snips_test.jsonl", 700)],
)
def test_public_tables_of_labels_are_classification(shared_data, name, rows):
    report = checked(shared_data / name)
    assert [report[key] for key in ("layout", "kind", "rows", "bad_rows")] == [
        "classification",
        "chat",
        rows,
        0,
    ]


def test_text_beside_a_column_that_may_be_its_label_is_not_taken_for_plain_text(tmp_path):
    path = save(tmp_path, "a.csv", "id,text,people,hosted\n1,Q,B,A\n")
    assert "--column label=people" in refusal("dataset", "check", path)
    assert converted(path, "--column=label=hosted") == [QA]
    assert converted(path, "--layout=text") == converted(path, "--column=text=text") == [{"text": "Q"}]


def test_a_list_of_answers_is_not_taken_for_a_ranking_unless_that_is_said():
    path = CASES / "several_right_answers.jsonl"
    message = refusal("dataset", "convert", path)
    assert ("layout: ranked" in message, "completion: answer.0" in message) == (True, True)
    assert converted(path, "--column=completion=answer.0") == [chat("say: Oslo", "Oslo")]
    assert converted(path, "--layout=ranked")[0]["rejected"] == [assistant("Christiania")]


def test_a_models_reply_beside_the_expected_one_is_not_trained_unasked():
    path = CASES / "response_beside_expected.csv"
    assert "both 'response' and 'expected_answer'" in refusal("dataset", "convert", path)


def test_test_rows_are_left_out_with_a_count_unless_there_are_no_others(tmp_path):
    assert "2 rows are left out" in checked(CASES / "split_column.jsonl")["notes"][0]
    marks = [{"Split": "validation"}, {"metadata": {"dataset_split": ["base", "test"]}}]
    tests = save(tmp_path, "a.jsonl", as_jsonl([BILLING | mark for mark in marks]))
    assert converted(tests) == [BILLING] * 2
    save(tmp_path, "b.jsonl", as_jsonl([QA]))
    assert converted(tmp_path) == [QA]


def test_a_value_that_only_mentions_a_test_marks_no_row(tmp_path):
    values = ("cards", "blood test", "dev tools", "test set", "validation_matched")
    rows = save(tmp_path, "a.jsonl", as_jsonl([chat(value, "Yes") | {"set": value} for value in values]))
    assert converted(rows) == [chat(value, "Yes") for value in values[:3]]


def test_a_file_named_test_is_left_out_though_none_is_named_train(tmp_path):
    for name, row in {"chats.jsonl": QA, "blood_test.jsonl": QA, "test.jsonl": BILLING}.items():
        save(tmp_path, name, as_jsonl([row]))
    assert converted(tmp_path) == [QA] * 2


def test_a_logged_reply_that_failed_or_was_cut_is_left_out_with_a_count(tmp_path):
    responses = [
        *(completion(assistant("A"), reason) for reason in ("stop", "length", "content_filter")),
        {"type": "message", "role": "assistant", "content": "Half a", "stop_reason": "max_tokens"},
        {"error": {"message": "Slow down."}},
    ]
    request = json.dumps({"model": "m", "messages": [user("Q")]})
    path = save(
        tmp_path, "a.csv", as_csv([{"request": request, "response": json.dumps(r)} for r in responses])
    )
    assert converted(path) == [QA]
    assert "4 rows are left out" in checked(path)["notes"][0]


@pytest.mark.parametrize(
    "text",
    [
        *("Un café, s'il vous plaît", "I don\u2019t know the fee", "voilà", "Zażółć gęślą jaźń", "Thanks 😀"),
        *("布洛芬的区别是什么", "日本の首都はどこですか", "Привет", "ما هي عاصمة بلدك", "מה בירת המדינה שלך"),
    ],
)
def test_utf8_with_a_damaged_byte_is_refused_or_loses_only_that_row(tmp_path, text):
    whole, chance = as_csv([{"text": text}] * 5).encode(), random.Random(0)
    for stray in (b"\xff", b"\xe9", b"\x92", b"\xc3"):
        at = chance.randrange(len("text\n"), len(whole))
        path = save(tmp_path, "a.csv", whole[:at] + stray + whole[at:])
        assert "a.csv is not valid UTF-8" in refusal("dataset", "convert", path, "--skip-bad-rows")
        assert converted(path, "--skip-bad-rows", "--encoding=utf-8") == [{"text": text}] * 4


def test_another_encoding_is_read_once_it_is_named(tmp_path):
    path = save(tmp_path, "a.csv", "text\n布洛芬的区别是什么\n".encode("gbk"))
    assert "--encoding gb18030" in refusal("dataset", "convert", path)
    assert converted(path, "--encoding=gb18030") == [{"text": "布洛芬的区别是什么"}]


@pytest.mark.parametrize(
    ("spec", "named"),
    [
        (
            (CASES / "no_break_space.yaml").read_text("utf-8"),
            "line 1: column 6 holds U+00A0 (no-break space)",
        ),
        ("name: a\ntraining:\n\u3000epochs: 2\n", "line 3: column 1 holds U+3000 (ideographic space)"),
        ("name: a\ndataset: chats.csv\u200b\n", "line 2: column 19 holds U+200B (zero width space)"),
        ("name: a\ndataset\uff1a a.csv\n", "line 2: column 8 holds U+FF1A (fullwidth colon)"),
    ],
)
def test_a_character_in_a_spec_that_only_looks_like_yaml_is_named(tmp_path, spec, named):
    assert named in refusal("submit", save(tmp_path, "a.yaml", spec))
