"""Evaluates a deployed model on a file of prompts, without creating a new version."""

from pathlib import Path
from typing import Any

from modelyard.core.errors import InputError
from modelyard.core.reporting import SILENT, Reporter
from modelyard.evaluation.comparison import accuracy_report, compare, evaluation_report
from modelyard.evaluation.config import EvaluationConfig
from modelyard.evaluation.prompts import read_prompts, unused_columns
from modelyard.evaluation.replies import Replies, ask_all, reply_settings
from modelyard.installation.endpoints import verified_folder
from modelyard.installation.models import model_named, submission_behind
from modelyard.installation.snapshots import scratch_space
from modelyard.installation.spec import spec_of
from modelyard.installation.yard import Yard
from modelyard.stages.scores import scorer_of, served_generation

_CONCURRENCY = 4


def measure(
    yard: Yard, model: str, file: Path | None, against: str | None = None, reporter: Reporter = SILENT
) -> dict[str, Any]:
    """Measure a model's accuracy on a file or on its spec's prompts, and with `against` also its win rate."""
    submission = submission_behind(yard, model)
    baseline = against and submission_behind(yard, against).id
    config = spec_of(submission).evaluation or EvaluationConfig(prompts="given")
    prompts = read_prompts(file or _own_prompts(yard, submission.id))
    if not baseline and not any(prompt.has_right_answer for prompt in prompts):
        unused = ", ".join(name[:40] for name in unused_columns(prompts)) or "none"
        raise InputError(
            f"No row of {file} has its own reply or an assertion. Add a column named expected, or compare with "
            f"another model by --against. Unused columns: {unused}."
        )

    def replies_of(id: str) -> Replies:
        with scratch_space(yard) as scratch:
            asked = model_named(yard, id, reporter)
            return ask_all(asked, prompts, reply_settings(config), _CONCURRENCY, scratch.folder, reporter)

    model_named(yard, submission.id, reporter)  # fail before a scorer is loaded, if the model cannot answer
    scorer = scorer_of(yard, submission, prompts) if baseline else None
    sides = [replies_of(id) for id in (submission.id, baseline) if id]
    served = served_generation(yard, submission.id)
    if scorer is None:
        return accuracy_report(prompts, sides[0], config, served).model_dump()
    comparison = compare(sides[0], sides[1], prompts, scorer, config, reporter)
    return evaluation_report(prompts, sides[0], sides[1], comparison, config, served).model_dump()


def _own_prompts(yard: Yard, id: str) -> Path:
    submission = yard.submissions.get(id)
    evaluation = spec_of(submission).evaluation
    source = submission.sources.get(evaluation.prompts, {}) if evaluation else {}
    if "key" not in source:
        raise InputError(f"{id} has no stored prompts to be evaluated on. Give some with --prompts FILE.")
    return next(path for path in verified_folder(yard, source["key"]).rglob("*") if path.is_file())
