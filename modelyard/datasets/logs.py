"""Reads logs of calls to a model as chats: requests beside their responses, OpenAI's batch files, and the traces of
Langfuse, LangSmith and OpenTelemetry.

Each format is first reduced to a `_Call`, and one function makes a chat of that. Records stay as their file has them
until then, so that `forget` can write a file again without some of them.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from modelyard.chat.messages import Message, ended_by_itself
from modelyard.datasets.turns import UNFINISHED, messages_of, reply_in
from modelyard.datasets.values import (
    BadRecordError,
    LeftOutError,
    RawRecord,
    as_json,
    is_blank,
    parse_json,
    parsed,
)

_Fields = dict[str, Any]

_MARKS = frozenset(
    (
        "request",
        "custom_id",
        "run_type",
        "traceid",
        "trace_id",
        "attributes",
        "gen_ai.input.messages",
        "inputs",
    )
)
"""Every logged call has one of these columns. Most other rows have none, and so are passed over quickly."""
_CONVERSATION_KEYS = ("messages", "contents", "input", "prompt")
_BODY_KEYS = {"choices", "candidates", "stop_reason", "object", "error"}
_SYSTEM_KEYS = ("system", "instructions", "systemInstruction", "system_instruction")
_LANGCHAIN_ROLES = {"Human": "user", "AI": "assistant", "System": "system", "Tool": "tool"}
_CALL_PARTS = ("tool_use", "tool_call", "function_call")
_OTHER_STEP = "they are steps of a trace other than a call to a model."
_NOT_A_FUNCTION = "their request offers a tool that is not a function."
_NO_TEXT = (
    "they are spans or events without a chat. If all are, the chats were not recorded: that needs "
    "OTEL_SEMCONV_STABILITY_OPT_IN=gen_ai_latest_experimental, and your instrumentation's switch for capturing content."
)


class NoReplyError(LeftOutError):
    """A logged request has no reply to learn from. A test set can still ask its `prompt`."""

    def __init__(self, why: str, prompt: _Fields) -> None:
        super().__init__(why)
        self.prompt = prompt


class _Call(NamedTuple):
    request: Any
    """The body of a request in any API, or only its messages or its text."""
    response: Any
    """The body of a response, or only its message, its items or its text."""
    failed: bool = False
    is_model: bool = True
    """False for another step of a trace, such as a chain, an agent or a tool."""


class CallReader:
    """Turns logged calls into chats. What a record means can depend on the others, which `all_records` yields anew."""

    def __init__(self, all_records: Callable[[], Iterable[_Fields]]) -> None:
        self._all_records = all_records

    def chat_in(self, fields: _Fields) -> _Fields | None:
        """The `messages` and `tools` of a logged call, or None if the record is none. Raises if it gives no chat."""
        if _MARKS.isdisjoint(fields):
            return None
        if _is_batch_request(fields) or _is_batch_result(fields):
            return self._batch_chat(fields)
        request = parsed(fields.get("request"))
        if _is_request(request) and "response" in fields and _is_reply(fields["response"]):
            others = {key: value for key, value in fields.items() if key not in ("request", "response")}
            status = str(fields.get("status_code") or fields.get("status"))
            failed = bool(re.fullmatch(r"[45]\d\d", status) or fields.get("error"))
            return _chat(_Call(request, fields["response"], failed), others)
        if (call := _traced(fields)) is None:
            return None
        if not call.is_model and self._has_model_calls:
            raise LeftOutError(_OTHER_STEP)
        if call.request is None:
            raise LeftOutError(_NO_TEXT if "attributes" in fields else "their input was not recorded.")
        if call.is_model or (_is_request(call.request) and _is_reply(call.response)):
            return _chat(call, {"id": fields.get("id") or fields.get("spanid")})
        if call.failed:
            raise LeftOutError(UNFINISHED)
        return None  # an application's own input and output, which are read like any columns

    def is_joined(self, fields: _Fields) -> bool:
        """Whether a record is a batch's result that is read with its request, and so is no row of its own."""
        return _is_batch_result(fields) and str(fields["custom_id"]) in self._batch[0]

    def _batch_chat(self, fields: _Fields) -> _Fields:
        (requests, results), id = self._batch, str(fields["custom_id"])
        if not requests:
            raise BadRecordError(
                "it is a batch's result, which lacks the prompt. Put the batch's input file in the same dataset, or "
                "join the two files into one."
            )
        if id not in requests:
            raise LeftOutError("they are results of a batch whose request is missing.")
        if len(requests[id]) > 1:
            raise BadRecordError(
                f"different requests have the custom_id {id[:40]!r}, so their results cannot be told apart. Convert "
                "each batch on its own."
            )
        call = _Call(parsed(fields["body"]), results.get(id))
        if results:
            return _chat(call, {"id": id})
        return {"id": id} | _prompt(call.request)  # the input file alone is a set of prompts

    @cached_property
    def _batch(self) -> tuple[dict[str, set[int]], dict[str, Any]]:
        """By `custom_id`, the hashes of the requests, and the response. A batch's results come in any order."""
        requests: dict[str, set[int]] = {}
        results: dict[str, Any] = {}
        for fields in self._all_records():
            id = str(fields.get("custom_id"))
            if _is_batch_request(fields):
                requests.setdefault(id, set()).add(hash(repr(fields["body"])))
            if "custom_id" in fields and "response" in fields:
                response = _object(fields["response"])
                body = response.get("body") if response.get("status_code", 200) == 200 else None
                results[id] = body or results.get(id)  # a request that failed may have been sent again
        return requests, results

    @cached_property
    def _has_model_calls(self) -> bool:
        """Whether there are calls to a model, whose text the steps around them would only repeat."""
        return any(call.is_model for call in filter(None, map(_traced, self._all_records())))


