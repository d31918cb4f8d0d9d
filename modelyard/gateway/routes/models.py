"""Submissions and their life cycle. Each route only reads or writes the registry; sensors do the work."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Response
from pydantic import Field

from modelyard.control import actions, promotion
from modelyard.control.comparison import compare, loss_picture
from modelyard.control.views import evaluation_view, find_views, status_view
from modelyard.core.errors import NotFoundError
from modelyard.gateway.access import Caller
from modelyard.gateway.bodies import ActionRequest
from modelyard.gateway.state import Gateway
from modelyard.registry.records import Alias, Status, Transition
from modelyard.serving.client import Json
from modelyard.training.task import Losses

router = APIRouter(prefix="/api/v1", tags=["Models"])

Action = Literal["cancel", "retry", "redeploy", "deactivate", "teardown", "pin", "unpin"]
_Ids = Annotated[list[str], Query(alias="id", max_length=100)]


class PromoteRequest(ActionRequest):
    canary: float | None = Field(default=None, gt=0, lt=100)
    """Start with this percentage of the alias's traffic. A sensor then completes or undoes it."""
    shadow: bool = False
    """Only send it a copy of the alias's requests. Its replies reach no client."""


@router.get("/models")
def list_models(
    gateway: Gateway,
    status: Status | None = None,
    name: str | None = None,
    arena: str | None = None,
    sweep: str | None = None,
    tag: Annotated[list[str] | None, Query(max_length=64)] = None,
    sort: str | None = None,
) -> list[Json]:
    """What `modelyard status --json` prints."""
    return find_views(
        gateway.yard, {"status": status, "name": name, "arena": arena, "sweep": sweep}, tag or (), sort
    )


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


@router.post("/models/{id}/evaluation", status_code=202)
def evaluate_again(id: str, gateway: Gateway, caller: Caller) -> Json:
    """Repeat the evaluation, as after a promotion or a fault. Until the new report is in, there is none."""
    return status_view(gateway.yard, actions.evaluate_again(gateway.yard, id, caller.actor))


@router.get("/models/{id}/losses")
def get_losses(id: str, gateway: Gateway) -> Json:
    """The loss by step, in training and on the held-out rows. It is empty until training has ended."""
    adapter = gateway.yard.journal.stages(gateway.yard.submissions.get(id).id).get("adapter")
    return (
        Losses.model_validate(adapter.summary, extra="ignore").model_dump()
        if adapter and "losses" in adapter.summary
        else {}
    )


@router.get("/models/{id}/thumbs")
def get_thumbs(id: str, gateway: Gateway, limit: Annotated[int, Query(ge=1, le=10_000)] = 100) -> list[Json]:
    """A model's thumbs, newest first, with their comments, and their chats where text is kept."""
    return gateway.yard.votes.thumbs_of(gateway.yard.submissions.get(id).id, limit)


@router.post("/models/{id}/promote")
def promote(id: str, gateway: Gateway, caller: Caller, body: PromoteRequest | None = None) -> Alias:
    """Point the alias, which is the spec's `name`, at this version."""
    body = body or PromoteRequest()
    alias = promotion.promote(gateway.yard, id, caller.actor, body.reason, body.canary, shadow=body.shadow)
    gateway.directory.expire()
    return alias


@router.post("/models/{id}/{action}")
def act(id: str, action: Action, gateway: Gateway, caller: Caller, body: ActionRequest | None = None) -> Json:
    """Do what the command of the same name does, without waiting for the work that follows."""
    options = {"wait": False} if action == "teardown" else {}
    submission = actions.ACTIONS[action](
        gateway.yard, id, caller.actor, (body or ActionRequest()).reason, **options
    )
    gateway.directory.expire()
    return status_view(gateway.yard, submission)


@router.get("/compare")
def compare_models(ids: _Ids, gateway: Gateway) -> Json:
    """The settings that differ, and the figures. Repeat `id` for each model."""
    return compare(gateway.yard, ids)


@router.get("/compare/losses.png", response_class=Response, responses={200: {"content": {"image/png": {}}}})
def compare_losses(ids: _Ids, gateway: Gateway) -> Response:
    """The models' loss curves in one picture."""
    if picture := loss_picture(gateway.yard, ids):
        return Response(picture, media_type="image/png")
    raise NotFoundError("None of these was trained here, so there are no loss curves.")
