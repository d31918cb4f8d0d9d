"""Runs each endpoint as a process on loopback, with a folder that describes it."""

import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from modelyard.backends.interfaces import BackendContext, Deployment, Label, answers_as
from modelyard.backends.local.gpus import ON_THE_CPU, Claim, claim_gpus, endpoint_need
from modelyard.checkpoints.config import CHECKPOINT_FILE, Checkpoint, Programs
from modelyard.core.errors import DamagedError, InputError, ModelyardError, TransientError
from modelyard.core.hardware import visible_gpus
from modelyard.core.home import Home
from modelyard.core.probing import ask
from modelyard.core.processes import Process, last_lines, python_module, refusal_file
from modelyard.core.reporting import SILENT, Reporter
from modelyard.serving.config import Bundle
from modelyard.serving.engines.sizing import unused_gpu

_DRAIN_SECONDS = 60


def labels_in(root: Path) -> list[Label]:
    """The labels of the endpoints that have a folder in `root`."""
    names = sorted(folder.name for folder in root.glob("*.*.*"))
    return [Label.parse(name) for name in names if name.split(".")[-2].isdigit()]


class LocalEndpoints:
    """Finds and stops a home's local endpoints. It reads no settings, so it works even when they are invalid."""

    def __init__(self, home: Home) -> None:
        self._root = home.folder("endpoints")

    def probe(self, label: Label) -> str | None:
        with suppress(FileNotFoundError):
            if self.is_running(label):
                url = (self._folder(label) / "address").read_text().strip()
                return url if answers_as(url, label) else None
        return None

    def is_running(self, label: Label) -> bool:
        process = Process.recorded_in(self._folder(label) / "process.json")
        return process is not None and process.is_running()

    def stop(self, label: Label) -> None:
        self._remove(label, 0 if label.is_throwaway else _DRAIN_SECONDS)

    def labels(self) -> list[Label]:
        return labels_in(self._root)

    def _remove(self, label: Label, grace_seconds: float) -> None:
        if process := Process.recorded_in(self._folder(label) / "process.json"):
            process.stop(grace_seconds)
        shutil.rmtree(self._folder(label), ignore_errors=True)

    def _folder(self, label: Label) -> Path:
        return self._root / str(label)


