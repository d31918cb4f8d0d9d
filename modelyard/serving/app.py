"""The routes of an endpoint: OpenAI's and Anthropic's APIs, KServe's predict, health and metrics."""

import asyncio
import re
import time
import uuid
from collections import Counter
from collections.abc import Sequence
from contextlib import aclosing
from itertools import accumulate
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import Field
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from modelyard.chat.pictures import picture_urls
from modelyard.serving.api_errors import EXCEPTION_HANDLERS, ApiError
from modelyard.serving.api_requests import (
    MAX_PROMPTS,
    PICTURES_NOT_SUPPORTED,
    Body,
    ChatRequest,
    CompletionRequest,
    GenerationRequest,
    read_request,
)
from modelyard.serving.apis import CHAT_API, Api, Json, as_objects
from modelyard.serving.classifier import AnyPlanner
from modelyard.serving.config import Bundle
from modelyard.serving.endpoint import ChatReply, Endpoint, Usage, conform, read_whole
from modelyard.serving.engines.interface import Logprob, Piece
from modelyard.serving.guards import (
    MAX_BODY_BYTES,
    MAX_BODY_BYTES_WITH_PICTURES,
    BodyLimit,
    KeyGuard,
    OriginGuard,
    TokenLimit,
)
from modelyard.serving.messages_api import MESSAGES_API
from modelyard.serving.prompts import ReplyPlan
from modelyard.serving.responses_api import RESPONSES_API
from modelyard.serving.traffic import Events, GenerationRoute, Handler, Metrics

_LOWEST_LOGPROB = -9999.0  # what OpenAI reports for a probability of 0, since JSON has no infinity

# `:predict` accepts these parameters only with the values that turn them off.
_NEEDS_OPENAI_ROUTES = {"n": 1, "stream": False, "tools": [], "logprobs": False, "top_logprobs": 0}


# OpenAI's routes


def _chat_logprobs(tokens: Sequence[Logprob]) -> dict[str, Any]:
    """Log probabilities in the format of chat completions."""
    content = [
        _logprob_entry(token) | {"top_logprobs": list(map(_logprob_entry, token.top))} for token in tokens
    ]
    return {"content": content, "refusal": None}


def _completion_logprobs(tokens: Sequence[Logprob], offset: int = 0) -> dict[str, Any]:
    """Log probabilities in the older format of text completions.

    `offset` is the number of characters that the reply had before these tokens.
    """
    texts = [_token_text(token) for token in tokens]
    return {
        "tokens": texts,
        "token_logprobs": [_finite_logprob(token) for token in tokens],
        "top_logprobs": [
            {_token_text(each): _finite_logprob(each) for each in (*token.top, token)} for token in tokens
        ],
        "text_offset": list(accumulate(map(len, texts), initial=offset))[:-1],
    }


def _logprob_entry(token: Logprob) -> dict[str, Any]:
    return {"token": _token_text(token), "logprob": _finite_logprob(token), "bytes": list(token.token)}


def _token_text(token: Logprob) -> str:
    return token.token.decode(errors="replace")


def _finite_logprob(token: Logprob) -> float:
    return max(token.logprob, _LOWEST_LOGPROB)


class _OpenAiApi:
    """OpenAI's chat completions and text completions, whole or streamed."""

    def __init__(self, model: str, planner: AnyPlanner, endpoint: Endpoint) -> None:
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
            said, finish = _message_and_finish(reply, request)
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
        head = self._stream_head(request, "chatcmpl", "chat.completion.chunk") | _dropped(plan)
        usage = Usage()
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
        """Yields the choice of each chunk of a streamed chat.

        Tool calls are sent only once they are complete, and so is an answer that may have to be decoded again.
        """
        replies = [ChatReply(index) for index in range(plan.keep)]
        readers = [plan.reader() for _ in replies]
        streaming: set[int] = set()  # the replies whose answers are known to stand
        async with aclosing(self._endpoint.stream(plan, usage)) as pieces:
            async for piece in pieces:
                delta = readers[piece.index].read(piece.text, last=piece.finish is not None)
                (reply := replies[piece.index]).add(piece, delta)
                delta.pop("tool_calls", None)
                answer, tokens = reply.message.get("content", ""), piece.logprobs
                if reply.index not in streaming and plan.may_decode_again(answer):
                    delta.pop("content", None)
                    tokens = ()
                elif reply.index not in streaming:
                    streaming.add(reply.index)
                    delta, tokens = delta | ({"content": answer} if answer else {}), reply.logprobs
                yield _choice(reply.index, None, _logprobs(tokens, request) if tokens else None, delta=delta)
        # This comes after the stream has freed its slots, because decoding again needs one.
        for draft in replies:
            is_draft = draft.index not in streaming
            reply = await conform(draft, plan, self._endpoint, usage) if is_draft else draft
            said, finish = _message_and_finish(reply, request)
            live = ("reasoning_content",) if is_draft else ("reasoning_content", "content")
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
                    sent[index] += sum(len(_token_text(token)) for token in piece.logprobs)
        if request.stream_options.include_usage:
            yield head | {"choices": [], "usage": _usage(usage)}

    def _head(self, prefix: str, kind: str) -> Json:
        identifier = f"{prefix}-{uuid.uuid4().hex}"
        return {"id": identifier, "object": kind, "created": int(time.time()), "model": self._model}

    def _stream_head(self, request: GenerationRequest, prefix: str, kind: str) -> Json:
        return self._head(prefix, kind) | ({"usage": None} if request.stream_options.include_usage else {})


