"""KServe's V1 `:predict`: one reply for each instance."""

import asyncio
from typing import Any

from pydantic import Field

from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import MAX_PROMPTS, Body, ChatRequest, CompletionRequest, read_request
from modelyard.serving.conforming import conform, read_whole
from modelyard.serving.endpoint import Endpoint, Usage
from modelyard.serving.engines.interface import Piece
from modelyard.serving.prompts import Planner, ReplyPlan
from modelyard.serving.transport import Json

_NEEDS_OPENAI_ROUTES = {"n": 1, "stream": False, "tools": [], "logprobs": False, "top_logprobs": 0}


class _PredictRequest(Body):
    instances: list[str | dict[str, Any]] = Field(min_length=1, max_length=MAX_PROMPTS)
    parameters: dict[str, Any] = Field(default_factory=dict)


async def predict(body: Json, planner: Planner, endpoint: Endpoint) -> Json:
    request = read_request(_PredictRequest, body)
    plans = await asyncio.to_thread(_plans, request, planner)
    replies = await endpoint.replies_to_each(plans, Usage())
    pairs = zip(plans, replies, strict=True)
    answer: Json = {"predictions": [await _answer(reply, plan, endpoint) for plan, (reply,) in pairs]}
    dropped = [plan.dropped_messages for plan in plans]
    return answer | {"dropped_messages": dropped} if any(dropped) else answer


async def _answer(reply: Piece, plan: ReplyPlan, endpoint: Endpoint) -> str:
    if plan.reply_format is None:
        return reply.text
    conforming = await conform(read_whole(reply, plan), plan, endpoint, Usage())
    return str(conforming.message.get("content", ""))


def _plans(request: _PredictRequest, planner: Planner) -> list[ReplyPlan]:
    plans = []
    for position, instance in enumerate(request.instances):
        fields = (
            {"messages": [{"role": "user", "content": instance}]} if isinstance(instance, str) else instance
        )
        try:
            plans.append(_plan(request.parameters | fields, planner))
        except ApiError as error:
            message = f"instances.{position}: {error}"
            raise ApiError(error.status, message, param=error.param, code=error.code) from None
    return plans


def _plan(fields: Json, planner: Planner) -> ReplyPlan:
    for name, off in _NEEDS_OPENAI_ROUTES.items():
        if fields.get(name) not in (None, off):
            message = f"The parameter '{name}' is not supported here. Use /v1/chat/completions."
            raise ApiError(400, message, param=name, code="unsupported_parameter")
    if "messages" in fields:
        return planner.chat(read_request(ChatRequest, fields))
    if "prompt" not in fields:
        raise ApiError(
            400, "An instance is a text, or an object with 'messages' or 'prompt'.", param="instances"
        )
    request = read_request(CompletionRequest, fields)
    if len(request.prompt) > 1:
        raise ApiError(400, "An instance has one prompt. Send more instances.", param="prompt")
    return planner.completion(request, request.prompt[0])
