"""Logged requests, and the corrections that people make to their replies and to the rows of datasets."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field
from typing_extensions import TypedDict

from modelyard.arena.logged_chats import corrected_reply
from modelyard.control.views import timestamp
from modelyard.core.errors import ConflictError, InputError, NotFoundError
from modelyard.core.redaction import not_a_formula
from modelyard.core.schema import Section, parse
from modelyard.datasets.previews import thumbnail
from modelyard.datasets.records import column_key, read_records
from modelyard.datasets.values import as_json, is_blank
from modelyard.evaluation.agreement import agrees, as_text, differences, same_reply
from modelyard.evaluation.reports import ROW_PREFIX
from modelyard.installation.snapshots import CORRECTED_ROWS, moment
from modelyard.installation.yard import Yard
from modelyard.registry import pictures
from modelyard.registry.request_log import Entry, Exchange, Search
from modelyard.registry.successors import ShadowCall, disagreements_on

if TYPE_CHECKING:
    from modelyard.control.suspects import ListedRow
    from modelyard.evaluation.training_rows import UsualReplies

_PROBLEMS_SHOWN = 20
_SHOWN_PIXELS = 1024
_SHEET_COLUMNS = {
    "id": ("id", "reply_id", "request_id"),
    "correction": (
        "correction",
        "corrected",
        "corrected_label",
        "corrected_reply",
        "correct_label",
        "expected",
    ),
    "label": ("label", "reply"),
    "text": ("text",),
    "likelier": ("likelier",),
}


class Disagreement(TypedDict):
    """The reply that the client did not get."""

    model: str | None
    """None if it was the incumbent's, in an audit."""
    reply: str | None
    error: str | None
    differences: list[dict[str, str | None]]


class LoggedRequest(TypedDict):
    id: str
    model: str
    route: str
    at: str
    messages: list[dict[str, Any]]
    tools: Any
    """As the client sent them, even in a request that was refused."""
    reply: str
    tool_calls: Any
    outcome: str
    status: int | None
    error: str | None
    seconds: float
    prompt_tokens: int | None
    completion_tokens: int | None
    user: str | None
    thumb: Literal["up", "down"] | None
    comment: str | None
    correction: str | None
    proposal: str | None


class FoundRequest(LoggedRequest):
    disagreement: Disagreement | None


def find_requests(
    yard: Yard, search: Search, since: str | None, before: str | None, limit: int
) -> list[FoundRequest]:
    """The requests to a model, an alias or an arena, newest first. Those with a thumb are listed even if unlogged.

    `before` is a time, or the id of the previous page's last request.
    """
    name = search.name
    if name and not (yard.submissions.find(id=name) or yard.submissions.find(name=name, documents=False)):
        known = yard.submissions.find(arena=name, documents=False)
        if not known and not yard.requests.newest(Search(name), 1):
            raise NotFoundError(
                f"There is no model, alias or arena {name!r:.80}. `modelyard status` lists them."
            )
    if since:
        search = replace(search, since=moment(since, "since"))
    last = yard.requests.get(before) if before else None
    if before and not last:
        try:
            search = replace(search, until=moment(before, "before"))
        except InputError as error:
            raise InputError(f"{error} Nor is it the id of a request that is still kept.") from None
    found = list(map(_view, yard.requests.newest(search, limit, last.exchange if last else None)))
    calls = disagreements_on(yard.database, [each["id"] for each in found])
    return [{**each, "disagreement": _disagreement(calls.get(each["id"]), each["reply"])} for each in found]


def shown_picture(yard: Yard, digest: str) -> bytes:
    """A stored picture, encoded anew so that a browser is never sent a file as a caller made it."""
    if (data := pictures.find(yard.database, f"picture:{digest}")) is None:
        raise NotFoundError(
            f"No picture {digest!r:.80} is kept. It is deleted with the last request that has it."
        )
    return thumbnail(data, _SHOWN_PIXELS)


def correct(yard: Yard, reply_id: str, text: str) -> LoggedRequest:
    """Store the reply that should have been given. Training then uses it in place of the original reply."""
    listed = _listed_rows(yard, [reply_id]).get(reply_id)
    entry = Entry(listed[0].as_exchange()) if listed else _entry(yard, reply_id)
    check_correction(entry.exchange, text)
    yard.requests.correct(entry.exchange, text)
    return _view(entry) | {"correction": text, "proposal": None}


