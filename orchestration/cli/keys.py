"""`modelyard keys`: who may use the gateway."""

from dataclasses import asdict
from datetime import datetime
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from modelyard.core.home import Home
from orchestration.cli.output import JsonFlag, print_json, print_table, remark, say

if TYPE_CHECKING:
    from modelyard.registry.keys import Keys

commands = typer.Typer()
_keys = typer.Typer(help="Make, list, limit and revoke the gateway's API keys.", no_args_is_help=True)
commands.add_typer(_keys, name="keys")

_Name = Annotated[str, typer.Argument(help="The key's name. The history shows it for what the key did.")]
_MAX_RATE = 1_000_000


@_keys.command()
def create(
    name: _Name,
    role: Annotated[
        Literal["chat", "admin"], typer.Option(help="chat may chat and vote; admin may do everything.")
    ] = "chat",
    requests_per_minute: Annotated[
        int | None, typer.Option(min=1, max=_MAX_RATE, metavar="N", help="Answer 429 to any more.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a new key, this once. From the first key on, the gateway and the endpoints need one."""
    from modelyard.installation.deployments import closing_file
    from modelyard.registry.keys import Role

    keys = _open()
    first = not keys.all()
    secret = keys.create(name, Role(role), requests_per_minute)
    closing_file(Home.default()).touch()
    if as_json:
        print_json({"name": name, "role": role, "key": secret, "requests_per_minute": requests_per_minute})
    else:
        say(secret)
        remark(f"Keep this {role} key: it is not shown again. Send it as the API key of an OpenAI client.")
    if first:
        remark(
            "From now on the gateway asks every caller for a key, and endpoints answer only this installation."
        )


@_keys.command("list")
def list_keys(as_json: JsonFlag = False) -> None:
    """List the keys, without their secrets."""
    keys = _open().all()
    if as_json:
        print_json([asdict(key) for key in keys])
    elif keys:
        rows = [
            (
                k.name,
                k.role,
                f"...{k.ending}",
                k.requests_per_minute,
                _date(k.created_at),
                _date(k.revoked_at),
            )
            for k in keys
        ]
        print_table(("name", "role", "key", "per minute", "created", "revoked"), rows)
    else:
        remark("There are no keys, so the gateway is open to this machine and closed to all others.")


@_keys.command()
def limit(
    name: _Name,
    requests_per_minute: Annotated[
        int,
        typer.Argument(
            min=0, max=_MAX_RATE, help="The most that it may send in a minute. 0 removes the limit."
        ),
    ],
    as_json: JsonFlag = False,
) -> None:
    """Change a key's rate limit, at once."""
    _open().limit(name, requests_per_minute or None)
    if as_json:
        print_json({"name": name, "requests_per_minute": requests_per_minute or None})
    else:
        say(
            f"The requests of {name} are limited to {requests_per_minute:,} a minute."
            if requests_per_minute
            else f"{name} has no rate limit."
        )


@_keys.command()
def revoke(name: _Name, as_json: JsonFlag = False) -> None:
    """Stop a key from working, at once."""
    _open().revoke(name)
    if as_json:
        print_json({"name": name, "revoked": True})
    else:
        say(f"Revoked {name}.")


@_keys.command()
def endpoint(as_json: JsonFlag = False) -> None:
    """Print the key of the endpoints' own ports, for Prometheus or KServe's clients. It cannot be revoked."""
    from modelyard.installation.yard import Yard

    key = Yard().endpoint_key
    if as_json:
        print_json({"key": key})
    else:
        say(key)


def _open() -> "Keys":
    from modelyard.installation.yard import Yard
    from modelyard.registry.keys import Keys

    return Keys(Yard().database)


def _date(at: float | None) -> str | None:
    return None if at is None else f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M}"
