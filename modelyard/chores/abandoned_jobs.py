"""A Kubernetes Job outlives a run that was killed, and would keep its GPUs for as long as it trains."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, cast

from modelyard.chores.chore import Chore
from modelyard.errors import ModelyardError
from modelyard.registry.records import Status
from modelyard.yard import Yard

if TYPE_CHECKING:
    from modelyard.kubernetes.compute import KubernetesCompute


def abandoned_jobs(yard: Yard) -> Iterator[Chore]:
    for name, profile in yard.settings.compute.profiles.items():
        if profile.kind == "kubernetes":
            compute = cast("KubernetesCompute", yard.compute(name))
            with suppress(ModelyardError):  # a cluster that cannot be used holds up no other chore
                for key in compute.job_keys():
                    if _is_abandoned(yard, key):
                        yield Chore(
                            f"Delete the abandoned Job of {key}.", partial(_cancel, yard, compute, key)
                        )


def _is_abandoned(yard: Yard, key: str) -> bool:
    """Between two tries nobody has the lease, but the submission is still pending."""
    return not yard.leases.is_held(key) and not yard.submissions.find(
        Status.PENDING, ids=yard.holds.holders(key)
    )


def _cancel(yard: Yard, compute: "KubernetesCompute", key: str) -> None:
    with yard.leases.hold(key):
        compute.cancel(key)
