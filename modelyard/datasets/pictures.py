"""Puts a record's pictures into its turns, and checks them.

A record has a picture in a part of a turn, or in a column, with `<image>` in the text where it belongs. At first a
part holds the picture's address as the record gave it: a path, a URL or a data URL. `PictureLoader` then reads and
checks the file, and replaces the address with `picture:SHA256`.
"""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from modelyard.chat.messages import Message, Part
from modelyard.chat.pictures import (
    PICTURES_FOLDER,
    PLACEHOLDER,
    PictureError,
    check_file_size,
    data_url,
    is_data_url,
    media_type,
    open_picture,
    part_url,
    picture_part,
    picture_reference,
    picture_size,
    picture_urls,
    read_data_url,
    referenced_hash,
    replace_pictures,
)
from modelyard.datasets.content import ONLY_PICTURES, PICTURE_COLUMNS, addresses_of, is_picture_name
from modelyard.datasets.picture_files import copy_name, find_picture
from modelyard.datasets.records import column_key, with_paths
from modelyard.datasets.values import BadRecordError, LeftOutError, is_blank, looks_like_list
from modelyard.store.sources.datasets import is_remote

USUAL_PICTURE_TOKENS = 1000
"""About what hosted models count for a picture, for estimates of cost."""

_Fields = dict[str, Any]
_SIDES = ("messages", "prompt", "chosen", "rejected", "completion")
_SAMPLE_RECORDS = 1000
_EMPTY_PART = re.compile(r"""["']type["']: ?["']image["']""")


def pictures_of(row: Mapping[str, Any]) -> list[str]:
    """The URL of each picture in a row of any kind."""
    return [url for side in _SIDES if side in row for url in picture_urls(row[side])]


def _has_parts(row: Mapping[str, Any]) -> bool:
    """A quick test for pictures, since a row's turn is a list of parts only if it has one."""
    for turns in row.values():
        for turn in turns if isinstance(turns, list) else ():
            if isinstance(turn.get("content"), list):
                return True
    return False


def with_urls(row: Any, replace: Callable[[str], str]) -> Any:
    """A row of any kind, with each picture's URL passed through `replace`."""
    return row | {side: replace_pictures(row[side], replace) for side in _SIDES if side in row}


def inlined(row: Any, folder: Path) -> Any:
    """A stored row as a model is sent it, with data URLs for the pictures that `folder` holds."""
    return with_urls(row, lambda url: data_url((folder / copy_name(url)).read_bytes()))


class PictureLoader:
    """Reads and checks pictures. It holds the files of the latest record, for whoever takes that record's rows."""

    def __init__(
        self,
        hosts: Collection[str] = (),
        downloads: Path | None = None,
        *,
        quick: bool = False,
        text_only: Collection[Path] = (),
    ) -> None:
        """`downloads` keeps what was fetched. A `quick` loader neither decodes a picture nor fetches one.

        Of the data files in the `text_only` folders, the rows with pictures are left out.
        """
        self.hosts, self._downloads, self._is_quick, self._text_only = hosts, downloads, quick, text_only
        self._checked: set[str] = set()
        self.latest: dict[str, bytes] = {}

    def load(self, rows: list[Any], given: list[str] | None, folder: Path) -> list[Any]:
        """One record's rows with their pictures. `given` is what `PictureColumns.take` found."""
        self.latest = {}
        if given is None and not any(map(_has_parts, rows)):
            return rows
        found: dict[str, str] = {}

        def reference(address: str) -> str:
            if folder in self._text_only:
                raise LeftOutError("they have pictures, and this model reads only text.")
            if address not in found:
                found[address] = self._load(address, folder)
            return found[address]

        return [with_urls(_placed(row, given), reference) for row in rows]

    def inlined(self, row: Any) -> Any:
        """A row of the latest record, with data URLs."""
        return (
            with_urls(row, lambda url: data_url(self.latest[url]))
            if self.latest and not self._is_quick
            else row
        )

    def save(self, rows: Iterable[Mapping[str, Any]], folder: Path) -> None:
        """Write the pictures of these rows of the latest record to `pictures/SHA256` in `folder`, once each."""
        for url in (url for row in rows for url in pictures_of(row)) if self.latest else ():
            if not (path := folder / copy_name(url)).exists():
                (folder / PICTURES_FOLDER).mkdir(parents=True, exist_ok=True)
                path.write_bytes(self.latest[url])

    def fetch(self, url: str) -> bytes:
        from modelyard.store.sources.pictures import fetch_picture, require_allowed

        require_allowed(url, self.hosts)
        if self._downloads is None:
            return fetch_picture(url, self.hosts)
        if not (path := self._downloads / copy_name(url)).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".partial").write_bytes(fetch_picture(url, self.hosts))
            path.with_suffix(".partial").replace(path)
        return path.read_bytes()

    def can_reach(self, address: str, folder: Path) -> bool:
        if is_remote(address):
            from modelyard.store.sources.pictures import host_of

            return host_of(address) in self.hosts
        with suppress(BadRecordError):
            return is_data_url(address) or bool(find_picture(address, folder))
        return False

    def _load(self, address: str, folder: Path) -> str:
        name = "its picture" if is_data_url(address) else f"its picture {address[:200]!r}"
        try:
            if is_data_url(address):
                data = read_data_url(address, name)
            elif is_remote(address):
                from modelyard.store.sources.pictures import require_allowed, shown_url

                require_allowed(address, self.hosts)
                if self._is_quick:
                    return picture_reference(address.encode())
                name, data = f"its picture {shown_url(address)}", self.fetch(address)
            else:
                check_file_size((path := find_picture(address, folder)).stat().st_size, name)
                data = path.read_bytes()
            if (reference := picture_reference(data)) not in self._checked:
                (picture_size if self._is_quick else open_picture)(data, name)
        except PictureError as error:
            raise BadRecordError(re.sub("^The picture", "its picture", str(error))) from None
        except PermissionError:
            raise BadRecordError(f"{name} may not be read. Check its permissions.") from None
        self._checked.add(reference)
        self.latest[reference] = data
        return reference


