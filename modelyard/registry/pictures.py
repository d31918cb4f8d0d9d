"""The pictures of logged requests, battles and thumbs.

Each is stored once, by its hash, and its messages name it as `picture:SHA256`. A row of `picture_uses` says that a
request, a battle or a thumb has it, and is deleted with that row. A picture that has no use left is then deleted too.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from modelyard.chat.pictures import (
    PICTURES_FOLDER,
    PictureError,
    data_url,
    is_data_url,
    picture_reference,
    picture_size,
    picture_urls,
    read_data_url,
    referenced_hash,
    replace_pictures,
)
from modelyard.registry.database import Database
from modelyard.registry.tables import picture_uses, pictures

LEFT_OUT = "characters of inline data, which the log does not keep"
_INLINE_CHARACTERS = 16_384


def left_out(data: str) -> str:
    """A placeholder for inline data that is not stored, unless it is too short to matter."""
    return f"[{len(data):,} {LEFT_OUT}]" if len(data) > _INLINE_CHARACTERS else data


def urls_in(messages: object) -> list[str]:
    """The pictures of a caller's messages. Malformed messages have none."""
    if isinstance(messages, list) and all(isinstance(each, dict) for each in messages):
        return picture_urls(messages)
    return []


def store(connection: sa.Connection, messages: Any) -> Any:
    """Store the pictures that messages hold, and return the messages with their hashes. Call `link` next."""

    def stored(url: str) -> str:
        if not is_data_url(url):
            return url
        try:
            picture_size(data := read_data_url(url))
        except PictureError:
            return left_out(url)
        digest = referenced_hash(reference := picture_reference(data))
        if not connection.scalar(sa.select(pictures.c.digest).filter_by(digest=digest)):
            connection.execute(pictures.insert(), {"digest": digest, "data": data})
        return reference

    return replace_pictures(messages, stored) if urls_in(messages) else messages


def link(connection: sa.Connection, messages: object, **owner: str) -> None:
    """Record that a `request`, a `battle` or a `thumb`, given by its id, has the pictures of these messages."""
    if digests := set(filter(None, map(referenced_hash, urls_in(messages)))):
        connection.execute(picture_uses.insert(), [{"picture": digest, **owner} for digest in digests])


def unlink(connection: sa.Connection, owner: str, ids: Iterable[Any]) -> None:
    """Drop the uses of battles or thumbs that lose their text, but stay."""
    connection.execute(picture_uses.delete().where(picture_uses.c[owner].in_(ids)))


def delete_unused(database: Database) -> None:
    database.change_in_turns(
        pictures.delete(), ~sa.exists().where(picture_uses.c.picture == pictures.c.digest)
    )


def count(database: Database) -> int:
    with database.read() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(pictures)) or 0


def find(database: Database, url: str) -> bytes | None:
    with database.read() as connection:
        data: bytes | None = connection.scalar(
            sa.select(pictures.c.data).filter_by(digest=referenced_hash(url))
        )
    return data


def restored(database: Database, messages: Any) -> Any:
    """Stored messages with their pictures as data URLs again."""

    def inline(url: str) -> str:
        return data_url(data) if (data := find(database, url)) else url

    return replace_pictures(messages, inline) if urls_in(messages) else messages


def copy_to(database: Database, messages: object, folder: Path) -> bool:
    """Write the messages' pictures beside a data file in `folder`. Returns False if any is not stored."""
    found = {}
    for url in urls_in(messages):
        if not (digest := referenced_hash(url)):
            return False
        if not (path := folder / PICTURES_FOLDER / digest).exists():
            if (data := find(database, url)) is None:
                return False
            found[path] = data
    for path, data in found.items():
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    return True
