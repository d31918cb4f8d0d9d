"""Deactivates the losers, and later tears them down."""

import time
from collections.abc import Iterator
from functools import partial

from modelyard.arena.retirement import review
from modelyard.chores.chore import Chore
from modelyard.lifecycle.cleanup import release
from modelyard.registry.records import Status, Submission
from modelyard.yard import Yard

RETIREMENT_ACTOR = "retirement policy"


def underperformers(yard: Yard) -> Iterator[Chore]:
    for verdict in review(yard):
        id = verdict.submission.id
        if verdict.dry_run:
            yield Chore(f"Dry run, so {id} stays: {verdict.reason}", None)
        else:
            retire = partial(yard.statuses.retire, verdict.submission, RETIREMENT_ACTOR, verdict.reason)
            yield Chore(f"Deactivate {id}: {verdict.reason}", retire)


def expired_models(yard: Yard) -> Iterator[Chore]:
    usual, protected = yard.settings.automation.teardown_grace_seconds, yard.aliases.protected()
    for submission in yard.submissions.find(Status.INACTIVE, pinned=False):
        grace = usual if submission.spec.grace_seconds is None else submission.spec.grace_seconds
        if submission.changed_at + grace <= time.time() and submission.id not in protected:
            yield Chore(
                f"Tear down {submission.id}: its grace period is over.", partial(_tear_down, yard, submission)
            )


def _tear_down(yard: Yard, submission: Submission) -> None:
    # It keeps the reason why it was retired, which is what anyone who looks later wants to know.
    release(yard, yard.statuses.retire(submission, "grace period", submission.reason, Status.TORNDOWN))