class PictureColumns:
    """Takes the columns of pictures out of one file's records. `records` yields them all anew."""

    def __init__(
        self, path: Path, loader: PictureLoader, named: str | None, records: Callable[[], Iterable[_Fields]]
    ) -> None:
        self._folder, self._loader, self._records = path.parent, loader, records
        self._named = named and column_key(named)

    def take(self, fields: _Fields) -> tuple[_Fields, list[str] | None]:
        """The record without those columns, and their addresses. That is None if it has no such column."""
        if self._named:
            fields = with_paths(fields, [self._named])
            columns = [key for key in fields if column_key(key) == self._named]
        else:
            columns = [
                key
                for key, value in fields.items()
                if (self._holds_pictures(key, fields) if key in PICTURE_COLUMNS else _is_embedded(value))
            ]
        if not columns:
            return fields, None
        addresses = [address for column in columns for address in addresses_of(fields[column])]
        return {key: value for key, value in fields.items() if key not in columns}, addresses

    def refuse_unused(self, unused: Mapping[str, Any], has_placeholder: bool) -> None:
        """Refuse a prompt whose picture is in a column that is not read, since the model would answer without it."""
        for key, value in unused.items():
            if (
                is_picture_name(value)
                and not is_remote(value)
                and (has_placeholder or self._can_reach(value))
            ):
                raise BadRecordError(
                    f"its column {key[:40]!r} names a picture, which would not be sent. Rename the column to "
                    "`images`, or remove it."
                )

    def _holds_pictures(self, column: str, fields: _Fields) -> bool:
        """A single address may only be a catalogue's link. It is a picture if the text or the files say so."""
        if not isinstance(value := fields[column], str) or is_blank(value) or looks_like_list(value):
            return not isinstance(value, int | float)
        if column == "images" and is_picture_name(value) and not is_remote(value):
            return True
        if self._can_reach(value) or self._has_pictures:
            return True
        return PLACEHOLDER in (text := str(fields)) or _EMPTY_PART.search(text) is not None

    @cached_property
    def _has_pictures(self) -> bool:
        """Whether other rows' pictures are there. This row's is then missing, and must not be dropped silently."""
        values = (
            fields.get(key) for fields in islice(self._records(), _SAMPLE_RECORDS) for key in PICTURE_COLUMNS
        )
        return any(isinstance(value, str) and self._can_reach(value) for value in values)

    def _can_reach(self, value: str) -> bool:
        with suppress(BadRecordError):
            return any(self._loader.can_reach(address, self._folder) for address in addresses_of(value))
        return False


def _is_embedded(value: Any) -> bool:
    """Whether a value is a picture as the Hub's Parquet files hold one, or a list of them. Audio looks the same."""
    if isinstance(value, str):
        return value.startswith("picture:") and referenced_hash(value) is not None  # as `forget` leaves it
    if isinstance(value, list) and value:
        value = value[0]
    data = value.get("bytes") if isinstance(value, dict) else value
    if isinstance(data, str):
        return _is_embedded(data)
    return isinstance(data, bytes) and media_type(data).startswith("image/")


def _placed(row: Any, given: list[str] | None) -> Any:
    """Put the pictures where `<image>` or an empty picture part stands, or else before the first user turn's text."""
    side = "prompt" if "prompt" in row else "messages"
    turns: list[Message] = [
        _with_places(turn) if given is not None and turn["role"] == "user" else turn for turn in row[side]
    ]
    given, places = given or [], picture_urls(turns).count("")
    if given and not places:
        first = next(at for at, turn in enumerate(turns) if turn["role"] == "user")
        text = [] if turns[first]["content"] == ONLY_PICTURES else _parts(turns[first])
        turns[first] = {**turns[first], "content": [*map(picture_part, given), *text]}
    elif places != len(given):
        raise BadRecordError(
            f"its text has {places} places for a picture, such as {PLACEHOLDER}, but it has {len(given)} under "
            "`images`. Give one picture for each place."
        )
    addresses = iter(given)
    return row | {side: replace_pictures(turns, lambda url: url or next(addresses))}


def _with_places(turn: Message) -> Message:
    """Turn each `<image>` into an empty picture part. The spacing around it goes, since templates add their own."""
    parts: list[Part] = []
    for part in _parts(turn):
        if part["type"] != "text" or PLACEHOLDER not in part["text"]:
            parts.append(part)
            continue
        for at, text in enumerate(part["text"].split(PLACEHOLDER)):
            parts += [picture_part("")] if at else []
            parts += [{"type": "text", "text": text.strip()}] if text.strip() else []
    return {**turn, "content": parts} if any(part_url(part) is not None for part in parts) else turn


def _parts(turn: Message) -> list[Part]:
    content = turn["content"]
    return content if isinstance(content, list) else [{"type": "text", "text": content}]
