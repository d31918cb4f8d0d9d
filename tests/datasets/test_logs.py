"""Logs of calls to a model, as datasets and as test sets. The samples are model-written in each tool's shape."""

import csv
import json
import random
from contextlib import suppress

import pytest

from modelyard.control.intake import submit
from modelyard.core.documents import Document
from modelyard.core.errors import InputError
from modelyard.datasets.config import DatasetConfig
from modelyard.datasets.reading import check
from modelyard.evaluation.prompts import read_prompts
from modelyard.store.manifest import files_in
from tests.commands import run, run_json

SCHEMA = {"type": "object", "properties": {"id": {"type": "integer"}}}
FUNCTION = {"name": "track", "parameters": SCHEMA}
TOOLS = [{"type": "function", "function": FUNCTION}]
SYSTEM, RESULT, ARGUMENTS = "Be brief.", "in Oslo", '{"id": 7}'
CALL = {"id": "c1", "type": "function", "function": {"name": "track", "arguments": ARGUMENTS}}


def turns(question):
    """Every format logs this same request: a question, the model's call, and the tool's result."""
    return [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": RESULT, "tool_call_id": "c1"},
    ]


def body(question):
    return {"model": "m", "messages": turns(question), "tools": TOOLS}


def completion(reply, end="stop", **fields):
    message = {"role": "assistant", "content": reply, "refusal": None} | fields
    return {"object": "chat.completion", "choices": [{"message": message, "finish_reason": end}]}


def responses_items(question):
    return [
        {"role": "user", "content": [{"type": "input_text", "text": question}]},
        {"type": "reasoning", "id": "rs_1", "summary": []},
        {"type": "function_call", "call_id": "c1", "name": "track", "arguments": ARGUMENTS},
        {"type": "function_call_output", "call_id": "c1", "output": RESULT},
    ]


def responses_output(reply, status="completed"):
    content = [{"type": "output_text", "text": reply, "annotations": []}]
    message = {"type": "message", "role": "assistant", "status": status, "content": content}
    return [{"type": "reasoning", "summary": []}, message]


# Each of these gives the records of one call. `cut` makes its reply one that did not end by itself.


def chat_log(question, reply, cut):
    return [{"request": body(question), "response": completion(reply, "length" if cut else "stop")}]


def refusal_log(question, reply, cut):
    return [{"request": body(question), "response": completion(None, refusal=reply) if cut else reply}]


def responses_log(question, reply, cut):
    tools = [{"type": "function", **FUNCTION}]
    request = {"model": "m", "instructions": SYSTEM, "input": responses_items(question), "tools": tools}
    status = "incomplete" if cut else "completed"
    response = {"object": "response", "status": status, "error": None, "output": responses_output(reply)}
    return [{"request": request, "response": response}]


def anthropic_log(question, reply, cut):
    messages = [
        {"role": "user", "content": question},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "c1", "name": "track", "input": {"id": 7}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": RESULT}]},
    ]
    tools = [{"name": "track", "input_schema": SCHEMA}]
    request = {"system": [{"type": "text", "text": SYSTEM}], "messages": messages, "tools": tools}
    response = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": reply}]}
    return [{"request": request, "response": response | {"stop_reason": "max_tokens" if cut else "end_turn"}}]


def batch(question, reply, cut):
    id, response = f"request-{len(question)}", {"status_code": 200, "body": completion(reply)}
    outcome = (
        {"response": None, "error": {"code": "batch_expired"}}
        if cut
        else {"response": response, "error": None}
    )
    request = {"custom_id": id, "method": "POST", "url": "/v1/chat/completions", "body": body(question)}
    return [{"id": "batch_req_1", "custom_id": id, **outcome}, request]


def langfuse(question, reply, cut):
    step = {
        "id": "o1",
        "traceId": "t1",
        "type": "SPAN",
        "level": "DEFAULT",
        "input": question,
        "output": reply,
    }
    generation = {
        "type": "GENERATION",
        "input": {"tools": TOOLS, "messages": turns(question)},
        "output": {"role": "assistant", "content": reply},
        "modelParameters": {"max_tokens": 50},
        "usageDetails": {"input": 90, "output": 50 if cut else 4},
    }
    return [step, step | generation]


