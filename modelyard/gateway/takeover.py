"""The gateway's part in a takeover: a cascade's choice of who answers, and the comparisons that follow a reply.

Once the client has its reply, the alias's shadow gets a copy of the request, and the incumbent audits a random share
of a successor's replies. No client waits for either. `modelyard.arena.agreement` explains the comparisons' weights.
"""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cachetools import TTLCache

from modelyard.arena.agreement import (
    confidence_of,
    context_of,
    enough_requests,
    fingerprint,
    flaw_of,
    rounded,
)
from modelyard.core.redaction import describe
from modelyard.evaluation.agreement import as_text, same_reply
from modelyard.evaluation.prompts import Prompt
from modelyard.evaluation.scorers import Scorer, load_scorer
from modelyard.gateway.dispatch import Dispatcher
from modelyard.gateway.ledger import Ledger, chat_of, new_reply_id
from modelyard.gateway.pictures import inline_size, is_self_contained
from modelyard.gateway.routing import Candidates, Directory, Route, Target
from modelyard.installation.spec import spec_of
from modelyard.installation.yard import Yard
from modelyard.registry.records import Successor
from modelyard.registry.request_log import Exchange
from modelyard.registry.successors import ShadowCall
from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import PICTURES_NOT_SUPPORTED
from modelyard.serving.apis import ApiRequest, Json
from modelyard.serving.client import CHAT, Cause, Model, ModelError, Reply

_CONCURRENCY = 4
_QUEUE_SIZE, _QUEUED_PICTURE_BYTES = 500, 256 << 20
_SCORER_SECONDS = 600  # how long a scorer is cached, so that an edit to its file takes effect
# These name the client's own call. A provider that saw them again could replay the incumbent's reply as the shadow's.
_ONE_CALL_HEADERS = ("idempotency-key", "x-client-request-id")

_log = logging.getLogger(__name__)


class Answer(NamedTuple):
    """One model's reply, to be compared with another's."""

    reply: Reply
    seconds: float
    confidence: float | None = 1


class Cascade:
    """Decides whether the successor's reply to one request reaches the client."""

    def __init__(self, terms: Successor, request: ApiRequest) -> None:
        self.terms, self._request = terms, request
        self.draft: Answer | None = None
        """The successor's reply, whether it was used or not."""

    @classmethod
    def of(cls, route: Route, request: ApiRequest) -> "Cascade | None":
        return (
            cls(route.takeover, request) if route.takeover and route.takeover.threshold is not None else None
        )

    @property
    def is_unproven(self) -> bool:
        """Whether the request's system prompt or tools are not those that the successor was proven on."""
        known = self.terms.contexts
        return known is not None and context_of(self._request.chat) not in known

    @property
    def is_in_order(self) -> bool:
        """Whether the successor did its part: it gave a usable reply with a confidence, or it was not to be asked."""
        return not self._may_ask or (self.draft is not None and self.draft.confidence is not None)

    @property
    def _may_ask(self) -> bool:
        return _has_one_confidence(self._request) and not self.is_unproven

    async def complete(self, model: Model) -> Json:
        """The successor's whole completion. Raises a ModelError, which sends the request on, unless it is sure."""
        chat = self._request.chat
        if self._may_ask:
            began, completion = time.monotonic(), await model.complete(CHAT, chat | {"logprobs": True})
            reply = Reply.of([completion])
            self.draft = Answer(reply, time.monotonic() - began, sure := confidence_of(reply, chat))
            if sure is not None and rounded(sure) >= (self.terms.threshold or 0):
                unasked = {} if chat.get("logprobs") else {"logprobs": None}
                return completion | {"choices": [choice | unasked for choice in completion["choices"]]}
        raise ModelError(Cause.UNFIT, self.terms.id, "deferred the request")


def _has_one_confidence(request: ApiRequest) -> bool:
    return is_self_contained(request) and request.api.route == CHAT and request.chat.get("n") in (None, 1)


class _Answered(NamedTuple):
    """A request whose client has its reply."""

    route: Route
    request: ApiRequest
    exchange: Exchange
    is_local: bool
    """Whether a successor gave that reply."""


