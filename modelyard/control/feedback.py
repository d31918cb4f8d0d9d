"""Logged requests, and the corrections that people make to their replies."""

import json
from dataclasses import replace
from typing import Any, Literal

from modelyard.arena.logged_chats import corrected_reply
from modelyard.control.views import timestamp
from modelyard.core.errors import ConflictError, InputError, NotFoundError
from modelyard.evaluation.agreement import as_text, same_reply
from modelyard.installation.snapshots import moment
from modelyard.installation.yard import Yard
from modelyard.registry.request_log import Entry, Exchange, Search

_FACTS = ("outcome", "status", "error", "seconds", "prompt_tokens", "completion_tokens", "user")


def find_requests(
    yard: Yard, search: Search, since: str | None, before: str | None, limit: int
) -> list[dict[str, Any]]:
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
    return list(map(_view, yard.requests.newest(search, limit, last.exchange if last else None)))


def correct(yard: Yard, reply_id: str, text: str) -> dict[str, Any]:
    """Store the reply that should have been given. `requests://` then uses it in place of the original reply."""
    entry = _entry(yard, reply_id)
    check_correction(entry.exchange, text)
    yard.requests.correct(entry.exchange, text)
    return _view(entry) | {"correction": text, "proposal": None}


def review(yard: Yard, reply_id: str, action: Literal["accept", "reject", "withdraw"]) -> dict[str, Any]:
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


def _view(entry: Entry) -> dict[str, Any]:
    exchange = entry.exchange
    return {
        "id": exchange.id,
        "model": exchange.model,
        "route": exchange.route,
        "at": timestamp(exchange.at),
        "messages": _messages(exchange.request),
        "reply": as_text(exchange.reply),
        **{name: getattr(exchange, name) for name in _FACTS},
        "thumb": None if entry.up is None else "up" if entry.up else "down",
        "comment": entry.comment,
        "correction": entry.correction,
        "proposal": entry.proposal,
    }