def langfuse_trace(question, reply, cut):
    return [{"trace": {"id": "t1"}, "observations": langfuse(question, reply, cut)}]


def langfuse_bucket_with_langchain(question, reply, cut):
    asked = [*turns(question), {"role": "tool", "content": TOOLS[0]}]
    asked[2] = asked[2] | {
        "tool_calls": [{"name": "track", "args": {"id": 7}, "id": "c1", "type": "tool_call"}]
    }
    fields = {"id": "o1", "trace_id": "t1", "type": "GENERATION", "level": "ERROR" if cut else "DEFAULT"}
    return [fields | {"input": json.dumps(asked), "output": reply}]


def langfuse_with_responses(question, reply, cut):
    asked = {
        "input": [turns(question)[0], *responses_items(question)],
        "tools": [{"type": "function", **FUNCTION}],
    }
    output = responses_output(reply, "incomplete" if cut else "completed")
    return [{"id": "o1", "traceId": "t1", "type": "GENERATION", "input": asked, "output": output}]


def langsmith_with_openai(question, reply, cut):
    chain = {"id": "r1", "run_type": "chain", "inputs": {"question": question}, "outputs": {"output": reply}}
    outcome = (
        {"outputs": None, "error": "RateLimitError"} if cut else {"outputs": completion(reply), "error": None}
    )
    return [chain, {"id": "r2", "run_type": "llm", "inputs": body(question), **outcome}]


def langsmith_with_langchain(question, reply, cut):
    def message(kind, content, **fields):
        path = ["langchain", "schema", "messages", f"{kind}Message"]
        return {"lc": 1, "type": "constructor", "id": path, "kwargs": {"content": content, **fields}}

    use = {"type": "tool_use", "id": "c1", "name": "track", "input": {"id": 7}}
    asked = [
        *(message("System", SYSTEM), message("Human", question)),
        message(
            "AI", [use], tool_calls=[{"name": "track", "args": {"id": 7}, "id": "c1", "type": "tool_call"}]
        ),
        message("Tool", RESULT, tool_call_id="c1", status="success"),
    ]
    said = message("AI", reply, response_metadata={"stop_reason": "max_tokens" if cut else "end_turn"})
    outputs = {"generations": [[{"text": reply, "generation_info": None, "message": said}]]}
    extra = {"invocation_params": {"tools": TOOLS}}
    return [
        {"id": "r1", "run_type": "llm", "inputs": {"messages": [asked]}, "outputs": outputs, "extra": extra}
    ]


def gen_ai(question, reply, cut):
    def turn(role, **part):
        return {"role": role, "parts": [part]}

    return {
        "gen_ai.operation.name": "chat",
        "gen_ai.system_instructions": [{"type": "text", "content": SYSTEM}],
        "gen_ai.tool.definitions": [{"type": "function", **FUNCTION}],
        "gen_ai.input.messages": [
            turn("user", type="text", content=question),
            turn("assistant", type="tool_call", id="c1", name="track", arguments={"id": 7}),
            turn("tool", type="tool_call_response", id="c1", response=RESULT),
        ],
        "gen_ai.output.messages": [
            turn("assistant", type="text", content=reply)
            | {"finish_reason": "content_filter" if cut else "stop"}
        ],
    }


def any_value(value):
    if isinstance(value, dict):
        return {
            "kvlistValue": {"values": [{"key": key, "value": any_value(each)} for key, each in value.items()]}
        }
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(any_value, value))}}
    return {"intValue" if isinstance(value, int) else "stringValue": str(value)}


def as_strings(attributes):
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in attributes.items()}


def otlp_spans(*call):
    attributes = as_strings(gen_ai(*call))
    agent = attributes | {"gen_ai.operation.name": "invoke_agent"}
    spans = [
        {
            "traceId": "t1",
            "spanId": "s1",
            "attributes": any_value(each)["kvlistValue"]["values"],
            "status": {},
        }
        for each in ({"http.request.method": "POST"}, agent, attributes)
    ]
    return [{"resourceSpans": [{"resource": {}, "scopeSpans": [{"scope": {}, "spans": spans}]}]}]


