"""Imports votes from a file: all of them or none, and never the same ones twice."""

import hashlib
import re
import secrets
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import RootModel

from modelyard.core.errors import InputError
from modelyard.core.schema import Name, Section, parse
from modelyard.datasets.records import column_key, place, scan_records
from modelyard.datasets.values import BadRecordError
from modelyard.registry.records import Source
from modelyard.registry.votes import Ballot, Battle, ImportedFile, Votes, Winner

_COLUMNS = {
    "model_a": ("model_a", "left"),
    "model_b": ("model_b", "right"),
    "winner": ("winner",),
    "voter": ("voter", "worker"),
    "prompt": ("prompt",),
    "reply_a": ("reply_a", "response_a"),
    "reply_b": ("reply_b", "response_b"),
}
_REQUIRED = ("model_a", "model_b", "winner")
_FIELD_OF = {name: field for field, names in _COLUMNS.items() for name in names}
_WINNERS: dict[str, Winner] = {
    "model_a": "a",
    "left": "a",
    "model_b": "b",
    "right": "b",
    "tie": "tie",
    "tie_(bothbad)": "tie",
    "both_bad": "tie",
    "draw": "tie",
}
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
_DIGEST_SIZE = 8
_PROBLEMS_SHOWN = 10


class ImportSummary(Section):
    arena: str
    rows: int
    imported: int
    already_imported: int
    over_cap: int
    """Votes that were imported but not counted, because their voter had reached the arena's cap."""
    models: int
    notes: list[str]
    """What had to be assumed to read the file."""


class _File(NamedTuple):
    ballots: list[Ballot]
    digests: bytes
    """The digests of the rows exactly as they are written, concatenated."""
    identities: list[bytes]
    """For each row, a digest that identifies the same vote in any file or format."""
    by_id: set[bytes]
    """The identities that come from an id."""

    def fingerprint(self, rows: slice) -> str:
        return hashlib.sha256(self.digests[rows.start * _DIGEST_SIZE : rows.stop * _DIGEST_SIZE]).hexdigest()


def import_votes(
    votes: Votes,
    path: Path,
    arena: str,
    *,
    source: Source = "people",
    all_new: bool = False,
    skip_repeats: bool = False,
) -> ImportSummary:
    """Import the rows that no earlier import had, or refuse the file if it is unclear which those are.

    A row is certainly a repeat if its id was imported before with the same winner, or if it belongs to an earlier
    file that appears unchanged at the start or end of this one. A row that merely equals an earlier row may be a new
    vote, so the user must say which it is.
    """
    if all_new and skip_repeats:
        raise InputError("Give --all-new or --skip-repeats, not both.")
    parse(RootModel[Name], arena, "the arena's name")
    notes: list[str] = []
    file = _read(path, notes)
    size, models = len(file.ballots), {name for ballot in file.ballots for name in ballot[:2]}
    with votes.importing(arena, source) as transaction:
        notes += _look_alikes(models, transaction.models())
        stored, repeated = _earlier_rows(transaction.earlier_files(), file)
        if all_new and repeated.total() < size:  # the very same file still counts once
            repeated.clear()
        known = repeated.copy() if all_new else stored | repeated
        new, identities, doubtful = [], list((repeated - stored).elements()), []
        for row, (ballot, identity) in enumerate(zip(file.ballots, file.identities, strict=True), start=1):
            if not known.get(identity):
                new.append(ballot)
                identities.append(identity)
                if identity in file.by_id:
                    identities.append(_outcome(identity, _won_by(ballot)))
                continue
            known[identity] -= 1
            if repeated.get(identity):
                repeated[identity] -= 1
            elif identity not in file.by_id or _had_another_winner(identity, ballot, stored):
                doubtful.append(row)
        if doubtful and not skip_repeats:
            raise InputError(
                f"{path}: {len(doubtful):,} of {size:,} votes look like earlier ones, the first in row {doubtful[0]}, "
                "but no id shows that they are the same. Nothing was imported. If they are new votes, import the "
                "file with --all-new. If they are repeats, with --skip-repeats."
            )
        counted = transaction.add(new)
        if identities:
            whole = file.fingerprint(slice(0, size))
            transaction.remember(ImportedFile(ascii(path.name), size, whole, b"".join(identities)))
    return ImportSummary(
        arena=arena,
        rows=size,
        imported=len(new),
        already_imported=size - len(new),
        over_cap=len(new) - counted,
        models=len(models),
        notes=notes,
    )


