"""Stand-ins for what cannot run here, and for a worker's costly imports."""

import os
from pathlib import Path

from modelyard.backends.interfaces import WorkRequest
from tests.backends.contexts import new_key

# The `measure` task imports this in place of torch. It runs in the job's folder, and ends when told to.
_TORCH = """
import os, pathlib, subprocess, time
from dagster_pipes import PipesContext

pipes = PipesContext.get()
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
facts = {"pids": [os.getpid(), child.pid], "folder": os.getcwd(), "environment": dict(os.environ)}
pipes.report_custom_message({"facts": facts})
while not os.path.exists("finish"):
    time.sleep(0.05)
child.kill()
pipes.log.info("finishing")
for name in ("first.bin", "deep/second.bin"):
    pathlib.Path("output", name).parent.mkdir(exist_ok=True)
    pathlib.Path("output", name).write_bytes(name.encode() * 200_000)
pipes.report_custom_message({"outcome": {"summary": {"pid": os.getpid()}, "fault": None, "message": ""}})
os._exit(0)
"""


def write_program(path: Path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def with_gpus(folder, *used_megabytes, megabytes=81559, capabilities=None, driver="580.95.05"):
    """The environment in which `nvidia-smi` lists that many."""
    rows = "\n".join(
        f"{index}, GPU-{index}abc, NVIDIA H100, {megabytes}, {used}, {(capabilities or {}).get(index, 9.0)}, {driver}"
        for index, used in enumerate(used_megabytes)
    )
    write_program(folder / "bin" / "nvidia-smi", f"echo '{rows}'")
    return {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}", "XDG_CACHE_HOME": str(folder)}


def with_puppets(folder):
    """The environment in which the worker of a `puppet_work` waits for a file named `finish`."""
    (folder / "puppet").mkdir(exist_ok=True)
    (folder / "puppet" / "torch.py").write_text(_TORCH)
    return {"PYTHONPATH": str(folder / "puppet")}


def puppet_work(**inputs):
    return WorkRequest(new_key("adapter"), "measure", {}, inputs)
