"""Starts the endpoint and runs the stress check on it. The model is deployed only once that check passes."""

from typing import Any

from modelyard.backends.interfaces import lease_of
from modelyard.core.errors import CancelledError, ConflictError
from modelyard.core.probing import ask
from modelyard.evaluation.load_tests import run_stress
from modelyard.evaluation.reports import StressReport
from modelyard.installation.endpoints import (
    deployer_of,
    deployment_of,
    generation_of,
    live_label,
    stop_quietly,
)
from modelyard.installation.models import Weightless, endpoint_at
from modelyard.installation.stages import ENDPOINT, STAGES, RunningEndpoint
from modelyard.registry.records import SERVING, Status
from modelyard.serving.client import Model
from modelyard.serving.config import Bundle
from modelyard.stages.step import Step


def endpoint_key(step: Step, checkpoint: str | None, reward_model: str | None) -> str:
    """The endpoint's artifact key, which is equal for endpoints that answer alike."""
    return ENDPOINT.key(
        checkpoint=checkpoint,
        reward_model=reward_model,
        generation=generation_of(step.yard, step.submission),
        chat_format=step.weights_spec.chat_format,
    )


def start_and_stress(step: Step, engine: str) -> RunningEndpoint:
    """Start the endpoint and run the stress check. A deployed model's endpoint is restarted only if necessary."""
    yard, submission, label = step.yard, step.submission, live_label(step.submission)
    yard.submissions.set_serving(submission, yard.serving_profile(submission))
    deployer, deployment = deployer_of(yard, submission), deployment_of(yard, submission)

    with yard.leases.hold(lease_of(label), waiting=lambda _: step.reporter.pulse()):
        try:
            step.reporter.progress("starting the endpoint", 0, None)
            url = deployer.start(label, deployment, yard.settings.serving.ready_seconds, step.reporter)
            yard.submissions.set_endpoint(submission, url)
            stress = _stress(step, endpoint_at(yard, submission.id, url), url)
        finally:
            current = yard.submissions.get(submission.id)
            if current.status not in SERVING or current.attempt != submission.attempt:
                stop_quietly(deployer, label, step.reporter)
    return RunningEndpoint(
        url=url,
        engine=engine,
        stress=stress,
        serving=yard.serving_profile(submission),
        manifests=deployer.render(label, deployment),
        generation=_served_settings(deployment.bundle, url),
    )


def stress_without_weights(step: Step) -> RunningEndpoint:
    """A hosted model, a blend or a function has nothing to start, and only has to answer."""
    stress = _stress(step, Weightless(step.yard, step.submission).checked(), None)
    generation = step.spec.generation.model_dump(exclude_none=True, exclude_unset=True)
    return RunningEndpoint(url=None, engine=step.spec.kind, stress=stress, generation=generation)


def _served_settings(bundle: Bundle, url: str) -> dict[str, Any]:
    """The generation settings that apply where a request gives none."""
    settings = bundle.generation.model_dump(exclude_none=True)
    # The longest input depends on the endpoint's memory, so the endpoint has to be asked for it.
    if longest := (ask(f"{url}/health", timeout=30) or {}).get("max_input_tokens"):
        settings["max_input_tokens"] = longest
    return settings


def _stress(step: Step, model: Model, url: str | None) -> StressReport:
    """Run the stress check, and mark a pending submission as deployed if it passes."""
    stress = run_stress(model, step.spec.stress, step.reporter)
    if stress.passed and step.submission.status is Status.PENDING:
        awaiting = [name for name, stage in STAGES.items() if stage.holds_traffic(step.spec)]
        try:
            step.yard.statuses.move(
                step.submission, Status.DEPLOYED, "pipeline", stress.reason, url=url, awaiting=awaiting
            )
        except ConflictError as error:
            raise CancelledError(str(error)) from None
    return stress