def _is_batch_request(fields: _Fields) -> bool:
    return fields.keys() >= {"custom_id", "url", "body"}


def _is_batch_result(fields: _Fields) -> bool:
    return fields.keys() >= {"custom_id", "response", "error"} and fields.keys().isdisjoint(
        ("body", "request")
    )


def _is_request(value: Any) -> bool:
    match value:
        case [{"role": _} | {"lc": _}, *_] | {"messages": [dict() | list(), *_]} | {"contents": [dict(), *_]}:
            return True
    return isinstance(value, dict) and value.keys() >= {"model", "input"}  # the Responses API


def _object(value: Any) -> _Fields:
    return value if isinstance(value := parsed(value), dict) else {}


# The tracing tools.


def _traced(fields: _Fields) -> _Call | None:
    if "run_type" in fields and "inputs" in fields:
        return _langsmith(fields)
    if "input" in fields and "type" in fields and ("traceid" in fields or "trace_id" in fields):
        return _langfuse(fields)
    attributes = _object(fields.get("attributes")) or fields
    is_span = "attributes" in fields and not {"spanid", "span_id", "context"}.isdisjoint(fields)
    if is_span or "gen_ai.input.messages" in attributes:
        return _opentelemetry(fields, attributes)
    inputs, reply = (
        _object(fields.get("inputs")),
        _langsmith_output(fields),
    )  # an example of a LangSmith dataset
    return _Call(inputs, reply) if _is_request(inputs) and reply and _is_reply(reply) else None


def _langsmith(run: _Fields) -> _Call:
    inputs = _object(run["inputs"])
    for key in ("messages", "prompts"):  # LangChain logs a batch of one
        match inputs.get(key):
            case [list(only)] | [str(only)]:
                inputs = inputs | {"messages": only}
    tools = _object(_object(run.get("extra")).get("invocation_params")).get("tools")
    is_model = str(run["run_type"]).lower() in ("llm", "chat_model")
    return _Call({"tools": tools} | inputs, _langsmith_output(run), bool(run.get("error")), is_model)


def _langsmith_output(run: _Fields) -> Any:
    match outputs := _object(run.get("outputs")):
        case {"generations": [[dict(first), *_], *_] | [dict(first), *_]}:
            message = first.get("message") or {"content": first.get("text")}
            end = _object(first.get("generation_info")).get("finish_reason")
            return {"choices": [{"message": message, "finish_reason": end}]}
        case {"messages": [*_, reply]} | {"message": reply}:
            return reply
        case {"output": reply} if "object" not in outputs:
            return reply
    return outputs or None


