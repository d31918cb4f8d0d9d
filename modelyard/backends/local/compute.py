"""Runs each worker as a subprocess, which reads its inputs in place."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from modelyard.backends.interfaces import BackendContext, WorkRequest
from modelyard.backends.local.gpus import ON_THE_CPU, Claim, claim_gpus, worker_need
from modelyard.backends.profiles import MachineComputeProfile
from modelyard.core.disk import check_free_space
from modelyard.core.errors import ModelyardError
from modelyard.core.hardware import GPUS_VARIABLE, sharing_cores, usable_cpus, usable_memory, visible_gpus
from modelyard.core.processes import Process, last_lines, python_module
from modelyard.core.reporting import SILENT, Reporter
from modelyard.core.worker_protocol import Assignment
from modelyard.store.manifest import Manifest

_LEAST_MEMORY = 7e9  # a spare holds half a gigabyte, which a small machine needs for training


def _has_room_for_spare() -> bool:
    return usable_cpus() > 1 and usable_memory() > _LEAST_MEMORY


class _SpareWorker:
    """A worker that is started early, to import the gate's libraries on an idle core while the trainer starts.

    It waits for its job on a pipe. Until it has one, it exits when this object or this process goes away.
    """

    def __init__(self, folder: Path, environment: Mapping[str, str]) -> None:
        reading, writing = os.pipe()
        self._pipe = os.fdopen(writing, "wb", buffering=0)
        try:
            self._process = Process.start(
                python_module("modelyard.backends.worker", "--spare", reading),
                folder / "spare.json",
                folder / "spare.log",
                environment=environment,
                descriptors=[reading],
            )
        finally:
            os.close(reading)

    def __del__(self) -> None:
        self._pipe.close()

    def take_over(self, folder: Path, environment: Mapping[str, str]) -> bool:
        """Give it the job in `folder`. Return False if it has already exited."""
        self._process.write(folder / "process.json")
        try:
            with self._pipe:
                self._pipe.write(json.dumps([str(folder), dict(environment)]).encode())
        except BrokenPipeError:
            return False
        return True


class LocalCompute:
    def __init__(
        self, profile: MachineComputeProfile, context: BackendContext, abandon_seconds: float | None = None
    ) -> None:
        """With `abandon_seconds`, a worker outlives this process, and exits once nobody has attached for that long."""
        self._folders, self._gpus, self._abandon_seconds = context.folders, profile.gpus, abandon_seconds
        self._spare: _SpareWorker | None = None
        self._root = context.home.root / "jobs"
        if profile.scratch:
            self._root = context.home.root / Path(profile.scratch).expanduser() / f"modelyard-{context.id}"

    def start(
        self, request: WorkRequest, environment: Mapping[str, str], reporter: Reporter = SILENT
    ) -> None:
        if self.is_running(request.key):
            return
        self.cancel(request.key)
        folder = self._root / request.key
        self.check_free_space(request)
        for name in ("output", "resume"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        for name in ("messages.jsonl", "worker.log"):
            (folder / name).write_bytes(b"")
        (folder / "stop").unlink(missing_ok=True)
        inputs = {
            name: str(self._folders.open(reference, reporter, user=folder))
            for name, reference in request.inputs.items()
        }
        Assignment(
            kind=request.kind,
            task=request.task,
            inputs=inputs,
            disk_bytes=request.disk_bytes,
            output=str(folder / "output"),
            resume=str(folder / "resume"),
            stop_request=str(folder / "stop"),
            parent_pid=None if self._abandon_seconds else os.getpid(),
            abandon_seconds=self._abandon_seconds,
        ).write(folder / "assignment.json")
        threads = os.environ.get("OMP_NUM_THREADS") or str(usable_cpus())
        environment = {
            "OMP_NUM_THREADS": threads,
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            **sharing_cores(),
            **environment,
        }
        if self._gpus and self._gpus > 1:  # 1 is the default, so it does not prove that there is a GPU
            environment[GPUS_VARIABLE] = str(self._gpus)
        if self._spare and request.kind == "convert":
            spare, self._spare = self._spare, None
            if spare.take_over(folder, environment):
                return
        with self._claim(request, inputs, reporter) as claim:
            Process.start(
                python_module("modelyard.backends.worker", folder / "assignment.json"),
                folder / "process.json",
                folder / "worker.log",
                output=folder / "messages.jsonl",
                environment={**environment, **claim.environment},
                descriptors=claim.descriptors,
            )
        # A claim on a GPU can only be given to a new process.
        if request.conversion_follows and (self._gpus == 0 or not visible_gpus()) and _has_room_for_spare():
            self._spare = _SpareWorker(folder, {**environment, **claim.environment})

    def attach(self, key: str) -> Iterator[str | None]:
        if not (path := self._root / key / "messages.jsonl").exists():
            return  # a restart of the machine empties a `scratch` folder in memory
        with path.open("rb") as messages:
            unfinished, running = b"", True
            while running:
                running = self.is_running(key)  # checked first, so that the last message is not missed
                *lines, unfinished = (unfinished + messages.read()).split(b"\n")
                yield from (line.decode() for line in lines)
                if running:
                    with suppress(FileNotFoundError):  # it may just have been discarded
                        os.utime(self._root / key / "assignment.json")
                    yield None
                    time.sleep(0.1)

    def diagnostics(self, key: str) -> str:
        return last_lines(self._root / key / "worker.log", 30)

    def publish(
        self, key: str, summary: dict[str, Any], reporter: Reporter = SILENT, stored_as: str | None = None
    ) -> Manifest:
        return self._folders.store.publish(stored_as or key, self.output(key), summary, reporter)

    def stop(self, key: str) -> None:
        (self._root / key / "stop").touch()

    def cancel(self, key: str) -> None:
        if process := Process.recorded_in(self._root / key / "process.json"):
            process.stop(grace_seconds=0.5)
        shutil.rmtree(self.output(key), ignore_errors=True)

    def discard(self, key: str) -> None:
        self.cancel(key)
        shutil.rmtree(self._root / key, ignore_errors=True)

    def detached_keys(self) -> list[str]:
        return []  # a worker ends by itself once no run watches it

    def all_keys(self) -> list[str]:
        return sorted(entry.name for entry in self._root.glob("*"))

    def check_free_space(self, request: WorkRequest) -> None:
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise ModelyardError(
                f"Cannot make {self._root} ({error.strerror}). Give the compute profile another `scratch` folder."
            ) from None
        check_free_space(self._root, request.disk_bytes)

    def output(self, key: str) -> Path:
        return self._root / key / "output"

    def has_succeeded(self, key: str) -> bool:
        """Whether a finished worker's output waits to be published."""
        with suppress(FileNotFoundError, ValueError):
            for line in reversed((self._root / key / "messages.jsonl").read_bytes().splitlines()):
                match json.loads(line):
                    case {"params": {"payload": {"outcome": {"fault": None}}}}:
                        return self.output(key).is_dir()
        return False

    def is_running(self, key: str) -> bool:
        process = Process.recorded_in(self._root / key / "process.json")
        return process is not None and process.is_running()

    def _claim(
        self, request: WorkRequest, inputs: Mapping[str, str], reporter: Reporter
    ) -> AbstractContextManager[Claim]:
        if self._gpus == 0:
            return nullcontext(ON_THE_CPU)
        if self._gpus is None or request.kind == "measure" or not (cards := len(visible_gpus())):
            return nullcontext(Claim())
        count = min(request.gpus or self._gpus, cards)
        if request.kind == "train" and not request.gpus and count < cards:
            reporter.info(
                f"Training takes {count} of {cards} GPUs. For all, set `training.processes: {cards}`."
            )
        waiting = partial(reporter.progress, "waiting for a free GPU", 0, None)
        return claim_gpus(worker_need(request, inputs, count), waiting)
