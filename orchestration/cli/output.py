"""What the commands share: their common arguments, and how they print.

Results go to standard output, and everything else goes to standard error.
"""

import json
import sys
import textwrap
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

from modelyard.core.reporting import LineReporter, Reporter, progress_text

if TYPE_CHECKING:
    from rich.console import Console

    from modelyard.control.views import FullStatusView, StatusView, Timing


SubmissionId = Annotated[str, typer.Argument(metavar="ID", help="A submission, such as support-bot-v3.")]
ModelName = Annotated[str, typer.Argument(metavar="MODEL", help="A submission, an alias or an arena.")]
Reason = Annotated[str, typer.Option(help="Why, for the history.")]
NoWait = Annotated[bool, typer.Option("--no-wait", help="Return at once, and let it run in the background.")]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]

# Users' text must not be able to move the cursor or retitle the terminal.
_CONTROL_CHARACTERS = {code: "\ufffd" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}
# Folding cells to the terminal's width takes half a second for each thousand rows.
_MAX_FOLDED_ROWS = 200


def printable(text: str) -> str:
    return text.replace("\r\n", "\n").translate(_CONTROL_CHARACTERS)


def console(*, stderr: bool = False) -> "Console":
    from rich.console import Console

    piped = not (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=200 if piped else None)


def say(text: str = "") -> None:
    print(printable(text), flush=True)


def remark(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


class TerminalReporter(Reporter):
    def info(self, message: str) -> None:
        remark(message)

    def warn(self, message: str) -> None:
        remark(f"warning: {message}")


class Spinner(LineReporter):
    """Shows progress as a spinner on a terminal, and otherwise as a line now and then."""

    def __init__(self, activity: str) -> None:
        super().__init__(remark)
        self._status = console(stderr=True).status(activity)

    def __enter__(self) -> Reporter:
        self._status.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._status.stop()

    def progress(self, activity: str, done: int, total: int | None, **figures: float) -> None:
        if sys.stderr.isatty():
            self._status.update(progress_text(activity, done, total, figures))
        else:
            super().progress(activity, done, total, **figures)


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2, allow_nan=False), flush=True)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    cells = [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    if len(cells) > _MAX_FOLDED_ROWS:
        _print_unfolded([header, *cells])
        return
    from rich.table import Column, Table

    table = Table(*(Column(name, overflow="fold") for name in header), box=None, pad_edge=False)
    for row in cells:
        table.add_row(*row)
    console().print(table)


def _print_unfolded(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), flush=True)


# Statuses, for people to read.


def print_status(view: "FullStatusView") -> None:
    now = view["progress"]
    facts: dict[str, Any] = {
        "reason": view["reason"],
        "since then": view["alias_news"],
        "url": view["url"] or ("none: asleep until the next request" if view["asleep"] else None),
        "description": view["description"],
        "tags": ", ".join(view["tags"]),
        "alias": view["alias"],
        "arena": view["arena"],
        "no traffic until": _awaited(view),
        "now": now
        and f"{now['stage']}: {progress_text(now['activity'], now['done'], now['total'], now['figures'])}",
        "stages": ", ".join(map(_stage_text, view["stages"])),
        **{name.replace("_", " "): cell(value) for name, value in view["figures"].items()},
    }
    say(f"{view['id']} is {_status_text(view)}")
    width = max((len(name) for name, value in facts.items() if value), default=0) + 4
    for name, value in facts.items():
        if value:
            say(f"  {name}".ljust(width) + textwrap.indent(value, " " * width).lstrip())


def print_statuses(views: Sequence["StatusView"], figure: str | None = None) -> None:
    rows = [
        {
            "id": view["id"],
            "status": _status_text(view),
            **({figure: cell(view.get(figure))} if figure else {}),
            "alias": view["alias"],
            "tags": ", ".join(view["tags"]) or None,
            "arena": view["arena"],
            "url": view["url"],
            "reason": f"No traffic until {_awaited(view)}."
            if view["awaiting"] and view["status"] == "deployed"
            else textwrap.shorten(view["reason"], 70, placeholder="…"),
        }
        for view in views
    ]
    header = [name for name in rows[0] if name not in ("alias", "tags") or any(row[name] for row in rows)]
    print_table(header, ([row[name] for name in header] for row in rows))


def cell(value: object) -> str | None:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return None if value is None else str(value)


def _status_text(view: "StatusView") -> str:
    return f"{view['status']} (pinned)" if view["pinned"] else view["status"]


def _awaited(view: "StatusView") -> str:
    return " and ".join(f"{asset} passes" for asset in view["awaiting"])


def _stage_text(stage: "Timing") -> str:
    return f"{stage['name']} " + ("(cached)" if stage["cached"] else f"{stage['seconds']:.1f} s")
