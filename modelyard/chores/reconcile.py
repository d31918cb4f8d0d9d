"""Makes what runs match what the registry says."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from modelyard.chores.abandoned_jobs import abandoned_jobs
from modelyard.chores.chore import Chore
from modelyard.deployers.interface import Deployer, Label
from modelyard.errors import DamagedError, ModelyardError
from modelyard.lifecycle.cleanup import release, unfinished_teardowns
from modelyard.lifecycle.endpoints import (
    awaits_rebuilding,
    ensure_running,
    lease_of,
    live_label,
    put_to_sleep,
)
from modelyard.lifecycle.runs import abandoned, fail_abandoned
from modelyard.probing import ask
from modelyard.registry.records import SERVING, Status, Submission
from modelyard.yard import Yard

_ACTOR = "reconciler"


def reconcile(yard: Yard) -> Iterator[Chore]:
    yield from dead_runs(yard)
    yield from _orphans(yard)
    yield from abandoned_jobs(yard)
    yield from _unfinished_teardowns(yard)
    yield from dead_endpoints(yard)


def dead_runs(yard: Yard) -> Iterator[Chore]:
    for submission in abandoned(yard, yard.submissions.find(Status.PENDING)):
        yield Chore(f"Fail {submission.id}: its run died.", partial(fail_abandoned, yard, submission, _ACTOR))


def dead_endpoints(yard: Yard) -> Iterator[Chore]:
    for submission in yard.submissions.find(*SERVING, asleep=False):
        label = live_label(submission)
        if yard.leases.is_held(lease_of(label)):
            continue
        with suppress(ModelyardError):  # a cluster that is away, or refuses, holds up no other
            if awaits_rebuilding(yard, submission):
                continue
            if submission.url is None or yard.deployer_of(submission).probe(label) != submission.url:
                yield Chore(f"Start the endpoint of {submission.id}.", partial(_revive, yard, submission))


def idle_endpoints(yard: Yard) -> Iterator[Chore]:
    limit = yard.settings.serving.idle_seconds
    for submission in yard.submissions.find(*SERVING, asleep=False) if limit else []:
        health = (
            ask(f"{submission.url}/health") if submission.url and yard.serves_locally(submission) else None
        )
        if limit and health and health.get("idle_seconds", 0) >= limit:
            description = (
                f"Stop the endpoint of {submission.id}: no request for {health['idle_seconds']:.0f} s."
            )
            yield Chore(description, partial(put_to_sleep, yard, submission))


def _orphans(yard: Yard) -> Iterator[Chore]:
    # Listed before the statuses, so that a new endpoint is never taken for an orphan.
    found: dict[Label, Deployer] = {}
    for profile in {"local", *yard.settings.serving.profiles}:
        with suppress(ModelyardError):
            found |= dict.fromkeys(yard.deployer(profile).labels(), yard.deployer(profile))
    wanted = {live_label(each) for each in yard.submissions.find(Status.PENDING, *SERVING)}
    for label, deployer in found.items():
        if label not in wanted and not yard.leases.is_held(lease_of(label)):
            yield Chore(f"Remove the orphaned endpoint {label}.", partial(_remove, yard, deployer, label))


def _unfinished_teardowns(yard: Yard) -> Iterator[Chore]:
    for submission in unfinished_teardowns(yard):
        yield Chore(f"Free the checkpoint of {submission.id}.", partial(release, yard, submission))


def _remove(yard: Yard, deployer: Deployer, label: Label) -> None:
    with yard.leases.hold(lease_of(label)):
        deployer.stop(label)


def _revive(yard: Yard, submission: Submission) -> None:
    with suppress(DamagedError):  # a sensor launches the rebuild
        ensure_running(yard, submission.id)
