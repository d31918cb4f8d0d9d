"""The requests that the gateway has logged, with their thumbs and corrections.

A long message or field, such as a system prompt, the tools or an earlier turn, is stored once in `texts`, and is
deleted with the last request that has it. Requests are counted and indexed in groups that share a route, a model and an
outcome. A listing merges the newest of each group that it covers, so it does not slow down as the log grows.
"""

import hashlib
import heapq
import json
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal, NamedTuple

import sqlalchemy as sa

from modelyard.registry import pictures
from modelyard.registry.database import Database, add_to_sums
from modelyard.registry.tables import (
    promotions,
    request_counts,
    request_texts,
    requests,
    shadow_calls,
    submissions,
    texts,
    thumbs,
)

Outcome = Literal["answered", "refused", "failed", "abandoned", "audit"]
"""How a request ended. It was `refused` for a fault of its own, and `abandoned` if its client left. An `audit` had no
client: the incumbent was asked to check a successor's reply."""
CountedOutcome = Outcome | Literal["fell_back"]
"""An alias's version `fell_back` if it could not answer and the fallback did. That is counted, but never logged."""
_Row = sa.Row[*tuple[Any, ...]]

_SHARED_FROM_BYTES = 256  # a text of its own costs about 80 bytes more, which is too much for a short message
_PAGE = 200
_GROUP = ("route", "model", "outcome")
_TEXT_BY_DIGEST = sa.select(texts.c.number).where(texts.c.digest == sa.bindparam("digest"))
_NEW_TEXT = texts.insert().returning(texts.c.number)
_DELETE_UNUSED_TEXT = texts.delete().where(
    texts.c.number == sa.bindparam("used"), ~sa.exists().where(request_texts.c.text == texts.c.number)
)


class Exchange(NamedTuple):
    """A request, and the reply that its client got."""

    id: str
    model: str
    route: str
    """What the client asked for, as in `alias:support`."""
    request: dict[str, Any]
    """Its `messages` or `prompt`, and the fields that say what form the reply must have.

    `has_instructions` says that the first message is a response's `instructions`, which no later response inherits.
    """
    reply: dict[str, Any]
    """The first choice, as an assistant's message."""
    finished: bool
    """False if anything cut the reply short."""
    seconds: float
    at: float
    outcome: CountedOutcome = "answered"
    status: int | None = None
    """The HTTP status that the client got."""
    error: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    user: str | None = None
    """The end user, as the client named them."""
    cached_tokens: int = 0
    """How many of the prompt's tokens were read from the provider's cache."""
    cache_write_tokens: int = 0

    @property
    def is_answered(self) -> bool:
        return self.outcome in ("answered", "audit")


@dataclass(frozen=True)
class Entry:
    exchange: Exchange
    correction: str | None = None
    """The reply that should have been given. Calls to tools are written as JSON."""
    up: bool | None = None
    comment: str | None = None
    proposal: str | None = None
    """A correction that is not trained on until an admin accepts it."""


@dataclass(frozen=True)
class Search:
    """Which entries to find. They must meet every condition that is given."""

    name: str | None = None
    """A model, an alias or an arena."""
    since: float = 0
    until: float | None = None
    text: str | None = None
    """Occurs in the request, the reply, the user or the error, in any case."""
    outcome: Outcome | None = None
    up: bool | None = None
    proposed: bool = False
    disagreed: bool = False
    """A model on trial gave another reply."""


_WITH_THUMBS = sa.select(
    *requests.c[(*Exchange._fields, "number", "correction")], *thumbs.c["up", "comment", "proposal"]
).outerjoin_from(requests, thumbs, thumbs.c.reply_id == requests.c.id)


class RequestLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, exchanges: Sequence[Exchange], days: float) -> None:
        def add_new(connection: sa.Connection, batch: Sequence[Exchange]) -> None:
            # A correction may have stored its request before the gateway's batch arrives.
            new = {each.id: each for each in batch}
            for id in connection.scalars(sa.select(requests.c.id).where(requests.c.id.in_(new))):
                del new[id]
            if new:
                _insert(connection, list(new.values()), days)

        self._database.write_in_turns(exchanges, add_new)

    def get(self, id: str) -> Entry | None:
        with self._database.read() as connection:
            logged = _entries(connection, connection.execute(_WITH_THUMBS.where(requests.c.id == id)).all())
            return next(iter(logged or _thumbed(connection, thumbs.c.reply_id == id)), None)

    def newest(self, search: Search, limit: int | None, before: Exchange | None = None) -> list[Entry]:
        """A page of entries, newest first. The next page is the one `before` this one's last exchange."""
        logged, unlogged = _period(requests.c.at, search), _period(thumbs.c.at, search) & _rated(search)
        if before:  # requests that ended at the same instant are in the order in which they were logged
            number = sa.select(requests.c.number).filter_by(id=before.id).correlate(None).scalar_subquery()
            is_earlier = (requests.c.at < before.at) | (requests.c.number < number)
            logged &= (requests.c.at <= before.at) & is_earlier
            unlogged &= thumbs.c.at < before.at
        if search.name is not None:
            unlogged &= _is_named(thumbs.c.model, search.name) | (thumbs.c.arena == search.name)
        with closing(self._find(search, logged, newest_first=True)) as entries:
            found = list(islice(entries, limit))
        if search.outcome in (None, "answered") and not search.disagreed:
            with self._database.read() as connection, closing(_thumbed(connection, unlogged)) as entries:
                found += islice((each for each in entries if _holds(each, search.text)), limit)
        return sorted(found, key=lambda entry: -entry.exchange.at)[:limit]

    def each(self, search: Search) -> Iterator[Entry]:
        """The logged entries, oldest first."""
        return self._find(search, _period(requests.c.at, search), newest_first=False)

    def correct(self, exchange: Exchange, text: str) -> None:
        self.correct_all([(exchange, text)])

    def correct_all(self, corrections: Sequence[tuple[Exchange, str]]) -> None:
        """Store all of the corrections or none, each in place of any proposal. Their requests then never expire."""
        with self._database.write() as connection:
            for exchange, text in corrections:
                _keep(connection, exchange, correction=text)
                connection.execute(thumbs.update().filter_by(reply_id=exchange.id).values(proposal=None))

    def propose(self, exchange: Exchange, text: str) -> None:
        """Add a proposal to the reply's thumb. Its request does not expire while the proposal waits."""
        with self._database.write() as connection:
            _keep(connection, exchange)
            connection.execute(thumbs.update().filter_by(reply_id=exchange.id).values(proposal=text))

    def reject(self, id: str, days: float | None) -> None:
        with self._database.write() as connection:
            connection.execute(thumbs.update().filter_by(reply_id=id).values(proposal=None))
            _let_expire(connection, id, days)
        pictures.delete_unused(self._database)

    def withdraw(self, id: str, days: float | None) -> None:
        with self._database.write() as connection:
            connection.execute(requests.update().filter_by(id=id).values(correction=None))
            _let_expire(connection, id, days)
        pictures.delete_unused(self._database)

    def counts(self) -> list[dict[str, Any]]:
        """How many requests each model has logged under each name, and what people said of them."""
        corrected = requests.c.correction.is_not(None)
        kinds = {
            "corrected": corrected & (requests.c.corrected_at > 0),
            "proposed": _has_thumb(thumbs.c.proposal.is_not(None)),
            "thumbs_down_uncorrected": _has_thumb(~thumbs.c.up) & ~corrected,
        }
        names = request_counts.c["route", "model"]
        totals = (
            sa.select(*names, sa.func.sum(request_counts.c.requests).label("total"))
            .group_by(*names)
            .order_by(*names)
        )
        with self._database.read() as connection:
            feedback = {
                kind: Counter(
                    map(tuple, connection.execute(sa.select(*requests.c["route", "model"]).where(which)))
                )
                for kind, which in kinds.items()
            }
            return [
                {"route": row.route, "model": row.model, "requests": int(row.total)}
                | {kind: counts[row.route, row.model] for kind, counts in feedback.items()}
                for row in connection.execute(totals)
                if row.total > 0
            ]

    def version(self) -> str:
        """A token that changes with each request, correction, thumb and deletion. Computing it scans no requests."""
        ends = (
            *(sa.func.sum(request_counts.c.requests), sa.func.max(requests.c.at)),
            *(sa.func.max(requests.c.corrected_at), sa.func.max(thumbs.c.at)),
        )
        with self._database.read() as connection:
            return str(
                connection.execute(sa.select(*(sa.select(end).scalar_subquery() for end in ends))).one()
            )

    def expire(self, days: float | None) -> None:
        """Delete the requests whose retention period has ended, or that are older than the current setting, `days`."""
        now, may_expire = time.time(), requests.c.expires_at.is_not(None)
        ended = [requests.c.expires_at < now, *([requests.c.at < now - days * 86_400] if days else [])]
        with self._database.read() as connection:
            numbers = {
                number
                for condition in ended
                for number in connection.scalars(sa.select(requests.c.number).where(condition, may_expire))
            }
        # A request may be corrected before its turn comes.
        self._database.write_in_turns(
            sorted(numbers), lambda connection, batch: delete_requests(connection, batch, may_expire)
        )
        pictures.delete_unused(self._database)

    def _find(
        self, search: Search, condition: sa.ColumnElement[bool], *, newest_first: bool
    ) -> Generator[Entry, None, None]:
        order = [each.desc() if newest_first else each for each in requests.c["at", "number"]]
        query = _WITH_THUMBS.where(condition, _may_hold(search.text)).order_by(*order)
        with self._database.read() as connection, ExitStack() as cursors:
            results = [
                cursors.enter_context(
                    connection.execute(query.where(part).execution_options(yield_per=_PAGE))
                )
                for part in _parts(connection, search)
            ]
            rows = heapq.merge(*results, key=lambda row: (row.at, row.number), reverse=newest_first)
            while page := list(islice(rows, _PAGE)):
                yield from (entry for entry in _entries(connection, page) if _holds(entry, search.text))