class Comparisons:
    """Compares shadows and successors with their incumbents.

    A model that cannot keep up gets a fair sample, since which requests are dropped does not depend on their content.
    Replies are compared and scored here, so that their text need not be stored for a later comparison.
    """

    def __init__(
        self, yard: Yard, directory: Directory, dispatcher: Dispatcher, ledger: Ledger, rng: random.Random
    ) -> None:
        self._yard = yard
        self._directory = directory
        self._dispatcher = dispatcher
        self._ledger = ledger
        self._rng = rng
        self._lanes: dict[str, tuple[asyncio.Semaphore, dict[asyncio.Task[None], int]]] = {}
        """For each successor, its slots, and its waiting comparisons with the size of their pictures."""
        self._scorers: TTLCache[str, Scorer | None] = TTLCache(100, _SCORER_SECONDS)
        self._loading = asyncio.Lock()

    def follow(
        self, route: Route, request: ApiRequest, exchange: Exchange, reply: Reply, cascade: Cascade | None
    ) -> None:
        """Start the comparisons that a client's reply leads to."""
        takeover, draft = route.takeover, cascade.draft if cascade else None
        answered = _Answered(route, request, exchange, bool(takeover and exchange.model == takeover.id))
        if takeover and draft and not answered.is_local:
            self._count_unseen(answered, route.primary, draft)
        if not (exchange.finished and is_self_contained(request)):
            return
        given = Answer(reply, exchange.seconds)
        if takeover is None:
            self._copy(answered, given, 1)
        elif answered.is_local:
            if self._rng.random() < _audit_rate(takeover, route.shadow):
                self._queue(takeover.id, answered, partial(self._audit, answered, takeover, draft or given))
        elif route.fallback and exchange.model == route.fallback.id:
            weight = _audit_rate(takeover, route.shadow)
            if draft and weight:
                given = Answer(reply, exchange.seconds - draft.seconds)
                # It waits in the audits' queue, so that it is not counted while they are dropped or delayed.
                self._queue(
                    takeover.id, answered, partial(self._compare, answered, takeover, draft, given, weight)
                )
            elif cascade and cascade.is_unproven:
                self._ledger.compare(_call(answered, takeover, given)._replace(weight=0))
            self._copy(answered, given, weight)

    async def aclose(self) -> None:
        unsent = [task for _, waiting in self._lanes.values() for task in waiting]
        for task in unsent:
            task.cancel()
        await asyncio.gather(*unsent, return_exceptions=True)

    def _queue(self, successor: str, answered: _Answered, work: Callable[[], Awaitable[None]]) -> None:
        slots, waiting = self._lanes.setdefault(successor, (asyncio.Semaphore(_CONCURRENCY), {}))

        async def in_turn() -> None:
            async with slots:
                if successor in (await self._directory.current()).successors:
                    await work()

        if len(waiting) < _QUEUE_SIZE and sum(waiting.values()) < _QUEUED_PICTURE_BYTES:
            task = asyncio.create_task(in_turn())
            waiting[task] = inline_size(answered.request.chat)
            task.add_done_callback(waiting.pop)

    def _copy(self, answered: _Answered, incumbent: Answer, weight: float) -> None:
        if (
            (shadow := answered.route.shadow)
            and weight
            and (not shadow.cascade or _has_one_confidence(answered.request))
        ):
            self._queue(shadow.id, answered, partial(self._ask_shadow, answered, shadow, incumbent, weight))

    async def _ask_shadow(
        self, answered: _Answered, shadow: Successor, incumbent: Answer, weight: float
    ) -> None:
        chat = answered.request.chat
        if not (target := (await self._directory.current()).models.get(shadow.id)):
            return
        try:
            answer = await self._ask(target, answered.request, logprobs=shadow.cascade)
        except ApiError as error:
            if error.status != 429 and error.code != PICTURES_NOT_SUPPORTED:
                # A cascade would defer the request. Counting it as such would let an outage loosen the threshold.
                texts = _texts(chat, incumbent, None) | {"error": str(error)}
                call = _call(answered, shadow, incumbent)
                self._ledger.compare(
                    call._replace(texts=texts, agrees=False, weight=0 if shadow.cascade else weight)
                )
            return
        self._count_unseen(answered, target, answer)
        if shadow.cascade:
            answer = answer._replace(confidence=confidence_of(answer.reply, chat))
        await self._compare(answered, shadow, answer, incumbent, weight)

    async def _audit(self, answered: _Answered, takeover: Successor, ours: Answer) -> None:
        assert answered.route.fallback
        try:
            theirs = await self._ask(answered.route.fallback, answered.request)
        except ApiError as error:  # that is no evidence against the successor
            _log.warning("An audit of %s got no reply: %s", takeover.id, error)
            self._ledger.compare(_call(answered, takeover, ours)._replace(weight=0))
            return
        self._count_unseen(answered, answered.route.fallback, theirs, logged=answered.exchange.request)
        if theirs.reply.ended_by_itself:
            self._copy(answered, theirs, 1)
            await self._compare(answered, takeover, ours, theirs, 1)

    async def _ask(self, target: Target, request: ApiRequest, *, logprobs: bool = False) -> Answer:
        """Ask as the client would have, but for a whole reply, which always reports its tokens."""
        whole = replace(
            request,
            body={name: value for name, value in request.body.items() if not name.startswith("stream")},
            headers={name: value for name, value in request.headers.items() if name not in _ONE_CALL_HEADERS},
        )
        chat = request.chat | {"logprobs": True} if logprobs else request.chat

        async def ask(target: Target, model: Model) -> tuple[Answer, int]:
            began = time.monotonic()
            relayed = (
                [] if logprobs else [each async for piece in model.relay(whole) for each in piece.chunks]
            )
            reply = Reply.of(relayed or [await model.complete(request.api.route, chat)])
            return Answer(reply, time.monotonic() - began), 0

        return await self._dispatcher.answer(Candidates([target], wait_for_first=True), ask, [])

    def _count_unseen(
        self, answered: _Answered, target: Target | None, answer: Answer, logged: Json | None = None
    ) -> None:
        """Count a reply that no client got, if it may have cost money. An audit's is logged too, to be trained on."""
        if target and (target.model or logged):
            reply, id = answer.reply, new_reply_id(chat=True)
            said = (logged or {}, reply.message, reply.ended_by_itself, answer.seconds, time.time())
            exchange = Exchange(
                id, target.id, answered.route.name, *said, "audit", user=answered.exchange.user
            )
            self._ledger.log(
                exchange._replace(
                    prompt_tokens=reply.prompt_tokens,
                    completion_tokens=reply.completion_tokens,
                    cached_tokens=reply.cached_tokens,
                    cache_write_tokens=reply.cache_write_tokens,
                )
            )

    async def _compare(
        self, answered: _Answered, successor: Successor, ours: Answer, theirs: Answer, weight: float
    ) -> None:
        if weight < 1 and self._scorers.get(successor.id):
            # A scorer may cost money, so it gets a sample with full weights in place of every request.
            if self._rng.random() >= weight:
                return
            weight = 1
        chat = answered.request.chat
        texts = _texts(chat, theirs, ours) | {"error": flaw_of(ours.reply, chat)}
        agrees = not texts["error"] and (
            same_reply(theirs.reply.message, ours.reply.message)
            or await self._is_accepted(successor.id, answered.exchange.id, texts)
        )
        outcome: Json = {"texts": texts, "shadow_seconds": ours.seconds, "confidence": ours.confidence}
        self._ledger.compare(
            _call(answered, successor, theirs)._replace(**outcome, agrees=agrees, weight=weight)
        )

    async def _is_accepted(self, shadow: str, reply_id: str, texts: Json) -> bool:
        """Whether the shadow's scorer finds its reply no worse than the incumbent's. If the scorer fails, it is not."""
        try:
            async with self._loading:
                if shadow not in self._scorers:
                    self._scorers[shadow] = await asyncio.to_thread(self._load_scorer, shadow)
                scorer = self._scorers[shadow]
            return scorer is not None and await asyncio.to_thread(_scores_no_lower, scorer, reply_id, texts)
        except Exception as error:
            texts["error"] = f"Its scorer failed: {describe(error)}"
            _log.warning("%s: %s", shadow, texts["error"])
            return False

    def _load_scorer(self, shadow: str) -> Scorer | None:
        takeover, settings = spec_of(self._yard.submissions.get(shadow)).takeover, self._yard.settings
        if takeover is None or takeover.scorer is None:
            return None

        return load_scorer(
            takeover.scorer, [], judge=settings.judge, functions=settings.scorers, home=self._yard.home
        )


