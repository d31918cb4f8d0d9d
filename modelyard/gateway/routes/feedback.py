"""Logged requests, thumbs and corrections, across models."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query
from pydantic import Field

from modelyard.control.feedback import correct, find_requests, review
from modelyard.gateway.bodies import Body
from modelyard.gateway.state import Gateway
from modelyard.serving.client import Json

router = APIRouter(prefix="/api/v1/requests", tags=["Feedback"])


class Correction(Body):
    text: str = Field(max_length=200_000)
    """The reply that should have been given. A call is `{"name": ..., "arguments": {...}}`, or a list of these."""


@router.get("")
def list_requests(
    gateway: Gateway,
    model: str | None = None,
    since: str | None = None,
    thumb: Literal["up", "down"] | None = None,
    limit: Annotated[int, Query(ge=1, le=100_000)] = 100,
    proposed: bool = False,
) -> list[Json]:
    """What `modelyard requests --json` prints."""
    return find_requests(gateway.yard, model, since, thumb, limit, proposed=proposed)


@router.post("/{id}/correction")
def correct_reply(id: str, body: Correction, gateway: Gateway) -> Json:
    return correct(gateway.yard, id, body.text)


@router.delete("/{id}/correction")
def withdraw_correction(id: str, gateway: Gateway) -> Json:
    return review(gateway.yard, id, "withdraw")


@router.post("/{id}/proposal/{action}")
def review_proposal(id: str, action: Literal["accept", "reject"], gateway: Gateway) -> Json:
    """Decide on a correction that came with a thumb from someone who is no admin."""
    return review(gateway.yard, id, action)
