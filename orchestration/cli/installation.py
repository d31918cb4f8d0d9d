"""The commands that run an installation: its services, keys and storage."""

import signal
import time
from dataclasses import asdict
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from modelyard.core.disk import spending_reserve
from modelyard.core.home import Home
from orchestration.cli.output import JsonFlag, TerminalReporter, print_json, print_table, remark, say
from orchestration.connection.opening import open_yard

if TYPE_CHECKING:
    from modelyard.installation.yard import Yard
    from modelyard.registry.keys import Keys
    from orchestration.services import Services

commands = typer.Typer()

_Name = Annotated[str, typer.Argument(help="The key's name. The history records the key's actions under it.")]
_MAX_RATE = 1_000_000


@commands.command()
def up(
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return, and leave them running.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Start the Dagster UI, the daemon and the gateway, and every deployed model that is not running.

    A service that dies is started again, with or without --detach.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    services = bring_up(open_yard())
    _show_addresses(services, as_json)
    if detach:
        remark("`modelyard down` stops them.")
        return
    remark("Ctrl-C stops these, and leaves the endpoints running. `modelyard down` stops everything.")
    try:
        while services.keep_running():
            time.sleep(1)
    except KeyboardInterrupt:
        services.stop(keep_endpoints=True)


@commands.command()
def restart(as_json: JsonFlag = False) -> None:
    """Restart what `up` started, with the installed version, the settings and this environment.

    The gateway refuses no connection meanwhile, and its open requests finish. The endpoints keep running.
    """
    from orchestration.services import Services

    services = Services(open_yard())
    remark("Restarting the gateway, the Dagster UI and the daemon...")
    services.restart()
    _show_addresses(services, as_json)


def _show_addresses(services: "Services", as_json: bool) -> None:
    addresses = {name: services.address(name) for name in ("ui", "gateway")}
    if as_json:
        print_json(addresses)
    else:
        say("\n".join(f"{name:8} {address}" for name, address in addresses.items()))


@commands.command()
def down(
    keep_endpoints: Annotated[
        bool, typer.Option("--keep-endpoints", help="Leave the endpoints running.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Stop what `up` started, the local endpoints and the SSH tunnels. No status changes."""
    from orchestration.services import shut_down

    building = shut_down(Home.default(), TerminalReporter(), keep_endpoints=keep_endpoints)
    if as_json:
        print_json({"still_running": building})
        return
    say(
        "Stopped. The endpoints keep running."
        if keep_endpoints
        else "Stopped. `modelyard up` brings everything back."
    )
    if building:
        say(f"Still being built: {', '.join(building)}. `modelyard cancel ID` stops one.")


def bring_up(yard: "Yard") -> "Services":
    from modelyard.control.changes import apply_all
    from modelyard.control.reconcile import reconcile
    from orchestration.services import Services

    remark("Starting the Dagster UI, the daemon and the gateway...")
    services = Services(yard)
    apply_all(reconcile(yard), TerminalReporter())
    services.start()
    return services


# The gateway's API keys.


_keys = typer.Typer(help="Make, list, limit and revoke the gateway's API keys.", no_args_is_help=True)
commands.add_typer(_keys, name="keys")


@_keys.command()
def create(
    name: _Name,
    role: Annotated[
        Literal["chat", "admin"], typer.Option(help="chat may chat and vote; admin may do everything.")
    ] = "chat",
    requests_per_minute: Annotated[
        int | None, typer.Option(min=1, max=_MAX_RATE, metavar="N", help="Requests beyond this get HTTP 429.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Create a key and print it once. As soon as any key exists, the gateway and the endpoints require one."""
    from modelyard.installation.endpoints import closing_file
    from modelyard.registry.keys import Role

    keys = _open_keys()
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
    keys = _open_keys().all()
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
    _open_keys().limit(name, requests_per_minute or None)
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
    _open_keys().revoke(name)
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


def _open_keys() -> "Keys":
    from modelyard.installation.yard import Yard
    from modelyard.registry.keys import Keys

    return Keys(Yard().database)


def _date(at: float | None) -> str | None:
    return None if at is None else f"{datetime.fromtimestamp(at):%Y-%m-%d %H:%M}"


# Storage.


@commands.command()
def disk(as_json: JsonFlag = False) -> None:
    """Show what uses disk space, and which submissions and uploads hold it."""
    from modelyard.control.cleanup import disk_usage

    usage = disk_usage(open_yard())
    if as_json:
        print_json(usage)
        return
    for title, sizes in (("in the home", usage["home"]), ("artifacts", usage["kinds"])):
        print_table(
            [title, "MB"], ([name, f"{size / 1e6:,.1f}"] for name, size in sizes.items() if size >= 5e4)
        )
        say()
    rows = (
        [
            each["holder"],
            each["status"],
            *(f"{each[name] / 1e6:,.1f}" for name in ("own_bytes", "shared_bytes")),
        ]
        for each in usage["holders"]
    )
    print_table(["held by", "status", "alone, MB", "with others, MB"], rows)
    say(f"\nNobody holds {usage['unheld_bytes'] / 1e6:,.1f} MB. Run `modelyard gc` to free it.")


@commands.command()
def gc(
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="List what would be deleted, and delete nothing.")
    ] = False,
    unknown: Annotated[
        bool, typer.Option("--unknown", help="Also delete the artifacts of which the registry has no record.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Free the stored files that nobody needs any more."""
    from modelyard.control.cleanup import collect_garbage

    with spending_reserve(Home.default().root):
        freed = collect_garbage(open_yard(), dry_run=dry_run, unknown=unknown)
    if as_json:
        print_json({"artifacts": freed.artifacts, "bytes": freed.bytes, **asdict(freed)})
        return
    for key, size in freed.deleted.items() if dry_run else ():
        say(f"{key}  {size / 1e6:,.1f} MB")
    say(f"{'Would free' if dry_run else 'Freed'} {freed.artifacts} artifacts, {freed.bytes / 1e6:,.1f} MB.")
    if freed.unknown:
        say(
            f"Kept {len(freed.unknown)} artifacts, {sum(freed.unknown.values()) / 1e6:,.1f} MB, of which the registry "
            "has no record, as happens after a restore. Submitting their specs again reuses them, and "
            "`modelyard gc --unknown` deletes them."
        )


@commands.command()
def backup(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty folder.")],
    as_json: JsonFlag = False,
) -> None:
    """Copy the records, artifacts, settings and Dagster's history into a folder. Everything keeps running."""
    from orchestration.backup import back_up

    made = back_up(open_yard(), folder, TerminalReporter())
    if as_json:
        print_json(asdict(made))
        return
    say(f"Copied {sum(made.records.values()):,} records and {made.artifacts:,} artifacts to {made.folder}.")
    say("To restore, run `modelyard down`, and put a copy of that folder in the home's place.")


@commands.command()
def migrate(as_json: JsonFlag = False) -> None:
    """Move this home into the PostgreSQL and S3 that its settings name. It runs `down` first."""
    from orchestration.migration import migrate

    home = Home.default()
    moved = migrate(home, TerminalReporter())
    if as_json:
        print_json(asdict(moved))
        return
    if moved.backup:
        say(f"Moved {sum(moved.records.values()):,} records. The SQLite file is kept in {moved.backup}.")
        say("Dagster's list of runs starts afresh.")
    if moved.artifacts:
        say(f"Copied {moved.artifacts:,} artifacts. {home.root / 'store'} can now be deleted.")
    if not moved.backup and not moved.artifacts:
        say("Nothing was left to move.")
    say("`modelyard up` starts the deployed models again.")
