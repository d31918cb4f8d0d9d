"""Follows submissions to their end, with their log and a progress bar for each."""

import signal
import time
from typing import Any

import typer
from rich.progress import BarColumn, Progress, SpinnerColumn, TaskID, TextColumn

from modelyard.control.service import Service
from modelyard.core.reporting import figures_text
from orchestration.cli.output import console, print_json, print_status, print_statuses, printable, remark
from orchestration.logs import line_text

_STYLES = {"warning": "yellow", "error": "red", "done": "green"}
_POLL_SECONDS = 0.25  # each poll briefly takes a core from the trainer


def _watch(service: Service, ids: list[str], after: int = 0) -> None:
    """Show the log lines after `after`, and progress, on standard error until the submissions have ended."""
    screen = console(stderr=True)
    columns = (
        SpinnerColumn(),
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=24),
        TextColumn("{task.fields[detail]}", markup=False),
    )
    bars: dict[str, TaskID] = {}
    with Progress(
        *columns,
        console=screen,
        transient=True,
        disable=not screen.is_terminal,
        refresh_per_second=5,
        redirect_stdout=False,
    ) as progress:
        while True:
            news = service.progress(ids, after)
            for line in news.lines:
                after = line.id
                if line.level != "progress" or not screen.is_terminal:
                    text = f"{line.submission} {line_text(line)}" if len(ids) > 1 else line_text(line)
                    screen.print(printable(text), style=_STYLES.get(line.level), soft_wrap=True)
            if news.ended:
                return
            _update_bars(progress, bars, news.doing)
            time.sleep(_POLL_SECONDS * len(ids) ** 0.5)


def _update_bars(progress: Progress, bars: dict[str, TaskID], doing: dict[str, Any]) -> None:
    """Keep one bar for each submission. A new activity gets a new bar."""
    shown = set()
    for id, now in doing.items():
        if now is None and len(doing) > 1:
            continue
        title = f"{id} {now['stage']}: {now['activity']}" if now else id
        if title not in bars:
            bars[title] = progress.add_task(printable(title), total=now["total"] if now else None, detail="")
        if now and now["total"]:
            detail = f"{now['done']:,}/{now['total']:,} {figures_text(now['figures'])}"
            progress.update(bars[title], completed=now["done"], total=now["total"], detail=detail)
        shown.add(title)
    for title in set(bars) - shown:
        progress.remove_task(bars.pop(title))


def follow_to_end(service: Service, ids: list[str], after: int = 0) -> None:
    """Show launched submissions' progress, and their log after line `after`, until they end. Ctrl-C cancels them."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        remark(f"{', '.join(ids)}: {service.status(ids[0])['reason']}. Ctrl-C cancels.")
        _watch(service, ids, after)
    except KeyboardInterrupt:
        remark("Cancelling...")
        service.interrupt(ids)


def report(service: Service, ids: list[str], *, as_json: bool, as_list: bool = False) -> None:
    """Print the submissions' statuses, and exit with the highest of their exit codes."""
    views = list(map(service.status, ids))
    if as_json:
        print_json(views if as_list else views[0])
    elif as_list:
        figure = "held_out_accuracy"
        shown: list[Any] = [{**view, figure: view["figures"].get(figure)} for view in views]
        print_statuses(shown, figure if any(figure in view["figures"] for view in views) else None)
    else:
        print_status(views[0])
    raise typer.Exit(max(view["exit_code"] for view in views))
