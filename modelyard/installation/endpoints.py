"""Starts and stops a submission's endpoint, so that it runs when the submission's status says that it should.

An endpoint normally has an engine of its own. Submissions with `shared_base` that have the same base checkpoint and
serving profile form a group, and run as members of one shared endpoint.
"""

import hashlib
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from modelyard.backends.interfaces import Deployer, Deployment, Label, Role, answers_as, lease_of
from modelyard.backends.local.deployer import LocalEndpoints
from modelyard.checkpoints.config import Programs
from modelyard.core.errors import ConflictError, DamagedError
from modelyard.core.home import Home
from modelyard.core.probing import ask
from modelyard.core.redaction import describe
from modelyard.core.reporting import SILENT, Reporter
from modelyard.installation.snapshots import intact
from modelyard.installation.spec import spec_of, weights_spec_of
from modelyard.installation.stages import CHECKPOINT, DATASET, ENDPOINT, REWARD_MODEL
from modelyard.installation.yard import Yard
from modelyard.registry.keys import Keys
from modelyard.registry.records import SERVING, Status, Submission
from modelyard.serving.config import Bundle, GenerationConfig, member_path, window_for
from modelyard.serving.guards import key_digest
from modelyard.store.manifest import Manifest

_SERVED_STAGES = (CHECKPOINT.name, REWARD_MODEL.name)


def verified(yard: Yard, key: str) -> Manifest:
    """Return an artifact's manifest after verifying the checksums of its files."""
    manifest = yard.store.find(key)
    damaged = yard.store.damaged_files(manifest) if manifest else ["its manifest"]
    if manifest is None or damaged:
        raise DamagedError(
            f"The stored {key} is damaged or missing: {', '.join(damaged)}. Under `modelyard up` it is rebuilt."
        )
    return manifest


def served_keys(yard: Yard, submission: Submission) -> list[str]:
    stages = yard.journal.stages(submission.id)
    keys = [stages[name].key for name in _SERVED_STAGES if name in stages]
    return list(filter(None, [*keys, _shared_base_of(yard, submission)]))


def _shared_base_of(yard: Yard, submission: Submission) -> str | None:
    """The key of the shared base checkpoint that the submission's adapter runs on, or None if it is merged."""
    if not submission.document.get("shared_base"):
        return None
    converted = CHECKPOINT.result(yard.journal.stages(submission.id))
    return converted.checkpoint.base if converted else None


def awaits_rebuilding(yard: Yard, submission: Submission) -> bool:
    """Whether the endpoint cannot start, because one of its artifacts was damaged and has been removed."""
    return submission.url is None and not all(map(yard.store.find, served_keys(yard, submission)))


def verified_folder(yard: Yard, key: str) -> Path:
    return yard.store.open(verified(yard, key))


def _needs_key(yard: Yard, submission: Submission) -> bool:
    """Whether the submission's endpoint must require the installation's key.

    An endpoint on an SSH node or in a cluster always must, because other users can reach it there.
    """
    return (
        yard.settings.serving.require_key
        or not yard.serves_locally(submission)
        or bool(Keys(yard.database).all())
    )


def closing_file(home: Home) -> Path:
    """Once this file exists, the endpoints that this machine started without a key ask for one."""
    return home.folder("endpoints") / "closed"


def generation_of(yard: Yard, submission: Submission) -> GenerationConfig:
    """The spec's `generation`, with the defaults that depend on the dataset filled in."""
    dataset = DATASET.result(yard.journal.stages(submission.id))
    return spec_of(submission).generation_for(dataset.exact_share if dataset else 0)


