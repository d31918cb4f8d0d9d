"""OpenAI's chat completions and completions, whole or streamed."""

import asyncio
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing

from starlette.requests import Request

from modelyard.serving import logprobs
from modelyard.serving.api_requests import ChatRequest, CompletionRequest, GenerationRequest, read_request
from modelyard.serving.conforming import ChatReply, conform, read_whole
from modelyard.serving.endpoint import Endpoint, Usage
from modelyard.serving.engines.interface import Logprob, Piece
from modelyard.serving.prompts import Planner, ReplyPlan
from modelyard.serving.transport import Events, Json


class OpenAiApi:
    def __init__(self, model: str, planner: Planner, endpoint: Endpoint) -> None:
        self._model = model
        self._planner = planner
        self._endpoint = endpoint

    async def chat(self, _request: Request, body: Json) -> Json | Events:
        request = read_request(ChatRequest, body)
        plan = await asyncio.to_thread(self._planner.chat, request)
        if request.stream:
            return self._chat_events(request, plan)
        usage = Usage()
        replies = [read_whole(piece, plan) for piece in await self._endpoint.replies(plan, usage)]
        choices = []
        for draft in replies:
            reply = await conform(draft, plan, self._endpoint, usage)
            said, finish = _ending(reply, request)
            message = {"role": "assistant", "content": ""} | said
            choices.append(_choice(reply.index, finish, _logprobs(reply.logprobs, request), message=message))
        head = self._head("chatcmpl", "chat.completion") | _dropped(plan)
        return head | {"choices": choices, "usage": _usage(usage)}

    async def completions(self, _request: Request, body: Json) -> Json | Events:
        request = read_request(CompletionRequest, body)
        plans = await asyncio.to_thread(
            lambda: [self._planner.completion(request, p) for p in request.prompt]
        )
        if request.stream:
            return self._completion_events(request, plans)
        usage = Usage()
        replies = [reply for each in await self._endpoint.replies_to_each(plans, usage) for reply in each]
        choices = [_text_choice(index, reply, request) for index, reply in enumerate(replies)]
        return self._head("cmpl", "text_completion") | {"choices": choices, "usage": _usage(usage)}

    async def _chat_events(self, request: ChatRequest, plan: ReplyPlan) -> Events:
        head, usage = (
            self._stream_head(request, "chatcmpl", "chat.completion.chunk") | _dropped(plan),
            Usage(),
        )
        unopened = list(range(plan.keep))
        async with aclosing(self._chat_deltas(request, plan, usage)) as choices:
            async for choice in choices:
                while unopened:  # in order, which the official client's stream helper relies on
                    opening = {"role": "assistant", "content": ""}
                    yield head | {"choices": [_choice(unopened.pop(0), None, None, delta=opening)]}
                if choice["delta"] or choice["finish_reason"] or choice["logprobs"]:
                    yield head | {"choices": [choice]}
        if request.stream_options.include_usage:
            yield head | {"choices": [], "usage": _usage(usage)}

    async def _chat_deltas(self, request: ChatRequest, plan: ReplyPlan, usage: Usage) -> Events:
        """The choices of a chat's chunks. Calls, and the answer of a draft, are sent once they are whole."""
        replies = [ChatReply(index) for index in range(plan.keep)]
        readers = [plan.reader() for _ in replies]
        is_draft = bool(plan.demands)
        live = ("reasoning_content",) if is_draft else ("reasoning_content", "content")
        async with aclosing(self._endpoint.stream(plan, usage)) as pieces:
            async for piece in pieces:
                delta = readers[piece.index].read(piece.text, last=piece.finish is not None)
                replies[piece.index].add(piece, delta)
                tokens = _logprobs(piece.logprobs, request) if piece.logprobs and not is_draft else None
                yield _choice(piece.index, None, tokens, delta={k: delta[k] for k in live if k in delta})
        for draft in replies:  # once the slots are free, since decoding again needs one
            reply = await conform(draft, plan, self._endpoint, usage)
            said, finish = _ending(reply, request)
            rest = {name: part for name, part in said.items() if name not in live}
            for position, call in enumerate(rest.get("tool_calls", ())):
                call["index"] = position
            yield _choice(
                reply.index, None, _logprobs(reply.logprobs, request) if is_draft else None, delta=rest
            )
            yield _choice(reply.index, finish, None, delta={})

    async def _completion_events(self, request: CompletionRequest, plans: list[ReplyPlan]) -> Events:
        head, usage = self._stream_head(request, "cmpl", "text_completion"), Usage()
        sent: Counter[int] = Counter()
        for position, plan in enumerate(plans):
            async with aclosing(self._endpoint.stream(plan, usage)) as pieces:
                async for piece in pieces:
                    index = position * request.n + piece.index
                    yield head | {"choices": [_text_choice(index, piece, request, sent[index])]}
                    sent[index] += sum(len(token.token.decode(errors="replace")) for token in piece.logprobs)
        if request.stream_options.include_usage:
            yield head | {"choices": [], "usage": _usage(usage)}

    def _head(self, prefix: str, kind: str) -> Json:
        identifier = f"{prefix}-{uuid.uuid4().hex}"
        return {"id": identifier, "object": kind, "created": int(time.time()), "model": self._model}

    def _stream_head(self, request: GenerationRequest, prefix: str, kind: str) -> Json:
        return self._head(prefix, kind) | ({"usage": None} if request.stream_options.include_usage else {})


def _dropped(plan: ReplyPlan) -> Json:
    return {"dropped_messages": plan.dropped_messages} if plan.dropped_messages else {}


def _ending(reply: ChatReply, request: ChatRequest) -> tuple[Json, str]:
    """A whole reply's message and its finish reason."""
    if not (calls := reply.message.get("tool_calls")):
        return reply.message, reply.finish
    said = (
        {"content": None}
        | reply.message
        | {"tool_calls": calls if request.parallel_tool_calls else calls[:1]}
    )
    return said, "tool_calls" if reply.finish == "stop" else reply.finish


def _logprobs(tokens: Sequence[Logprob], request: ChatRequest) -> Json | None:
    return None if request.alternatives is None else logprobs.of_chat(tokens)


def _text_choice(index: int, piece: Piece, request: CompletionRequest, offset: int = 0) -> Json:
    tokens = None if request.alternatives is None else logprobs.of_completion(piece.logprobs, offset)
    return _choice(index, piece.finish, tokens, text=piece.text)


def _choice(index: int, finish: str | None, tokens: Json | None, **content: object) -> Json:
    return {"index": index, **content, "logprobs": tokens, "finish_reason": finish}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }
