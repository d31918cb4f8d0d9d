"""Sees a `forget` through. The old models serve until their successors do."""

import time
from collections.abc import Callable

from modelyard.control import actions
from modelyard.control.cleanup import BACKUP_LEASE
from modelyard.control.forgetting import steps
from modelyard.control.forgetting.traces import Traces, find_traces
from modelyard.control.runs import runner_lease
from modelyard.core.errors import ConflictError, ModelyardError
from modelyard.core.phrase import Phrase
from modelyard.installation.yard import Yard
from modelyard.registry.erasure import erase_quotations, erase_rows
from modelyard.registry.records import Status, Submission
from orchestration.erasure import compact, erase_from_history
from orchestration.launch import wait_for_runs


def forget(
    yard: Yard, phrase: Phrase, traces: Traces, actor: str, build: Callable[[Submission], object]
) -> dict[str, str]:
    """Erase the traces, and return each retrained model's successor. `build` returns once a submission has ended."""
    if yard.leases.is_held(BACKUP_LEASE):
        raise ConflictError("A backup is being made, and nothing is deleted meanwhile. Try again after it.")
    pending = [each for each in traces.models if each.status is Status.PENDING]
    wait_for_runs(yard, [actions.cancel(yard, each.id, actor, steps.REASON) for each in pending])
    erase_rows(yard.database, phrase)
    steps.replace_sources(yard, traces, phrase)
    successors: dict[str, str] = {}
    for id, until in steps.to_retrain(traces).items():
        build(new := steps.submit_successor(yard, id, until, successors, actor, "command"))
        while (new := yard.submissions.get(new.id)).awaiting and yard.leases.is_held(runner_lease(new.id)):
            time.sleep(0.5)
        if new.status not in (Status.DEPLOYED, Status.TRAINED):
            raise ModelyardError(
                f"{new.id}, which should replace {id}, is {new.status}: {new.reason}\n"
                "The old weights are still there. Run `forget` again to go on, or first tear the live models down."
            )
        successors[id] = new.id
    steps.retire(yard, traces, successors, actor)

    erase_rows(yard.database, phrase)  # the old models may have repeated it meanwhile
    traces = find_traces(yard, phrase)
    datasets = steps.datasets_of(yard, traces)
    erase_quotations(yard.database, phrase, datasets)
    erase_from_history(yard, phrase, datasets)
    steps.delete_artifacts(yard, traces, datasets)
    steps.clear_files(yard, phrase)
    compact(yard, phrase)
    return successors


def out_of_reach(yard: Yard, traces: Traces) -> list[str]:
    """What may hold the phrase, and is not ours to change."""
    servers = ["PostgreSQL's old row versions, until `VACUUM FULL`, and its backups"] * bool(
        yard.settings.registry.url
    )
    buckets = ["older versions of objects, if the bucket keeps them"] * bool(yard.settings.store.url)
    return [
        *(
            f"{address}: erase it there too, or the next submission reads it again"
            for address in steps.origins(yard, traces)
        ),
        "backups, exported models and the output of `predict`",
        "a running gateway's memory of recent replies, until it restarts",
        "external APIs, experiment trackers, and the history of a Dagster deployment of your own",
        *servers,
        *buckets,
    ]
