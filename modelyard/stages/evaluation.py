"""Compares a model with its baseline on a frozen prompt set. Replies are artifacts, so each answers once."""

import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from modelyard.evaluation.accuracy import check_min_accuracy, evaluation_report
from modelyard.evaluation.comparison import compare
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import Prompt, read_prompts
from modelyard.evaluation.replies import collect_replies, fingerprint, read_replies, reply_settings
from modelyard.evaluation.reports import Comparison
from modelyard.evaluation.scorers import Scorer, load_scorer
from modelyard.installation.deployments import deployment_of, verified_folder
from modelyard.installation.endpoints import throwaway
from modelyard.installation.models import endpoint_at, model_named
from modelyard.installation.scratch import scratch_space
from modelyard.installation.spec import spec_of
from modelyard.installation.yard import Yard
from modelyard.registry.records import Submission
from modelyard.serving.client import Model
from modelyard.stages.checkpoint import Conversion
from modelyard.stages.endpoint import endpoint_key
from modelyard.stages.inputs import data_input
from modelyard.stages.scores import prompts_file
from modelyard.stages.step import Product, Step
from modelyard.store.manifest import artifact_key

CODE_VERSION = "2"
_Serve = Callable[[], AbstractContextManager[Model]]


def evaluate(step: Step) -> Product:
    yard, config = step.yard, step.spec.evaluation
    if config is None:
        return Product()
    source = data_input(step, config.prompts)
    with scratch_space(yard) as scratch:
        prompts = read_prompts(prompts_file(step, source, scratch.folder))
    reward_model, scorer = step.upstream("reward_model").key, scorer_of(yard, step.submission, prompts)

    def replies_of(endpoint: str | None, serve: _Serve) -> Product:
        def build(output: Path, resume: Path) -> dict[str, object]:
            with serve() as model:
                collect_replies(model, prompts, config, resume, output, step.reporter)
            return {}

        asked = reply_settings(config)
        key = artifact_key(
            "replies", CODE_VERSION, endpoint=endpoint, prompts=fingerprint(prompts), asked=asked
        )
        return step.obtain_here(key, build)

    candidate = replies_of(*_live(step, step.submission.id))
    name, baseline_endpoint = _baseline(step, config)
    baseline = replies_of(*baseline_endpoint)
    replies = [read_replies(step.folder_of(str(side.key))) for side in (candidate, baseline)]

    def judge(*_: Path) -> Comparison:
        return compare(replies[0], replies[1], prompts, scorer, config, step.reporter)

    # A user's function can change under the same name, so its verdict is never reused.
    scoring = [
        source.identity,
        reward_model,
        yard.settings.judge,
        uuid.uuid4().hex if config.scorer in yard.settings.scorers else None,
    ]
    sides, rules = [candidate.key, baseline.key], config.model_dump(exclude={"prompts", "min_accuracy"})
    product = step.obtain_here(
        artifact_key("evaluation", CODE_VERSION, sides=sides, rules=rules, scoring=scoring), judge
    )
    served = served_generation(yard, step.submission.id)
    comparison = Comparison.model_validate(product.summary)
    report = evaluation_report(prompts, replies[0], replies[1], comparison, config, served)
    if report.passed:
        yard.submissions.stop_awaiting(step.submission, "evaluation")
    elif config.requires_a_pass:
        _hold_back(yard, step.submission)
    names = {"candidate": step.submission.id, "baseline": name, "baseline_replies_reused": baseline.cached}
    return replace(product, summary=report.model_dump() | names)


def scorer_of(yard: Yard, submission: Submission, prompts: Sequence[Prompt]) -> Scorer:
    """The scorer that a submission's spec names. It refuses prompts that the spec cannot be held to."""
    config = spec_of(submission).evaluation or EvaluationConfig(prompts="given")
    check_min_accuracy(config, prompts)
    reward_model = yard.journal.stages(submission.id)["reward_model"].key
    return load_scorer(
        config.scorer,
        prompts,
        judge=yard.settings.judge,
        functions=yard.settings.scorers,
        reward_model=verified_folder(yard, reward_model) if reward_model else None,
        trust=yard.settings.trust,
        home=yard.home,
    )


def served_generation(yard: Yard, id: str) -> dict[str, Any]:
    """The settings that a model's callers get, where they send none."""
    endpoint = yard.journal.stages(id).get("endpoint")
    return dict(endpoint.summary.get("generation", {})) if endpoint else {}


def _hold_back(yard: Yard, submission: Submission) -> None:
    """A model can pass and then fail, against a newer baseline. An alias that it serves has no other, and stays."""
    yard.submissions.await_again(submission, "evaluation")
    alias = yard.aliases.find(submission.name)
    if alias and submission.id in (alias.canary, alias.shadow):
        warm_seconds = yard.settings.promotion.warm_seconds
        yard.aliases.roll_back(
            alias.name, "evaluation", "It failed its evaluation.", warm_seconds, seen=alias
        )


def _baseline(step: Step, config: EvaluationConfig) -> tuple[str, tuple[str | None, _Serve]]:
    submission = step.submission
    if config.against == "promoted":
        alias = step.yard.aliases.find(submission.name)
        if alias and alias.current != submission.id:
            return alias.current, _live(step, alias.current)
        step.reporter.warn(
            f"No other version of '{submission.name}' is promoted, so the base model is the baseline."
        )
    if not step.spec.has_weights:
        return "itself, as it has no base model", _live(step, submission.id)
    conversion = Conversion(step, fine_tuned=False)

    @contextmanager
    def serve() -> Iterator[Model]:
        deployment = deployment_of(step.yard, submission, conversion.obtain().key)
        with throwaway(step.yard, submission, "baseline", deployment, step.reporter) as url:
            yield endpoint_at(step.yard, submission.id, url)

    return "the base model", (endpoint_key(step, conversion.key, None), serve)


def _live(step: Step, id: str) -> tuple[str | None, _Serve]:
    key = step.yard.journal.stages(id)["endpoint"].key
    return key, lambda: nullcontext(model_named(step.yard, id, step.reporter))
