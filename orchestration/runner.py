"""A runner is the process that launches runs for the command line, and needs no daemon.

It is started as `python -P -m orchestration.runner ID...`, and its runs go into the home's Dagster instance like
any other.
"""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from modelyard.control.actions import deploy_best, undeployed_best
from modelyard.control.runs import runner_lease
from modelyard.core.errors import ConflictError
from modelyard.core.libraries import quick_imports
from modelyard.core.processes import python_module
from modelyard.installation.stages import due_scores
from modelyard.installation.yard import Yard
from modelyard.registry.records import Status
from orchestration.dead_runs import end_dead_runs
from orchestration.instance import LAUNCHER_TAG, LOCATION, open_instance


def _run_submission(yard: Yard, id: str) -> None:
    """Build a submission as far as it asks, and then score it."""
    with quick_imports():
        import dagster as dg

        from orchestration.definitions import definitions
        from orchestration.jobs import JOB_UNTIL
        from resources.namespace import Namespace

    instance = open_instance(yard)
    instance.add_dynamic_partitions(str(Namespace().partitions.name), [id])

    def launch(job: str, assets: list[dg.AssetKey] | None = None) -> None:
        tags = {".dagster/repository": f"__repository__@{LOCATION}", LAUNCHER_TAG: "command line"}
        definitions.resolve_job_def(job).execute_in_process(
            instance=instance, partition_key=id, asset_selection=assets, raise_on_error=False, tags=tags
        )

    submission = yard.submissions.get(id)
    if submission.status is Status.PENDING:
        try:
            launch(JOB_UNTIL[submission.until])
        finally:
            end_dead_runs(yard, [id], instance=instance)
    missing = due_scores(submission, yard.journal.stages(id))
    if missing and yard.submissions.get(id).status is Status.DEPLOYED:
        os.nice(10)  # nobody waits for the scores, so they give way to whatever is submitted next
        launch("score", [dg.AssetKey(name) for name in missing])


def _run_sweep(yard: Yard, ids: list[str]) -> None:
    """Run a sweep's members in a process each, no more at once than there are training slots."""

    def run_in_subprocess(id: str) -> None:
        if yard.submissions.get(id).status is Status.PENDING:
            subprocess.run(python_module("orchestration.runner", id), check=False)

    with ThreadPoolExecutor(yard.settings.compute.training_slots) as pool:
        list(pool.map(run_in_subprocess, ids))


def main(ids: list[str]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    yard = Yard()
    with ExitStack() as leases:
        for id in ids:
            leases.enter_context(yard.leases.hold(runner_lease(id), capacity=1000))
        if len(ids) == 1:
            _run_submission(yard, ids[0])
        else:
            _run_sweep(yard, ids)
        sweep = yard.submissions.get(ids[0]).sweep
        if sweep and (choice := undeployed_best(yard, yard.submissions.find(sweep=sweep))):
            with suppress(ConflictError):  # if two runners finish together, only one deploys it
                best = deploy_best(yard, *choice, "command")
                leases.enter_context(yard.leases.hold(runner_lease(best.id), capacity=1000))
                _run_submission(yard, best.id)


if __name__ == "__main__":
    main(sys.argv[1:])
