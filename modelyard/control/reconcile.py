"""Makes the endpoints and workers that are running match the registry, and keeps their logs from filling the disk."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from modelyard.backends.interfaces import Compute, Deployer, Label, lease_of
from modelyard.control.changes import Change
from modelyard.control.cleanup import release, unfinished_teardowns
from modelyard.core.errors import DamagedError, ModelyardError
from modelyard.core.probing import ask
from modelyard.installation.endpoints import (
    awaits_rebuilding,
    deployer_of,
    ensure_running,
    lacks_its_key,
    live_label,
    put_to_sleep,
    running_label,
)
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Status, Submission

MAX_LOG_BYTES = 10 << 20
_LOGS = ("services/*/service.log", "endpoints/*/endpoint.log")


def reconcile(yard: Yard) -> Iterator[Change]:
    yield from _orphans(yard)
    yield from _abandoned_jobs(yard)
    yield from _unfinished_teardowns(yard)
    yield from _dead_endpoints(yard)
    yield from _long_logs(yard)


def _dead_endpoints(yard: Yard) -> Iterator[Change]:
    for submission in yard.submissions.with_endpoints(*SERVING, asleep=False):
        label = live_label(submission)
        if yard.leases.is_held(lease_of(label)):
            continue
        with suppress(ModelyardError):  # an unreachable cluster must not hold up the others
            if awaits_rebuilding(yard, submission):
                continue
            if submission.url is None or deployer_of(yard, submission).probe(label) != submission.url:
                yield Change(f"Start the endpoint of {submission.id}.", partial(_restart, yard, submission))
            elif lacks_its_key(yard, submission, submission.url):
                yield Change(
                    f"Restart the endpoint of {submission.id} with a key.",
                    partial(_restart, yard, submission),
                )


def idle_endpoints(yard: Yard) -> Iterator[Change]:
    limit = yard.settings.serving.idle_seconds
    for submission in yard.submissions.find(*SERVING, asleep=False) if limit else []:
        health = (
            ask(f"{submission.url}/health") if submission.url and yard.serves_locally(submission) else None
        )
        if limit and health and health.get("idle_seconds", 0) >= limit:
            description = (
                f"Stop the endpoint of {submission.id}: no request for {health['idle_seconds']:.0f} s."
            )
            yield Change(description, partial(put_to_sleep, yard, submission))


def _orphans(yard: Yard) -> Iterator[Change]:
    # Endpoints are listed before the statuses, so that a new endpoint is never mistaken for an orphan.
    found: dict[Label, Deployer] = {}
    for profile in {"local", *yard.settings.serving.profiles}:
        with suppress(ModelyardError):
            found |= dict.fromkeys(yard.deployer(profile).labels(), yard.deployer(profile))
    live = yard.submissions.with_endpoints(Status.PENDING, *SERVING)
    wanted = {running_label(yard, each) for each in live}
    for label, deployer in found.items():
        if label not in wanted and not yard.leases.is_held(lease_of(label)):
            yield Change(f"Remove the orphaned endpoint {label}.", partial(_remove, yard, deployer, label))


def _abandoned_jobs(yard: Yard) -> Iterator[Change]:
    """Cancel the workers that outlived a killed run, since they would go on training and keep their GPUs."""
    for profile in yard.settings.compute.profiles:
        with suppress(ModelyardError):  # an unreachable cluster must not hold up the others
            compute = yard.compute(profile)
            for key in compute.detached_keys():
                # Between two tries nobody has the lease, but the submission is still pending.
                if not yard.leases.is_held(key) and not yard.submissions.find(
                    Status.PENDING, ids=yard.holds.holders(key)
                ):
                    yield Change(f"Delete the abandoned Job of {key}.", partial(_cancel, yard, compute, key))


def _unfinished_teardowns(yard: Yard) -> Iterator[Change]:
    for submission in unfinished_teardowns(yard):
        yield Change(f"Free the checkpoint of {submission.id}.", partial(release, yard, submission))


def _remove(yard: Yard, deployer: Deployer, label: Label) -> None:
    with yard.leases.hold(lease_of(label)):
        deployer.stop(label)


def _cancel(yard: Yard, compute: Compute, key: str) -> None:
    with yard.leases.hold(key):
        compute.cancel(key)


def _restart(yard: Yard, submission: Submission) -> None:
    with suppress(DamagedError):  # a sensor launches the rebuild
        ensure_running(yard, submission.id)


def _long_logs(yard: Yard) -> Iterator[Change]:
    for log in (log for pattern in _LOGS for log in yard.home.root.glob(pattern)):
        with suppress(FileNotFoundError):  # its endpoint has just been removed
            if log.stat().st_size > MAX_LOG_BYTES:
                yield Change(f"Rotate {log}.", partial(_rotate, log))


def _rotate(log: Path) -> None:
    """Copy the log and truncate it, since its process keeps it open. In append mode, writing goes on from the start."""
    with suppress(FileNotFoundError):
        shutil.copyfile(log, log.with_suffix(".previous.log"))
        os.truncate(log, 0)
