"""The names that stay put, and who pointed them where."""

from dataclasses import asdict, dataclass

from fastapi import APIRouter

from modelyard.control import promotion
from modelyard.control.trials import trial_report
from modelyard.gateway.access import Caller
from modelyard.gateway.bodies import ActionRequest
from modelyard.gateway.state import Gateway
from modelyard.registry.records import Alias, Promotion
from modelyard.serving.client import Json

router = APIRouter(prefix="/api/v1/aliases", tags=["Aliases"])


@dataclass(frozen=True, kw_only=True)
class AliasWithHistory(Alias):
    history: list[Promotion]


@router.get("")
def list_aliases(gateway: Gateway) -> list[Alias]:
    return gateway.yard.aliases.all()


@router.get("/{name}")
def get_alias(name: str, gateway: Gateway) -> AliasWithHistory:
    alias = gateway.yard.aliases.get(name)
    return AliasWithHistory(**asdict(alias), history=gateway.yard.aliases.history(name))


@router.get("/{name}/history")
def get_alias_history(name: str, gateway: Gateway) -> list[Promotion]:
    """An alias's moves, oldest first. They are kept after the alias is removed."""
    return gateway.yard.aliases.history(name)


@router.get("/{name}/report")
def get_report(name: str, gateway: Gateway) -> Json:
    """What `modelyard report --json` prints."""
    return trial_report(gateway.yard, name)


@router.post("/{name}/rollback")
def roll_back(name: str, gateway: Gateway, caller: Caller, body: ActionRequest | None = None) -> Alias:
    """End the canary or the shadow if there is one, or else go one version further back."""
    alias = promotion.rollback(gateway.yard, name, caller.actor, (body or ActionRequest()).reason)
    gateway.directory.expire()
    return alias


@router.delete("/{name}", status_code=204)
def remove_alias(name: str, gateway: Gateway, caller: Caller) -> None:
    promotion.unpromote(gateway.yard, name, caller.actor)
    gateway.directory.expire()
