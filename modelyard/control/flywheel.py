"""When an arena trains a challenger on its new votes, and from which spec."""

from typing import Any

from modelyard.arena.config import FlywheelSettings
from modelyard.arena.standings import standings
from modelyard.datasets.config import DatasetConfig
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status
from modelyard.registry.votes import count_preferences, last_vote

REQUEST_PREFIX = "flywheel:"
# What suited the parent's method and data would not suit DPO on votes. The rest is inherited.
_NOT_INHERITED = {"method", "epochs", "max_steps", "learning_rate", "eval_steps"}


def due_challengers(yard: Yard) -> list[tuple[dict[str, Any], str]]:
    """A spec for each arena that has enough new votes, and the request key to submit it under."""
    arenas = sorted(
        {each.arena for each in yard.submissions.find(Status.DEPLOYED, documents=False) if each.arena}
    )
    due = []
    for arena in arenas:
        settings, prefix = yard.settings.arena(arena), f"{REQUEST_PREFIX}{arena}:"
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
            for model in yard.submissions.find(Status.DEPLOYED, arena=arena)
            if model.takes_traffic and model.document["base_model"]
        ]
        best = standings(yard.database, arena, source=source).best(live)
        if parent := best or next(iter(live), None):
            request_key = f"{prefix}{last_vote(yard.database, arena, source)}"
            due.append((_spec(parent, arena, settings.flywheel), request_key))
    return due


def _earlier_challengers(yard: Yard, arena: str, prefix: str) -> dict[int, str]:
    """The status of each earlier challenger, by the last vote that there was when it was submitted."""
    return {
        int(each.request_key.removeprefix(prefix)): each.status
        for each in yard.submissions.find(arena=arena, documents=False)
        if each.request_key and each.request_key.startswith(prefix)
    }


def _spec(parent: str, arena: str, flywheel: FlywheelSettings) -> dict[str, Any]:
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
