"""What intake asks of a spec without weights."""

from collections.abc import Mapping
from typing import Any

from modelyard.core.errors import InputError
from modelyard.installation.spec import WEIGHTLESS_KINDS, BlendSpec, ExternalSpec, FunctionSpec, Spec, spec_in
from modelyard.installation.yard import Yard
from modelyard.registry.records import Until
from modelyard.registry.submissions import require_passed_evaluation

_KINDS = ("base_model", *WEIGHTLESS_KINDS)
_NEED_WEIGHTS = ("dataset", "adapter", "reward_model", "sweep", "formatter", "template_variables", "serving")


def inheritance(parent: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """What a spec takes from the one that it is `from`. Saying anew what answers replaces the parent's choice."""
    dropped: tuple[str, ...] = _KINDS if any(map(given.get, _KINDS)) else ()
    if parent["base_model"] and any(map(given.get, WEIGHTLESS_KINDS)):
        dropped += (*_NEED_WEIGHTS, "template", "training", "generation", "shared_base", "speculate")
    inherited = {name: value for name, value in parent.items() if name not in dropped}
    evaluation = given.get("evaluation")
    if isinstance(evaluation, dict) and "min_win_rate" in evaluation and parent.get("evaluation"):
        # A minimum that is stated anew binds, even if the parent's was only reported.
        hold = parent["evaluation"].get("hold_traffic") or None
        inherited["evaluation"] = parent["evaluation"] | {"hold_traffic": hold}
    return inherited


def check_weightless(yard: Yard, written: Spec, until: Until, origin: str) -> None:
    spec = spec_in(written.model_dump(by_alias=True))
    unusable = [name for name in _NEED_WEIGHTS if getattr(written, name)]
    unusable += ["template"] * (written.template != "auto")
    unusable += ["training.continue_from"] * bool(written.continues_from)
    if unusable:
        raise InputError(
            f"{origin}: {unusable[0]}: needs weights, which `{spec.kind}` has none of. Remove it."
        )
    if until == "adapter":
        raise InputError(f"{origin}: `{spec.kind}` trains no adapter to stop at. Leave out `until`.")
    try:
        match spec:
            case ExternalSpec():
                yard.settings.external_api(spec.external)
            case FunctionSpec():
                yard.settings.function(spec.function)
            case BlendSpec():
                for id in spec.blend:
                    _check_member(yard, id)
    except InputError as error:
        raise InputError(f"{origin}: {spec.kind}: {error}") from None


def _check_member(yard: Yard, id: str) -> None:
    if alias := yard.aliases.find(id):
        raise InputError(f"'{id}' is an alias, which can move. Name a version, such as {alias.current}.")
    if not (member := yard.submissions.get(id)).may_answer:
        waits = " but waits for its safety score" if member.awaiting else ""
        raise InputError(f"{id} is {member.status}{waits}, and a member must serve. Deploy it first.")
    require_passed_evaluation(member)