def _langfuse(observation: _Fields) -> _Call:
    # The UI and the API write names in camel case, and the export to a bucket with underscores.
    fields = {key.replace("_", ""): value for key, value in observation.items()}
    settings, usage = _object(fields.get("modelparameters")), _object(fields.get("usagedetails"))
    # Langfuse does not keep why a reply ended, so only its length shows that the limit cut it.
    limits = (
        str(settings.get(name)) for name in ("max_tokens", "max_completion_tokens", "max_output_tokens")
    )
    written = sum(
        count for name, count in usage.items() if name.startswith("output") and isinstance(count, int)
    )
    is_cut = any(limit.isdecimal() and 1 < int(limit) <= written for limit in limits)
    failed = is_cut or fields.get("level") == "ERROR"
    request = None if is_blank(fields["input"]) else parsed(fields["input"])
    return _Call(request, fields.get("output"), failed, str(fields["type"]).upper() == "GENERATION")


def _opentelemetry(span: _Fields, attributes: _Fields) -> _Call:
    for event in events if isinstance(events := parsed(span.get("events")), list) else ():
        attributes = _object(_object(event).get("attributes")) | attributes
    status = _object(span.get("status"))
    failed = "error.type" in attributes or bool(
        re.search("2|ERROR", str(status.get("code", status.get("status_code"))))
    )
    is_model = attributes.get("gen_ai.operation.name", "chat") in (
        "chat",
        "text_completion",
        "generate_content",
    )
    messages = parsed(attributes.get("gen_ai.input.messages")) or _numbered(attributes, "gen_ai.prompt")
    replies = parsed(attributes.get("gen_ai.output.messages")) or _numbered(attributes, "gen_ai.completion")
    if not messages:
        return _Call(None, None, is_model=False)
    request = {
        "system": parsed(attributes.get("gen_ai.system_instructions")),
        "messages": messages,
        "tools": parsed(attributes.get("gen_ai.tool.definitions"))
        or _numbered(attributes, "llm.request.functions"),
    }
    reply = (
        _object(replies[0]) if replies and isinstance(replies, list) else {}
    )  # the others are other choices
    reasons = parsed(attributes.get("gen_ai.response.finish_reasons"))
    end = reply.get("finish_reason") or (reasons[0] if reasons and isinstance(reasons, list) else None)
    message = {key: value for key, value in reply.items() if key != "finish_reason"}
    return _Call(request, message, failed or not (end == "tool_call" or ended_by_itself(end)), is_model)


def _numbered(attributes: _Fields, prefix: str) -> list[_Fields]:
    """The objects that older instrumentations spread over attributes such as `gen_ai.prompt.0.role`."""
    found: dict[int, _Fields] = {}
    for key, value in attributes.items():
        if match := re.fullmatch(rf"{re.escape(prefix)}\.(\d{{1,6}})\.(.+)", key):
            found.setdefault(int(match[1]), {})[match[2]] = value
    return [
        {key: value for key, value in each.items() if not key.startswith("tool_calls.")}
        | ({"tool_calls": calls} if (calls := _numbered(each, "tool_calls")) else {})
        for _, each in sorted(found.items())
    ]


def with_traces_split(records: Iterable[RawRecord]) -> Iterator[RawRecord]:
    """Make a record of each span or event in OTLP's JSON, and of each observation in a trace from Langfuse."""
    for record in records:
        match record.value:
            case {"resourceSpans": _} | {"resourceLogs": _} if not record.fault:
                for span in _nested(
                    record.value, "resourceSpans scopeSpans spans", "resourceLogs scopeLogs logRecords"
                ):
                    events = [_decoded_span(event) for event in _nested(span, "events")]
                    yield RawRecord(record.line, {"spanId": None} | _decoded_span(span) | {"events": events})
            case {"observations": [{"traceId": _}, *_] as observations} if not record.fault:
                yield from (RawRecord(record.line, each) for each in observations)
            case {"id": str(id), "input": _} if re.fullmatch(r'"[^"]+"', id) and not record.fault:
                yield RawRecord(record.line, {key: _unquoted(cell) for key, cell in record.value.items()})
            case _:
                yield record


