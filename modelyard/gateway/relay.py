"""Passes one completion request to a model, and its reply or its stream back."""

import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager, suppress

from pydantic_core import from_json, to_json
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from modelyard.core.errors import TransientError
from modelyard.gateway.dispatch import Attempt, T, unless_disconnected
from modelyard.gateway.ledger import chat_of, marks_left, marks_quoted, new_reply_id
from modelyard.gateway.routing import Route, Target
from modelyard.gateway.state import GatewayState
from modelyard.registry.request_log import Exchange
from modelyard.registry.traffic import Call, Form
from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import Demands
from modelyard.serving.client import CHAT, Cause, Json, Model, ModelError, Reply, length_of

_LOGGED_FIELDS = ("messages", "prompt", "tools", "tool_choice", "response_format")
_EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"x-accel-buffering", b"no"),
]


class Relay(Response):
    def __init__(self, gateway: GatewayState, route: Route, path: str, request: Json, caller: str) -> None:
        super().__init__()
        self._gateway = gateway
        self._route = route
        self._path = path
        self._request = request
        self._id = new_reply_id(chat=path == CHAT)
        self._messages = chat_of(request)
        self._scope = f"{route.name} {caller} {request.get('user') or ''}"
        self._sticky = route.is_alias_or_arena and path == CHAT
        self._streaming = False
        self._answer: Reply | None = None
        self._calls: list[Call] = []
        self._began = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        gateway, stay_with = self._gateway, None
        if self._sticky and len(self._route.shares) > 1:
            with suppress(TransientError):  # a reply from another model is better than none
                stay_with = await gateway.ledger.author(marks_quoted(self._scope, self._messages))
        candidates = self._route.draw(gateway.rng, stay_with)

        async def answer(attempt: Attempt[T]) -> T:
            with gateway.ledger.request(self._route.name) as calls:
                self._calls = calls
                result = await gateway.dispatcher.answer(candidates, attempt, calls)
                if self._route.has_canary and self._answer:
                    calls[-1] = calls[-1]._replace(reply_id=self._id, form=_form(self._request, self._answer))
                return result

        if self._request.get("stream") is not True:
            reply = await unless_disconnected(receive, answer(self._whole))
            return await Response(to_json(reply), media_type="application/json")(scope, receive, send)
        try:
            await unless_disconnected(receive, answer(self._stream))
            last = b"[DONE]"
        except ClientDisconnect:
            if not self._streaming:
                raise
            return None
        except ApiError as error:
            if not self._streaming:
                raise
            last = to_json(error.body())
        return await self._write([last], more=False)

    async def _whole(self, target: Target, model: Model) -> tuple[Json, int]:
        with self._handling_refusal(target):
            reply = await model.complete(self._path, self._request)
        self._check(target, answer := Reply.of([reply]))
        self._remember(target, answer, is_whole=True)
        return reply | {"id": self._id, "model": target.id}, length_of(reply)

    async def _stream(self, target: Target, model: Model) -> tuple[None, int]:
        """Relay a stream. Chunks are held back until one has content, so that another model can still take over.

        If the request demands a format and the alias has a fallback, the whole reply is held back to be checked.
        """
        seen: list[Json] = []
        sent = length = 0
        is_whole, must_check = False, self._has_fallback(target) and bool(Demands.of(self._request))
        chunks = model.chunks(self._path, self._request)
        try:
            with self._handling_refusal(target):
                async with aclosing(chunks):
                    async for chunk in chunks:
                        seen.append(chunk | {"id": self._id, "model": target.id})
                        length += length_of(chunk)
                        if length and not must_check:
                            await self._write(list(map(to_json, seen[sent:])))
                            sent = len(seen)
            if not self._streaming:
                self._check(target, Reply.of(seen))
            if sent < len(seen):
                await self._write(list(map(to_json, seen[sent:])))
            is_whole = True
        except ModelError as fault:
            fault.reply_began = self._streaming
            raise
        finally:
            if self._streaming:
                self._remember(target, Reply.of(seen), is_whole=is_whole)
        return None, length

    def _has_fallback(self, target: Target) -> bool:
        return self._route.fallback not in (None, target)

    @contextmanager
    def _handling_refusal(self, target: Target) -> Iterator[None]:
        """Handle a model's refusal of a request, such as one that is too long.

        It is recorded while the alias has a canary, and the request goes on to the fallback if there is one.
        """
        try:
            yield
        except ApiError as error:
            if self._route.has_canary:  # clients' own mistakes reach both versions alike
                self._calls.append(
                    Call(target.id, time.time(), 0, replayed=bool(self._calls), form="refused")
                )
            if self._has_fallback(target):
                raise ModelError(Cause.UNFIT, target.id, "refused the request") from error
            raise

    def _check(self, target: Target, answer: Reply) -> None:
        if self._has_fallback(target) and answer.problem(self._request):
            raise ModelError(
                Cause.BROKEN if answer.finished else Cause.UNFIT, target.id, "gave an invalid reply"
            )

    async def _write(self, events: list[bytes], *, more: bool = True) -> None:
        if not self._streaming:
            self._streaming = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        body = b"".join(b"data: %b\n\n" % event for event in events)
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    def _remember(self, target: Target, answer: Reply, *, is_whole: bool) -> None:
        self._answer = answer
        gateway, route, finished = self._gateway, self._route, is_whole and answer.ended_by_itself
        asked = {name: self._request[name] for name in _LOGGED_FIELDS if self._request.get(name)}
        if isinstance(functions := self._request.get("functions"), list):  # the older form of `tools`
            asked.setdefault("tools", [{"type": "function", "function": each} for each in functions])
        seconds = time.monotonic() - self._began
        exchange = Exchange(
            self._id, target.id, route.name, asked, answer.message, finished, seconds, time.time()
        )
        gateway.replies.add(exchange)
        if self._sticky:
            gateway.ledger.mark(marks_left(self._scope, self._messages, answer.message["content"]), target.id)
        if route.shadow and finished:
            gateway.shadowing.copy(route.shadow, self._path, self._request, exchange)


def _form(request: Json, answer: Reply) -> Form:
    problem = answer.problem(request)
    if request.get("tools") or Demands.of(request):
        return "broken" if problem else "kept"
    if problem:
        return "empty"
    with suppress(ValueError):
        if isinstance(from_json(answer.message["content"]), dict | list):
            return "json"
    return "text"