def _won_by(ballot: Ballot) -> str | None:
    return {"a": ballot.model_a, "b": ballot.model_b}.get(ballot.winner)


def _outcome(identity: bytes, winner: str | None) -> bytes:
    """A digest of an id with its winner. It tells a repeat from a new batch whose ids start again at 1."""
    return _digest((identity, winner))


def _had_another_winner(identity: bytes, ballot: Ballot, stored: Counter[bytes]) -> bool:
    winners = {winner for winner in (*ballot[:2], None) if _outcome(identity, winner) in stored}
    return bool(winners) and _won_by(ballot) not in winners


def _earlier_rows(imports: Iterable[ImportedFile], file: _File) -> tuple[Counter[bytes], Counter[bytes]]:
    """The identities that earlier imports stored, and those of any earlier file found at this one's start or end.

    An import whose `identities` are null in the registry can be recognised only in the second way.
    """
    stored: Counter[bytes] = Counter()
    size, head, tail = len(file.ballots), 0, 0
    for earlier in imports:
        packed = earlier.identities or b""
        stored.update(packed[start : start + _DIGEST_SIZE] for start in range(0, len(packed), _DIGEST_SIZE))
        if earlier.fingerprint == file.fingerprint(slice(0, earlier.rows)):
            head = max(head, earlier.rows)
        elif earlier.fingerprint == file.fingerprint(slice(size - earlier.rows, size)):
            tail = max(tail, earlier.rows)
    return stored, Counter(file.identities[:head] + file.identities[max(head, size - tail) :])


def _read(path: Path, notes: list[str]) -> _File:
    ballots, digests, identities, problems = [], bytearray(), [], []
    by_id = set()
    records = scan_records(path, str(path), lambda cell: column_key(cell) in _FIELD_OF, None, notes)
    for row, record in enumerate(records, start=1):
        try:
            if record.fault:
                raise BadRecordError(record.fault)
            ballots.append(_ballot(record.value))
            digests += _digest(sorted(record.value.items()))
            identity, has_id = _identity(ballots[-1], record.value)
            identities.append(identity)
            if has_id:
                by_id.add(identity)
        except BadRecordError as fault:
            problems.append(f"{place(str(path), row, record.line)}: {fault}")
            if len(problems) == _PROBLEMS_SHOWN or (row == 1 and isinstance(fault, _ColumnError)):
                break
    if problems:
        raise InputError("\n".join([*problems, "Nothing was imported."]))
    if not ballots:
        raise InputError(f"{path} holds no votes. It needs rows with model_a, model_b and winner.")
    return _File(ballots, bytes(digests), identities, by_id)


def _identity(ballot: Ballot, record: dict[str, Any]) -> tuple[bytes, bool]:
    """The digest that identifies a row's vote, and whether the row has an id.

    An id is combined with the models and the voter, since in some files it numbers the question rather than the vote.
    A row without an id is identified by all of its values.
    """
    others = {
        name: str(value)
        for name, key in _other_columns(tuple(record))
        if (value := record[key]) not in (None, "")
    }
    if id := others.get("vote_id") or others.get("id"):
        return _digest((id, sorted(ballot[:2]), ballot.voter)), True
    return _digest((ballot[:4], others)), False