def _audit_rate(takeover: Successor, shadow: Successor | None) -> float:
    """A next generation is compared with the incumbent on every request, until it has had as many as a first needs."""
    is_young = shadow and shadow.min_agreement and shadow.compared < enough_requests(shadow.min_agreement)
    return 1 if is_young else takeover.audit


def _call(answered: _Answered, successor: Successor, incumbent: Answer) -> ShadowCall:
    """The record of a comparison, as yet without the successor's reply."""
    route, request, exchange, is_local = answered
    return ShadowCall(
        successor.id,
        exchange.id,
        fingerprint(request.chat),
        texts=None,
        incumbent_seconds=incumbent.seconds,
        shadow_seconds=None,
        agrees=True,
        at=exchange.at,
        context=context_of(request.chat),
        serving=successor is route.takeover,
        local=is_local,
    )


def _texts(chat: Json, theirs: Answer, ours: Answer | None) -> Json:
    shown = partial(as_text, had_tools=bool(chat.get("tools")))
    return {
        "messages": chat_of(chat),
        "incumbent": shown(theirs.reply.message),
        "shadow": ours and shown(ours.reply.message),
    }


def _scores_no_lower(scorer: Scorer, reply_id: str, texts: Json) -> bool:
    incumbent = texts["incumbent"]
    prompt = Prompt(reply_id, texts["messages"], row={"reference": incumbent}, reference=incumbent)
    return scorer.lead(prompt, texts["shadow"], incumbent) >= 0
