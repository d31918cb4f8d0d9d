"""A submission's log: its stages' messages, interleaved with its changes of status."""

import time
from collections.abc import Iterator
from datetime import datetime

from modelyard.control.service import Service
from modelyard.registry.records import LogLine


def line_text(line: LogLine) -> str:
    label = f"{line.level}: " if line.level in ("warning", "error") else ""
    return f"{line.stage}: {label}{line.message}"


def read_log(service: Service, id: str, *, follow: bool) -> Iterator[str]:
    """The log's lines. With `follow` they keep coming until its run, and a runner's scoring, have ended."""
    last_line = last_change = 0
    while True:
        # Check this first, so that the last lines are not missed.
        goes_on = follow and service.activity(id).running
        lines = service.logs(id, last_line)
        changes = [change for change in service.history(id) if change.id > last_change]
        entries = [(line.at, line_text(line)) for line in lines]
        entries += [(each.at, f"{each.status} ({each.actor}): {each.reason}") for each in changes]
        for at, text in sorted(entries):
            yield f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M:%S} {text}"
        if not goes_on:
            return
        last_line = lines[-1].id if lines else last_line
        last_change = changes[-1].id if changes else last_change
        time.sleep(0.2)
