"""Carries out a `ReplyPlan`: waits for slots on the engine, samples the replies and keeps the best.

Every reply is first drafted without constraints, and a draft that meets the request's demands is returned as it is. A
grammar would change it, since it fixes the order of keys, the spacing and even how the text is split into tokens.
Only a draft that fails the demands is decoded again under its schema. The constraints that were learned from the
training rows are applied in the same way.
"""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from modelyard.chat.constraints import Expectation, Grammar
from modelyard.chat.messages import ToolCall
from modelyard.core.errors import TransientError
from modelyard.serving.api_errors import ApiError
from modelyard.serving.api_requests import INVALID_REPLY, Schema
from modelyard.serving.apis import Json
from modelyard.serving.engines.interface import Capacity, Finish, Generator, Logprob, Piece
from modelyard.serving.prompts import Prefills, ReplyPlan
from modelyard.serving.reply_format import new_call
from modelyard.serving.traffic import Admission, Metrics

if TYPE_CHECKING:
    from modelyard.serving.reward import RewardScorer


@dataclass
class Usage:
    """What a request cost. As in OpenAI's API, the replies that `best_of` discards count too."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def add_attempt(self, other: "Usage") -> None:
        """Add the cost of another attempt at the same prompt. The prompt's tokens are counted only once."""
        if not self.prompt_tokens:
            self.prompt_tokens, self.cached_tokens = other.prompt_tokens, other.cached_tokens
        self.completion_tokens += other.completion_tokens