@lru_cache(maxsize=64)
def _other_columns(keys: tuple[str, ...]) -> list[tuple[str, str]]:
    """The usual name and the key of each column but the models, the winner and the voter, in one order."""
    named = ((_FIELD_OF.get(column_key(key), column_key(key)), key) for key in keys)
    return sorted((name, key) for name, key in named if name not in (*_REQUIRED, "voter"))


def _digest(content: object) -> bytes:
    return hashlib.blake2b(repr(content).encode(), digest_size=_DIGEST_SIZE).digest()


def _look_alikes(models: set[str], others: set[str]) -> list[str]:
    """Notes on the `models` that differ from each other, or from `others`, only in case, width or punctuation."""
    spellings = defaultdict(list)
    for name in sorted(models | others):
        spellings[tuple(re.findall(r"[^\W_]+|\+", unicodedata.normalize("NFKC", name).casefold()))].append(
            name
        )
    alike = [
        " and ".join(map(repr, names)) for names in spellings.values() if len(names) > 1 and models & {*names}
    ]
    return [f"{names} look alike, but count as different models." for names in alike[:_PROBLEMS_SHOWN]]


class _ColumnError(BadRecordError):
    """A missing or duplicate column. In a table it affects every row, so it is reported once."""


@lru_cache(maxsize=64)
def _columns(keys: tuple[str, ...]) -> dict[str, str]:
    """Which key holds each field."""
    found: dict[str, str] = {}
    for key in keys:
        field = _FIELD_OF.get(column_key(key))
        if field and found.setdefault(field, key) != key:
            raise _ColumnError(f"'{found[field]}' and '{key}' mean the same. Remove or rename one.")
    if missing := [" or ".join(map(repr, _COLUMNS[field])) for field in _REQUIRED if field not in found]:
        raise _ColumnError(f"it needs {', and '.join(missing)}. Its columns are: {', '.join(keys):.300}.")
    return found


def _ballot(record: dict[str, Any]) -> Ballot:
    values = {field: record[key] for field, key in _columns(tuple(record)).items()}
    a, b, word = (_word(field, values[field]) for field in _REQUIRED)
    if a == b:
        raise BadRecordError(f"both models are {a!r}. A vote compares two different ones; remove the row.")
    voter = values.get("voter")
    return Ballot(a, b, _winner(word, a, b), None if voter in (None, "") else str(voter), _battle(values))


def _word(field: str, value: object) -> str:
    if value is not None and type(value) not in (str, int, float):
        raise BadRecordError(f"{field} must be text, got {value!r:.80}.")
    word = "" if value is None else _tidy(str(value))
    if not word:
        raise BadRecordError(f"{field} is empty. Fill it in, or remove the row.")
    if len(word) > 200 or _CONTROL.search(word):
        raise BadRecordError(f"{field} must be at most 200 printable characters, got {word!r:.80}.")
    return word


@lru_cache(maxsize=16_384)
def _tidy(name: str) -> str:
    """A name without invisible characters or extra spaces, so that it does not count as another model."""
    return " ".join(unicodedata.normalize("NFC", _INVISIBLE.sub("", name)).split())


def _winner(word: str, a: str, b: str) -> Winner:
    if winner := _WINNERS.get(column_key(word)):
        return winner
    sides: tuple[tuple[Winner, str], ...] = (("a", a), ("b", b))
    meant = [side for side, name in sides if word == name or word.lower() == side]
    if len(meant) == 1:
        return meant[0]
    doubt = "could be a side or a model's name" if meant else "is neither side"
    raise BadRecordError(f"the winner {word!r:.80} {doubt}. Write model_a or left, model_b or right, or tie.")


def _battle(values: dict[str, Any]) -> Battle | None:
    prompt, a, b = values.get("prompt"), values.get("reply_a"), values.get("reply_b")
    if isinstance(prompt, str) and isinstance(a, str) and isinstance(b, str) and prompt.strip():
        return Battle(secrets.token_hex(16), [{"role": "user", "content": prompt}], a, b)
    return None
