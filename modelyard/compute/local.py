"""The embedded compute: a subprocess that reads its inputs in place."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from modelyard.compute.interface import Order
from modelyard.hardware import usable_cpus
from modelyard.processes import Process, last_lines, python_module
from modelyard.profiles import LocalComputeProfile
from modelyard.reporting import SILENT, Reporter
from modelyard.site import Site
from modelyard.store.manifest import Manifest
from modelyard.worker.protocol import Assignment


class LocalCompute:
    def __init__(self, profile: LocalComputeProfile, site: Site) -> None:
        self._folders = site.folders
        self._root = (
            Path(profile.scratch, f"modelyard-{site.id}") if profile.scratch else site.home.folder("jobs")
        )
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)

    def start(self, order: Order, environment: Mapping[str, str], reporter: Reporter = SILENT) -> None:
        if self._is_running(order.key):
            return
        self.cancel(order.key)
        folder = self._root / order.key
        shutil.rmtree(folder / "output", ignore_errors=True)
        for name in ("output", "resume"):
            (folder / name).mkdir(parents=True, exist_ok=True)
        for name in ("messages.jsonl", "worker.log"):
            (folder / name).write_bytes(b"")
        Assignment(
            kind=order.kind,
            task=order.task,
            inputs={
                name: str(self._folders.open(reference, reporter, user=folder))
                for name, reference in order.inputs.items()
            },
            room_bytes=order.room_bytes,
            output=str(folder / "output"),
            resume=str(folder / "resume"),
            parent_pid=os.getpid(),
        ).write(folder / "assignment.json")
        threads = os.environ.get("OMP_NUM_THREADS") or str(usable_cpus())
        Process.start(
            python_module("modelyard.worker", folder / "assignment.json"),
            folder / "process.json",
            folder / "worker.log",
            output=folder / "messages.jsonl",
            environment={"OMP_NUM_THREADS": threads, "HF_HUB_DISABLE_PROGRESS_BARS": "1", **environment},
        )

    def attach(self, key: str) -> Iterator[str | None]:
        with (self._root / key / "messages.jsonl").open("rb") as messages:
            unfinished, running = b"", True
            while running:
                running = self._is_running(key)  # asked before reading, so that no last message is missed
                *lines, unfinished = (unfinished + messages.read()).split(b"\n")
                yield from (line.decode() for line in lines)
                if running:
                    yield None
                    time.sleep(0.1)

    def diagnostics(self, key: str) -> str:
        return last_lines(self._root / key / "worker.log", 30)

    def publish(self, key: str, summary: dict[str, Any], reporter: Reporter = SILENT) -> Manifest:
        return self._folders.store.publish(key, self._root / key / "output", summary, reporter)

    def cancel(self, key: str) -> None:
        if process := Process.recorded_in(self._root / key / "process.json"):
            process.stop(grace_seconds=0.5)

    def discard(self, key: str) -> None:
        self.cancel(key)
        shutil.rmtree(self._root / key, ignore_errors=True)

    def all_keys(self) -> list[str]:
        return sorted(entry.name for entry in self._root.iterdir())

    def _is_running(self, key: str) -> bool:
        process = Process.recorded_in(self._root / key / "process.json")
        return process is not None and process.is_running()