class LocalDeployer(LocalEndpoints):
    def __init__(self, context: BackendContext, host: str = "127.0.0.1") -> None:
        super().__init__(context.home)
        self._host = host
        self._folders = context.folders

    def start(self, label: Label, deployment: Deployment, ready_seconds: float, reporter: Reporter) -> str:
        folder = self._folder(label)
        url, existing = self.probe(label), self.deployment(label)
        if url and existing and label.role == "shared":
            self._change_members(label, url, existing, deployment, ready_seconds, reporter)
            return url
        if url and existing == deployment:
            return url
        self.stop(label)
        try:
            folder.mkdir()
            self._write_folder(folder, deployment, reporter)
            self._launch(label, deployment, ready_seconds, reporter)
            return self._wait_until_ready(label, ready_seconds, reporter)
        except BaseException:
            self._remove(label, grace_seconds=0)
            raise

    def check(self) -> None:
        # Import in a subprocess, because a build for another CPU crashes the process that loads it.
        if subprocess.run([sys.executable, "-P", "-c", "import xllamacpp"], capture_output=True).returncode:
            raise ModelyardError(
                "llama.cpp does not load on this machine. Run `pip install --force-reinstall xllamacpp`, "
                "or give specs `engine: transformers`."
            )

    def review(self, programs: Programs) -> list[str]:
        warnings = [unused_gpu("llama.cpp", programs)]
        if programs.vllm_python:
            warnings.append(unused_gpu("vllm", programs))
        return list(filter(None, warnings))

    def render(self, label: Label, deployment: Deployment) -> list[dict[str, Any]]:
        return []

    def deployment(self, label: Label) -> Deployment | None:
        with suppress(FileNotFoundError, DamagedError):
            return Deployment.read(self._folder(label) / "deployment.json")
        return None

    def _write_folder(self, folder: Path, deployment: Deployment, reporter: Reporter) -> None:
        deployment.write(folder / "deployment.json")
        for name, manifest in deployment.folders.items():
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(self._folders.open(manifest, reporter, user=folder))
        deployment.bundle.write(folder / "bundle.json")  # last, since a shared endpoint watches this file

    def _change_members(
        self,
        label: Label,
        url: str,
        existing: Deployment,
        wanted: Deployment,
        seconds: float,
        reporter: Reporter,
    ) -> None:
        folder, revision, deadline = self._folder(label), wanted.bundle.revision, time.monotonic() + seconds
        try:
            self._write_folder(folder, wanted, reporter)
            while (health := ask(f"{url}/health") or {}).get("revision") != revision:
                if (
                    health.get("refused") == revision
                    or time.monotonic() > deadline
                    or not self.is_running(label)
                ):
                    printed = last_lines(folder / "endpoint.log")
                    raise TransientError(
                        f"The shared engine did not take the change. Its last lines:\n{printed}"
                    )
                reporter.pulse()
                time.sleep(0.05)
        except BaseException:
            self._write_folder(folder, existing, SILENT)
            raise
        for link in folder.iterdir():
            if link.is_symlink() and link.name not in wanted.folders:
                link.unlink()

    def _launch(self, label: Label, deployment: Deployment, seconds: float, reporter: Reporter) -> None:
        folder, bundle, deadline = self._folder(label), deployment.bundle, time.monotonic() + seconds
        options = ("--host", self._host, "--address-file", folder / "address")
        command = python_module("modelyard.serving", folder / "bundle.json", *options)
        if label.is_throwaway:
            command = ["nice", *command]  # a throwaway copy gives way to real traffic

        def waiting() -> None:
            reporter.progress("waiting for a free GPU", 0, None)
            if time.monotonic() > deadline:
                raise TransientError(
                    f"Too little GPU memory came free within {seconds:g} s. See what uses it with nvidia-smi, "
                    "or wait longer with serving.ready_seconds in the settings."
                )

        with _claim(label, bundle, folder, waiting, reporter) as gpus:
            Process.start(
                command,
                folder / "process.json",
                folder / "endpoint.log",
                environment=gpus.environment,
                descriptors=gpus.descriptors,
            )

    def _wait_until_ready(self, label: Label, seconds: float, reporter: Reporter) -> str:
        log, deadline = self._folder(label) / "endpoint.log", time.monotonic() + seconds
        while not (url := self.probe(label)):
            if not self.is_running(label):
                kind = (
                    InputError if refusal_file(self._folder(label) / "address").exists() else TransientError
                )
                raise kind(f"The endpoint ended before it was ready. Its last lines:\n{last_lines(log)}")
            if time.monotonic() > deadline:
                raise TransientError(
                    f"The endpoint was not ready within {seconds:g} s. If the model is only slow to load, raise "
                    f"serving.ready_seconds in the settings. Its last lines:\n{last_lines(log)}"
                )
            reporter.pulse()
            time.sleep(0.05)
        return url


def _claim(
    label: Label, bundle: Bundle, folder: Path, waiting: Callable[[], None], reporter: Reporter
) -> AbstractContextManager[Claim]:
    if not bundle.gpus:
        return nullcontext(ON_THE_CPU)
    if not (cards := visible_gpus()):
        return nullcontext(Claim())
    bundle = bundle.within(folder)
    checkpoint = Checkpoint.read(Path(bundle.checkpoint) / CHECKPOINT_FILE)
    if checkpoint.is_classifier:
        return nullcontext(ON_THE_CPU)
    if (warning := unused_gpu(checkpoint.engine, bundle.programs)) and not label.is_throwaway:
        reporter.warn(warning)
    need = endpoint_need(label, bundle, checkpoint, cards, engine_uses_gpu=not warning)
    return claim_gpus(need, waiting) if need else nullcontext(Claim())
