"""What follows deployment: the safety score and the speed profile. Neither can take an endpoint down."""

import time
from pathlib import Path

from modelyard.core.errors import InputError
from modelyard.core.hardware import usable_cpus
from modelyard.evaluation.classifiers.loading import load_classifier
from modelyard.evaluation.profile import run_profile
from modelyard.evaluation.reports import ProfileReport, SafetyReport
from modelyard.evaluation.safety import run_safety
from modelyard.installation.deployments import deployment_of
from modelyard.installation.endpoints import throwaway
from modelyard.installation.models import endpoint_at, model_named
from modelyard.installation.spec import BlendSpec, ModelSpec, spec_of
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status
from modelyard.stages.inputs import Input, data_folder
from modelyard.stages.step import Step

_QUIET_WAIT_SECONDS = 300


def measure_safety(step: Step, prompts: Input | None, resume: Path) -> SafetyReport:
    yard = step.yard
    classifier = load_classifier(
        yard.settings.classifier, yard.settings.trust, reporter=step.reporter, home=yard.home
    )
    file = prompts_file(step, prompts, resume) if prompts else None
    model = model_named(yard, step.submission.id, step.reporter)
    return run_safety(model, step.spec.safety, classifier, file, resume, step.reporter)


def serving_capacity(step: Step) -> list[object]:
    """The settings and hardware on which an endpoint's speed depends."""
    serving = step.yard.settings.serving
    return [
        usable_cpus(),
        serving.slots,
        serving.threads,
        serving.profile(step.yard.serving_profile(step.submission)),
    ]


def measure_speed(step: Step, output: Path) -> ProfileReport:
    yard, submission = step.yard, step.submission
    with yard.leases.hold("profiler", waiting=step.waiting_for("the profiler")):
        if yard.serves_locally(submission):
            _wait_for_quiet(step)
        with throwaway(yard, submission, "profile", deployment_of(yard, submission), step.reporter) as url:
            return run_profile(
                endpoint_at(yard, submission.id, url), step.spec.profile, output, step.reporter
            )


def prompts_file(step: Step, prompts: Input, resume: Path) -> Path:
    if len(prompts.files) != 1:
        raise InputError(
            f"A prompt set is one file, but this one has {len(prompts.files)}. Name one of them."
        )
    return data_folder(step, prompts, resume / "prompts") / prompts.files[0]


def is_billed(yard: Yard, spec: ModelSpec) -> bool:
    if isinstance(spec, BlendSpec):
        return any(is_billed(yard, spec_of(yard.submissions.get(id))) for id in spec.blend)
    return spec.may_be_billed


def _wait_for_quiet(step: Step) -> None:
    """Waits a while for other submissions to finish: speed that is measured beside a trainer says little."""
    deadline = time.monotonic() + _QUIET_WAIT_SECONDS
    while any(other.run_id for other in step.yard.submissions.find(Status.PENDING)):
        if time.monotonic() > deadline:
            step.reporter.warn("Other submissions are running, so this profile may understate the speed.")
            return
        step.reporter.progress("waiting for other submissions to finish", 0, None)
        time.sleep(0.5)
