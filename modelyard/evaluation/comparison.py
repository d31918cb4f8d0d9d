"""Compares a candidate's replies with a baseline's, prompt by prompt."""

from collections.abc import Sequence
from statistics import fmean

from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import Prompt
from modelyard.evaluation.replies import Answer, Replies, fingerprint
from modelyard.evaluation.reports import Comparison, Regression
from modelyard.evaluation.scorers import Scorer, Scores
from modelyard.evaluation.statistics import share_interval
from modelyard.evaluation.workers import run_each

_REGRESSIONS_SHOWN = 10


def compare(
    candidate: Replies,
    baseline: Replies,
    prompts: Sequence[Prompt],
    scorer: Scorer,
    config: EvaluationConfig | None = None,
    reporter: Reporter = SILENT,
) -> Comparison:
    """Scores both sides, and applies `config`'s pass rule. A prompt that only one took is its win."""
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