def deployment_of(yard: Yard, submission: Submission, checkpoint: str | None = None) -> Deployment:
    """The bundle and the artifacts that a deployer needs to serve the submission.

    A shared base checkpoint is not included, because `_SharingDeployer` adds it. Pass `checkpoint` to serve another
    checkpoint as an evaluation's baseline, which has no reward model.
    """
    if not submission.has_endpoint:
        raise ConflictError(
            f"{submission.id} has no weights, and so no endpoint. Ask it through the gateway."
        )
    spec, stages, serving = (
        weights_spec_of(submission),
        yard.journal.stages(submission.id),
        yard.settings.serving,
    )
    if submission.status is Status.TORNDOWN:
        raise ConflictError(f"{submission.id} is torn down. Run `modelyard redeploy {submission.id}` first.")
    if not set(_SERVED_STAGES) <= set(stages):
        raise ConflictError(f"{submission.id} is {submission.status}, and has no checkpoint yet.")
    # A live model's checkpoint is made again if it is damaged, and the new one may fail the gate.
    if (converted := CHECKPOINT.result(stages)) and not converted.gate.passed:
        raise ConflictError(f"{submission.id} cannot be served. {converted.gate.message}")
    keys = {
        "checkpoint": checkpoint or stages[CHECKPOINT.name].key,
        "reward_model": None if checkpoint else stages[REWARD_MODEL.name].key,
    }
    profile = serving.profile(yard.serving_profile(submission))
    bundle = Bundle(
        model=submission.id,
        attempt=submission.attempt,
        checkpoint="checkpoint",
        reward_model=keys["reward_model"] and "reward_model",
        chat_format=spec.chat_format,
        generation=generation_of(yard, submission).model_copy(
            update={} if keys["reward_model"] else {"best_of": 1}
        ),
        trust=yard.settings.trust,
        slots=profile.slots or serving.slots,
        threads=profile.threads or serving.threads,
        gpus=profile.gpus,
        speculate=spec.speculate,
        programs=serving.programs(yard.serving_profile(submission)),
        key_sha256=key_digest(yard.endpoint_key),
        keyless_until=None if _needs_key(yard, submission) else str(closing_file(yard.home)),
        max_body_bytes=yard.settings.gateway.max_body_bytes,
        max_request_tokens=yard.settings.gateway.max_request_tokens or 0,
    )
    return Deployment(bundle=bundle, folders={name: verified(yard, key) for name, key in keys.items() if key})


# Shared endpoints.


def _group_label(yard: Yard, submission: Submission) -> Label | None:
    """The label of the shared endpoint that the submission belongs to, or None if it has its own."""
    if not (base := _shared_base_of(yard, submission)):
        return None
    # Speculation is a setting of the whole engine.
    identity = base, yard.serving_profile(submission), weights_spec_of(submission).speculate
    return Label(f"base-{hashlib.sha256(repr(identity).encode()).hexdigest()[:12]}", 1, "shared")


class _SharingDeployer:
    """Wraps a back end's deployer for one member of a group. The member's URL is a path on the shared endpoint."""

    def __init__(self, yard: Yard, submission: Submission, group: Label, inner: Deployer) -> None:
        self._yard, self._submission, self._group, self._inner = yard, submission, group, inner

    def start(self, label: Label, deployment: Deployment, ready_seconds: float, reporter: Reporter) -> str:
        if label.role == "baseline":
            return self._inner.start(label, deployment, ready_seconds, reporter)
        if label.is_throwaway:  # the profiler measures the member alone, on an engine of its own
            url = self._inner.start(
                label, self._shared_deployment(label, [deployment]), ready_seconds, reporter
            )
            return url + deployment.bundle.path
        with self._yard.leases.hold(lease_of(self._group), waiting=lambda _: reporter.pulse()):
            members = [*self._other_members(label, self._paths_served()), deployment]
            url = self._inner.start(
                self._group, self._shared_deployment(self._group, members), ready_seconds, reporter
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
            if not (others := self._other_members(label, paths)):
                self._inner.stop(self._group)
            elif paths and member_path(label.submission, label.attempt) in paths:
                seconds = self._yard.settings.serving.ready_seconds
                self._inner.start(self._group, self._shared_deployment(self._group, others), seconds, SILENT)
        return None

    def check(self) -> None:
        self._inner.check()

    def review(self, programs: Programs) -> list[str]:
        return self._inner.review(programs)

    def labels(self) -> list[Label]:
        own = Label(self._submission.id, self._submission.attempt)
        return [own if label == self._group else label for label in self._inner.labels()]

    def render(self, label: Label, deployment: Deployment) -> list[dict[str, Any]]:
        members = [*self._other_members(label, None), deployment]
        return self._inner.render(self._group, self._shared_deployment(self._group, members))

    def _paths_served(self) -> list[str] | None:
        """The paths of the members that the shared endpoint reports, or None if it does not answer."""
        url = self._inner.probe(self._group) or self._inner.probe(self._group)  # a busy one may miss a probe
        return ((url and ask(f"{url}/health", timeout=30)) or {}).get("members")

    def _other_members(self, label: Label, paths: Sequence[str] | None) -> list[Deployment]:
        """The deployments of the group's other members.

        These are the members in `paths`. If that is None, as when the endpoint has died, they are all the members
        that should be awake.
        """
        found = []
        for each in self._yard.submissions.find(Status.PENDING, *SERVING):
            is_awake = each.status in SERVING and not each.asleep
            stays = is_awake if paths is None else member_path(each.id, each.attempt) in paths
            is_other = (each.id, each.attempt) != (label.submission, label.attempt)
            if stays and is_other and _group_label(self._yard, each) == self._group:
                with suppress(DamagedError):  # that member's next probe will fail and trigger a rebuild
                    found.append(deployment_of(self._yard, each))
        return found

    def _shared_deployment(self, label: Label, members: Sequence[Deployment]) -> Deployment:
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
            checkpoint=place(verified(self._yard, str(_shared_base_of(self._yard, self._submission)))),
            generation=widest.generation.model_copy(update={"best_of": 1}),
            members=bundles,
        )
        return Deployment(bundle=bundle, folders=folders)


