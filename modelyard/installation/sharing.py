"""Deploys the submissions that share a base checkpoint and a serving profile as members of one endpoint."""

import hashlib
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from modelyard.backends.deployer import Deployer, Label, answers_as, lease_of
from modelyard.backends.deployment import Deployment
from modelyard.checkpoints.programs import Programs
from modelyard.core.errors import DamagedError
from modelyard.core.probing import ask
from modelyard.core.reporting import SILENT, Reporter
from modelyard.installation.deployments import deployment_of, shared_base_of, verified
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Status, Submission
from modelyard.serving.bundle import Bundle, member_path
from modelyard.serving.limits import window_for
from modelyard.store.manifest import Manifest


def group_label(yard: Yard, submission: Submission) -> Label | None:
    """The endpoint that the submission shares with others, if it does."""
    if not (base := shared_base_of(yard, submission)):
        return None
    # Speculation is a setting of the whole engine.
    identity = base, submission.serving or yard.serving_profile(submission), submission.document["speculate"]
    return Label(f"base-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}", 1, "shared")


class SharingDeployer:
    """One member's view of a back end: its live endpoint is a path on the group's."""

    def __init__(self, yard: Yard, submission: Submission, group: Label, inner: Deployer) -> None:
        self._yard, self._submission, self._group, self._inner = yard, submission, group, inner

    def start(self, label: Label, deployment: Deployment, ready_seconds: float, reporter: Reporter) -> str:
        if label.role == "baseline":
            return self._inner.start(label, deployment, ready_seconds, reporter)
        if label.is_throwaway:  # it measures the member alone, on an engine of its own
            url = self._inner.start(label, self._together(label, [deployment]), ready_seconds, reporter)
            return url + deployment.bundle.path
        with self._yard.leases.hold(lease_of(self._group), waiting=lambda _: reporter.pulse()):
            members = [*self._others(label, self._paths_served()), deployment]
            url = self._inner.start(
                self._group, self._together(self._group, members), ready_seconds, reporter
            )
        return url + deployment.bundle.path

    def probe(self, label: Label) -> str | None:
        url = (group := self._inner.probe(self._group)) and group + member_path(
            label.submission, label.attempt
        )
        return url if url and answers_as(url, label) else None

    def is_running(self, label: Label) -> bool:
        paths = self._paths_served()
        if paths is None:
            return self._inner.is_running(self._group)
        return member_path(label.submission, label.attempt) in paths

    def stop(self, label: Label) -> None:
        if label.is_throwaway:
            return self._inner.stop(label)
        with self._yard.leases.hold(lease_of(self._group)):
            paths = self._paths_served()
            if not (others := self._others(label, paths)):
                self._inner.stop(self._group)
            elif paths and member_path(label.submission, label.attempt) in paths:
                seconds = self._yard.settings.serving.ready_seconds
                self._inner.start(self._group, self._together(self._group, others), seconds, SILENT)
        return None

    def check(self) -> None:
        self._inner.check()

    def review(self, programs: Programs) -> list[str]:
        return self._inner.review(programs)

    def labels(self) -> list[Label]:
        own = Label(self._submission.id, self._submission.attempt)
        return [own if label == self._group else label for label in self._inner.labels()]

    def render(self, label: Label, deployment: Deployment) -> list[dict[str, Any]]:
        members = [*self._others(label, None), deployment]
        return self._inner.render(self._group, self._together(self._group, members))

    def _paths_served(self) -> list[str] | None:
        """The members' paths as the endpoint tells them, or None if it does not answer."""
        url = self._inner.probe(self._group) or self._inner.probe(self._group)  # a busy one may miss a probe
        return ((url and ask(f"{url}/health", timeout=30)) or {}).get("members")

    def _others(self, label: Label, paths: Sequence[str] | None) -> list[Deployment]:
        """The members that stay: those that it serves, or after its death all that should be awake."""
        found = []
        for each in self._yard.submissions.find(Status.PENDING, *SERVING):
            is_awake = each.status in SERVING and not each.asleep
            stays = is_awake if paths is None else member_path(each.id, each.attempt) in paths
            is_other = (each.id, each.attempt) != (label.submission, label.attempt)
            if stays and is_other and group_label(self._yard, each) == self._group:
                with suppress(DamagedError):  # its own next probe fails, and has it rebuilt
                    found.append(deployment_of(self._yard, each))
        return found

    def _together(self, label: Label, members: Sequence[Deployment]) -> Deployment:
        folders: dict[str, Manifest] = {}

        def place(manifest: Manifest) -> str:
            folders[name := f"{manifest.key}.{manifest.build}"] = manifest
            return name

        bundles = [
            each.bundle.model_copy(update={role: place(manifest) for role, manifest in each.folders.items()})
            for each in sorted(members, key=lambda each: each.bundle.path)
        ]
        widest = max(bundles, key=lambda each: window_for(each.generation, sys.maxsize))
        bundle = Bundle(
            **widest.model_dump(include={"trust", "slots", "threads", "gpus", "programs", "speculate"}),
            model=label.submission,
            attempt=label.attempt,
            checkpoint=place(verified(self._yard, str(shared_base_of(self._yard, self._submission)))),
            generation=widest.generation.model_copy(update={"best_of": 1}),
            members=bundles,
        )
        return Deployment(bundle=bundle, folders=folders)
