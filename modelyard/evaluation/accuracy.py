"""How many prompts a model gets right: by a row's assertions, or else by the row's own reply."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from modelyard.core.errors import InputError
from modelyard.evaluation.agreement import fields_right
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import Prompt, unused_columns
from modelyard.evaluation.replies import Replies
from modelyard.evaluation.reports import Accuracy, AccuracyReport, Comparison, EvaluationReport, Failure
from modelyard.evaluation.statistics import share_interval

_MOST_FAILURES = 1000


def check_min_accuracy(config: EvaluationConfig, prompts: Sequence[Prompt]) -> None:
    if config.min_accuracy is not None and not any(prompt.has_right_answer for prompt in prompts):
        raise InputError(
            "evaluation.min_accuracy needs rows that have their own reply, or assertions. Add some."
        )


def measure_accuracy(prompts: Sequence[Prompt], replies: Replies) -> Accuracy:
    """A prompt that the endpoint would not take is wrong."""
    failures, checked = [], 0
    fields: defaultdict[str, list[bool]] = defaultdict(list)
    for prompt, answer in zip(prompts, replies.answers, strict=True):
        if not prompt.has_right_answer:
            continue
        checked += 1
        reply = answer.replies[-1] if answer.replies else answer.refusal or ""
        equal_to = next((each.value for each in prompt.checks if each.kind == "equals"), prompt.reference)
        for path, is_right in fields_right(equal_to or "", reply).items():
            fields[path].append(is_right)
        if (expected := _unmet(prompt, reply if answer.replies else None)) is not None:
            asked = prompt.questions[-1]
            failures.append(Failure(id=prompt.id, prompt=asked, expected=expected, reply=reply))
    if not checked:
        return Accuracy()
    correct = checked - len(failures)
    low, high = share_interval(correct / checked, checked)
    return Accuracy(
        accuracy=correct / checked,
        accuracy_low=low,
        accuracy_high=high,
        correct=correct,
        checked=checked,
        fields={path: fmean(outcomes) for path, outcomes in fields.items()},
        failures=failures[:_MOST_FAILURES],
    )


def accuracy_report(
    prompts: Sequence[Prompt], replies: Replies, config: EvaluationConfig, served: Mapping[str, Any]
) -> AccuracyReport:
    """The report on one model. `served` is the `generation` that its callers get."""
    found, unused = measure_accuracy(prompts, replies), unused_columns(prompts)
    asked = config.model_dump(include={"temperature", "max_output_tokens"}, exclude_none=True)
    other_settings = {name: value for name, value in asked.items() if value != served.get(name)}
    sentences = [*_describe_accuracy(found, config), *_describe_cuts(replies, "its", config)]
    for name, value in other_settings.items():
        theirs = f"{served[name]:g}" if served.get(name) is not None else "the model's own default"
        sentences.append(f"It was measured with {name} {value:g}, but callers get {theirs}.")
    if unused:
        names = ", ".join(name[:40] for name in unused)
        sentences.append(f"Unused columns, neither asked nor checked: {names}.")
    return AccuracyReport(
        **dict(found),
        candidate=replies.model,
        reason=" ".join(sentences),
        cut=replies.cut,
        unused_columns=unused,
        other_settings=other_settings,
    )


def evaluation_report(
    prompts: Sequence[Prompt],
    candidate: Replies,
    baseline: Replies,
    comparison: Comparison,
    config: EvaluationConfig,
    served: Mapping[str, Any],
) -> EvaluationReport:
    """The candidate's own report, with its comparison and the verdict on both."""
    own = accuracy_report(prompts, candidate, config, served)
    sentences = [own.reason, comparison.reason, *_describe_cuts(baseline, "the baseline's", config)]
    # A small model is often meant to be good enough, and not as good as the large one that it replaces.
    only_accuracy = (
        config.min_accuracy is not None and config.min_win_rate is None and not config.hold_traffic
    )
    if only_accuracy and not comparison.passed:
        sentences.append("The spec states no min_win_rate, so only the accuracy decides.")
    verdict = {
        "passed": _reaches_minimum(own, config) and (comparison.passed or only_accuracy),
        "reason": " ".join(filter(None, sentences)),
        "baseline_accuracy": measure_accuracy(prompts, baseline).accuracy,
    }
    return EvaluationReport.model_validate(dict(own) | dict(comparison) | verdict)


def _reaches_minimum(found: Accuracy, config: EvaluationConfig) -> bool:
    figure = found.accuracy_low if config.pass_on == "lower_bound" else found.accuracy
    return (figure or 0) >= (config.min_accuracy or 0)


def _describe_accuracy(found: Accuracy, config: EvaluationConfig) -> Iterator[str]:
    if found.accuracy is None:
        return
    yield (
        f"It got {found.correct:,} of {found.checked:,} right: an accuracy of {found.accuracy:.1%} "
        f"(95% interval {found.accuracy_low:.1%} to {found.accuracy_high:.1%})."
    )
    if config.min_accuracy is not None:
        verdict = "reaches" if _reaches_minimum(found, config) else "is under"
        yield f"That {verdict} the min_accuracy of {config.min_accuracy:.1%}."


def _describe_cuts(replies: Replies, whose: str, config: EvaluationConfig) -> Iterator[str]:
    if replies.cut:
        block = "evaluation" if config.max_output_tokens else "generation"
        yield (
            f"{replies.cut:,} of {whose} {len(replies.answers):,} replies {'was' if replies.cut == 1 else 'were'} "
            f"cut at the limit on tokens, which {block}.max_output_tokens sets."
        )


def _unmet(prompt: Prompt, reply: str | None) -> str | None:
    """What the reply should have been, or None if it is right."""
    return "; ".join(str(each) for each in prompt.checks if reply is None or not each.holds(reply)) or None