# Starting and stopping.


def live_label(submission: Submission) -> Label:
    return Label(submission.id, submission.attempt)


def deployer_of(yard: Yard, submission: Submission) -> Deployer:
    deployer, group = yard.serving_deployer(submission), _group_label(yard, submission)
    return _SharingDeployer(yard, submission, group, deployer) if group else deployer


def running_label(yard: Yard, submission: Submission) -> Label:
    """The label under which a back end lists the endpoint that answers for the submission."""
    return _group_label(yard, submission) or live_label(submission)


def lacks_its_key(yard: Yard, submission: Submission, url: str) -> bool:
    """Whether the endpoint should require a key but does not, because it was started before it needed one."""
    return _needs_key(yard, submission) and ask(f"{url}/v1/models") is not None


def ensure_running(yard: Yard, id: str, reporter: Reporter = SILENT) -> str:
    """Return the URL of a deployed or inactive model. Start its endpoint if that is asleep, dead or lacks its key."""
    try:
        return _ensure_running(yard, id, reporter)
    except DamagedError as error:
        # The status stays as it is, so that the model keeps its alias and its evidence. A sensor launches
        # the rebuild.
        submission = yard.submissions.get(id)
        for key in served_keys(yard, submission):
            with yard.leases.hold(key):
                if yard.store.find(key) and not intact(yard, key):
                    yard.journal.log(id, ENDPOINT.name, str(error), "warning")
        yard.submissions.set_endpoint(submission, None)
        raise


def _ensure_running(yard: Yard, id: str, reporter: Reporter) -> str:
    label = live_label(yard.submissions.get(id))
    with yard.leases.hold(lease_of(label)):
        submission = yard.submissions.get(id)
        if submission.status in SERVING and submission.attempt == label.attempt:
            deployer, ready_seconds = deployer_of(yard, submission), yard.settings.serving.ready_seconds
            # A busy endpoint may miss one probe, and restarting it would drop its requests.
            url = deployer.probe(label) or deployer.probe(label)
            if not url or lacks_its_key(yard, submission, url):
                url = deployer.start(label, deployment_of(yard, submission), ready_seconds, reporter)
            if yard.submissions.set_endpoint(submission, url):
                return url
            deployer.stop(label)
    raise ConflictError(f"{id} is {yard.submissions.get(id).status}, so nothing serves it.")


def put_to_sleep(yard: Yard, submission: Submission) -> None:
    """Stops an idle endpoint. Its URL is withdrawn first, and then the open requests drain."""
    with yard.leases.hold(lease_of(live_label(submission))):
        yard.submissions.set_endpoint(submission, None, asleep=True)
        deployer_of(yard, submission).stop(live_label(submission))


def stop_local_endpoints(yard: Yard, *, keep_live: bool = False) -> None:
    """Stops this machine's endpoints, except those that a run is deploying. No status changes."""
    deployer = LocalEndpoints(yard.home)
    deploying = [each for each in yard.submissions.find(Status.PENDING) if each.run_id]
    serving = defaultdict(list)
    for each in yard.submissions.find(*SERVING):
        serving[running_label(yard, each)].append(each)
    spared = {running_label(yard, each) for each in deploying} | set(serving if keep_live else ())

    def stop(label: Label) -> None:
        for each in serving.get(label, ()):
            yard.submissions.set_endpoint(each, None, asleep=each.asleep)
        deployer.stop(label)

    ids = {each.id for each in deploying}
    labels = [label for label in deployer.labels() if label not in spared and label.submission not in ids]
    with ThreadPoolExecutor() as pool:
        list(pool.map(stop, labels))


def stop_quietly(deployer: Deployer, label: Label, reporter: Reporter) -> None:
    """Stops an endpoint. A failure is only a warning, so that it hides no earlier error; the reconciler retries."""
    try:
        deployer.stop(label)
    except Exception as error:
        reporter.warn(f"The endpoint {label} could not be removed yet: {describe(error)}")


@contextmanager
def throwaway(
    yard: Yard, submission: Submission, role: Role, deployment: Deployment, reporter: Reporter
) -> Iterator[str]:
    """Runs a temporary copy of an endpoint for the length of a `with` block, and yields its URL.

    If this process is killed, the reconciler removes the copy.
    """
    label, deployer = Label(submission.id, submission.attempt, role), deployer_of(yard, submission)
    with yard.leases.hold(lease_of(label), waiting=lambda _: reporter.pulse()):
        try:
            yield deployer.start(label, deployment, yard.settings.serving.ready_seconds, reporter)
        finally:
            stop_quietly(deployer, label, reporter)
