"""Tells a webhook of failures, retirements and alarms. Its URL is a secret, so no message holds it."""

import os

import httpx

from modelyard.control.overview import public_reason
from modelyard.control.views import timestamp
from modelyard.core.errors import TransientError
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status, Transition

_EVENTS = {Status.FAILED: "failed", Status.INACTIVE: "retired"}


def notify(yard: Yard, transition: Transition) -> None:
    variable = yard.settings.automation.webhook_variable
    url, event = os.environ.get(variable), "alarm" if transition.is_alarm else _EVENTS.get(transition.status)
    if not url or not event:
        return
    found = yard.submissions.find(id=transition.submission)
    reason = public_reason(found[0], transition) if found else transition.reason
    summary = f"{transition.submission} {'' if transition.is_alarm else f'{event}: '}{reason}"
    body = {
        "format_version": 1,
        "event": event,
        "event_id": transition.id,
        "id": transition.submission,
        "attempt": transition.attempt,
        "by": transition.actor,
        "reason": reason,
        "at": timestamp(transition.at),
        # Chat services show this field, and would take <...> for a mention or a link.
        "text": summary.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;"),
    }
    try:
        status = httpx.post(url, json=body, timeout=10).status_code
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise TransientError(
            f"The webhook in {variable} cannot be reached ({type(error).__name__})."
        ) from None
    if status >= 300:
        raise TransientError(f"The webhook in {variable} answered {status}.")
