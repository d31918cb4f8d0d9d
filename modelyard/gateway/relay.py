"""Passes one request to a model, and its reply or its stream back.

A hosted model that speaks the caller's API gets the request as it came, and its reply is relayed byte for byte. Any
other model is asked in the chat API, and its reply is translated. Either way the gateway reads the reply as chat
chunks, for the request log and for shadows.
"""

import time
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property

from pydantic_core import from_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from modelyard.arena.agreement import flaw_of
from modelyard.core.errors import TransientError
from modelyard.gateway.dispatch import unless_disconnected
from modelyard.gateway.ledger import chat_of, marks_left, marks_quoted, new_reply_id, owner_mark
from modelyard.gateway.pictures import is_self_contained
from modelyard.gateway.routing import Route, Target
from modelyard.gateway.state import GatewayState
from modelyard.gateway.takeover import Cascade
from modelyard.registry.request_log import Exchange, Outcome
from modelyard.registry.traffic import Call, Form
from modelyard.serving.api_errors import CLIENT_DISCONNECTED, ApiError, as_api_error
from modelyard.serving.api_requests import PICTURES_NOT_SUPPORTED, Demands
from modelyard.serving.apis import ApiRequest, Chunks, Json, Writer, as_objects, chunks_of, length_of
from modelyard.serving.client import CHAT, Cause, Model, ModelError, Piece, Pieces, RefusedError, Reply
from modelyard.serving.responses_api import RESPONSES_API

_LOGGED_FIELDS = ("messages", "prompt", "tools", "tool_choice", "response_format")
_WHOLE_HEADERS = {"content-type": "application/json"}
_STREAM_HEADERS = {"content-type": "text/event-stream; charset=utf-8", "x-accel-buffering": "no"}


@dataclass
class _Attempt:
    """One model's reply to the request, as far as it has come."""

    target: Target
    writer: Writer
    id: str
    """The id under which the reply is recorded. It becomes the provider's own, if that is unique."""
    is_id_final: bool = False
    headers: Mapping[str, str] | None = None
    """The provider's headers, if its reply is relayed."""
    chunks: list[Json] = field(default_factory=list)
    words: list[str] = field(default_factory=list)
    """The text of the latest chunks, if they held nothing else."""
    unsent: list[bytes] = field(default_factory=list)
    length: int = 0
    has_told_error: bool = False

    @cached_property
    def reply(self) -> Reply:
        """Read this only once the attempt has ended."""
        self._join_words()
        return Reply.of(self.chunks)

    def add(self, chunk: Json) -> None:
        """Keep a chunk. Of most, only the text is kept, so that a long stream is small and quick to read at its end."""
        if (text := _only_text(chunk)) is not None:
            self.words.append(text)
            self.length += len(text)
        else:
            self._join_words()
            self.chunks.append(chunk)
            self.length += length_of(chunk)

    def _join_words(self) -> None:
        if self.words:
            self.chunks.append({"choices": [{"delta": {"content": "".join(self.words)}}]})
            self.words.clear()


def _only_text(chunk: Json) -> str | None:
    """The text of a chunk that adds some to the first choice, and says nothing else."""
    if len(chunk["choices"]) != 1 or chunk.get("usage"):
        return None
    [choice] = chunk["choices"]
    delta = choice.get("delta")
    says_more = choice.get("index", 0) != 0 or choice.get("finish_reason") or choice.get("logprobs")
    if says_more or "message" in choice or not isinstance(delta, dict) or len(delta) != 1:
        return None
    return text if isinstance(text := delta.get("content"), str) else None


