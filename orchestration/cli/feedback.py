"""`requests` and `correct`: what production asked, and what it should have been told."""

import textwrap
from typing import Annotated, Literal

import typer

from modelyard.core.errors import InputError
from orchestration.cli.output import JsonFlag, print_json, print_table, say
from orchestration.connection.choosing import connect

commands = typer.Typer()
_ROWS_SHOWN = 50


@commands.command()
def requests(
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="A submission, an alias or an arena.")
    ] = None,
    since: Annotated[str | None, typer.Option(help="Only the last 30m, 12h, 1d or the like.")] = None,
    thumb: Annotated[Literal["up", "down"] | None, typer.Option(help="Only replies with this thumb.")] = None,
    proposed: Annotated[
        bool, typer.Option("--proposed", help="Only replies whose correction waits for an admin.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """List the logged requests and their replies, newest first."""
    from modelyard.control.service import ALL

    limit = ALL if as_json else _ROWS_SHOWN + 1
    found = connect().requests(model, since, thumb, limit, proposed)
    if as_json:
        print_json(found)
    elif not found:
        hint = " The gateway keeps requests if the setting gateway.log_requests_days is given."
        say("No correction is waiting." if proposed else f"There are none.{hint}")
    elif proposed:  # in full, since an admin accepts all of the text
        for each in found[:_ROWS_SHOWN]:
            say(f"{each['id']} ({each['model']})\nasked: {each['messages'][-1].get('content')}")
            say(f"reply: {each['reply']}\nproposal: {each['proposal']}\n")
        say("Decide with `modelyard correct REPLY_ID --accept` or `--reject`.")
    else:
        texts = ["reply", "thumb", "comment", "correction", "proposal"]
        rows = (
            [
                each["id"],
                each["model"],
                *map(_short, [each["messages"][-1].get("content"), *map(each.get, texts)]),
            ]
            for each in found[:_ROWS_SHOWN]
        )
        print_table(["id", "model", "asked", *texts], rows)
    if len(found) == limit:
        say(f"These are the newest {_ROWS_SHOWN}. --json lists all.")


@commands.command()
def correct(
    reply_id: Annotated[str, typer.Argument(metavar="REPLY_ID", help="The `id` of a completion.")],
    text: Annotated[
        str | None,
        typer.Argument(
            metavar="[TEXT]",
            help='The reply that should have been given. A call is {"name": ..., "arguments": {...}}.',
        ),
    ] = None,
    accept: Annotated[bool, typer.Option("--accept", help="Accept the proposed correction.")] = False,
    reject: Annotated[bool, typer.Option("--reject", help="Reject the proposed correction.")] = False,
    withdraw: Annotated[bool, typer.Option("--withdraw", help="Take the reply's correction back.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Correct a logged reply. Training on `requests://` takes the correction in its place."""
    if (text is not None) + accept + reject + withdraw != 1:
        raise InputError("Give one of TEXT, --accept, --reject and --withdraw.")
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
        say(f"Corrected the reply of {result['model']}.")


def _short(text: object) -> str | None:
    return None if text is None else textwrap.shorten(str(text), 80, placeholder="…")
