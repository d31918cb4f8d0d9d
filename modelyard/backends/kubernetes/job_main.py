"""The program of a Job's pod: fetch the inputs, do the work, and upload the output."""

import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import cast

from modelyard.backends.kubernetes.job_storage import JobStorage
from modelyard.backends.kubernetes.payloads import (
    ADDRESS_VARIABLE,
    FIRST_POD_VARIABLE,
    INDEX_VARIABLE,
    JOB_PAYLOAD_FILE,
    RENDEZVOUS_PORT,
    JobPayload,
    Workspace,
)
from modelyard.backends.team import member_environment
from modelyard.backends.worker.execution import report_and_exit, work
from modelyard.core.errors import ModelyardError, TransientError
from modelyard.core.hardware import usable_cpus
from modelyard.core.redaction import describe
from modelyard.core.reporting import Reporter, every
from modelyard.core.schema import Section
from modelyard.core.worker_protocol import Assignment
from modelyard.store.manifest import Manifest
from modelyard.store.opening import open_store
from modelyard.store.s3 import S3Store
from modelyard.store.sources.models import Folders

_SAVE_SECONDS = 30
_STOP_POLL_SECONDS = 2
_LOOKUP_SECONDS = 900  # the first pod has no address until its node has started it


def _run(payload: JobPayload, workspace: Workspace, reporter: Reporter) -> Section:
    store = cast(S3Store, open_store(payload.store, workspace.path / "store"))
    folders, storage = Folders(store, workspace.path / "models"), JobStorage(payload.store, payload.key)
    output, resume, stop = (workspace.path / name for name in ("output", "resume", "stop"))
    try:
        workspace.check_free_space(payload.disk_bytes + _download_bytes(payload, workspace))
        assignment = Assignment(
            kind=payload.kind,
            task=payload.task,
            inputs={name: str(folders.open(each, reporter)) for name, each in payload.inputs.items()},
            output=str(output),
            resume=str(resume),
            stop_request=str(stop),
            disk_bytes=payload.disk_bytes,
        )
        output.mkdir()
        resume.mkdir()
        if FIRST_POD_VARIABLE in os.environ and _join_team() > 0:
            return work(assignment, reporter)  # only the first pod has checkpoints and an output
        storage.restore(resume)
        storage.withdraw_stop()  # it was meant for an earlier pod
        with every(_STOP_POLL_SECONDS, partial(storage.relay_stop, stop)):
            summary = _work_and_keep_saving(assignment, storage, workspace, reporter)
        storage.put_build(store.stage(payload.key, output, {}, reporter))
        return summary
    finally:
        workspace.remove()


def _join_team() -> int:
    """Tell the task its place among the Job's pods, and return this pod's rank."""
    rank, address = int(os.environ[INDEX_VARIABLE]), os.environ[ADDRESS_VARIABLE]
    first = _look_up(os.environ[FIRST_POD_VARIABLE], like=address) if rank else address
    os.environ.update(member_environment(rank, address, first, RENDEZVOUS_PORT))
    return rank


def _look_up(name: str, like: str) -> str:
    """Wait until the name has an address of the same IP version as `like`, and return that address."""
    family, deadline = socket.AF_INET6 if ":" in like else socket.AF_INET, time.monotonic() + _LOOKUP_SECONDS
    while time.monotonic() < deadline:
        with suppress(socket.gaierror):
            return str(socket.getaddrinfo(name, None, family)[0][4][0])
        time.sleep(1)
    raise TransientError(
        f"The first pod's name, {name}, did not resolve within {_LOOKUP_SECONDS} s. Check the cluster's DNS."
    )


def _download_bytes(payload: JobPayload, workspace: Workspace) -> int:
    """The size of the files to download. The Hub's files do not count where a volume keeps them."""
    hub_is_here = Path(os.environ["HF_HOME"]).is_relative_to(workspace.path)
    counted = [each for each in payload.inputs.values() if hub_is_here or isinstance(each, Manifest)]
    return sum(file.size or 0 for each in counted for file in each.files.values())


def _work_and_keep_saving(
    assignment: Assignment, storage: JobStorage, workspace: Workspace, reporter: Reporter
) -> Section:
    resume, is_over = Path(assignment.resume), threading.Event()

    def save() -> None:
        try:
            storage.save(resume)
        except ModelyardError as error:
            print(f"The state to resume from was not saved: {describe(error)}", file=sys.stderr)

    def keep_saving() -> None:
        while not is_over.wait(_SAVE_SECONDS):
            save()

    def save_and_leave(*_: object) -> None:
        save()
        workspace.remove_and_exit()

    saver = threading.Thread(target=keep_saving, daemon=True)
    saver.start()
    usual = signal.signal(signal.SIGTERM, save_and_leave)
    try:
        return work(assignment, reporter)
    except Exception:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        save()
        raise
    finally:
        is_over.set()
        saver.join()
        signal.signal(signal.SIGTERM, usual)


def main() -> None:
    workspace = Workspace(sys.argv[1])
    payload = JobPayload.read(JOB_PAYLOAD_FILE)
    usual = {
        "OMP_NUM_THREADS": str(usable_cpus()),
        "HF_HOME": str(workspace.path / "hub"),
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    for name, value in (usual | payload.environment).items():
        os.environ.setdefault(name, value)
    report_and_exit(partial(_run, payload, workspace))


if __name__ == "__main__":
    main()