# Writing.


def _insert(connection: sa.Connection, exchanges: Sequence[Exchange], days: float) -> None:
    rows, links, values, chats = [], [], {}, {}
    for each in exchanges:
        request = each.request
        if pictures.urls_in(request.get("messages")):
            chats[each.id] = pictures.store(connection, request["messages"])
            request = request | {"messages": chats[each.id]}
        short, long = _split(request)
        rows.append(each._asdict() | {"request": short, "expires_at": each.at + days * 86_400})
        for place, value in long.items():
            values[digest := hashlib.blake2b(json.dumps(value).encode(), digest_size=16).digest()] = value
            links.append((each.id, place, digest))
    inserted = connection.execute(requests.insert().returning(*requests.c["id", "number"]), rows)
    numbers = {row.id: row.number for row in inserted}
    for id, messages in chats.items():
        pictures.link(connection, messages, request=id)
    if links:
        stored = {digest: _store_text(connection, digest, value) for digest, value in values.items()}
        connection.execute(
            request_texts.insert(),
            [{"request": numbers[id], "place": place, "text": stored[digest]} for id, place, digest in links],
        )
    groups = Counter((each.route, each.model, each.outcome) for each in exchanges)
    add_to_sums(connection, request_counts, {group: [count] for group, count in groups.items()})