def review(yard: Yard, reply_id: str, action: Literal["accept", "reject", "withdraw"]) -> LoggedRequest:
    """Accept or reject a reply's proposed correction, or withdraw the correction that it has."""
    entry, days = _entry(yard, reply_id), yard.settings.gateway.log_requests_days
    if action == "withdraw":
        if entry.correction is None:
            hint = " It has a proposal, which you can reject." if entry.proposal else ""
            raise ConflictError(f"{reply_id} has no correction to withdraw.{hint}")
        yard.requests.withdraw(reply_id, days)
        return _view(entry) | {"correction": None}
    if entry.proposal is None:
        raise ConflictError(
            f"{reply_id} has no proposed correction. `modelyard requests --proposed` lists those that are waiting."
        )
    if action == "accept":
        return correct(yard, reply_id, entry.proposal)
    yard.requests.reject(reply_id, days)
    return _view(entry) | {"proposal": None}


def check_correction(exchange: Exchange, text: str) -> None:
    if not (exchange.is_answered or as_text(exchange.reply)):
        raise ConflictError(f"{exchange.id} got no reply to correct. Its outcome is '{exchange.outcome}'.")
    if not text.strip():
        raise InputError("The correction is empty. To keep a reply out of training, give it a thumb down.")
    if same_reply(corrected_reply(exchange, text), exchange.reply):
        raise InputError("The correction says the same as the reply. Change it, or leave the reply as it is.")


def _entry(yard: Yard, reply_id: str) -> Entry:
    if (entry := yard.requests.get(reply_id)) is None:
        if reply_id.startswith(ROW_PREFIX):
            raise NotFoundError(
                f"No list of suspects that is kept has {reply_id!r:.80}. Run `modelyard dataset suspects` on the "
                "dataset again, which gives its rows the same ids."
            )
        raise NotFoundError(
            f"No request with the reply {reply_id!r:.80} is kept. `modelyard requests` lists them."
        )
    return entry


def _messages(request: dict[str, Any]) -> list[dict[str, Any]]:
    """A request's messages. A prompt to complete is shown as the user's, and so is a request that is malformed."""
    messages = request.get("messages")
    if messages and isinstance(messages, list) and all(isinstance(each, dict) for each in messages):
        return messages
    return [{"role": "user", "content": request.get("prompt") or json.dumps(request, ensure_ascii=False)}]


def _view(entry: Entry) -> LoggedRequest:
    exchange = entry.exchange
    return {
        "id": exchange.id,
        "model": exchange.model,
        "route": exchange.route,
        "at": timestamp(exchange.at),
        "messages": _messages(exchange.request),
        "tools": exchange.request.get("tools"),
        "reply": as_text(exchange.reply),
        "tool_calls": exchange.reply.get("tool_calls"),
        "outcome": exchange.outcome,
        "status": exchange.status,
        "error": exchange.error,
        "seconds": exchange.seconds,
        "prompt_tokens": exchange.prompt_tokens,
        "completion_tokens": exchange.completion_tokens,
        "user": exchange.user,
        "thumb": None if entry.up is None else "up" if entry.up else "down",
        "comment": entry.comment,
        "correction": entry.correction,
        "proposal": entry.proposal,
    }


def _disagreement(call: ShadowCall | None, reply: str) -> Disagreement | None:
    if call is None or call.texts is None:
        return None
    is_audit = call.local and call.serving
    other = call.texts.get("incumbent" if is_audit else "shadow")
    return {
        "model": None if is_audit else call.shadow,
        "reply": other,
        "error": call.texts.get("error"),
        "differences": [each.model_dump() for each in differences(other or "", reply)],
    }


# Many corrections at once, as a person saves them from a spreadsheet.


class SheetRow(Section):
    """A row of `dataset suspects` or `requests`, as it was given back. An empty cell is ""."""

    id: str = Field("", max_length=200)
    """A reply's id, or a suspect row's. Left out, the suspect row is found by its `text`."""
    correction: str = Field("", max_length=200_000)
    label: str = Field("", max_length=200_000)
    """The reply that the row had. If it was edited, it is the correction."""
    text: str = ""
    likelier: str = ""


class Corrected(Section):
    requests: int
    """How many logged replies were corrected."""
    rows: int
    """How many rows of datasets were corrected."""
    unchanged: int


