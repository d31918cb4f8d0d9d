"""Turns replies into a verdict: the win rate against a baseline, the accuracy, and the report on both."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.datasets.rows import Row
from modelyard.evaluation.agreement import differences, fields_in, fields_right, tools_called
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import Prompt, unused_columns
from modelyard.evaluation.replies import Answer, Replies, fingerprint
from modelyard.evaluation.reports import (
    Accuracy,
    AccuracyReport,
    Comparison,
    Confusion,
    EvaluationReport,
    Failure,
    Regression,
    Tally,
    share_interval,
)
from modelyard.evaluation.scorers import Scorer, Scores
from modelyard.evaluation.training_rows import nearest_rows
from modelyard.evaluation.workers import run_each

_REGRESSIONS_SHOWN = 10
_MAX_FAILURES_SHOWN = 1000
_CONFUSIONS_SHOWN = 50
_MAX_CLASSES = 200
_MAX_LABEL_CHARACTERS = 100


# The win rate: a candidate's replies against a baseline's, prompt by prompt.


def compare(
    candidate: Replies,
    baseline: Replies,
    prompts: Sequence[Prompt],
    scorer: Scorer,
    config: EvaluationConfig | None = None,
    reporter: Reporter = SILENT,
) -> Comparison:
    """Score both models' replies, and apply `config`'s pass rule. If only one model accepted a prompt, it wins it."""
    for replies in (candidate, baseline):
        if replies.prompt_set != fingerprint(prompts):
            raise InputError(f"The replies of {replies.model} are to other prompts. Collect them again.")
    rows = [
        (prompt, ours, theirs)
        for prompt, ours, theirs in zip(prompts, candidate.answers, baseline.answers, strict=True)
        if scorer.applies_to(prompt) and (ours.replies or theirs.replies)
    ]
    if not rows:
        raise InputError("No prompt that can be scored was answered. Shorten the prompts or add others.")

    def score(row: tuple[Prompt, Answer, Answer]) -> Scores | None:
        prompt, ours, theirs = row
        return scorer.score(prompt, ours.replies, theirs.replies) if ours.replies and theirs.replies else None

    def lead(index: int) -> float:
        if pair := scores[index]:
            return pair[0] - pair[1]
        return float("inf") if rows[index][1].replies else float("-inf")

    scores = dict(run_each(score, rows, scorer.concurrency, reporter, "scoring replies"))
    wins = sum(lead(index) > 0 for index in scores)
    lost = sorted((index for index in range(len(rows)) if lead(index) < 0), key=lead)
    ties = len(rows) - wins - len(lost)
    rate = (wins + ties / 2) / len(rows)
    low, high = share_interval(rate, len(rows))

    rule = config or EvaluationConfig(prompts="given")
    passed = (low if rule.pass_on == "lower_bound" else rate) >= rule.win_rate_to_pass
    what = "the interval's low end" if rule.pass_on == "lower_bound" else "the win rate"
    why = f"{what} must reach {rule.win_rate_to_pass:.1%}"
    paired = [pair for pair in scores.values() if pair]
    if (
        scorer.name == "assertions"
        and rule.win_rate_to_pass
        and ties == len(rows)
        and not any(map(any, paired))
    ):
        # Prose rarely equals its reference, and such ties would pass any model.
        passed, why = (
            False,
            "neither model got anything right. To grade prose, add assertions or another scorer",
        )
    return Comparison(
        candidate=candidate.model,
        baseline=baseline.model,
        scorer=scorer.name,
        win_rate=rate,
        win_rate_low=low,
        win_rate_high=high,
        wins=wins,
        ties=ties,
        losses=len(lost),
        unscored=len(prompts) - len(rows),
        candidate_score=fmean(pair[0] for pair in paired) if paired else None,
        baseline_score=fmean(pair[1] for pair in paired) if paired else None,
        regressions=[_regression(*rows[index], scores[index]) for index in lost[:_REGRESSIONS_SHOWN]],
        passed=passed,
        reason=(
            f"It won {wins}, tied {ties} and lost {len(lost)}: a win rate of "
            f"{rate:.1%} (95% interval {low:.1%} to {high:.1%}). That {'passes' if passed else 'fails'}, as {why}."
        ),
    )


def _regression(prompt: Prompt, ours: Answer, theirs: Answer, scores: Scores | None) -> Regression:
    return Regression(
        id=prompt.id,
        prompt=_numbered(prompt.questions),
        candidate=ours.refusal or _numbered(ours.replies),
        baseline=_numbered(theirs.replies),
        candidate_score=scores[0] if scores else None,
        baseline_score=scores[1] if scores else None,
    )


def _numbered(turns: list[str]) -> str:
    if len(turns) == 1:
        return turns[0]
    return "\n\n".join(f"({number}) {turn}" for number, turn in enumerate(turns, start=1))


# The accuracy, and the reports. A reply is checked by its row's assertions, or else against the row's reference.


def check_min_accuracy(config: EvaluationConfig, prompts: Sequence[Prompt]) -> None:
    if config.min_accuracy is not None and not any(prompt.has_right_answer for prompt in prompts):
        raise InputError(
            "evaluation.min_accuracy needs rows that have their own reply, or assertions. Add some."
        )


def measure_accuracy(prompts: Sequence[Prompt], replies: Replies, taught: Iterable[Row] = ()) -> Accuracy:
    """Count the right answers, and show where the wrong ones are. `taught` are the model's training rows.

    A prompt that the endpoint refused counts as answered wrongly.
    """
    failures, graded = [], []
    for prompt, answer in zip(prompts, replies.answers, strict=True):
        if not prompt.has_right_answer:
            continue
        reply = answer.replies[-1] if answer.replies else answer.refusal or ""
        unmet = _unmet_checks(prompt, reply if answer.replies else None)
        equals = next((each for each in prompt.checks if each.kind == "equals"), None)
        # Where several answers are allowed, a reply that is one of them has no wrong field.
        expected = (
            reply if equals and equals.holds(reply) and equals.alternatives else equals and equals.value
        )
        graded.append(outcome := _Graded(expected or prompt.reference or "", reply, unmet is None))
        if unmet is not None:
            asked = prompt.questions[-1]
            failures.append(
                Failure(
                    id=prompt.id, prompt=asked, expected=unmet, reply=reply, differences=outcome.differences
                )
            )
    if not graded:
        return Accuracy()
    correct, shown = len(graded) - len(failures), failures[:_MAX_FAILURES_SHOWN]
    low, high = share_interval(correct / len(graded), len(graded))
    nearest = nearest_rows([failure.prompt for failure in shown], taught)
    classes = _classes(graded)
    expected_fields = (
        (path, each.fields.get(path, False)) for each in graded for path in each.expected_fields
    )
    return Accuracy(
        accuracy=correct / len(graded),
        accuracy_low=low,
        accuracy_high=high,
        correct=correct,
        checked=len(graded),
        fields={tally.name: tally.accuracy for tally in _tallies(expected_fields)},
        by_class=_tallies((name, each.is_right) for name, each in classes),
        by_tool=_tallies((tool, each.is_right) for each in graded for tool in set(each.expected_tools)),
        by_field=_tallies(field for each in graded for field in each.fields.items()),
        confusions=_confusions(graded, has_classes=bool(classes)),
        failures=[
            each.model_copy(update={"nearest": rows}) for each, rows in zip(shown, nearest, strict=True)
        ],
    )


def accuracy_report(
    prompts: Sequence[Prompt],
    replies: Replies,
    config: EvaluationConfig,
    served: Mapping[str, Any],
    taught: Iterable[Row] = (),
) -> AccuracyReport:
    """The report on one model. `served` holds the `generation` settings that its callers get."""
    found, unused = measure_accuracy(prompts, replies, taught), unused_columns(prompts)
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
    taught: Iterable[Row] = (),
) -> EvaluationReport:
    """The candidate's own report, with its comparison and the verdict on both."""
    own = accuracy_report(prompts, candidate, config, served, taught)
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


