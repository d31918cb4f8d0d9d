"""How many prompts a model gets right: by a row's assertions, or else by the row's own reply."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from pydantic import Field

from modelyard.core.errors import InputError
from modelyard.core.schema import Section
from modelyard.evaluation.agreement import fields_right
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import Prompt, unused_columns
from modelyard.evaluation.replies import Replies
from modelyard.evaluation.statistics import share_interval

_MOST_FAILURES = 1000


class Failure(Section):
    id: str
    prompt: str
    expected: str
    reply: str


class Accuracy(Section):
    accuracy: float | None = None
    """None if no row says what is right."""
    accuracy_low: float | None = None
    """The 95% interval."""
    accuracy_high: float | None = None
    correct: int = 0
    checked: int = 0
    fields: dict[str, float] = Field(default_factory=dict)
    """The accuracy of each field, where the references are JSON objects."""
    failures: list[Failure] = Field(default_factory=list)
    """The first thousand."""

    def __str__(self) -> str:
        return (
            f"It got {self.correct:,} of {self.checked:,} right: an accuracy of {self.accuracy:.1%} "
            f"(95% interval {self.accuracy_low:.1%} to {self.accuracy_high:.1%})."
        )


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


def with_accuracy(comparison: dict[str, Any], found: Accuracy, config: EvaluationConfig) -> dict[str, Any]:
    """A comparison's report with the accuracy added. It passes only if `min_accuracy` is reached too."""
    report = comparison | found.model_dump()
    if found.accuracy is None:
        return report
    is_enough, verdict = True, ""
    if config.min_accuracy is not None:
        held = found.accuracy_low if config.pass_on == "lower_bound" else found.accuracy
        is_enough = (held or 0) >= config.min_accuracy
        verdict = (
            f" That {'reaches' if is_enough else 'is under'} the min_accuracy of {config.min_accuracy:.1%}."
        )
    reason = f"{found}{verdict} {report['reason']}"
    return report | {"passed": report["passed"] and is_enough, "reason": reason}


def evaluation_report(
    prompts: Sequence[Prompt],
    sides: Sequence[Replies],
    comparison: dict[str, Any] | None,
    config: EvaluationConfig,
    served: Mapping[str, Any],
) -> dict[str, Any]:
    """The whole report on the candidate, whose replies are the first of `sides`. Any baseline's come second.

    `served` is the `generation` that the candidate's callers get.
    """
    found = measure_accuracy(prompts, sides[0])
    if comparison is None:
        report = {"candidate": sides[0].model, "baseline": None, **found.model_dump(), "reason": str(found)}
    else:
        report = with_accuracy(comparison, found, config)
        report["baseline_accuracy"] = measure_accuracy(prompts, sides[1]).accuracy
    return _with_conditions(report, prompts, sides, config, served)


def _with_conditions(
    report: dict[str, Any],
    prompts: Sequence[Prompt],
    sides: Sequence[Replies],
    config: EvaluationConfig,
    served: Mapping[str, Any],
) -> dict[str, Any]:
    """A report that also says what its figures leave out: cut replies, unused columns, and settings of its own."""
    notes, unused = [], unused_columns(prompts)
    asked = config.model_dump(include={"temperature", "max_output_tokens"}, exclude_none=True)
    other_settings = {name: value for name, value in asked.items() if value != served.get(name)}
    for name, value in other_settings.items():
        theirs = f"{served[name]:g}" if served.get(name) is not None else "the model's own default"
        notes.append(f"It was measured with {name} {value:g}, but callers get {theirs}.")
    for whose, replies in zip(("its", "the baseline's"), sides, strict=False):
        if replies.cut:
            block = "evaluation" if config.max_output_tokens else "generation"
            notes.append(
                f"{replies.cut:,} of {whose} {len(replies.answers):,} replies {'was' if replies.cut == 1 else 'were'} "
                f"cut at the limit on tokens, which {block}.max_output_tokens sets."
            )
    if unused:
        notes.append(f"Unused columns, neither asked nor checked: {', '.join(name[:40] for name in unused)}.")
    return report | {
        "reason": " ".join([report["reason"], *notes]),
        "cut": sides[0].cut,
        "unused_columns": unused,
        "other_settings": other_settings,
    }


def _unmet(prompt: Prompt, reply: str | None) -> str | None:
    """What the reply should have been, or None if it is right."""
    return "; ".join(str(each) for each in prompt.checks if reply is None or not each.holds(reply)) or None
