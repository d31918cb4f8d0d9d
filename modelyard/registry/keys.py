"""API keys. Only a hash is stored; a key has 256 random bits, so a fast hash is enough."""

import hashlib
import re
import secrets
import time
from dataclasses import asdict, dataclass
from enum import StrEnum

import sqlalchemy as sa

from modelyard.core.errors import ConflictError, InputError, NotFoundError
from modelyard.core.schema import suggest
from modelyard.registry.database import Database
from modelyard.registry.tables import api_keys, installation

_OLDEST_FIRST = api_keys.select().order_by(api_keys.c.created_at)


class Role(StrEnum):
    CHAT = "chat"
    """May chat, vote and read the leaderboard."""
    ADMIN = "admin"
    """May do everything."""


@dataclass(frozen=True)
class Key:
    name: str
    role: Role
    ending: str
    """The secret's last four characters, so that its owner can recognise it."""
    created_at: float
    revoked_at: float | None = None
    requests_per_minute: int | None = None


class Keys:
    def __init__(self, database: Database) -> None:
        self._database = database

    def create(self, name: str, role: Role, requests_per_minute: int | None = None) -> str:
        """Create a key and return its secret, which is not stored and cannot be shown again."""
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}", name):
            raise InputError(f"{name!r} cannot name a key. Use up to 64 letters, digits and . _ @ -")
        secret = f"sk-yard-{secrets.token_hex(32)}"
        key = Key(name, role, secret[-4:], time.time(), None, requests_per_minute)
        with self._database.write() as connection:
            if connection.execute(api_keys.select().where(_in_use(name))).first():
                raise ConflictError(f"There is a key '{name}' already. Revoke it, or choose another name.")
            connection.execute(api_keys.insert().values(digest=digest(secret), **asdict(key)))
        return secret

    def all(self) -> list[Key]:
        """Every key, oldest first, revoked ones included."""
        with self._database.read() as connection:
            return list(by_digest(connection).values())

    def revoke(self, name: str) -> None:
        self._change(name, revoked_at=time.time())

    def limit(self, name: str, requests_per_minute: int | None) -> None:
        self._change(name, requests_per_minute=requests_per_minute)

    def _change(self, name: str, **values: object) -> None:
        with self._database.write() as connection:
            if connection.execute(api_keys.update().where(_in_use(name)).values(values)).rowcount:
                return
        names = [key.name for key in self.all() if key.revoked_at is None]
        raise NotFoundError(f"No key '{name}' is in use. {suggest(name, names) if names else 'None is.'}")


def digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


def installation_id(database: Database) -> str:
    with database.read() as connection:
        return str(connection.execute(installation.select()).one().id)


def endpoint_key(database: Database) -> str:
    with database.read() as connection:
        return str(connection.execute(installation.select()).one().endpoint_key)


def by_digest(connection: sa.Connection) -> dict[str, Key]:
    return {
        row.digest: Key(
            row.name, Role(row.role), row.ending, row.created_at, row.revoked_at, row.requests_per_minute
        )
        for row in connection.execute(_OLDEST_FIRST)
    }


def _in_use(name: str) -> sa.ColumnElement[bool]:
    return (api_keys.c.name == name) & api_keys.c.revoked_at.is_(None)
