"""Submissions side by side."""

from collections.abc import Mapping, Sequence
from typing import Any

from modelyard.core.documents import dotted_fields
from modelyard.core.errors import InputError
from modelyard.installation.stage_table import EVALUATION, Records, figures, training_of
from modelyard.installation.yard import Yard
from modelyard.training.curves import draw_losses

_NOT_SETTINGS = ("name", "from", "sweep", "description", "tags")


def compare(yard: Yard, ids: Sequence[str]) -> dict[str, Any]:
    """Compare submissions by the `settings` that differ and by `figures`, each with one value per id."""
    if not ids:
        raise InputError("Name the submissions to compare.")
    submissions = [yard.submissions.get(id) for id in dict.fromkeys(ids)]
    stages = [yard.journal.stages(submission.id) for submission in submissions]
    settings = [
        dotted_fields(
            {name: value for name, value in submission.document.items() if name not in _NOT_SETTINGS}
        )
        # The same path can have held other content.
        | {f"{name} content": found[name].key for name in ("base_model", "dataset") if name in found}
        for submission, found in zip(submissions, stages, strict=True)
    ]
    return {
        "ids": [submission.id for submission in submissions],
        "status": [submission.status.value for submission in submissions],
        "settings": {
            name: values
            for name, values in _columns(settings).items()
            if any(value != values[0] for value in values)
        },
        "figures": _columns([figures(found) | _field_accuracies(found) for found in stages]),
        "failures": [_failures(found) for found in stages],
    }


def comparison_rows(comparison: dict[str, Any]) -> list[list[Any]]:
    """Lay a comparison out as a table's rows: what is compared, then a value for each submission."""
    named = {"status": comparison["status"], **comparison["settings"], **comparison["figures"]}
    return [[name, *values] for name, values in named.items()]


def failure_rows(comparison: dict[str, Any]) -> list[list[Any]]:
    """Each prompt that any of them got wrong, with what was expected, and then each one's wrong reply."""
    replies = [
        {(each["prompt"], each["expected"]): each["reply"] for each in side}
        for side in comparison["failures"]
    ]
    return [[*case, *wrong] for case, wrong in _columns(replies).items()]


def loss_picture(yard: Yard, ids: Sequence[str]) -> bytes | None:
    """Draw the submissions' loss curves in one PNG. Returns None if none of them was trained here."""
    curves = {id: training for id in ids if (training := training_of(yard.journal.stages(id)))}
    return draw_losses(curves) if curves else None


def _field_accuracies(recorded: Records) -> dict[str, float]:
    report = EVALUATION.result(recorded)
    return {f"accuracy of {name}": share for name, share in report.fields.items()} if report else {}


def _failures(recorded: Records) -> list[dict[str, str]]:
    report = EVALUATION.result(recorded)
    return [failure.model_dump() for failure in report.failures] if report else []


def _columns(rows: Sequence[Mapping[Any, Any]]) -> dict[Any, list[Any]]:
    return {name: [row.get(name) for row in rows] for row in rows for name in row}