def otlp_events(*call):
    attributes = any_value(gen_ai(*call))["kvlistValue"]["values"]
    event = {"eventName": "gen_ai.client.inference.operation.details", "attributes": attributes}
    return [{"resourceLogs": [{"scopeLogs": [{"logRecords": [event]}]}]}]


def console_span(question, reply, cut):
    status = {"status_code": "ERROR" if cut else "UNSET"}
    return [
        {
            "context": {"span_id": "0x1"},
            "status": status,
            "attributes": as_strings(gen_ai(question, reply, False)),
        }
    ]


def numbered_attributes(question, reply, cut):
    attributes = {
        f"gen_ai.prompt.{number}.{key}": value
        for number, turn in enumerate(turns(question))
        for key, value in turn.items()
        if key != "tool_calls"
    }
    attributes |= {
        f"gen_ai.prompt.2.tool_calls.0.{key}": value
        for key, value in (CALL["function"] | {"id": "c1"}).items()
    }
    attributes |= {
        "llm.request.functions.0.name": "track",
        "llm.request.functions.0.parameters": json.dumps(SCHEMA),
    }
    said = {"role": "assistant", "content": reply, "finish_reason": "length" if cut else "stop"}
    return [
        {
            "span_id": "s1",
            "attributes": attributes | {f"gen_ai.completion.0.{key}": said[key] for key in said},
        }
    ]


FORMATS = [
    *(chat_log, refusal_log, responses_log, anthropic_log, batch),
    *(langfuse, langfuse_trace, langfuse_bucket_with_langchain, langfuse_with_responses),
    *(
        langsmith_with_openai,
        langsmith_with_langchain,
        otlp_spans,
        otlp_events,
        console_span,
        numbered_attributes,
    ),
]
CALLS = [
    ("Where is 7?", "In Oslo.", False),
    ("I am Zoë Marsh.", "Hello.", False),
    ("And now, where?!", "It is", True),
]


def write(path, records):
    if path.suffix == ".csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            table = csv.DictWriter(file, dict.fromkeys(key for record in records for key in record))
            table.writeheader()
            table.writerows(
                as_strings({key: each for key, each in row.items() if each is not None}) for row in records
            )
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def log_of(shape, path):
    return write(path, [record for call in CALLS for record in shape(*call)])


def converted(source):
    return [json.loads(line) for line in run("dataset", "convert", source).splitlines()]


def row(question, reply, _cut):
    context = [turn | {"weight": 0} if turn["role"] == "assistant" else turn for turn in turns(question)]
    return {"messages": [*context, {"role": "assistant", "content": reply}], "tools": TOOLS}


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        *((each, "log.jsonl") for each in FORMATS),
        *((each, "log.csv") for each in (chat_log, langfuse, langsmith_with_openai)),
    ],
)
def test_each_call_is_one_chat_and_one_test_and_an_unfinished_reply_is_neither_label_nor_reference(
    shape, name, tmp_path
):
    path = log_of(shape, tmp_path / name)
    assert converted(path) == [row(*call) for call in CALLS[:2]]
    assert any("1 rows are left out" in note for note in run_json("dataset", "check", path)["notes"])
    assert [(each.messages, each.tools, each.reference) for each in read_prompts(path)] == [
        (turns(question), TOOLS, None if cut else reply) for question, reply, cut in CALLS
    ]


def test_forget_takes_a_call_out_of_every_format_and_the_rest_still_loads(yard, tmp_path):
    shapes = [responses_log, batch, langfuse_trace, langsmith_with_langchain, otlp_spans, otlp_events]
    (tmp_path / "logs").mkdir()
    for shape in shapes:
        log_of(shape, tmp_path / "logs" / f"{shape.__name__}.jsonl")
    spec = Document({"name": "bot", "base_model": "org/base", "dataset": "logs"}, "spec")
    submit(yard, spec, "test", folder=tmp_path)
    run("cancel", "bot-v1")
    run("teardown", "bot-v1")

    done = run_json("forget", "Zoë Marsh", "--yes")

    [source] = yard.submissions.get("bot-v1").sources.values()
    folder = yard.store.open(yard.store.find(source["key"]))
    assert (done["left"], converted(folder)) == ([], [row(*CALLS[0])] * len(shapes))
    assert not any(
        word in path.read_text() for path in files_in(folder).values() for word in ("Marsh", "Hello")
    )


