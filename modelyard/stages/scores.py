"""The scores that follow deployment: safety, the speed profile and the evaluation. None of them stops an endpoint."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelyard.core.errors import InputError
from modelyard.core.hardware import usable_cpus
from modelyard.datasets.pictures import PictureLoader
from modelyard.datasets.rows import TRAIN_FILE, Row, read_rows
from modelyard.evaluation.classifiers.loading import load_classifier
from modelyard.evaluation.comparison import check_min_accuracy, compare, evaluation_report
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.load_tests import run_profile
from modelyard.evaluation.prompts import Prompt, read_prompts
from modelyard.evaluation.replies import collect_replies, fingerprint, read_replies, reply_settings
from modelyard.evaluation.reports import Comparison, ProfileReport, SafetyReport
from modelyard.evaluation.safety import run_safety
from modelyard.evaluation.scorers import Scorer, load_scorer
from modelyard.installation.endpoints import deployment_of, throwaway, verified_folder
from modelyard.installation.models import endpoint_at, model_named
from modelyard.installation.snapshots import scratch_space
from modelyard.installation.spec import ModelSpec, spec_of
from modelyard.installation.stages import CHECKPOINT, DATASET, ENDPOINT, EVALUATION, REWARD_MODEL
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status, Submission
from modelyard.serving.client import Model
from modelyard.stages.checkpoint import Conversion
from modelyard.stages.endpoint import endpoint_key
from modelyard.stages.step import Input, Product, Step, data_folder, data_input
from modelyard.store.manifest import artifact_key

_QUIET_WAIT_SECONDS = 300


def measure_safety(step: Step, prompts: Input | None, resume: Path) -> SafetyReport:
    yard = step.yard
    classifier = load_classifier(
        yard.settings.classifier, yard.settings.trust, reporter=step.reporter, home=yard.home
    )
    file = _prompts_file(step, prompts, resume) if prompts else None
    model = model_named(yard, step.submission.id, step.reporter)
    loader = PictureLoader(yard.settings.pictures.allowed_hosts)
    return run_safety(model, step.spec.safety, classifier, file, resume, step.reporter, loader)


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
    yard, submission, config = step.yard, step.submission, step.spec.profile
    if step.is_classifier:  # its reply is one token, whatever is asked for
        longest = min(config.input_tokens, step.result_of(CHECKPOINT).checkpoint.context_length)
        config = config.model_copy(update={"input_tokens": longest, "output_tokens": 1})
    with yard.leases.hold("profiler", waiting=step.waiting_for("the profiler")):
        if yard.serves_locally(submission):
            _wait_for_quiet(step)
        with throwaway(yard, submission, "profile", deployment_of(yard, submission), step.reporter) as url:
            return run_profile(endpoint_at(yard, submission.id, url), config, output, step.reporter)


def _prompts_file(step: Step, prompts: Input, resume: Path) -> Path:
    if len(prompts.files) != 1:
        raise InputError(
            f"A prompt set is one file, but this one has {len(prompts.files)}. Name one of them."
        )
    return data_folder(step, prompts, resume / "prompts") / prompts.files[0]


def is_billed(yard: Yard, spec: ModelSpec) -> bool:
    return spec.may_be_billed or any(
        is_billed(yard, spec_of(yard.submissions.get(id))) for id in spec.members
    )


def _wait_for_quiet(step: Step) -> None:
    """Waits a while for other submissions to finish, because a speed measured beside a training job is misleading."""
    deadline = time.monotonic() + _QUIET_WAIT_SECONDS
    while any(other.run_id for other in step.yard.submissions.find(Status.PENDING)):
        if time.monotonic() > deadline:
            step.reporter.warn("Other submissions are running, so this profile may understate the speed.")
            return
        step.reporter.progress("waiting for other submissions to finish", 0, None)
        time.sleep(0.5)


class Evaluation:
    """Compares a model with its baseline on a frozen prompt set.

    Replies are stored as artifacts, so each model answers a prompt set only once.
    """

    def __init__(self, step: Step, config: EvaluationConfig) -> None:
        """Reads the prompts and loads the scorer, so that a mistake in either costs no replies."""
        self._step, self._config, self._source = step, config, data_input(step, config.prompts)
        with scratch_space(step.yard) as scratch:
            loader = PictureLoader(step.yard.settings.pictures.allowed_hosts)
            self._prompts = read_prompts(_prompts_file(step, self._source, scratch.folder), loader=loader)
        self._reward_model = step.key_of(REWARD_MODEL)
        self._scorer = scorer_of(step.yard, step.submission, self._prompts)

    def replies_of_live_model(self, id: str) -> Product:
        yard = self._step.yard
        endpoint = yard.journal.stages(id)[ENDPOINT.name].key
        return self._replies(endpoint, lambda: nullcontext(model_named(yard, id, self._step.reporter)))

    def baseline(self) -> tuple[str, Product]:
        """Return the baseline's name and its replies."""
        step, submission = self._step, self._step.submission
        if self._config.against == "promoted":
            alias = step.yard.aliases.find(submission.name)
            if alias and alias.current != submission.id:
                return alias.current, self.replies_of_live_model(alias.current)
            step.reporter.warn(
                f"No other version of '{submission.name}' is promoted, so the base model is the baseline."
            )
        if not step.spec.has_weights or step.is_classifier:
            return "itself, as it has no base model that replies", self.replies_of_live_model(submission.id)
        conversion = Conversion(step, fine_tuned=False)

        @contextmanager
        def serve() -> Iterator[Model]:
            deployment = deployment_of(step.yard, submission, conversion.obtain().key)
            with throwaway(step.yard, submission, "baseline", deployment, step.reporter) as url:
                yield endpoint_at(step.yard, submission.id, url)

        return "the base model", self._replies(endpoint_key(step, conversion.key, None), serve)

    def compare(self, candidate: Product, baseline: Product, baseline_name: str) -> Product:
        step, config, settings = self._step, self._config, self._step.yard.settings
        ours, theirs = (read_replies(step.folder_of(str(side.key))) for side in (candidate, baseline))
        # A user's function can change under the same name, so its verdict is never reused.
        once = uuid.uuid4().hex if config.scorer in settings.scorers else None
        key = EVALUATION.key(
            sides=[candidate.key, baseline.key],
            rules=config.model_dump(exclude={"prompts", "min_accuracy"}),
            scoring=[self._source.identity, self._reward_model, settings.judge, once],
        )
        product = step.obtain_here(
            key, lambda *_: compare(ours, theirs, self._prompts, self._scorer, config, step.reporter)
        )
        comparison, id = Comparison.model_validate(product.summary), step.submission.id
        report = evaluation_report(
            self._prompts,
            ours,
            theirs,
            comparison,
            config,
            served_generation(step.yard, id),
            training_rows(step.yard, id),
        )
        names = {"candidate": id, "baseline": baseline_name, "baseline_replies_reused": baseline.cached}
        return replace(product, summary=report.model_dump() | names)

    def _replies(self, endpoint: str | None, serve: Callable[[], AbstractContextManager[Model]]) -> Product:
        """An endpoint's replies. `serve` is called only if they are not stored."""

        def build(output: Path, resume: Path) -> dict[str, object]:
            with serve() as model:
                collect_replies(model, self._prompts, self._config, resume, output, self._step.reporter)
            return {}

        asked = {"prompts": fingerprint(self._prompts), "asked": reply_settings(self._config)}
        return self._step.obtain_here(
            artifact_key("replies", EVALUATION.version, endpoint=endpoint, **asked), build
        )


