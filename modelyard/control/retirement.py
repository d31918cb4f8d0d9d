"""Deactivates losing models and later tears them down.

A failing model that cannot be retired gets an alarm instead. A webhook is told of failures, retirements and alarms.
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

_ACTOR = "retirement policy"
_EVENTS = {Status.FAILED: "failed", Status.INACTIVE: "retired"}
_DISCORD_CHARACTERS = 990  # Discord takes 2,000 UTF-16 units, and one character can be two of them


def review(yard: Yard) -> list[Verdict]:
    """The retirement policy's verdicts in every arena."""
    return [verdict for _, found in _reviews(yard) for verdict in found.verdicts]


def underperformers(yard: Yard) -> Iterator[Change]:
    """Deactivate the models that have a verdict, and raise or end alarms about those that cannot be retired."""
    for deployed, found in _reviews(yard):
        for verdict in found.verdicts:
            id = verdict.submission.id
            if verdict.dry_run:
                yield Change(f"Dry run, so {id} stays: {verdict.reason}", None)
            else:
                retire = partial(yard.statuses.retire, verdict.submission, _ACTOR, verdict.reason)
                yield Change(f"Deactivate {id}: {verdict.reason}", retire)
        judged = {verdict.submission.id for verdict in found.verdicts}
        for model in deployed:
            problem = found.alarms.get(model.id)
            if problem and model.alarm != "health":
                alarm = partial(raise_alarm, yard.database, model, _ACTOR, problem)
                yield Change(f"Raise an alarm about {model.id}: {problem}", alarm)
            elif (
                model.alarm == "health"
                and not problem
                and model.id not in judged
                and _alarm_may_end(yard, model)
            ):
                end = partial(end_alarm, yard.database, model, _ACTOR)
                yield Change(f"End the alarm about {model.id}.", end)


def _reviews(yard: Yard) -> Iterator[tuple[list[Submission], Review]]:
    by_arena: defaultdict[str, list[Submission]] = defaultdict(list)
    for submission in yard.submissions.find(Status.DEPLOYED):
        if submission.arena:
            by_arena[submission.arena].append(submission)
    protected = yard.aliases.protected()
    health = Health(yard.database, time.time(), partial(_safety_score, yard))
    for arena, deployed in by_arena.items():
        settings = yard.settings.arena(arena).retirement
        yield deployed, review_arena(yard.database, arena, deployed, protected, health, settings)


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