class Endpoint:
    def __init__(
        self, engine: Generator, admission: Admission, scorer: "RewardScorer | None", metrics: Metrics
    ) -> None:
        self.engine = engine
        self._admission = admission
        self._scorer = scorer
        self._metrics = metrics
        self._scoring_thread = ThreadPoolExecutor(1, "reward")

    async def stream(self, plan: ReplyPlan, usage: Usage) -> AsyncGenerator[Piece, None]:
        """Yields pieces as they are sampled. Replies that must be ranked first are yielded whole."""
        if plan.engine_request.replies > plan.keep:
            for reply in await self.replies(plan, usage):
                yield reply
            return
        async with (
            self._admission.hold(self._capacity_needed(plan)),
            aclosing(self._sample(plan, usage)) as pieces,
        ):
            async for piece in pieces:
                yield piece

    async def replies(self, plan: ReplyPlan, usage: Usage) -> list[Piece]:
        """The whole replies to one prompt, best first."""
        replies = [Piece(index, "") for index in range(plan.engine_request.replies)]
        # The slots are held during scoring, so that work waiting for the reward model also counts as load.
        async with (
            self._admission.hold(self._capacity_needed(plan)),
            aclosing(self._sample(plan, usage)) as pieces,
        ):
            async for piece in pieces:
                so_far = replies[piece.index]
                logprobs = [*so_far.logprobs, *piece.logprobs]
                replies[piece.index] = replace(piece, text=so_far.text + piece.text, logprobs=logprobs)
            if len(replies) > plan.keep:
                scores = await self._score(plan, [plan.answer(reply.text) for reply in replies])
                replies.sort(key=lambda reply: -scores[reply.index])
        return [replace(reply, index=rank) for rank, reply in enumerate(replies[: plan.keep])]

    async def replies_to_each(self, plans: Sequence[ReplyPlan], usage: Usage) -> list[list[Piece]]:
        """Answers the plans concurrently, but only as many at once as fit, so one request cannot fill the queue."""
        capacity, needs = self.engine.capacity, [self._capacity_needed(plan) for plan in plans]
        fit = min(min(capacity.slots // need.slots, capacity.tokens // need.tokens) for need in needs)
        turn = asyncio.Semaphore(fit)

        async def in_turn(plan: ReplyPlan) -> list[Piece]:
            async with turn:
                return await self.replies(plan, usage)

        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(in_turn(plan)) for plan in plans]
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        return [task.result() for task in tasks]

    def _capacity_needed(self, plan: ReplyPlan) -> Capacity:
        """The capacity for as many of the replies as the engine can decode at once."""
        request, capacity = plan.engine_request, self.engine.capacity
        slots = min(
            request.replies, capacity.slots, (capacity.tokens - len(request.prompt)) // request.max_tokens
        )
        return Capacity(slots, len(request.prompt) + slots * request.max_tokens)

    async def _sample(self, plan: ReplyPlan, usage: Usage) -> AsyncGenerator[Piece, None]:
        request, at_once = plan.engine_request, self._capacity_needed(plan).slots
        started: float | None = time.perf_counter()
        unopened = set(range(request.replies)) if plan.reply_format and not plan.continues else set()
        finished: list[Piece] = []
        for first in range(0, request.replies, at_once):
            batch = replace(request, replies=min(at_once, request.replies - first), seed=request.seed + first)
            pieces = self.engine.generate(batch)
            if plan.is_viable:
                pieces = _stop_unless(plan.is_viable, pieces, batch.replies)
            async with aclosing(pieces):
                async for piece in pieces:
                    if started is not None:
                        self._metrics.first_token_seconds.observe(time.perf_counter() - started)
                        started = None
                    index, text = first + piece.index, piece.text
                    if text and index in unopened:
                        unopened.remove(index)
                        text = text.removeprefix(" ")  # the space is the template's, as in "Assistant: "
                    if piece.finish:
                        finished.append(piece)
                    yield replace(piece, index=index, text=text)
        if len(finished) != request.replies:
            raise TransientError("The engine broke off a reply. Try again.")
        self._count(len(request.prompt), finished, usage)

    def _count(self, prompt_tokens: int, finished: list[Piece], usage: Usage) -> None:
        cached = min(piece.cached_tokens for piece in finished)
        sampled = sum(piece.tokens for piece in finished)
        usage.prompt_tokens += prompt_tokens
        usage.cached_tokens += cached
        usage.completion_tokens += sampled
        self._metrics.prompt_tokens.inc(prompt_tokens)
        self._metrics.cached_tokens.inc(cached)
        self._metrics.completion_tokens.inc(sampled)

    async def _score(self, plan: ReplyPlan, texts: list[str]) -> list[float]:
        assert self._scorer is not None
        with self._metrics.reward_seconds.time():
            return await asyncio.get_running_loop().run_in_executor(
                self._scoring_thread,
                self._scorer.score,
                plan.messages,
                texts,
                plan.engine_request.sampling.max_input_tokens,
            )


async def _stop_unless(
    is_viable: Callable[[str], bool], pieces: AsyncGenerator[Piece, None], replies: int
) -> AsyncGenerator[Piece, None]:
    """Ends each draft as soon as it cannot be kept, so that a model that writes prose wastes only one token."""
    unfinished = dict.fromkeys(range(replies), "")
    async with aclosing(pieces):
        async for piece in pieces:
            if piece.index not in unfinished:
                continue
            text = unfinished.pop(piece.index) + piece.text
            if piece.finish is None and is_viable(text):
                unfinished[piece.index] = text
                yield piece
                continue
            yield replace(piece, finish=piece.finish or "stop")
            if not unfinished:
                return


# Making a complete reply meet its request's demands


@dataclass
class ChatReply:
    index: int
    message: Json = field(default_factory=dict)
    """Any of `reasoning_content`, `content` and `tool_calls`."""
    finish: Finish = "stop"
    logprobs: list[Logprob] = field(default_factory=list)

    def add(self, piece: Piece, delta: Json) -> None:
        self.message |= {
            name: self.message[name] + part if name in self.message else part for name, part in delta.items()
        }
        self.finish = piece.finish or self.finish
        self.logprobs += piece.logprobs


def read_whole(reply: Piece, plan: ReplyPlan) -> ChatReply:
    assert reply.finish is not None
    return ChatReply(
        reply.index, plan.reader().read(reply.text, last=True), reply.finish, list(reply.logprobs)
    )


async def conform(reply: ChatReply, plan: ReplyPlan, endpoint: Endpoint, usage: Usage) -> ChatReply:
    """Returns the reply, decoded again if it fails the demands or strays from the learned constraints.

    A reply that the token limit cut short is not an error, since the client can see that in its finish reason.
    """
    if reply.finish == "length" and reply.message.keys() == {"reasoning_content"}:
        return reply
    if plan.demands and plan.demands.of_draft().problem(reply.message):
        reply = await _Redecoding(reply, plan, endpoint, usage).to_demands()
    if plan.expected and not plan.expected.accepts(reply.message):
        reply = await _Redecoding(reply, plan, endpoint, usage).to_expectation(plan.expected)
    if plan.demands and reply.finish == "stop" and (problem := plan.demands.problem(reply.message)):
        raise ApiError(502, f"{problem} Try again, or simplify the schema.", code=INVALID_REPLY)
    return reply


class _Redecoding:
    """Decodes the failing parts of one draft again under their constraints, and keeps the draft's reasoning."""

    def __init__(self, draft: ChatReply, plan: ReplyPlan, endpoint: Endpoint, usage: Usage) -> None:
        assert plan.prefills is not None
        self._draft = draft
        self._plan = plan
        self._endpoint = endpoint
        self._usage = usage
        self._prefills: Prefills = replace(
            plan.prefills, reasoning=draft.message.get("reasoning_content", "")
        )
        self._pieces: list[Piece] = []

    async def to_demands(self) -> ChatReply:
        demands, message = self._plan.demands.of_draft(), dict(self._draft.message)
        if calls := [call for call in message.get("tool_calls", ()) if self._is_allowed(call)]:
            message["tool_calls"] = [
                await self._call(call["function"]["name"]) if demands.call_problem(call) else call
                for call in calls
            ]
        elif demands.must_call:
            message.pop("content", None)
            name = await self._choose_tool(demands.must_call)
            message["tool_calls"] = [await self._call(name)] if name else []
        else:
            assert demands.schema is not None
            message["content"] = await self._answer(demands.schema)
        return self._reply(message)

    async def to_expectation(self, expected: Expectation) -> ChatReply:
        """The learned constraints are only a help, so the draft stands if they do not lead to a whole, valid reply."""
        message = dict(self._draft.message)
        if calls := message.get("tool_calls"):
            names = [call["function"]["name"] for call in calls]
            message["tool_calls"] = [
                call if expected.accepts_call(call) else await self._call(name, expected.grammar(name))
                for call, name in zip(calls, names, strict=True)
            ]
        else:
            message["content"] = await self._answer(expected.grammar())
        reply = self._reply(message)
        is_better = (
            reply.finish == "stop"
            and not self._plan.demands.of_draft().problem(reply.message)
            and not any(
                word in piece.text for piece in self._pieces for word in self._plan.engine_request.stop_words
            )
        )
        # A draft that had to be a label was stopped where it strayed, and is of no use.
        return reply if is_better or self._plan.is_viable else self._draft

    def _reply(self, message: Json) -> ChatReply:
        cut = any(piece.finish == "length" for piece in self._pieces)
        logprobs = [token for piece in self._pieces for token in piece.logprobs]
        fields = {name: part for name, part in message.items() if part}
        return ChatReply(self._draft.index, fields, "length" if cut else "stop", logprobs)

    def _is_allowed(self, call: ToolCall) -> bool:
        return not self._plan.demands.must_call or call["function"]["name"] in self._plan.demands.must_call

    async def _choose_tool(self, names: Sequence[str]) -> str | None:
        if len(names) == 1:
            return names[0]
        text = await self._decode(await asyncio.to_thread(self._prefills.tool_name), {"enum": list(names)})
        return next((name for name in names if json.dumps(name, ensure_ascii=False) == text), None)

    async def _answer(self, constraint: Schema | Grammar) -> str:
        # With `best_of`, the reward model chooses again, since the drafts that it ranked are gone.
        candidates = self._plan.engine_request.replies // self._plan.keep
        return await self._decode(await asyncio.to_thread(self._prefills.answer), constraint, candidates)

    async def _call(self, name: str, grammar: Grammar | None = None) -> ToolCall:
        prefill = await asyncio.to_thread(self._prefills.arguments, name)
        return new_call(name, await self._decode(prefill, grammar or self._plan.demands.parameters[name]))

    async def _decode(self, prefill: list[int], constraint: Schema | Grammar, candidates: int = 1) -> str:
        constrained = self._plan.constrained_to(constraint, prefill)
        request = constrained.engine_request
        piece = Piece(0, "", "length")
        if request.max_tokens > 0:  # the reasoning may have filled the context
            seeded = replace(request, replies=candidates, seed=request.seed + self._draft.index * candidates)
            cost = Usage()
            (piece,) = await self._endpoint.replies(replace(constrained, engine_request=seeded, keep=1), cost)
            self._usage.add_attempt(cost)
        self._pieces.append(piece)
        return piece.text.strip()