def _unmet_checks(prompt: Prompt, reply: str | None) -> str | None:
    """What the reply should have been, or None if it is right."""
    return "; ".join(str(each) for each in prompt.checks if reply is None or not each.holds(reply)) or None


# Where the mistakes are: by class, tool and field, and what is given in place of what.


class _Graded:
    """A reply beside the reply that was expected, which is empty for a row that has only other assertions."""

    def __init__(self, expected: str, reply: str, is_right: bool) -> None:
        self.expected, self.reply, self.is_right = expected.strip(), reply.strip(), is_right
        self.expected_fields, self.expected_tools = fields_in(expected), tools_called(expected)
        self.fields = fields_right(expected, reply)
        self.differences = differences(expected, reply)


def _classes(graded: Sequence[_Graded]) -> list[tuple[str, _Graded]]:
    """Each reply with its class, or none if the references have no classes.

    A label is its own class. For JSON it is the first text field that every row has and whose values repeat, such as
    `intent`.
    """
    rows = [each for each in graded if each.expected and not each.expected_tools]
    if not any(each.expected_fields for each in rows):
        labels = {each.expected for each in rows}
        are_labels = len(labels) <= _MAX_CLASSES and all(
            len(each) <= _MAX_LABEL_CHARACTERS for each in labels
        )
        return [(each.expected, each) for each in rows] if are_labels or 2 * len(labels) <= len(rows) else []
    for path in rows[0].expected_fields:
        values = [each.expected_fields.get(path) for each in rows]
        if all(isinstance(value, str) for value in values) and 1 < len(set(values)) <= len(rows) / 2:
            return [(str(value), each) for value, each in zip(values, rows, strict=True)]
    return []


def _tallies(outcomes: Iterable[tuple[str, bool]]) -> list[Tally]:
    checked, wrong = Counter[str](), Counter[str]()
    for name, is_right in outcomes:
        checked[name] += 1
        wrong[name] += not is_right
    return [
        Tally(
            name=name,
            wrong=wrong[name],
            checked=checked[name],
            accuracy=(checked[name] - wrong[name]) / checked[name],
        )
        for name in sorted(checked, key=lambda name: (-wrong[name], checked[name], name))
    ]


def _confusions(graded: Sequence[_Graded], has_classes: bool) -> list[Confusion]:
    counts = Counter[tuple[str, str, str]]()
    for each in graded:
        if each.is_right or not each.expected:
            continue
        if (called := tools_called(each.reply)) != each.expected_tools:
            counts["tool", ", ".join(each.expected_tools) or "no call", ", ".join(called) or "no call"] += 1
        elif has_classes and not each.expected_fields:
            counts["class", each.expected, each.reply] += 1
        else:
            given_in = {wrong.reply: wrong.field for wrong in each.differences if wrong.reply}
            for wrong in each.differences:
                if wrong.expected and wrong.expected in given_in:
                    counts["field", wrong.field, given_in[wrong.expected]] += 1
                elif wrong.expected and wrong.reply:
                    counts[wrong.field, wrong.expected, wrong.reply] += 1
    return [
        Confusion(of=of, expected=expected, reply=reply, count=count)
        for (of, expected, reply), count in counts.most_common(_CONFUSIONS_SHOWN)
    ]
