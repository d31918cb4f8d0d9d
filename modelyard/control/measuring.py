"""Evaluates a deployed model on a file of prompts, without creating a new version.

Replies and reports are artifacts that the model holds. So an evaluation that was stopped continues, `compare` finds
the reports, and `forget`, `gc` and `delete` treat them as they do any other artifact.
"""

import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from modelyard.arena.agreement import Outcome, Tally, confidence_of, rounded
from modelyard.chat.messages import message_text
from modelyard.chat.pictures import picture_urls
from modelyard.control.cleanup import REPLIES_PREFIX, delete_if_unheld
from modelyard.control.views import REPORT_PREFIX
from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.datasets.picture_files import without_pictures
from modelyard.datasets.pictures import USUAL_PICTURE_TOKENS, PictureLoader
from modelyard.datasets.values import as_json
from modelyard.evaluation.agreement import agrees
from modelyard.evaluation.comparison import accuracy_report, compare, evaluation_report
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import Prompt, checked_tools, read_prompts, unused_columns
from modelyard.evaluation.replies import (
    Answer,
    Replies,
    ask_all,
    collect_replies,
    fingerprint,
    read_replies,
    reply_settings,
)
from modelyard.evaluation.reports import AccuracyReport
from modelyard.installation.endpoints import verified_folder
from modelyard.installation.models import model_named, submission_behind
from modelyard.installation.snapshots import scratch_space
from modelyard.installation.spec import spec_of
from modelyard.installation.stages import EVALUATION
from modelyard.installation.yard import Yard
from modelyard.registry.records import Submission
from modelyard.serving.apis import Json
from modelyard.stages.scores import scorer_of, served_generation, training_rows
from modelyard.stages.step import Step
from modelyard.store.manifest import artifact_key, files_in

_CHARACTERS_PER_TOKEN = 4


def measure(
    yard: Yard,
    model: str,
    file: Path | None,
    against: str | None = None,
    reporter: Reporter = SILENT,
    *,
    system: str | None = None,
    tools: Sequence[Json] = (),
    again: bool = False,
    keep: bool = True,
    config: EvaluationConfig | None = None,
) -> dict[str, Any]:
    """Measure a model's accuracy on a file or on its spec's prompts, and with `against` also its win rate.

    Stored replies are used unless `again` is set. Without `keep`, nothing stored is read and nothing is stored.
    `config` replaces the spec's `evaluation`, so that two models can be asked alike.
    """
    submission = submission_behind(yard, model)
    baseline = submission_behind(yard, against) if against else None
    config = config or spec_of(submission).evaluation or EvaluationConfig(prompts="given")
    file = file or own_prompts(yard, submission.id)
    loader = PictureLoader(yard.settings.pictures.allowed_hosts)
    prompts = read_prompts(file, system, checked_tools(list(tools), "tools"), loader)
    if not baseline and not any(prompt.has_right_answer for prompt in prompts):
        unused = ", ".join(name[:40] for name in unused_columns(prompts)) or "none"
        raise InputError(
            f"No row of {file} has its own reply or an assertion. Add a column named expected, or compare with "
            f"another model by --against. Unused columns: {unused}."
        )

    def replies_of(asked: Submission) -> Replies:
        if keep:
            return _stored_replies(Step(yard, asked, reporter), prompts, config, again)
        with scratch_space(yard) as scratch:
            target, settings = model_named(yard, asked.id, reporter), reply_settings(config)
            return ask_all(
                target, prompts, settings, config.concurrency, scratch.folder, reporter, confidence_of
            )

    scorer = scorer_of(yard, submission, prompts) if baseline else None
    ours, theirs = replies_of(submission), replies_of(baseline) if baseline else None
    served, taught = served_generation(yard, submission.id), training_rows(yard, submission.id)
    report: AccuracyReport
    if scorer and theirs:
        comparison = compare(ours, theirs, prompts, scorer, config, reporter)
        report = evaluation_report(prompts, ours, theirs, comparison, config, served, taught)
    else:
        report = accuracy_report(prompts, ours, config, served, taught)
    curve = _cascade_curve(yard, prompts, ours, theirs, baseline or _hosted_model(yard, submission))
    # Two reports are on the same test if they asked the same, and held the replies to the same answers.
    test = artifact_key("test", "1", asked=fingerprint(prompts), checks=[each.checks for each in prompts])[
        -12:
    ]
    summary = report.model_dump(mode="json") | {
        "prompts": file.name,
        "test": test,
        "cascade": curve and asdict(curve),
    }
    if keep:
        _keep_report(Step(yard, submission, reporter), test, summary)
    return summary


def own_prompts(yard: Yard, id: str) -> Path:
    submission = yard.submissions.get(id)
    evaluation = spec_of(submission).evaluation
    source = submission.sources.get(evaluation.prompts, {}) if evaluation else {}
    if "key" not in source:
        raise InputError(f"{id} has no stored prompts to be evaluated on. Give some with --prompts FILE.")
    return next(iter(without_pictures(files_in(verified_folder(yard, source["key"]))).values()))