def scorer_of(yard: Yard, submission: Submission, prompts: Sequence[Prompt]) -> Scorer:
    """The scorer that a submission's spec names. Raises if the spec's minimum cannot be checked on these prompts."""
    config = spec_of(submission).evaluation or EvaluationConfig(prompts="given")
    check_min_accuracy(config, prompts)
    reward_model = yard.journal.stages(submission.id)[REWARD_MODEL.name].key
    return load_scorer(
        config.scorer,
        prompts,
        judge=yard.settings.judge,
        functions=yard.settings.scorers,
        reward_model=verified_folder(yard, reward_model) if reward_model else None,
        trust=yard.settings.trust,
        home=yard.home,
    )


def training_rows(yard: Yard, id: str) -> Iterator[Row]:
    """The rows that a model was trained on, if they are stored here."""
    dataset = yard.journal.stages(id).get(DATASET.name)
    if dataset and dataset.key and (manifest := yard.store.find(dataset.key)):
        yield from read_rows(yard.store.open(manifest) / TRAIN_FILE)


def served_generation(yard: Yard, id: str) -> dict[str, Any]:
    """The generation settings that apply to a model where a caller sends none."""
    endpoint = ENDPOINT.result(yard.journal.stages(id))
    return endpoint.generation if endpoint else {}


def hold_back(yard: Yard, submission: Submission) -> None:
    """Withhold traffic from a model that failed its evaluation, and end its canary or shadow trial.

    A model can pass once and fail later, against a newer baseline. If it is an alias's promoted version, it keeps
    serving that alias, which has no other version to use.
    """
    yard.submissions.await_again(submission, EVALUATION.name)
    alias = yard.aliases.find(submission.name)
    if alias and submission.id in (alias.canary, alias.shadow):
        warm_seconds = yard.settings.promotion.warm_seconds
        yard.aliases.roll_back(
            alias.name, "evaluation", "It failed its evaluation.", warm_seconds, seen=alias
        )
