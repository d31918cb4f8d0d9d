"""When an arena trains a challenger, and when one has earned its name's alias."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from modelyard.arena.config import FlywheelSettings
from modelyard.arena.preferences import count_preferences, last_vote
from modelyard.arena.results import fresh_wins
from modelyard.arena.sequential import describe_votes, log_evidence, tests_by_source
from modelyard.arena.standings import standings
from modelyard.datasets.config import DatasetConfig
from modelyard.registry.records import Alias, Status, Submission
from modelyard.registry.tables import submissions

if TYPE_CHECKING:
    from modelyard.yard import Yard

REQUEST_PREFIX = "flywheel:"
# What suited the parent's method and data would not suit DPO on votes. The rest is inherited.
_NOT_INHERITED = {"method", "epochs", "max_steps", "learning_rate", "eval_steps"}


def proven_challengers(yard: "Yard") -> list[tuple[Submission, str]]:
    """For each alias at most one newer version that beats the promoted one, with the reason."""
    proven = []
    for alias in yard.aliases.all():
        champion = yard.submissions.get(alias.current)
        if champion.arena and not alias.canary and yard.settings.arena(champion.arena).promote_challenger:
            cases = _cases(yard, champion.arena, champion, _contenders(yard, alias, champion))
            if strongest := max(cases, key=lambda case: case[0], default=None):
                proven.append(strongest[1:])
    return proven


def due_challengers(yard: "Yard") -> list[tuple[dict[str, Any], str]]:
    """A spec for each arena that has enough new votes, and the request key to submit it under."""
    deployed = sa.select(submissions.c.arena).filter_by(status=Status.DEPLOYED).distinct()
    with yard.database.read() as connection:
        arenas = sorted(filter(None, connection.scalars(deployed)))
    due = []
    for arena in arenas:
        settings, prefix = yard.settings.arena(arena), f"{REQUEST_PREFIX}{arena}:"
        if settings.flywheel is None:
            continue
        earlier = _earlier_challengers(yard, arena, prefix)
        if Status.PENDING in earlier.values():
            continue
        if count_preferences(yard, arena, max(earlier, default=0)) < settings.flywheel.min_new_votes:
            continue
        live = [
            model.id for model in yard.submissions.find(Status.DEPLOYED, arena=arena) if model.takes_traffic
        ]
        best = standings(yard, arena, source=settings.preferences_from).best(live)
        if parent := best or next(iter(live), None):
            due.append((_spec(parent, arena, settings.flywheel), f"{prefix}{last_vote(yard, arena)}"))
    return due


def _contenders(yard: "Yard", alias: Alias, champion: Submission) -> list[Submission]:
    # One that was rolled back must not return on the votes that it already had. A redeployment may.
    last_tried = {promotion.submission: promotion.at for promotion in yard.aliases.history(alias.name)}
    return [
        model
        for model in yard.submissions.find(Status.DEPLOYED, name=alias.name, arena=champion.arena)
        if model.takes_traffic
        and model.version > champion.version
        and last_tried.get(model.id, 0) < model.changed_at
    ]


def _cases(
    yard: "Yard", arena: str, champion: Submission, contenders: list[Submission]
) -> Iterator[tuple[float, Submission, str]]:
    if not contenders:
        return
    for source, test in tests_by_source(yard.settings.arena(arena).retirement).items():
        wins = fresh_wins(yard.database, arena, source, [champion, *contenders])
        for model in contenders:
            won, lost = wins[model.id, champion.id], wins[champion.id, model.id]
            if test.shows_worse(lost, won):
                votes = describe_votes(won, lost, source)
                yield (
                    log_evidence(lost, won),
                    model,
                    f"{votes} against {champion.id} ({test.explain(lost, won)})",
                )


def _earlier_challengers(yard: "Yard", arena: str, prefix: str) -> dict[int, str]:
    """The status of each, by the last vote that there was when it was submitted."""
    ours = submissions.c.request_key.startswith(prefix, autoescape=True)
    query = sa.select(*submissions.c["request_key", "status"]).where(ours, submissions.c.arena == arena)
    with yard.database.read() as connection:
        return {int(key.rpartition(":")[2]): status for key, status in connection.execute(query)}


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
