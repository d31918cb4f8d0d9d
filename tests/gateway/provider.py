"""A hosted provider on loopback, with OpenAI's and Anthropic's APIs. Its replies follow their SDKs' types.

It calls the first tool that it is offered until it has a result, and otherwise says "billing". Some words in a
request change that. As a reasoning model does, it refuses a temperature, a seed or a tiny limit.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

KEY = "a-planted-key-1234"
ARGUMENTS = '{"sku": "A1"}'
SIGNATURE = {"google": {"thought_signature": "c2lnbmVk"}}
USEFUL_HEADERS = {"x-request-id": "req_1", "request-id": "req_1", "x-ratelimit-remaining-tokens": "9"}
ERRORS = {"rate-limited": 429, "unpaid": 402, "forbidden": 403, "malformed": 400, "overloaded": 529}


class Seen(NamedTuple):
    path: str
    headers: dict
    body: dict


class Provider(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen, self.lacks = [], ()
        self.may_answer = threading.Event()
        self.may_answer.set()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.may_answer.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        if self.path.endswith("/cancel"):
            return self.do_GET()
        text = self.rfile.read(int(self.headers["content-length"])).decode()
        body, path = json.loads(text), self.path.removeprefix("/v1/").partition("?")[0]
        self.server.seen.append(Seen(self.path, {k.lower(): v for k, v in self.headers.items()}, body))
        if path in self.server.lacks:
            return self.send(404, {"detail": "Not Found"})
        for word, status in ERRORS.items():
            if word in text:
                error = {"type": word, "message": f"It is {word}.", "code": "insufficient_quota"}
                return self.send(status, {"type": "error", "error": error}, {"retry-after": "45"})
        limit = body.get("max_tokens") or body.get("max_completion_tokens") or 1000
        if "temperature" in body or "seed" in body or limit < 100:
            return self.send(400, {"error": {"message": "Unsupported value.", "code": "unsupported_value"}})
        if path == "embeddings":
            return self.send(200, {"object": "list", "data": [{"index": 0, "embedding": [0.5, 1.0]}]})
        if path == "messages/count_tokens":
            return self.send(200, {"input_tokens": 7})
        has_result = any(mark in text for mark in ("tool_call_id", "function_call_output", "tool_result"))
        tool = {} if has_result else next(iter(body.get("tools", ())), {})
        script = {"chat/completions": _chat, "responses": _response, "messages": _message}[path]
        whole, events = script(f"{len(self.server.seen):024}", text, tool.get("function", tool).get("name"))
        if not body.get("stream"):
            return self.send(200, whole)
        self.send(200, None, {"content-type": "text/event-stream"})
        self.wfile.write(b": still working\r\n\r\n")
        if "breaks-off" in text:
            events[3:] = [{"type": "error", "error": {"type": "overloaded_error", "message": "Too busy."}}]
        for event in events[:3] if "hangs-up" in text else events:
            if "bill" in str(event):
                self.server.may_answer.wait(30)
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {event if event == '[DONE]' else json.dumps(event)}\n\n".encode())
        return None

    def do_GET(self):
        """Any request about a stored response. Its answer names the request."""
        self.server.seen.append(Seen(self.path, {k.lower(): v for k, v in self.headers.items()}, {}))
        if "gone" in self.path:
            return self.send(404, {"error": {"message": "It is gone."}})
        if "stream=true" not in self.path:
            return self.send(200, {"asked": self.command, "status": "failed", "error": {"message": "No."}})
        self.send(200, None, {"content-type": "text/event-stream"})
        return self.wfile.write(b'data: {"type": "response.in_progress"}\n\n')

    do_DELETE = do_GET

    def send(self, status, body, headers=None):
        self.send_response(status)
        for pair in {
            "content-type": "application/json",
            "set-cookie": "a=b",
            **USEFUL_HEADERS,
            **(headers or {}),
        }.items():
            self.send_header(*pair)
        self.end_headers()
        self.wfile.write(json.dumps(body, indent=1).encode() if body else b"")

    def log_message(self, *_):
        pass


def _chat(number, text, tool):
    head = {"id": f"chatcmpl-{number}", "created": 1, "model": "big-2030"}
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
    if "cached" in text:
        usage["prompt_tokens_details"] = {"cached_tokens": 4, "cache_write_tokens": 1}
    call = {
        "id": "c1",
        "type": "function",
        "function": {"name": tool, "arguments": ARGUMENTS},
        "extra_content": SIGNATURE,
    }
    said = (
        {"tool_calls": [call]}
        if tool
        else {"refusal": "No."}
        if "improper" in text
        else {"content": "billing"}
    )
    finish = "tool_calls" if tool else "content_filter" if "filtered" in text else "stop"
    message = {"role": "assistant", "content": None, "reasoning": "Money.", **said}
    deltas = [
        {"role": "assistant"},
        {"reasoning": "Mon"},
        {"reasoning": "ey."},
        {"tool_calls": [call | {"index": 0}]} if tool else said,
    ]
    choices = [
        *({"delta": each, "finish_reason": None} for each in deltas),
        {"delta": {}, "finish_reason": finish},
    ]
    chunk = head | {"object": "chat.completion.chunk"}
    events = [chunk | {"choices": [{"index": 0, **each}]} for each in choices]
    if "include_usage" in text:
        events.append(chunk | {"choices": [], "usage": usage})
    choice = {"index": 0, "message": message, "finish_reason": finish}
    return head | {
        "object": "chat.completion",
        "choices": [choice],
        "usage": usage,
    }, events if "unmarked" in text else [*events, "[DONE]"]


def _response(number, text, tool):
    thought = {"id": "rs_1", "type": "reasoning", "summary": [], "encrypted_content": "c2VjcmV0"}
    part = {"type": "output_text", "text": "billing", "annotations": []}
    item = {"id": "msg_1", "type": "message", "role": "assistant", "status": "completed", "content": [part]}
    if tool:
        item = {"id": "fc_1", "type": "function_call", "call_id": "c1", "name": tool, "arguments": ARGUMENTS}
    opened = {
        "id": f"resp_{number}",
        "object": "response",
        "created_at": 1,
        "model": "big-2030",
        "output": [],
    }
    opened |= {"status": "in_progress", "parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    usage = {"input_tokens": 7, "output_tokens": 3, "total_tokens": 10}
    usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 2}
    whole = opened | {"status": "completed", "output": [thought, item], "usage": usage}
    if "cached" in text:
        usage["input_tokens_details"] = {"cached_tokens": 4, "cache_write_tokens": 1}
    if "background" in text:
        whole = opened | {"status": "queued"}
    if "filtered" in text:
        whole |= {"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}
    place = {"output_index": 1, "item_id": item["id"], "content_index": 0}
    written = [
        ("content_part.added", place | {"part": part | {"text": ""}}),
        *(("output_text.delta", place | {"delta": each, "logprobs": []}) for each in ("bill", "ing")),
    ]
    events = [
        ("created", {"response": opened}),
        *((f"output_item.{each}", {"output_index": 0, "item": thought}) for each in ("added", "done")),
        (
            "output_item.added",
            {"output_index": 1, "item": item | {"arguments": ""} if tool else item | {"content": []}},
        ),
        *([("function_call_arguments.delta", place | {"delta": ARGUMENTS})] if tool else written),
        ("output_item.done", {"output_index": 1, "item": item}),
        (whole["status"], {"response": whole}),
    ]
    return whole, [
        {"type": f"response.{name}", "sequence_number": at, **fields}
        for at, (name, fields) in enumerate(events)
    ]


def _message(number, text, tool):
    thought = {"type": "thinking", "thinking": "Money.", "signature": "c2lnbmVk"}
    answer = "[[tie]]" if "[[tie]]" in text else "refund" if "differ" in text else "billing"
    block, empty = {"type": "text", "text": answer}, {"text": ""}
    deltas = [{"type": "text_delta", "text": each} for each in (block["text"][:4], block["text"][4:])]
    if tool:
        block, empty = (
            {"type": "tool_use", "id": "c1", "name": tool, "input": json.loads(ARGUMENTS)},
            {"input": {}},
        )
        deltas = [
            {"type": "input_json_delta", "partial_json": each} for each in ("", ARGUMENTS[:5], ARGUMENTS[5:])
        ]
    ending = {
        "stop_reason": "tool_use" if tool else "refusal" if "filtered" in text else "end_turn",
        "stop_sequence": None,
    }
    usage = {"input_tokens": 2, "cache_read_input_tokens": 5, "output_tokens": 1}
    if "cached" in text:
        usage |= {"cache_read_input_tokens": 4, "cache_creation_input_tokens": 1}
    opened = {
        "id": f"msg_{number}",
        "type": "message",
        "role": "assistant",
        "model": "big-2030",
        "content": [],
        "usage": usage,
    }
    thinking = [
        {"type": "thinking_delta", "thinking": "Money."},
        {"type": "signature_delta", "signature": "c2lnbmVk"},
    ]
    events = [{"type": "message_start", "message": opened}, {"type": "ping"}]
    for index, (start, pieces) in enumerate(
        [(thought | {"thinking": "", "signature": ""}, thinking), (block | empty, deltas)]
    ):
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": each} for each in pieces]
        events.append({"type": "content_block_stop", "index": index})
    events += [
        {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 3}},
        {"type": "message_stop"},
    ]
    return opened | ending | {"content": [thought, block], "usage": usage | {"output_tokens": 3}}, events
