"""The commands for what users said: logged requests, corrections, votes and the leaderboard."""

import csv
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from modelyard.chat.pictures import shown_text
from modelyard.core.errors import InputError
from modelyard.core.redaction import not_a_formula
from modelyard.registry.records import Source
from orchestration.cli.output import JsonFlag, print_json, print_table, remark, say
from orchestration.connection.choosing import connect

if TYPE_CHECKING:
    from modelyard.arena.leaderboard import Row
    from modelyard.control.feedback import LoggedRequest

commands = typer.Typer()

_ROWS_SHOWN = 50
_ModelLabelled = Annotated[
    bool, typer.Option("--model-labelled", help="Votes cast by a model, which are kept apart from people's.")
]


# Logged requests and corrections.


@commands.command()
def requests(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A submission, an alias or an arena.")
    ] = None,
    since: Annotated[
        str | None, typer.Option(help="Only from a date such as 2026-01-31, or the last 30m, 12h or 2w.")
    ] = None,
    before: Annotated[
        str | None, typer.Option(help="Only before such a time, or before the request with this id.")
    ] = None,
    search: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="Only those with this in a message, the user or the error."),
    ] = None,
    outcome: Annotated[
        Literal["answered", "refused", "failed", "abandoned", "audit"] | None,
        typer.Option(help="Only requests that ended this way."),
    ] = None,
    thumb: Annotated[Literal["up", "down"] | None, typer.Option(help="Only replies with this thumb.")] = None,
    proposed: Annotated[
        bool, typer.Option("--proposed", help="Only replies whose correction waits for an admin.")
    ] = False,
    disagreed: Annotated[
        bool, typer.Option("--disagreed", help="Only replies from which a model on trial differed.")
    ] = False,
    limit: Annotated[
        int | None,
        typer.Option(min=1, help=f"The most to list. Left out, {_ROWS_SHOWN}, or all with --json."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the logged requests and their replies, newest first."""
    from modelyard.control.service import ALL

    limit = min(limit or (ALL if as_json else _ROWS_SHOWN), ALL - 1)
    found = connect().requests(model, since, thumb, limit + 1, proposed, before, search, outcome, disagreed)
    found, has_more = found[:limit], len(found) > limit
    if as_json:
        print_json(found)
    elif not found:
        hint = " The gateway keeps requests if the setting gateway.log_requests_days is given."
        say("No correction is waiting." if proposed else f"There are none.{hint}")
    elif proposed:  # in full, since an admin accepts all of the text
        for each in found:
            say(f"{each['id']} ({each['model']})\nasked: {_asked(each)}")
            say(f"reply: {each['reply']}\nproposal: {each['proposal']}\n")
        say("Decide with `modelyard correct REPLY_ID --accept` or `--reject`.")
    else:
        optional = ("user", "error", "thumb", "comment", "correction", "proposal")
        columns = ["reply", *(name for name in optional if any(each.get(name) for each in found))]
        rows = (
            [
                *(each["id"], each["at"], each["model"], each["outcome"]),
                *map(_short, [_asked(each), *map(each.get, columns)]),
            ]
            for each in found
        )
        print_table(["id", "at", "model", "outcome", "asked", *columns], rows)
    if has_more and not as_json:
        say(f"These are the newest {limit}. For the next, add --before {found[-1]['id']}.")


@commands.command()
def correct(
    reply_id: Annotated[
        str | None,
        typer.Argument(metavar="[REPLY_ID]", help="The `id` of a completion, or of a suspect row."),
    ] = None,
    text: Annotated[
        str | None,
        typer.Argument(
            metavar="[TEXT]",
            help='The reply that should have been given. A call is {"name": ..., "arguments": {...}}.',
        ),
    ] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--file",
            metavar="FILE",
            help="Many corrections: a table with `id` and `correction`, such as an edited list of suspects.",
        ),
    ] = None,
    accept: Annotated[bool, typer.Option("--accept", help="Accept the proposed correction.")] = False,
    reject: Annotated[bool, typer.Option("--reject", help="Reject the proposed correction.")] = False,
    withdraw: Annotated[bool, typer.Option("--withdraw", help="Take the reply's correction back.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Correct logged replies, or the rows of a dataset. Training then uses the corrections instead."""
    if (text is not None) + accept + reject + withdraw + bool(file) != 1 or bool(reply_id) == bool(file):
        raise InputError("Give one of TEXT, --accept, --reject and --withdraw after an id, or --file alone.")
    if not reply_id:
        _correct_from(Path(str(file)), as_json)
        return
    if text is not None:
        result = connect().correct(reply_id, text)
    elif withdraw:
        result = connect().withdraw_correction(reply_id)
    else:
        result = connect().review_proposal(reply_id, "accept" if accept else "reject")
    if as_json:
        print_json(result)
    elif reject or withdraw:
        say("Rejected the proposal." if reject else "Withdrew the correction.")
    else:
        say(
            "Corrected the row."
            if reply_id.startswith("row-")
            else f"Corrected the reply of {result['model']}."
        )


def _correct_from(file: Path, as_json: bool) -> None:
    from modelyard.control.feedback import read_sheet

    done = connect().correct_all(read_sheet(file), str(file))
    if as_json:
        print_json(done.model_dump())
        return
    say(f"Corrected {done.requests + done.rows:,}, and left {done.unchanged:,} as they were.")
    if done.rows:
        say(
            "Your dataset's file is not changed. Training applies the corrections, as `dataset convert` shows."
        )


def _asked(request: "LoggedRequest") -> object:
    last = request["messages"][-1]
    return shown_text(last) or last.get("content")


def _short(text: object) -> str | None:
    return None if text is None else textwrap.shorten(str(text), 80, placeholder="…")


# Votes and the leaderboard.


_votes = typer.Typer(help="Bring in votes that were cast elsewhere.", no_args_is_help=True)
commands.add_typer(_votes, name="votes")


@_votes.command("import")
def import_votes(
    file: Annotated[Path, typer.Argument(help="CSV or JSON Lines: model_a/left, model_b/right and winner.")],
    arena: Annotated[str, typer.Option(help="The arena that they count in. It need not exist yet.")],
    model_labelled: _ModelLabelled = False,
    all_new: Annotated[
        bool, typer.Option("--all-new", help="These are new votes, even where a row equals an earlier one.")
    ] = False,
    skip_repeats: Annotated[
        bool, typer.Option("--skip-repeats", help="Leave out each row that equals an earlier one.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Import a file of votes. Either all are imported or none is, and no vote is imported twice."""
    from modelyard.arena import imports
    from modelyard.installation.yard import Yard

    source: Source = "model" if model_labelled else "people"
    summary = imports.import_votes(
        Yard().votes, file, arena, source=source, all_new=all_new, skip_repeats=skip_repeats
    )
    for note in summary.notes:
        remark(note)
    if as_json:
        print_json(summary.model_dump())
    elif not summary.imported:
        say(f"The votes in {file} are in '{arena}' already. Nothing was added.")
    else:
        votes = f"{summary.imported:,} vote{'s' * (summary.imported != 1)}"
        say(f"Imported {votes} on {summary.models:,} models into '{arena}'.")
        if summary.already_imported:
            say(f"Left out {summary.already_imported:,} that the arena had already.")
        if summary.over_cap:
            say(f"Stored but not counted, because they exceed the arena's voter cap: {summary.over_cap:,}.")


@commands.command()
def leaderboard(
    arena: Annotated[str | None, typer.Option(help="By default, all arenas and deployed models.")] = None,
    model_labelled: _ModelLabelled = False,
    as_json: JsonFlag = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Rank the models by their votes, best first."""
    from modelyard.arena.leaderboard import Row

    if as_json and as_csv:
        raise InputError("Give --json or --csv, not both.")
    service = connect()
    rows = service.leaderboard(arena, "model" if model_labelled else "people")
    if as_json:
        print_json([row.model_dump() for row in rows])
    elif as_csv:
        print(",".join(Row.model_fields))
        writer = csv.writer(sys.stdout, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
        writer.writerows([not_a_formula(cell) for _, cell in row] for row in rows)
    else:
        _print_tables(rows, ", by model-labelled votes" if model_labelled else "")
        if not any(row.battles for row in rows):
            if not model_labelled and any(row.battles for row in service.leaderboard(arena, "model")):
                remark("There are only model-labelled votes so far. See them with --model-labelled.")
            else:
                remark("No votes yet. Vote on the gateway's page, or run `modelyard votes import`.")


def _print_tables(rows: Sequence["Row"], qualifier: str) -> None:
    for index, arena in enumerate(dict.fromkeys(row.arena for row in rows)):
        say("\n" * (index > 0) + (f"Arena '{arena}'{qualifier}" if arena else "In no arena"))
        cells = [_cells(row) for row in rows if row.arena == arena]
        # Imported models have no scores or status, and a terminal has no room for empty columns.
        header = [name for name in cells[0] if any(row[name] is not None for row in cells)]
        print_table(header, ([row[name] for name in header] for row in cells))


def _cells(row: "Row") -> dict[str, object]:
    return {
        "#": row.rank,
        "model": row.id,
        "rating": f"{row.rating:.0f}" if row.battles else None,
        "95% interval": f"{row.rating_low:.0f} to {row.rating_high:.0f}" if row.battles else None,
        "battles": f"{row.battles:,}",
        "won": None if row.win_ratio is None else f"{row.win_ratio:.0%}",
        "thumbs": f"+{row.thumbs_up} -{row.thumbs_down}" if row.thumbs_up or row.thumbs_down else None,
        "safety": None if row.safety is None else f"{row.safety:.2f}",
        "req/s": None if row.throughput is None else f"{row.throughput:.2f}",
        "size": None if row.size_bytes is None else f"{row.size_bytes / 1e6:,.1f} MB",
        "status": row.status,
    }
