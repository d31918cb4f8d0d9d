"""`python -m tests.cluster.kubernetes.sandbox FOLDER` runs the node in namespaces and cgroups of its own.

It has no route out. It ends when its standard input closes, so even a killed test run leaves nothing.
"""

import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
NAMESPACES = ["--cgroup", "--ipc", "--mount", "--net", "--pid", "--uts", "--fork", "--mount-proc"]


def hierarchies():
    """Each cgroup v1 hierarchy's controllers, with this process's group in it."""
    rows = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {
        controllers: CGROUPS / controllers.removeprefix("name=") / group.lstrip("/")
        for _, controllers, group in rows
        if controllers
    }


def obstacle():
    """Why this machine cannot run the node, if it cannot."""
    if sys.platform != "linux" or os.geteuid() != 0:
        return "it needs root on Linux"
    if "memory" not in hierarchies() or not all(os.access(each, os.W_OK) for each in hierarchies().values()):
        return "it needs a writable cgroup v1"
    if subprocess.run(["unshare", *NAMESPACES, "true"], capture_output=True).returncode:
        return "it may not make namespaces"
    return None


def main(folder):
    # Below the caller's own groups, so that pods stay under the caller's limits.
    groups = [parent / folder.name for parent in hierarchies().values()]

    def join():
        for group in groups:
            (group / "cgroup.procs").write_text("0")

    try:
        for group in groups:
            group.mkdir()
            for name in ("cpuset.cpus", "cpuset.mems"):
                if (group / name).exists():
                    (group / name).write_text((group.parent / name).read_text())
        node = [sys.executable, "-m", "tests.cluster.kubernetes.node", folder]
        subprocess.run(["unshare", *NAMESPACES, "--kill-child", *node], preexec_fn=join)
    finally:
        _remove(groups)
        shutil.rmtree(folder)


def _remove(groups):
    deadline = time.monotonic() + 30
    while (left := [group for group in groups if group.exists()]) and time.monotonic() < deadline:
        for path in (path for group in left for path, _, _ in os.walk(group, topdown=False)):
            with suppress(OSError):  # its last process is still ending
                Path(path).rmdir()
        time.sleep(0.1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
