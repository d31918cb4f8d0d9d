"""What an installation costs while nothing happens: `python -m benchmarks.idle [SECONDS [SETTLING_SECONDS]]`.

`modelyard up`, a team's own Dagster with modelyard's definitions, and an empty Dagster are measured side by side, by
CPU time and by the bytes that their processes send to storage. It needs Linux.
"""

import os
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import psutil
import yaml

from modelyard.core.home import Home
from modelyard.core.processes import Process, python_module
from modelyard.installation.yard import Yard
from orchestration.services import NAMES, Services

SETTLING_SECONDS = 150
"""Long enough for a new home's first leaderboard, and for the ticks that follow it."""
EMPTY = "import dagster as dg\n\ndefs = dg.Definitions()\n"
HOST = """
from pathlib import Path

import dagster as dg

from modelyard import build_definitions

defs = dg.Definitions.merge(
    dg.Definitions([dg.AssetSpec("chats")]),
    build_definitions(Path(__file__).with_name("home"), "ml", {"chats": "chats"}),
)
"""


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def start_modelyard(folder: Path, stack: ExitStack) -> dict[str, int]:
    yard = Yard(Home(folder))
    services = Services(yard)
    stack.callback(services.stop, keep_endpoints=False)
    services.start()
    records = {name: Process.read(folder / "services" / name / "process.json") for name in NAMES}
    return {name: process.pid for name, process in records.items()}


def start_dagster(folder: Path, definitions: str, stack: ExitStack) -> dict[str, int]:
    """The same three Dagster processes, with Dagster's default settings."""
    folder.mkdir()
    port, workspace = free_port(), folder / "workspace.yaml"
    (folder / "defs.py").write_text(definitions)
    (folder / "dagster.yaml").write_text("telemetry: {enabled: false}\n")
    workspace.write_text(
        yaml.safe_dump({"load_from": [{"grpc_server": {"host": "127.0.0.1", "port": port}}]})
    )
    commands = {
        "code": python_module(
            "dagster", "api", "grpc", "-f", folder / "defs.py", "-h", "127.0.0.1", "-p", port
        ),
        "daemon": [str(Path(sys.executable).with_name("dagster-daemon")), "run", "-w", str(workspace)],
        "ui": python_module("dagster_webserver", "-w", workspace, "-h", "127.0.0.1", "-p", free_port()),
    }
    pids = {}
    for name, command in commands.items():
        log, environment = folder / f"{name}.log", {"DAGSTER_HOME": str(folder)}
        process = Process.start(command, folder / f"{name}.json", log, environment=environment)
        stack.callback(process.stop, 3)
        pids[name] = process.pid
        # The next needs this one's port, or its tables.
        while not any(sign in log.read_text() for sign in ("Started", "daemons", "Serving")):
            assert process.is_running(), log.read_text()
            time.sleep(0.5)
    return pids


def usage(pids: dict[str, int]) -> Counter[tuple[str, str]]:
    """Linux adds a child's figures to its parent's once it has ended, so short runs count too."""
    used: Counter[tuple[str, str]] = Counter()
    for name, pid in pids.items():
        parent = psutil.Process(pid)
        for process in (parent, *parent.children(recursive=True)):
            used[name, "cpu"] += sum(process.cpu_times()[:4])
            used[name, "bytes"] += process.io_counters().write_bytes
    return used


def report(title: str, pids: dict[str, int], used: Counter[tuple[str, str]], seconds: float) -> None:
    print(f"\n{title:24} % of a core   MB an hour")
    for label, names in (*((name, [name]) for name in pids), ("all", list(pids))):
        cpu, written = (sum(used[name, kind] for name in names) for kind in ("cpu", "bytes"))
        print(f"  {label:22} {100 * cpu / seconds:11.1f} {written / 1e6 * 3600 / seconds:12.1f}")


def main(seconds: float = 3600, settling_seconds: float = SETTLING_SECONDS) -> None:
    os.environ.pop("DAGSTER_HOME", None)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        subjects = {
            "modelyard up": start_modelyard(Path(folder, "home"), stack),
            "a host's deployment": start_dagster(Path(folder, "host"), HOST, stack),
            "an empty Dagster": start_dagster(Path(folder, "empty"), EMPTY, stack),
        }
        time.sleep(settling_seconds)
        before = {title: usage(pids) for title, pids in subjects.items()}
        time.sleep(seconds)
        for title, pids in subjects.items():
            report(title, pids, usage(pids) - before[title], seconds)


if __name__ == "__main__":
    main(*map(float, sys.argv[1:]))