def _unquoted(cell: Any) -> Any:
    """Older versions of Langfuse write every cell of a CSV file as JSON, so that a text is in quotes."""
    with suppress(BadRecordError):
        if isinstance(cell, str) and (cell == "null" or cell.startswith('"')):
            return parse_json(cell)
    return cell


def _nested(root: _Fields, *paths: str) -> Iterator[_Fields]:
    """The objects at the end of these paths. A path is keys with spaces between, and each key holds a list."""
    for path in paths:
        level = [root]
        for key in path.split():
            lists = (each[key] for each in level if isinstance(each.get(key), list))
            level = [item for items in lists for item in items if isinstance(item, dict)]
        yield from level


def _decoded_span(span: _Fields) -> _Fields:
    return span | {"attributes": _decoded({"kvlistValue": {"values": span.get("attributes") or []}})}


def _decoded(value: Any) -> Any:
    """A plain value for one that OTLP wraps in the name of its type."""
    match value:
        case {"kvlistValue": dict(pairs)}:
            return {str(pair.get("key")): _decoded(pair.get("value")) for pair in _nested(pairs, "values")}
        case {"arrayValue": dict(items)}:
            return list(map(_decoded, _nested(items, "values")))
        case {"intValue": str(digits)} if re.fullmatch(r"-?[0-9]{1,19}", digits):
            return int(digits)
    return next(iter(value.values()), None) if isinstance(value, dict) else value


# From a call to a chat.


def _chat(call: _Call, others: _Fields) -> _Fields:
    prompt = others | _prompt(call.request)
    try:
        reply = [] if call.failed else _reply(call.response)
    except LeftOutError as why:
        raise NoReplyError(str(why), prompt) from None
    if not reply:
        raise NoReplyError(UNFINISHED, prompt)
    return prompt | {"messages": prompt["messages"] + reply}


def _prompt(request: Any) -> _Fields:
    body = request if isinstance(request, dict) and "role" not in request else {"messages": request}
    if body.get("previous_response_id") or body.get("conversation"):
        raise LeftOutError("they continue a conversation whose earlier turns only the provider has.")
    given = next((body[key] for key in _CONVERSATION_KEYS if body.get(key)), None)
    if given is None:
        raise BadRecordError("its input is not a chat. Name the prompt's dotted path under `columns`.")
    turns = [{"role": "user", "content": given}] if isinstance(given, str) else _listed(given)
    # Langfuse's handler for LangChain adds each tool's definition as a turn.
    tools = [turn["content"] for turn in turns if _defines_tool(turn)]
    tools += _listed(parsed(body.get("tools") or body.get("functions") or []))
    if any(isinstance(tool, dict) and not _is_function(tool) for tool in tools):
        raise LeftOutError(_NOT_A_FUNCTION)
    system = next(filter(None, map(body.get, _SYSTEM_KEYS)), None)
    turns = [{"role": "system", "content": system}, *(turn for turn in turns if not _defines_tool(turn))]
    # Each earlier reply is logged with its own request, and would be trained again at every later turn.
    messages = [
        {**turn, "weight": 0} if turn["role"] == "assistant" else turn
        for turn in _messages(turns, "its request")
    ]
    return {"messages": messages, **({"tools": [_flat(tool) for tool in tools]} if tools else {})}


def _reply(response: Any) -> list[Message]:
    """The turns of a response, or none if it is an error, is empty, was cut short or is a refusal."""
    body = parsed(response)
    if is_blank(body) or body == {} or isinstance(_object(body).get("error"), dict):
        return []
    if _object(body).get("object") == "list":
        raise LeftOutError("they ask for embeddings.")
    if isinstance(body, str) and re.match(r"(event: \S+\s+)?data: ?\{", body):
        raise BadRecordError("its response is a raw stream. Log the reply that the events add up to.")
    if all(map(_is_turn, _listed(body))):
        items = _listed(body)
    elif (found := reply_in(body)) is not None:
        items = [{"content": found}] if isinstance(found, str) else list(map(_object, _listed(found)))
    else:
        items = [{"content": response if isinstance(response, str) else as_json(response)}]
    turns = [_plain(item) for item in items]
    if any(map(_is_unfinished, items)) or not any(map(_says_something, turns)):
        return []
    return _messages(
        [turn if "type" in turn else {"role": "assistant"} | turn for turn in turns], "its reply"
    )


