"""`promote`, `rollback`, `unpromote`, `aliases` and `report`."""

from dataclasses import asdict
from typing import Annotated

import typer

from modelyard.core.errors import NotFoundError
from modelyard.registry.records import Alias
from orchestration.cli.context import Reason, SubmissionId
from orchestration.cli.output import JsonFlag, print_json, print_table, say
from orchestration.connection.choosing import connect

commands = typer.Typer()
_Name = Annotated[str, typer.Argument(metavar="NAME", help="The alias, which is the spec's name.")]


@commands.command()
def promote(
    id: SubmissionId,
    canary: Annotated[
        float | None, typer.Option(metavar="PERCENT", help="First give it only this share.")
    ] = None,
    shadow: Annotated[
        bool,
        typer.Option("--shadow", help="Only send it a copy of each request. Its replies reach no client."),
    ] = False,
    reason: Reason = "",
    as_json: JsonFlag = False,
) -> None:
    """Point the alias, which is the spec's name, at this version."""
    _print_alias(connect().promote(id, reason, canary, shadow), as_json)


@commands.command()
def rollback(name: _Name, reason: Reason = "", as_json: JsonFlag = False) -> None:
    """End an alias's canary or shadow, or else take it one version further back."""
    service = connect()
    alias = service.rollback(name, reason)
    if not alias.rejected and not as_json:
        say(f"The trial of {service.alias_history(name)[-1].submission} is over.")
    _print_alias(alias, as_json)


@commands.command()
def unpromote(name: _Name, as_json: JsonFlag = False) -> None:
    """Remove an alias, so that its model can be retired."""
    connect().unpromote(name)
    if as_json:
        print_json({"name": name, "current": None})
    else:
        say(f"'{name}' no longer points at any version.")


@commands.command()
def aliases(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Show this alias's history.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """List the aliases, or who promoted what."""
    from modelyard.control.views import timestamp

    if name is None:
        columns = ["name", "current", "previous", "canary", "shadow", "fallback"]
        rows = list(map(asdict, connect().aliases()))
    else:
        columns = ["at", "action", "submission", "actor", "reason"]
        rows = [asdict(move) | {"at": timestamp(move.at)} for move in connect().alias_history(name)]
        if not rows:
            raise NotFoundError(
                f"No version of '{name}' was ever promoted. `modelyard aliases` lists those that were."
            )
    if as_json:
        print_json(rows)
    else:
        print_table(columns, ([row[column] for column in columns] for row in rows))


@commands.command()
def report(name: _Name, as_json: JsonFlag = False) -> None:
    """Show how an alias's canary or latest shadow is doing, and where the shadow disagrees."""
    found = connect().report(name)
    if as_json:
        print_json(found)
        return
    disagreements = found.pop("disagreements", [])
    for figure, value in found.items():
        if value is not None:
            say(f"{figure.replace('_', ' ')}: {f'{value:.3f}' if isinstance(value, float) else value}")
    if disagreements:
        say("\nThe latest disagreements. Only those in the request log have their text.")
        print_table(list(disagreements[0]), (list(row.values()) for row in disagreements))


def _print_alias(alias: Alias, as_json: bool) -> None:
    points = f"'{alias.name}' points at {alias.current}"
    if alias.rejected:
        points += f" again, rolled back from {alias.rejected}"
    if as_json:
        print_json(asdict(alias))
    elif alias.canary:
        say(f"{points}, and sends {alias.canary_percent:g}% to {alias.canary}.")
    elif alias.shadow:
        say(
            f"{points}, and copies each request to {alias.shadow}. `modelyard report {alias.name}` compares them."
        )
    elif alias.previous:
        say(f"{points}. `modelyard rollback {alias.name}` returns to {alias.previous}.")
    else:
        say(f"{points}.")
