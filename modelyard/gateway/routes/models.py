"""Submissions and their life cycle. Each route only reads or writes the registry; sensors do the work."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query
from pydantic import Field

from modelyard.gateway.access import Caller
from modelyard.gateway.parts import Gateway
from modelyard.gateway.routes.bodies import Why
from modelyard.gateway.upstream import Json
from modelyard.lifecycle import actions, promotion
from modelyard.lifecycle.comparison import compare
from modelyard.lifecycle.views import evaluation_view, status_view, status_views
from modelyard.registry.records import Alias, Status, Transition

router = APIRouter(prefix="/api/v1", tags=["Models"])

Action = Literal["cancel", "retry", "redeploy", "deactivate", "teardown", "pin", "unpin"]


class PromoteRequest(Why):
    canary: float | None = Field(default=None, gt=0, lt=100)
    """Start with this percentage of the alias's traffic. A sensor then completes or undoes it."""


@router.get("/models")
def list_models(
    gateway: Gateway,
    status: Status | None = None,
    name: str | None = None,
    arena: str | None = None,
    sweep: str | None = None,
) -> list[Json]:
    """What `modelyard status --json` prints."""
    given = {"status": status, "name": name, "arena": arena, "sweep": sweep}
    conditions: dict[str, Any] = {column: value for column, value in given.items() if value is not None}
    return status_views(gateway.yard, gateway.yard.submissions.find(**conditions))


@router.get("/models/{id}")
def get_model(id: str, gateway: Gateway) -> Json:
    return status_view(gateway.yard, gateway.yard.submissions.get(id))


@router.get("/models/{id}/history")
def get_model_history(id: str, gateway: Gateway) -> list[Transition]:
    """Each change of status: who, when and why."""
    return gateway.yard.submissions.history(gateway.yard.submissions.get(id).id)


@router.get("/models/{id}/evaluation")
def get_evaluation(id: str, gateway: Gateway) -> Json:
    """The paired win rate against the baseline, its interval, and the worst regressions."""
    return evaluation_view(gateway.yard, gateway.yard.submissions.get(id))


@router.post("/models/{id}/promote")
def promote(id: str, gateway: Gateway, caller: Caller, body: PromoteRequest | None = None) -> Alias:
    """Point the alias, which is the spec's `name`, at this version."""
    body = body or PromoteRequest()
    alias = promotion.promote(gateway.yard, id, caller.actor, body.reason, canary=body.canary)
    gateway.directory.expire()
    return alias


@router.post("/models/{id}/{action}")
def act(id: str, action: Action, gateway: Gateway, caller: Caller, body: Why | None = None) -> Json:
    """As the command of the same name, without waiting for the work that follows."""
    options = {"wait": False} if action == "teardown" else {}
    submission = actions.ACTIONS[action](gateway.yard, id, caller.actor, (body or Why()).reason, **options)
    gateway.directory.expire()
    return status_view(gateway.yard, submission)


@router.get("/compare")
def compare_models(ids: Annotated[list[str], Query(alias="id", max_length=100)], gateway: Gateway) -> Json:
    """What `modelyard compare --json` prints. Repeat `id` for each model."""
    return compare(gateway.yard, ids)
