"""`forget` and `delete`: the commands that cannot be undone."""

import sys
from dataclasses import asdict
from functools import partial
from typing import Annotated

import typer

from modelyard.core.errors import CancelledError, InputError
from modelyard.core.phrase import Phrase
from orchestration.cli.context import SubmissionId
from orchestration.cli.output import JsonFlag, TerminalReporter, print_json, remark, say
from orchestration.connection.choosing import connect
from orchestration.connection.opening import open_yard

commands = typer.Typer()
_Yes = Annotated[bool, typer.Option("--yes", help="Do not ask.")]


@commands.command()
def forget(
    text: Annotated[
        str,
        typer.Argument(
            metavar="TEXT", help="Such as an email address, in any case. `-` reads it from standard input."
        ),
    ],
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Only say what holds it, and who learned it.")
    ] = False,
    yes: _Yes = False,
    as_json: JsonFlag = False,
) -> None:
    """Erase the rows that hold a text, and retrain the live models that learned from them."""
    from modelyard.control import forgetting
    from orchestration.cli.running import see_through
    from orchestration.connection.local import Local
    from orchestration.erasure import erase_from_history

    yard, phrase = open_yard(), Phrase(sys.stdin.read() if text == "-" else text)
    traces, local, tell = forgetting.find_traces(yard, phrase), Local(yard), remark if as_json else say
    counts, ids = traces.datasets | traces.tables, [each.id for each in traces.models]
    obstacles, unreached = forgetting.obstacles(yard, traces, phrase), forgetting.out_of_reach(yard, traces)
    result = {
        "rows": sum(count.matching for count in counts.values()),
        "places": {
            "datasets": sum(count.matching for count in traces.datasets.values()),
            **{table: count.matching for table, count in traces.tables.items()},
        },
        "counts": {place: count._asdict() for place, count in counts.items()},
        "models": ids,
        "obstacles": obstacles,
        "out_of_reach": unreached,
    }
    places = [f"{found:,} of {total:,} in {place}" for place, (found, total) in counts.items() if found]
    tell("\n  ".join(["Rows that hold it:", *places]) if places else "Rows that hold it: none.")
    tell(f"Models that learned from them: {', '.join(ids) or 'none'}.")
    if traces.retrained:
        tell(f"To be trained again, as new versions: {', '.join(traces.retrained)}.")
    if obstacles:
        advice = (
            "Nothing was changed. Give a more exact text, or first tear such a model down to go without it."
        )
        if not dry_run:
            raise InputError("\n".join([*obstacles, advice]))
        tell("\n".join([*obstacles, advice]))
    if not dry_run:
        what = "these rows, those models' weights and " if ids else "these rows and " if places else ""
        _confirm(f"Erase {what}every quotation of it in logs, reports and Dagster's history?", yes)
        result["successors"] = forgetting.forget(
            yard,
            phrase,
            local.actor,
            build=lambda new: see_through(local, local.launch([new])),
            erase_history=partial(erase_from_history, yard, phrase),
            reporter=TerminalReporter(),
        )
        result["left"] = left = list(map(str, forgetting.files_holding(yard, phrase)))
        tell(f"It is still in: {', '.join(left)}." if left else "No file in the home holds it now.")
    tell("\n  ".join(["Out of reach:", *unreached]))
    if as_json:
        print_json(result)
    raise typer.Exit(int(bool(result.get("left"))))


@commands.command()
def delete(id: SubmissionId, yes: _Yes = False, as_json: JsonFlag = False) -> None:
    """Remove a submission for good, with the files that only it holds."""
    service = connect()
    _confirm(f"{id} is {service.status(id)['status']}. Delete it, with its adapter and its log?", yes)
    freed = service.delete(id)
    if as_json:
        print_json(asdict(freed))
    else:
        say(f"Deleted {id}, and freed {freed.bytes / 1e6:,.1f} MB.")


def _confirm(question: str, is_given: bool) -> None:
    if is_given:
        return
    if not sys.stdin.isatty():
        raise InputError("This cannot be undone, and there is no terminal to ask. Pass --yes.")
    if not typer.confirm(question, err=True):
        raise CancelledError("Nothing was changed.")
