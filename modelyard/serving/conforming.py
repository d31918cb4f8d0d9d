"""Brings a whole reply into line with its request's demands.

Every reply is first drafted freely, and a draft that meets the demands is returned as it is. A grammar would
change it, since it fixes the order of keys, the spacing and even how the text is cut into tokens. Only what
fails the demands is decoded again under its schema.
"""

import asyncio
import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from modelyard.chat.messages import ToolCall
from modelyard.serving.api_errors import ApiError
from modelyard.serving.demands import INVALID_REPLY, Schema
from modelyard.serving.endpoint import Endpoint, Usage
from modelyard.serving.engines.interface import Finish, Logprob, Piece
from modelyard.serving.openings import Openings
from modelyard.serving.prompts import ReplyPlan
from modelyard.serving.tool_calls import new_call
from modelyard.serving.transport import Json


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
    """The reply, fixed if need be. One that the token limit cut is left for the client to notice."""
    if not plan.demands:
        return reply
    still_reasoning = reply.finish == "length" and reply.message.keys() == {"reasoning_content"}
    if not still_reasoning and plan.demands.of_draft().problem(reply.message):
        reply = await _Redecoding(reply, plan, endpoint, usage).run()
    if reply.finish == "stop" and (problem := plan.demands.problem(reply.message)):
        raise ApiError(502, f"{problem} Try again, or simplify the schema.", code=INVALID_REPLY)
    return reply


class _Redecoding:
    def __init__(self, draft: ChatReply, plan: ReplyPlan, endpoint: Endpoint, usage: Usage) -> None:
        assert plan.openings is not None
        self._draft = draft
        self._plan = plan
        self._endpoint = endpoint
        self._usage = usage
        self._openings: Openings = replace(
            plan.openings, reasoning=draft.message.get("reasoning_content", "")
        )
        self._pieces: list[Piece] = []

    async def run(self) -> ChatReply:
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
            # With `best_of`, the reward model chooses again, since the drafts that it ranked are gone.
            candidates = self._plan.engine_request.replies // self._plan.keep
            opening = await asyncio.to_thread(self._openings.answer)
            message["content"] = await self._decode(opening, demands.schema, candidates)
        cut = any(piece.finish == "length" for piece in self._pieces)
        logprobs = [token for piece in self._pieces for token in piece.logprobs]
        said = {name: part for name, part in message.items() if part}
        return ChatReply(self._draft.index, said, "length" if cut else "stop", logprobs)

    def _is_allowed(self, call: ToolCall) -> bool:
        return not self._plan.demands.must_call or call["function"]["name"] in self._plan.demands.must_call

    async def _choose_tool(self, names: Sequence[str]) -> str | None:
        if len(names) == 1:
            return names[0]
        text = await self._decode(await asyncio.to_thread(self._openings.tool_name), {"enum": list(names)})
        return next((name for name in names if json.dumps(name, ensure_ascii=False) == text), None)

    async def _call(self, name: str) -> ToolCall:
        opening = await asyncio.to_thread(self._openings.arguments, name)
        return new_call(name, await self._decode(opening, self._plan.demands.parameters[name]))

    async def _decode(self, opening: list[int], schema: Schema, candidates: int = 1) -> str:
        held = self._plan.held_to(schema, opening)
        request = held.engine_request
        piece = Piece(0, "", "length")
        if request.max_tokens > 0:  # the reasoning may have filled the context
            own = replace(request, replies=candidates, seed=request.seed + self._draft.index * candidates)
            cost = Usage()
            (piece,) = await self._endpoint.replies(replace(held, engine_request=own, keep=1), cost)
            self._usage.add_attempt(cost)
        self._pieces.append(piece)
        return piece.text.strip()
