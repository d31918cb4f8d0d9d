"""Starts the endpoint and stresses it. The model is deployed only once that passes."""

from typing import Any

from modelyard.backends.deployer import lease_of
from modelyard.core.errors import CancelledError, ConflictError, ModelyardError
from modelyard.core.probing import ask
from modelyard.evaluation.stress import run_stress
from modelyard.installation.deployments import deployment_of, generation_of
from modelyard.installation.endpoints import deployer_of, live_label, stop_quietly
from modelyard.installation.models import Weightless, endpoint_at
from modelyard.installation.stage_table import STAGES
from modelyard.registry.records import SERVING, Status
from modelyard.serving.bundle import Bundle
from modelyard.stages.step import Product, Step
from modelyard.store.manifest import artifact_key

CODE_VERSION = "1"


def endpoint_key(step: Step, checkpoint: str | None, reward_model: str | None) -> str:
    """The endpoint's artifact key, which is equal for endpoints that answer alike."""
    return artifact_key(
        "endpoint",
        CODE_VERSION,
        checkpoint=checkpoint,
        reward_model=reward_model,
        generation=generation_of(step.yard, step.submission),
        chat_format=step.spec.chat_format,
    )


def deploy(step: Step) -> Product:
    """Starts and checks the endpoint. For a deployed model, it checks again and starts only if it must."""
    yard, submission, label = step.yard, step.submission, live_label(step.submission)
    if not submission.has_endpoint:
        return _deploy_weightless(step)
    key, engine = _identity(step)

    yard.submissions.set_serving(submission, yard.serving_profile(submission))
    deployer, deployment = deployer_of(yard, submission), deployment_of(yard, submission)

    with yard.leases.hold(lease_of(label), waiting=lambda _: step.reporter.pulse()):
        try:
            step.reporter.progress("starting the endpoint", 0, None)
            url = deployer.start(label, deployment, yard.settings.serving.ready_seconds, step.reporter)
            yard.submissions.set_endpoint(submission, url)
            stress = run_stress(endpoint_at(yard, submission.id, url), step.spec.stress, step.reporter)
            if stress.passed and submission.status is Status.PENDING:
                _mark_deployed(step, url, stress.reason)
        finally:
            current = yard.submissions.get(submission.id)
            if current.status not in SERVING or current.attempt != submission.attempt:
                stop_quietly(deployer, label, step.reporter)
    summary = {
        "url": url,
        "engine": engine,
        "stress": stress.model_dump(),
        "serving": yard.serving_profile(submission),
        "manifests": deployer.render(label, deployment),
        "generation": _served_settings(deployment.bundle, url),
    }
    return Product(key, summary, refusal=None if stress.passed else stress.reason)


def _deploy_weightless(step: Step) -> Product:
    """A hosted model, a blend or a function has nothing to start, and only has to answer."""
    submission = step.submission
    stress = run_stress(Weightless(step.yard, submission).checked(), step.spec.stress, step.reporter)
    if stress.passed and submission.status is Status.PENDING:
        _mark_deployed(step, None, stress.reason)
    summary: dict[str, Any] = {
        "url": None,
        "engine": step.spec.kind,
        "stress": stress.model_dump(),
        "serving": None,
        "manifests": [],
        "generation": step.spec.generation.model_dump(exclude_none=True, exclude_unset=True),
    }
    # An API or a function can change under its name, so no other version or attempt shares its scores.
    key = artifact_key("endpoint", CODE_VERSION, submission=submission.id, attempt=submission.attempt)
    return Product(key, summary, refusal=None if stress.passed else stress.reason)


def _served_settings(bundle: Bundle, url: str) -> dict[str, Any]:
    """What a request gets for the settings that it leaves out."""
    settings = bundle.generation.model_dump(exclude_none=True)
    # Only the endpoint knows how much memory it has.
    if longest := (ask(f"{url}/health", timeout=30) or {}).get("max_input_tokens"):
        settings["max_input_tokens"] = longest
    return settings


def _identity(step: Step) -> tuple[str, str]:
    """The endpoint's key, and the name of its engine."""
    checkpoint = step.upstream("quantized_checkpoint")
    if not checkpoint.summary["gate"]["passed"]:  # a blocking check only blocks within its own run
        raise ModelyardError(checkpoint.summary["gate"]["message"])
    key = endpoint_key(step, checkpoint.key, step.upstream("reward_model").key)
    return key, checkpoint.summary["checkpoint"]["engine"]


def _mark_deployed(step: Step, url: str | None, reason: str) -> None:
    awaiting = [name for name, rules in STAGES.items() if rules.holds_traffic(step.spec)]
    try:
        step.yard.statuses.move(
            step.submission, Status.DEPLOYED, "pipeline", reason, url=url, awaiting=awaiting
        )
    except ConflictError as error:
        raise CancelledError(str(error)) from None
