"""Deactivates losing models and later tears them down.

A failing model that cannot be retired gets an alarm instead, and so does the version behind a failing alias. A webhook
is told of failures, retirements and alarms.
"""

import html
import os
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import httpx

from modelyard.arena.retirement import Health, Review, Verdict, review_arena
from modelyard.control.changes import Change
from modelyard.control.cleanup import release
from modelyard.control.views import public_reason, timestamp
from modelyard.core.errors import TransientError
from modelyard.installation.spec import spec_of
from modelyard.installation.stages import SAFETY_SCORE
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status, Submission, Transition
from modelyard.registry.statuses import end_alarm, raise_alarm
from modelyard.registry.traffic import usage

_ACTOR = "retirement policy"
_EVENTS = {Status.FAILED: "failed", Status.INACTIVE: "retired"}
# An alias is judged on its last five minutes, or on up to an hour if that is needed to find enough requests.
_ALIAS_SECONDS, _QUIET_ALIAS_SECONDS, _ALIAS_REQUESTS = 300, 3600, 20
_ALIAS_FAILURES, _ALIAS_FAILURE_SHARE = 5, 0.1
_FALLBACK_SHARE = 0.5  # a successor may have been proven with some replies that cannot be used
_DISCORD_CHARACTERS = 990  # Discord takes 2,000 UTF-16 units, and one character can be two of them


def review(yard: Yard) -> list[Verdict]:
    """The retirement policy's verdicts in every arena."""
    return [
        verdict
        for found in _reviews(yard, yard.submissions.find(Status.DEPLOYED))
        for verdict in found.verdicts
    ]


def underperformers(yard: Yard) -> Iterator[Change]:
    """Deactivate the models that have a verdict, and raise or end alarms about those that cannot be retired."""
    deployed, problems, judged = yard.submissions.find(Status.DEPLOYED), dict(_failing_aliases(yard)), set()
    for found in _reviews(yard, deployed):
        problems |= found.alarms
        for verdict in found.verdicts:
            judged.add(id := verdict.submission.id)
            if verdict.dry_run:
                yield Change(f"Dry run, so {id} stays: {verdict.reason}", None)
            else:
                retire = partial(yard.statuses.retire, verdict.submission, _ACTOR, verdict.reason)
                yield Change(f"Deactivate {id}: {verdict.reason}", retire)
    for model in deployed:
        problem = problems.get(model.id)
        if problem and model.alarm != "health":
            alarm = partial(raise_alarm, yard.database, model, _ACTOR, problem)
            yield Change(f"Raise an alarm about {model.id}: {problem}", alarm)
        elif (
            model.alarm == "health" and not problem and model.id not in judged and _alarm_may_end(yard, model)
        ):
            yield Change(f"End the alarm about {model.id}.", partial(end_alarm, yard.database, model, _ACTOR))


def _failing_aliases(yard: Yard) -> Iterator[tuple[str, str]]:
    """The current version of each alias whose callers get errors, or whose fallback does its work, with the figures.

    Any error that is not the request's own fault counts, such as a provider's spent quota. A request to a version that
    the alias has left does not.
    """
    now = time.time()
    for alias in yard.aliases.all():
        failed, fell_back, requests, since = 0, 0, 0, now
        for each in reversed(
            usage(yard.database, f"alias:{alias.name}", now - _QUIET_ALIAS_SECONDS, "minute")
        ):
            if requests >= _ALIAS_REQUESTS and each.start < min(since, now - _ALIAS_SECONDS):
                break
            if each.outcome == "fell_back" and each.model == alias.current:
                fell_back += each.requests
            if each.outcome in ("answered", "failed") and each.model in (
                alias.current,
                alias.canary,
                alias.fallback,
            ):
                since = each.start
                requests += each.requests
                failed += each.requests if each.outcome == "failed" else 0
        if failed >= _ALIAS_FAILURES and failed > _ALIAS_FAILURE_SHARE * requests:
            yield (
                alias.current,
                f"{failed:,} of the last {requests:,} requests to the alias '{alias.name}' failed. "
                f"The gateway's log, and `modelyard requests {alias.name}` if requests are logged, say why.",
            )
        elif fell_back >= _ALIAS_FAILURES and fell_back > _FALLBACK_SHARE * requests:
            yield (
                alias.current,
                f"it could not answer {fell_back:,} of the last {requests:,} requests to the alias '{alias.name}', so "
                "the fallback did. It failed, refused them or gave unusable replies. "
                f"`modelyard chat {alias.current}` or the gateway's log may say why.",
            )


def _reviews(yard: Yard, deployed: list[Submission]) -> Iterator[Review]:
    by_arena: defaultdict[str, list[Submission]] = defaultdict(list)
    for submission in deployed:
        if submission.arena:
            by_arena[submission.arena].append(submission)
    protected = yard.aliases.protected()
    health = Health(yard.database, time.time(), partial(_safety_score, yard))
    for arena, models in by_arena.items():
        settings = yard.settings.arena(arena).retirement
        yield review_arena(yard.database, arena, models, protected, health, settings)


def _safety_score(yard: Yard, model: Submission) -> float | None:
    """The score of the model's current deployment, once that is measured."""
    current = {
        name: each for name, each in yard.journal.stages(model.id).items() if each.attempt == model.attempt
    }
    report = SAFETY_SCORE.result(current)
    return report.score if report else None


def _alarm_may_end(yard: Yard, model: Submission) -> bool:
    """An alarm lasts at least one window, so that a model at the limit does not raise one at every review."""
    window = yard.settings.arena(model.arena or "").retirement.window_seconds
    return yard.submissions.history(model.id)[-1].at + window <= time.time()


def expired_models(yard: Yard) -> Iterator[Change]:
    usual, protected = yard.settings.automation.teardown_grace_seconds, yard.aliases.protected()
    protected |= yard.submissions.blend_members()
    for submission in yard.submissions.find(Status.INACTIVE, pinned=False):
        own = spec_of(submission).grace_seconds
        grace = usual if own is None else own
        if submission.changed_at + grace <= time.time() and submission.id not in protected:
            yield Change(
                f"Tear down {submission.id}: its grace period is over.", partial(_tear_down, yard, submission)
            )


def _tear_down(yard: Yard, submission: Submission) -> None:
    # Keep the reason why the model was retired, which is what anyone who looks later wants to know.
    release(yard, yard.statuses.retire(submission, "grace period", submission.reason, Status.TORNDOWN))


def notify(yard: Yard, transition: Transition) -> None:
    """Tell the webhook of a failure, a retirement or an alarm. Its URL is a secret, so no error message includes it."""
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
        **_chat_fields(summary),
    }
    try:
        status = httpx.post(url, json=body, timeout=10).status_code
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise TransientError(
            f"The webhook in {variable} cannot be reached ({type(error).__name__})."
        ) from None
    if status >= 300:
        raise TransientError(f"The webhook in {variable} answered {status}.")


def _chat_fields(summary: str) -> dict[str, object]:
    """The summary as Slack shows it, in `text`, and as Discord does, in `content`.

    It can quote a user's text, which must not mention anyone or become a link.
    """
    summary = re.sub(r"\B@", "@\N{ZERO WIDTH SPACE}", summary)
    short = summary if len(summary) <= _DISCORD_CHARACTERS else f"{summary[: _DISCORD_CHARACTERS - 3]}..."
    return {
        "text": html.escape(summary, quote=False),
        "content": "```\n" + short.replace("`", "'") + "\n```",
        "allowed_mentions": {"parse": []},
    }
