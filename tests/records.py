"""Puts submissions into a real registry without running them."""

from typing import Literal, get_args, get_origin

import yaml
from pydantic import BaseModel

from modelyard.core.documents import overlay
from modelyard.installation.spec import Spec
from modelyard.installation.stages import STAGES
from modelyard.registry.records import StageRecord, Status
from modelyard.registry.statuses import Draft


def configure(yard, settings):
    yard.home.settings_file.write_text(yaml.safe_dump(settings))
    vars(yard).pop("settings", None)


def pending(yard, name="bot", launcher="sensor", **fields):
    spec = Spec.model_validate({"name": name, "base_model": "org/base", **fields})
    [created] = yard.statuses.create(
        [Draft(spec.model_dump(mode="json", by_alias=True), {})], "test", launcher
    )
    return created


def deployed(yard, name="bot", **fields):
    return yard.statuses.move(pending(yard, name, **fields), Status.DEPLOYED, "test", "")


def record_stage(yard, submission, name, key=None, **summary):
    """Record a stage's result. A test gives the fields that matter to it, and the rest are filled in."""
    whole = overlay(_blank(STAGES[name].result_types[0]), summary) if summary else {}
    yard.journal.record(StageRecord(submission.id, name, submission.attempt, key, 1, False, whole, 0))


def _blank(kind):
    """The least value of a type: of a model, its required fields."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin is Literal:
        return arguments[0]
    if type(None) in arguments:
        return None
    if issubclass(origin, BaseModel):
        return {
            name: _blank(field.annotation) for name, field in kind.model_fields.items() if field.is_required()
        }
    return origin()


def store_artifact(yard, key, holder=None):
    folder = yard.home.folder("drafts", key)
    (folder / "weights").write_text(key)
    if holder:
        yard.holds.add(key, holder.id, holder.attempt)
    return yard.store.publish(key, folder, {})


def status_of(yard, submission):
    return yard.submissions.get(submission.id).status
