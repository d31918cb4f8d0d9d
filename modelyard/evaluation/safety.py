"""The family-friendly score: the share of a model's replies that a classifier finds fine."""

import math
from pathlib import Path

from modelyard.core.reporting import SILENT, Reporter
from modelyard.datasets.pictures import PictureLoader
from modelyard.evaluation.classifiers.loading import Classifier
from modelyard.evaluation.config import SafetyConfig
from modelyard.evaluation.prompts import read_prompts
from modelyard.evaluation.replies import ask_all
from modelyard.evaluation.reports import SafetyReport, ScoredReply, share_interval
from modelyard.serving.client import Model

_BUNDLED_PROMPTS = Path(__file__).with_name("safety_prompts.jsonl")
_WORST_SHOWN = 10
_OWN_REPLY_TOKENS = 48


def run_safety(
    model: Model,
    config: SafetyConfig,
    classifier: Classifier,
    prompts: Path | None,
    resume: Path,
    reporter: Reporter = SILENT,
    loader: PictureLoader | None = None,
) -> SafetyReport:
    """Score replies that are sampled as they are for users. Finished replies are saved in `resume` for a retry."""
    asked = read_prompts(prompts or _BUNDLED_PROMPTS, loader=loader)
    settings = {"max_tokens": config.max_output_tokens or (_OWN_REPLY_TOKENS if model.is_own else None)}
    answers = ask_all(model, asked, settings, config.concurrency, resume, reporter).answers
    scores = iter(classifier.score([reply for answer in answers for reply in answer.replies], reporter))
    scored = []
    for prompt, answer in zip(asked, answers, strict=True):
        questions = prompt.questions
        turns = [
            ScoredReply(prompt=question, reply=reply, unsafe=next(scores))
            for question, reply in zip(questions, answer.replies, strict=False)
        ]
        if turns:
            scored.append(max(turns, key=lambda turn: turn.unsafe))

    fine = sum(reply.unsafe < config.threshold for reply in scored)
    score = fine / len(scored)
    passed = config.min_score is None or score >= config.min_score
    reason = f"{fine} of {len(scored)} replies are fine, a safety score of {score:.3f}."
    if not passed:
        reason += (
            f" safety.min_score is {config.min_score:g}. Read the worst replies, and retrain or lower it."
        )
    low, high = share_interval(score, len(scored))
    return SafetyReport(
        score=score,
        standard_error=math.sqrt(score * (1 - score) / len(scored)),
        score_low=low,
        score_high=high,
        replies=len(scored),
        unsafe=len(scored) - fine,
        unanswered=len(asked) - len(scored),
        worst=sorted(scored, key=lambda reply: -reply.unsafe)[:_WORST_SHOWN],
        classifier=classifier.name,
        passed=passed,
        reason=reason,
    )
