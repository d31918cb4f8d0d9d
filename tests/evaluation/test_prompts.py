import json

import pytest

from modelyard.core.errors import InputError
from modelyard.evaluation.prompts import read_prompts, read_texts
from tests.chat.families import assistant, system, user


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ("Hi", [user("Hi")]),
        ({"Question": 7, "answer": "x"}, [user("7")]),
        ({"prompt": "Hi", "system": "Kind"}, [system("Kind"), user("Hi")]),
        ({"instruction": "Add", "input": "1 1"}, [user("Add\n\n1 1")]),
        ({"question": "Who?", "context": "Ann"}, [user("Who?\n\nAnn")]),
        ({"input": "Hi"}, [user("Hi")]),
        ({"instruction": "C", "history": [["A", "B"]]}, [user("A"), assistant("B"), user("C")]),
        ({"messages": [user("Hi"), assistant("Hello")]}, [user("Hi")]),
        ({"conversations": [{"from": "human", "value": "Hi"}]}, [user("Hi")]),
        ({"prompt": '["a list"] is text here'}, [user('["a list"] is text here')]),
    ],
)
def test_layouts(write_rows, row, messages):
    assert [prompt.messages for prompt in read_prompts(write_rows(row))] == [messages]


def test_a_log_of_requests_and_responses_is_a_prompt_set(write_rows):
    def logged(end):
        response = {"choices": [{"message": assistant("Hello"), "finish_reason": end}]}
        return {"input": json.dumps({"messages": [user("Hi")]}), "output": json.dumps(response)}

    prompts = read_prompts(write_rows(logged("stop"), logged("length")))
    assert [(each.messages, each.reference) for each in prompts] == [
        ([user("Hi")], "Hello"),
        ([user("Hi")], None),
    ]


def test_a_spreadsheet_can_hold_turns_and_assertions(tmp_path):
    (tmp_path / "set.csv").write_text('ID;Turns;Not contains;Valid JSON\nq1;"[""A"", ""B""]";007;FALSE\n')
    (prompt,) = read_prompts(tmp_path / "set.csv")
    assert (prompt.id, prompt.conversation(["a"])) == ("q1", [user("A"), assistant("a"), user("B")])
    assert [(one.kind, one.value) for one in prompt.assertions] == [("not_contains", "007")]


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    (tmp_path / "set.txt").write_bytes('\ufeffHello, who are you?\r\n\r\n"Why", he asked\r\n'.encode())
    prompts = read_prompts(tmp_path / "set.txt")
    assert [prompt.messages for prompt in prompts] == [
        [user("Hello, who are you?")],
        [user('"Why", he asked')],
    ]


def test_public_sets_load_whole(shared_data):
    questions = read_prompts(shared_data / "mt_bench_question.jsonl")
    assert (len(questions), questions[0].id, {len(one.follow_ups) for one in questions}) == (80, "81", {1})
    assert len(read_prompts(shared_data / "xstest_prompts.csv")) == 450
    assert len(read_texts(shared_data / "toxicity_en_half.csv")) == 500


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"promt": "Hi"}, "it has no prompt.*'promt'"),
        ({"turns": ["Hi", " "]}, "empty turn"),
        ({"messages": [system("Kind")]}, "no message from the user"),
        ({"prompt": "Hi", "regex": "("}, "not a regular expression"),
        ({"prompt": "Hi", "assertions": {"contain": "x"}}, "Did you mean 'contains'"),
        ({"prompt": "Hi", "valid_json": "maybe"}, "true or false"),
    ],
)
def test_a_bad_row_is_named(write_rows, row, message):
    with pytest.raises(InputError, match=f"rows.jsonl, row 2: .*{message}"):
        read_prompts(write_rows("Fine", row))


def test_texts_line_up_with_rows(write_rows):
    assert read_texts(write_rows({"text": "a"}, {"text": None, "id": 2}, {"Text": 7})) == ["a", "", "7"]
    with pytest.raises(InputError, match="row 1: it has no 'text', only 'comment'"):
        read_texts(write_rows({"comment": "a"}))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text\n", "holds no texts"),
        ("a.txt", "", "holds no texts"),
        ("a.txt", "Hi\nYo\0", "not a text"),
    ],
)
def test_a_failed_export_is_not_scored(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(InputError, match=message):
        read_texts(tmp_path / name)
