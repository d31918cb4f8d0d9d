"""Keeps a submission's endpoint as its status says that it should be."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from modelyard.deployers.interface import Label
from modelyard.errors import ConflictError, DamagedError
from modelyard.registry.records import SERVING, Status, Submission
from modelyard.reporting import SILENT, Reporter
from modelyard.yard import Yard

if TYPE_CHECKING:
    from modelyard.serving.bundle import Bundle


def live_label(submission: Submission) -> Label:
    return Label(submission.id, submission.attempt)


def lease_of(label: Label) -> str:
    """Held by whoever starts or stops this endpoint, and by the user of a throwaway copy."""
    return f"endpoint:{label}"


def verified_folder(yard: Yard, key: str) -> Path:
    manifest = yard.store.find(key)
    damaged = yard.store.damaged_files(manifest) if manifest else ["its manifest"]
    if manifest is None or damaged:
        raise DamagedError(f"The stored {key} is damaged or missing: {', '.join(damaged)}.")
    return yard.store.open(manifest)


def bundle_for(yard: Yard, submission: Submission, checkpoint: str | None = None) -> "Bundle":
    """Its own bundle, or with another `checkpoint` a plain one for comparison. The sums are checked."""
    from modelyard.serving.bundle import Bundle

    spec, stages = submission.spec, yard.journal.stages(submission.id)
    reward = None if checkpoint else stages["reward_model"].key
    return Bundle(
        model=submission.id,
        attempt=submission.attempt,
        checkpoint=str(verified_folder(yard, checkpoint or str(stages["quantized_checkpoint"].key))),
        reward_model=str(verified_folder(yard, reward)) if reward else None,
        chat_format=spec.chat_format,
        generation=spec.generation if reward else spec.generation.model_copy(update={"best_of": 1}),
        trust=yard.settings.trust,
        slots=yard.settings.serving.slots,
        threads=yard.settings.serving.threads,
    )


def ensure_running(yard: Yard, id: str, reporter: Reporter = SILENT) -> str:
    """The URL of a deployed or inactive model, which is started if it is asleep or dead."""
    label = live_label(yard.submissions.get(id))
    with yard.leases.hold(lease_of(label)):
        submission = yard.submissions.get(id)
        url = None
        if submission.status in SERVING and submission.attempt == label.attempt:
            # A busy endpoint may miss one probe, and restarting it would drop its requests.
            url = yard.deployer.probe(label) or yard.deployer.probe(label)
            ready_seconds = yard.settings.serving.ready_seconds
            url = url or yard.deployer.start(label, bundle_for(yard, submission), ready_seconds, reporter)
            if not yard.submissions.set_endpoint(submission, url):
                yard.deployer.stop(label)
                url = None
        if url is None:
            raise ConflictError(f"{id} is {yard.submissions.get(id).status}, so nothing serves it.")
        return url


def stop_endpoint(yard: Yard, submission: Submission, *, asleep: bool = False) -> None:
    """Its status stays. The URL is withdrawn first, and then the open requests drain."""
    with yard.leases.hold(lease_of(live_label(submission))):
        yard.submissions.set_endpoint(submission, None, asleep=asleep)
        yard.deployer.stop(live_label(submission))


def stop_all_endpoints(yard: Yard, *, keep_live: bool = False) -> None:
    """No status changes. What a runner is deploying just now is left to it."""
    deploying = {each.id for each in yard.submissions.find(Status.PENDING) if each.run_id}
    serving = {live_label(each): each for each in yard.submissions.find(*SERVING)}

    def stop(label: Label) -> None:
        if label in serving:
            yard.submissions.set_endpoint(serving[label], None, asleep=serving[label].asleep)
        yard.deployer.stop(label)

    labels = [label for label in yard.deployer.list() if label.submission not in deploying]
    with ThreadPoolExecutor() as pool:
        list(pool.map(stop, [label for label in labels if not (keep_live and label in serving)]))


@contextmanager
def throwaway(yard: Yard, label: Label, bundle: "Bundle", reporter: Reporter) -> Iterator[str]:
    """A copy that is removed however the block ends; if the process is killed, by the reconciler."""
    with yard.leases.hold(lease_of(label), waiting=lambda _: reporter.pulse()):
        try:
            yield yard.deployer.start(label, bundle, yard.settings.serving.ready_seconds, reporter)
        finally:
            yard.deployer.stop(label)
