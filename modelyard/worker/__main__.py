"""The worker's entry point: `python -P -m modelyard.worker ASSIGNMENT.json`."""

import os
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from modelyard.core.supervisor import end_after
from modelyard.core.worker_protocol import Assignment
from modelyard.worker.execution import report_and_exit, work
from modelyard.worker.standby import stand_by


def _wait_until_orphaned(parent_pid: int) -> None:
    while os.getppid() == parent_pid:
        time.sleep(0.3)


def _wait_until_abandoned(file: Path, seconds: float) -> None:
    touched, seen_at = None, time.monotonic()  # a file server's clock may differ from ours
    with suppress(FileNotFoundError):
        while time.monotonic() - seen_at < seconds:
            time.sleep(seconds / 10)
            if touched != (touched := file.stat().st_mtime_ns):
                seen_at = time.monotonic()
    print(f"No run watched this worker for {seconds:g} s, so it ended.", file=sys.stderr, flush=True)


def main() -> None:
    file = stand_by(int(sys.argv[2])) if sys.argv[1] == "--spare" else Path(sys.argv[1])
    assignment = Assignment.read(file)
    if seconds := assignment.abandon_seconds:
        end_after(partial(_wait_until_abandoned, file, seconds))
    if assignment.parent_pid:
        end_after(partial(_wait_until_orphaned, assignment.parent_pid))
    report_and_exit(partial(work, assignment))


if __name__ == "__main__":
    main()
