"""Every model of a home at a glance: whether it serves, why, under which alias, and where."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from modelyard.core.processes import Process
from modelyard.installation.addresses import as_list, reads_callers_text
from modelyard.installation.spec import spec_of
from modelyard.installation.yard import Yard
from modelyard.registry.records import SERVING, Status, Submission, Transition
from modelyard.registry.votes import vote_counts
from modelyard.store.manifest import artifact_key


def service_address(yard: Yard, name: str) -> str | None:
    """The address of the `ui` or the `gateway`, while `up` runs it."""
    folder = yard.home.root / "services" / name
    if (process := Process.recorded_in(folder / "process.json")) and process.is_running():
        with suppress(FileNotFoundError):
            return (folder / "address").read_text().strip()
    return None


def gateway_address(yard: Yard) -> str | None:
    """The address of the gateway that `up` runs, or else the one that the settings fix."""
    if address := service_address(yard, "gateway"):
        return address
    settings = yard.settings.gateway
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"http://{host}:{settings.port}" if settings.port else None


def alias_roles(yard: Yard) -> dict[str, str]:
    """What each model is to its alias, by the model's id."""
    roles = {}
    for alias in yard.aliases.all():
        roles[alias.current] = alias.name
        if alias.canary:
            roles[alias.canary] = f"{alias.name} (canary, {alias.canary_percent:g}%)"
        roles |= {
            id: f"{alias.name} ({role})" for role in ("shadow", "fallback") if (id := getattr(alias, role))
        }
    return roles


def origins(submission: Submission) -> dict[str, str]:
    document = submission.document
    return {
        "base_model": spec_of(submission).origin,
        "dataset": ", ".join(as_list(document.get("dataset"))) or "none",
    }


def withheld(what: str, id: str) -> str:
    return f"{what} may quote what callers wrote, so it is left out here. `modelyard logs {id}` has it."


def public_reason(submission: Submission, state: Submission | Transition) -> str:
    """The reason for a status, as Dagster and the webhook may show it. An error can quote the rows."""
    may_hold_an_error = state.status in (Status.FAILED, Status.TORNDOWN)  # a teardown repeats the last reason
    if may_hold_an_error and reads_callers_text(submission.document):
        return withheld("The reason", submission.id)
    return state.reason


def overview_version(yard: Yard) -> str:
    """A hash that changes whenever `overview` would, and is far quicker."""
    serving = [(each.id, each.awaiting) for each in yard.submissions.find(*SERVING, documents=False)]
    return artifact_key(
        "models",
        "1",
        transition=getattr(yard.submissions.last_transition(), "id", None),
        serving=serving,
        roles=alias_roles(yard),
        votes=vote_counts(yard.database),
        gateway=gateway_address(yard),
    )


def overview(yard: Yard) -> list[dict[str, Any]]:
    """A row for each model: those that serve, then those being built, then the rest, each newest first."""
    ratings = {(row.arena, row.id): row.rating for row in yard.leaderboard() if row.battles}
    roles, gateway = alias_roles(yard), gateway_address(yard)
    return [
        {
            "id": each.id,
            "status": each.status.value,
            "alias": roles.get(each.id),
            "arena": each.arena,
            "rating": ratings.get((each.arena, each.id)),
            "gateway": gateway if each.status in SERVING else None,
            "reason": f"waits for {' and '.join(each.awaiting)}"
            if _is_held_back(each)
            else public_reason(each, each),
            **origins(each),
        }
        for each in _live_first(yard.submissions.find())
    ]


def _is_held_back(submission: Submission) -> bool:
    return submission.status is Status.DEPLOYED and bool(submission.awaiting)


def _live_first(submissions: Iterable[Submission]) -> list[Submission]:
    rank = {Status.DEPLOYED: 0, Status.INACTIVE: 1, Status.PENDING: 2}
    return sorted(submissions, key=lambda each: (rank.get(each.status, 3), -each.created_at))
