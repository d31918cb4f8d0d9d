"""Sends a shadow its copy of each request. That happens after the client has its reply, so no client waits for it."""

import asyncio
import logging
import time
from typing import TYPE_CHECKING

from cachetools import TTLCache

from modelyard.arena.agreement import fingerprint
from modelyard.core.redaction import describe
from modelyard.evaluation.agreement import as_text, same_reply
from modelyard.gateway.conversations import chat_of
from modelyard.gateway.directory import Directory, Target
from modelyard.gateway.dispatch import Dispatcher
from modelyard.gateway.ledger import Ledger
from modelyard.gateway.routing import Candidates
from modelyard.installation.spec import spec_of
from modelyard.installation.yard import Yard
from modelyard.registry.request_log import Exchange
from modelyard.registry.shadow_calls import ShadowCall
from modelyard.serving.api_errors import ApiError
from modelyard.serving.client import Json, Model, Reply

if TYPE_CHECKING:
    from modelyard.evaluation.scorers import Scorer

_AT_ONCE = 4
_MOST_WAITING = 500
_SCORER_SECONDS = 600  # after which an edit to a scorer's file takes effect

_log = logging.getLogger(__name__)


class Shadowing:
    """A shadow that cannot keep up gets a sample: which copies are dropped does not depend on what they ask.

    Replies are compared and scored here, so that no text has to be stored for it.
    """

    def __init__(self, yard: Yard, directory: Directory, dispatcher: Dispatcher, ledger: Ledger) -> None:
        self._yard = yard
        self._directory = directory
        self._dispatcher = dispatcher
        self._ledger = ledger
        self._lanes: dict[str, tuple[asyncio.Semaphore, set[asyncio.Task[None]]]] = {}
        self._scorers: TTLCache[str, Scorer | None] = TTLCache(100, _SCORER_SECONDS)
        self._loading = asyncio.Lock()

    def copy(self, shadow: str, path: str, request: Json, exchange: Exchange) -> None:
        slots, waiting = self._lanes.setdefault(shadow, (asyncio.Semaphore(_AT_ONCE), set()))

        async def in_turn() -> None:
            async with slots:
                snapshot = await self._directory.current()
                if shadow in snapshot.models and any(
                    each.shadow == shadow for each in snapshot.aliases.values()
                ):
                    await self._compare(snapshot.models[shadow], path, request, exchange)

        if len(waiting) < _MOST_WAITING:
            waiting.add(task := asyncio.create_task(in_turn()))
            task.add_done_callback(waiting.discard)

    async def aclose(self) -> None:
        unsent = [task for _, waiting in self._lanes.values() for task in waiting]
        for task in unsent:
            task.cancel()
        await asyncio.gather(*unsent, return_exceptions=True)

    async def _compare(self, shadow: Target, path: str, request: Json, exchange: Exchange) -> None:
        async def ask(target: Target, model: Model) -> tuple[tuple[Reply, float], int]:
            began = time.monotonic()
            reply = await model.complete(path, request)
            return (Reply.of([reply]), time.monotonic() - began), 0

        had_tools = bool(request.get("tools"))
        expected = as_text(exchange.reply, had_tools=had_tools)
        texts: Json = {"messages": chat_of(request), "incumbent": expected, "shadow": None}
        try:
            answer, seconds = await self._dispatcher.answer(
                Candidates([shadow], wait_for_first=True), ask, []
            )
        except ApiError as error:
            if error.status == 429:
                return
            texts["error"], seconds, agrees = str(error), None, False
        else:
            texts |= {
                "shadow": as_text(answer.message, had_tools=had_tools),
                "error": answer.problem(request),
            }
            agrees = not texts["error"] and (
                same_reply(exchange.reply, answer.message)
                or await self._is_accepted(shadow.id, exchange.id, texts)
            )
        outcome = (texts, exchange.seconds, seconds, agrees)
        self._ledger.compare(ShadowCall(shadow.id, exchange.id, fingerprint(request), *outcome, exchange.at))

    async def _is_accepted(self, shadow: str, reply_id: str, texts: Json) -> bool:
        """Whether the shadow's scorer finds its reply no worse. One that fails accepts nothing."""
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

    def _load_scorer(self, shadow: str) -> "Scorer | None":
        takeover, settings = spec_of(self._yard.submissions.get(shadow)).takeover, self._yard.settings
        if takeover is None or takeover.scorer is None:
            return None
        from modelyard.evaluation.scorers import load_scorer

        return load_scorer(
            takeover.scorer, [], judge=settings.judge, functions=settings.scorers, home=self._yard.home
        )


def _scores_no_lower(scorer: "Scorer", reply_id: str, texts: Json) -> bool:
    from modelyard.evaluation.prompts import Prompt

    incumbent = texts["incumbent"]
    prompt = Prompt(reply_id, texts["messages"], row={"reference": incumbent}, reference=incumbent)
    return scorer.lead(prompt, texts["shadow"], incumbent) >= 0