def _messages(turns: list[Any], what: str) -> list[Message]:
    # The Responses API's reasoning is encrypted or only a summary.
    turns = [_plain(turn) for turn in turns if _object(turn).get("type") != "reasoning"]
    if any(re.fullmatch(r"(?!function_call$)\w+_call", str(_object(turn).get("type"))) for turn in turns):
        raise LeftOutError(_NOT_A_FUNCTION)
    return messages_of(turns, what)


def _plain(turn: Any) -> Any:
    """A turn of LangChain's or OpenTelemetry's, in a form that any dataset may have."""
    match turn:
        case {"lc": _, "id": [*_, str(kind)], "kwargs": dict(fields)}:
            role = _LANGCHAIN_ROLES.get(kind.partition("Message")[0], fields.get("role"))
            turn = {"role": role} | {
                key: fields.get(key) for key in ("content", "tool_calls", "tool_call_id")
            }
        case {"type": str(role), "data": dict(fields)}:
            turn = {"role": role} | {
                key: fields.get(key) for key in ("content", "tool_calls", "tool_call_id")
            }
        case {"parts": list(parts)} if any(
            _object(part).get("type") == "tool_call_response" for part in parts
        ):
            return {"role": "user", "parts": list(map(_plain_result, parts))}
    match turn:
        case {"content": list(parts), "tool_calls": [_, *_]}:  # LangChain has each call in both
            return turn | {
                "content": [part for part in parts if _object(part).get("type") not in _CALL_PARTS]
            }
    return turn


def _plain_result(part: Any) -> Any:
    if (fields := _object(part)).get("type") != "tool_call_response":
        return part
    return {
        "type": "tool_result",
        "id": fields.get("id"),
        "content": fields.get("response", fields.get("result")),
    }


def _is_reply(response: Any) -> bool:
    """Whether a response is a text, a message or an API's body, rather than an application's own object."""
    if not isinstance(body := parsed(response), dict | list) or not _BODY_KEYS.isdisjoint(_object(body)):
        return True
    return all(map(_is_turn, _listed(body)))


def _is_turn(item: Any) -> bool:
    """Whether an object is a message or an item of a reply, rather than a reply in JSON."""
    fields = item if isinstance(item, dict) else {}
    is_message = fields.get("role") in ("assistant", "model") or fields.keys() >= {"lc", "kwargs"}
    return is_message or re.fullmatch(r"ai|message|reasoning|\w+_call", str(fields.get("type"))) is not None


def _is_unfinished(item: _Fields) -> bool:
    """Whether a reply's own fields say that it was cut short, or that the model refused."""
    fields = _object(item.get("kwargs") or item.get("data")) or item
    facts = _object(fields.get("response_metadata")) | _object(fields.get("additional_kwargs")) | fields
    parts = content if isinstance(content := fields.get("content"), list) else []
    refuses = facts.get("refusal") or any(_object(part).get("type") == "refusal" for part in parts)
    ends = (facts.get(key) for key in ("finish_reason", "stop_reason", "status"))
    return bool(refuses) or not all(map(ended_by_itself, ends))


def _says_something(turn: _Fields) -> bool:
    return any(
        not is_blank(turn.get(key)) for key in ("content", "parts", "tool_calls", "function_call", "name")
    )


def _defines_tool(turn: Any) -> bool:
    match turn:
        case {"role": "tool", "content": {"function": {"name": _}} | {"name": _, "input_schema": _}}:
            return "tool_call_id" not in turn
    return False


def _is_function(tool: _Fields) -> bool:
    return tool.get("type", "function") == "function" or "input_schema" in tool


def _flat(tool: Any) -> Any:
    """A tool without the `type` that some APIs put beside its name."""
    is_flat = isinstance(tool, dict) and "name" in tool
    return {key: value for key, value in tool.items() if key != "type"} if is_flat else tool


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
