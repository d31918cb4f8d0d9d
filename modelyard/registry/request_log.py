"""The requests that the gateway has logged, with their thumbs and corrections."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import sqlalchemy as sa

from modelyard.registry.database import Database
from modelyard.registry.tables import promotions, requests, submissions, thumbs

_WITH_THUMBS = sa.select(
    *requests.c["id", "model", "route", "request", "reply", "finished", "seconds", "at", "correction"],
    *thumbs.c["up", "comment", "proposal"],
).outerjoin_from(requests, thumbs, thumbs.c.reply_id == requests.c.id)


class Exchange(NamedTuple):
    """A request, and the reply that its client got."""

    id: str
    model: str
    route: str
    """What the client asked for, as in `alias:support`."""
    request: dict[str, Any]
    """Its `messages` or `prompt`, and the fields that say what form the reply must have."""
    reply: dict[str, Any]
    """The first choice, as an assistant's message."""
    finished: bool
    """False if the limit on tokens cut the reply short."""
    seconds: float
    at: float


@dataclass(frozen=True)
class Entry:
    exchange: Exchange
    correction: str | None = None
    """The reply that should have been given. Calls to tools are written as JSON."""
    up: bool | None = None
    comment: str | None = None
    proposal: str | None = None
    """A correction that is not trained on until an admin accepts it."""


class RequestLog:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, exchanges: Sequence[Exchange], days: float) -> None:
        rows = [each._asdict() | {"expires_at": each.at + days * 86_400} for each in exchanges]
        same_ids = sa.select(requests.c.id).where(requests.c.id.in_([each.id for each in exchanges]))
        with self._database.write() as connection:
            # A correction may have stored its request before the gateway's batch arrives.
            known = set(connection.scalars(same_ids))
            if new := [row for row in rows if row["id"] not in known]:
                connection.execute(requests.insert(), new)

    def get(self, id: str) -> Entry | None:
        found = [
            *self._entries(_WITH_THUMBS.where(requests.c.id == id)),
            *self._thumbed(thumbs.c.reply_id == id, 1),
        ]
        return next(iter(found), None)

    def newest(
        self, name: str | None, since: float, up: bool | None, limit: int | None, *, proposed: bool = False
    ) -> list[Entry]:
        rated = sa.true() if up is None else thumbs.c.up == up
        if proposed:
            rated &= thumbs.c.proposal.is_not(None)
        query = _WITH_THUMBS.where(_of(name), requests.c.at >= since, rated).order_by(requests.c.at.desc())
        named = sa.true() if name is None else _is_named(thumbs.c.model, name) | (thumbs.c.arena == name)
        found = [
            *self._entries(query.limit(limit)),
            *self._thumbed(rated & named & (thumbs.c.at >= since), limit),
        ]
        return sorted(found, key=lambda entry: -entry.exchange.at)[:limit]

    def each(self, name: str) -> Iterator[Entry]:
        """The entries of a model, an alias or an arena, oldest first."""
        return self._entries(_WITH_THUMBS.where(_of(name)).order_by(requests.c.number))

    def correct(self, exchange: Exchange, text: str) -> None:
        """Store a correction in place of any proposal. Its request then never expires."""
        with self._database.write() as connection:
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

    def withdraw(self, id: str, days: float | None) -> None:
        with self._database.write() as connection:
            connection.execute(requests.update().filter_by(id=id).values(correction=None))
            _let_expire(connection, id, days)

    def counts(self) -> list[dict[str, Any]]:
        """How many requests each model has answered under each name, and what people said of them."""
        corrected = requests.c.correction.is_not(None)
        query = _WITH_THUMBS.with_only_columns(
            *requests.c["route", "model"],
            sa.func.count().label("requests"),
            sa.func.count(sa.case((corrected, 1))).label("corrected"),
            sa.func.count(thumbs.c.proposal).label("proposed"),
            sa.func.count(sa.case((~corrected & ~thumbs.c.up, 1))).label("thumbs_down_uncorrected"),
        )
        with self._database.read() as connection:
            groups = requests.c["route", "model"]
            return [row._asdict() for row in connection.execute(query.group_by(*groups).order_by(*groups))]

    def version(self) -> str:
        """A token that changes with each request, correction, thumb and expiry. Computing it scans no requests."""
        ends = (
            *(sa.func.min(requests.c.expires_at), sa.func.max(requests.c.at)),
            *(sa.func.max(requests.c.corrected_at), sa.func.max(thumbs.c.at)),
        )
        with self._database.read() as connection:
            return str(
                connection.execute(sa.select(*(sa.select(end).scalar_subquery() for end in ends))).one()
            )

    def expire(self, days: float | None) -> None:
        """Delete the requests whose retention period has ended, or that are older than the current setting, `days`."""
        now = time.time()
        with self._database.write() as connection:
            connection.execute(requests.delete().where(requests.c.expires_at < now))
            if days:
                old = requests.c.expires_at.is_not(None) & (requests.c.at < now - days * 86_400)
                connection.execute(requests.delete().where(old))

    def _thumbed(self, condition: sa.ColumnElement[bool], limit: int | None) -> list[Entry]:
        """The replies that were not logged, but whose chat was stored with their thumb."""
        unlogged = thumbs.c.reply.is_not(None) & ~sa.exists().where(requests.c.id == thumbs.c.reply_id)
        with self._database.read() as connection:
            rows = connection.execute(
                thumbs.select().where(condition, unlogged).order_by(thumbs.c.at.desc()).limit(limit)
            )
            return [Entry(_exchange_of(row), None, row.up, row.comment, row.proposal) for row in rows]

    def _entries(self, query: sa.Select[*tuple[Any, ...]]) -> Iterator[Entry]:
        with self._database.read() as connection:
            for *exchange, correction, up, comment, proposal in connection.execute(
                query.execution_options(yield_per=1000)
            ):
                yield Entry(Exchange(*exchange), correction, up, comment, proposal)


