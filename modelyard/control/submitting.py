"""Automatic submissions: from the inbox, changed sources, cron schedules, finished sweeps and the flywheel."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from modelyard.arena.config import FlywheelSettings
from modelyard.arena.ratings import standings
from modelyard.control.actions import deploy_best, undeployed_best
from modelyard.control.changes import Change
from modelyard.control.intake import submit
from modelyard.control.runs import runner_lease
from modelyard.core.cron import next_time
from modelyard.core.documents import Document, read_document
from modelyard.core.errors import InputError, ModelyardError
from modelyard.core.redaction import describe
from modelyard.datasets.config import DatasetConfig
from modelyard.installation.addresses import addresses_in, is_local, picture_columns
from modelyard.installation.snapshots import data_files_at, snapshot_key
from modelyard.installation.spec import Resubmit, spec_of
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status, Submission
from modelyard.registry.votes import count_preferences, last_vote
from modelyard.store.sources.datasets import pin_dataset
from modelyard.store.sources.models import pin_model

_FLYWHEEL_PREFIX = "flywheel:"
# The parent's values for these fields would not suit DPO on votes. A challenger inherits the other fields.
_NOT_INHERITED = {"method", "epochs", "max_steps", "learning_rate", "eval_steps"}
# A file that has changed more recently than this may still be being written.
_SETTLE_SECONDS = 2


# The flywheel: an arena trains a challenger on its new votes.


def due_challengers(yard: Yard) -> list[tuple[dict[str, Any], str]]:
    """A spec for each arena that has enough new votes, and the request key to submit it under."""
    arenas = sorted(
        {each.arena for each in yard.submissions.find(Status.DEPLOYED, documents=False) if each.arena}
    )
    due = []
    for arena in arenas:
        settings, prefix = yard.settings.arena(arena), f"{_FLYWHEEL_PREFIX}{arena}:"
        if settings.flywheel is None:
            continue
        source = settings.preferences_from
        earlier = _earlier_challengers(yard, arena, prefix)
        if Status.PENDING in earlier.values():
            continue
        new_votes = count_preferences(yard.database, arena, source, max(earlier, default=0))
        if new_votes < settings.flywheel.min_new_votes:
            continue
        live = [
            model.id
            for model in yard.submissions.with_endpoints(Status.DEPLOYED, arena=arena)
            if model.takes_traffic
        ]
        best = standings(yard.database, arena, source=source).best(live)
        if parent := best or next(iter(live), None):
            request_key = f"{prefix}{last_vote(yard.database, arena, source)}"
            due.append((_challenger_spec(parent, arena, settings.flywheel), request_key))
    return due


def _earlier_challengers(yard: Yard, arena: str, prefix: str) -> dict[int, str]:
    """The status of each earlier challenger, keyed by the id of the latest vote when it was submitted."""
    return {
        int(each.request_key.removeprefix(prefix)): each.status
        for each in yard.submissions.find(arena=arena, documents=False)
        if each.request_key and each.request_key.startswith(prefix)
    }


def _challenger_spec(parent: str, arena: str, flywheel: FlywheelSettings) -> dict[str, Any]:
    training = flywheel.training.model_dump(include=_NOT_INHERITED | flywheel.training.model_fields_set)
    # One odd conversation among the votes must not stop the flywheel.
    data = DatasetConfig(dataset=f"votes://{arena}", skip_bad_rows=True)
    return {
        "from": parent,
        **data.model_dump(),
        "training": training | {"continue_from": parent},
        "adapter": None,
        "resubmit": {"on_change": False, "cron": None},
    }


# The controllers that submit and deploy.


def inbox_specs(yard: Yard, at: float | None = None) -> Iterator[Change]:
    """Submit the specs that have no receipt yet. With `at`, only those that were already there at that time."""
    inbox = yard.home.root / Path(yard.settings.automation.inbox).expanduser()
    inbox.mkdir(parents=True, exist_ok=True)
    for spec in sorted(inbox.iterdir()):
        if spec.suffix.lower() not in (".yaml", ".yml") or spec.name.startswith(".") or not spec.is_file():
            continue
        receipt, changed_at = spec.with_name(f"{spec.name}.receipt"), spec.stat().st_ctime
        still_being_written = (at or time.time()) - changed_at < _SETTLE_SECONDS
        if not still_being_written and (not receipt.exists() or receipt.stat().st_mtime < changed_at):
            yield Change(f"Submit {spec}.", partial(_submit_from_inbox, yard, spec, receipt))


def finished_sweeps(yard: Yard) -> Iterator[Change]:
    for sweep in sorted({each.sweep for each in yard.submissions.find(Status.TRAINED) if each.sweep}):
        group = yard.submissions.find(sweep=sweep)
        if (choice := undeployed_best(yard, group)) and not yard.leases.is_held(runner_lease(sweep)):
            yield Change(
                f"Deploy {choice[0].id}, the best of its sweep.",
                partial(deploy_best, yard, *choice, "sensor"),
            )


def stale_versions(yard: Yard) -> Iterator[Change]:
    for newest in resubmitting_versions(yard):
        if cause := _cron_is_due(newest) or _changed_source(yard, newest):
            yield resubmission(yard, newest, cause)


def resubmitting_versions(yard: Yard) -> list[Submission]:
    """The newest version of each name, where it has a `resubmit` block and is neither pending nor cancelled."""
    versions = yard.submissions.find(documents=False)
    newest = {
        each.name: each for each in versions if not (each.request_key or "").startswith(_FLYWHEEL_PREFIX)
    }
    ids = [each.id for each in newest.values() if each.status not in (Status.PENDING, Status.CANCELLED)]
    return [each for each in yard.submissions.find(ids=ids) if spec_of(each).resubmit != Resubmit()]


def resubmission(yard: Yard, newest: Submission, cause: str) -> Change:
    document = Document({"from": newest.id, "sweep": newest.document["sweep"]}, f"the spec of {newest.id}")
    key, until = f"resubmit:{newest.id}", "endpoint" if newest.sweep else newest.until
    resubmit = partial(submit, yard, document, "resubmit", until=until, request_key=key, refresh=True)
    return Change(f"Submit a new version of {newest.name}: {cause}.", resubmit)


def challengers(yard: Yard) -> Iterator[Change]:
    for spec, key in due_challengers(yard):
        enter = partial(submit, yard, Document(spec, "the flywheel's spec"), "flywheel", request_key=key)
        yield Change(f"Train a challenger from {spec['from']}.", enter)


def _submit_from_inbox(yard: Yard, spec: Path, receipt: Path) -> None:
    try:
        document = read_document(spec)
        key = "inbox:" + hashlib.sha256(spec.name.encode() + b"\0" + spec.read_bytes()).hexdigest()
        created = submit(yard, document, "inbox", folder=spec.parent, request_key=key)
        outcome = f"submitted as {', '.join(submission.id for submission in created)}"
    except InputError as error:
        outcome = f"refused: {describe(error)}\nSave the spec again once this is fixed."
    receipt.write_text(outcome + "\n", encoding="utf-8")


def _cron_is_due(submission: Submission) -> str | None:
    cron = spec_of(submission).resubmit.cron
    return (
        f"its schedule '{cron}' is due"
        if cron and next_time(cron, submission.created_at) <= time.time()
        else None
    )


def _changed_source(yard: Yard, submission: Submission) -> str | None:
    if not spec_of(submission).resubmit.on_change:
        return None
    for field, content, address in addresses_in(submission.document):
        if field not in ("dataset", "base_model"):
            continue
        source = submission.sources.get(address, {})
        with suppress(ModelyardError):  # a source that cannot be read just now has not changed
            if "pinned" in source:
                now = pin_dataset(address) if content == "data" else pin_model(address, yard.settings.trust)
                if now.revision != source["pinned"]["revision"]:
                    return f"{address} has a new revision"
            elif is_local(address) and content == "data":
                # If `forget` has removed rows from the stored copy, that does not count as a change to the file.
                files = data_files_at(Path(address), picture_columns(submission.document))
                settled = all(time.time() - file.stat().st_mtime > _SETTLE_SECONDS for file in files.values())
                if settled and snapshot_key(files) not in (source["key"], *source.get("replaces", ())):
                    return f"{address} has changed"
    return None