def _split(request: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The request with null in place of each long message and field, and those by their places."""
    long = {}

    def shortened(field: str, place: str, value: Any) -> Any:
        if len(json.dumps(value)) < _SHARED_FROM_BYTES:
            return value
        long[place] = {field: value}
        return None

    short = {
        field: [shortened(field, str(index), message) for index, message in enumerate(value)]
        if field == "messages" and isinstance(value, list)
        else shortened(field, field, value)
        for field, value in request.items()
    }
    return short, long


def _store_text(connection: sa.Connection, digest: bytes, value: Any) -> int:
    number = connection.scalar(_TEXT_BY_DIGEST, {"digest": digest})
    return int(number or connection.execute(_NEW_TEXT, {"digest": digest, "value": value}).scalar_one())


def delete_requests(
    connection: sa.Connection, numbers: Sequence[int], *conditions: sa.ColumnElement[bool]
) -> None:
    """Delete those of these requests that meet the conditions, and the texts that no other request has."""
    theirs = sa.select(request_texts.c.text).where(request_texts.c.request.in_(numbers)).distinct()
    used = connection.scalars(theirs).all()
    delete = requests.delete().where(requests.c.number.in_(numbers), *conditions)
    groups = Counter(map(tuple, connection.execute(delete.returning(*requests.c[_GROUP]))))
    add_to_sums(connection, request_counts, {group: [-count] for group, count in groups.items()})
    if used:
        connection.execute(_DELETE_UNUSED_TEXT, [{"used": number} for number in used])


def _keep(connection: sa.Connection, exchange: Exchange, **values: Any) -> None:
    """Keep a request from expiring, and store it if it was never logged."""
    if not connection.scalar(sa.select(requests.c.number).filter_by(id=exchange.id)):
        _insert(connection, [exchange], 0)
    values |= {"corrected_at": time.time(), "expires_at": None}
    connection.execute(requests.update().filter_by(id=exchange.id).values(values))


def _let_expire(connection: sa.Connection, id: str, days: float | None) -> None:
    """Restore a request's usual retention of `days`, unless a correction or a proposal still needs it."""
    now, is_it = time.time(), requests.c.id == id
    proposed = sa.exists().where(thumbs.c.reply_id == id, thumbs.c.proposal.is_not(None))
    unneeded = requests.update().where(is_it, requests.c.correction.is_(None), ~proposed)
    connection.execute(unneeded.values(expires_at=requests.c.at + (days or 0) * 86_400, corrected_at=now))
    numbers = connection.scalars(sa.select(requests.c.number).where(is_it)).all()
    delete_requests(connection, numbers, requests.c.expires_at <= now)


# Reading.


def _parts(connection: sa.Connection, search: Search) -> list[sa.ColumnElement[bool]]:
    """Split a search into conditions that an index can each answer without reading other requests."""
    queues = []
    if search.up is not None or search.proposed:
        queues.append(_has_thumb(_rated(search)))
    if search.disagreed:
        queues.append(requests.c.id.in_(sa.select(shadow_calls.c.reply_id).filter_by(agrees=False)))
    if search.name is None and search.outcome is None:
        return [sa.and_(sa.true(), *queues)]
    query = sa.select(*request_counts.c[_GROUP])
    if search.outcome:
        query = query.filter_by(outcome=search.outcome)
    if search.name is not None:
        is_arena = request_counts.c.route == f"arena:{search.name}"
        query = query.where(_is_named(request_counts.c.model, search.name) | is_arena)
    groups = connection.execute(query).all()
    if queues:
        # A queue is short, so its requests are looked up by id. Adding "" keeps SQLite off the index of groups.
        is_in_a_group = sa.tuple_(*(each + "" for each in requests.c[_GROUP])).in_(
            [tuple(each) for each in groups]
        )
        return [sa.and_(*queues, is_in_a_group)]
    return [
        sa.and_(*(requests.c[name] == value for name, value in each._asdict().items())) for each in groups
    ]


def _entries(connection: sa.Connection, rows: Sequence[_Row]) -> list[Entry]:
    """The entries of these rows, with their shared texts put back."""
    by_number = {row.number: row.request for row in rows}
    theirs = request_texts.c.request.in_(by_number)
    shared = texts.c.number.in_(sa.select(request_texts.c.text).where(theirs))
    values = {row.number: row.value for row in connection.execute(texts.select().where(shared))}
    for number, place, text in connection.execute(request_texts.select().where(theirs)):
        if place.isdecimal():
            by_number[number]["messages"][int(place)] = values[text]["messages"]
        else:
            by_number[number].update(values[text])
    return [
        Entry(Exchange(*exchange), correction, up, comment, proposal)
        for *exchange, _, correction, up, comment, proposal in rows
    ]


def _thumbed(connection: sa.Connection, condition: sa.ColumnElement[bool]) -> Generator[Entry, None, None]:
    """The replies that were not logged, but whose chat was stored with their thumb, newest first."""
    unlogged = thumbs.c.reply.is_not(None) & ~sa.exists().where(requests.c.id == thumbs.c.reply_id)
    with connection.execute(thumbs.select().where(condition, unlogged).order_by(thumbs.c.at.desc())) as rows:
        for row in rows:
            yield Entry(_exchange_of(row), None, row.up, row.comment, row.proposal)


def _may_hold(text: str | None) -> sa.ColumnElement[bool]:
    """A quick test of the stored JSON, which every request that holds the text passes. `_holds` has the last word."""
    # JSON writes any letter outside ASCII as an escape, whose case SQL cannot fold. So such letters are left out.
    foldable = "".join(
        "\0" if not each.isascii() and each.lower() != each.upper() else each for each in text or ""
    )
    if not (longest := max(foldable.split("\0"), key=len)):
        return sa.true()

    def has_it(column: sa.ColumnElement[Any]) -> sa.ColumnElement[bool]:
        return sa.cast(column, sa.Text).icontains(json.dumps(longest)[1:-1], autoescape=True)

    in_shared_text = sa.exists().where(
        request_texts.c.request == requests.c.number,
        # Adding 0 keeps SQLite from trying each matching text on each request.
        (request_texts.c.text + 0).in_(sa.select(texts.c.number).where(has_it(texts.c.value))),
    )
    return sa.or_(*map(has_it, requests.c["request", "reply", "correction", "user", "error"]), in_shared_text)


def _holds(entry: Entry, text: str | None) -> bool:
    def is_in(value: Any) -> bool:
        if isinstance(value, dict):
            return any(
                is_in(inner) for name, inner in value.items() if name not in ("role", "type", "image_url")
            )
        if isinstance(value, list):
            return any(map(is_in, value))
        return isinstance(value, str) and str(text).lower() in value.lower()

    each = entry.exchange
    return not text or is_in([each.request, each.reply, entry.correction, each.user, each.error])


def _period(at: sa.ColumnElement[float], search: Search) -> sa.ColumnElement[bool]:
    since = at >= search.since if search.since else sa.true()
    return since if search.until is None else since & (at < search.until)


def _rated(search: Search) -> sa.ColumnElement[bool]:
    rated = sa.true() if search.up is None else thumbs.c.up == search.up
    return rated & thumbs.c.proposal.is_not(None) if search.proposed else rated


def _has_thumb(condition: sa.ColumnElement[bool]) -> sa.ColumnElement[bool]:
    return requests.c.id.in_(sa.select(thumbs.c.reply_id).where(condition).correlate(None))


def _is_named(model: sa.ColumnElement[str], name: str) -> sa.ColumnElement[bool]:
    """Match a model by its id. An alias matches all of its versions, whichever name a request asked for."""
    is_alias = sa.exists().where(promotions.c.name == name)
    return (model == name) | model.in_(
        sa.select(submissions.c.id).where(submissions.c.name == name, is_alias)
    )


def _exchange_of(thumb: _Row) -> Exchange:
    route = f"arena:{thumb.arena}" if thumb.arena else f"model:{thumb.model}"
    reply = {"role": "assistant", "content": thumb.reply}
    return Exchange(
        thumb.reply_id, thumb.model, route, {"messages": thumb.messages}, reply, True, 0, thumb.at
    )