def _stored_replies(step: Step, prompts: Sequence[Prompt], config: EvaluationConfig, again: bool) -> Replies:
    yard, submission = step.yard, step.submission
    key = artifact_key(
        REPLIES_PREFIX.removesuffix("-"),
        EVALUATION.version,
        model=[submission.id, submission.attempt],
        api=(api := yard.settings.external.get(submission.document.get("external") or ""))
        and [api.url, api.model],
        prompts=fingerprint(prompts),
        asked=reply_settings(config),
    )
    # A function's code is edited in place, and then its earlier replies say nothing about it.
    if again or submission.document.get("function"):
        with yard.leases.hold(key, waiting=step.waiting_for("another evaluation on these prompts")):
            yard.store.erase(key, yard.store.withdraw(key))

    def build(output: Path, resume: Path) -> dict[str, object]:
        model = model_named(yard, submission.id, step.reporter)
        collect_replies(model, prompts, config, resume, output, step.reporter, confidence_of)
        return {}

    if step.obtain_here(key, build).cached:
        day = time.strftime("%Y-%m-%d %H:%M", time.localtime(step.manifest_of(key).created_at))
        step.reporter.info(f"These are the replies that {submission.id} gave on {day}. --again asks it anew.")
    return read_replies(step.folder_of(key))


def _keep_report(step: Step, test: str, summary: dict[str, Any]) -> None:
    """Store the report in place of the model's earlier one on the same test."""
    yard, submission, prefix = step.yard, step.submission, REPORT_PREFIX + test
    earlier = yard.holds.drop(submission.id, prefix, submission.attempt)
    step.obtain_here(prefix + uuid.uuid4().hex[:12], lambda *_: summary)
    for key in earlier:
        delete_if_unheld(yard, key)


# What a cascade would do with these requests, at each threshold of confidence.


@dataclass(frozen=True)
class CurvePoint:
    """A `Point` of the cascade's curve, with the money."""

    threshold: float
    share: float
    agreement: float
    agreement_low: float
    local_agreement: float | None
    saved: float | None
    """What the hosted model would have charged for the replies that are local."""


@dataclass(frozen=True)
class Curve:
    requests: int
    agrees_with: str | None
    """The baseline, or None if the model was compared with the file's own replies."""
    priced_as: str | None
    cost: float | None
    """What that hosted model charges for all of the requests."""
    tokens_estimated: bool
    points: list[CurvePoint]


def _cascade_curve(
    yard: Yard, prompts: Sequence[Prompt], ours: Replies, theirs: Replies | None, hosted: Submission | None
) -> Curve | None:
    """The curve, or None if the model gave no log probabilities. A baseline's replies replace the file's."""
    outcomes, tokens, is_estimated = [], [], False
    for at, (prompt, answer) in enumerate(zip(prompts, ours.answers, strict=True)):
        other = theirs.answers[at] if theirs else Answer()
        if not (other.replies if theirs else prompt.has_right_answer):
            continue
        reply = answer.replies[-1] if answer.replies else ""
        is_same = (
            agrees(other.replies[-1], reply) if theirs else all(each.holds(reply) for each in prompt.checks)
        )
        outcomes.append(Outcome(answer.confidence, is_same))
        counted = other.tokens or prompt.logged_tokens
        tokens.append(
            counted or _estimated_tokens(prompt, other.replies[-1] if theirs else prompt.reference or reply)
        )
        is_estimated |= counted is None
    if all(outcome.confidence is None for outcome in outcomes):
        return None
    price = yard.settings.price_of(hosted) if hosted else None
    if price and any(price.missing(*each[2:]) for each in tokens):
        price = None
    costs = [price.of(*each) if price else 0 for each in tokens]

    def saved(threshold: float) -> float:
        paired = zip(outcomes, costs, strict=True)
        return sum(cost for (sure, *_), cost in paired if sure is not None and rounded(sure) >= threshold)

    return Curve(
        requests=len(outcomes),
        agrees_with=theirs.model if theirs else None,
        priced_as=hosted.id if hosted and price else None,
        cost=sum(costs) if price else None,
        tokens_estimated=bool(price) and is_estimated,
        points=[
            CurvePoint(**asdict(point), saved=saved(point.threshold) if price else None)
            for point in Tally.of(outcomes).curve(yard.settings.promotion.alpha)
        ],
    )


def _hosted_model(yard: Yard, successor: Submission) -> Submission | None:
    """The priced model that this one would replace: the latest version of its name, or else of the only priced API."""
    priced = [
        each for each in yard.submissions.find() if yard.settings.price_of(each) and each.id != successor.id
    ]
    if own := [each for each in priced if each.name == successor.name]:
        return own[-1]
    return priced[-1] if len({each.document["external"] for each in priced}) == 1 else None


def _estimated_tokens(prompt: Prompt, reply: str) -> tuple[int, ...]:
    """Our own model's counts would not do, since it may leave the system prompt and the tools out."""
    sent = "".join([*map(message_text, prompt.messages), *map(as_json, prompt.tools)])
    seen = USUAL_PICTURE_TOKENS * len(picture_urls(prompt.messages))
    return -(-len(sent) // _CHARACTERS_PER_TOKEN) + seen, -(-len(reply) // _CHARACTERS_PER_TOKEN)