def _dropped(plan: ReplyPlan) -> Json:
    return {"dropped_messages": plan.dropped_messages} if plan.dropped_messages else {}


def _message_and_finish(reply: ChatReply, request: ChatRequest) -> tuple[Json, str]:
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
    return None if request.alternatives is None else _chat_logprobs(tokens)


def _text_choice(index: int, piece: Piece, request: CompletionRequest, offset: int = 0) -> Json:
    tokens = None if request.alternatives is None else _completion_logprobs(piece.logprobs, offset)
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


# KServe's V1 `:predict` route, which returns one reply for each instance


class _PredictRequest(Body):
    instances: list[str | dict[str, Any]] = Field(min_length=1, max_length=MAX_PROMPTS)
    parameters: dict[str, Any] = Field(default_factory=dict)


async def _predictions(body: Json, planner: AnyPlanner, endpoint: Endpoint) -> Json:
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


def _plans(request: _PredictRequest, planner: AnyPlanner) -> list[ReplyPlan]:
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


def _plan(fields: Json, planner: AnyPlanner) -> ReplyPlan:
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


# The application


def create_app(
    bundle: Bundle, planner: AnyPlanner, endpoint: Endpoint, metrics: Metrics, *, on_loopback: bool
) -> Starlette:
    openai = _OpenAiApi(bundle.model, planner, endpoint)
    card = {"id": bundle.model, "object": "model", "created": int(time.time()), "owned_by": "modelyard"}
    alias = re.sub(r"-v\d+$", "", bundle.model)
    limit = TokenLimit.default(bundle.generation, has_weights=True, at_least=bundle.max_request_tokens)

    def check_name(request: Request) -> None:
        if (name := request.path_params["name"]) not in (bundle.model, alias):
            message = f"This endpoint serves '{bundle.model}', not {name[:100]!r}."
            raise ApiError(404, message, param="model", code="model_not_found")

    def check_pictures(body: Json, size: int) -> None:
        """Only a model that sees takes pictures, and only pictures may make a body large: text costs more to read."""
        chats = as_objects([body, body.get("parameters")]) + as_objects(body.get("instances"))
        urls = picture_urls(message for chat in chats for message in as_objects(chat.get("messages")))
        if urls and not planner.sees:
            message = (
                f"{bundle.model} reads only text, and cannot see pictures. Leave them out, or ask a model that was "
                "fine-tuned on pictures."
            )
            raise ApiError(400, message, param="messages", code=PICTURES_NOT_SUPPORTED)
        if not bundle.max_body_bytes and size - sum(map(len, urls)) > MAX_BODY_BYTES:
            message = (
                f"The request's body is over the limit of {MAX_BODY_BYTES:,} bytes, not counting pictures."
            )
            raise ApiError(413, message, code="body_too_large")

    async def health(_request: Request) -> Response:
        identity = {
            "model": bundle.model,
            "attempt": bundle.attempt,
            "max_input_tokens": planner.max_input_tokens,
            "sees": planner.sees,
        }
        engine = endpoint.engine.health()
        load = {"idle_seconds": metrics.idle_seconds, "open_requests": metrics.open_requests}
        status, code = ("stalled", 503) if engine.stalled else ("ok", 200)
        return JSONResponse(
            {"status": status, **identity, **load, "silent_seconds": engine.silent_seconds}, code
        )

    async def alive(_request: Request) -> Response:
        return JSONResponse({"status": "alive"})

    async def exposition(_request: Request) -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    # OpenAI and KServe share the next two paths, so each answer has the fields of both.
    async def models(_request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [card], "models": [bundle.model]})

    async def model(request: Request) -> Response:
        check_name(request)
        return JSONResponse(card | {"name": request.path_params["name"], "ready": True})

    async def predict(request: Request, body: Json) -> Json:
        check_name(request)
        limit.check_instances(body)
        return await _predictions(body, planner, endpoint)

    def generation(path: str, name: str, handler: Handler, api: Api = CHAT_API) -> Route:
        async def limited(request: Request, body: Json) -> Json | Events:
            check_pictures(body, len(await request.body()))
            return await handler(request, limit.apply(body))

        return Route(path, GenerationRoute(name, limited, metrics, api), methods=["POST"])

    return Starlette(
        routes=[
            generation("/v1/chat/completions", "chat", openai.chat),
            generation("/v1/responses", "chat", openai.chat, RESPONSES_API),
            generation("/v1/messages", "chat", openai.chat, MESSAGES_API),
            generation("/v1/completions", "completions", openai.completions),
            generation("/v1/models/{name}:predict", "predict", predict),
            Route("/v1/models/{name}", model),
            Route("/v1/models", models),
            Route("/health", health),
            Route("/metrics", exposition),
            Route("/", alive),
        ],
        middleware=[
            Middleware(OriginGuard, bundle.allowed_hosts, any_host=not on_loopback),
            *([Middleware(KeyGuard, bundle.key_sha256, bundle.keyless_until)] if bundle.key_sha256 else []),
            Middleware(BodyLimit, bundle.max_body_bytes or MAX_BODY_BYTES_WITH_PICTURES),
        ],
        exception_handlers=EXCEPTION_HANDLERS,
    )