def _keep(connection: sa.Connection, exchange: Exchange, **values: Any) -> None:
    """Keep a request from expiring, and store it if it was never logged."""
    values |= {"corrected_at": time.time(), "expires_at": None}
    if not connection.execute(requests.update().filter_by(id=exchange.id).values(values)).rowcount:
        connection.execute(requests.insert().values(exchange._asdict() | values))


def _let_expire(connection: sa.Connection, id: str, days: float | None) -> None:
    """Restore a request's usual retention of `days`, unless a correction or a proposal still needs it."""
    now, is_it = time.time(), requests.c.id == id
    proposed = sa.exists().where(thumbs.c.reply_id == id, thumbs.c.proposal.is_not(None))
    unneeded = requests.update().where(is_it, requests.c.correction.is_(None), ~proposed)
    connection.execute(unneeded.values(expires_at=requests.c.at + (days or 0) * 86_400, corrected_at=now))
    connection.execute(requests.delete().where(is_it, requests.c.expires_at <= now))


def _of(name: str | None) -> sa.ColumnElement[bool]:
    if name is None:
        return sa.true()
    return _is_named(requests.c.model, name) | (requests.c.route == f"arena:{name}")


def _is_named(model: sa.ColumnElement[str], name: str) -> sa.ColumnElement[bool]:
    """Match a model by its id. An alias matches all of its versions, whichever name a request asked for."""
    is_alias = sa.exists().where(promotions.c.name == name)
    return (model == name) | model.in_(
        sa.select(submissions.c.id).where(submissions.c.name == name, is_alias)
    )


def _exchange_of(thumb: sa.Row[*tuple[Any, ...]]) -> Exchange:
    route = f"arena:{thumb.arena}" if thumb.arena else f"model:{thumb.model}"
    reply = {"role": "assistant", "content": thumb.reply}
    return Exchange(
        thumb.reply_id, thumb.model, route, {"messages": thumb.messages}, reply, True, 0, thumb.at
    )
