"""Battles, votes, thumbs and the leaderboard."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from itertools import chain
from typing import Annotated, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from modelyard.control.feedback import check_correction
from modelyard.control.service import NO_NUL
from modelyard.core.errors import ConflictError, NotFoundError
from modelyard.core.schema import suggest
from modelyard.gateway.access import Caller, Client
from modelyard.gateway.bodies import Body
from modelyard.gateway.dispatch import unless_disconnected
from modelyard.gateway.ledger import MAX_MESSAGES, RecentReply, chat_of, plain_messages
from modelyard.gateway.pictures import with_fetched_pictures
from modelyard.gateway.routing import Candidates, Target
from modelyard.gateway.state import Gateway, GatewayState
from modelyard.installation.yard import Yard
from modelyard.registry.erasure import last_erasure
from modelyard.registry.request_log import Exchange
from modelyard.registry.votes import Winner, arenas
from modelyard.serving.api_errors import ApiError
from modelyard.serving.apis import Json, length_of
from modelyard.serving.client import CHAT, Model, RefusedError, Reply
from modelyard.serving.config import Temperature, TokenCount

router = APIRouter(prefix="/api/v1", tags=["Arena"])

_Voter = Annotated[
    str | None, Field(max_length=200, description="Who is voting, if one client sends many people's votes.")
]


class Arena(Body):
    name: str
    models: list[str]
    """The models that take its traffic now."""


class TextPart(Body):
    type: Literal["text"]
    text: str


class PictureUrl(Body):
    url: str
    """A `data:` URL, or one on a host in `pictures.allowed_hosts`."""
    detail: str | None = Field(default=None, max_length=20)


class PicturePart(Body):
    type: Literal["image_url"]
    image_url: PictureUrl


class Turn(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Annotated[list[TextPart | PicturePart], Field(max_length=256)]
    reasoning_content: str | None = Field(default=None, exclude=True)
    """Ignored, so that a client can send an earlier reply back whole."""


class BattleRequest(Body):
    arena: str = Field(max_length=200)
    messages: list[Turn] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_tokens: TokenCount | None = None
    """The longest reply. Left out, each model uses its own limit."""
    temperature: Temperature | None = None
    """The sampling temperature. Left out, each model uses its own."""
    chat_template_kwargs: dict[str, bool | int | float | str | None] | None = Field(
        default=None, max_length=64
    )
    """Variables for both models' chat templates. A model's reasoning is neither shown nor stored."""


class BlindReply(Body):
    id: str
    """The id by which this reply can get a thumb, after the vote."""
    content: str
    cut: bool
    """Whether the limit on tokens ended it."""


class Battle(Body):
    id: str
    """The id by which to vote."""
    a: BlindReply
    b: BlindReply


class Vote(Body):
    winner: Winner
    voter: _Voter = None


class Receipt(Body):
    model_a: str
    model_b: str
    winner: Winner
    """The battle's first vote, which is the one that is kept."""
    counted: bool
    """Whether this vote is in the ratings. It is not if it is beyond the voter's cap, or another came first."""
    repeat: bool
    """Whether the battle had a vote already, so that nothing changed."""


class Thumb(Body):
    up: bool
    comment: str | None = Field(default=None, max_length=4000, pattern=NO_NUL)
    """Left out, the comment of an earlier thumb in the same direction stays. An empty one removes it."""
    correction: str | None = Field(default=None, max_length=200_000)
    """The reply that should have been given. From anyone but an admin, it is a proposal until an admin accepts it."""
    voter: _Voter = None


class StoredThumb(Thumb):
    text_stored: bool
    """Whether the chat is stored with it. It is not if `keep_text` is off, or the gateway no longer knows the text."""
    correction_status: Literal["accepted", "proposed"] | None
    """Null if no correction was sent, or if the chat that it belongs to is not stored."""


@router.get("/arenas")
async def list_arenas(gateway: Gateway) -> list[Arena]:
    live = (await gateway.directory.current()).arenas
    known = await asyncio.to_thread(arenas, gateway.yard.database)
    return [Arena(name=name, models=list(live.get(name, ()))) for name in sorted({*known, *live})]


@router.post("/battles", status_code=201)
async def start_battle(body: BattleRequest, request: Request, gateway: Gateway) -> Battle:
    """Get replies from two models, in random order. The models are not named until the vote."""
    asked = body.model_dump(exclude={"arena"}, exclude_none=True)
    contestants = await _contestants(gateway, body.arena, asked)
    asked = await with_fetched_pictures(asked, gateway.yard.settings.pictures.allowed_hosts)
    sides = await unless_disconnected(request.receive, _replies(gateway, body.arena, contestants, asked))
    gateway.rng.shuffle(sides)
    (model_a, answer_a), (model_b, answer_b) = sides
    text_a, text_b = answer_a.message["content"], answer_b.message["content"]
    messages = plain_messages(asked["messages"])
    text = (messages, text_a, text_b) if gateway.settings.keep_text else (None, None, None)
    id = await gateway.write(partial(gateway.yard.votes.open_battle, body.arena, model_a, model_b, *text))
    a = BlindReply(id=f"battle-{id}-a", content=text_a, cut=not answer_a.finished)
    b = BlindReply(id=f"battle-{id}-b", content=text_b, cut=not answer_b.finished)
    gateway.ledger.mark([a.id], model_a)
    gateway.ledger.mark([b.id], model_b)
    return Battle(id=id, a=a, b=b)


