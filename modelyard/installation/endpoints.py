"""Keeps a submission's endpoint as its status says that it should be."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from modelyard.backends.deployer import Deployer, Label, Role, lease_of
from modelyard.backends.deployment import Deployment
from modelyard.backends.local.deployer import LocalEndpoints
from modelyard.core.errors import ConflictError, DamagedError
from modelyard.core.probing import ask
from modelyard.core.redaction import describe
from modelyard.core.reporting import SILENT, Reporter
from modelyard.installation.deployments import deployment_of, needs_key, served_keys
from modelyard.installation.sharing import SharingDeployer, group_label
from modelyard.installation.snapshots import intact
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Status, Submission


def live_label(submission: Submission) -> Label:
    return Label(submission.id, submission.attempt)


def deployer_of(yard: Yard, submission: Submission) -> Deployer:
    deployer, group = yard.serving_deployer(submission), group_label(yard, submission)
    return SharingDeployer(yard, submission, group, deployer) if group else deployer


def running_label(yard: Yard, submission: Submission) -> Label:
    """The label under which a back end lists the endpoint that answers for the submission."""
    return group_label(yard, submission) or live_label(submission)


def lacks_its_key(yard: Yard, submission: Submission, url: str) -> bool:
    """Whether the endpoint answers anyone though it should not, because it was started before it needed a key."""
    return needs_key(yard, submission) and ask(f"{url}/v1/models") is not None


def ensure_running(yard: Yard, id: str, reporter: Reporter = SILENT) -> str:
    """The URL of a deployed or inactive model, which is started if it is asleep or dead, or lacks its key."""
    try:
        return _ensure_running(yard, id, reporter)
    except DamagedError as error:
        # No status changes, so that it keeps its alias and its evidence. A sensor launches the rebuild.
        submission = yard.submissions.get(id)
        for key in served_keys(yard, submission):
            with yard.leases.hold(key):
                if yard.store.find(key) and not intact(yard, key):
                    yard.journal.log(id, "endpoint", str(error), "warning")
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
    """Stops an endpoint, and only warns if that fails, so as to hide no earlier error. The reconciler retries."""
    try:
        deployer.stop(label)
    except Exception as error:
        reporter.warn(f"The endpoint {label} could not be removed yet: {describe(error)}")


@contextmanager
def throwaway(
    yard: Yard, submission: Submission, role: Role, deployment: Deployment, reporter: Reporter
) -> Iterator[str]:
    """Runs a copy of an endpoint for one block. If this process is killed, the reconciler removes it."""
    label, deployer = Label(submission.id, submission.attempt, role), deployer_of(yard, submission)
    with yard.leases.hold(lease_of(label), waiting=lambda _: reporter.pulse()):
        try:
            yield deployer.start(label, deployment, yard.settings.serving.ready_seconds, reporter)
        finally:
            stop_quietly(deployer, label, reporter)
