"""The worker's entry point: `python -P -m modelyard.backends.worker ASSIGNMENT.json`.

With `--spare PIPE` it starts as a spare worker, which imports its libraries and then waits for a job on that pipe.
"""

import json
import os
import select
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from modelyard.backends.worker.execution import report_and_exit, work
from modelyard.core.libraries import import_peft
from modelyard.core.supervisor import end_after
from modelyard.core.worker_protocol import Assignment

# A spare exits after this long. In a longer training run, its memory matters more than the seconds that it saves.
_SPARE_WAIT_SECONDS = 600


def _stand_by(pipe: int) -> Path:
    """Import the gate's libraries, wait for a job on `pipe`, and return the path of that job's assignment."""
    os.chdir("..")  # the trainer's folder is about to be deleted
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(_read_or_exit, pipe)
        import_peft("modelyard.checkpoints.gate", "modelyard.checkpoints.loading")
    folder, environment = json.loads(job.result())
    os.chdir(folder)
    os.environ.update(environment)
    for descriptor, name in ((1, "messages.jsonl"), (2, "worker.log")):
        with Path(name).open("ab") as file:
            os.dup2(file.fileno(), descriptor)
    return Path(folder, "assignment.json")


def _read_or_exit(pipe: int) -> bytes:
    with os.fdopen(pipe, "rb") as file:
        if select.select([file], [], [], _SPARE_WAIT_SECONDS)[0] and (job := file.read()):
            return job
    os._exit(0)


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
    file = _stand_by(int(sys.argv[2])) if sys.argv[1] == "--spare" else Path(sys.argv[1])
    assignment = Assignment.read(file)
    if seconds := assignment.abandon_seconds:
        end_after(partial(_wait_until_abandoned, file, seconds))
    if assignment.parent_pid:
        end_after(partial(_wait_until_orphaned, assignment.parent_pid))
    report_and_exit(partial(work, assignment))


if __name__ == "__main__":
    main()