class Relay(Response):
    def __init__(self, gateway: GatewayState, route: Route, request: ApiRequest, caller: str) -> None:
        super().__init__()
        self._gateway = gateway
        self._route = route
        self._request = request
        self._is_chat = request.api.route == CHAT
        self._caller = caller
        is_stored = request.api is RESPONSES_API and request.body.get("store") is not False
        self._stored_for = caller if is_stored else None
        self._messages = chat_of(request.chat)
        self._scope = f"{route.name} {caller} {request.user or ''}"
        self._sticky = route.is_alias_or_arena and self._is_chat and request.problem is None
        self._cascade = Cascade.of(route, request)
        self._could_not_see = False
        """Whether a model refused the request because it cannot see pictures. That is no fault of its own."""
        self._attempt: _Attempt | None = None
        self._calls: list[Call] = []
        self._began = time.monotonic()
        self._first_byte_at: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._send = send
        try:
            await unless_disconnected(receive, self._answer())
        except Exception as failure:
            error = as_api_error(failure)
            self._record(error)
            if self._attempt is None or self._first_byte_at is None:
                raise error from None
            if not self._attempt.has_told_error:
                self._attempt.unsent.append(self._attempt.writer.fail(error))
        assert self._attempt is not None
        await self._flush(self._attempt, more=False)

    async def _answer(self) -> None:
        gateway, route, stay_with = self._gateway, self._route, None
        if self._sticky and len(route.shares) > 1:
            with suppress(TransientError):  # a reply from another model is better than none
                stay_with = await gateway.ledger.author(marks_quoted(self._scope, self._messages))
        with gateway.ledger.request(route.name) as calls:
            self._calls = calls
            attempt = await gateway.dispatcher.answer(route.draw(gateway.rng, stay_with), self._ask, calls)
            if route.has_canary and self._request.problem is None:
                form = _form(self._request.chat, attempt.reply)
                calls[-1] = calls[-1]._replace(reply_id=attempt.id, form=form)
        self._record(None)

    async def _ask(self, target: Target, model: Model) -> tuple[_Attempt, int]:
        """Get one model's reply. A stream is held back until it has content, so that another model can take over.

        A provider's own stream is not held if no other model is left. If the request has a format or tools and the
        alias has a fallback, the whole reply is held back to be checked.
        """
        request, route = self._request, self._route
        id = new_reply_id(chat=self._is_chat, stored_for=self._stored_for)
        attempt = self._attempt = _Attempt(target, request.api.writer(request.body), id)
        must_check = self._has_fallback(target) and (request.chat.get("tools") or Demands.of(request.chat))
        may_send = request.streams and not must_check
        is_last = target == route.fallback or (route.fallback is None and len(route.shares) == 1)
        try:
            with self._handling_refusal(target):
                async with aclosing(self._pieces(attempt, model)) as pieces:
                    async for piece in pieces:
                        await self._take(attempt, piece)
                        if may_send and (attempt.length or (is_last and piece.headers is not None)):
                            await self._flush(attempt)
        except ModelError as fault:
            fault.reply_began = self._first_byte_at is not None
            attempt.has_told_error = fault.is_relayed and attempt.headers is not None
            raise
        if (
            self._first_byte_at is None
            and self._has_fallback(target)
            and flaw_of(attempt.reply, request.chat)
        ):
            cause = Cause.BROKEN if attempt.reply.finished else Cause.UNFIT
            raise ModelError(cause, target.id, "gave an invalid reply")
        return attempt, attempt.length

    async def _pieces(self, attempt: _Attempt, model: Model) -> Pieces:
        """The reply in the caller's API: the provider's own bytes if there are any, or else a translation."""
        request, writer = self._request, attempt.writer
        if self._cascade and self._cascade.terms.id == attempt.target.id:
            chunks = chunks_of(await self._cascade.complete(model), request.streams)
        else:
            async with aclosing(model.relay(request)) as pieces:
                async for piece in pieces:
                    yield piece
            if attempt.headers is not None:
                return
            if request.problem:
                raise request.problem
            chunks = self._chunks(attempt.target, model)
        attempt.is_id_final, head = True, {"id": attempt.id, "model": attempt.target.id}
        async with aclosing(chunks):
            async for chunk in chunks:
                yield Piece((writer.add if request.streams else writer.whole)(chunk | head), [chunk])
        if request.streams:
            attempt.unsent.append(writer.end())

    def _chunks(self, target: Target, model: Model) -> Chunks:
        """Ask a model whose reply is to be translated."""
        chat = self._request.chat
        if self._request.streams and target.model is None:  # an endpoint counts tokens only if it is asked to
            chat = {"stream_options": {"include_usage": True}} | chat
        return model.chunks(self._request.api.route, chat)

    async def _take(self, attempt: _Attempt, piece: Piece) -> None:
        attempt.headers = piece.headers
        attempt.unsent.append(piece.data)
        for chunk in piece.chunks:
            attempt.add(chunk)
            if not attempt.is_id_final and (chunk.get("id") or attempt.length):
                attempt.is_id_final = True
                if await self._gateway.replies.adopt(chunk.get("id")):
                    attempt.id = chunk["id"]
                    if self._request.api is RESPONSES_API:  # it may be cancelled before its stream ends
                        self._gateway.ledger.mark([owner_mark(attempt.id, self._caller)], attempt.target.id)

    async def _flush(self, attempt: _Attempt, *, more: bool = True) -> None:
        body = b"".join(attempt.unsent)
        attempt.unsent.clear()
        if self._first_byte_at is None:
            self._first_byte_at = time.monotonic()
            waited = self._gateway.ledger.metrics.first_byte_seconds.labels(
                self._route.name, attempt.target.id
            )
            waited.observe(self._first_byte_at - self._began)
            headers = {
                **(
                    _STREAM_HEADERS
                    if self._request.streams
                    else _WHOLE_HEADERS | {"content-length": str(len(body))}
                ),
                **(attempt.headers or {}),
                "x-modelyard-model": attempt.target.id,
                **({"x-modelyard-reply-id": attempt.id} if attempt.is_id_final or not more else {}),
            }
            raw = [(name.encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": 200, "headers": raw})
        await self._send({"type": "http.response.body", "body": body, "more_body": more})

    def _has_fallback(self, target: Target) -> bool:
        return self._route.fallback not in (None, target)

    @contextmanager
    def _handling_refusal(self, target: Target) -> Iterator[None]:
        """Handle a model's refusal of a request, such as one that is too long.

        It is recorded while the alias has a canary. The request goes on to the fallback if there is one, and to any
        other model if it could not be translated.
        """
        try:
            yield
        except ApiError as error:
            self._could_not_see |= error.code == PICTURES_NOT_SUPPORTED
            if self._route.has_canary:  # clients' own mistakes reach both versions alike
                self._calls.append(
                    Call(target.id, time.time(), 0, replayed=bool(self._calls), form="refused")
                )
            if not self._has_fallback(target) and error is not self._request.problem:
                raise
            fault = ModelError(Cause.UNFIT, target.id, "refused the request")
            fault.shown = error
            raise fault from error

    def _was_deferred(self) -> bool:
        """Whether the fallback was meant to answer, as opposed to standing in for a version that failed."""
        is_in_order = self._cascade is not None and self._cascade.is_in_order
        return is_in_order or self._could_not_see or not is_self_contained(self._request)

    def _record(self, error: ApiError | None) -> None:
        """Record the request once it has ended, whether it was answered, failed or was abandoned."""
        gateway, route, request, attempt = self._gateway, self._route, self._request, self._attempt
        target = attempt.target if attempt else next(iter(route.shares))
        # A reply that was held back and then dropped is no part of what the client got.
        told = attempt if error is None or self._first_byte_at else None
        reply = told.reply if told else Reply.of([])
        exchange = Exchange(
            told.id if told else new_reply_id(chat=self._is_chat),
            target.id,
            route.name,
            _logged(request),
            reply.message,
            finished=error is None and reply.ended_by_itself,
            seconds=time.monotonic() - self._began,
            at=time.time(),
            outcome=_outcome(error),
            status=error.status if error and not told else 200,
            error=str(error) if error else None,
            prompt_tokens=reply.prompt_tokens,
            completion_tokens=reply.completion_tokens,
            user=request.user,
            cached_tokens=reply.cached_tokens,
            cache_write_tokens=reply.cache_write_tokens,
        )
        if not told:
            gateway.ledger.log(exchange)
            return
        gateway.replies.add(exchange)
        if route.primary and target == route.fallback and error is None and not self._was_deferred():
            missed = Exchange(exchange.id, route.primary.id, route.name, {}, {}, False, 0, exchange.at)
            gateway.ledger.log(missed._replace(outcome="fell_back"))
        if self._sticky:
            gateway.ledger.mark(marks_left(self._scope, self._messages, reply.text), target.id)
        if route.shadow or route.takeover:
            gateway.comparisons.follow(route, request, exchange, reply, self._cascade)


def _outcome(error: ApiError | None) -> Outcome:
    if error is None:
        return "answered"
    if error.status == CLIENT_DISCONNECTED:
        return "abandoned"
    return "refused" if error.status == 400 or isinstance(error, RefusedError) else "failed"


def _logged(request: ApiRequest) -> Json:
    """What the log keeps of a request. One that we cannot read has no `messages`, so nothing is trained on it."""
    if request.problem:
        return {"unread": str(request.problem), "body": request.body}
    asked = {name: request.chat[name] for name in _LOGGED_FIELDS if request.chat.get(name)}
    if request.api is RESPONSES_API and request.body.get("instructions"):
        asked["has_instructions"] = True
    if isinstance(functions := request.chat.get("functions"), list):  # the older form of `tools`
        asked.setdefault("tools", [{"type": "function", "function": each} for each in functions])
    if request.chat.get("web_search_options") is not None:  # a built-in tool, in the chat API's spelling
        asked["tools"] = [{"type": "web_search"}, *as_objects(asked.get("tools"))]
    return asked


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
