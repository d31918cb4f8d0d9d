"""Builds a response, and the events of its stream, from the chunks of a chat. A whole reply is one chunk."""

import secrets
import time
from collections.abc import Iterator

from modelyard.serving.transport import Json

_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": None,
    "parallel_tool_calls": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_PARTS = {"reasoning": "reasoning_text", "message": "output_text"}


class Output:
    """An event shows the response as it is at that moment, so each is to be sent before the next is taken."""

    def __init__(self, request: Json) -> None:
        self.response: Json = {
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **{
                name: default if request.get(name) is None else request[name]
                for name, default in _ECHOED.items()
            },
        }
        self._items: list[Json] = self.response["output"]

    def add(self, chunk: Json) -> Iterator[Json]:
        if "id" not in self.response:  # the chat's id, by which the reply can get a thumb
            self.response |= {"id": chunk.get("id"), "model": chunk.get("model")}
            if "dropped_messages" in chunk:
                self.response["dropped_messages"] = chunk["dropped_messages"]
            for stage in ("created", "in_progress"):
                yield {"type": f"response.{stage}", "response": self.response}
        if chunk.get("usage"):
            self.response["usage"] = _usage(chunk["usage"])
        for choice in chunk.get("choices", [])[:1]:
            said = choice.get("delta") or choice.get("message") or {}
            if said.get("reasoning_content"):
                yield from self._write("reasoning", said["reasoning_content"], [])
            if said.get("content"):
                yield from self._write(
                    "message", said["content"], (choice.get("logprobs") or {}).get("content") or []
                )
            for call in said.get("tool_calls") or ():
                yield from self._call(call)
            if choice.get("finish_reason") == "length":
                self.response["incomplete_details"] = {"reason": "max_output_tokens"}

    def end(self, error: Json | None = None) -> Iterator[Json]:
        if not self._items and not error:
            yield from self._write("message", "", [])
        yield from self._close()
        status = "failed" if error else "incomplete" if self.response["incomplete_details"] else "completed"
        self.response |= {
            "status": status,
            "error": error and {"code": "server_error", "message": error["message"]},
        }
        yield {"type": f"response.{status}", "response": self.response}

    def _write(self, kind: str, text: str, logprobs: list[Json]) -> Iterator[Json]:
        if not self._items or self._items[-1]["type"] != kind:
            is_message = kind == "message"
            yield from self._open(
                kind, {"content": [], **({"role": "assistant"} if is_message else {"summary": []})}
            )
            part = {
                "type": _PARTS[kind],
                "text": "",
                **({"annotations": [], "logprobs": []} if is_message else {}),
            }
            self._items[-1]["content"].append(part)
            yield self._event("content_part.added", content_index=0, part=part)
        [written] = self._items[-1]["content"]
        written["text"] += text
        written.get("logprobs", []).extend(logprobs)
        yield self._event(f"{_PARTS[kind]}.delta", content_index=0, delta=text, logprobs=logprobs)

    def _call(self, call: Json) -> Iterator[Json]:
        function = call.get("function") or {}
        if function.get("name"):  # later pieces of the same call have only more of its arguments
            fields = {"call_id": call.get("id"), "name": function["name"], "arguments": ""}
            yield from self._open("function_call", fields)
        if function.get("arguments") and self._items and "arguments" in self._items[-1]:
            self._items[-1]["arguments"] += function["arguments"]
            yield self._event("function_call_arguments.delta", delta=function["arguments"])

    def _open(self, kind: str, fields: Json) -> Iterator[Json]:
        yield from self._close()
        self._items.append(
            {"id": f"item_{secrets.token_hex(12)}", "type": kind, "status": "in_progress", **fields}
        )
        yield self._event("output_item.added", item=self._items[-1])

    def _close(self) -> Iterator[Json]:
        for item in self._items[-1:]:
            if item["type"] == "function_call":
                yield self._event(
                    "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
                )
            for part in item.get("content", ()):
                logprobs = part.get("logprobs", [])
                yield self._event(
                    f"{part['type']}.done", content_index=0, text=part["text"], logprobs=logprobs
                )
                yield self._event("content_part.done", content_index=0, part=part)
            item["status"] = "incomplete" if self.response["incomplete_details"] else "completed"
            yield self._event("output_item.done", item=item)

    def _event(self, name: str, /, **fields: object) -> Json:
        place = {"output_index": len(self._items) - 1, "item_id": self._items[-1]["id"]}
        return {"type": f"response.{name}", **place, **fields}


def _usage(usage: Json) -> Json:
    return {
        "input_tokens": usage.get("prompt_tokens", 0),
        "input_tokens_details": {"cached_tokens": 0} | (usage.get("prompt_tokens_details") or {}),
        "output_tokens": usage.get("completion_tokens", 0),
        "output_tokens_details": {"reasoning_tokens": 0} | (usage.get("completion_tokens_details") or {}),
        "total_tokens": usage.get("total_tokens", 0),
    }