def places_in(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places_in(value[key])


@pytest.mark.parametrize("shape", FORMATS)
def test_any_value_in_any_place_of_a_log_gives_a_chat_or_a_message(shape, tmp_path):
    rng, junk = (
        random.Random(0),
        [None, 7, True, "", "x", "[1]", "{}", [], {}, [None], [[]], {"a": [1]}, [{}]],
    )
    for _ in range(30):
        records = json.loads(json.dumps(shape(*CALLS[0])))
        owner, key = rng.choice(list(places_in(records)))
        owner[key] = rng.choice(junk)
        path = write(tmp_path / "log.jsonl", records)
        with suppress(InputError):
            assert all(problem.message for problem in check(path, DatasetConfig()).problems)
        with suppress(InputError):
            assert all(prompt.messages for prompt in read_prompts(path))


def test_an_older_langfuse_csv_file_has_json_in_every_cell(tmp_path):
    records = [
        {key: json.dumps(value) for key, value in each.items()}
        for each in langfuse_bucket_with_langchain(*CALLS[0])
    ]
    assert converted(write(tmp_path / "export.csv", records)) == [row(*CALLS[0])]


def test_a_batchs_two_files_are_joined_and_never_mismatched(tmp_path):
    records = [record for call in CALLS for record in batch(*call)]
    results = write(tmp_path / "output.jsonl", records[::2][::-1])
    assert "the batch's input file" in run("dataset", "convert", results, expect=2)
    requests = write(tmp_path / "input.jsonl", records[1::2])
    assert converted(tmp_path) == [row(*call) for call in CALLS[:2]]
    assert [each.reference for each in read_prompts(requests)] == [None] * 3
    write(tmp_path / "second.jsonl", batch("Where is 8?", "In Rome.", False))
    assert "different requests have the custom_id" in run("dataset", "convert", tmp_path, expect=2)


@pytest.mark.parametrize(
    "record",
    [
        {"run_type": "chain", "inputs": {"question": "Why?"}, "outputs": {"answer": "So."}},
        {"inputs": {"messages": [{"role": "user", "content": "Why?"}]}, "outputs": {"answer": "So."}},
        {"inputs": {"input": "Why?"}, "outputs": {"output": "So."}, "metadata": {"dataset_split": ["base"]}},
        {"id": "o1", "traceId": "t1", "type": "SPAN", "input": "Why?", "output": "So."},
        {"id": "t1", "sessionId": "s", "input": [{"role": "user", "content": "Why?"}], "output": "So."},
        {"id": "i1", "status": "ACTIVE", "input": {"question": "Why?"}, "expectedOutput": "So."},
    ],
)
def test_an_export_with_no_call_to_a_model_gives_its_applications_input_and_output(record, tmp_path):
    path, asked = write(tmp_path / "export.jsonl", [record]), {"role": "user", "content": "Why?"}
    assert converted(path) == [{"messages": [asked, {"role": "assistant", "content": "So."}]}]
    assert [(each.messages, each.reference) for each in read_prompts(path)] == [([asked], "So.")]


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"previous_response_id": "resp_1"}, "only the provider has"),
        ({"tools": [{"type": "web_search"}]}, "not a function"),
    ],
)
def test_a_call_that_rests_on_what_the_provider_holds_is_left_out(change, why, tmp_path):
    [record] = responses_log(*CALLS[0])
    path = write(tmp_path / "log.jsonl", [record | {"request": record["request"] | change}, record])
    assert (len(converted(path)), len(read_prompts(path))) == (1, 1)
    assert why in run_json("dataset", "check", path)["notes"][0]
