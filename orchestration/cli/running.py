"""Follows submissions to their end, for the commands that start work."""

import signal

import typer

from modelyard.control.service import Service
from orchestration.cli.output import print_json, remark
from orchestration.cli.statuses import print_status, print_statuses
from orchestration.cli.watch import watch


def see_through(service: Service, ids: list[str], after: int = 0) -> None:
    """Show the progress of launched submissions, and their log after that line, until they end. Ctrl-C cancels."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        remark(f"{', '.join(ids)}: {service.status(ids[0])['reason']}. Ctrl-C cancels.")
        watch(service, ids, after)
    except KeyboardInterrupt:
        remark("Cancelling...")
        service.interrupt(ids)


def report(service: Service, ids: list[str], *, as_json: bool, as_list: bool = False) -> None:
    """Print their statuses, and exit with the code of the worst."""
    views = list(map(service.status, ids))
    if as_json:
        print_json(views if as_list else views[0])
    elif as_list:
        print_statuses(views)
    else:
        print_status(views[0])
    raise typer.Exit(max(view["exit_code"] for view in views))