def read_sheet(path: Path) -> list[SheetRow]:

    def cell(record: Mapping[str, Any], names: Sequence[str]) -> str:
        value = next((record[name] for name in names if not is_blank(record.get(name))), "")
        text = (
            value
            if isinstance(value, str)
            else as_json(value if isinstance(value, dict | list | int | float) else str(value))
        )
        return text[1:] if text[1:] and not_a_formula(text[1:]) == text else text

    records = [
        {column_key(name): value for name, value in record.items()}
        for record in read_records(path, [name for names in _SHEET_COLUMNS.values() for name in names])
    ]
    columns, present = dict(_SHEET_COLUMNS), {name for record in records for name in record}
    if present.isdisjoint((*columns["correction"], *columns["label"], "likelier")):
        columns["correction"] = ("text",)  # as in `correct ID TEXT`
    if present.isdisjoint((*columns["id"], "likelier")):
        raise InputError(f"{path} has no rows with an `id`. Give it the columns `id` and `correction`.")
    return [
        parse(
            SheetRow,
            {field: cell(record, names) for field, names in columns.items()},
            f"{path}, row {number}",
        )
        for number, record in enumerate(records, start=1)
    ]


def correct_all(yard: Yard, rows: Sequence[SheetRow], origin: str) -> Corrected:
    """Store the correction of each row that has one. If any row is wrong, none is stored."""
    listed = _listed_rows(yard, (row.id for row in rows))
    ids_by_text = defaultdict[str, list[str]](list)
    for id, (each, _) in listed.items():
        ids_by_text[" ".join(each.suspect.text.split())].append(id)
    found: dict[str, tuple[Exchange, str]] = {}
    problems, unchanged = [], 0
    for number, row in enumerate(rows, start=1):
        try:
            ids = [row.id.strip()] if row.id.strip() else ids_by_text[" ".join(row.text.split())]
            if len(ids) != 1:
                raise InputError(
                    "It has no id, and its text is not that of one suspect row. Keep the `id` column."
                )
            if (correction := _correction_in(yard, row, ids[0], listed.get(ids[0]))) is None:
                unchanged += 1
            elif not agrees(found.setdefault(ids[0], correction)[1], correction[1]):
                raise InputError(f"An earlier row gives {ids[0]} another correction. Keep one of them.")
        except (InputError, ConflictError) as error:
            problems.append(f"{origin}, row {number}: {error}")
    if problems:
        summary = f"Nothing was corrected, since {len(problems):,} of {len(rows):,} rows cannot be used."
        raise InputError("\n  ".join([summary, *problems[:_PROBLEMS_SHOWN]]))
    if not found:
        raise InputError(
            f"No row of {origin} changes a reply. Write each right reply in a column named `correction`. To accept "
            "a row's `likelier`, copy it there."
        )
    yard.requests.correct_all(list(found.values()))
    of_datasets = sum(exchange.model == CORRECTED_ROWS for exchange, _ in found.values())
    return Corrected(requests=len(found) - of_datasets, rows=of_datasets, unchanged=unchanged)


def _correction_in(
    yard: Yard, row: SheetRow, id: str, listed: "tuple[ListedRow, UsualReplies] | None"
) -> tuple[Exchange, str] | None:
    """The reply that a row corrects and its correction, or None if it leaves the reply as it is."""
    if not (row.correction or row.label):
        return None
    exchange = listed[0].as_exchange() if listed else _entry(yard, id).exchange
    respelled = listed[1].respelled if listed else str
    given = [respelled(cell.strip()) for cell in (row.correction, row.label) if cell.strip()]
    edits = [cell for cell in given if not agrees(cell, as_text(exchange.reply))]
    if not edits:
        is_edited = (
            listed and row.likelier and not agrees(respelled(row.likelier), listed[0].suspect.likelier)
        )
        if is_edited and not row.correction:
            raise InputError(
                "Its `likelier` is not the one that was listed. Write your answer under `correction`."
            )
        return None
    if not agrees(given[0], edits[-1]):
        raise InputError("Its label was edited, and its `correction` says something else. Keep one of them.")
    if listed and (problem := listed[1].problem(edits[0])):
        raise InputError(f"{problem} If it is meant to be new, run `modelyard correct {id} TEXT`.")
    check_correction(exchange, edits[0])
    return exchange, edits[0]


def _listed_rows(yard: Yard, ids: Iterable[str]) -> "dict[str, tuple[ListedRow, UsualReplies]]":
    """The suspect rows that were listed, unless these ids can only be those of replies."""
    if all(id.strip() and not id.strip().startswith(ROW_PREFIX) for id in ids):
        return {}
    from modelyard.control.suspects import listed_rows

    return listed_rows(yard)
