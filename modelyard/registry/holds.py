"""Holds and uploads. A hold records that something needs an artifact, and one without holds may be deleted."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import NamedTuple

import sqlalchemy as sa

from modelyard.registry.database import Database
from modelyard.registry.records import Upload
from modelyard.registry.tables import garbage, holds, uploads


class Hold(NamedTuple):
    key: str
    holder: str
    attempt: int


class Holds:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, key: str, holder: str, attempt: int = 0) -> None:
        with self._database.write() as connection:
            hold = {"key": key, "holder": holder, "attempt": attempt}
            if not connection.execute(holds.select().filter_by(**hold)).first():
                connection.execute(holds.insert().values(hold))

    def drop(self, holder: str, prefix: str = "", up_to_attempt: int = 0) -> set[str]:
        """Release holds, and return their keys. Later attempts keep theirs, so a redeployment loses nothing."""
        chosen = (holds.c.holder == holder) & (holds.c.attempt <= up_to_attempt)
        statement = holds.delete().where(chosen, holds.c.key.startswith(prefix, autoescape=True))
        with self._database.write() as connection:
            keys = set(connection.scalars(statement.returning(holds.c.key)))
            for key in keys:
                connection.execute(garbage.delete().filter_by(key=key))
                if not connection.execute(holds.select().filter_by(key=key)).first():
                    connection.execute(garbage.insert().values(key=key, at=time.time()))
        return keys

    def garbage(self) -> dict[str, float]:
        """The keys that have lost their last hold, and when. One may have been held again since."""
        with self._database.read() as connection:
            return dict(connection.execute(sa.select(garbage.c.key, garbage.c.at)).all())

    def held(self) -> set[str]:
        with self._database.read() as connection:
            return set(connection.scalars(sa.select(holds.c.key).distinct()))

    def each(self) -> set[Hold]:
        with self._database.read() as connection:
            return set(map(Hold._make, connection.execute(holds.select())))

    def all(self) -> dict[str, set[str]]:
        """Each held key, with its holders."""
        found: dict[str, set[str]] = {}
        for hold in self.each():
            found.setdefault(hold.key, set()).add(hold.holder)
        return found

    def holders(self, prefix: str) -> set[str]:
        """The holders of the keys that start with `prefix`."""
        query = sa.select(holds.c.holder).where(holds.c.key.startswith(prefix, autoescape=True))
        with self._database.read() as connection:
            return set(connection.scalars(query.distinct()))

    def if_unheld(self, key: str, action: Callable[[], None]) -> bool:
        """Run a quick `action` if nobody holds `key`, and return whether it ran. No hold can be added meanwhile."""
        with self._database.write() as connection:
            if connection.execute(holds.select().filter_by(key=key)).first():
                return False
            action()
            return True


class Uploads:
    def __init__(self, database: Database) -> None:
        self._database = database

    def add(self, upload: Upload) -> None:
        with self._database.write() as connection:
            connection.execute(uploads.delete().filter_by(id=upload.id))
            connection.execute(uploads.insert().values(asdict(upload)))

    def delete(self, id: str) -> None:
        with self._database.write() as connection:
            connection.execute(uploads.delete().filter_by(id=id))

    def all(self) -> list[Upload]:
        with self._database.read() as connection:
            return [
                Upload(**row)
                for row in connection.execute(uploads.select().order_by(uploads.c.at)).mappings()
            ]
