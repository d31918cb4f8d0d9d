"""Asks a model for a reply, for the command line and the Python API."""

import json
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import httpx

from modelyard.core.errors import InputError, ModelyardError
from modelyard.evaluation.client import ChatTarget, bearer, is_secure, sent_events
from modelyard.installation.yard import Yard


def submission_behind(yard: Yard, name: str) -> str:
    """The id that a name stands for: its own, an alias's, or one drawn from an arena as the gateway would."""
    if yard.submissions.find(id=name, documents=False):
        return name
    if alias := yard.aliases.find(name):
        return alias.current
    members = yard.submissions.find(arena=name, documents=False)
    if live := [each.id for each in members if each.takes_traffic]:
        from modelyard.arena.shares import traffic_shares
        from modelyard.arena.standings import standings

        shares = traffic_shares(standings(yard.database, name), live, yard.settings.arena(name))
        return random.choices(list(shares), list(shares.values()))[0]
    if members:
        raise ModelyardError(f"No model takes the traffic of arena:{name} now. See `modelyard status`.")
    return name


def stream_reply(
    target: ChatTarget, request: dict[str, Any], warn: Callable[[str], None] = warnings.warn
) -> Iterator[str]:
    """Yields the answer as it arrives, without any reasoning."""
    url, key, model = target
    body = json.dumps(request | {"model": model, "stream": True})
    headers = {"content-type": "application/json"} | bearer(key)
    try:
        with httpx.stream(
            "POST",
            f"{url}/v1/chat/completions",
            content=body,
            headers=headers,
            timeout=600,
            trust_env=is_secure(url),
        ) as response:
            if response.is_error:
                kind = InputError if response.status_code in (400, 401, 403, 404) else ModelyardError
                raise kind(json.loads(response.read())["error"]["message"])
            for number, event in enumerate(sent_events(response)):
                if "error" in event:
                    raise ModelyardError(event["error"]["message"])
                if number == 0 and (dropped := event.get("dropped_messages")):
                    warn(
                        f"The chat is too long for this model, which did not read its {dropped} oldest messages."
                    )
                yield "".join(choice["delta"].get("content") or "" for choice in event["choices"])
    except httpx.HTTPError as error:
        raise ModelyardError(
            f"The endpoint at {url} stopped answering ({type(error).__name__}). Try again."
        ) from None