@router.post("/battles/{id}/vote")
async def vote(id: str, body: Vote, gateway: Gateway, caller: Caller) -> Receipt:
    """Vote on a battle. The vote is on disk when this answers. Sending it again is safe."""
    voter = _voter(gateway, caller, body.voter)
    receipt = await gateway.write(partial(gateway.yard.votes.vote, id, body.winner, voter))
    return Receipt.model_validate(receipt, from_attributes=True)


@router.post("/replies/{id}/thumb")
async def give_thumb(id: str, body: Thumb, gateway: Gateway, caller: Caller) -> StoredThumb:
    """Rate a reply, by the `id` of a completion or of a battle's side. A second thumb replaces the first."""
    reply, voter = await gateway.replies.get(id), _voter(gateway, caller, body.voter)
    correction = body.correction if (body.correction or "").strip() else None

    def store() -> StoredThumb:
        yard, status = gateway.yard, None
        arena, entry = yard.submissions.get(reply.model).arena, yard.requests.get(id)
        exchange = _exchange_of(yard, id, reply, arena) or (entry.exchange if entry else None)
        if exchange and correction:
            check_correction(exchange, correction)
            status = "accepted" if caller.is_admin else "proposed"
            # If a proposal could be replaced, an admin might read one text and accept another.
            if status == "proposed" and entry and entry.proposal not in (None, correction):
                raise ConflictError("Another correction of this reply is waiting for an admin.")
        kept = exchange if gateway.settings.keep_text else None
        text = (chat_of(kept.request), kept.reply["content"]) if kept else (None, None)
        is_kept = yard.votes.thumb(id, reply.model, arena, body.up, body.comment, voter, *text)
        if exchange and correction:
            (yard.requests.correct if caller.is_admin else yard.requests.propose)(exchange, correction)
        return StoredThumb(**body.model_dump(), text_stored=is_kept, correction_status=status)

    return await gateway.write(store)


def _exchange_of(yard: Yard, id: str, reply: RecentReply, arena: str | None) -> Exchange | None:
    """A reply with its request, from its battle or from the gateway's memory."""
    if not id.startswith("battle-"):
        # What the gateway remembers from before a `forget` may hold the text that was erased.
        return reply.exchange if reply.exchange and reply.exchange.at > last_erasure(yard.database) else None
    _, battle_id, side = id.split("-")
    if not (battle := yard.votes.voted_battle(battle_id)):
        raise ConflictError("Vote first: on the leaderboard, a thumb would give this reply's model away.")
    if battle.messages is None:
        return None
    said = {"role": "assistant", "content": battle.reply_a if side == "a" else battle.reply_b}
    return Exchange(
        id, reply.model, f"arena:{arena}", {"messages": battle.messages}, said, True, 0, time.time()
    )


def _voter(gateway: GatewayState, caller: Client, claimed: str | None) -> str:
    if claimed and gateway.settings.voter_identity == "claimed":
        return f"{caller.actor} {claimed}"
    return caller.identity


async def _contestants(gateway: GatewayState, arena: str, asked: Json) -> list[Candidates]:
    snapshot = await gateway.directory.current()
    if len(snapshot.arenas.get(arena, ())) < 2:
        snapshot = await gateway.directory.current(max_age=0)
    ids = snapshot.arenas.get(arena, ())
    if not ids and arena not in (known := await asyncio.to_thread(arenas, gateway.yard.database)):
        hint = suggest(arena, known) if known else "A spec enters one with `arena: NAME`."
        raise NotFoundError(f"There is no arena {arena!r}. {hint}")
    if len(ids) < 2:
        raise ConflictError(f"A battle needs two live models, and '{arena}' has {len(ids)}. Deploy another.")
    await gateway.work_limit.check(asked, ids)
    pair = await gateway.rankings.pair(arena, ids)
    others = [snapshot.models[id] for id in ids if id not in pair]
    gateway.rng.shuffle(others)
    stand_ins = iter(others)  # shared, so that both sides can never take the same one
    return [Candidates(chain([snapshot.models[id]], stand_ins), wait_for_first=False) for id in pair]


async def _replies(
    gateway: GatewayState, arena: str, contestants: Sequence[Candidates], asked: Json
) -> list[tuple[str, Reply]]:
    async def ask(target: Target, model: Model) -> tuple[tuple[str, Reply], int]:
        reply = await model.complete(CHAT, asked)
        return (target.id, Reply.of([reply])), length_of(reply)

    with gateway.ledger.request(f"arena:{arena}") as calls:
        sides = [asyncio.create_task(gateway.dispatcher.answer(each, ask, calls)) for each in contestants]
        # Even if one side fails, the other runs to its end, which shows whether they share the fault.
        await asyncio.gather(*sides, return_exceptions=True)
    try:
        return [side.result() for side in sides]
    except ApiError as error:
        if isinstance(error, RefusedError):
            raise
        # The gateway's log names the model, which a voter must not learn before voting.
        message = "One of the two models could not answer. Try again."
        raise ApiError(error.status, message, code=error.code, headers=error.headers) from error
